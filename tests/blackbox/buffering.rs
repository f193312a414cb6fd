//! `buffer_response`: a slow client does not hold the upstream, and a fast one waits for nothing.

use std::{
    io::{self, BufReader, Read, Write},
    net::SocketAddr,
    sync::{Mutex, mpsc},
};

use socket2::SockRef;

use crate::kit::*;

/// More than the sockets between an upstream and a client can hold.
const LARGE: usize = 24 << 20;

/// An upstream that sends `LARGE` bytes, and reports when it has been able to. It copies the
/// request's `X-Accel-Buffering` into its response. For `/chunked` it sends chunks and a trailer,
/// and for `/cut` it announces more than it sends.
struct Export {
    server: TcpUpstream,
    sent: mpsc::Receiver<()>,
}

impl Export {
    fn start() -> Self {
        let (report, sent) = mpsc::channel();
        let server = TcpUpstream::scripted(move |mut stream| {
            SockRef::from(&stream).set_send_buffer_size(64 << 10)?;
            let request = Message::read_head(&mut BufReader::new(&stream))?;
            let wish = request.header("x-accel-buffering").unwrap_or("-");
            write!(
                stream,
                "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: text/plain\r\nX-Accel-Buffering: {wish}\r\n"
            )?;
            let (start, end) = match request.second_word() {
                "/chunked" => (
                    format!("Trailer: X-Sum\r\nTransfer-Encoding: chunked\r\n\r\n{LARGE:x}\r\n"),
                    "\r\n0\r\nX-Sum: 1\r\n\r\n",
                ),
                "/cut" => (format!("Content-Length: {}\r\n\r\n", LARGE + 1), ""),
                _ => (format!("Content-Length: {LARGE}\r\n\r\n"), ""),
            };
            stream.write_all(&[start.as_bytes(), &noise(LARGE), end.as_bytes()].concat())?;
            report.send(()).map_err(io::Error::other)
        });
        Self { server, sent }
    }

    /// Starts a balancer in front of this upstream. `top` has top-level keys.
    fn balancer(&self, top: &str, settings: &str) -> (Balancer, SocketAddr) {
        let front = free_address();
        let listener = listener("http", front, &[self.server.address]);
        (Balancer::start(&format!("{top}\n{listener}{settings}")), front)
    }

    #[track_caller]
    fn assert_is_freed(&self) {
        self.sent.recv_timeout(PATIENCE).unwrap();
    }

    /// Waits until the download stands still, and asserts that the upstream has not finished.
    #[track_caller]
    fn assert_is_held(&self, balancer: &Balancer) {
        let mut before = 0;
        until("the download stands still", || {
            let_pass(300);
            let now = balancer.metric("evenkeel_upstream_bytes_total");
            std::mem::replace(&mut before, now) == now
        });
        assert!(self.sent.try_recv().is_err(), "all of the response was buffered");
    }
}

/// Returns a client that has read the head of its response, and nothing more.
fn stalled(front: SocketAddr, target: &str, headers: &str) -> (HttpClient, Message) {
    let mut client = HttpClient::connect(front);
    SockRef::from(client.0.get_ref()).set_recv_buffer_size(256 << 10).unwrap();
    client.write(format!("GET {target} HTTP/1.1\r\nHost: a\r\n{headers}\r\n"));
    let head = Message::read_head(&mut client.0).unwrap();
    (client, head)
}

#[track_caller]
fn assert_gets_all((mut client, mut response): (HttpClient, Message)) -> Message {
    response.read_body(&mut client.0).unwrap();
    assert!(response.body == noise(LARGE), "the body differs");
    response
}

fn temporary_files(balancer: &Balancer) -> usize {
    balancer
        .process
        .descriptors()
        .iter()
        .filter(|target| target.ends_with("(deleted)") && target.contains("/buffers/"))
        .count()
}

#[test]
fn a_stalled_client_frees_the_upstream_and_later_gets_every_byte_and_trailer() {
    let export = Export::start();
    let (balancer, front) = export.balancer("", "buffer_response.directory = 'buffers'");
    std::fs::create_dir(balancer.directory.path().join("buffers")).unwrap();
    for target in ["/", "/chunked"] {
        let client = stalled(front, target, "TE: trailers\r\n");
        export.assert_is_freed();
        assert_eq!(temporary_files(&balancer), 1);
        until("the upstream counts as idle", || balancer.metric("evenkeel_upstream_active") == 0);
        assert_eq!(assert_gets_all(client).header("x-sum").is_some(), target == "/chunked");
        until("the file is closed", || temporary_files(&balancer) == 0);
    }
}

#[test]
fn an_nginx_conf_buffers_by_default_and_toml_does_not() {
    let export = Export::start();
    let front = free_address();
    let pass = format!("proxy_pass http://{};", export.server.address);
    let balancer = Launch::new().start_nginx_conf(&format!(
        "server {{ listen {front}; location / {{ {pass} }} location /off {{ proxy_buffering off; {pass} }} }}"
    ));
    let _buffered = stalled(front, "/", "");
    export.assert_is_freed();
    let _off = stalled(front, "/off", "");
    let _off_by_header = stalled(front, "/", "X-Accel-Buffering: no\r\n");
    export.assert_is_held(&balancer);
    let _on_by_header = stalled(front, "/off", "X-Accel-Buffering: yes\r\n");
    export.assert_is_freed();

    let (balancer, front) = export.balancer("", "");
    let _client = stalled(front, "/", "");
    export.assert_is_held(&balancer);
}

