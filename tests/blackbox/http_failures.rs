//! Exchanges that go wrong, and what the client is told.

use std::io::{BufReader, Read, Write};

use crate::{http::in_front_of, kit::*};

/// Reads a request's head, says `answer`, and hangs up.
pub fn saying(answer: &'static str) -> TcpUpstream {
    TcpUpstream::scripted(move |mut stream| {
        Message::read_head(&mut BufReader::new(&stream))?;
        stream.write_all(answer.as_bytes())
    })
}

/// Reads for ever, after saying `answer` to the first head.
pub fn stalling_after(answer: &'static str) -> TcpUpstream {
    TcpUpstream::scripted(move |mut stream| {
        Message::read_head(&mut BufReader::new(&stream))?;
        stream.write_all(answer.as_bytes())?;
        stream.read_to_end(&mut Vec::new()).map(drop)
    })
}

#[test]
fn an_upstream_that_refuses_hangs_up_or_talks_nonsense_gives_502() {
    let upstreams = [saying(""), saying("SSH-2.0\r\n"), saying("HTTP/1.1 101 Switching\r\n\r\n")];
    for address in upstreams.iter().map(|upstream| upstream.address).chain([free_address()]) {
        let (balancer, front) = in_front_of(address, "");
        let mut client = HttpClient::connect(front);
        assert_eq!([client.get("/").status(), client.get("/").status()], [502, 502]);
        assert_eq!(balancer.metric(r#"evenkeel_listener_requests_total{class="5xx"}"#), 2);
    }
}

#[test]
fn an_upstream_too_slow_to_connect_or_to_answer_gives_504() {
    let (hole, silent) = (BlackHole::new(), stalling_after(""));
    for (address, key) in [
        (hole.address, "connect_timeout"),
        (hole.address, "idle_timeout"),
        (silent.address, "response_timeout"),
        (silent.address, "idle_timeout"),
    ] {
        let (_balancer, front) = in_front_of(address, &format!("{key} = '1s'"));
        assert_eq!(get(front, "/").status(), 504, "{key}");
    }
}

#[test]
fn a_response_that_is_cut_short_or_stalls_never_looks_complete() {
    const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n";
    for upstream in [
        saying(CHUNKED),
        stalling_after(CHUNKED),
        saying("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhi"),
    ] {
        let (_balancer, front) = in_front_of(upstream.address, "idle_timeout = '1s'");
        // An HTTP/1.0 client has only the way in which the connection ends to go by.
        let mut client = HttpClient::connect(front);
        client.write("GET / HTTP/1.0\r\n\r\n");
        assert_eq!(client.rest().unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    }
}

#[test]
fn a_stale_connection_costs_no_get_and_repeats_no_post() {
    let (report, methods) = std::sync::mpsc::channel();
    let upstream = TcpUpstream::scripted(move |stream| {
        let mut reader = BufReader::new(&stream);
        report.send(Message::read(&mut reader)?.first_line).unwrap();
        (&stream).write_all(&response(200, "first"))?;
        report.send(Message::read(&mut reader)?.first_line).map_err(std::io::Error::other)
    });
    let (balancer, front) = in_front_of(upstream.address, "");
    let mut client = HttpClient::connect(front);
    (0..5).for_each(|_| assert_eq!(client.get("/").status(), 200));
    assert_eq!(
        client.request("POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 0\r\n\r\n").status(),
        502
    );
    assert_eq!(methods.try_iter().filter(|line| line.starts_with("POST")).count(), 1);
    assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
}

#[test]
fn a_post_is_not_lost_to_a_connection_that_closed_while_idle() {
    let (report, closed) = std::sync::mpsc::channel();
    let upstream = TcpUpstream::scripted(move |mut stream| {
        Message::read(&mut BufReader::new(&stream))?;
        stream.write_all(&response(200, "once"))?;
        stream.shutdown(std::net::Shutdown::Both)?;
        report.send(()).map_err(std::io::Error::other)
    });
    let (_balancer, front) = in_front_of(upstream.address, "");
    let mut client = HttpClient::connect(front);
    for _ in 0..20 {
        assert_eq!(
            client.request("POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nhi").text(),
            "once"
        );
        closed.recv_timeout(PATIENCE).unwrap();
    }
}

#[test]
fn requests_that_cannot_be_passed_on_safely_are_refused() {
    let upstream = HttpUpstream::named("a");
    let (_balancer, front) = in_front_of(upstream.address, "");
    let huge = format!("GET / HTTP/1.1\r\nHost: x\r\nBig: {}\r\n\r\n", "x".repeat(66_000));
    for (request, status) in [
        ("GET / HTTP/1.1\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: a/b\r\n\r\n", 400),
        ("GET http://user@a/ HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        ("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        ("POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
        ("POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 501),
        ("GET / HTTP/1.1\r\nHost: a:1:b\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: a\r\nX: a\0b\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: a\r\nX: a\rb\r\n\r\n", 400),
        ("GET / HTTP/1.1\r\nHost: a\r\nX: a\r\n folded\r\n\r\n", 400),
        ("GET /\u{1} HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        ("GET * HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        ("GET a:80 HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        ("POST / HTTP/1.1\r\nHost: a\r\nContent-Length : 1\r\n\r\nx", 400),
        ("POST / HTTP/1.1\r\nHost: a\r\nContent-Length: +1\r\n\r\nx", 400),
        ("POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        ("POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1;\nx\r\n0\r\n\r\n", 400),
        (
            "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nxy\r\n0\r\n\r\n",
            400,
        ),
        ("CONNECT a:443 HTTP/1.1\r\nHost: a\r\n\r\n", 405),
        ("\u{16}\u{3}\u{1} hello\r\n\r\n", 400),
        (&huge, 431),
    ] {
        assert_eq!(HttpClient::connect(front).request(request).status(), status, "{request:.80}");
    }
    assert_eq!(upstream.requests(), 0);
}

#[test]
fn a_request_hidden_in_a_body_never_becomes_a_second_one() {
    const HIDDEN: &str = "GET /hidden HTTP/1.1\r\nHost: a\r\n\r\n";
    let (upstream, length) = (HttpUpstream::mirror(), HIDDEN.len());
    let (_balancer, front) = in_front_of(upstream.address, "");
    for (framing, body) in [
        (
            format!(
                "Connection: close, content-length\r\nContent-Length: {length}\r\n\r\n{HIDDEN}"
            ),
            HIDDEN,
        ),
        (
            format!(
                "Connection: close, transfer-encoding\r\nTransfer-Encoding: chunked\r\n\r\n{length:x}\r\n{HIDDEN}\r\n0\r\n\r\n"
            ),
            HIDDEN,
        ),
    ] {
        let (mut client, before) = (HttpClient::connect(front), upstream.requests());
        assert_eq!(
            client.request(format!("GET / HTTP/1.1\r\nHost: a\r\n{framing}")).mirrored().text(),
            body
        );
        assert_eq!(
            (client.rest().unwrap().as_str(), upstream.requests()),
            ("", before + 1),
            "{framing}"
        );
    }
}

#[test]
fn a_stalled_upload_gives_408_and_is_not_held_against_the_upstream() {
    let upstream = HttpUpstream::named("a");
    let (balancer, front) = in_front_of(upstream.address, "idle_timeout = '1s'");
    let mut client = HttpClient::connect(front);
    let response = client.request("PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nhalf");
    assert_eq!((response.status(), response.header("connection")), (408, Some("close")));
    assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
}

#[test]
fn a_slow_but_steady_upload_outlasts_the_timeouts() {
    let upstream = HttpUpstream::mirror();
    let (_balancer, front) = in_front_of(upstream.address, "idle_timeout = '2s'");
    let mut client = HttpClient::connect(front);
    client.write("PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 60\r\n\r\n");
    for _ in 0..60 {
        let_pass(50);
        client.write(".");
    }
    assert_eq!(client.response().mirrored().body.len(), 60);
}

#[test]
fn silent_idle_and_trickling_clients_are_closed_at_the_idle_timeout() {
    let upstream = HttpUpstream::named("a");
    let (balancer, front) = in_front_of(upstream.address, "idle_timeout = '1s'");
    let [mut silent, mut idle, mut trickling] = [(); 3].map(|()| HttpClient::connect(front));
    assert_eq!(idle.get("/").text(), "a");
    trickling.write("GET / HTTP/1.1\r\nSlow: ");
    until("the trickle is cut off", || trickling.0.get_mut().write_all(b"x").is_err());
    assert_eq!((silent.rest().unwrap(), idle.rest().unwrap()), (String::new(), String::new()));
    until("all are gone", || balancer.metric("evenkeel_listener_open_connections") == 0);
}

#[test]
fn an_early_answer_to_an_upload_always_arrives() {
    let upstream =
        saying("HTTP/1.1 413 Too Large\r\nContent-Length: 3\r\nConnection: close\r\n\r\nbig");
    let (balancer, front) = in_front_of(upstream.address, "");
    for _ in 0..100 {
        let mut client = HttpClient::connect(front);
        client.write("PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 5000000\r\n\r\n");
        let mut uploader = client.0.get_ref().try_clone().unwrap();
        let upload = std::thread::spawn(move || {
            std::io::copy(&mut std::io::repeat(0).take(5_000_000), &mut uploader)
        });
        let response = client.response();
        assert_eq!((response.status(), response.text().as_str()), (413, "big"));
        let _ = upload.join().unwrap();
    }
    assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
}

#[test]
fn a_client_that_closes_or_resets_its_connection_cancels_its_request() {
    let answers = ["", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"];
    let lingers = [None, Some(std::time::Duration::ZERO)];
    for (answer, linger) in
        answers.into_iter().flat_map(|answer| lingers.map(|linger| (answer, linger)))
    {
        let (report, events) = std::sync::mpsc::channel();
        let upstream = TcpUpstream::scripted(move |mut stream| {
            Message::read_head(&mut BufReader::new(&stream))?;
            stream.write_all(answer.as_bytes())?;
            report.send("asked").unwrap();
            let _ = stream.read(&mut [0]);
            report.send("cancelled").map_err(std::io::Error::other)
        });
        let (balancer, front) = in_front_of(upstream.address, "idle_timeout = '1h'");
        let mut client = HttpClient::connect(front);
        client.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
        assert_eq!(events.recv_timeout(PATIENCE), Ok("asked"));
        if !answer.is_empty() {
            Message::read_head(&mut client.0).unwrap();
        }
        socket2::SockRef::from(client.0.get_ref()).set_linger(linger).unwrap();
        drop(client);
        assert_eq!(events.recv_timeout(PATIENCE), Ok("cancelled"));
        assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
    }
}

#[test]
fn odd_framing_from_an_upstream_is_mended_or_gives_502() {
    for (method, answer, status) in [
        ("HEAD", "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 2\r\n\r\n", 200),
        ("GET", "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked,\r\n\r\n0\r\n\r\n", 502),
    ] {
        let upstream = saying(answer);
        let (_balancer, front) = in_front_of(upstream.address, "");
        let mut client = HttpClient::connect(front);
        client.write(format!("{method} / HTTP/1.1\r\nHost: x\r\n\r\n"));
        assert_eq!(Message::read_head(&mut client.0).unwrap().status(), status);
    }
}

#[test]
fn a_response_that_breaks_off_at_once_still_shows_its_head_and_is_counted() {
    let upstream = saying("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf");
    let (balancer, front) = in_front_of(upstream.address, "");
    for _ in 0..20 {
        let mut client = HttpClient::connect(front);
        client.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
        assert_eq!(Message::read_head(&mut client.0).unwrap().status(), 200);
        assert!(client.rest().is_err());
    }
    balancer.await_log("the response was truncated");
    let upstream = balancer.upstream(upstream.address);
    assert_eq!((&upstream["failures"], &upstream["state"]), (&20.into(), &"up".into()));
}

#[test]
fn a_reset_that_meets_the_upload_first_still_marks_the_response_as_cut() {
    // It closes on unread input, which sends a reset.
    let upstream = TcpUpstream::scripted(|mut stream| {
        Message::read_head(&mut BufReader::new(&stream))?;
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\nhalf")?;
        stream.peek(&mut [0]).map(drop)
    });
    let (_balancer, front) = in_front_of(upstream.address, "");
    for _ in 0..20 {
        let mut client = HttpClient::connect(front);
        client.write("PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999\r\n\r\n");
        let mut response = Message::read_head(&mut client.0).unwrap();
        let _ = client.0.get_mut().write_all(&[0; 16_000].repeat(64));
        assert!(response.read_body(&mut client.0).is_err());
    }
}

#[test]
fn an_upstream_that_gives_up_on_a_stalled_upload_is_not_blamed() {
    let upstream = TcpUpstream::scripted(|stream| {
        stream.set_read_timeout(Some(std::time::Duration::from_millis(2500)))?;
        Message::read(&mut BufReader::new(&stream)).map(drop)
    });
    let (balancer, front) = in_front_of(upstream.address, "");
    let stalled = "POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nhalf";
    assert_eq!(HttpClient::connect(front).request(stalled).status(), 408);
    assert_eq!(balancer.upstream(upstream.address)["failures"], 0);
}

#[test]
fn a_response_after_which_the_connection_closes_says_so() {
    for (answer, request) in [
        (
            "HTTP/1.1 413 No\r\nContent-Length: 0\r\n\r\n",
            "PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nhalf",
        ),
        ("HTTP/1.1 200 OK\r\n\r\nno length", "GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n"),
    ] {
        let upstream = stalling_after(answer);
        let (_balancer, front) = in_front_of(upstream.address, "");
        assert_eq!(HttpClient::connect(front).request(request).header("connection"), Some("close"));
    }
}
