//! A plain exchange is passed on without hyper. An empty line ahead of a message means nothing, but is not plain. So the
//! same exchange can be sent both ways, and nobody must be able to tell them apart.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr},
    sync::{Arc, Mutex},
};

use crate::kit::*;

const METHODS: &str = "GET|GET|HEAD|POST|DELETE|PURGE";
const TARGETS: &str = "/|/a?b=c|/own|/zip|/a/../b|/%zz|http://other/x|*";
const REQUEST_LINES: &str = "Host: twice|x-A: 1|X-a: 2|X-Empty:|Cookie: a=b|cookie: c=d|X-Forwarded-For: 192.0.2.1|X_Real_IP: 192.0.2.1|\
    Connection: close|Connection: keep-alive|Keep-Alive: 5|Proxy-Authorization: a|Accept-Encoding: gzip";
const STATUSES: &str = "200 OK|200 OK|200 Fine|204 No Content|304 Not Modified|404 Not Found|599 |103 Hint\r\n\r\nHTTP/1.1 201 Created";
const RESPONSE_LINES: &str = "ETag: \"a\"|set-cookie: a=b|Set-COOKIE: c=d|Content-Type: text/html|X-Empty:|Connection: close|\
    Connection: keep-alive|Keep-Alive: 5|Date: Sat, 01 Jan 2000 00:00:00 GMT|Trailer: x";
const RULES: &str = "
    request_headers.set.X-Asked = '$method $path'
    response_headers.add.X-ADDED = '$status'
    route = [{ path = '/own', respond.body = 'mine' }, { path = '/zip', gzip.min_size = '1B', buffer_body = true }]";

#[test]
fn neither_client_nor_upstream_can_tell_which_way_an_exchange_has_taken() {
    let (script, heard) =
        (Arc::new(Mutex::new(String::new())), Arc::new(Mutex::new(String::new())));
    let (answers, notes) = (script.clone(), heard.clone());
    let upstream = TcpUpstream::scripted(move |stream| {
        let mut reader = BufReader::new(&stream);
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if reader.read_line(&mut head)? == 0 {
                    return Ok(());
                }
            }
            let mut request = Message::read_head(&mut head.as_bytes())?;
            request.read_body(&mut reader)?;
            *notes.lock().unwrap() += &(head + &request.text());
            let answer = answers.lock().unwrap().clone();
            (&stream).write_all(answer.as_bytes())?;
        }
    });
    let mut dice = fastrand::Rng::with_seed(1);
    for settings in
        ["", "preserve_header_case = true", RULES, &format!("preserve_header_case = true{RULES}")]
    {
        let front = free_address();
        let _balancer = Balancer::start(&format!(
            "{}{settings}{}health.check = 'none'",
            pooled_listener("http", front),
            pool(&[upstream.address])
        ));
        let mut passed_on = 0;
        for _ in 0..250 {
            let (request, response) = exchange(&mut dice);
            let [plain, general] = ["", "\r\n"].map(|prefix| {
                *script.lock().unwrap() = format!("{prefix}{response}");
                let got = all_after(front, &format!("{prefix}{request}"));
                (std::mem::take(&mut *heard.lock().unwrap()), got)
            });
            assert_eq!(plain, general, "{settings}\n{request}\n{response}");
            passed_on += u32::from(!plain.0.is_empty());
        }
        assert!(passed_on > 80, "too few requests reached the upstream to prove anything");
    }
}

fn exchange(dice: &mut fastrand::Rng) -> (String, String) {
    let mut one = |texts: &'static str| dice.choice(texts.split('|').collect::<Vec<_>>()).unwrap();
    let (method, target, upload, status, framing) =
        (one(METHODS), one(TARGETS), one("||abc"), one(STATUSES), one("length|length|chunks"));
    let [asked, told] = [REQUEST_LINES, RESPONSE_LINES].map(|lines| {
        let count = one("0|1|2|4").parse().unwrap();
        (0..count).flat_map(|_| [one(lines), "\r\n"]).collect::<String>()
    });
    let text = "x".repeat(one("0|5|5|6000").parse().unwrap());
    let (told_framing, body) = match framing {
        "length" => (format!("Content-Length: {}", text.len()), text),
        _ => ("Transfer-Encoding: chunked".into(), "2\r\nok\r\n0\r\n\r\n".into()),
    };
    let body = if method == "HEAD" || ["204", "304"].contains(&&status[..3]) { "" } else { &body };
    let length = if upload.is_empty() { "" } else { "content-Length: 3\r\n" };
    (
        format!("{method} {target} HTTP/1.1\r\nHost: test\r\n{asked}{length}\r\n{upload}"),
        format!("HTTP/1.1 {status}\r\n{told}{told_framing}\r\n\r\n{body}"),
    )
}

/// The head as it came but for its date, and the body with its chunks joined.
fn all_after(front: SocketAddr, request: &str) -> (Vec<String>, Vec<u8>) {
    let mut client = HttpClient::connect(front);
    client.write(request);
    client.0.get_ref().shutdown(Shutdown::Write).unwrap();
    let lines = (&mut client.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let head: Vec<_> =
        lines.map(|line| if line.ends_with("GMT") { line[..5].into() } else { line }).collect();
    let mut body = Vec::new();
    if head.iter().any(|line| line.eq_ignore_ascii_case("transfer-encoding: chunked")) {
        while let Some(chunk) = read_chunk(&mut client.0).unwrap() {
            body.extend(chunk);
        }
    }
    client.0.read_to_end(&mut body).unwrap();
    // Where gzip flushes depends on when bytes have arrived.
    if body.starts_with(&[0x1f, 0x8b]) {
        body = std::io::read_to_string(flate2::read::GzDecoder::new(&body[..])).unwrap().into();
    }
    (head, body)
}
