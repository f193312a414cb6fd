use std::{
    collections::HashSet,
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket},
    sync::mpsc,
    time::Duration,
};

use crate::kit::{
    dns::{
        A, AAAA, AXFR, DnsUpstream, Mood, REFUSED, SERVFAIL, answer, ask, framed, query,
        read_frame, response, with_opcode,
    },
    *,
};

/// No health checks, so that only the data path can act.
fn unchecked(upstreams: &[SocketAddr], listener_keys: &str) -> (Balancer, UdpClient) {
    let front = free_address();
    let config =
        pooled_listener("dns", front) + listener_keys + &pool(upstreams) + "health.check = 'none'";
    (Balancer::start(&config), UdpClient::to(front))
}

/// Keeps a stall of the machine from looking like a slow upstream.
const PATIENT: &str = "resend_after = '1m'\nresponse_timeout = '1m'\n";

#[test]
fn each_query_is_balanced_by_itself() {
    let (a, b) = (DnsUpstream::named("a"), DnsUpstream::named("b"));
    let (_balancer, client) = unchecked(&[a.address, b.address], PATIENT);
    assert_eq!([(); 4].map(|()| ask(&client, "x.test")), ["a", "b", "a", "b"]);
}

#[test]
fn nothing_but_the_id_changes_and_ids_and_source_ports_cannot_be_foreseen() {
    let upstream = DnsUpstream::named("a");
    let (_balancer, client) = unchecked(&[upstream.address], PATIENT);
    let mut sent =
        [&query(7, "held.MiXeD.test", A)[..], &[0, 0, 41, 16, 0, 0, 0, 128, 0, 0, 4, 0, 10, 0, 0]]
            .concat();
    sent[11] = 1;
    client.send(&sent);
    let seen = upstream.nth(0);
    assert_eq!(seen.payload[2..], sent[2..]);
    seen.reply(&[response(&seen.payload, 0), noise(60_000)].concat());
    assert!(client.receive() == [response(&sent, 0), noise(60_000)].concat());

    (0..100).for_each(|_| drop(client.exchange(&query(7, "x.test", A))));
    let ids: Vec<_> = upstream
        .seen()
        .iter()
        .map(|request| u16::from_be_bytes([request.payload[0], request.payload[1]]))
        .collect();
    let steps: HashSet<_> = ids.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();
    assert!(steps.len() > 90, "{ids:?}");

    // Too few queries to wear a port out, so only time can have replaced it.
    for _ in 0..3 {
        let_pass(1800);
        ask(&client, "x.test");
    }
    assert_ne!(upstream.seen().last().unwrap().from, seen.from);
}

#[test]
fn queries_that_share_a_port_or_an_id_each_get_their_own_answer() {
    let upstream = DnsUpstream::named("a");
    let (_balancer, first) = unchecked(&[upstream.address], PATIENT);
    let second = UdpClient::to(first.target);
    let asked = [(&first, "held.one"), (&second, "held.two")]
        .map(|(client, name)| (client, [query(1, name, A), query(2, name, AAAA)]));
    for (client, queries) in &asked {
        for query in queries {
            client.send(query);
        }
    }
    upstream.nth(3);
    upstream.seen().iter().rev().for_each(|request| request.reply(&answer(&request.payload, "a")));
    for (client, [a, aaaa]) in &asked {
        assert_eq!([client.receive(), client.receive()], [answer(aaaa, "a"), answer(a, "a")]);
    }
}

#[test]
fn a_reply_must_match_socket_id_and_question_and_counts_once() {
    let upstream = DnsUpstream::named("a");
    let (balancer, client) = unchecked(&[upstream.address], PATIENT);
    let sent = query(7, "held.test", A);
    client.send(&sent);
    let seen = upstream.nth(0);
    let id = u16::from_be_bytes([seen.payload[0], seen.payload[1]]);

    UdpClient::to(seen.from).send(&answer(&seen.payload, "another socket"));
    for wrong in
        [query(id ^ 1, "held.test", A), query(id, "other.test", A), query(id, "held.test", AAAA)]
    {
        seen.reply(&answer(&wrong, "forged"));
    }
    seen.reply(&seen.payload);
    seen.reply(&answer(&seen.payload, "real"));
    seen.reply(&answer(&seen.payload, "again"));
    assert_eq!(client.receive(), answer(&sent, "real"));
    assert_eq!(ask(&client, "next.test"), "a");
    assert_eq!(balancer.drops("unmatched_reply"), 5);
}

