//! FastCGI, uwsgi and SCGI upstreams, and the `php` action.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::atomic::{AtomicUsize, Ordering},
};

use tempfile::TempDir;

use crate::{kit::*, nginx_upstreams::start_nginx};

/// What an application was told. The body is under `body`.
type Params = BTreeMap<String, String>;

fn take(reader: &mut impl Read, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap()
}

/// Returns a CGI response that has `params` as its body.
fn report(params: &Params) -> Vec<u8> {
    format!("Status: 201 Created\r\n\r\n{}", serde_json::to_string(params).unwrap()).into()
}

#[track_caller]
fn params_in(response: &Message) -> Params {
    assert_eq!(response.status(), 201, "{}", response.text());
    serde_json::from_slice(&response.body).unwrap()
}

fn write_record(mut stream: &TcpStream, kind: u8, content: &[u8]) -> io::Result<()> {
    let [high, low] = u16::try_from(content.len()).unwrap().to_be_bytes();
    stream.write_all(&[&[1, kind, 0, 1, high, low, 3, 0], content, &[0; 3]].concat())
}

fn read_fastcgi_request(mut stream: &TcpStream) -> io::Result<Params> {
    let mut contents = BTreeMap::<u8, Vec<u8>>::new();
    loop {
        let header = take(&mut stream, 8)?;
        let content = take(&mut stream, u16::from_be_bytes([header[4], header[5]]).into())?;
        take(&mut stream, header[6].into())?;
        contents.entry(header[1]).or_default().extend(&content);
        if header[1] == 5 && content.is_empty() {
            break;
        }
    }
    let read_length = |pairs: &mut &[u8]| -> io::Result<usize> {
        let bytes = take(pairs, if pairs[0] < 128 { 1 } else { 4 })?;
        Ok(bytes.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte)) & 0x7fff_ffff)
    };
    let mut params = Params::from([("body".into(), text(contents[&5].clone()))]);
    let mut pairs = &contents[&4][..];
    while !pairs.is_empty() {
        let (name, value) = (read_length(&mut pairs)?, read_length(&mut pairs)?);
        params.insert(text(take(&mut pairs, name)?), text(take(&mut pairs, value)?));
    }
    Ok(params)
}

/// Starts a FastCGI application that reports its parameters, and the number of its connection.
fn fastcgi() -> TcpUpstream {
    let connections = AtomicUsize::new(0);
    TcpUpstream::scripted(move |stream| {
        let connection = connections.fetch_add(1, Ordering::Relaxed);
        loop {
            let mut params = read_fastcgi_request(&stream)?;
            params.insert("connection".into(), connection.to_string());
            write_record(&stream, 7, b"PHP Warning: first\nsecond")?;
            for piece in report(&params).chunks(7).chain([&[][..]]) {
                write_record(&stream, 6, piece)?;
            }
            write_record(&stream, 3, &[0; 8])?;
        }
    })
}

fn finish_with_body(mut reader: BufReader<TcpStream>, mut params: Params) -> io::Result<()> {
    let length = params.get("CONTENT_LENGTH").map_or(0, |length| length.parse().unwrap());
    params.insert("body".into(), text(take(&mut reader, length)?));
    reader.get_mut().write_all(&report(&params))
}

fn uwsgi() -> TcpUpstream {
    TcpUpstream::scripted(|stream| {
        let mut reader = BufReader::new(stream);
        let header = take(&mut reader, 4)?;
        let block = take(&mut reader, u16::from_le_bytes([header[1], header[2]]).into())?;
        let read_text = |rest: &mut &[u8]| {
            let length = take(rest, 2)?;
            take(rest, u16::from_le_bytes([length[0], length[1]]).into()).map(text)
        };
        let mut rest = &block[..];
        let mut params = Params::new();
        while !rest.is_empty() {
            params.insert(read_text(&mut rest)?, read_text(&mut rest)?);
        }
        finish_with_body(reader, params)
    })
}

fn scgi() -> TcpUpstream {
    TcpUpstream::scripted(|stream| {
        let mut reader = BufReader::new(stream);
        let mut length = Vec::new();
        reader.read_until(b':', &mut length)?;
        let length: usize = text(length).trim_end_matches(':').parse().unwrap();
        let block = text(take(&mut reader, length + 1)?);
        let words: Vec<_> = block.split('\0').map(str::to_owned).collect();
        let params = words.chunks_exact(2).map(|pair| (pair[0].clone(), pair[1].clone()));
        finish_with_body(reader, params.collect())
    })
}

