//! The settings of a udp listener, and how flows fare when things change.

use std::{
    collections::HashSet,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    time::Duration,
};

use crate::kit::*;

fn in_front_of(
    upstreams: &[SocketAddr],
    listener_keys: &str,
    pool_keys: &str,
) -> (Balancer, UdpClient) {
    let front = free_address();
    (
        Balancer::start(
            &(pooled_listener("udp", front) + listener_keys + &pool(upstreams) + pool_keys),
        ),
        UdpClient::to(front),
    )
}

#[test]
fn a_steady_sender_leaves_a_silent_upstream_by_expected_replies_or_by_a_check() {
    let check = "health = { check = 'udp', send = 'ping', interval = '50ms', timeout = '300ms' }";
    for (listener_keys, pool_keys) in
        [("replies = 1\nresponse_timeout = '300ms'", "balance = 'client-ip'"), ("", check)]
    {
        let silent = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
        let upstreams = [0, 1].map(|index| {
            let silent = silent[usize::from(index)].clone();
            UdpUpstream::scripted(move |request| {
                if !silent.load(SeqCst) {
                    request.reply(&[index]);
                }
            })
        });
        let (_balancer, client) = in_front_of(
            &upstreams.each_ref().map(|upstream| upstream.address),
            listener_keys,
            pool_keys,
        );
        let first = client.exchange(b"?")[0];
        silent[usize::from(first)].store(true, SeqCst);
        until("the same socket reaches the other upstream", || {
            client.send(b"?");
            client
                .receive_within(Duration::from_millis(50))
                .is_some_and(|(reply, _)| reply == [1 - first])
        });
    }
}

#[test]
fn a_hundred_flows_keep_upstream_source_port_and_late_replies_through_twenty_reloads() {
    let (hold, held) = mpsc::channel();
    let upstreams = [0, 1].map(|index| {
        let hold = hold.clone();
        UdpUpstream::scripted(move |request| drop(hold.send((index, request))))
    });
    let (streams, [front, other]) =
        (["a", "b"].map(TcpUpstream::named), [(); 2].map(|()| free_address()));
    let config = |round: usize| {
        listener("udp", front, &[upstreams[0].address, upstreams[1].address])
            + &listener("tcp", other, &[streams[round % 2].address])
    };
    let balancer = Balancer::start(&config(0));
    let clients: Vec<_> = (0..100_u8).map(|number| (number, UdpClient::to(front))).collect();

    let mut routes = HashSet::new();
    for round in 1..=20 {
        for (number, client) in &clients {
            client.send(&[*number]);
        }
        let requests: Vec<_> =
            clients.iter().map(|_| held.recv_timeout(PATIENCE).unwrap()).collect();
        balancer.reload(&config(round));
        assert_eq!(greeting(other), ["a", "b"][round % 2]);
        for (upstream, request) in requests {
            routes.insert((request.payload[0], upstream, request.from));
            request.reply(&request.payload);
        }
        for (number, client) in &clients {
            assert_eq!(client.receive(), [*number]);
        }
    }
    assert_eq!(routes.len(), 100);
}

#[test]
fn spreading_by_packet_shares_one_sender_out_and_loses_no_reply() {
    let (a, b) = (UdpUpstream::named("a"), UdpUpstream::named("b"));
    for replies in ["", "replies = 1"] {
        let (balancer, client) =
            in_front_of(&[a.address, b.address], &format!("spread = 'packet'\n{replies}"), "");
        let mut from_a = 0;
        for _ in 0..20 {
            (0..50).for_each(|_| client.send(b"?"));
            from_a += (0..50).filter(|_| client.receive() == b"a").count();
        }
        assert_eq!(from_a, 500);
        assert_eq!(
            (
                balancer.metric("evenkeel_listener_drops_total"),
                balancer.metric("evenkeel_upstream_failures_total")
            ),
            (0, 0)
        );
    }
}

#[test]
fn one_way_traffic_needs_no_flows_and_silence_ejects_nobody() {
    let (report, received) = mpsc::channel();
    let upstreams = [0, 1].map(|index| {
        let report = report.clone();
        UdpUpstream::scripted(move |request| drop(report.send((index, request))))
    });
    let (balancer, client) = in_front_of(
        &[upstreams[0].address, upstreams[1].address],
        "replies = 0\nidle_timeout = '5s'",
        "",
    );
    let mut shares = [0; 2];
    for number in 0..200 {
        UdpClient::to(client.target).send(&[number]);
        let (index, request) = received.recv_timeout(PATIENCE).unwrap();
        assert_eq!(request.payload, [number]);
        shares[index] += 1;
        if number == 199 {
            request.reply(b"nobody asked");
        }
    }
    assert_eq!(shares, [100, 100]);
    assert!(balancer.metric("evenkeel_listener_open_flows") <= 4);
    until("the sockets are idle and closed", || {
        balancer.metric("evenkeel_listener_open_flows") == 0
    });
    assert_eq!(
        (balancer.metric("evenkeel_upstream_failures_total"), balancer.drops("unmatched_reply")),
        (0, 1)
    );
}

