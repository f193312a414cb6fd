//! Requests and responses: their heads, bodies and trailers, and those that are malformed.

use std::{
    io::{BufReader, Read, Write},
    sync::mpsc,
};

use bytes::Bytes;
use futures_util::future::join_all;
use h3::error::Code;

use super::{
    Edge,
    client::{close_code, raw_exchange, raw_head, reply, request},
    eventually,
};
use crate::kit::{
    http2::{Settings, Upstream, fields, run},
    *,
};

/// Returns the request that an [`HttpUpstream::mirror`] has sent back.
pub fn mirrored(reply: http2::Reply) -> Message {
    Message { first_line: String::new(), headers: Vec::new(), body: reply.body }.mirrored()
}

#[test]
fn a_request_reaches_an_http1_upstream_and_is_logged_and_counted() {
    let upstream = HttpUpstream::mirror();
    let edge = Edge::start(upstream.address, "http3 = true\naccess_log = 'combined'");
    run(async {
        let asked = request("GET", "/a%2Fb?c").header("cookie", "a=1").header("cookie", "b=2");
        let got = edge.connect().await.send(asked, b"").await;
        assert!(got.head.headers.contains_key("date"));
        let seen = mirrored(got);
        assert_eq!(seen.first_line, "GET /a%2Fb?c HTTP/1.1");
        let names = ["host", "cookie", "x-forwarded-proto", "x-forwarded-for"];
        let values = names.map(|name| seen.header(name).unwrap());
        assert_eq!(values, ["localhost", "a=1; b=2", "https", "127.0.0.1"]);
        assert_eq!(seen.header("transfer-encoding"), None);
    });
    let line = "\"GET /a%2Fb?c HTTP/3.0\" 200";
    until("the request is logged", || edge.balancer.process.stdout().contains(line));
    assert_eq!(edge.balancer.metric("evenkeel_listener_http3_connections_total"), 1);
}

#[test]
fn early_hints_come_before_the_response() {
    let hints = b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n";
    let upstream = HttpUpstream::scripted(|_| [hints, &response(200, "page")[..]].concat());
    let edge = Edge::start(upstream.address, "http3 = true");
    run(async {
        let client = edge.connect().await;
        let mut stream = client.ask(request("GET", "/"), b"").await;
        let hints = stream.recv_response().await.unwrap();
        assert_eq!((hints.status().as_u16(), hints.headers()), (103, &fields("link", "</a.css>")));
        assert_eq!(reply(stream).await.unwrap().text(), "page");
    });
}

#[test]
fn responses_over_tcp_announce_http3_in_place_of_the_upstreams_alt_svc() {
    let answer = b"HTTP/1.1 200 OK\r\nAlt-Svc: h3=\":1\"\r\nContent-Length: 0\r\n\r\n";
    let upstream = HttpUpstream::scripted(|_| answer.into());
    let edge = Edge::start(upstream.address, "http3 = true");
    let alt_svc = || {
        let mut stream = edge.authority.client().connect(edge.front, "localhost").unwrap();
        tls::get(&mut stream, "/").unwrap().header("alt-svc").unwrap().to_owned()
    };
    assert_eq!(alt_svc(), format!("h3=\":{}\"; ma=86400", edge.front.port()));
    for (keys, expected) in [
        ("http3 = { alt_svc_port = 443, alt_svc_max_age = '1m' }", "h3=\":443\"; ma=60"),
        ("http3.alt_svc = false", "h3=\":1\""),
    ] {
        edge.balancer.reload(&super::config(edge.front, upstream.address, keys));
        assert_eq!(alt_svc(), expected);
    }
}

#[test]
fn concurrent_bodies_with_and_without_a_length_arrive_whole_despite_loss() {
    let upstream = HttpUpstream::mirror();
    let edge = Edge::start(upstream.address, "http3 = true");
    let relay = Relay::lossy(edge.front, 2);
    run(async {
        let client = &edge.connector().connect(relay.address).await.unwrap();
        let exchange = async |(index, length): (usize, usize)| {
            let mut asked = request("POST", "/");
            if index % 2 == 0 {
                asked = asked.header("content-length", length);
            }
            assert!(mirrored(client.send(asked, &noise(length)).await).body == noise(length));
        };
        let lengths = [0, 0, 1, 2, 5000, 5001, 700_000, 700_001];
        join_all(lengths.into_iter().enumerate().map(exchange)).await;
    });
    assert!(relay.lost() > 10);
}

#[test]
fn a_small_response_is_not_held_up_by_endless_ones_on_its_connection() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        if Message::read(&mut BufReader::new(&stream))?.second_word() == "/small" {
            return stream.write_all(&response(200, noise(50_000)));
        }
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        // This is far more than can be sent before the test ends.
        (0..100_000).try_for_each(|_| stream.write_all(&vec![0; 65_536]))
    });
    let edge = Edge::start(upstream.address, "http3 = true");
    run(async {
        let client = edge.connect().await;
        for _ in 0..4 {
            let mut stream = client.ask(request("GET", "/endless"), b"").await;
            stream.recv_response().await.unwrap();
            tokio::spawn(async move { while let Ok(Some(_)) = stream.recv_data().await {} });
        }
        assert!(client.get("/small").await.body == noise(50_000));
    });
}

