use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::mpsc,
    time::Duration,
};

use crate::kit::{
    ntp::{Clock, NtpUpstream, poll, request},
    *,
};

fn client(host: u8, front: SocketAddr) -> UdpClient {
    UdpClient::between(Ipv4Addr::new(127, 0, 1, host).into(), front)
}

/// The server that each of sixty client addresses gets, from a new port.
fn assignments(front: SocketAddr) -> Vec<String> {
    (1..=60).map(|host| poll(&client(host, front))).collect()
}

fn checked(upstreams: &[SocketAddr], health_keys: &str) -> (Balancer, SocketAddr) {
    let front = free_address();
    let health = format!("[pool.main.health]\ninterval = '50ms'\ntimeout = '5s'\n{health_keys}");
    (Balancer::start(&(pooled_listener("ntp", front) + &pool(upstreams) + &health)), front)
}

/// A balancer whose one upstream hands every request to the test.
fn holding(launch: Launch) -> (Balancer, SocketAddr, mpsc::Receiver<Request>, UdpUpstream) {
    let ((upstream, held), front) = (UdpUpstream::holding(), free_address());
    let config = pooled_listener("ntp", front)
        + "response_timeout = '1m'"
        + &pool(&[upstream.address])
        + "health.check = 'none'";
    (launch.start(&config), front, held, upstream)
}

#[test]
fn a_client_keeps_its_server_across_ports_pauses_restarts_replicas_and_removals() {
    let late = Clock { ahead: Duration::from_millis(200), ..Clock::good("b") };
    let [a, b, c] = [Clock::good("a"), late, Clock::good("c")].map(NtpUpstream::new);
    let config = |front, upstreams: &[_]| {
        pooled_listener("ntp", front)
            + "idle_timeout = '50ms'\nresponse_timeout = '1m'"
            + &pool(upstreams)
            + "health.check = 'none'"
    };
    let [front, other] = [(); 2].map(|()| free_address());
    let balancer = Balancer::start(&config(front, &[a.address, b.address, c.address]));
    let first = assignments(front);
    assert!(["a", "b", "c"].iter().all(|name| first.iter().any(|server| server == name)));
    for _ in 0..20 {
        let_pass(60);
        assert_eq!(poll(&client(1, front)), first[0]);
    }

    let _replica = Launch { workers: 3, ..Launch::new() }
        .start(&config(other, &[c.address, b.address, a.address]));
    assert_eq!(assignments(other), first);
    drop(balancer);
    let restarted = Balancer::start(&config(front, &[a.address, b.address, c.address]));
    assert_eq!(assignments(front), first);

    restarted.reload(&config(front, &[a.address, b.address]));
    for (before, after) in first.iter().zip(assignments(front)) {
        assert_eq!(*before == after, before != "c");
    }
}

#[test]
fn no_byte_changes_in_either_direction() {
    let (_balancer, front, held, _upstream) = holding(Launch::new());
    let (client, sent) = (client(1, front), [&[0x23][..], &noise(1200)].concat());
    client.send(&sent);
    let seen = held.recv_timeout(PATIENCE).unwrap();
    assert_eq!(seen.payload, sent);
    let reply = Clock::good("a").reply(&sent);
    seen.reply(&reply);
    assert_eq!(client.receive(), reply);
}

#[test]
fn clients_with_equal_or_zero_timestamps_each_get_their_own_reply() {
    let (balancer, front, held, _upstream) = holding(Launch::new());
    let baseline = balancer.process.descriptors().len();
    let clients: Vec<_> = (1..=60).map(|host| (host, client(host, front))).collect();
    for (host, client) in &clients {
        client.send(&[request(u64::from(host % 2)), vec![*host; 4]].concat());
    }
    let requests: Vec<_> = clients.iter().map(|_| held.recv_timeout(PATIENCE).unwrap()).collect();
    requests
        .iter()
        .rev()
        .for_each(|request| request.reply(&Clock::good("a").reply(&request.payload)));
    for (host, client) in &clients {
        assert_eq!(client.receive()[48..], [*host; 4]);
    }
    // Only the shared sockets of the two workers stay.
    until("the extra sockets are closed", || balancer.process.descriptors().len() <= baseline + 8);
}

#[test]
fn an_interleaved_reply_finds_its_client() {
    let (_balancer, front, held, _upstream) = holding(Launch::new());
    let (client, mut sent) = (client(1, front), request(3));
    (sent[31], sent[39]) = (1, 2);
    client.send(&sent);
    let reply = Clock::good("a").reply(&request(2));
    held.recv_timeout(PATIENCE).unwrap().reply(&reply);
    assert_eq!(client.receive(), reply);
}