/// Starts a balancer whose listener has `settings`, and whose pool speaks `protocol`.
fn balancer(protocol: &str, upstreams: &[SocketAddr], settings: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    let listener = pooled_listener("http", front);
    let config = format!("{listener}{settings}\n{}protocol = '{protocol}'", pool(upstreams));
    (Balancer::start(&config), front)
}

fn document_root() -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for name in ["index.php", "shop.php", "upload.jpg", "shop.php.bak", ".env"] {
        fs::write(root.path().join(name), format!("inside {name}")).unwrap();
    }
    root
}

#[test]
fn each_protocol_gets_the_request_and_the_length_of_a_chunked_body() {
    for (protocol, upstream) in [("fastcgi", fastcgi()), ("uwsgi", uwsgi()), ("scgi", scgi())] {
        let settings = "cgi.params = { APP_ENV = 'for $host' }";
        let (_balancer, front) = balancer(protocol, &[upstream.address], settings);
        let params = params_in(&HttpClient::connect(front).request(
            "POST /a%20b?x=1 HTTP/1.1\r\nHost: test\r\nX-Trace: 7\r\nProxy: http://other\r\n\
             Content-Type: text/plain\r\n\
             Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n",
        ));
        for (name, value) in [
            ("REQUEST_METHOD", "POST"),
            ("PATH_INFO", "/a b"),
            ("QUERY_STRING", "x=1"),
            ("CONTENT_LENGTH", "5"),
            ("CONTENT_TYPE", "text/plain"),
            ("SERVER_NAME", "test"),
            ("HTTP_X_TRACE", "7"),
            ("APP_ENV", "for test"),
            ("body", "hello"),
        ] {
            assert_eq!(params[name], value, "{protocol} {name}");
        }
        assert!(!params.contains_key("HTTP_PROXY"), "{protocol}");
    }
}

#[test]
fn a_fastcgi_request_is_retried_on_another_upstream_and_its_stderr_is_logged_on_one_line() {
    let upstream = fastcgi();
    let (balancer, front) = balancer("fastcgi", &[free_address(), upstream.address], "");
    for _ in 0..4 {
        assert_eq!(get(front, "/").status(), 201);
    }
    balancer.await_log(r"PHP Warning: first\nsecond");
}

#[test]
fn an_upstream_that_does_not_speak_fastcgi_gives_502() {
    let upstream = TcpUpstream::named("this is not a FastCGI record");
    let (_balancer, front) = balancer("fastcgi", &[upstream.address], "");
    assert_eq!(get(front, "/").status(), 502);
}

#[test]
fn php_runs_only_scripts_that_exist_inside_its_root() {
    let (upstream, root, outside) = (fastcgi(), document_root(), document_root());
    std::os::unix::fs::symlink(outside.path().join("shop.php"), root.path().join("link.php"))
        .unwrap();
    let directory = root.path().display();
    let (_balancer, front) =
        balancer("fastcgi", &[upstream.address], &format!("php = '{directory}'"));

    let params = params_in(&get(front, "/shop.php/cart/1?x=1"));
    assert_eq!(params["SCRIPT_FILENAME"], format!("{directory}/shop.php"));
    assert_eq!(params["PATH_INFO"], "/cart/1");
    std::fs::write(root.path().join("view.PHTML"), "<?php").unwrap();
    for target in ["/", "/pretty/url?x=1", "/.env", "/shop.php.bak", "/view.PHTML"] {
        let params = params_in(&get(front, target));
        assert_eq!((&*params["SCRIPT_NAME"], &*params["REQUEST_URI"]), ("/index.php", target));
    }
    assert_eq!(get(front, "/upload.jpg").text(), "inside upload.jpg");
    for target in ["/missing.php", "/upload.jpg/x.php", "/link.php", "/%2e%2e/shop.php"] {
        assert!(get(front, target).status() >= 400, "{target}");
    }
}

#[test]
fn an_nginx_conf_splits_the_path_checks_the_script_and_keeps_its_connection() {
    let (upstream, root, front) = (fastcgi(), document_root(), free_address());
    let directory = root.path().display();
    let _balancer = start_nginx(&format!(
        r"upstream php {{ server {}; keepalive 4; }}
        server {{ listen {front}; root {directory};
            location ~ \.php(/|$) {{
                fastcgi_split_path_info ^(.+?\.php)(/.*)$;
                set $path_info $fastcgi_path_info;
                try_files $fastcgi_script_name =404;
                fastcgi_param SCRIPT_FILENAME $document_root$fastcgi_script_name;
                fastcgi_param PATH_INFO $path_info;
                fastcgi_param HTTPS $https if_not_empty;
                fastcgi_keep_conn on;
                fastcgi_pass php; }} }}",
        upstream.address
    ));
    for _ in 0..3 {
        let params = params_in(&get(front, "/shop.php/cart"));
        assert_eq!(params["SCRIPT_FILENAME"], format!("{directory}/shop.php"));
        assert_eq!((&*params["PATH_INFO"], &*params["connection"]), ("/cart", "0"));
        assert!(!params.contains_key("HTTPS") && !params.contains_key("REQUEST_METHOD"));
    }
    assert_eq!(get(front, "/upload.jpg/x.php").status(), 404);
}

