//! A WebSocket on an HTTP/2 stream (RFC 8441) reaches an HTTP/1.1 upstream.

use std::{
    io::{self, BufReader, Write},
    net::SocketAddr,
};

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use h2::{Reason, SendStream, client::ResponseFuture, ext::Protocol};
use rustix::process::Signal;

use crate::kit::{
    http2::{Client, next, pour, reply, request, run},
    *,
};

/// Accepts a WebSocket, and echoes its bytes. The path can ask for a faulty handshake.
fn echoing_upstream() -> TcpUpstream {
    TcpUpstream::scripted(|mut stream| {
        let mut reader = BufReader::new(stream.try_clone()?);
        let request = Message::read(&mut reader)?;
        let key = match (request.second_word(), request.header("sec-websocket-key")) {
            ("/page", _) | (_, None) => return stream.write_all(&response(200, "a page")),
            ("/wrong-key", _) => "",
            (_, Some(key)) => key,
        };
        assert_eq!(request.header("upgrade"), Some("websocket"));
        let hash = digest(
            &SHA1_FOR_LEGACY_USE_ONLY,
            format!("{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11").as_bytes(),
        );
        write!(
            stream,
            "HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Protocol: chat\r\n\
             Sec-WebSocket-Accept: {}\r\n\r\nhello",
            BASE64_STANDARD.encode(hash)
        )?;
        io::copy(&mut reader, &mut stream).map(drop)
    })
}

fn open(client: &Client, path: &str) -> (ResponseFuture, SendStream<Bytes>) {
    client.open(request("CONNECT", path).extension(Protocol::from_static("websocket")))
}

fn start(upstream: &TcpUpstream, keys: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    (Balancer::start(&(listener("http", front, &[upstream.address]) + keys)), front)
}

#[test]
fn a_websocket_carries_bulk_both_ways_beside_requests_and_passes_its_end_on() {
    let upstream = echoing_upstream();
    let (_toml, by_toml) = start(&upstream, "");
    let by_nginx_conf = free_address();
    let _nginx_conf = Launch::new().start_nginx_conf(&format!(
        "http {{ server {{ listen {by_nginx_conf}; http2 on; location / {{ proxy_pass http://{};
            proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade; }} }} }}",
        upstream.address
    ));
    for front in [by_toml, by_nginx_conf] {
        run(async {
            let client = Client::connect(front).await;
            let (response, mut sending) = open(&client, "/chat");
            assert_eq!(client.get("/page").await.text(), "a page");
            let send = async {
                pour(&mut sending, 4 << 20).await.unwrap();
                sending.send_data(Bytes::new(), true).unwrap();
            };
            let (echoed, ()) = tokio::join!(reply(response), send);
            let echoed = echoed.unwrap();
            assert_eq!(echoed.head.status, 200);
            assert_eq!(echoed.head.headers["sec-websocket-protocol"], "chat");
            assert!(!echoed.head.headers.contains_key("sec-websocket-accept"));
            assert_eq!((&echoed.body[..5], echoed.body.len()), (&b"hello"[..], 5 + (4 << 20)));
        });
    }
}

#[test]
fn nothing_but_an_accepted_handshake_looks_like_success_and_guards_apply() {
    let upstream = echoing_upstream();
    let routes = "route = [{ path = '/local', respond = 204 },\n\
                  { path = '/private', methods = 'GET', deny = ['127.0.0.0/8'] }]";
    let (_balancer, front) = start(&upstream, routes);
    run(async {
        let client = Client::connect(front).await;
        for (path, status) in
            [("/page", 502), ("/wrong-key", 502), ("/local", 502), ("/private", 403)]
        {
            assert_eq!(open(&client, path).0.await.unwrap().status(), status, "{path}");
        }
        let other = request("CONNECT", "/").extension(Protocol::from_static("connect-udp"));
        assert_eq!(client.open(other).0.await.unwrap().status(), 405);
    });
}

#[test]
fn an_idle_websocket_is_reset_at_its_timeout_and_sooner_in_a_shutdown() {
    let upstream = echoing_upstream();
    for (keys, shuts_down) in
        [("tunnel_timeout = '200ms'", false), ("[shutdown]\nidle = '200ms'\ntimeout = '1h'", true)]
    {
        let (balancer, front) = start(&upstream, keys);
        run(async {
            let client = Client::connect(front).await;
            let (response, _sending) = open(&client, "/");
            let mut receiving = response.await.unwrap().into_body();
            assert_eq!(next(&mut receiving).await.unwrap().unwrap(), "hello");
            if shuts_down {
                balancer.process.signal(Signal::TERM);
            }
            assert_eq!(
                next(&mut receiving).await.unwrap().unwrap_err().reason(),
                Some(Reason::CANCEL)
            );
        });
    }
}
