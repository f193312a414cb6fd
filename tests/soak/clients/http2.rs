//! HTTP/2 clients with several concurrent streams. Their connections have to survive every fault,
//! and only an upgrade may end them.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use h2::{Reason, client::SendRequest};
use tokio::io::{AsyncRead, AsyncWrite};

use super::{
    Client, Transport,
    web::{Call, IdleTimer, PartialResponse},
};
use crate::kit::{PATIENCE, connect_from, http2};

pub fn session(client: &mut Client<'_>, transport: Transport) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut idle = IdleTimer::start(client);
    let sender = runtime.block_on(connect(client, transport));
    for _ in 0..client.rounds() {
        let calls = [(); 4].map(|()| Call::random(client));
        idle.begin_request();
        let calls = calls.iter().map(|call| make(client, sender.clone(), &idle, call));
        if runtime.block_on(join_all(calls)).contains(&false) || !client.should_continue() {
            return;
        }
    }
}

async fn connect(client: &Client<'_>, transport: Transport) -> SendRequest<Bytes> {
    let frontends = client.shared.frontends;
    let address = if transport == Transport::Tls { frontends.https } else { frontends.http };
    let socket = connect_from(client.ip.octets(), address);
    socket.set_nodelay(true).and(socket.set_nonblocking(true)).unwrap();
    let socket = tokio::net::TcpStream::from_std(socket).unwrap();
    if transport == Transport::Plain {
        return handshake(socket).await;
    }
    let tls = Arc::new(client.shared.tls.clone().offering(&["h2"]).0);
    let stream =
        tokio_rustls::TlsConnector::from(tls).connect("localhost".try_into().unwrap(), socket);
    handshake(stream.await.unwrap()).await
}

/// Unlike the kit's client, this waits for no PING, which an early GOAWAY would leave unanswered.
async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> SendRequest<Bytes> {
    let handshake =
        h2::client::Builder::new().initial_connection_window_size(1 << 30).handshake(stream);
    let (sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    sender
}

/// Makes one request, and returns whether the connection takes more.
async fn make(
    client: &Client<'_>,
    sender: SendRequest<Bytes>,
    idle: &IdleTimer<'_>,
    call: &Call<'_>,
) -> bool {
    let mut seen = PartialResponse::default();
    let exchange = exchange(sender, call, &mut seen);
    if call.is_abandoned {
        let _ = tokio::time::timeout(Duration::from_millis(call.transfer.id % 3), exchange).await;
        return true;
    }
    let end = tokio::time::timeout(PATIENCE, exchange)
        .await
        .expect("timed out: no response and no reset");
    // A reset ends one stream, and any other error ends the connection.
    if let Err(error) = &end
        && !error.is_reset()
    {
        let is_graceful = error.is_go_away() && error.reason() == Some(Reason::NO_ERROR);
        assert!(
            seen.status.is_none() && (is_graceful || idle.may_have_expired()),
            "the connection has ended: {error:?}"
        );
        client.count_close(&idle.opened, error);
        return false;
    }
    call.check_outcome(client, &seen, &end);
    true
}

async fn exchange(
    mut sender: SendRequest<Bytes>,
    call: &Call<'_>,
    seen: &mut PartialResponse,
) -> Result<(), h2::Error> {
    let request = http2::request(call.method, &call.path()).body(()).unwrap();
    let (response, mut stream) = sender.send_request(request, call.transfer.up == 0)?;
    if call.transfer.up > 0 {
        stream.send_data(call.transfer.request().into(), true)?;
    }
    let (head, mut body) = response.await?.into_parts();
    seen.set_head(&head);
    tokio::time::sleep(call.stall).await;
    while let Some(data) = http2::next(&mut body).await {
        seen.message.body.extend_from_slice(&data?);
    }
    Ok(())
}
