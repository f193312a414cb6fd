//! Exchanges that go well.

use std::{
    io::{self, BufReader, Read, Write},
    net::{Shutdown, SocketAddr},
};

use crate::kit::*;

pub fn in_front_of(upstream: SocketAddr, listener_keys: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    (Balancer::start(&(listener("http", front, &[upstream]) + listener_keys)), front)
}

#[test]
fn the_target_and_host_pass_through_and_forwarding_headers_are_set() {
    let (upstream, port) = (HttpUpstream::mirror(), free_port());
    // On a dual-stack socket the client's address arrives IPv4-mapped.
    let _balancer = Balancer::start(&listener("http", port, &[upstream.address]));
    let request = "GET /a%2Fb//c?d=e HTTP/1.1\r\nHost: Shop.example:81\r\nX-Mine: 1\r\n\r\n";
    let seen = HttpClient::connect(([127, 0, 0, 1], port).into()).request(request).mirrored();
    assert_eq!(seen.first_line, "GET /a%2Fb//c?d=e HTTP/1.1");
    let mut headers: Vec<_> =
        seen.headers.iter().map(|(name, value)| format!("{name}: {value}")).collect();
    headers.sort();
    assert_eq!(
        headers,
        [
            "host: Shop.example:81",
            "x-forwarded-for: 127.0.0.1",
            "x-forwarded-proto: http",
            "x-mine: 1"
        ]
    );
}

const FORGED: &str = "GET / HTTP/1.1\r\nHost: x\r\nX-Forwarded-For: 192.0.2.1\r\nX-Forwarded-For: 192.0.2.2\r\n\
    X-Forwarded-Proto: https\r\nX_Forwarded_Host: evil\r\nX-Real-IP: 192.0.2.1\r\nForwarded: for=192.0.2.1\r\n\r\n";

#[test]
fn an_untrusted_clients_forwarding_headers_are_replaced() {
    let upstream = HttpUpstream::mirror();
    let (_balancer, front) = in_front_of(upstream.address, "trusted_proxies = ['10.0.0.0/8']");
    let seen = HttpClient::connect(front).request(FORGED).mirrored();
    assert_eq!(
        (seen.header("x-forwarded-for"), seen.header("x-forwarded-proto")),
        (Some("127.0.0.1"), Some("http"))
    );
    assert_eq!(seen.headers.len(), 3, "{seen:?}");
}

#[test]
fn a_trusted_proxys_forwarding_headers_are_continued() {
    let upstream = HttpUpstream::mirror();
    let (_balancer, front) = in_front_of(upstream.address, "trusted_proxies = ['127.0.0.0/8']");
    let seen = HttpClient::connect(front).request(FORGED).mirrored();
    assert_eq!(seen.header("x-forwarded-for"), Some("192.0.2.1, 192.0.2.2, 127.0.0.1"));
    assert_eq!(
        (seen.header("x-forwarded-proto"), seen.header("x-real-ip")),
        (Some("https"), Some("192.0.2.1"))
    );
}

#[test]
fn hop_by_hop_headers_stop_here_and_cannot_take_ours_with_them() {
    let upstream = HttpUpstream::mirror();
    let (_balancer, front) = in_front_of(upstream.address, "");
    let request = "POST / HTTP/1.1\r\nHost: x\r\nConnection: keep-alive, X-Hop, Host\r\n\
        Connection: x-forwarded-for,content-length\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\nTE: gzip\r\nUpgrade: h2c\r\n\
        Proxy-Authorization: x\r\nProxy-Connection: close\r\nContent-Length: 2\r\n\r\nhi";
    let seen = HttpClient::connect(front).request(request).mirrored();
    let mut names: Vec<_> = seen.headers.iter().map(|(name, _)| name).collect();
    names.sort();
    assert_eq!(names, ["content-length", "host", "x-forwarded-for", "x-forwarded-proto"]);
    assert_eq!(seen.body, b"hi");
}