#[test]
fn trailers_pass_in_both_directions() {
    let (upstream, seen) = Upstream::recording(Settings::default());
    let edge =
        Edge::before_http2(upstream.address, "http3 = true\nresponse_trailers.add.x-sum = 'back'");
    run(async {
        let client = edge.connect().await;
        let mut stream = client.open(request("POST", "/").header("te", "trailers")).await.unwrap();
        stream.send_data(Bytes::from("body")).await.unwrap();
        stream.send_trailers(fields("x-sum", "forth")).await.unwrap();
        stream.finish().await.unwrap();
        assert_eq!(reply(stream).await.unwrap().trailers.unwrap()["x-sum"], "back");
    });
    let seen = seen.lock().unwrap();
    assert_eq!(seen[0].text(), "body");
    assert_eq!(seen[0].trailers.as_ref().unwrap()["x-sum"], "forth");
}

#[test]
fn a_client_that_expects_100_continue_gets_it_before_it_sends_its_body() {
    let upstream = HttpUpstream::mirror();
    let edge = Edge::start(upstream.address, "http3 = true");
    run(async {
        let client = edge.connect().await;
        let asked =
            request("PUT", "/").header("expect", "100-continue").header("content-length", 2);
        let mut stream = client.open(asked).await.unwrap();
        assert_eq!(stream.recv_response().await.unwrap().status(), 100);
        stream.send_data(Bytes::from("hi")).await.unwrap();
        stream.finish().await.unwrap();
        assert_eq!(mirrored(reply(stream).await.unwrap()).body, b"hi");
    });
}

#[test]
fn a_cancelled_request_closes_its_upstream_connection_and_a_broken_response_resets_its_stream() {
    let (events, seen) = mpsc::channel();
    let upstream = TcpUpstream::scripted(move |mut stream| {
        if Message::read(&mut BufReader::new(&stream))?.second_word() == "/broken" {
            return stream
                .write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na");
        }
        events.send("asked").unwrap();
        let _ = stream.read(&mut [0]);
        events.send("closed").unwrap();
        Ok(())
    });
    let edge = Edge::start(upstream.address, "http3 = true");
    run(async {
        let client = edge.connect().await;
        let mut stream = client.ask(request("GET", "/"), b"").await;
        eventually("the upstream is asked", || seen.try_recv() == Ok("asked")).await;
        stream.stop_sending(Code::H3_REQUEST_CANCELLED);
        eventually("the upstream's connection closes", || seen.try_recv() == Ok("closed")).await;
        let error = reply(client.ask(request("GET", "/broken"), b"").await).await.err().unwrap();
        assert!(error.to_string().contains("H3_INTERNAL_ERROR"), "{error}");
    });
    assert_eq!(edge.balancer.metric("evenkeel_listener_abandoned_requests_total"), 1);
}

#[test]
fn a_malformed_request_gets_400_and_reaches_no_upstream_while_its_connection_goes_on() {
    let upstream = HttpUpstream::named("served");
    let edge = Edge::start(upstream.address, "http3 = true");
    run(async {
        let quic = edge.connector().raw(edge.front).await;
        let with_length = |length, data: &[u8]| [&raw_head(&[0x54, 1, length]), data].concat();
        for malformed in [
            raw_head(b"\x21X\x011"),
            raw_head(b"\x21x\x04a\r\nb"),
            raw_head(b"\x27\x03connection\x05close"),
            raw_head(b"\x24host\x05other"),
            raw_head(b"\xc1"),
            with_length(b'x', b""),
            with_length(b'3', b"\x00\x02ab"),
            with_length(b'1', b"\x00\x02ab"),
            with_length(b'0', b"\x00\x02ab"),
            // The first has `:path` in its trailers, and the second has an empty `host` alone.
            with_length(b'2', b"\x00\x02ab\x01\x03\0\0\xc1"),
            b"\x01\x0b\0\0\xd1\xd7\xc1\x24host\0".to_vec(),
        ] {
            let answer = raw_exchange(&quic, &malformed).await.unwrap();
            assert!(answer.contains("400 Bad Request"), "{malformed:?}: {answer}");
        }
        assert_eq!(upstream.requests(), 0);
        assert!(raw_exchange(&quic, b"").await.unwrap_err().contains(&0x10d.to_string()));
        let with_unknown_frame = [b"\x21\x03abc", &raw_head(b"")[..]].concat();
        assert!(raw_exchange(&quic, &with_unknown_frame).await.unwrap().ends_with("served"));
    });
}

#[test]
fn a_protocol_error_closes_the_connection_with_the_code_of_the_rfc() {
    let upstream = HttpUpstream::named("a");
    let edge = Edge::start(upstream.address, "http3 = true");
    run(async {
        // These are DATA before HEADERS, a truncated frame, and a line from the empty table.
        for (stream, code) in [
            (b"\x00\x01a".to_vec(), 0x105),
            (b"\x01\x09\0".to_vec(), 0x106),
            (raw_head(b"\x80"), 0x200),
        ] {
            let quic = edge.connector().raw(edge.front).await;
            assert!(raw_exchange(&quic, &stream).await.is_err());
            assert_eq!(close_code(&quic).await, code, "{stream:?}");
        }
        // These are a push stream, a control stream that ends, one without SETTINGS, a table that
        // is larger than we allow, and the acknowledgment of a section that we have not sent.
        for (stream, code) in [
            (&b"\x01"[..], 0x103),
            (b"\x00\x04\x00", 0x104),
            (b"\x00\x07\x01\x00", 0x10a),
            (b"\x02\x3f\xe2\x1f", 0x201),
            (b"\x03\x7f\x80\x01\x40\x80", 0x202),
        ] {
            let quic = edge.connector().raw(edge.front).await;
            quic.open_uni().await.unwrap().write_all(stream).await.unwrap();
            assert_eq!(close_code(&quic).await, code, "{stream:?}");
        }
    });
}
