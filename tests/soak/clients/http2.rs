//! HTTP/2 clients with several concurrent streams. Their connections have to survive every fault.

use std::{net::Ipv4Addr, time::Duration};

use futures_util::future::join_all;

use super::{
    Client, Transport,
    web::{Call, PartialResponse},
};
use crate::kit::{PATIENCE, http2};

pub fn session(client: &mut Client<'_>, transport: Transport) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (frontends, tls) = (client.shared.frontends, client.shared.tls.clone());
    let connection = match transport {
        Transport::Plain => runtime.block_on(http2::Client::connect(frontends.http)),
        Transport::Tls => runtime.block_on(http2::Client::secure(frontends.https, tls)),
    };
    for _ in 0..client.rounds() {
        let calls = [(); 4].map(|()| Call::random(client));
        runtime.block_on(join_all(calls.iter().map(|call| make(client, &connection, call))));
        assert!(!connection.connection.is_finished(), "the connection has ended");
        if !client.should_continue() {
            return;
        }
    }
}

async fn make(client: &Client<'_>, connection: &http2::Client, call: &Call<'_>) {
    let mut seen = PartialResponse::default();
    let exchange = exchange(connection, call, &mut seen);
    if call.is_abandoned {
        let _ = tokio::time::timeout(Duration::from_millis(call.transfer.id % 3), exchange).await;
        return;
    }
    let end = tokio::time::timeout(PATIENCE, exchange)
        .await
        .expect("timed out: no response and no reset");
    call.check_outcome(client, Ipv4Addr::LOCALHOST, &seen, &end);
}

async fn exchange(
    connection: &http2::Client,
    call: &Call<'_>,
    seen: &mut PartialResponse,
) -> Result<(), h2::Error> {
    let request = http2::request(call.method, &call.path);
    let response = if call.transfer.up == 0 {
        connection.ask(request)
    } else {
        let (response, mut stream) = connection.open(request);
        stream.send_data(call.transfer.request().into(), true)?;
        response
    };
    let (head, mut body) = response.await?.into_parts();
    let header = |name: &str| head.headers.get(name).map(|value| value.to_str().unwrap());
    seen.status = Some(head.status.as_u16());
    seen.receipt = header("x-receipt").map(str::to_owned);
    seen.upstream = header("x-upstream").map(|name| name.parse().unwrap());
    while let Some(data) = http2::next(&mut body).await {
        seen.body.extend_from_slice(&data?);
    }
    Ok(())
}