#[test]
fn only_a_request_goes_out_and_only_the_matching_reply_comes_back() {
    let (balancer, front, held, _upstream) = holding(Launch::new());
    let client = client(1, front);
    for mode in [0, 2, 4, 5, 6, 7] {
        client.send(&[&[0x20 | mode][..], &request(9)[1..]].concat());
    }
    client.send(&request(9)[..47]);
    client.send(&request(1));
    let seen = held.recv_timeout(PATIENCE).unwrap();
    assert_eq!(seen.payload, request(1));
    assert_eq!((balancer.drops("not_a_request"), balancer.drops("malformed")), (6, 1));

    let kiss = Clock { leap: 3, stratum: 0, ..Clock::good("RATE") }.reply(&request(1));
    for reply in [Clock::good("a").reply(&request(2)), kiss.clone(), kiss.clone()] {
        seen.reply(&reply);
    }
    assert_eq!(client.receive(), kiss);
    until("the others are dropped", || balancer.drops("unmatched_reply") == 2);
    assert_eq!(balancer.metric("evenkeel_upstream_ntp_kisses_total"), 1);
    balancer.await_log("exempt this host");
}

/// Returns `packet` with its mode replaced.
fn in_mode(mode: u8, mut packet: Vec<u8>) -> Vec<u8> {
    packet[0] = packet[0] & !0b111 | mode;
    packet
}

#[test]
fn a_symmetric_active_request_gets_a_passive_or_a_server_reply_but_never_an_active_one() {
    let (balancer, front, held, _upstream) = holding(Launch::new());
    let client = client(1, front);
    for (request_mode, dropped_mode, delivered_mode) in [(1, 1, 2), (1, 3, 4), (3, 2, 4)] {
        let sent = in_mode(request_mode, request(fastrand::u64(..)));
        client.send(&sent);
        let seen = held.recv_timeout(PATIENCE).unwrap();
        assert_eq!(seen.payload, sent);
        let reply = Clock::good("a").reply(&sent);
        seen.reply(&in_mode(dropped_mode, reply.clone()));
        seen.reply(&in_mode(delivered_mode, reply.clone()));
        assert_eq!(client.receive(), in_mode(delivered_mode, reply));
    }
    until("the others are dropped", || balancer.drops("unmatched_reply") == 3);
}

/// The client stands for a second server that replies to everything, as RFC 4330 allows, and whose
/// address someone has forged.
#[test]
fn a_server_that_answers_our_reply_starts_no_loop() {
    let (balancer, front, held, _upstream) = holding(Launch::new());
    let other_server = client(1, front);
    other_server.send(&in_mode(1, request(1)));
    let seen = held.recv_timeout(PATIENCE).unwrap();
    seen.reply(&in_mode(2, Clock::good("a").reply(&seen.payload)));

    let our_reply = other_server.receive();
    other_server.send(&in_mode(2, Clock::good("b").reply(&our_reply)));
    until("its answer is dropped", || balancer.drops("not_a_request") == 1);
    assert!(held.try_recv().is_err());
}

#[test]
fn a_request_is_never_sent_twice_even_when_it_is_refused() {
    let (closed, spare, front) =
        (free_address(), NtpUpstream::new(Clock::good("b")), free_address());
    let pool = format!(
        "[pool.main]\nupstreams = ['{closed}', {{ address = '{}', backup = true }}]\nhealth.check = 'none'",
        spare.address
    );
    let balancer =
        Balancer::start(&(pooled_listener("ntp", front) + "response_timeout = '1s'\n" + &pool));
    client(1, front).send(&request(1));
    until("the request is given up", || balancer.drops("timed_out") == 1);
    assert_eq!(
        (balancer.metric("evenkeel_upstream_failures_total"), spare.arrivals().len()),
        (1, 0)
    );
}

#[test]
fn only_a_server_with_usable_time_gets_clients() {
    let good = Clock::good("good");
    let bad = [
        (Clock { leap: 3, ..good }, "the server is unsynchronised"),
        (
            Clock { leap: 3, stratum: 0, ..Clock::good("RATE") },
            "the server sent the kiss code RATE",
        ),
        (Clock { origin_error: 1, ..good }, "the reply has the wrong origin timestamp"),
        (Clock { stratum: 10, ..good }, "stratum 10 is above the limit of 9"),
    ]
    .map(|(clock, reason)| (NtpUpstream::new(clock), reason));
    let chosen = NtpUpstream::new(Clock::good("a"));
    let upstreams: Vec<_> =
        bad.iter().map(|(upstream, _)| upstream.address).chain([chosen.address]).collect();
    let (balancer, front) = checked(&upstreams, "max_stratum = 9");
    for (upstream, reason) in &bad {
        assert_eq!(
            balancer.await_state(upstream.address, "down"),
            format!("ntp check failed: {reason}")
        );
    }
    assert_eq!(assignments(front), ["a"; 60]);

    // Five checks would span 200 ms. After kisses the pauses are 100, 200, 400 and 800 ms.
    let kisser = &bad[1].0;
    until("it has been checked five times", || kisser.arrivals().len() >= 5);
    assert!(kisser.arrivals()[4] - kisser.arrivals()[0] > Duration::from_millis(1000));
}

