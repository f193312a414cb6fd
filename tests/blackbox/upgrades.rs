//! WebSocket and other upgrades, and what long connections live through.

use std::io::{self, BufRead, BufReader, Read, Write};

use crate::{http::in_front_of, kit::*};

/// Agrees to any upgrade, with a first line in the same write, and then echoes. Other requests get its name.
fn upgrading(name: &'static str) -> TcpUpstream {
    TcpUpstream::scripted(move |stream| {
        let mut reader = BufReader::new(&stream);
        loop {
            let request = Message::read(&mut reader)?;
            let Some(protocol) = request.header("upgrade") else {
                (&stream).write_all(&response(200, name))?;
                continue;
            };
            assert_eq!(request.header("connection"), Some("Upgrade"));
            let head = format!(
                "HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: {protocol}\r\n\r\nfirst\n"
            );
            (&stream).write_all(head.as_bytes())?;
            return io::copy(&mut reader, &mut &stream).map(drop);
        }
    })
}

fn asking_for(protocols: &str) -> String {
    format!(
        "GET / HTTP/1.1\r\nHost: x\r\nConnection: keep-alive, Upgrade\r\nUpgrade: {protocols}\r\n\r\n"
    )
}

fn line(reader: &mut impl BufRead) -> String {
    reader.lines().next().unwrap().unwrap()
}

fn converse<S: Read + Write>(stream: S, end: impl Fn(&mut S)) {
    let mut stream = BufReader::new(stream);
    stream.get_mut().write_all((asking_for("WebSocket") + "early\n").as_bytes()).unwrap();
    let head = Message::read_head(&mut stream).unwrap();
    assert_eq!(
        (head.status(), head.header("upgrade"), head.header("connection")),
        (101, Some("WebSocket"), Some("Upgrade"))
    );
    assert_eq!([line(&mut stream), line(&mut stream)], ["first", "early"]);
    stream.get_mut().write_all(b"last").unwrap();
    end(stream.get_mut());
    assert_eq!(io::read_to_string(stream).unwrap(), "last");
}

#[test]
fn frames_that_come_with_either_head_arrive_once() {
    let (upstream, authority, [plain, secure]) =
        (upgrading("a"), tls::Authority::new(), [(); 2].map(|()| free_address()));
    // The pool speaks HTTP/2, which has no upgrades.
    let config = pool(&[upstream.address])
        + "protocol = 'http2'"
        + &pooled_listener("http", plain)
        + &pooled_listener("http", secure)
        + tls::KEYS;
    let balancer = authority.launch().start(&config);
    converse(connect(plain), |stream| stream.shutdown(std::net::Shutdown::Write).unwrap());
    converse(authority.client().connect(secure, "localhost").unwrap(), |stream| {
        stream.conn.send_close_notify()
    });
    until("both have ended", || balancer.metric("evenkeel_upstream_active") == 0);
}

#[test]
fn only_listed_upgrades_are_offered_to_the_upstream_and_h2c_never() {
    let upstream = upgrading("plain");
    let (balancer, front) = in_front_of(upstream.address, "upgrades = ['SPDY/3.1']");
    for (asked, agreed) in [
        ("spdy/3.1", Some("spdy/3.1")),
        ("h2c, websocket", Some("websocket")),
        ("h2c", None),
        ("other", None),
    ] {
        let response = HttpClient::connect(front).request(asking_for(asked));
        assert_eq!(
            (response.status(), response.header("upgrade")),
            (agreed.map_or(200, |_| 101), agreed)
        );
    }
    let listing_h2c = balancer.preamble.clone()
        + &listener("http", front, &[upstream.address])
        + "upgrades = ['H2C']";
    assert!(
        balancer.rejection_of(|| balancer.replace_file(listing_h2c)).contains("bypass the routes")
    );
}

#[test]
fn a_switch_to_another_protocol_than_was_asked_for_gives_502_and_a_refusal_keeps_http() {
    let switching = crate::http_failures::stalling_after("HTTP/1.1 101 OK\r\nUpgrade: h2c\r\n\r\n");
    let refusing = HttpUpstream::scripted(|request| response(403, request.second_word()));
    for (address, status) in [(switching.address, 502), (refusing.address, 403)] {
        let (_balancer, front) = in_front_of(address, "");
        let mut client = HttpClient::connect(front);
        assert_eq!(
            [client.request(asking_for("websocket")).status(), client.get("/../x").status()],
            [status, 400]
        );
    }
}

#[test]
fn a_tunnel_has_a_timeout_of_its_own() {
    let upstream = upgrading("a");
    for keys in ["idle_timeout = '1s'\ntunnel_timeout = '1h'", "idle_timeout = '1s'"] {
        let (_balancer, front) = in_front_of(upstream.address, keys);
        let mut client = HttpClient::connect(front);
        assert_eq!(client.request(asking_for("websocket")).status(), 101);
        if keys.contains("tunnel") {
            let_pass(1500);
            client.write("still\n");
            assert_eq!([line(&mut client.0), line(&mut client.0)], ["first", "still"]);
        } else {
            assert_eq!(client.rest().unwrap(), "first\n");
        }
    }
}

#[test]
fn long_connections_live_through_200_reloads_in_flat_memory_and_then_use_the_newest_routes() {
    let (old, new, grpc, raw) =
        (upgrading("old"), upgrading("new"), http2::Upstream::echo(), TcpUpstream::named("raw"));
    let [web, tcp] = [(); 2].map(|()| free_address());
    let config = |upstream: &TcpUpstream, round: usize| {
        pool(&[grpc.address])
            + "protocol = 'http2'"
            + &listener("tcp", tcp, &[raw.address])
            + &listener("http", web, &[upstream.address])
            + &format!(
                "idle_timeout = '1h'\nroute = [{{ path = '/grpc', pool = 'main' }}, {{ path = '/{round}', pool = 'main' }}]"
            )
    };
    let balancer = Balancer::start(&config(&old, 0));
    let (mut stream, mut socket, mut idle) =
        (connect(tcp), HttpClient::connect(web), HttpClient::connect(web));
    assert_eq!((read_line(&stream), idle.get("/").text()), ("raw".into(), "old".into()));
    assert_eq!(
        (socket.request(asking_for("websocket")).status(), line(&mut socket.0)),
        (101, "first".into())
    );
    http2::run(async {
        let client = http2::Client::connect(web).await;
        let (response, mut call) = client.open(http2::request("POST", "/grpc/Chat"));
        let (mut answers, mut settled) = (response.await.unwrap().into_body(), 0);
        for round in 1..=200 {
            balancer.reload(&config(if round < 200 { &old } else { &new }, round));
            stream.write_all(b"tcp\n").unwrap();
            socket.write("ws\n");
            call.send_data("grpc".into(), false).unwrap();
            assert_eq!((read_line(&stream), line(&mut socket.0)), ("tcp".into(), "ws".into()));
            assert_eq!(http2::next(&mut answers).await.unwrap().unwrap(), "grpc");
            if round == 50 {
                settled = balancer.process.resident_kib();
            }
        }
        let grown = balancer.process.resident_kib().saturating_sub(settled);
        assert!(grown < 1024, "{grown} KiB");
        assert_eq!(
            (idle.get("/").text(), client.get("/").await.text()),
            ("new".into(), "new".into())
        );
    });
}
