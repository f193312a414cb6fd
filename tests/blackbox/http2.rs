//! HTTP/2 on either side, in any mix with HTTP/1.

use std::{
    io::{BufReader, Read, Write},
    net::SocketAddr,
};

use h2::Reason;

use crate::{
    http::in_front_of,
    http_failures::saying,
    kit::{
        http2::{Client, Settings, Upstream, head, pour, reply, request, run},
        *,
    },
};

/// One worker, so that connections to the upstreams can be counted.
pub fn in_front_of_http2(upstreams: &[SocketAddr], listener_keys: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    let config =
        pool(upstreams) + "protocol = 'http2'" + &pooled_listener("http", front) + listener_keys;
    (Launch { workers: 1, ..Launch::new() }.start(&config), front)
}

#[test]
fn an_http1_upstream_gets_one_cookie_line_one_host_and_a_plain_target() {
    let upstream = HttpUpstream::scripted(|request| {
        let seen = format!(
            "{} {:?}",
            request.first_line,
            ["host", "cookie", "x-forwarded-proto"].map(|name| request.header(name).unwrap())
        );
        format!("HTTP/1.1 200 OK\r\nSet-Cookie: a\r\nConnection: x\r\nSet-Cookie: b\r\nContent-Length: {}\r\n\r\n{seen}", seen.len()).into()
    });
    let (authority, [plain, secure]) = (tls::Authority::new(), [(); 2].map(|()| free_address()));
    let config = pool(&[upstream.address])
        + &pooled_listener("http", plain)
        + &pooled_listener("http", secure)
        + tls::KEYS;
    let _balancer = authority.launch().start(&config);
    run(async {
        for (client, scheme) in [
            (Client::connect(plain).await, "http"),
            (Client::secure(secure, authority.client()).await, "https"),
        ] {
            let asked = request("GET", "/a%2Fb?c")
                .header("cookie", "a=1")
                .header("host", "test")
                .header("cookie", "b=2")
                .header("cookie", "c=3");
            let got = reply(client.ask(asked)).await.unwrap();
            assert_eq!(
                got.text(),
                format!(r#"GET /a%2Fb?c HTTP/1.1 ["test", "a=1; b=2; c=3", "{scheme}"]"#)
            );
            assert_eq!(
                got.head.headers.get_all("set-cookie").iter().collect::<Vec<_>>(),
                ["a", "b"]
            );
            assert!(got.head.headers.contains_key("date"));
        }
    });
}

#[test]
fn an_http1_client_reaches_an_http2_upstream_with_any_framing() {
    let (upstream, seen) = Upstream::recording(Settings::default());
    let (_balancer, front) = in_front_of_http2(&[upstream.address], "");
    let mut client = HttpClient::connect(front);
    let large =
        [&b"PUT /b HTTP/1.1\r\nHost: x\r\nContent-Length: 3000000\r\n\r\n"[..], &noise(3_000_000)]
            .concat();
    assert!(client.request(large).body == noise(3_000_000));
    let chunked = "POST /a?q HTTP/1.1\r\nHost: Shop:81\r\nTE: trailers\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nX-Sum: 1\r\n\r\n";
    assert_eq!(client.request(chunked).text(), "hi");
    assert_eq!(
        client
            .request(
                "PUT / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
            )
            .status(),
        100
    );
    assert_eq!(client.request("go").text(), "go");
    assert_eq!(client.request("OPTIONS * HTTP/1.1\r\nHost:\r\n\r\n").status(), 200);

    let seen = seen.lock().unwrap();
    assert_eq!(
        (seen[1].head.uri.to_string().as_str(), seen[1].head.headers["te"].as_bytes()),
        ("http://Shop:81/a?q", &b"trailers"[..])
    );
    assert_eq!(
        (seen[1].trailers.clone(), seen[1].head.headers.get("host")),
        (Some(http2::fields("x-sum", "1")), None)
    );
    assert_eq!((seen[3].head.uri.path(), upstream.connections()), ("*", 1));
}

#[test]
fn bodies_of_any_length_pass_from_an_http2_client_to_both_kinds_of_upstream() {
    let (one, (two, _)) = (
        HttpUpstream::scripted(|request| response(200, &request.body)),
        Upstream::recording(Settings::default()),
    );
    for (_balancer, front) in [in_front_of(one.address, ""), in_front_of_http2(&[two.address], "")]
    {
        run(async {
            let client = Client::connect(front).await;
            for length in [0, 1, 70_000, 3_000_000] {
                for asked in
                    [request("GET", "/"), request("POST", "/").header("content-length", length)]
                {
                    assert!(client.send(asked, noise(length)).await.unwrap().body == noise(length));
                }
            }
            let (mut response, mut stream) =
                client.open(request("PUT", "/").header("expect", "100-continue"));
            let interim = std::future::poll_fn(|cx| response.poll_informational(cx)).await;
            assert_eq!(interim.unwrap().unwrap().status(), 100);
            stream.send_data("go".into(), true).unwrap();
            assert_eq!(reply(response).await.unwrap().text(), "go");
        });
    }
}

#[test]
fn head_204_and_304_have_no_body_in_any_mix() {
    let one = HttpUpstream::scripted(|request| {
        let length = if request.second_word() == "/204" { "" } else { "Content-Length: 5\r\n" };
        format!("HTTP/1.1 {} X\r\n{length}\r\n", &request.second_word()[1..]).into()
    });
    let two = Upstream::scripted(async |request, mut reply| {
        let mut head = head(request.uri().path()[1..].parse().unwrap());
        if head.status() != 204 {
            *head.headers_mut() = http2::fields("content-length", "5");
        }
        reply.send_response(head, true).map(drop)
    });
    for (_balancer, front) in [in_front_of(one.address, ""), in_front_of_http2(&[two.address], "")]
    {
        let mut old = HttpClient::connect(front);
        for (method, status) in [("HEAD", 200), ("GET", 204), ("GET", 304), ("HEAD", 200)] {
            old.write(format!("{method} /{status} HTTP/1.1\r\nHost: x\r\n\r\n"));
            let by_http1 = Message::read_head(&mut old.0).unwrap();
            let by_http2 = run(async {
                reply(Client::connect(front).await.ask(request(method, &format!("/{status}"))))
                    .await
            })
            .unwrap();
            assert_eq!(
                (by_http1.status(), by_http2.head.status.as_u16(), by_http2.body.len()),
                (status, status, 0)
            );
            if method == "HEAD" {
                assert_eq!(
                    (
                        by_http1.header("content-length"),
                        by_http2.head.headers["content-length"].as_bytes()
                    ),
                    (Some("5"), &b"5"[..])
                );
            }
        }
    }
}

#[test]
fn ambiguous_requests_reach_no_upstream() {
    let upstream = HttpUpstream::named("a");
    let (_balancer, front) = in_front_of(upstream.address, "");
    run(async {
        let client = Client::connect(front).await;
        for asked in [
            request("POST", "/").header("host", "other"),
            request("POST", "/").header("host", "test").header("host", "test"),
            request("POST", "/").header("content-length", 2).header("content-length", 0),
            request("POST", "/").header("content-length", 9),
            request("POST", "/").header("content-length", 1),
            request("POST", "/a/../b"),
            http::Request::post("http://user@test/"),
        ] {
            let shown = format!("{asked:?}");
            assert!(
                client.send(asked, "hi").await.ok().is_none_or(|got| got.head.status == 400),
                "{shown}"
            );
        }
        let refused = reply(client.ask(request("HEAD", "/.."))).await.unwrap();
        assert_eq!(
            (refused.head.status.as_u16(), refused.body.len(), upstream.requests()),
            (400, 0, 0)
        );
        assert_eq!(client.get("/").await.text(), "a");
    });
}

#[test]
fn a_preface_may_come_in_pieces_and_is_refused_where_http2_is_off() {
    let upstream = HttpUpstream::named("a");
    for (keys, is_spoken) in [("", true), ("http2 = false", false)] {
        let (_balancer, front) = in_front_of(upstream.address, keys);
        let (mut stream, mut frame) = (connect(front), [0; 4]);
        stream.write_all(b"PRI").unwrap();
        let_pass(50);
        stream.write_all(b" * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
        assert_eq!(stream.read_exact(&mut frame).is_ok() && frame[3] == 4, is_spoken);
    }
}

#[test]
fn an_early_answer_to_an_upload_always_arrives() {
    let one = saying("HTTP/1.1 413 Too Large\r\nContent-Length: 3\r\nConnection: close\r\n\r\nbig");
    let two = Upstream::scripted(async |_, mut reply| {
        reply.send_response(head(413), false)?.send_data("big".into(), true)
    });
    for (balancer, front) in [in_front_of(one.address, ""), in_front_of_http2(&[two.address], "")] {
        run(async {
            let client = Client::connect(front).await;
            for _ in 0..100 {
                let (response, mut stream) =
                    client.open(request("PUT", "/").header("content-length", 50 << 20));
                let (_, got) = tokio::join!(pour(&mut stream, 1 << 20), reply(response));
                let got = got.unwrap();
                assert_eq!((got.head.status.as_u16(), got.text().as_str()), (413, "big"));
            }
        });
        let mut old = HttpClient::connect(front);
        let got = old.request(
            [
                &b"PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 52428800\r\n\r\n"[..],
                &noise(1 << 20),
            ]
            .concat(),
        );
        assert_eq!((got.status(), got.text().as_str()), (413, "big"));
        assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
    }
}

#[test]
fn an_upstream_that_dies_mid_body_never_looks_complete_in_any_mix() {
    let one = saying("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n");
    let two = Upstream::scripted(async |_, mut reply| {
        let mut stream = reply.send_response(head(200), false)?;
        pour(&mut stream, 1 << 20).await;
        // Even this reason must not pass for an end.
        stream.send_reset(Reason::NO_ERROR);
        Ok(())
    });
    for (_balancer, front) in [in_front_of(one.address, ""), in_front_of_http2(&[two.address], "")]
    {
        let error =
            run(async { reply(Client::connect(front).await.ask(request("GET", "/"))).await })
                .unwrap_err();
        assert_eq!(error.reason(), Some(Reason::INTERNAL_ERROR));
        let mut old = HttpClient::connect(front);
        old.write("GET / HTTP/1.0\r\n\r\n");
        assert_eq!(old.rest().unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    }
}

#[test]
fn a_client_that_resets_its_stream_or_leaves_cancels_its_request() {
    let (report, mut events) = tokio::sync::mpsc::unbounded_channel();
    let also = report.clone();
    let one = TcpUpstream::scripted(move |mut stream| {
        Message::read_head(&mut BufReader::new(&stream))?;
        report.send("asked").unwrap();
        let _ = stream.read(&mut [0]);
        report.send("cancelled").map_err(std::io::Error::other)
    });
    let two = Upstream::scripted(move |_, mut reply| {
        let report = also.clone();
        async move {
            report.send("asked").unwrap();
            std::future::poll_fn(|cx| reply.poll_reset(cx))
                .await
                .map(|_| report.send("cancelled").unwrap())
        }
    });
    for (balancer, front) in [in_front_of(one.address, ""), in_front_of_http2(&[two.address], "")] {
        run(async {
            let client = Client::connect(front).await;
            let first = client.ask(request("GET", "/"));
            assert_eq!(events.recv().await, Some("asked"));
            drop(first);
            assert_eq!(events.recv().await, Some("cancelled"));
            let _second = client.ask(request("GET", "/"));
            assert_eq!(events.recv().await, Some("asked"));
            client.connection.abort();
            assert_eq!(events.recv().await, Some("cancelled"));
        });
        assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
    }
}

#[test]
fn a_reader_that_stalls_holds_memory_flat_and_holds_up_no_other_stream() {
    const SIZE: usize = 64 << 20;
    let upstream = Upstream::scripted(async |request, mut reply| {
        let mut stream = reply.send_response(head(200), false)?;
        pour(&mut stream, if request.uri().path() == "/large" { SIZE } else { 1 << 20 }).await;
        stream.send_data("".into(), true)
    });
    let (balancer, front) = in_front_of_http2(&[upstream.address], "");
    let before = balancer.process.resident_kib();
    run(async {
        let client = Client::connect(front).await;
        let mut stalled: Vec<_> = (0..8).map(|_| client.ask(request("GET", "/large"))).collect();
        for _ in 0..20 {
            assert_eq!(client.get("/small").await.body.len(), 1 << 20);
        }
        let grown = balancer.process.resident_kib().saturating_sub(before);
        assert!(grown < 12 << 10, "{grown} KiB");
        assert_eq!(reply(stalled.remove(0)).await.unwrap().body.len(), SIZE);
    });
    assert_eq!(upstream.connections(), 1);
}

#[test]
fn a_burst_shares_one_connection_until_the_upstreams_streams_run_out() {
    for (max_streams, connections) in [(None, 1), (Some(10), 4)] {
        let all_are_in = std::sync::Arc::new(tokio::sync::Barrier::new(40));
        let upstream = Upstream::with(Settings { max_streams, tls: None }, move |_, mut reply| {
            let all_are_in = all_are_in.clone();
            async move {
                all_are_in.wait().await;
                http2::answer(&mut reply, "done")
            }
        });
        let (_balancer, front) = in_front_of_http2(&[upstream.address], "");
        run(async {
            let client = Client::connect(front).await;
            for response in (0..40).map(|_| client.ask(request("GET", "/"))).collect::<Vec<_>>() {
                assert_eq!(reply(response).await.unwrap().text(), "done");
            }
        });
        assert_eq!(upstream.connections(), connections);
    }
}

#[test]
fn an_upstream_that_does_not_speak_http2_is_passed_over_and_named_as_such() {
    let (wrong, right) = (saying("HTTP/1.1 400 Bad Request\r\n\r\n"), Upstream::named("right"));
    let (balancer, front) = in_front_of_http2(&[wrong.address, right.address], "");
    until("it is ejected", || {
        assert_eq!(
            HttpClient::connect(front)
                .request("POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\n\r\n.")
                .text(),
            "right"
        );
        balancer.times_logged("does the upstream speak it?") > 0
    });
}

#[test]
fn a_window_of_tiny_frames_takes_no_more_memory_than_its_bytes() {
    const FRAMES: usize = 100_000;
    let (done, all_sent) = std::sync::mpsc::channel();
    let upstream = Upstream::scripted(move |_, mut reply| {
        let done = done.clone();
        async move {
            let mut stream = reply.send_response(head(200), false)?;
            for _ in 0..FRAMES {
                pour(&mut stream, 1).await;
                tokio::task::yield_now().await;
            }
            done.send(()).unwrap();
            stream.send_data(bytes::Bytes::new(), true)
        }
    });
    let (balancer, front) = in_front_of_http2(&[upstream.address], "");
    run(async {
        let (client, before) = (Client::connect(front).await, balancer.process.resident_kib());
        let response = client.ask(request("GET", "/"));
        while all_sent.try_recv().is_err() {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        let grown = balancer.process.resident_kib().saturating_sub(before);
        assert_eq!(reply(response).await.unwrap().body.len(), FRAMES);
        assert!(grown < 8 << 10, "{grown} KiB");
    });
}

#[test]
fn what_an_http2_upstream_never_promised_to_take_is_no_mark_against_it() {
    let upstream = Upstream::named("a");
    let (balancer, front) = in_front_of_http2(&[upstream.address], "");
    for (headers, status) in
        [("Host: [::::::::::]", 400), ("Host: x\r\nConnection: upgrade\r\nUpgrade: websocket", 502)]
    {
        let request = format!("GET / HTTP/1.1\r\n{headers}\r\n\r\n");
        assert_eq!(HttpClient::connect(front).request(request).status(), status);
    }
    run(async {
        let empty = request("GET", "/").header("content-length", "");
        assert_eq!(reply(Client::connect(front).await.ask(empty)).await.unwrap().head.status, 400);
    });
    assert_eq!(balancer.upstream(upstream.address)["failures"], 0);
}

#[test]
fn a_preface_that_never_ends_is_bounded_like_any_head() {
    let (_balancer, front) =
        in_front_of(free_address(), "header_timeout = '100ms'\nidle_timeout = '1h'");
    let mut client = HttpClient::connect(front);
    client.write("PRI * ");
    assert_eq!(client.response().status(), 408);
}
