//! gzip.

use std::{
    io::{BufReader, Read, Write},
    sync::{Mutex, mpsc},
};

use flate2::{read, write};

use crate::{http::in_front_of, kit::*};

const WANTED: &str = "Accept-Encoding: br, gzip;q=0.5\r\n";

#[test]
fn responses_are_compressed_by_type_and_size_for_clients_that_ask() {
    let upstream = HttpUpstream::scripted(|request| {
        let length = request.second_word()[1..].parse().unwrap();
        let extra = request.header("x-extra").unwrap_or("Content-Type: text/css");
        [
            format!(
                "HTTP/1.1 200 OK\r\n{extra}\r\nETag: \"1\"\r\nContent-Length: {length}\r\n\r\n"
            )
            .into_bytes(),
            noise(length),
        ]
        .concat()
    });
    let (_balancer, front) = in_front_of(upstream.address, "gzip = true");
    for length in [256, 3_000_000] {
        let (answer, mut plain) = (ask(front, &format!("GET /{length}"), WANTED), Vec::new());
        assert_eq!(
            ["content-encoding", "vary", "etag"].map(|name| answer.header(name).unwrap()),
            ["gzip", "Accept-Encoding", "W/\"1\""]
        );
        read::GzDecoder::new(&answer.body[..]).read_to_end(&mut plain).unwrap();
        assert!(plain == noise(length));
    }
    let image = format!("{WANTED}X-Extra: Content-Type: image/png\r\n");
    for (start, headers) in [
        ("GET /255", WANTED),
        ("GET /999", ""),
        ("GET /999", "Accept-Encoding: gzip; q=0.0\r\n"),
        ("GET /999", &image),
    ] {
        assert_eq!(
            ask(front, start, headers).header("content-encoding"),
            None,
            "{start} {headers}"
        );
    }
}

#[test]
fn each_server_sent_event_arrives_before_the_next_is_sent() {
    let (send, events) = mpsc::channel::<&str>();
    let events = Mutex::new(events);
    let upstream = TcpUpstream::scripted(move |mut stream| {
        Message::read(&mut BufReader::new(&stream))?;
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")?;
        events.lock().unwrap().iter().try_for_each(|event| stream.write_all(event.as_bytes()))
    });
    let (_balancer, front) = in_front_of(upstream.address, "gzip = true");
    let (mut client, mut decoder) = (HttpClient::connect(front), write::GzDecoder::new(Vec::new()));
    client.write(format!("GET / HTTP/1.1\r\nHost: a\r\n{WANTED}\r\n"));
    assert_eq!(Message::read_head(&mut client.0).unwrap().header("content-encoding"), Some("gzip"));
    for event in ["data: 1\n\n", "data: 2\n\n"] {
        send.send(event).unwrap();
        while !decoder.get_ref().ends_with(event.as_bytes()) {
            decoder
                .write_all(&read_chunk(&mut client.0).unwrap().unwrap())
                .and_then(|()| decoder.flush())
                .unwrap();
        }
    }
}
