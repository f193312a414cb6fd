//! HTTP/3 clients with several concurrent streams. Their connections have to survive every fault,
//! and only an upgrade may end them.

use std::time::Duration;

use bytes::Buf;
use futures_util::future::join_all;
use h3::error::{Code, StreamError};
use tokio::time::timeout;

use super::{
    Client,
    web::{Call, IdleTimer, PartialResponse},
};
use crate::{
    http3_client::{self, Connector, Stream},
    kit::PATIENCE,
};

pub fn session(client: &mut Client<'_>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut idle = IdleTimer::start(client);
    let mut connector = Connector::new(client.shared.tls.clone().forgetful());
    connector.source = client.ip.octets();
    let (endpoint, connection) = runtime.block_on(async {
        let (endpoint, connecting) = connector.begin(client.shared.frontends.https);
        let quic = connecting.await.expect("the QUIC handshake has failed");
        (endpoint.clone(), http3_client::Client::over(endpoint, quic).await)
    });
    for _ in 0..client.rounds() {
        let calls = [(); 3].map(|()| Call::random(client));
        idle.begin_request();
        let calls = calls.iter().map(|call| make(client, &connection, &idle, call));
        if runtime.block_on(join_all(calls)).contains(&false) || !client.should_continue() {
            break;
        }
    }
    // The balancer would otherwise keep the connection until its idle timeout.
    connection.quic.close(http3_client::NO_ERROR.try_into().unwrap(), b"");
    runtime.block_on(endpoint.wait_idle());
}

/// Makes one request, and returns whether the connection takes more.
async fn make(
    client: &Client<'_>,
    connection: &http3_client::Client,
    idle: &IdleTimer<'_>,
    call: &Call<'_>,
) -> bool {
    let mut seen = PartialResponse::default();
    let end = match connection.open(http3_client::request(call.method, &call.path())).await {
        Ok(mut stream) if call.is_abandoned => {
            let time = Duration::from_millis(call.transfer.id % 3);
            let _ = timeout(time, exchange(&mut stream, call, &mut seen)).await;
            // Dropping the stream would end it as if the request were complete.
            stream.stop_stream(Code::H3_REQUEST_CANCELLED);
            return true;
        }
        Ok(mut stream) => timeout(PATIENCE, exchange(&mut stream, call, &mut seen))
            .await
            .expect("timed out: no response and no reset"),
        Err(error) => Err(error),
    };
    let is_turned_away = match &end {
        Ok(()) => false,
        Err(StreamError::RemoteTerminate { code, .. }) => *code == Code::H3_REQUEST_REJECTED,
        Err(StreamError::RemoteClosing { .. }) => true,
        Err(error) => {
            assert!(idle.may_have_expired(), "the connection has ended: {error:?}");
            true
        }
    };
    if is_turned_away {
        assert_eq!(seen.status, None, "the connection has ended during a response: {end:?}");
        client.count_close(&idle.opened, end);
        return false;
    }
    call.check_outcome(client, &seen, &end);
    true
}

async fn exchange(
    stream: &mut Stream,
    call: &Call<'_>,
    seen: &mut PartialResponse,
) -> Result<(), StreamError> {
    // The balancer stops an upload that it has answered early, so the response tells the outcome.
    if call.transfer.up == 0 || stream.send_data(call.transfer.request().into()).await.is_ok() {
        let _ = stream.finish().await;
    }
    seen.set_head(&stream.recv_response().await?.into_parts().0);
    tokio::time::sleep(call.stall).await;
    while let Some(mut data) = stream.recv_data().await? {
        seen.message.body.extend_from_slice(&data.copy_to_bytes(data.remaining()));
    }
    Ok(())
}