#[test]
fn only_a_trusted_proxy_can_tell_an_application_that_the_client_used_https() {
    let upstream = fastcgi();
    for (settings, scheme) in [("trusted_proxies = ['127.0.0.1']", "https"), ("", "http")] {
        let (_balancer, front) = balancer("fastcgi", &[upstream.address], settings);
        let params = params_in(&ask(front, "GET /", "X-Forwarded-Proto: https\r\n"));
        assert_eq!(params["REQUEST_SCHEME"], scheme);
        assert_eq!(params.contains_key("HTTPS"), scheme == "https");
    }
}

#[test]
fn the_length_and_the_type_of_a_body_are_sent_only_once() {
    let upstream = fastcgi();
    let (_balancer, front) = balancer("fastcgi", &[upstream.address], "");
    let params = params_in(&HttpClient::connect(front).request(
        "POST / HTTP/1.1\r\nHost: test\r\nContent-Type: text/plain\r\nContent-Length: 1\r\n\r\na",
    ));
    let names: Vec<_> = params.keys().filter(|name| name.contains("CONTENT")).collect();
    assert_eq!(names, ["CONTENT_LENGTH", "CONTENT_TYPE"]);
}

#[test]
fn a_request_without_a_host_has_the_listeners_address_as_its_server_name() {
    let upstream = fastcgi();
    let (_balancer, front) = balancer("fastcgi", &[upstream.address], "");
    let mut client = HttpClient::connect(front);
    client.write("GET / HTTP/1.0\r\n\r\n");
    let response = client.rest().unwrap();
    assert!(response.contains(&format!(r#""SERVER_NAME":"{}""#, front.ip())), "{response}");
}

#[test]
fn only_a_checked_password_sets_the_user_and_the_type_of_authentication() {
    let (upstream, directory) = (fastcgi(), tempfile::tempdir().unwrap());
    let users = directory.path().join("users");
    fs::write(&users, "ada:{PLAIN}secret").unwrap();
    let guarded = format!("basic_auth = '{}'", users.display());
    for (settings, expected) in [(&*guarded, [Some("ada"), Some("Basic")]), ("", [None, None])] {
        let (_balancer, front) = balancer("fastcgi", &[upstream.address], settings);
        let params = params_in(&ask(front, "GET /", "Authorization: Basic YWRhOnNlY3JldA==\r\n"));
        let values = ["REMOTE_USER", "AUTH_TYPE"].map(|name| params.get(name).map(String::as_str));
        assert_eq!(values, expected);
    }
}

/// Starts a FastCGI application that sends `output`, and then ends with `protocol_status`.
fn ending_with(output: &'static str, protocol_status: u8) -> TcpUpstream {
    TcpUpstream::scripted(move |stream| {
        read_fastcgi_request(&stream)?;
        if !output.is_empty() {
            write_record(&stream, 6, output.as_bytes())?;
        }
        write_record(&stream, 3, &[0, 0, 0, 0, protocol_status, 0, 0, 0])
    })
}

#[test]
fn the_status_of_a_response_is_three_digits_or_follows_from_a_location() {
    for (head, status) in
        [("Status: 404\r\n\r\n", 404), ("Status: 2000\r\n\r\n", 502), ("Location: /a\r\n\r\n", 302)]
    {
        let upstream = ending_with(head, 0);
        let (_balancer, front) = balancer("fastcgi", &[upstream.address], "");
        assert_eq!(get(front, "/").status(), status, "{head}");
    }
}

#[test]
fn a_post_moves_to_another_upstream_only_if_it_was_refused_without_output() {
    const OVERLOADED: u8 = 2;
    for (output, protocol_status, expected) in
        [("", OVERLOADED, [201, 201]), ("", 0, [201, 502]), ("Sta", OVERLOADED, [201, 502])]
    {
        let upstreams = [ending_with(output, protocol_status), fastcgi()];
        let (_balancer, front) =
            balancer("fastcgi", &upstreams.each_ref().map(|each| each.address), "");
        let mut client = HttpClient::connect(front);
        let post = "POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 0\r\n\r\n";
        let mut statuses = [(); 2].map(|()| client.request(post).status());
        statuses.sort_unstable();
        assert_eq!(statuses, expected, "{output} {protocol_status}");
    }
}