#[test]
fn fifty_thousand_clients_fit_in_1024_descriptors_which_are_then_given_back() {
    let (upstream, stream, [front, tcp]) =
        (DnsUpstream::named("a"), TcpUpstream::named("tcp"), [(); 2].map(|()| free_address()));
    let balancer = Launch::with_descriptors(1024).start(
        &(listener("dns", front, &[upstream.address]) + &listener("tcp", tcp, &[stream.address])),
    );
    let baseline = balancer.process.descriptors().len();
    for round in 0..1000 {
        let clients = [(); 50].map(|()| UdpClient::to(front));
        let sent = query(round, "x.test", A);
        for client in &clients {
            client.send(&sent);
        }
        for client in &clients {
            assert_eq!(client.receive(), answer(&sent, "a"));
        }
    }
    assert!(balancer.process.descriptors().len() < baseline + 40);
    assert_eq!(greeting(tcp), "tcp");
    until("the descriptors are given back", || balancer.process.descriptors().len() <= baseline);
}

#[test]
fn silent_and_failing_servers_are_checked_out_and_come_back() {
    let ([a, b, c], front) = (["a", "b", "c"].map(DnsUpstream::named), free_address());
    let health = "health = { interval = '50ms', timeout = '2s' }";
    let balancer = Balancer::start(
        &(pooled_listener("dns", front)
            + PATIENT
            + &pool(&[a.address, b.address, c.address])
            + health),
    );
    let client = UdpClient::to(front);
    b.set(Mood::Silent);
    c.set(Mood::Failing(SERVFAIL));
    assert_eq!(balancer.await_state(b.address, "down"), "dns check failed: no answer within 2s");
    assert_eq!(balancer.await_state(c.address, "down"), "dns check failed: the answer is SERVFAIL");
    assert_eq!([(); 6].map(|()| ask(&client, "x.test")), ["a"; 6]);

    for upstream in [&b, &c] {
        upstream.set(Mood::Answering);
        balancer.await_state(upstream.address, "up");
    }
    assert_eq!([(); 3].map(|()| ask(&client, "x.test")), ["a", "b", "c"]);
}

#[test]
fn the_check_asks_what_it_is_told_to_and_accepts_the_codes_given() {
    let upstream = DnsUpstream::named("a");
    upstream.set(Mood::Failing(REFUSED));
    let config = pooled_listener("dns", free_address())
        + &pool(&[upstream.address])
        + "[pool.main.health]\ninterval = '50ms'\nquery_name = 'Probe.test.'\nquery_type = 'aaaa'\n";
    let balancer = Balancer::start(&config);
    assert_eq!(upstream.nth(3).payload[2..], query(0, "Probe.test", AAAA)[2..]);
    assert_eq!(balancer.upstream(upstream.address)["state"], "up");
    balancer.reload(&(config + "accept_codes = ['NOERROR', 'NXDOMAIN']"));
    assert_eq!(
        balancer.await_state(upstream.address, "down"),
        "dns check failed: the answer is REFUSED"
    );
}

#[test]
fn a_server_that_goes_silent_costs_no_query_and_is_ejected() {
    let (a, b) = (DnsUpstream::named("a"), DnsUpstream::named("b"));
    let (balancer, client) = unchecked(&[a.address, b.address], "response_timeout = '1m'");
    a.set(Mood::Silent);
    (0..200).for_each(|id| client.send(&query(id, "x.test", A)));
    let answers: HashSet<_> = (0..200).map(|_| client.receive()).collect();
    assert_eq!(answers, (0..200).map(|id| answer(&query(id, "x.test", A), "b")).collect());
    assert!(balancer.metric("evenkeel_listener_resends_total") >= 100);
    until("it is ejected", || {
        ask(&client, "x.test") == "b" && balancer.times_logged("another upstream answered") == 1
    });
}

