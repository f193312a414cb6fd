//! Each limit and timeout of an http listener, in both versions.

use std::io::{self, BufReader, Read, Write};

use h2::Reason;
use rustix::process::Signal;

use crate::{
    http::in_front_of,
    http_failures::stalling_after,
    kit::{
        http2::{Client, reply, request, run},
        *,
    },
};

#[test]
fn a_head_or_a_body_over_its_limit_gets_431_or_413_and_one_at_the_limit_passes() {
    let upstream = HttpUpstream::named("a");
    let (balancer, front) =
        in_front_of(upstream.address, "max_header_size = '2KiB'\nmax_body_size = '1000B'");
    for (padding, length, status) in [(1500, 1000, 200), (2100, 1, 431), (1, 1001, 413)] {
        let (padding, body) = ("x".repeat(padding), "y".repeat(length));
        for framing in [
            format!("Content-Length: {length}\r\n\r\n{body}"),
            format!("Transfer-Encoding: chunked\r\n\r\n{length:x}\r\n{body}\r\n0\r\n\r\n"),
        ] {
            assert_eq!(
                HttpClient::connect(front)
                    .request(format!("PUT / HTTP/1.1\r\nHost: x\r\nPad: {padding}\r\n{framing}"))
                    .status(),
                status
            );
        }
        for asked in [request("PUT", "/"), request("PUT", "/").header("content-length", length)] {
            let got = run(async {
                Client::connect(front).await.send(asked.header("pad", &padding), body.clone()).await
            });
            assert_eq!(got.unwrap().head.status, status);
        }
    }
    assert_eq!((upstream.requests(), balancer.metric("evenkeel_upstream_failures_total")), (4, 0));
}

#[test]
fn a_slow_head_a_slow_body_and_a_slow_upstream_each_get_their_status_by_their_own_timeout() {
    let upstream = stalling_after("");
    for (key, sent, status) in [
        ("header_timeout", "GET / HTTP/1.1\r\nHo", 408),
        ("body_timeout", "PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nhalf", 408),
        ("response_timeout", "PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nhi", 504),
    ] {
        let (_balancer, front) =
            in_front_of(upstream.address, &format!("idle_timeout = '1h'\n{key} = '500ms'"));
        assert_eq!(HttpClient::connect(front).request(sent).status(), status, "{key}");
        if key != "header_timeout" {
            run(async {
                let client = Client::connect(front).await;
                let (response, mut stream) = client.open(request("PUT", "/"));
                stream.send_data("hi".into(), key == "response_timeout").unwrap();
                assert_eq!(reply(response).await.unwrap().head.status, status, "{key}");
            });
        }
    }
}

#[test]
fn a_client_that_takes_none_of_its_response_is_cut_off_at_the_write_timeout() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        Message::read_head(&mut BufReader::new(&stream))?;
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        io::copy(&mut io::repeat(0).take(1 << 30), &mut stream).map(drop)
    });
    let (balancer, front) =
        in_front_of(upstream.address, "idle_timeout = '1h'\nwrite_timeout = '500ms'");
    let is_let_go = || balancer.metric("evenkeel_upstream_active") == 0;
    let mut old = HttpClient::connect(front);
    old.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    Message::read_head(&mut old.0).unwrap();
    until("the upstream is let go", is_let_go);
    assert_eq!(old.rest().unwrap_err().kind(), io::ErrorKind::ConnectionReset);
    run(async {
        let client = Client::connect(front).await;
        let response = client.ask(request("GET", "/")).await.unwrap();
        until("the upstream is let go", is_let_go);
        assert_eq!(
            http2::Whole::read(response.into_parts()).await.unwrap_err().reason(),
            Some(Reason::CANCEL)
        );
    });
}

#[test]
fn an_http2_response_that_stalls_is_reset_at_the_idle_timeout() {
    let upstream =
        stalling_after("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n");
    let (_balancer, front) =
        in_front_of(upstream.address, "idle_timeout = '1s'\nresponse_timeout = '1h'");
    let error = run(async { reply(Client::connect(front).await.ask(request("GET", "/"))).await })
        .unwrap_err();
    assert_eq!(error.reason(), Some(Reason::CANCEL));
}

