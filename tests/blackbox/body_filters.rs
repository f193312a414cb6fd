//! The filters that change a response: codings, `sub_filter`, includes, trailers and `limit_rate`.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    time::{Duration, Instant},
};

use flate2::{Compression, write::GzEncoder};

use crate::{kit::*, nginx_upstreams::start_nginx};

/// Starts an upstream that answers with `body` as HTML, and with the header lines `lines`.
fn page(lines: &'static str, body: Vec<u8>) -> HttpUpstream {
    HttpUpstream::scripted(move |_| {
        let length = body.len();
        let head = format!(
            "HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n{lines}Content-Length: {length}\r\n\r\n"
        );
        [head.as_bytes(), &body].concat()
    })
}

fn start(upstream: &HttpUpstream, settings: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    (Balancer::start(&(listener("http", front, &[upstream.address]) + settings)), front)
}

#[test]
#[cfg(all(feature = "brotli", feature = "zstd"))]
fn a_client_gets_the_best_coding_that_it_accepts() {
    let body = "some text ".repeat(500).into_bytes();
    let upstream = page("", body.clone());
    let (_balancer, front) = start(&upstream, "gzip = true\nbrotli = true\nzstd = true");
    let accepting = |codings| ask(front, "GET /", &format!("Accept-Encoding: {codings}\r\n"));

    let response = accepting("gzip, br, zstd");
    assert_eq!(response.header("content-encoding"), Some("zstd"));
    assert_eq!(zstd::decode_all(&response.body[..]).unwrap(), body);

    let response = accepting("gzip, br, zstd;q=0");
    assert_eq!(response.header("content-encoding"), Some("br"));
    let mut decoded = Vec::new();
    brotli::Decompressor::new(&response.body[..], 4096).read_to_end(&mut decoded).unwrap();
    assert_eq!(decoded, body);
}

#[test]
fn gunzip_decodes_only_for_a_client_that_does_not_accept_gzip() {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(b"plain text").unwrap();
    let packed = encoder.finish().unwrap();
    let upstream = page("Content-Encoding: gzip\r\n", packed.clone());
    let (_balancer, front) = start(&upstream, "gunzip = true");
    let response = get(front, "/");
    assert_eq!((response.header("content-encoding"), &*response.text()), (None, "plain text"));
    assert_eq!(ask(front, "GET /", "Accept-Encoding: gzip\r\n").body, packed);
}

#[test]
fn sub_filter_replaces_every_occurrence_and_escapes_what_a_client_sent() {
    let upstream = page("ETag: \"1\"\r\n", b"Hello NAME, and name.".to_vec());
    let (_balancer, front) =
        start(&upstream, "sub_filter.replace = { name = '<b>$header_x_name</b>' }");
    let response = ask(front, "GET /", "X-Name: <i>\r\n");
    assert_eq!(response.text(), "Hello <b>&#60;i&#62;</b>, and <b>&#60;i&#62;</b>.");
    assert_eq!(response.header("etag"), None);
}

#[test]
fn an_nginx_conf_runs_includes_and_adds_trailers() {
    let front = free_address();
    let _balancer = start_nginx(&format!(
        r#"server {{ listen {front}; default_type text/html;
            location /part {{ return 200 "part of $arg_of"; }}
            location /self {{ ssi on; return 200 'x<!--#include virtual="/self" -->'; }}
            location /trailer {{ add_trailer X-Host $host; return 200 body; }}
            location / {{ ssi on; return 200 '<!--#set var="who" value="<me>" -->
<!--#echo var="who" -->,<!--#if expr="" -->no<!--#else -->yes<!--#endif -->,<!--#include virtual="/part?of=it" -->'; }} }}"#
    ));
    assert_eq!(get(front, "/").text(), "\n&lt;me&gt;,yes,part of it");
    assert!(get(front, "/self").text().len() < 1000, "a page that includes itself ends");

    let mut client = HttpClient::connect(front);
    client.write("GET /trailer HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n");
    assert!(client.rest().unwrap().ends_with("body\r\n0\r\nX-Host: test\r\n\r\n"));
}

#[test]
fn a_malformed_page_shows_nothing_of_a_false_branch() {
    let nested = "<!--#if expr='a' -->".repeat(16) + &"<!--#endif -->".repeat(16);
    for (hidden, keys) in
        [(nested.as_str(), "ssi = true"), ("<!--#echo var='a -->", "ssi.silent_errors = true")]
    {
        let text = format!("a<!--#if expr=\"\" -->{hidden}secret<!--#endif -->");
        let upstream = page("", text.into());
        let (_balancer, front) = start(&upstream, keys);
        assert_eq!(get(front, "/").text(), "a");
    }
}

#[test]
fn a_page_can_echo_a_cookie_with_a_hyphen_in_its_name() {
    let upstream = page("", b"<!--#echo var='cookie_a-b' -->".to_vec());
    let (_balancer, front) = start(&upstream, "ssi = true");
    assert_eq!(ask(front, "GET /", "Cookie: a=1; a-b=2\r\n").text(), "2");
}

/// At 20 KiB/s, this much takes 2 s. A stalled machine can only make that longer.
const LIMITED_SIZE: usize = 40 << 10;
const LEAST_TIME: Duration = Duration::from_millis(900);

#[test]
fn a_response_is_no_faster_than_its_limit_or_that_of_its_upstream() {
    for (lines, settings) in [
        ("", "limit_rate = '20KiB'"),
        ("X-Accel-Limit-Rate: 20480\r\n", "x_accel_limit_rate = true"),
    ] {
        let upstream = page(lines, noise(LIMITED_SIZE));
        let (_balancer, front) = start(&upstream, settings);
        let start = Instant::now();
        assert_eq!(get(front, "/").body, noise(LIMITED_SIZE));
        assert!(start.elapsed() > LEAST_TIME, "{settings}");
    }
}

#[test]
fn a_tcp_download_is_no_faster_than_its_limit() {
    let upstream = TcpUpstream::scripted(|mut stream| stream.write_all(&noise(LIMITED_SIZE)));
    let front = free_address();
    let _balancer =
        Balancer::start(&(listener("tcp", front, &[upstream.address]) + "limit_rate = '20KiB'"));
    let start = Instant::now();
    let mut received = Vec::new();
    connect(front).read_to_end(&mut received).unwrap();
    assert_eq!(received, noise(LIMITED_SIZE));
    assert!(start.elapsed() > LEAST_TIME);
}

#[test]
fn a_filter_for_all_types_changes_a_response_without_a_content_type() {
    let upstream =
        HttpUpstream::scripted(|_| "HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nold".into());
    let front = free_address();
    let _balancer = Launch::new().start_nginx_conf(&format!(
        "server {{ listen {front}; sub_filter old new; gzip on; gzip_min_length 0;
           location /all {{ sub_filter_types *; gzip_types *; proxy_pass http://{0}; }}
           location /html {{ proxy_pass http://{0}; }} }}",
        upstream.address
    ));
    let coding = |path| {
        let response = ask(front, &format!("GET {path}"), "Accept-Encoding: gzip\r\n");
        response.header("content-encoding").map(str::to_owned)
    };
    assert_eq!(get(front, "/all").text(), "new");
    assert_eq!(coding("/all").as_deref(), Some("gzip"));
    assert_eq!(get(front, "/html").text(), "old");
    assert_eq!(coding("/html"), None);
}
