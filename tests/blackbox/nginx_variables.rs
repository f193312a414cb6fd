//! nginx's variables for limits, trailers, PROXY headers, body files and logs, and `geo`.

use std::{
    fs,
    io::{Read, Write},
    net::SocketAddr,
    path::Path,
};

use crate::kit::*;

/// Starts an `http` or `stream` block with one server. `{front}` in `block` stands for its address.
fn start(block: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    (Launch::new().start_nginx_conf(&block.replace("{front}", &front.to_string())), front)
}

/// Waits until `access.log` has `count` lines, and returns them.
fn logged(balancer: &Balancer, count: usize) -> Vec<String> {
    let read = || fs::read_to_string(balancer.directory.path().join("access.log")).unwrap();
    until("the lines are logged", || read().matches('\n').count() >= count);
    read().lines().map(str::to_owned).collect()
}

#[test]
fn the_limit_variables_say_what_each_kind_of_limit_has_decided() {
    let upstream = HttpUpstream::named("a");
    let (_balancer, front) = start(&format!(
        "http {{ limit_req_zone $uri zone=rate:1m rate=1r/m; limit_conn_zone $uri zone=open:1m;
           server {{ listen {{front}}; add_header X '$limit_req_status/$limit_conn_status' always;
             location /real {{ limit_req zone=rate; proxy_pass http://{0}; }}
             location /dry {{ limit_req zone=rate burst=1; limit_req_dry_run on; limit_conn open 9;
               proxy_pass http://{0}; }} }} }}",
        upstream.address
    ));
    let statuses = ["/real", "/real", "/dry", "/dry", "/dry"]
        .map(|path| get(front, path).header("x").unwrap().to_owned());
    assert_eq!(
        statuses,
        [
            "PASSED/",
            "REJECTED/",
            "PASSED/PASSED",
            "DELAYED_DRY_RUN/PASSED",
            "REJECTED_DRY_RUN/PASSED"
        ]
    );
}

#[test]
fn a_log_has_the_trailers_and_tells_a_complete_response_from_a_truncated_one() {
    let upstream = HttpUpstream::scripted(|request| {
        let end =
            if request.second_word() == "/" { "0\r\nGrpc-Status: 5\r\n\r\n" } else { "?\r\n" };
        format!("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n{end}").into()
    });
    let (balancer, front) = start(&format!(
        "http {{ log_format f '$upstream_trailer_grpc_status $sent_trailer_x_b [$request_completion]';
           server {{ listen {{front}}; access_log access.log f; location / {{ proxy_pass http://{};
             add_trailer X-A a$upstream_trailer_grpc_status; add_trailer X-B b$sent_trailer_x_a; }} }} }}",
        upstream.address
    ));
    get(front, "/");
    assert_eq!(logged(&balancer, 1), ["5 ba5 [OK]"]);
    let mut client = HttpClient::connect(front);
    client.write("GET /broken HTTP/1.1\r\nHost: a\r\n\r\n");
    assert_eq!(logged(&balancer, 2)[1], "- - []");
}

#[test]
fn the_connection_time_counts_from_the_accept_and_the_request_port_comes_from_host() {
    let (_balancer, front) = start(
        "http { server { listen {front}; return 200 '$connection_time $is_request_port$request_port'; } }",
    );
    let mut client = HttpClient::connect(front);
    assert!(client.get("/").text().ends_with(' '));
    let_pass(30);
    let text = client.request("GET / HTTP/1.1\r\nHost: [::1]:81\r\n\r\n").text();
    let (seconds, port) = text.split_once(' ').unwrap();
    assert!(seconds.parse::<f64>().unwrap() >= 0.03, "{text}");
    assert_eq!(port, ":81");
}

#[test]
fn a_stream_logs_the_fields_of_its_proxy_header_and_the_time_to_the_first_byte() {
    let upstream = TcpUpstream::named("a");
    let names = "authority 0x02 ssl_cn ssl_verify aws_vpce_id azure_pel_id gcp_conn_id alpn";
    let format = names.replace(' ', " $proxy_protocol_tlv_");
    let (balancer, front) = start(&format!(
        "stream {{ log_format f '$proxy_protocol_tlv_{format} $upstream_first_byte_time';
           server {{ listen {{front}} proxy_protocol; access_log access.log f; proxy_pass {}; }} }}",
        upstream.address
    ));
    let body = [
        &[192, 0, 2, 1, 192, 0, 2, 2, 0, 1, 0, 2][..],
        b"\x02\0\x06a.test",
        b"\x20\0\x0b\x01\0\0\0\x07\x22\0\x03ann",
        b"\xea\0\x07\x01vpce-1",
        b"\xee\0\x05\x01\x01\x01\0\0",
        b"\xe0\0\x08\0\0\0\0\0\0\x02\0",
        // This field is truncated.
        b"\x01\0\x09h2",
    ]
    .concat();
    let mut client = connect(front);
    let length = u8::try_from(body.len()).unwrap();
    client.write_all(&[b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0", &[length][..], &body].concat()).unwrap();
    client.read_exact(&mut [0]).unwrap();
    drop(client);
    let line = logged(&balancer, 1).remove(0);
    let (fields, seconds) = line.rsplit_once(' ').unwrap();
    assert_eq!(fields, "a.test a.test ann 7 vpce-1 257 512 -");
    assert!(seconds.parse::<f64>().is_ok(), "{line}");
}

#[test]
fn an_upstream_can_read_a_body_from_its_file_which_is_then_deleted_or_kept() {
    let upstream = HttpUpstream::scripted(|request| {
        let content = fs::read_to_string(request.header("x-file").unwrap()).unwrap();
        response(200, format!("{content}/{}", request.text()))
    });
    let (_balancer, front) = start(&format!(
        "http {{ server {{ listen {{front}}; client_body_temp_path bodies;
           proxy_set_header X-File $request_body_file; add_header X-File $request_body_file;
           location /clean {{ client_body_in_file_only clean; proxy_pass http://{0}; }}
           location /on {{ client_body_in_file_only on; proxy_pass http://{0};
             proxy_pass_request_body off; }} }} }}",
        upstream.address
    ));
    let post = |path: &str, rest: &str| {
        let response = HttpClient::connect(front)
            .request(format!("POST {path} HTTP/1.1\r\nHost: a\r\n{rest}"));
        (response.text(), response.header("x-file").unwrap().to_owned())
    };
    let (text, kept) = post("/on", "Transfer-Encoding: chunked\r\n\r\n3\r\none\r\n0\r\n\r\n");
    assert_eq!(text, "one/");
    for (rest, expected) in
        [("Content-Length: 3\r\n\r\ntwo", "two/two"), ("Content-Length: 0\r\n\r\n", "/")]
    {
        let (text, deleted) = post("/clean", rest);
        assert_eq!(text, expected);
        until("the file is deleted", || !Path::new(&deleted).exists());
    }
    assert!(kept.contains("/bodies/"), "{kept}");
    assert_eq!(fs::read_to_string(kept).unwrap(), "one");
}

#[test]
fn geo_deletes_whole_ranges_and_believes_only_its_proxies() {
    let (_balancer, front) = start(
        "http {
           geo $arg_ip $range { ranges; default -; 10.0.0.0-10.2.0.9 a; 10.0.0.5-10.0.0.6 b;
             delete 10.1.0.0-10.1.255.255; delete 10.0.0.0-10.0.0.4; delete 10.2.0.0-10.2.0.1; }
           geo $last { proxy 127.0.0.1; proxy 10.0.0.0/8; 10.0.0.0/8 proxy; 192.0.2.0/24 client; }
           geo $first { proxy_recursive; proxy 127.0.0.1; proxy 10.0.0.0/8; 192.0.2.0/24 client; }
           geo $other { proxy 10.0.0.0/8; 127.0.0.1 peer; 192.0.2.0/24 client; }
           server { listen {front}; location / { return 200 $range; }
             location /proxied { return 200 '$last $first $other'; } } }",
    );
    let ranges = ["10.0.0.4", "10.0.0.5", "10.0.0.7", "10.1.2.3", "10.2.0.1"]
        .map(|ip| get(front, &format!("/?ip={ip}")).text());
    assert_eq!(ranges, ["-", "b", "a", "-", "a"]);
    let proxied = ask(front, "GET /proxied", "X-Forwarded-For: 192.0.2.1, 10.0.0.1\r\n");
    assert_eq!(proxied.text(), "proxy client peer");
}

#[test]
fn the_content_length_of_an_empty_chunked_body_is_zero() {
    let upstream = HttpUpstream::named("a");
    let (_balancer, front) = start(&format!(
        "http {{ server {{ listen {{front}};
           location / {{ add_header X $content_length; proxy_pass http://{}; }} }} }}",
        upstream.address
    ));
    let request = "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n";
    assert_eq!(HttpClient::connect(front).request(request).header("x"), Some("0"));
}

#[test]
fn an_upstreams_cookie_may_have_spaces_around_its_equals_sign() {
    let upstream = HttpUpstream::scripted(|_| {
        "HTTP/1.1 204 No Content\r\nSet-Cookie: id = 7; Path=/\r\n\r\n".into()
    });
    let (_balancer, front) = start(&format!(
        "http {{ server {{ listen {{front}};
           location / {{ add_header X $upstream_cookie_id; proxy_pass http://{}; }} }} }}",
        upstream.address
    ));
    assert_eq!(get(front, "/").header("x"), Some("7"));
}

#[test]
fn the_name_of_a_stream_server_has_no_leading_dot() {
    let (_balancer, front) =
        start("stream { server { listen {front}; server_name .A.test; return $server_name; } }");
    assert_eq!(HttpClient::connect(front).rest().unwrap(), "a.test");
}

#[test]
fn the_last_add_header_for_etag_replaces_the_earlier_ones() {
    let (_balancer, front) = start(
        "http { server { listen {front};
           location /a { add_header ETag one; add_header ETag two; return 204; }
           location /b { add_header ETag one; add_header ETag ''; return 204; } } }",
    );
    assert_eq!(get(front, "/a").header("etag"), Some("two"));
    assert_eq!(get(front, "/b").header("etag"), None);
}