#[test]
fn a_refusal_moves_the_query_on_without_waiting() {
    let (closed, b) = (free_address(), DnsUpstream::named("b"));
    let (balancer, client) = unchecked(&[closed, b.address], PATIENT);
    assert_eq!([(); 10].map(|()| ask(&client, "x.test")), ["b"; 10]);
    assert!(balancer.await_state(closed, "down").contains("connection refused"));

    let before = balancer.process.cpu_time();
    let_pass(1000);
    assert!(
        balancer.process.cpu_time().saturating_sub(before) < Duration::from_millis(200),
        "it spins"
    );
}

#[test]
fn the_first_attempt_can_still_win_after_a_resend_and_the_client_gets_one_answer() {
    let (a, b) = (DnsUpstream::named("a"), DnsUpstream::named("b"));
    let (balancer, client) = unchecked(&[a.address, b.address], "response_timeout = '1m'");
    let sent = query(7, "held.test", A);
    client.send(&sent);
    let (first, second) = (a.nth(0), b.nth(0));
    let_pass(300);
    first.reply(&answer(&first.payload, "a"));
    assert_eq!(client.receive(), answer(&sent, "a"));
    second.reply(&answer(&second.payload, "b"));
    until("the second answer is dropped", || balancer.drops("unmatched_reply") == 1);
    assert_eq!(ask(&client, "next.test").len(), 1);
}

#[test]
fn a_query_is_not_resent_to_a_server_that_is_down() {
    let (a, b, front) = (DnsUpstream::named("a"), DnsUpstream::named("b"), free_address());
    b.set(Mood::Failing(SERVFAIL));
    let keys = "resend_after = '20ms'\nresponse_timeout = '500ms'";
    let balancer = Balancer::start(
        &(pooled_listener("dns", front)
            + keys
            + &pool(&[a.address, b.address])
            + "health.fall = 1"),
    );
    balancer.await_state(b.address, "down");
    UdpClient::to(front).send(&query(7, "held.test", A));
    until("the query is given up", || balancer.drops("timed_out") == 1);
    assert_eq!((a.seen().len(), b.seen().len()), (1, 0));
}

#[test]
fn a_slow_zone_stays_within_the_budget_and_ejects_nobody() {
    let (a, b) = (DnsUpstream::named("a"), DnsUpstream::named("b"));
    let (balancer, client) = unchecked(&[a.address, b.address], "response_timeout = '2s'");
    (0..200).for_each(|id| client.send(&query(id, "held.test", A)));
    until("all are given up", || balancer.drops("timed_out") == 200);
    let sent = a.seen().len() + b.seen().len();
    assert!((201..=250).contains(&sent), "{sent} queries upstream");
    assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
}

#[test]
fn a_few_slow_answers_on_a_quiet_listener_eject_nobody() {
    let (a, b) = (DnsUpstream::named("a"), DnsUpstream::named("b"));
    let (balancer, client) =
        unchecked(&[a.address, b.address], "resend_after = '1s'\nresponse_timeout = '1m'");
    a.set(Mood::Silent);
    (0..12).for_each(|id| client.send(&query(id, "x.test", A)));
    (0..12).for_each(|_| drop(client.receive()));
    assert_eq!((a.seen().len(), balancer.metric("evenkeel_upstream_failures_total")), (6, 0));
}

#[test]
fn many_upstreams_and_workers_share_few_descriptors_without_loss() {
    let (upstreams, front) = ([(); 10].map(|()| DnsUpstream::named("a")), free_address());
    let config =
        listener("dns", front, &upstreams.each_ref().map(|upstream| upstream.address)) + PATIENT;
    let _balancer = Launch { workers: 32, ..Launch::with_descriptors(512) }.start(&config);
    let client = UdpClient::to(front);
    (0..10).for_each(|id| client.send(&query(id, "held.test", A)));
    for request in upstreams.each_ref().map(|upstream| upstream.nth(0)) {
        request.reply(&answer(&request.payload, "a"));
        client.receive();
    }
}

