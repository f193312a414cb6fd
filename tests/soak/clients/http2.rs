//! HTTP/2 clients, with several streams at once. Their connection has to outlast every fault.

use std::{net::Ipv4Addr, time::Duration};

use futures_util::future::join_all;

use super::{
    Client, Wrap,
    web::{Call, Seen},
};
use crate::kit::{PATIENCE, http2};

pub fn session(client: &mut Client<'_>, wrap: Wrap) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (fronts, tls) = (client.world.fronts, client.world.tls.clone());
    let connection = match wrap {
        Wrap::Plain => runtime.block_on(http2::Client::connect(fronts.http)),
        Wrap::Tls => runtime.block_on(http2::Client::secure(fronts.https, tls)),
    };
    for _ in 0..client.rounds() {
        let calls = [(); 4].map(|()| Call::random(client));
        runtime.block_on(join_all(calls.iter().map(|call| make(client, &connection, call))));
        assert!(!connection.connection.is_finished(), "the connection has ended");
        if !client.goes_on() {
            return;
        }
    }
}

async fn make(client: &Client<'_>, connection: &http2::Client, call: &Call<'_>) {
    let mut seen = Seen::default();
    let exchange = exchange(connection, call, &mut seen);
    if call.is_abandoned {
        let _ = tokio::time::timeout(Duration::from_millis(call.order.id % 3), exchange).await;
        return;
    }
    let end = tokio::time::timeout(PATIENCE, exchange).await.expect("neither an answer nor an end");
    call.judge(client, Ipv4Addr::LOCALHOST, &seen, end);
}

async fn exchange(
    connection: &http2::Client,
    call: &Call<'_>,
    seen: &mut Seen,
) -> Result<(), h2::Error> {
    let request = http2::request(call.method, &call.path);
    let response = if call.order.up == 0 {
        connection.ask(request)
    } else {
        let (response, mut stream) = connection.open(request);
        stream.send_data(call.order.request().into(), true)?;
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
