//! The limits, timeouts and access rules that HTTP/3 shares with HTTP/2.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use quinn::crypto::rustls::QuicClientConfig;

use super::{
    Edge,
    client::{
        Connector, NO_ERROR, close_code, headers_frame, raw_exchange, raw_head, reply, request,
    },
    eventually,
};
use crate::kit::{http2::run, *};

#[test]
fn connections_over_a_limit_or_from_a_denied_address_get_the_status_that_tcp_gets() {
    let upstream = HttpUpstream::named("a");
    let keys =
        "http3 = true\nmax_connections = 3\nmax_connections_per_client = 1\ndeny = ['127.0.0.9']";
    let edge = Edge::start(upstream.address, keys);
    run(async {
        let mut clients = Vec::new();
        for (host, status) in [(9, 403), (1, 200), (1, 429), (2, 200), (3, 200), (4, 503)] {
            let connector = Connector { source: [127, 0, 0, host], ..edge.connector() };
            let client = connector.connect(edge.front).await.unwrap();
            assert_eq!(client.get("/").await.head.status, status, "from 127.0.0.{host}");
            clients.push(client);
        }
        assert_eq!(close_code(&clients[0].quic).await, NO_ERROR);
        let mut over_tcp = edge.authority.client().connect(edge.front, "localhost").unwrap();
        assert_eq!(tls::get(&mut over_tcp, "/").unwrap().status(), 503);

        clients[1].move_to([127, 0, 0, 9]);
        assert_eq!(close_code(&clients[1].quic).await, 0x10c);
    });
    assert_eq!(upstream.requests(), 3);
}

#[test]
fn a_peer_that_has_to_send_a_proxy_header_is_refused() {
    let upstream = HttpUpstream::named("a");
    let edge = Edge::start(upstream.address, "http3 = true\nproxy_protocol_from = ['127.0.0.1']");
    run(async { assert!(edge.connector().connect(edge.front).await.is_err()) });
    edge.balancer.await_log("QUIC has no PROXY header");
}

#[test]
fn a_head_over_max_header_size_gets_431_before_all_of_it_has_arrived() {
    let upstream = HttpUpstream::named("served");
    let edge = Edge::start(upstream.address, "http3 = true\nmax_header_size = '1KiB'");
    run(async {
        let quic = edge.connector().raw(edge.front).await;
        // The first says that it has a gigabyte. The second is small until it is decoded.
        for head in [b"\x01\xbf\xff\xff\xff".to_vec(), raw_head(&[0xdf; 100])] {
            assert!(raw_exchange(&quic, &head).await.unwrap().contains("431 Request Header"));
        }
        assert!(raw_exchange(&quic, &raw_head(&[0xdf; 5])).await.unwrap().ends_with("served"));
    });
}

#[test]
fn trailers_over_max_header_size_get_400() {
    let upstream = HttpUpstream::named("served");
    let edge = Edge::start(upstream.address, "http3 = true\nmax_header_size = '8KiB'");
    run(async {
        let quic = edge.connector().raw(edge.front).await;
        // Each line is `x: 1`, which counts as 34 bytes.
        for (lines, expected) in [(240, "served"), (241, "400 Bad"), (2500, "400 Bad")] {
            let trailers = headers_frame(&[&b"\0\0"[..], &b"\x21x\x011".repeat(lines)].concat());
            let request = [&raw_head(b"")[..], b"\x00\x02ab", &trailers].concat();
            let answer = raw_exchange(&quic, &request).await.unwrap();
            assert!(answer.contains(expected), "{lines} lines: {answer}");
        }
    });
}

#[test]
fn a_tls_hello_over_32_kib_fails_the_handshake() {
    let edge = Edge::start(free_address(), "http3 = true");
    run(async {
        for (kib, is_accepted) in [(29, true), (35, false)] {
            let mut tls = edge.authority.client().offering(&["h3"]).0;
            tls.alpn_protocols.extend(vec![vec![b'x'; 255]; 4 * kib]);
            let tls = Arc::new(QuicClientConfig::try_from(tls).unwrap());
            let connector = Connector { config: quinn::ClientConfig::new(tls), ..edge.connector() };
            match connector.begin(edge.front).1.await {
                Ok(_) => assert!(is_accepted),
                Err(error) => {
                    assert!(!is_accepted, "{error}");
                    assert!(error.to_string().contains("invalid ClientHello"), "{error}");
                }
            }
        }
    });
}

#[test]
fn a_client_may_open_8_unidirectional_streams_and_send_256_kib_ahead_on_a_stream() {
    let edge = Edge::start(free_address(), "http3 = true");
    run(async {
        let quic = edge.connector().raw(edge.front).await;
        let streams: Vec<_> = (0..20).map_while(|_| quic.open_uni().now_or_never()).collect();
        assert_eq!(streams.iter().flatten().count(), 8);

        let (mut sending, _receiving) = quic.open_bi().await.unwrap();
        assert_eq!(sending.write(&vec![0; 1 << 20]).await.unwrap(), 256 << 10);
    });
}

#[test]
fn a_request_beyond_max_streams_waits_for_another_to_end() {
    let (upstream, release) = HttpUpstream::gated(response(200, "a"));
    let edge = Edge::start(upstream.address, "http3 = true\nmax_streams = 2");
    run(async {
        let client = edge.connect().await;
        let first = client.ask(request("GET", "/"), b"").await;
        let second = client.ask(request("GET", "/"), b"").await;
        let third = tokio::time::timeout(Duration::from_millis(200), client.get("/"));
        assert!(third.await.is_err());
        assert_eq!(client.quic.stats().frame_rx.max_streams_bidi, 0);
        drop(release);
        for stream in [first, second] {
            assert_eq!(reply(stream).await.unwrap().text(), "a");
        }
        for _ in 0..10 {
            assert_eq!(client.get("/").await.text(), "a");
        }
    });
}

