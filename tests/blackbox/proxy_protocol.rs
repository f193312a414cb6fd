//! The PROXY protocol, in and out.

use std::io::{BufRead, BufReader, Read, Write};

use crate::kit::*;

const V1: &[u8] = b"PROXY TCP4 192.0.2.1 192.0.2.2 258 443\r\n";

/// The same addresses, with an extension after them.
const V2: &[u8] =
    b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x10\xc0\0\x02\x01\xc0\0\x02\x02\x01\x02\x01\xbb\x04\0\x01x";

const TRUSTED: &str = "proxy_protocol_from = ['127.0.0.1']\n";

#[test]
fn a_trusted_peers_header_names_the_client_for_rules_and_headers_and_no_one_elses_does() {
    let (upstream, front) = (HttpUpstream::mirror(), free_address());
    let balancer = Balancer::start(
        &(listener("http", front, &[upstream.address]) + TRUSTED + "deny = ['2001:db8::/32']"),
    );
    let ask = |source, header: &[u8]| {
        let mut client = HttpClient(BufReader::new(connect_from([127, 0, 0, source], front)));
        client.write(&header[..header.len() / 2]);
        let_pass(20);
        client.write([&header[header.len() / 2..], b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"].concat());
        let response = Message::read(&mut client.0).ok()?;
        Some(if response.status() == 200 {
            response.mirrored().header("x-forwarded-for")?.to_owned()
        } else {
            response.text()
        })
    };
    for (source, header, expected) in [
        (1, V1, Some("192.0.2.1")),
        (1, V2, Some("192.0.2.1")),
        (1, b"PROXY UNKNOWN\r\n", Some("127.0.0.1")),
        (1, b"PROXY TCP6 2001:db8::1 ::1 1 2\r\n", Some("403 Forbidden\n")),
        (1, b"", None),
        (2, b"", Some("127.0.0.2")),
    ] {
        assert_eq!(ask(source, header).as_deref(), expected, "{}", header.escape_ascii());
    }
    let forged = HttpClient(BufReader::new(connect_from([127, 0, 0, 2], front))).request(V1);
    assert_eq!((forged.status(), balancer.drops("proxy_header")), (400, 1));
}

#[test]
fn a_header_comes_before_tls_and_goes_on_in_the_pools_version() {
    let (upstream, authority, front) =
        (TcpUpstream::named("a"), tls::Authority::new(), free_address());
    let _balancer = authority.launch().start(
        &(pool(&[upstream.address])
            + "proxy_protocol = 'v1'"
            + &pooled_listener("tcp", front)
            + TRUSTED
            + tls::KEYS),
    );
    let mut socket = connect(front);
    socket.write_all(V2).unwrap();
    let (mut stream, mut echo) =
        (authority.client().over(socket, "localhost").unwrap(), vec![0; 2 + V1.len()]);
    stream.read_exact(&mut echo).unwrap();
    assert_eq!(echo, [b"a\n", V1].concat());
}

#[test]
fn a_server_that_speaks_first_is_dialled_as_soon_as_the_header_is_in() {
    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let _balancer = Balancer::start(&(listener("tcp", front, &[upstream.address]) + TRUSTED));
    let mut stream = connect(front);
    stream.write_all(V1).unwrap();
    assert_eq!(read_line(&stream), "a");
    stream.write_all(b"only this\n").unwrap();
    assert_eq!(read_line(&stream), "only this");
}

#[test]
fn an_http_connection_that_names_one_client_never_serves_another() {
    let upstream = TcpUpstream::scripted(|stream| {
        let (mut reader, mut header) = (BufReader::new(&stream), String::new());
        reader.read_line(&mut header)?;
        (1..).try_for_each(|count| {
            Message::read(&mut reader)?;
            (&stream).write_all(&response(200, format!("{count} {header}")))
        })
    });
    let port = free_port();
    let launch = Launch { workers: 1, ..Launch::new() };
    let _balancer = launch.start(
        &(pool(&[upstream.address]) + "proxy_protocol = 'v1'" + &pooled_listener("http", port)),
    );
    let mut clients = [(); 2].map(|()| HttpClient::connect(([127, 0, 0, 5], port).into()));
    for count in 1..=2 {
        for client in &mut clients {
            let own = client.0.get_ref().local_addr().unwrap();
            assert_eq!(
                client.get("/").text(),
                format!("{count} PROXY TCP4 {} 127.0.0.5 {} {port}\r\n", own.ip(), own.port())
            );
        }
    }
}

#[test]
fn each_datagram_of_a_trusted_peer_names_its_client() {
    let (echo, names, [udp, front]) =
        (UdpUpstream::echo(), dns::DnsUpstream::named("a"), [(); 2].map(|()| free_address()));
    let config = pool(&[echo.address])
        + "proxy_protocol = 'v2'"
        + &pooled_listener("udp", udp)
        + TRUSTED
        + &listener("dns", front, &[names.address])
        + TRUSTED;
    let balancer = Balancer::start(&config);
    let reply = UdpClient::to(udp).exchange(&[V2, b"payload"].concat());
    assert_eq!(reply, [&V2[..13], b"\x12\0\x0c", &V2[16..28], b"payload"].concat());

    // 192.0.2.1 is no private address, whatever the peer's is.
    let (client, query) = (UdpClient::to(front), dns::query(7, "a.test", dns::A));
    client.send(&[V2, &query].concat());
    client.send(&query);
    assert_eq!(
        client.exchange(&[&V2[..16], &[10, 0, 0, 1], &V2[20..], &query].concat()),
        dns::answer(&query, "a")
    );
    assert_eq!((balancer.drops("denied"), balancer.drops("proxy_header")), (1, 1));
}

#[test]
fn a_header_cannot_choose_the_port_that_same_port_dials() {
    let (front, other) = (free_address(), free_port());
    let at = |port| std::net::SocketAddr::from(([127, 0, 0, 202], port));
    let _upstreams = [(front.port(), "same"), (other, "other")]
        .map(|(port, name)| TcpUpstream::named_at(at(port), name));
    let config = pool(&[at(other)])
        + "same_port = true"
        + &pooled_listener("tcp", front)
        + "proxy_protocol_from = ['127.0.0.0/8']";
    let (_balancer, mut client) = (Balancer::start(&config), connect(front));
    write!(client, "PROXY TCP4 192.0.2.1 192.0.2.2 1 {other}\r\n").unwrap();
    assert_eq!(read_line(&client), "same");
}
