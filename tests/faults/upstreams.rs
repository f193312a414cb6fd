//! Upstreams that send garbage, never stop, or never read.

use std::{
    io::{self, BufReader, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::mpsc,
    time::{Duration, Instant},
};

use crate::{bystander::Bystander, frames::*, kit::*};

fn in_front_of(protocol: &str, upstream: SocketAddr, pool_keys: &str) -> (Bystander, SocketAddr) {
    let front = free_address();
    let timeout =
        if protocol == "http" { "response_timeout = '2s'\nidle_timeout = '2s'" } else { "" };
    let config = format!(
        "{}{timeout}{}health.check = 'none'\n{pool_keys}",
        pooled_listener(protocol, front),
        pool(&[upstream])
    );
    (Bystander::new(&config), front)
}

/// Writes `piece` over and over, until the balancer closes the connection.
fn repeat(mut stream: &TcpStream, piece: &[u8]) -> io::Result<()> {
    let (burst, deadline) =
        (piece.repeat(1 + (16 << 10) / piece.len()), Instant::now() + 2 * PATIENCE);
    while Instant::now() < deadline {
        stream.write_all(&burst)?;
    }
    Ok(())
}

/// Sends a request, and returns the status if the response is complete.
fn whole_response(front: SocketAddr) -> Option<u16> {
    let mut client = HttpClient::connect(front);
    client.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    match Message::read(&mut client.0) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => panic!("it never ends"),
        outcome => outcome.ok().map(|response| response.status()),
    }
}

#[track_caller]
fn assert_contained(upstream: &TcpUpstream, pool_keys: &str, statuses: &[Option<u16>]) {
    let (rig, front) = in_front_of("http", upstream.address, pool_keys);
    let load = rig.load();
    let status = whole_response(front);
    assert!(statuses.contains(&status), "{status:?}");
    rig.assert_growth_below(16);
    load.finish();
    rig.await_idle();
}

const FAILED: &[Option<u16>] = &[Some(502), Some(504)];
const CUT: &[Option<u16>] = &[None, Some(502), Some(504)];

#[test]
fn an_http1_response_that_is_garbage_or_endless_fails_alone_and_in_flat_memory() {
    let chunked = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";
    let cases = [
        (String::new(), noise(1000), FAILED),
        ("HTTP/1.1 200 ".to_owned(), b"a".to_vec(), FAILED),
        ("HTTP/1.1 200 OK\r\n".to_owned(), b"a: b\r\n".to_vec(), FAILED),
        (String::new(), b"\r\n".to_vec(), FAILED),
        (String::new(), b"HTTP/1.1 103 Early Hints\r\n\r\n".to_vec(), FAILED),
        (chunked.to_owned(), noise(1000), CUT),
        (format!("{chunked}1;"), b"a".to_vec(), CUT),
        (format!("{chunked}0\r\n"), b"a: b\r\n".to_vec(), CUT),
        (chunked.to_owned(), b"0".to_vec(), CUT),
    ];
    for (start, piece, statuses) in cases {
        println!("{start:?}, and then {}", piece[..piece.len().min(30)].escape_ascii());
        let upstream = TcpUpstream::scripted(move |mut stream| {
            Message::read(&mut BufReader::new(&stream))?;
            stream.write_all(start.as_bytes())?;
            repeat(&stream, &piece)
        });
        assert_contained(&upstream, "", statuses);
    }
}

/// Does the server's side of the HTTP/2 handshake, and returns once the first request has arrived.
fn await_http2_request(mut stream: &TcpStream) -> io::Result<()> {
    stream.read_exact(&mut [0; 24])?;
    stream.write_all(&frame(SETTINGS, 0, 0, &[]))?;
    loop {
        let mut head = [0; 9];
        stream.read_exact(&mut head)?;
        let mut payload = vec![0; u16::from_be_bytes([head[1], head[2]]).into()];
        stream.read_exact(&mut payload)?;
        match (head[3], head[4]) {
            (HEADERS, _) => return Ok(()),
            (SETTINGS, 0) => stream.write_all(&frame(SETTINGS, ACK, 0, &[]))?,
            (PING, 0) => stream.write_all(&frame(PING, ACK, 0, &payload))?,
            _ => {}
        }
    }
}

#[test]
fn an_http2_response_that_is_garbage_or_endless_fails_alone_and_in_flat_memory() {
    let cases = [
        (Vec::new(), noise(1000)),
        (Vec::new(), frame(PING, 0, 0, &[0; 8])),
        (Vec::new(), frame(HEADERS, END_HEADERS, 1, b"\x08\x03103")),
        (frame(HEADERS, 0, 1, b"\x88"), frame(CONTINUATION, 0, 1, b"\0\x01a\x01b")),
    ];
    for (start, piece) in cases {
        println!("{start:?}, and then {:?}", &piece[..9]);
        let upstream = TcpUpstream::scripted(move |mut stream| {
            await_http2_request(&stream)?;
            stream.write_all(&start)?;
            repeat(&stream, &piece)
        });
        assert_contained(&upstream, "protocol = 'http2'", FAILED);
    }
}

#[test]
fn bytes_behind_a_response_are_never_the_next_clients_response() {
    let upstream =
        HttpUpstream::scripted(|_| [response(200, "own"), response(200, "stray")].concat());
    let (_rig, front) = in_front_of("http", upstream.address, "");
    for _ in 0..20 {
        assert_eq!(get(front, "/").text(), "own");
    }
}

