//! `protocol = "tcp"`: one upstream connection for each client connection.
//!
//! The upstream is dialled at once, since in some protocols the server speaks first.

pub mod dns;

use std::{future::poll_fn, pin::pin, task::Poll, time::Instant};

use tokio::io::AsyncWriteExt;

use super::{Listener, LocalListener};
use crate::{
    config::ProxyProtocol,
    net::{accept::Accepted, dial::DialError, relay::Relay, stream::Stream},
    runtime::Alarm,
    upstream::{Failover, Unreachable},
    wire::proxy_protocol::{self, Carrier},
};

pub async fn serve(accepted: Accepted, listener: LocalListener) {
    // Boxed, so that a connection does not carry the state of dialling for the rest of its life.
    let Some((client, upstream)) = Box::pin(connect(accepted, &listener)).await else { return };
    let idle_timeout = listener.config.idle_timeout();
    // A stream may last for days, and must not keep an old config in memory.
    drop(listener);

    let mut relay = Relay::new(client, upstream);
    let mut deadline = Instant::now() + idle_timeout;
    let sleep = pin!(tokio::time::sleep_until(deadline.into()));
    let mut alarm = Alarm::new(sleep);
    poll_fn(|cx| {
        if relay.poll(cx).is_ready() {
            return Poll::Ready(());
        }
        if relay.take_progress() {
            deadline = Instant::now() + idle_timeout;
        }
        alarm.poll(cx, deadline).map(|()| relay.time_out())
    })
    .await;
}

/// The client's stream and an upstream's, unless the client is turned away or none can be reached.
async fn connect(
    Accepted { socket, peer }: Accepted,
    listener: &Listener,
) -> Option<(Stream, Stream)> {
    if !listener.admits(peer.ip()) {
        return None;
    }
    let connected = async {
        let mut failover =
            Failover::new(&listener.pool, peer.ip(), listener.config.connect_timeout());
        let mut upstream = loop {
            let upstream = failover.pick()?;
            if let Some(stream) = failover.dial(upstream).await {
                upstream.report_success();
                break stream;
            }
        };
        let failed = |error| Unreachable::Dial(DialError::from(error));
        if let Some(ProxyProtocol::V2) = listener.pool.proxy_protocol {
            let asked = socket.local_addr().map_err(failed)?.as_socket();
            let mut header = Vec::new();
            proxy_protocol::write(
                &mut header,
                Carrier::Stream,
                peer,
                asked.unwrap_or(listener.config.listen.socket_address()),
            );
            upstream.write_all(&header).await.map_err(failed)?;
        }
        // Registered only now, so that the client's first bytes wake nobody before they can be sent on.
        Ok((Stream::new(socket).map_err(failed)?, upstream))
    };
    connected.await.inspect_err(|why| listener.drop_unreachable(why)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_connection_costs_less_than_half_a_kibibyte() {
        fn size_of_future<F: Future>(_: impl Fn(Accepted, LocalListener) -> F) -> usize {
            size_of::<F>()
        }
        assert!(size_of_future(serve) <= 512, "{} bytes", size_of_future(serve));
    }
}
