//! When a request goes to a second upstream, and when it must not.

use std::{
    io::BufReader,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use crate::{http_failures::stalling_after, kit::*};

/// The first is always asked first, since the others are backups and nothing is ejected.
fn in_order(upstreams: &[SocketAddr], pool_keys: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    let entries = upstreams
        .iter()
        .enumerate()
        .map(|(place, address)| format!("{{ address = '{address}', backup = {} }},", place > 0));
    let config = format!(
        "response_timeout = '2s'\n[pool.main]\nupstreams = [{}]\npassive.failures = 0\n{pool_keys}",
        entries.collect::<Vec<_>>().concat()
    );
    (
        Launch { workers: 1, ..Launch::new() }.start(&(pooled_listener("http", front) + &config)),
        front,
    )
}

/// Reads a whole request, and hangs up.
fn dying() -> (TcpUpstream, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let seen = count.clone();
    (
        TcpUpstream::scripted(move |stream| {
            Message::read(&mut BufReader::new(&stream)).map(|_| _ = seen.fetch_add(1, SeqCst))
        }),
        count,
    )
}

fn send(front: SocketAddr, method: &str, body: &[u8]) -> Message {
    let head = format!("{method} / HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n", body.len());
    HttpClient::connect(front).request([head.as_bytes(), body].concat())
}

#[test]
fn a_written_request_goes_out_again_only_if_it_is_idempotent_and_small_enough() {
    let ((dying, seen), good) = (dying(), HttpUpstream::mirror());
    let (balancer, front) = in_order(&[dying.address, good.address], "");
    for (method, length) in [("GET", 0), ("DELETE", 0), ("PUT", 64 << 10)] {
        assert!(send(front, method, &noise(length)).mirrored().body == noise(length), "{method}");
    }
    let chunked = "PUT / HTTP/1.1\r\nHost: x\r\nTrailer: Sum\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\nSum: 1\r\n\r\n";
    let replayed = HttpClient::connect(front).request(chunked).mirrored();
    assert_eq!((replayed.text().as_str(), replayed.header("sum")), ("ab", Some("1")));

    for (method, length) in [("POST", 0), ("PATCH", 2), ("PUT", (64 << 10) + 1)] {
        assert_eq!(send(front, method, &noise(length)).status(), 502, "{method}");
    }
    assert_eq!(
        (seen.load(SeqCst), good.requests(), balancer.metric("evenkeel_listener_retries_total")),
        (7, 4, 4)
    );
}

#[test]
fn statuses_and_timeouts_are_retried_only_where_that_is_asked_for() {
    let (busy, slow, good) = (
        HttpUpstream::scripted(|_| response(503, "busy")),
        stalling_after(""),
        HttpUpstream::named("good"),
    );
    for (first, keys, method, status) in [
        (busy.address, "", "GET", 503),
        (busy.address, "retry.statuses = ['502-504']", "PUT", 200),
        (busy.address, "retry.statuses = '5xx'", "POST", 503),
        (slow.address, "", "GET", 504),
        (slow.address, "retry.timeouts = true", "GET", 200),
    ] {
        let (_balancer, front) = in_order(&[first, good.address], keys);
        assert_eq!(send(front, method, b"body").status(), status, "{keys}");
    }
}

#[test]
fn when_no_retry_does_better_the_client_gets_the_last_upstreams_own_answer() {
    let busy = [(); 4].map(|()| HttpUpstream::scripted(|_| response(503, noise(1 << 20))));
    for (upstreams, attempts) in [
        (vec![busy[0].address, free_address()], 1),
        (busy.iter().map(|upstream| upstream.address).collect(), 3),
    ] {
        let (_balancer, front) = in_order(&upstreams, "retry.statuses = [503]");
        let before: usize = busy.iter().map(HttpUpstream::requests).sum();
        assert!(get(front, "/").body == noise(1 << 20));
        assert_eq!(busy.iter().map(HttpUpstream::requests).sum::<usize>() - before, attempts);
    }
}

#[test]
fn a_pool_that_fails_everything_gets_no_more_retries_than_the_budget() {
    let [(a, seen_a), (b, seen_b)] = [dying(), dying()];
    let (_balancer, front) = in_order(&[a.address, b.address], "retry.budget = 10");
    let mut client = HttpClient::connect(front);
    (0..500).for_each(|_| assert_eq!(client.get("/").status(), 502));
    assert_eq!((seen_a.load(SeqCst), seen_b.load(SeqCst)), (500, 50 + 49));
}
