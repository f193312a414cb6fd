//! Serves a client's connection: reads its requests, runs the pipeline for each, and sends the
//! responses. There is one module for each version of HTTP.

mod http1;
mod http1_request;
mod http2;
#[cfg(feature = "http3")]
pub mod http3;
mod stream_tunnel;
mod streams;

use std::rc::Rc;

use futures_util::{FutureExt, future::OptionFuture};

use super::client::{Client, WorkerState};
use crate::{
    net::accept::Accepted,
    observe::warn_throttled,
    proxy::{
        LiveListener, OpenConnection,
        accept::{self, ClientConnection},
    },
};

/// Serves one client connection until it ends, or until it is parked.
pub fn serve(
    accepted: Accepted,
    open: OpenConnection,
    listener: Rc<LiveListener>,
    worker: Rc<WorkerState>,
) -> impl Future<Output = ()> {
    // This is boxed so that the task is only as large as a connection that waits for a request.
    let handshake = Box::pin(async move {
        let ClientConnection { client_stream, addresses, connection_slot, connection, rejection } =
            accept::handshake(accepted, &listener).await?;
        let mut channel = client_stream
            .into_channel()
            .inspect_err(|error| warn_throttled!("cannot serve a connection: {error}"))
            .ok()?;
        channel.meter.traffic = Some(listener.get().traffic.clone());
        let client = Rc::new(Client::new(connection, addresses, rejection, listener, worker));
        if channel.alpn() == Some(b"h2") {
            Box::pin(http2::serve(channel, client)).await;
            return None;
        }
        Some(http1::Connection::new(channel, client, (connection_slot, open)))
    });
    handshake.then(|http1| OptionFuture::from(http1.map(http1::Connection::serve)).map(drop))
}