#[test]
fn an_upstreams_hop_by_hop_headers_do_not_reach_or_close_the_client() {
    let upstream = HttpUpstream::scripted(|_| {
        b"HTTP/1.0 200 OK\r\nConnection: close, x-hop\r\nX-Hop: 1\r\nKeep-Alive: max=1\r\nSet-Cookie: a\r\n\
          Set-Cookie: b\r\nContent-Length: 0\r\n\r\n".to_vec()
    });
    let (_balancer, front) = in_front_of(upstream.address, "");
    let mut client = HttpClient::connect(front);
    for _ in 0..2 {
        let response = client.get("/");
        assert_eq!(response.first_line, "HTTP/1.1 200 OK");
        let mut names: Vec<_> = response.headers.iter().map(|(name, _)| name).collect();
        names.sort();
        assert_eq!(names, ["content-length", "date", "set-cookie", "set-cookie"]);
    }
}

#[test]
fn every_kind_of_exchange_reuses_one_upstream_connection() {
    let upstream = HttpUpstream::scripted(|request| match request.second_word() {
        "/chunked" => {
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n".to_vec()
        }
        "/head" => b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n".to_vec(),
        "/empty" => b"HTTP/1.1 204 No Content\r\n\r\n".to_vec(),
        "/large" => response(200, noise(3 << 20)),
        _ => response(200, &request.body),
    });
    let front = free_address();
    let _balancer =
        Launch { workers: 1, ..Launch::new() }.start(&listener("http", front, &[upstream.address]));
    for _ in 0..3 {
        let mut client = HttpClient::connect(front);
        assert_eq!(client.get("/chunked").text(), "hi");
        client.write("HEAD /head HTTP/1.1\r\nHost: x\r\n\r\n");
        assert_eq!(Message::read_head(&mut client.0).unwrap().header("content-length"), Some("5"));
        assert_eq!(client.get("/empty").status(), 204);
        assert!(client.get("/large").body == noise(3 << 20));
        assert_eq!(
            client.request("PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nup").text(),
            "up"
        );
        let chunked_get =
            "GET / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nup\r\n0\r\n\r\n";
        assert_eq!(client.request(chunked_get).text(), "up");
    }
    assert_eq!((upstream.requests(), upstream.connections()), (18, 1));
}

#[test]
fn bodies_stream_both_ways_at_once() {
    let upstream = TcpUpstream::scripted(|stream| {
        let mut reader = BufReader::new(&stream);
        Message::read_head(&mut reader)?;
        (&stream).write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")?;
        while let Some(chunk) = read_chunk(&mut reader)? {
            (&stream).write_all(&[b"1\r\n", &chunk[..1], b"\r\n"].concat())?;
        }
        (&stream).write_all(b"0\r\n\r\n")
    });
    let (_balancer, front) = in_front_of(upstream.address, "");
    let mut client = HttpClient::connect(front);
    client.write("POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n");
    assert_eq!(Message::read_head(&mut client.0).unwrap().status(), 200);
    for letter in ["a", "b", "c"] {
        client.write(format!("1\r\n{letter}\r\n"));
        assert_eq!(read_chunk(&mut client.0).unwrap().unwrap(), letter.as_bytes());
    }
    client.write("0\r\n\r\n");
    assert_eq!(read_chunk(&mut client.0).unwrap(), None);
}

#[test]
fn huge_bodies_pass_in_flat_memory() {
    const SIZE: u64 = 128 << 20;
    let upstream = TcpUpstream::scripted(|stream| {
        let mut reader = BufReader::new(&stream);
        Message::read_head(&mut reader)?;
        let received = io::copy(&mut reader.take(SIZE), &mut io::sink())?;
        write!(&stream, "HTTP/1.1 200 OK\r\nContent-Length: {received}\r\n\r\n")?;
        io::copy(&mut io::repeat(0).take(received), &mut &stream).map(drop)
    });
    let (balancer, front) = in_front_of(upstream.address, "");
    let before = balancer.process.resident_kib();
    let mut client = HttpClient::connect(front);
    client.write(format!("PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: {SIZE}\r\n\r\n"));
    io::copy(&mut io::repeat(0).take(SIZE), client.0.get_mut()).unwrap();
    Message::read_head(&mut client.0).unwrap();
    // Time enough for a proxy without back-pressure to swallow the response.
    let_pass(500);
    let grown = balancer.process.resident_kib().saturating_sub(before);
    assert!(grown < 16 << 10, "{grown} KiB");
    assert_eq!(io::copy(&mut client.0.take(SIZE), &mut io::sink()).unwrap(), SIZE);
}