#[test]
fn an_upload_to_an_upstream_that_never_reads_stalls_in_flat_memory_and_times_out() {
    let (keep, _kept) = mpsc::channel();
    let deaf = TcpUpstream::scripted(move |stream| keep.send(stream).map_err(io::Error::other));
    for protocol in ["http", "tcp"] {
        let front = free_address();
        let rig =
            Bystander::new(&(listener(protocol, front, &[deaf.address]) + "idle_timeout = '2s'"));
        let (load, mut client) = (rig.load(), connect(front));
        if protocol == "http" {
            write!(client, "PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n", 1_u64 << 40)
                .unwrap();
        }
        let error = repeat(&client, &noise(256)).unwrap_err();
        assert_ne!(error.kind(), io::ErrorKind::WouldBlock, "{protocol} never gave up");
        rig.assert_growth_below(8);
        drop(client);
        load.finish();
        rig.await_idle();
    }
}

#[test]
fn a_flood_of_queries_for_an_upstream_that_never_reads_gets_servfail_in_flat_memory() {
    let (keep, _kept) = mpsc::channel();
    let deaf = TcpUpstream::scripted(move |stream| keep.send(stream).map_err(io::Error::other));
    let front = free_address();
    let rig = Bystander::new(&(listener("dns", front, &[deaf.address]) + "idle_timeout = '2s'"));
    let (load, client) = (rig.load(), connect(front));
    let query = dns::query(1, &"a-long-label.".repeat(18), dns::A);
    std::thread::scope(|scope| {
        scope.spawn(|| repeat(&client, &dns::framed(&query)));
        for _ in 0..100 {
            assert_eq!(dns::read_frame(&client).unwrap()[3] & 0xf, dns::SERVFAIL);
        }
        rig.assert_growth_below(8);
        client.shutdown(std::net::Shutdown::Both).unwrap();
    });
    drop(client);
    load.finish();
    rig.await_idle();
}

#[test]
fn garbage_from_a_dns_or_ntp_server_is_counted_and_costs_no_client_its_answer() {
    for protocol in ["dns", "ntp"] {
        let mut random = fastrand::Rng::with_seed(1);
        let upstream = UdpUpstream::scripted(move |request| {
            for length in [0, 1, 11, 12, 47, 48, 512] {
                request.reply(&(0..length).map(|_| random.u8(..)).collect::<Vec<_>>());
            }
            // The next two malformed replies have the right DNS ID or NTP mode.
            let answer = match protocol {
                "dns" => dns::answer(&request.payload, "a"),
                _ => ntp::Clock::good("a").reply(&request.payload),
            };
            request.reply(&answer[..14]);
            request.reply(&[&answer[..12], &[0xc0; 60]].concat());
            request.reply(&answer);
        });
        let (rig, front) = in_front_of(protocol, upstream.address, "");
        let client = UdpClient::to(front);
        for _ in 0..50 {
            let name =
                if protocol == "dns" { dns::ask(&client, "x.test") } else { ntp::poll(&client) };
            assert_eq!(name, "a");
        }
        assert!(rig.balancer.drops("unmatched_reply") >= 50 * 9);
        assert_eq!(client.receive_within(Duration::from_millis(1)), None);
    }
}

#[test]
fn a_name_server_that_multiplies_its_records_takes_no_more_memory_than_those_that_are_kept() {
    const COUNT: u16 = 800;
    let address = free_address();
    let _udp = UdpUpstream::scripted_at(address, |request| {
        let mut truncated = dns::response(&request.payload, 0);
        truncated[2] |= 2;
        request.reply(&truncated);
    });
    let _tcp = TcpUpstream::scripted_at(address, |mut stream| {
        let query = dns::read_frame(&stream)?;
        let name_end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap();
        let mut answer = dns::response(&query[..name_end + 5], 0);
        answer[6..12].copy_from_slice([COUNT, 0, COUNT].map(u16::to_be_bytes).as_flattened());
        // `COUNT` SRV records name the same target, which has `COUNT` addresses.
        for port in (1..=COUNT).map(u16::to_be_bytes) {
            answer.extend(
                [&b"\xc0\x0c\0\x21\0\x01\0\0\0\x1e\0\x09\0\0\0\0"[..], &port, b"\x01t\0"].concat(),
            );
        }
        for host in (1..=COUNT).map(u16::to_be_bytes) {
            answer.extend([&b"\x01t\0\0\x01\0\x01\0\0\0\x1e\0\x04\x7f\x09"[..], &host].concat());
        }
        stream.write_all(&dns::framed(&answer))?;
        io::copy(&mut &stream, &mut io::sink()).map(drop)
    });
    let balancer = Balancer::start(&listener("tcp", free_address(), &[free_address()]));
    let before = balancer.process.memory_kib("VmHWM:");
    // The source address is IPv6, so none of the IPv4 addresses becomes an upstream and uses
    // memory.
    balancer.reload(&format!(
        "resolver = {{ servers = ['{address}'], resolv_conf = '/dev/null', hosts = '/dev/null' }}\n\
         pool.main = {{ upstreams = ['srv:_a._tcp.test.'], source_address = '::1' }}\n{}",
        pooled_listener("tcp", free_address())
    ));
    until("the name is known", || balancer.status().to_string().contains("same IP version"));
    let growth = balancer.process.memory_kib("VmHWM:") - before;
    assert!(growth < 24 << 10, "memory has grown by {growth} KiB");
}

#[test]
fn an_http2_upstream_that_allows_no_streams_collects_no_connections() {
    let settings = http2::Settings { max_streams: Some(0), ..http2::Settings::default() };
    let upstream = http2::Upstream::at(free_address(), settings, |_, _| async { Ok(()) });
    let (rig, front) = in_front_of("http", upstream.address, "protocol = 'http2'");
    for _ in 0..10 {
        assert_eq!(get(front, "/").status(), 502);
    }
    rig.await_idle();
}