#[test]
fn an_update_is_never_resent() {
    let (a, b) = (DnsUpstream::named("a"), DnsUpstream::named("b"));
    let (balancer, client) =
        unchecked(&[a.address, b.address], "resend_after = '20ms'\nresponse_timeout = '500ms'");
    client.send(&with_opcode(query(7, "held.test", 6), 5));
    until("it is given up", || balancer.drops("timed_out") == 1);
    assert_eq!((a.seen().len(), b.seen().len()), (1, 0));
}

#[test]
fn responses_and_malformed_packets_are_dropped_and_counted() {
    let upstream = DnsUpstream::named("a");
    let (balancer, client) = unchecked(&[upstream.address], PATIENT);
    let good = query(7, "x.test", A);
    for bad in [&[][..], &good[..11], &good[..good.len() - 1], &[0x7f; 300], &response(&good, 0)] {
        client.send(bad);
    }
    assert_eq!(ask(&client, "x.test"), "a");
    assert_eq!(
        (balancer.drops("malformed"), balancer.drops("not_a_request"), upstream.seen().len()),
        (4, 1, 1)
    );
}

#[test]
fn zone_operations_have_an_allow_list_of_their_own() {
    let upstream = DnsUpstream::named("a");
    let (balancer, client) =
        unchecked(&[upstream.address], &format!("{PATIENT}allow_zone_operations = ['127.0.0.2']"));
    let secondary = UdpClient::between(Ipv4Addr::new(127, 0, 0, 2).into(), client.target);
    for message in [
        query(1, "test", AXFR),
        query(2, "test", 251),
        with_opcode(query(3, "test", 6), 4),
        with_opcode(query(4, "test", 6), 5),
    ] {
        assert_eq!(client.exchange(&message), response(&message, REFUSED));
        assert_eq!(secondary.exchange(&message), answer(&message, "a"));
    }
    assert_eq!((balancer.drops("zone_operation"), upstream.seen().len()), (4, 4));
    balancer.await_log("add the client to the listener's `allow_zone_operations`");
}

#[test]
fn an_answer_on_its_way_survives_a_reload_that_removes_its_upstream() {
    let (a, b, front) = (DnsUpstream::named("a"), DnsUpstream::named("b"), free_address());
    let balancer = Balancer::start(&(listener("dns", front, &[a.address]) + PATIENT));
    let (client, sent) = (UdpClient::to(front), query(7, "held.test", A));
    client.send(&sent);
    let held = a.nth(0);
    balancer.reload(&(listener("dns", front, &[b.address]) + PATIENT));
    assert_eq!(ask(&client, "x.test"), "b");
    held.reply(&answer(&held.payload, "a"));
    assert_eq!(client.receive(), answer(&sent, "a"));
}

#[test]
fn clients_and_upstreams_of_both_families_mix() {
    // The same test on a host without IPv6 still shows that `:port` works there.
    let has_ipv6 = UdpSocket::bind("[::1]:0").is_ok();
    let at = |port| {
        if has_ipv6 { format!("[::1]:{port}") } else { format!("127.0.0.2:{port}") }
            .parse()
            .unwrap()
    };
    let (a, b, port) =
        (DnsUpstream::named("a"), DnsUpstream::named_at(at(free_port()), "b"), free_port());
    let _balancer = Balancer::start(&(listener("dns", port, &[a.address, b.address]) + PATIENT));
    for front in [SocketAddr::from(([127, 0, 0, 3], port)), at(port)] {
        assert_eq!([(); 2].map(|()| ask(&UdpClient::to(front), "x.test")), ["a", "b"]);
    }
}