#[test]
fn a_clock_that_disagrees_with_the_majority_is_out_even_as_the_last_until_it_is_put_right() {
    // The majority is an hour ahead of this host, whose own clock has no vote.
    let at = |name, seconds| Clock { ahead: Duration::from_secs(seconds), ..Clock::good(name) };
    let [a, b, c] = [at("a", 3600), at("b", 3600), at("c", 3630)].map(NtpUpstream::new);
    let (balancer, front) = checked(&[a.address, b.address, c.address], "max_offset = '2s'");
    let reason = balancer.await_state(c.address, "down");
    assert!(reason.ends_with(" s ahead of the majority's"), "{reason}");
    assert!(!assignments(front).contains(&"c".to_owned()));

    let status = balancer.upstream(c.address);
    assert!(
        status["stratum"] == 2 && (status["offset_seconds"].as_f64().unwrap() - 3630.0).abs() < 3.0,
        "{status}"
    );
    assert_eq!(
        balancer.metric(&format!(r#"evenkeel_upstream_ntp_stratum{{upstream="{}"}}"#, c.address)),
        2
    );
    let metrics = get(balancer.admin, "/metrics").text();
    assert!(metrics.contains(&format!(
        r#"evenkeel_upstream_ntp_offset_seconds{{pool="main",upstream="{}"}} 36"#,
        c.address
    )));

    for other in [&a, &b] {
        other.set(Clock { leap: 3, ..Clock::good("x") });
        balancer.await_state(other.address, "down");
    }
    let checks = c.arrivals().len();
    until("it has been checked alone", || c.arrivals().len() > checks + 3);
    client(1, front).send(&request(1));
    until("the request is dropped", || balancer.drops("no_upstream") == 1);

    c.set(at("c", 3600));
    balancer.await_state(c.address, "up");
    assert_eq!(assignments(front), ["c"; 60]);
}

#[test]
fn a_wrong_clock_is_out_after_the_first_round_of_checks() {
    let wrong = Clock { ahead: Duration::from_secs(30), ..Clock::good("c") };
    let [c, a, b] = [wrong, Clock::good("a"), Clock::good("b")].map(NtpUpstream::new);
    let health = "health = { interval = '1h', timeout = '5s', max_offset = '2s' }";
    let balancer = Balancer::start(
        &(pooled_listener("ntp", free_address())
            + &pool(&[c.address, a.address, b.address])
            + health),
    );
    balancer.await_state(c.address, "down");
    assert_eq!(balancer.metric("evenkeel_upstream_up"), 2);
}

#[test]
fn a_flood_of_equal_timestamps_costs_no_other_client_its_reply() {
    let (balancer, front, held, _upstream) =
        holding(Launch { workers: 1, ..Launch::with_descriptors(128) });
    let (good, flood) = (client(1, front), client(2, front));
    let ask = |client: &UdpClient, transmit| {
        client.send(&request(transmit));
        held.recv_timeout(PATIENCE).unwrap()
    };
    let waiting = ask(&good, 7);
    (0..200).for_each(|_| drop(ask(&flood, 0)));
    assert!(balancer.metric("evenkeel_listener_evicted_flows_total") > 100);
    waiting.reply(&Clock::good("a").reply(&waiting.payload));
    assert_eq!(good.receive()[31], 7);
}

#[test]
fn a_repeated_reply_never_answers_a_later_request_with_the_same_timestamp() {
    let (_balancer, front, held, _upstream) = holding(Launch { workers: 1, ..Launch::new() });
    let clients = [1, 2].map(|host| client(host, front));
    let mut earlier: Option<Request> = None;
    for client in &clients {
        client.send(&request(0));
        let poll = held.recv_timeout(PATIENCE).unwrap();
        if let Some(earlier) = &earlier {
            earlier.reply(&Clock::good("late").reply(&earlier.payload));
        }
        poll.reply(&Clock::good("mine").reply(&poll.payload));
        assert_eq!(&client.receive()[12..16], b"mine");
        earlier = Some(poll);
    }
}