#[test]
fn a_client_that_has_stopped_sending_still_gets_a_late_response() {
    let upstream = HttpUpstream::scripted(|_| {
        let_pass(1000);
        response(200, noise(1 << 20))
    });
    let (_balancer, front) = in_front_of(upstream.address, "");
    let mut client = HttpClient::connect(front);
    client.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    client.0.get_ref().shutdown(Shutdown::Write).unwrap();
    assert!(client.response().body == noise(1 << 20));
    assert_eq!(client.rest().unwrap(), "");
}

#[test]
fn a_response_that_ends_with_the_connection_arrives_whole() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        Message::read(&mut BufReader::new(&stream))?;
        stream.write_all(&[b"HTTP/1.1 200 OK\r\n\r\n", &noise(1 << 20)[..]].concat())
    });
    let (_balancer, front) = in_front_of(upstream.address, "");
    assert!(get(front, "/").body == noise(1 << 20));
}

#[test]
fn old_and_proxy_style_requests_reach_the_upstream_in_ordinary_form() {
    let upstream = HttpUpstream::mirror();
    let (_balancer, front) = in_front_of(upstream.address, "");
    let seen = HttpClient::connect(front).request("GET /old HTTP/1.0\r\n\r\n").mirrored();
    assert_eq!(
        (seen.first_line.as_str(), seen.header("host")),
        ("GET /old HTTP/1.1", Some(&*upstream.address.to_string()))
    );
    let seen = HttpClient::connect(front)
        .request("GET http://named?q HTTP/1.1\r\nHost: other\r\n\r\n")
        .mirrored();
    assert_eq!(
        (seen.first_line.as_str(), seen.header("host")),
        ("GET /?q HTTP/1.1", Some("named"))
    );
}

#[test]
fn pipelined_requests_are_answered_in_order() {
    let upstream = HttpUpstream::scripted(|request| response(200, request.second_word()));
    let (_balancer, front) = in_front_of(upstream.address, "");
    let mut client = HttpClient::connect(front);
    client.write("GET /1 HTTP/1.1\r\nHost: x\r\n\r\nGET /2 HTTP/1.1\r\nHost: x\r\n\r\n");
    assert_eq!([client.response().text(), client.response().text()], ["/1", "/2"]);
}

#[test]
fn trailers_pass_but_cannot_carry_forwarding_headers() {
    let upstream = HttpUpstream::mirror();
    let (_balancer, front) = in_front_of(upstream.address, "");
    let request = "POST / HTTP/1.1\r\nHost: x\r\nTrailer: X-Sum, X-Real-IP\r\nTransfer-Encoding: chunked\r\n\r\n\
        2\r\nhi\r\n0\r\nX-Sum: 1\r\nX-Real-IP: 192.0.2.1\r\n\r\n";
    let seen = HttpClient::connect(front).request(request).mirrored();
    assert_eq!((seen.header("x-sum"), seen.header("x-real-ip")), (Some("1"), None));
}

#[test]
fn a_client_that_waits_for_100_continue_gets_one_final_status_whatever_the_upstream_says() {
    const EXPECTING: &str =
        "PUT / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n";
    for interim in [
        "HTTP/1.1 100 Continue\r\n\r\n",
        "HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n",
        "",
    ] {
        let upstream = TcpUpstream::scripted(move |stream| {
            let mut reader = BufReader::new(&stream);
            loop {
                let mut request = Message::read_head(&mut reader)?;
                assert_eq!(request.header("expect"), Some("100-continue"));
                (&stream).write_all(interim.as_bytes())?;
                request.read_body(&mut reader)?;
                (&stream).write_all(&response(200, request.body))?;
            }
        });
        let (_balancer, front) = in_front_of(upstream.address, "");
        let mut client = HttpClient::connect(front);
        for body in ["hi", "ho"] {
            assert_eq!(client.request(EXPECTING).status(), 100);
            assert_eq!(client.request(body).text(), body);
        }
    }

    let refusing =
        crate::http_failures::stalling_after("HTTP/1.1 417 No\r\nContent-Length: 2\r\n\r\nno");
    let (_balancer, front) = in_front_of(refusing.address, "");
    // On a machine that stalls for longer than the upstream is given, a 100 comes first.
    until("the refusal spares the client its upload", || {
        let mut client = HttpClient::connect(front);
        let first = client.request(EXPECTING);
        (first.status(), first.header("connection")) == (417, Some("close"))
            && client.rest().unwrap().is_empty()
    });
}

