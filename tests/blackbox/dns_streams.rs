//! DNS over TCP, TLS and HTTPS, from clients and to upstreams.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::mpsc,
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use rustix::process::Signal;

use crate::{
    dns::{PATIENT, unchecked},
    kit::{
        dns::{
            A, AXFR, DnsStreamUpstream, DnsUpstream, Mood, REFUSED, SERVFAIL, answer, ask,
            ask_over, exchange, framed, query, read_frame, response, with_opcode,
        },
        tls::Authority,
        *,
    },
};

/// Answers each query with 30 KB.
fn bulky_server() -> TcpUpstream {
    TcpUpstream::scripted(|mut stream| {
        loop {
            let query = read_frame(&stream)?;
            stream.write_all(&framed(&[answer(&query, "a"), noise(30_000)].concat()))?;
        }
    })
}

/// Returns an upstream whose connections the test serves itself.
fn played_server() -> (TcpUpstream, impl Fn() -> TcpStream) {
    let (sender, streams) = mpsc::channel();
    let upstream =
        TcpUpstream::scripted(move |stream| sender.send(stream).map_err(std::io::Error::other));
    (upstream, move || streams.recv_timeout(PATIENCE).unwrap())
}

#[test]
fn each_query_of_a_connection_is_balanced_and_logged_by_itself() {
    let (a, b) = (DnsStreamUpstream::named("a"), DnsStreamUpstream::named("b"));
    let (balancer, client) =
        unchecked(&[a.address, b.address], &format!("{PATIENT}access_log = 'combined'"));
    let mut stream = connect(client.target);
    assert_eq!([(); 4].map(|()| ask_over(&mut stream, "x.test")), ["a", "b", "a", "b"]);
    let lines = || balancer.process.stdout().matches("\"dns x.test. A\" NOERROR").count();
    until("each query is logged", || lines() == 4);
}

#[test]
fn many_clients_with_one_id_share_a_few_upstream_connections() {
    let upstream = DnsStreamUpstream::named("a");
    let (_balancer, client) = unchecked(&[upstream.address], PATIENT);
    let asked: Vec<_> = (0..100)
        .map(|number| (connect(client.target), query(7, &format!("n{number}.test"), A)))
        .collect();
    for (stream, query) in &asked {
        (&*stream).write_all(&framed(query)).unwrap();
    }
    for (stream, query) in &asked {
        assert_eq!(read_frame(stream).unwrap(), answer(query, "a"));
    }
    assert!(upstream.connections() <= 16, "{}", upstream.connections());
}

#[test]
fn a_frozen_upstream_costs_a_connected_client_no_query() {
    let (a, b) = (DnsStreamUpstream::named("a"), DnsStreamUpstream::named("b"));
    let (_balancer, client) =
        unchecked(&[a.address, b.address], "resend_after = '50ms'\nresponse_timeout = '1m'");
    let mut stream = connect(client.target);
    ask_over(&mut stream, "x.test");
    a.freeze();
    assert_eq!([(); 6].map(|()| ask_over(&mut stream, "x.test")), ["b"; 6]);
}

#[test]
fn a_refused_connection_moves_the_query_on_and_without_an_upstream_it_gets_servfail() {
    let (closed, b) = (free_address(), DnsStreamUpstream::named("b"));
    let (_balancer, client) = unchecked(&[closed, b.address], PATIENT);
    let mut stream = connect(client.target);
    assert_eq!([(); 4].map(|()| ask_over(&mut stream, "x.test")), ["b"; 4]);

    let (balancer, client) = unchecked(&[closed], PATIENT);
    let asked = query(7, "x.test", A);
    assert_eq!(exchange(&mut connect(client.target), &asked), response(&asked, SERVFAIL));
    assert_eq!(balancer.drops("no_upstream"), 1);
}

#[test]
fn a_query_that_times_out_gets_servfail() {
    let upstream = DnsStreamUpstream::named("a");
    upstream.freeze();
    let (_balancer, client) = unchecked(&[upstream.address], "response_timeout = '100ms'");
    let asked = query(7, "x.test", A);
    assert_eq!(exchange(&mut connect(client.target), &asked), response(&asked, SERVFAIL));
}