/// Answers queries over TCP in pairs, the second first, until the input ends.
fn swapping_server() -> TcpUpstream {
    TcpUpstream::scripted(|mut stream| {
        loop {
            let pair = [read_frame(&stream)?, read_frame(&stream)?];
            for query in pair.iter().rev() {
                stream.write_all(&framed(&[answer(query, "a"), noise(30_000)].concat()))?;
            }
        }
    })
}

#[test]
fn pipelined_queries_over_tcp_pass_whole_however_they_are_cut() {
    let upstream = swapping_server();
    let (_balancer, client) = unchecked(&[upstream.address], "");
    let mut stream = connect(client.target);
    let bytes: Vec<_> = (0..200).flat_map(|id| framed(&query(id, "x.test", A))).collect();
    bytes.chunks(7).for_each(|piece| stream.write_all(piece).unwrap());
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    for id in 0..200 {
        assert!(
            read_frame(&stream).unwrap()
                == [answer(&query(id ^ 1, "x.test", A), "a"), noise(30_000)].concat()
        );
    }
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn over_tcp_a_transfer_cannot_hide_among_queries_and_nonsense_ends_the_connection() {
    let upstream = swapping_server();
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

/// The test plays the upstream, on the second of the streams.
fn over_tcp() -> (Balancer, TcpStream, TcpStream) {
    let (hand_over, streams) = mpsc::channel();
    let upstream =
        TcpUpstream::scripted(move |stream| hand_over.send(stream).map_err(std::io::Error::other));
    let (balancer, client) = unchecked(&[upstream.address], "idle_timeout = '1h'");
    let client = connect(client.target);
    (balancer, client, streams.recv_timeout(PATIENCE).unwrap())
}

#[test]
fn after_nonsense_the_upstream_hears_of_no_end_until_it_has_answered() {
    let (balancer, mut client, mut server) = over_tcp();
    let asked = query(1, "x.test", A);
    client.write_all(&[framed(&asked), framed(&[1, 2, 3])].concat()).unwrap();
    assert_eq!(read_frame(&server).unwrap(), asked);
    until("the nonsense is counted", || balancer.drops("malformed") == 1);
    server.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    assert!(server.read(&mut [0]).is_err(), "the end came before the answer");

    server.write_all(&framed(&answer(&asked, "a"))).unwrap();
    assert_eq!(read_frame(&client).unwrap(), answer(&asked, "a"));
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(server.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_slow_tcp_client_gets_its_answers_even_if_more_of_its_bytes_stay_unread() {
    let (balancer, mut client, mut server) = over_tcp();
    let asked = framed(&query(1, "x.test", A));
    client.write_all(&[asked.repeat(5), framed(&[1, 2, 3])].concat()).unwrap();
    until("the nonsense is counted", || balancer.drops("malformed") == 1);
    client.write_all(&asked).unwrap();
    // More than the client's window, so that some is still ours when we close.
    let long = [answer(&asked[2..], "a"), noise(60_000)].concat();
    for _ in 0..5 {
        read_frame(&server).unwrap();
        server.write_all(&framed(&long)).unwrap();
    }
    drop(server);
    until("it is closed", || balancer.metric("evenkeel_listener_open_connections") == 0);
    assert_eq!(std::iter::from_fn(|| read_frame(&client).ok()).count(), 5);
}

#[test]
fn a_tcp_client_that_a_reload_denies_is_served_no_more() {
    let (upstream, front) = (swapping_server(), free_address());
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
    let upstream = swapping_server();
    let (_balancer, client) = unchecked(&[upstream.address], "idle_timeout = '300ms'");
    assert_eq!(connect(client.target).read(&mut [0]).unwrap(), 0);

    let (mut balancer, client) =
        unchecked(&[upstream.address], "idle_timeout = '1h'\n[shutdown]\ntimeout = '1h'");
    let _idle = connect(client.target);
    until("it is accepted", || balancer.metric("evenkeel_listener_open_connections") == 1);
    balancer.process.signal(rustix::process::Signal::TERM);
    assert_eq!(balancer.process.finish().status.code(), Some(0));
}