#[test]
fn each_server_sent_event_arrives_before_the_next_is_written() {
    let (acknowledge, acknowledged) = std::sync::mpsc::channel();
    let acknowledged = std::sync::Mutex::new(acknowledged);
    let upstream = TcpUpstream::scripted(move |mut stream| {
        Message::read_head(&mut BufReader::new(&stream))?;
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")?;
        while let Ok(Some(number)) = acknowledged.lock().unwrap().recv() {
            stream.write_all(format!("data: {number}\n\n").as_bytes())?;
        }
        Ok(())
    });
    let (_balancer, front) = in_front_of(upstream.address, "");
    let mut client = HttpClient::connect(front);
    client.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    Message::read_head(&mut client.0).unwrap();
    for number in 0..3 {
        acknowledge.send(Some(number)).unwrap();
        assert_eq!(
            read_chunk(&mut client.0).unwrap().unwrap(),
            format!("data: {number}\n\n").as_bytes()
        );
    }
    acknowledge.send(None).unwrap();
    assert_eq!(read_chunk(&mut client.0).unwrap(), None);

    http2::run(async {
        let client = http2::Client::connect(front).await;
        let mut events = client.ask(http2::request("GET", "/")).await.unwrap().into_body();
        for number in 0..3 {
            acknowledge.send(Some(number)).unwrap();
            assert_eq!(
                http2::next(&mut events).await.unwrap().unwrap(),
                format!("data: {number}\n\n")
            );
        }
    });
}

#[test]
fn header_names_keep_their_case_both_ways_only_where_that_is_asked_for() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        let head: Vec<_> = std::iter::repeat_with(|| read_line(&stream))
            .take_while(|line| line.len() > 1)
            .collect();
        write!(stream, "HTTP/1.1 200 OK\r\nETAG: 1\r\n\r\n{}", head.concat())
    });
    for (keys, names) in [
        ("", ["etag:", "soapaction:", "x-forwarded-for:"]),
        ("preserve_header_case = true", ["ETAG:", "SOAPAction:", "X-Forwarded-For:"]),
    ] {
        let (_balancer, front) = in_front_of(upstream.address, keys);
        let mut client = HttpClient::connect(front);
        client.write("GET / HTTP/1.0\r\nSOAPAction: a\r\n\r\n");
        let all = client.rest().unwrap();
        assert!(names.iter().all(|name| all.contains(name)), "{all}");
    }
}

#[test]
fn a_listener_set_to_pass_forwarding_headers_neither_removes_nor_adds_any() {
    let upstream = HttpUpstream::mirror();
    let (_balancer, front) = in_front_of(upstream.address, "forwarding_headers = 'pass'");
    assert_eq!(get(front, "/").mirrored().headers.len(), 1);
    let seen = HttpClient::connect(front).request(FORGED).mirrored();
    assert_eq!(seen.headers, Message::read_head(&mut FORGED.as_bytes()).unwrap().headers);
}

#[test]
fn headers_keep_their_order_where_they_keep_their_case() {
    let upstream = HttpUpstream::mirror();
    let (_balancer, front) = in_front_of(upstream.address, "preserve_header_case = true");
    let request =
        "GET / HTTP/1.1\r\nHost: x\r\nConnection: keep-alive\r\nA: 1\r\nB: 1\r\nC: 1\r\n\r\n";
    let seen = HttpClient::connect(front).request(request).mirrored().headers;
    assert_eq!([0, 1, 2, 3].map(|index| seen[index].0.as_str()), ["host", "a", "b", "c"]);
}