#[test]
fn queries_are_sent_again_when_their_upstream_closes_after_an_earlier_answer() {
    let (upstream, next_connection) = played_server();
    let (balancer, client) = unchecked(&[upstream.address], PATIENT);
    let mut stream = connect(client.target);
    let asked = [query(1, "one.test", A), query(2, "two.test", A)];
    stream.write_all(&[framed(&asked[0]), framed(&asked[1])].concat()).unwrap();
    let mut server = next_connection();
    let [first, _] = [(); 2].map(|()| read_frame(&server).unwrap());
    server.write_all(&framed(&answer(&first, "a"))).unwrap();
    drop(server);
    let mut server = next_connection();
    let second = read_frame(&server).unwrap();
    server.write_all(&framed(&answer(&second, "a"))).unwrap();
    for query in asked {
        assert_eq!(read_frame(&stream).unwrap(), answer(&query, "a"));
    }
    assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
}

#[test]
fn a_slow_query_does_not_hold_up_later_ones_on_a_server_that_answers_in_order() {
    let (upstream, next_connection) = played_server();
    let (_balancer, client) = unchecked(&[upstream.address], PATIENT);
    let mut stream = connect(client.target);
    stream.write_all(&framed(&query(1, "slow.test", A))).unwrap();
    let _blocked = next_connection();
    let_pass(100);
    let asked = query(2, "fast.test", A);
    stream.write_all(&framed(&asked)).unwrap();
    let mut server = next_connection();
    let received = read_frame(&server).unwrap();
    server.write_all(&framed(&answer(&received, "a"))).unwrap();
    assert_eq!(read_frame(&stream).unwrap(), answer(&asked, "a"));
}

#[test]
fn a_query_over_the_rate_limit_is_refused() {
    let upstream = DnsStreamUpstream::named("a");
    let (balancer, client) =
        unchecked(&[upstream.address], "rate_limit = { rate = '1/m', burst = 2 }");
    let mut stream = connect(client.target);
    let codes = [(); 3].map(|()| exchange(&mut stream, &query(1, "x.test", A))[3]);
    assert_eq!(codes, [0, 0, REFUSED]);
    assert_eq!(balancer.drops("rate_limited"), 1);
}