#[test]
fn a_connection_is_closed_gracefully_after_max_requests_or_when_it_is_idle() {
    let upstream = HttpUpstream::named("a");
    for keys in ["max_requests = 1", "keep_alive_timeout = '100ms'"] {
        let edge = Edge::start(upstream.address, &format!("http3 = true\n{keys}"));
        run(async {
            let quic = edge.connector().raw(edge.front).await;
            assert!(raw_exchange(&quic, &raw_head(b"")).await.unwrap().ends_with('a'));
            let mut control = quic.accept_uni().await.unwrap();
            let mut frames = Vec::new();
            while let Ok(Some(chunk)) = control.read_chunk(100, true).await {
                frames.extend_from_slice(&chunk.bytes);
            }
            // The first GOAWAY names the last stream of all, and the second the next one.
            let go_aways = b"\x07\x08\xff\xff\xff\xff\xff\xff\xff\xfc\x07\x01\x04";
            assert!(frames.ends_with(go_aways), "{frames:?}");
            assert_eq!(close_code(&quic).await, NO_ERROR);
        });
        until("the connection is no longer counted", || edge.open_connections() == 0);
    }
}

#[test]
fn a_stalled_head_upload_or_download_ends_only_its_own_stream() {
    let upstream = HttpUpstream::scripted(|request| {
        response(200, vec![0; if request.second_word() == "/large" { 4 << 20 } else { 1 }])
    });
    let keys =
        "http3 = true\nheader_timeout = '2s'\nbody_timeout = '300ms'\nwrite_timeout = '300ms'";
    let edge = Edge::start(upstream.address, keys);
    run(async {
        let client = edge.connect().await;
        let (mut sending, mut receiving) = client.quic.open_bi().await.unwrap();
        sending.write_all(&raw_head(b"")[..5]).await.unwrap();
        let mut upload = client.open(request("POST", "/")).await.unwrap();
        upload.send_data(Bytes::from("a")).await.unwrap();
        let (mut asking, mut download) = client.quic.open_bi().await.unwrap();
        asking.write_all(b"\x01\x17\0\0\xd1\xd7\x51\x06/large\x50\x09localhost").await.unwrap();
        asking.finish().unwrap();

        assert_eq!(reply(upload).await.unwrap().head.status, 408);
        assert_eq!(download.received_reset().await.unwrap(), Some(0x10c_u32.into()));
        assert_eq!(receiving.received_reset().await.unwrap(), Some(0x10d_u32.into()));
        assert_eq!(client.get("/").await.head.status, 200);
    });
}

#[test]
fn a_download_that_makes_progress_outlasts_write_timeout_after_goaway() {
    let upstream = HttpUpstream::scripted(|_| response(200, noise(100_000)));
    let edge =
        Edge::start(upstream.address, "http3 = true\nmax_requests = 1\nwrite_timeout = '2s'");
    // The response fits in the send buffer, and takes 4 s over this path.
    let relay = Relay::new(edge.front, |direction| {
        if direction == Direction::ToClient {
            std::thread::sleep(Duration::from_millis(50));
        }
        false
    });
    run(async {
        let client = edge.connector().connect(relay.address).await.unwrap();
        assert!(client.get("/").await.body == noise(100_000));
    });
}

#[test]
fn a_silent_client_keeps_its_connection_while_it_waits_for_a_slow_upstream() {
    let (upstream, release) = HttpUpstream::gated(response(200, "late"));
    let edge = Edge::start(upstream.address, "http3 = true\nresponse_timeout = '1m'");
    run(async {
        let mut connector = edge.connector();
        let mut transport = quinn::TransportConfig::default();
        transport.max_idle_timeout(Duration::from_secs(3).try_into().ok());
        connector.config.transport_config(Arc::new(transport));
        let client = connector.connect(edge.front).await.unwrap();
        let stream = client.ask(request("GET", "/"), b"").await;
        tokio::time::sleep(Duration::from_secs(4)).await;
        drop(release);
        assert_eq!(reply(stream).await.unwrap().text(), "late");
    });
}

#[test]
fn a_client_that_cancels_requests_too_fast_is_disconnected() {
    let upstream = HttpUpstream::named("a");
    let edge = Edge::start(upstream.address, "http3 = true\nmax_streams = 20");
    run(async {
        let quic = edge.connector().raw(edge.front).await;
        for _ in 0..20_000 {
            let Ok((mut sending, _)) = quic.open_bi().await else { break };
            let _ = sending.reset(0x10c_u32.into());
        }
        assert_eq!(close_code(&quic).await, 0x107);
        eventually("the connection is no longer counted", || edge.open_connections() == 0).await;
    });
}

#[test]
fn a_listener_that_cannot_have_http3_is_told_why() {
    let listener = |keys: &str| format!("[[listener]]\nupstreams = ['127.0.0.1:1']\n{keys}");
    let http3 = |keys: &str| listener(&format!("protocol = 'http'\nhttp3 = true\n{keys}"));
    let secure = format!("listen = ':443'\n{}", tls::KEYS);
    for (config, cause) in [
        (http3("listen = ':443'"), "`http3` needs `tls`"),
        (http3(&format!("{secure}tls.max_version = '1.2'")), "needs TLS 1.3"),
        (http3(&format!("listen = 'unix:/run/a'\n{}", tls::KEYS)), "Unix socket does not carry"),
        (http3(&secure) + &listener("protocol = 'udp'\nlisten = ':443'"), "listens on UDP :443"),
    ] {
        let error = config_error(&config);
        assert!(error.contains(cause), "{error}");
    }
}