#[test]
fn without_room_the_response_streams_whole() {
    for (top, settings) in [
        ("", "buffer_response.max_file_size = '1MiB'"),
        ("", "buffer_response.max_file_size = '0B'"),
        ("response_buffers = { memory = '0B', disk = '1MiB' }", "buffer_response = true"),
    ] {
        let export = Export::start();
        let (balancer, front) = export.balancer(top, settings);
        let client = stalled(front, "/", "");
        export.assert_is_held(&balancer);
        assert_gets_all(client);
    }
}

#[test]
fn the_total_is_shared_and_is_given_back_when_a_client_leaves() {
    let export = Export::start();
    let (balancer, front) =
        export.balancer("response_buffers.disk = '26MiB'", "buffer_response = true");
    let first = stalled(front, "/", "");
    export.assert_is_freed();
    let second = stalled(front, "/", "");
    export.assert_is_held(&balancer);
    drop((first, second));
    until("both have left", || balancer.metric("evenkeel_listener_open_connections") == 0);
    let _third = stalled(front, "/", "");
    export.assert_is_freed();
}

#[test]
fn a_write_that_fails_loses_nothing_and_is_logged() {
    let export = Export::start();
    let front = free_address();
    // Beyond this size, a write fails as it would on a full disk.
    let launch = Launch::by_shell("trap '' XFSZ && ulimit -f 2048 && exec", "");
    let balancer = launch
        .start(&(listener("http", front, &[export.server.address]) + "buffer_response = true"));
    let client = stalled(front, "/", "");
    balancer.await_log("cannot buffer a response");
    assert_gets_all(client);
}

#[test]
fn a_response_that_breaks_off_is_delivered_up_to_the_break_and_then_reset() {
    let export = Export::start();
    let (balancer, front) = export.balancer("", "buffer_response = true");
    let (mut client, _) = stalled(front, "/cut", "");
    balancer.await_log("the response was truncated");
    let mut body = Vec::new();
    assert!(client.0.read_to_end(&mut body).is_err());
    // The reset discards what is still in the socket's buffer.
    assert!(body.len() > LARGE / 2 && noise(LARGE).starts_with(&body));
}

#[test]
fn the_read_timeout_frees_an_upstream_that_goes_silent_while_its_client_is_behind() {
    let (report, closed) = mpsc::channel();
    let upstream = TcpUpstream::scripted(move |mut stream| {
        Message::read_head(&mut BufReader::new(&stream))?;
        stream.write_all(&[b"HTTP/1.1 200 OK\r\n\r\n", &noise(LARGE)[..]].concat())?;
        let _ = stream.read(&mut [0]);
        report.send(()).map_err(io::Error::other)
    });
    let front = free_address();
    let settings = "buffer_response = true\nread_timeout = '2s'\nwrite_timeout = '10m'";
    let _balancer = Balancer::start(&(listener("http", front, &[upstream.address]) + settings));
    let _client = stalled(front, "/", "");
    closed.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn buffering_works_behind_gzip_and_for_an_http2_client() {
    let export = Export::start();
    let (_balancer, front) = export.balancer("", "buffer_response = true\ngzip.level = 1");
    let (_client, head) = stalled(front, "/", "Accept-Encoding: gzip\r\n");
    assert_eq!(head.header("content-encoding"), Some("gzip"));
    export.assert_is_freed();

    http2::run(async {
        let mut client = http2::Client::connect(front).await;
        let request = http::Request::get("http://a/").body(()).unwrap();
        let (response, _) = client.sender.send_request(request, true).unwrap();
        let mut body = response.await.unwrap().into_body();
        export.assert_is_freed();
        let mut all = Vec::new();
        while let Some(data) = body.data().await.transpose().unwrap() {
            body.flow_control().release_capacity(data.len()).unwrap();
            all.extend(data);
        }
        assert!(all == noise(LARGE), "the body differs");
    });
}

#[test]
fn each_event_of_a_stream_reaches_a_client_that_keeps_up_at_once() {
    let (next, events) = mpsc::channel::<u8>();
    let events = Mutex::new(events);
    let upstream = TcpUpstream::scripted(move |mut stream| {
        Message::read_head(&mut BufReader::new(&stream))?;
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        events.lock().unwrap().iter().try_for_each(|event| stream.write_all(&[event]))
    });
    let front = free_address();
    let _balancer =
        Balancer::start(&(listener("http", front, &[upstream.address]) + "buffer_response = true"));
    let (mut client, _) = stalled(front, "/", "");
    for event in 0..3 {
        next.send(event).unwrap();
        assert_eq!(read_chunk(&mut client.0).unwrap(), Some(vec![event]));
    }
}
