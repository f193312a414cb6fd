use std::{
    collections::HashSet,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    time::Duration,
};

use crate::kit::{
    dns::{
        A, AAAA, AXFR, DnsUpstream, Mood, REFUSED, SERVFAIL, answer, ask, query, response,
        with_opcode,
    },
    *,
};

/// No health checks, so that only the data path can act.
pub fn unchecked(upstreams: &[SocketAddr], listener_keys: &str) -> (Balancer, UdpClient) {
    let front = free_address();
    let config =
        pooled_listener("dns", front) + listener_keys + &pool(upstreams) + "health.check = 'none'";
    (Balancer::start(&config), UdpClient::to(front))
}

/// Keeps a stall of the machine from looking like a slow upstream.
pub const PATIENT: &str = "resend_after = '1m'\nresponse_timeout = '1m'\n";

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

#[test]
fn a_reply_with_an_extended_error_and_no_question_is_delivered() {
    let upstream = DnsUpstream::named("a");
    let (_balancer, client) = unchecked(&[upstream.address], PATIENT);
    let bad_version = |id: &[u8]| {
        [id, &[0x80, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 41, 4, 208, 1, 0, 0, 0, 0, 0]].concat()
    };
    client.send(&query(7, "held.test", A));
    let held = upstream.nth(0);
    held.reply(&bad_version(&held.payload[..2]));
    assert_eq!(client.receive(), bad_version(&[0, 7]));
}

#[test]
fn the_admin_listener_shows_the_busiest_clients_and_names_only_if_asked_to() {
    let upstream = DnsUpstream::named("a");
    let (silent, _) = unchecked(&[upstream.address], "");
    assert_eq!(get(silent.admin, "/busiest").status(), 404);

    let (balancer, client) = unchecked(&[upstream.address], "name = 'dns'\ntrack_busiest = true");
    let other = UdpClient::between(Ipv4Addr::new(127, 0, 0, 2).into(), client.target);
    for (client, name) in [(&client, "rare.test"), (&other, "Busy.test"), (&other, "busy.TEST")] {
        ask(client, name);
    }
    let report: serde_json::Value =
        serde_json::from_str(&get(balancer.admin, "/busiest").text()).unwrap();
    let expected = serde_json::json!({ "dns": {
        "queries": 3,
        "clients": [{ "client": "127.0.0.2", "queries": 2 }, { "client": "127.0.0.1", "queries": 1 }],
        "names": [{ "name": "busy.test.", "queries": 2 }, { "name": "rare.test.", "queries": 1 }],
    }});
    assert_eq!(report, expected);
}