#[test]
fn each_client_gets_its_own_connection_for_its_proxy_header_which_closes_with_it() {
    let ((upstream, next_connection), front) = (played_server(), free_address());
    let pool = pool(&[upstream.address]) + "health.check = 'none'\nproxy_protocol = 'v2'";
    let _balancer = Balancer::start(&(pooled_listener("dns", front) + PATIENT + &pool));
    for source in [[127, 0, 0, 2], [127, 0, 0, 3]] {
        let mut stream = connect_from(source, front);
        stream.write_all(&framed(&query(1, "x.test", A))).unwrap();
        let (mut server, mut header) = (next_connection(), [0; 28]);
        server.read_exact(&mut header).unwrap();
        assert_eq!(header[16..20], source);
        let received = read_frame(&server).unwrap();
        server.write_all(&framed(&answer(&received, "a"))).unwrap();
        read_frame(&stream).unwrap();
        drop(stream);
        assert_eq!(server.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn updates_keep_their_id_their_order_and_one_connection() {
    let (upstream, next_connection) = played_server();
    let (_balancer, client) = unchecked(&[upstream.address], PATIENT);
    let mut stream = connect(client.target);
    let updates = [1, 2, 3].map(|id| with_opcode(query(id, "test", 6), 5));
    stream.write_all(&updates.each_ref().map(|update| framed(update)).concat()).unwrap();
    let mut server = next_connection();
    for update in updates {
        assert_eq!(read_frame(&server).unwrap(), update);
        server.write_all(&framed(&response(&update, 0))).unwrap();
        assert_eq!(read_frame(&stream).unwrap(), response(&update, 0));
    }
}

#[test]
fn a_response_to_an_update_for_another_zone_is_not_passed_on() {
    let (upstream, next_connection) = played_server();
    let (_balancer, client) = unchecked(&[upstream.address], PATIENT);
    let mut stream = connect(client.target);
    let [update, other] = ["test", "other"].map(|zone| with_opcode(query(1, zone, 6), 5));
    stream.write_all(&framed(&update)).unwrap();
    let mut server = next_connection();
    read_frame(&server).unwrap();
    server.write_all(&framed(&response(&other, 0))).unwrap();
    assert_eq!(read_frame(&stream).unwrap(), response(&update, SERVFAIL));
}

#[test]
fn a_transfer_stays_whole_through_a_shutdown_and_the_connection_closes_after_it() {
    let (upstream, next_connection) = played_server();
    let (mut balancer, client) = unchecked(&[upstream.address], PATIENT);
    let (mut stream, asked) = (connect(client.target), query(7, "test", AXFR));
    stream.write_all(&framed(&asked)).unwrap();
    let mut server = next_connection();
    assert_eq!(read_frame(&server).unwrap(), asked);
    let soa = dns::with_record(&response(&asked, 0), dns::ANSWER, dns::SOA, 60, &dns::soa(60));
    let middle = [answer(&asked, "record"), noise(60_000)].concat();
    server.write_all(&framed(&soa)).unwrap();
    assert_eq!(read_frame(&stream).unwrap(), soa);

    balancer.process.signal(Signal::TERM);
    until("the port closes", || is_refused(client.target));
    for message in [&middle, &middle, &soa] {
        server.write_all(&framed(message)).unwrap();
        assert!(read_frame(&stream).unwrap() == *message);
    }
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    assert_eq!(balancer.process.finish().status.code(), Some(0));
}

#[test]
fn a_shutdown_closes_the_connection_of_a_client_that_never_stops_asking() {
    let upstream = DnsStreamUpstream::named("a");
    let (mut balancer, client) = unchecked(&[upstream.address], "[shutdown]\ntimeout = '1h'");
    let mut stream = connect(client.target);
    ask_over(&mut stream, "x.test");
    balancer.process.signal(Signal::TERM);
    until("the connection closes", || {
        let _ = stream.write_all(&framed(&query(1, "x.test", A)));
        read_frame(&stream).is_err()
    });
    assert_eq!(balancer.process.finish().status.code(), Some(0));
}

#[test]
fn a_slow_client_gets_its_answers_even_if_more_of_its_bytes_stay_unread() {
    let upstream = bulky_server();
    let (balancer, client) = unchecked(&[upstream.address], PATIENT);
    let (mut stream, asked) = (connect(client.target), framed(&query(1, "x.test", A)));
    stream.write_all(&[asked.repeat(10), framed(&[1, 2, 3])].concat()).unwrap();
    until("the nonsense is counted", || balancer.drops("malformed") == 1);
    stream.write_all(&asked).unwrap();
    until("it is closed", || balancer.metric("evenkeel_listener_open_connections") == 0);
    assert_eq!(std::iter::from_fn(|| read_frame(&stream).ok()).count(), 10);
}

#[test]
fn pipelined_queries_over_tcp_pass_whole_however_they_are_cut() {
    let upstream = bulky_server();
    let (_balancer, client) = unchecked(&[upstream.address], "");
    let mut stream = connect(client.target);
    let bytes: Vec<_> = (0..200).flat_map(|id| framed(&query(id, "x.test", A))).collect();
    bytes.chunks(7).for_each(|piece| stream.write_all(piece).unwrap());
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    let mut answers: Vec<_> = (0..200).map(|_| read_frame(&stream).unwrap()).collect();
    answers.sort_unstable();
    for (id, received) in (0..).zip(answers) {
        assert!(received == [answer(&query(id, "x.test", A), "a"), noise(30_000)].concat());
    }
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn nothing_is_read_from_a_client_while_it_has_64_open_queries() {
    let (sender, received) = mpsc::channel();
    let upstream = TcpUpstream::scripted(move |stream| {
        loop {
            let _ = sender.send((read_frame(&stream)?, stream.try_clone()?));
        }
    });
    let (_balancer, client) =
        unchecked(&[upstream.address], &format!("{PATIENT}allow_zone_operations = []"));
    // A transfer is refused as soon as it is read.
    let transfer = framed(&query(100, "test", AXFR));
    let ordinary = framed(&query(1, "x.test", A));
    let mut stream = connect(client.target);
    stream
        .write_all(&[ordinary.repeat(63), transfer.clone(), ordinary, transfer].concat())
        .unwrap();
    let next_code = || read_frame(&stream).unwrap()[3];
    assert_eq!(next_code(), REFUSED);

    let [(asked, mut server), ..] = [(); 64].map(|()| received.recv_timeout(PATIENCE).unwrap());
    server.write_all(&framed(&answer(&asked, "a"))).unwrap();
    assert_eq!([next_code(), next_code()], [0, REFUSED]);
}

#[test]
fn nothing_is_read_from_a_client_that_leaves_its_answers_unread() {
    let upstream = bulky_server();
    let keys = format!("{PATIENT}idle_timeout = '1h'\naccess_log = 'combined'");
    let (balancer, client) = unchecked(&[upstream.address], &keys);
    let mut stream = connect(client.target);
    // The answers take 45 MB, which is more than the kernel's buffers hold.
    stream.write_all(&framed(&query(1, "x.test", A)).repeat(1500)).unwrap();
    let answered = || balancer.process.stdout().matches("NOERROR").count();
    until("the first queries are answered", || answered() >= 64);
    let_pass(1000);
    assert!(answered() < 1500);
    for _ in 0..1500 {
        read_frame(&stream).unwrap();
    }
}

#[test]
fn over_tcp_a_transfer_cannot_hide_among_queries_and_nonsense_ends_the_connection() {
    let upstream = bulky_server();
    let (balancer, client) = unchecked(&[upstream.address], "allow_zone_operations = []");
    let mut stream = connect(client.target);
    let messages = [
        query(1, "x.test", A),
        query(2, "test", AXFR),
        query(3, "x.test", A),
        vec![1, 2, 3],
        query(4, "x.test", A),
    ];
    stream.write_all(&messages.each_ref().map(|message| framed(message)).concat()).unwrap();
    let mut replies: Vec<_> =
        std::iter::from_fn(|| read_frame(&stream).ok()).map(|reply| (reply[1], reply[3])).collect();
    replies.sort_unstable();
    assert_eq!(replies, [(1, 0), (2, REFUSED), (3, 0)]);
    assert_eq!((balancer.drops("zone_operation"), balancer.drops("malformed")), (1, 1));
}

#[test]
fn a_tcp_client_that_a_reload_denies_is_served_no_more() {
    let (upstream, front) = (bulky_server(), free_address());
    let config = |keys: &str| {
        pooled_listener("dns", front) + keys + &pool(&[upstream.address]) + "health.check = 'none'"
    };
    let balancer = Balancer::start(&config(""));
    let (mut stream, pair) = (connect(front), framed(&query(1, "x.test", A)).repeat(2));
    stream.write_all(&pair).unwrap();
    (0..2).for_each(|_| drop(read_frame(&stream).unwrap()));
    balancer.reload(&config("deny = ['127.0.0.1']"));
    stream.write_all(&pair).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn an_idle_tcp_client_is_timed_out_and_does_not_hold_up_the_exit() {
    let upstream = bulky_server();
    let (_balancer, client) = unchecked(&[upstream.address], "idle_timeout = '300ms'");
    assert_eq!(connect(client.target).read(&mut [0]).unwrap(), 0);

    let (mut balancer, client) =
        unchecked(&[upstream.address], "idle_timeout = '1h'\n[shutdown]\ntimeout = '1h'");
    let _idle = connect(client.target);
    until("it is accepted", || balancer.metric("evenkeel_listener_open_connections") == 1);
    balancer.process.signal(rustix::process::Signal::TERM);
    assert_eq!(balancer.process.finish().status.code(), Some(0));
}

#[test]
fn udp_clients_reach_a_pool_over_tls_and_a_long_answer_is_truncated_for_them() {
    let (authority, front) = (Authority::new(), free_address());
    let upstream = tls::upstream(authority.issue("127.0.0.1").server(None), |stream| {
        loop {
            let query = read_frame(&mut *stream)?;
            let padding = if query[13..].starts_with(b"long") { noise(600) } else { Vec::new() };
            stream.write_all(&framed(&[answer(&query, "secure"), padding].concat()))?;
        }
    });
    let pool = pool(&[upstream.address]) + "tls.ca = 'ca.crt'";
    let _balancer = authority.launch().start(&(pooled_listener("dns", front) + PATIENT + &pool));
    let client = UdpClient::to(front);
    assert_eq!(ask(&client, "x.test"), "secure");
    let long = query(7, "long.test", A);
    let truncated = client.exchange(&long);
    assert_eq!((truncated.len(), truncated[2] & 2), (long.len(), 2));
    assert!(exchange(&mut connect(front), &long).len() > 600);
}

#[test]
fn with_transport_tcp_neither_queries_nor_checks_use_udp() {
    let (upstream, front) = (DnsStreamUpstream::named("tcp"), free_address());
    let over_udp = DnsUpstream::named_at(upstream.address, "udp");
    over_udp.set(Mood::Failing(SERVFAIL));
    let pool = pool(&[upstream.address]) + "transport = 'tcp'\nhealth.timeout = '1m'";
    let balancer = Balancer::start(&(pooled_listener("dns", front) + PATIENT + &pool));
    assert_eq!(ask(&UdpClient::to(front), "x.test"), "tcp");
    until("a check passes", || {
        balancer.metric("evenkeel_upstream_checks_total{result=\"passed\"}") > 0
    });
}

fn dns_over_https(listener_keys: &str) -> (Balancer, DnsStreamUpstream, std::net::SocketAddr) {
    let (upstream, front) = (DnsStreamUpstream::named("a"), free_address());
    let http = format!(
        "\n[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nmax_header_size = '128KiB'\nroute = [{{ path = '/dns-query', dns = 'dns' }}]\n"
    );
    let keys = format!("name = 'dns'\n{PATIENT}{listener_keys}{http}");
    (unchecked(&[upstream.address], &keys).0, upstream, front)
}

#[test]
fn an_http_route_answers_queries_by_get_and_by_post() {
    let (_balancer, _upstream, front) = dns_over_https("");
    let asked = query(0, "x.test", A);
    let head = format!(
        "POST /dns-query HTTP/1.1\r\nHost: a\r\nContent-Type: application/dns-message\r\nContent-Length: {}\r\n\r\n",
        asked.len()
    );
    for response in [
        get(front, &format!("/dns-query?ct&dns={}", URL_SAFE_NO_PAD.encode(&asked))),
        HttpClient::connect(front).request([head.as_bytes(), &asked].concat()),
    ] {
        assert_eq!(response.header("content-type"), Some("application/dns-message"));
        assert_eq!(response.header("cache-control"), Some("private, max-age=0"));
        assert_eq!(response.body, answer(&asked, "a"));
    }
    for (start, headers, status) in [
        ("GET /dns-query", "", 400),
        ("GET /dns-query?dns=AAAA", "", 400),
        ("PUT /dns-query", "", 405),
        ("POST /dns-query", "Content-Type: text/plain\r\n", 415),
        (
            "POST /dns-query",
            "Content-Type: application/dns-message\r\nContent-Length: 70000\r\n",
            413,
        ),
    ] {
        assert_eq!(crate::kit::ask(front, start, headers).status(), status, "{start} {headers}");
    }
}

#[test]
fn a_query_over_65_535_bytes_gets_400_by_get() {
    let (_balancer, _upstream, front) = dns_over_https("");
    let status = |length: usize| {
        // An update needs no upstream, which could not fit its answer into a message.
        let update = with_opcode(query(0, "test", 6), 5);
        let data = vec![0; length - update.len() - 12];
        let padded = dns::with_record(&update, dns::AUTHORITY, 16, 0, &data);
        get(front, &format!("/dns-query?dns={}", URL_SAFE_NO_PAD.encode(padded))).status()
    };
    assert_eq!([65_535, 65_536].map(status), [200, 400]);
}

#[test]
fn the_allow_list_of_the_dns_listener_applies_over_https() {
    let (_balancer, _upstream, front) = dns_over_https("allow = ['127.0.0.2']");
    let target = format!("/dns-query?dns={}", URL_SAFE_NO_PAD.encode(query(0, "x.test", A)));
    assert_eq!(get(front, &target).status(), 403);
}

/// Answers the queries of a connection in order. It closes the connection at the name `poison`, and
/// stops reading at the name `slow`.
fn touchy_server() -> TcpUpstream {
    TcpUpstream::scripted(|mut stream| {
        loop {
            let query = read_frame(&stream)?;
            if query[13..].starts_with(b"poison") {
                return Ok(());
            }
            if query[13..].starts_with(b"slow") {
                return std::io::copy(&mut stream, &mut std::io::sink()).map(drop);
            }
            stream.write_all(&framed(&answer(&query, "a")))?;
        }
    })
}

#[test]
fn a_query_that_makes_upstreams_close_fails_alone_and_ejects_nobody() {
    for count in [1, 2] {
        let upstreams: Vec<_> = (0..count).map(|_| touchy_server()).collect();
        let addresses: Vec<_> = upstreams.iter().map(|upstream| upstream.address).collect();
        let (balancer, client) = unchecked(&addresses, PATIENT);
        let mut stream = connect(client.target);
        let name = |id: u16| if id < 6 { "poison.test" } else { "x.test" };
        let bytes: Vec<_> = (0..20).flat_map(|id| framed(&query(id, name(id), A))).collect();
        stream.write_all(&bytes).unwrap();
        for _ in 0..20 {
            let reply = read_frame(&stream).unwrap();
            assert_eq!(reply[3], if reply[1] < 6 { SERVFAIL } else { 0 }, "query {}", reply[1]);
        }
        assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
    }
}

#[test]
fn a_query_behind_a_slow_one_gets_a_connection_of_its_own() {
    let upstream = touchy_server();
    let (_balancer, client) =
        unchecked(&[upstream.address], "resend_after = '100ms'\nresponse_timeout = '1m'");
    let mut stream = connect(client.target);
    let fast = query(2, "x.test", A);
    stream.write_all(&[framed(&query(1, "slow.test", A)), framed(&fast)].concat()).unwrap();
    assert_eq!(read_frame(&stream).unwrap(), answer(&fast, "a"));
}

#[test]
fn an_invalid_reply_leaves_its_query_open_for_the_real_answer() {
    let (upstream, next_connection) = played_server();
    let (balancer, client) = unchecked(&[upstream.address], PATIENT);
    let (mut stream, asked) = (connect(client.target), query(7, "x.test", A));
    stream.write_all(&framed(&asked)).unwrap();
    let mut server = next_connection();
    let received = read_frame(&server).unwrap();
    let bare = [&received[..2], &[0x80, 0], &[0; 8]].concat();
    server.write_all(&[framed(&bare), framed(&answer(&received, "a"))].concat()).unwrap();
    assert_eq!(read_frame(&stream).unwrap(), answer(&asked, "a"));
    assert_eq!(balancer.drops("unmatched_reply"), 1);
}

#[test]
fn an_update_is_never_forwarded_from_https() {
    let (_balancer, upstream, front) = dns_over_https("");
    let update = URL_SAFE_NO_PAD.encode(with_opcode(query(0, "test", 6), 5));
    assert_eq!(get(front, &format!("/dns-query?dns={update}")).body[3], 4);
    assert_eq!(upstream.connections(), 0);
}