#[test]
fn an_http2_client_is_held_to_max_streams_and_cannot_get_round_it_by_cancelling() {
    let (upstream, _release) = HttpUpstream::gated(response(200, ""));
    let (balancer, front) = in_front_of(upstream.address, "max_streams = 3");
    run(async {
        let client = Client::connect(front).await;
        assert_eq!(client.sender.current_max_send_streams(), 3);
    });
    // By hand, since a library would not send a head that it has cancelled already.
    let mut stream = connect(front);
    stream.write_all(PREFACE).unwrap();
    let mut ids = (1_u32..).step_by(2).map(u32::to_be_bytes);
    until("the connection is closed", || {
        let burst = ids.by_ref().take(3).map(|id| {
            [
                &b"\0\0\x06\x01\x05"[..],
                &id,
                b"\x82\x86\x84\x01\x01x",
                b"\0\0\x04\x03\0",
                &id,
                b"\0\0\0\x08",
            ]
            .concat()
        });
        stream.write_all(&burst.collect::<Vec<_>>().concat()).is_err()
            || balancer.metric("evenkeel_listener_open_connections") == 0
    });
}

/// With empty settings.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

#[test]
fn silent_half_spoken_and_idle_clients_close_at_their_timeout_and_hold_up_no_exit() {
    let (upstream, authority, [plain, secure]) =
        (HttpUpstream::named("a"), tls::Authority::new(), [(); 2].map(|()| free_address()));
    for (idle_timeout, is_stopped) in [("1s", false), ("1h", true)] {
        let keys = format!("idle_timeout = '{idle_timeout}'\nheader_timeout = '1h'\n");
        let config = format!(
            "shutdown.timeout = '1h'{}{}{keys}{}{keys}{}",
            pool(&[upstream.address]),
            pooled_listener("http", plain),
            pooled_listener("http", secure),
            tls::KEYS
        );
        let mut balancer = authority.launch().start(&config);
        let openings: [(_, &[u8]); _] = [
            (plain, b""),
            (plain, b"GET / HTTP/1.1\r\nHo"),
            (plain, b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"),
            (plain, &PREFACE[..20]),
            (plain, PREFACE),
            (secure, b""),
            (secure, b"\x16\x03\x01"),
        ];
        let clients = openings.map(|(address, bytes)| {
            let mut stream = connect(address);
            stream.write_all(bytes).map(|()| stream).unwrap()
        });
        if is_stopped {
            until("all are in", || balancer.metric("evenkeel_listener_open_connections") == 7);
            balancer.process.signal(Signal::TERM);
            assert!(balancer.process.finish().status.success());
        }
        for mut client in clients {
            let ended = client.read_to_end(&mut Vec::new());
            assert!(
                ended
                    .as_ref()
                    .err()
                    .is_none_or(|error| error.kind() == io::ErrorKind::ConnectionReset),
                "{ended:?}"
            );
        }
    }
}

#[test]
fn a_shutdown_tells_an_http2_client_to_go_away_and_finishes_its_streams() {
    let (upstream, release) = HttpUpstream::gated(response(200, noise(1 << 20)));
    let (mut balancer, front) = in_front_of(upstream.address, "");
    run(async {
        let client = Client::connect(front).await;
        let response = client.ask(request("GET", "/"));
        while upstream.requests() == 0 {
            tokio::task::yield_now().await;
        }
        balancer.process.signal(Signal::TERM);
        while client.sender.clone().ready().await.is_ok() {
            tokio::task::yield_now().await;
        }
        drop(release);
        assert!(reply(response).await.unwrap().body == noise(1 << 20));
        client.connection.await.unwrap().unwrap();
    });
    assert!(balancer.process.finish().status.success());
}

#[test]
fn a_client_that_has_gone_quiet_costs_no_buffers_and_is_served_again_in_any_pieces() {
    let upstream = HttpUpstream::named("a");
    let (balancer, front) = crate::http::in_front_of(upstream.address, "");
    let visit = |_| {
        let mut client = HttpClient::connect(front);
        assert_eq!(client.get("/").text(), "a");
        client
    };
    let _warm: Vec<_> = (0..50).map(visit).collect();
    let (before, mut clients) =
        (balancer.process.resident_kib(), (0..400).map(visit).collect::<Vec<_>>());
    let each = balancer.process.resident_kib().saturating_sub(before) / 400;
    assert!(each < 4, "{each} KiB");

    let mut client = clients.remove(0);
    assert_eq!(client.request("GET / HTTP/1.1\r\nHost: a\r\n\r\n\r\nGET / HT").text(), "a");
    let_pass(150);
    assert_eq!(client.request("TP/1.1\r\nHost: a\r\n\r\n").text(), "a");
}
