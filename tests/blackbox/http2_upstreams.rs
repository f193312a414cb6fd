//! How HTTP/2 connections to an upstream are opened and replaced.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use crate::kit::{
    http2::{Client, Settings, Upstream, reply, request, run},
    *,
};

/// One worker and no checks, so that every connection is one for requests.
fn start(upstream: SocketAddr, pool_keys: &str, listener_keys: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    let config = pool(&[upstream])
        + "protocol = 'http2'\nhealth.check = 'none'\n"
        + pool_keys
        + &pooled_listener("http", front)
        + listener_keys;
    (Launch { workers: 1, ..Launch::new() }.start(&config), front)
}

/// Copies bytes between `client` and `upstream`. While `is_lost` holds, they are dropped.
fn relay(
    client: &TcpStream,
    upstream: SocketAddr,
    is_lost: impl Fn() -> bool + Sync,
) -> io::Result<()> {
    let upstream = TcpStream::connect(upstream)?;
    let copy = |mut from: &TcpStream, mut to: &TcpStream| -> io::Result<()> {
        let mut bytes = [0; 4096];
        while let length @ 1.. = from.read(&mut bytes)? {
            if !is_lost() {
                to.write_all(&bytes[..length])?;
            }
        }
        to.shutdown(std::net::Shutdown::Write)
    };
    std::thread::scope(|scope| {
        scope.spawn(|| copy(&upstream, client));
        copy(client, &upstream)
    })
}

#[test]
fn a_connection_that_has_gone_silent_is_replaced_though_no_request_times_out() {
    let upstream = Upstream::named("a");
    let behind = upstream.address;
    let is_forgotten = Arc::new(AtomicBool::new(false));
    let forgets = is_forgotten.clone();
    let firewall = TcpUpstream::scripted(move |stream| {
        let is_old = !forgets.load(SeqCst);
        relay(&stream, behind, || is_old && forgets.load(SeqCst))
    });
    let (_balancer, front) = start(firewall.address, "", "idle_timeout = '1h'");
    assert_eq!(get(front, "/").text(), "a");

    is_forgotten.store(true, SeqCst);
    run(async {
        let client = Client::connect(front).await;
        let patience = std::time::Duration::from_millis(500);
        while tokio::time::timeout(patience, client.get("/")).await.is_err() {}
        assert_eq!(client.get("/").await.text(), "a");
    });
    assert!(upstream.connections() > 1);
}

#[test]
fn a_burst_opens_the_connections_that_it_needs_all_at_once() {
    let all_are_in = Arc::new(tokio::sync::Barrier::new(40));
    let settings = Settings { max_streams: Some(10), tls: None };
    let upstream = Upstream::with(settings, move |_, mut reply| {
        let all_are_in = all_are_in.clone();
        async move {
            all_are_in.wait().await;
            http2::answer(&mut reply, "done")
        }
    });
    // The first connection tells how many streams one takes. None of the other three gets through without the rest.
    let behind = upstream.address;
    let count = AtomicUsize::new(0);
    let all_are_dialling = Barrier::new(3);
    let gate = TcpUpstream::scripted(move |stream| {
        if count.fetch_add(1, SeqCst) > 0 {
            all_are_dialling.wait();
        }
        relay(&stream, behind, || false)
    });
    let (balancer, front) = start(gate.address, "", "connect_timeout = '30s'");
    run(async {
        let client = Client::connect(front).await;
        for response in (0..40).map(|_| client.ask(request("GET", "/"))).collect::<Vec<_>>() {
            assert_eq!(reply(response).await.unwrap().text(), "done");
        }
    });
    assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
}

#[test]
fn the_limits_of_keep_alive_hold_for_http2() {
    for (keys, connections) in [
        ("", 1),
        ("keep_alive.max_requests = 2", 2),
        ("keep_alive.max_age = '1ms'", 4),
        ("keep_alive.idle_timeout = '1ms'", 4),
        ("keep_alive = false", 4),
    ] {
        let upstream = Upstream::named("a");
        let (_balancer, front) = start(upstream.address, keys, "");
        for _ in 0..4 {
            let mut client = HttpClient::connect(front);
            assert_eq!(client.get("/").text(), "a");
            // The stream is surely over once the same connection has had another answer.
            assert_eq!(client.get("/..").status(), 400);
            let_pass(5);
        }
        assert_eq!(upstream.connections(), connections, "{keys}");
    }
}

#[test]
fn a_request_is_sent_before_the_upstreams_settings_arrive() {
    let upstream = Upstream::named("a");
    let behind = upstream.address;
    let speaks_second = TcpUpstream::scripted(move |stream| {
        let mut bytes = [0; 4096];
        until("the request has arrived", || {
            let length = stream.peek(&mut bytes).unwrap();
            // The preface has 24 bytes. The type of a HEADERS frame is 1.
            let mut frames = bytes[..length].get(24..).unwrap_or_default();
            while let [_, high, low, kind, rest @ ..] = frames
                && *kind != 1
            {
                frames = rest
                    .get(5 + usize::from(u16::from_be_bytes([*high, *low]))..)
                    .unwrap_or_default();
            }
            frames.len() > 3
        });
        relay(&stream, behind, || false)
    });
    let (_balancer, front) = start(speaks_second.address, "", "");
    assert_eq!(get(front, "/").text(), "a");
}

#[test]
fn an_upstream_that_never_sends_its_settings_is_left_after_connect_timeout() {
    let frozen =
        TcpUpstream::scripted(|mut stream| io::copy(&mut stream, &mut io::sink()).map(drop));
    let (working, front) = (Upstream::named("a"), free_address());
    let config = pool(&[frozen.address, working.address])
        + "protocol = 'http2'\nhealth.check = 'none'\n"
        + &pooled_listener("http", front)
        + "connect_timeout = '1s'\nresponse_timeout = '1h'";
    let balancer = Balancer::start(&config);
    until("the frozen upstream has had a request", || {
        assert_eq!(get(front, "/").text(), "a");
        balancer.upstream(frozen.address)["failures"] != 0
    });
}
