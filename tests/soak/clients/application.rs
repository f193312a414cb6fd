//! HTTP/1.1 clients that each exercise one feature for web applications.

use std::{io::Read, mem, sync::atomic::Ordering::SeqCst, time::Duration};

use flate2::read::GzDecoder;

use super::{
    Client, Transport,
    http1::{Connection, encode},
    web::{Call, PartialResponse, Route},
};
use crate::{
    kit::let_pass,
    transfer::{BEYOND_SOCKET_BUFFERS, Transfer},
};

/// Pauses in an upload, at a point where its start is in a temporary file.
pub fn slow_upload(client: &mut Client<'_>) {
    let up = client.random.usize(400_000..600_000);
    let transfer = Transfer { up, ..Transfer::random(&mut client.random) };
    let method = if client.random.bool() { "PUT" } else { "POST" };
    let call = Call::new(client, method, Route::Buffered, transfer);
    let request = encode(&call, "", client.random.bool());
    let (start, rest) = request.split_at(300_000);
    let mut connection = Connection::open(client, Transport::Plain);
    connection.send(start);
    let_pass(client.random.u64(50..150));
    connection.send_more(rest);
    if connection.finish(client, &call).is_none() {
        // A full disk must not keep this client from making progress.
        get(client, Route::Buffered, transfer, "");
    }
}

/// Pauses before it reads a response that the sockets cannot hold.
pub fn slow_download(client: &mut Client<'_>) {
    let transfer = Transfer { id: client.random.u64(..), up: 0, down: BEYOND_SOCKET_BUFFERS };
    let mut call = Call::new(client, "GET", Route::Buffered, transfer);
    call.stall = Duration::from_millis(client.random.u64(200..500));
    let mut connection = Connection::open(client, Transport::Plain);
    connection.send(&encode(&call, "", false));
    connection.finish(client, &call);
}

/// Asks each cache for a new response a few times, and counts the hits.
pub fn cache(client: &mut Client<'_>) {
    let shared = client.shared;
    // The cache with a directory keeps a body of over 64 KiB only there.
    let caches = [
        (Route::MemoryCache, 1..20_000, &shared.memory_hits),
        (Route::DiskCache, 70_000..300_000, &shared.disk_hits),
    ];
    for (route, lengths, hits) in caches {
        let since = client.snapshot();
        let down = client.random.usize(lengths);
        let transfer = Transfer { id: client.random.u64(..), up: 0, down };
        for _ in 0..3 {
            let seen = get(client, route, transfer, "");
            let is_hit = seen.is_some_and(|seen| seen.message.header("x-cache") == Some("HIT"));
            if is_hit && !since.has_disk_been_full() {
                hits.fetch_add(1, SeqCst);
            }
            let_pass(10);
        }
    }
}

/// Starts a session, whose requests must all reach the upstream that has set its cookie. Only a
/// fault of that upstream may move the session, or an upgrade, which does not hand sessions over.
pub fn sticky(client: &mut Client<'_>) {
    let since = client.snapshot();
    let transfer = Transfer::random(&mut client.random);
    let Some(first) = get(client, Route::Sticky, transfer, "") else { return };
    let cookie = format!("cookie: {}\r\n", first.message.header("set-cookie").unwrap());
    let upstream = first.upstream().unwrap();
    for _ in 0..client.rounds() {
        let transfer = Transfer::random(&mut client.random);
        let seen = get(client, Route::Sticky, transfer, &cookie);
        if since.has_had_fault(upstream) || since.has_upgraded() {
            return;
        }
        assert_eq!(seen.and_then(|seen| seen.upstream()), Some(upstream), "the session has moved");
        if !client.should_continue() {
            return;
        }
    }
}

/// Fetches a compressed response. No upstream may fail meanwhile.
pub fn gzip(client: &mut Client<'_>) {
    let down = client.random.usize(2000..30_000);
    let transfer = Transfer { id: client.random.u64(..), up: 0, down };
    let call = Call::new(client, "GET", Route::Http1, transfer);
    let mut connection = Connection::open(client, Transport::Plain);
    connection.send(&encode(&call, "accept-encoding: gzip\r\n", false));
    let (mut seen, end) = connection.receive(client, Duration::ZERO).unwrap();
    let compressed = mem::take(&mut seen.message.body);
    GzDecoder::new(&compressed[..]).read_to_end(&mut seen.message.body).unwrap();
    call.check_outcome(client, &seen, &end);
}

/// Keeps many connections open, as an ingress controller does, and uses them all at once.
pub fn burst(client: &mut Client<'_>) {
    let mut connections: Vec<_> =
        (0..BURST).map(|_| Connection::open(client, Transport::Plain)).collect();
    for _ in 0..client.rounds() {
        let mut calls = Vec::new();
        for connection in &mut connections {
            let transfer = Transfer::random(&mut client.random);
            let call = Call::new(client, "GET", Route::Buffered, transfer);
            connection.send(&encode(&call, "", false));
            calls.push(call);
        }
        for (connection, call) in connections.iter_mut().zip(&calls) {
            connection.finish(client, call);
        }
        let_pass(500);
        if !client.should_continue() {
            return;
        }
    }
}

/// Makes one request on a new connection, and returns the response if it has succeeded.
fn get(
    client: &Client<'_>,
    route: Route,
    transfer: Transfer,
    headers: &str,
) -> Option<PartialResponse> {
    let call = Call::new(client, "GET", route, transfer);
    let mut connection = Connection::open(client, Transport::Plain);
    connection.send(&encode(&call, headers, false));
    connection.finish(client, &call)
}

/// The number of connections in a burst. With the upstream connections, they fit into the usual
/// limit of 1,024 open files.
const BURST: usize = 300;