#[test]
fn a_flow_ends_with_the_last_reply_that_its_requests_expect() {
    let (upstream, held) = UdpUpstream::holding();
    let (balancer, client) =
        in_front_of(&[upstream.address], "replies = 2\nidle_timeout = '1h'", "");
    client.send(b"1");
    client.send(b"2");
    let request = [(); 2].map(|()| held.recv_timeout(PATIENCE).unwrap())[0].clone();
    for number in 0..4 {
        assert_eq!(balancer.metric("evenkeel_listener_open_flows"), 1);
        request.reply(&[number]);
        assert_eq!(client.receive(), [number]);
    }
    assert_eq!(balancer.metric("evenkeel_listener_open_flows"), 0);
}

#[test]
fn after_so_many_requests_a_client_starts_a_new_flow() {
    let (a, b) = (UdpUpstream::named("a"), UdpUpstream::named("b"));
    let (balancer, client) = in_front_of(&[a.address, b.address], "requests = 3", "");
    assert_eq!([(); 6].map(|()| client.ask()).concat(), "aaabbb");
    (0..30).for_each(|_| client.send(b"?"));
    assert_eq!((0..30).filter(|_| client.receive() == b"a").count(), 15);
    assert_eq!(balancer.metric("evenkeel_listener_flows_total"), 12);
}

#[test]
fn replies_do_not_end_a_flow_before_it_has_had_all_its_requests() {
    let (a, b) = (UdpUpstream::named("a"), UdpUpstream::named("b"));
    let (balancer, client) = in_front_of(&[a.address, b.address], "requests = 3\nreplies = 1", "");
    assert_eq!([(); 6].map(|()| client.ask()).concat(), "aaabbb");
    assert_eq!(balancer.metric("evenkeel_listener_open_flows"), 0);
}

#[test]
fn a_udp_check_sends_and_expects_text_or_hex() {
    let upstream = UdpUpstream::scripted(|request| {
        request.reply(&[b"<", &request.payload[..], b">"].concat())
    });
    let config = pooled_listener("udp", free_address()) + &pool(&[upstream.address]);
    let config = |payloads: &str| {
        format!(
            "{config}health = {{ check = 'udp', interval = '20ms', timeout = '5s', {payloads} }}"
        )
    };
    let failing = config("send = 'ping', expect = 'pong'");
    let balancer = Balancer::start(&failing);
    for passing in ["send = 'ping', expect = 'ing>'", "send.hex = '00 ff', expect.hex = '3C00FF'"] {
        let reason = balancer.await_state(upstream.address, "down");
        assert_eq!(
            reason,
            r#"udp check failed: the reply does not contain what `expect` says; got "<ping>""#
        );
        balancer.reload(&config(passing));
        balancer.await_state(upstream.address, "up");
        balancer.reload(&failing);
    }
}

#[test]
fn a_burst_towards_a_closed_port_mostly_goes_elsewhere_and_the_loss_is_counted() {
    let (report, received) = mpsc::channel();
    let live = UdpUpstream::scripted(move |request| drop(report.send(request.payload)));
    let (balancer, client) = in_front_of(&[free_address(), live.address], "replies = 0", "");
    balancer.process.while_frozen(|| (0..100).for_each(|number| client.send(&[number])));
    // Each of the three refusals that it takes to eject an upstream costs two datagrams at most.
    (0..94).for_each(|_| drop(received.recv_timeout(PATIENCE).unwrap()));
    assert_eq!(balancer.drops("refused"), 3);
}

#[test]
fn an_upstream_that_streams_keeps_no_flow_alive_that_a_reload_has_done_away_with() {
    let ((upstream, held), front) = (UdpUpstream::holding(), free_address());
    let config = |upstream, keys: &str| listener("udp", front, &[upstream]) + keys;
    for after in [
        config(upstream.address, "deny = ['127.0.0.1']"),
        config(free_address(), "idle_timeout = '1s'"),
    ] {
        let balancer = Balancer::start(&config(upstream.address, ""));
        let client = UdpClient::to(front);
        client.send(b"subscribe");
        let subscription = held.recv_timeout(PATIENCE).unwrap();
        balancer.reload(&after);
        until("the flow ends", || {
            subscription.reply(b"news");
            balancer.metric("evenkeel_listener_open_flows") == 0
        });
    }
}
