use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use crate::kit::*;

fn one_worker(config: &str) -> Balancer {
    Launch { workers: 1, ..Launch::new() }.start(config)
}

#[test]
fn replies_leave_from_the_address_that_was_asked() {
    let upstream = UdpUpstream::echo();
    for wildcard in ["0.0.0.0", ""] {
        let port = free_port();
        let _balancer =
            Balancer::start(&listener("udp", format!("{wildcard}:{port}"), &[upstream.address]));
        let mut client = UdpClient::to((Ipv4Addr::LOCALHOST, port).into());
        for host in [2, 3, 2] {
            client.target = ([127, 0, 0, host], port).into();
            client.send(&[host]);
            assert_eq!(client.receive_within(PATIENCE), Some((vec![host], client.target)));
        }
        if wildcard.is_empty() && UdpSocket::bind("[::1]:0").is_ok() {
            assert_eq!(UdpClient::to((Ipv6Addr::LOCALHOST, port).into()).ask(), "?");
        }
    }
}

#[test]
fn datagrams_of_every_size_arrive_whole() {
    let (upstream, front) = (UdpUpstream::echo(), free_address());
    let _balancer = Balancer::start(&listener("udp", front, &[upstream.address]));
    let client = UdpClient::to(front);
    for size in [0, 1, 1472, 4096, 8193, 65_507] {
        assert!(client.exchange(&noise(size)) == noise(size), "{size} bytes");
        assert!(
            UdpClient::to(front).exchange(&noise(size)) == noise(size),
            "{size} bytes, first of a flow"
        );
    }
}

#[test]
fn ten_thousand_small_flows_take_little_memory() {
    let (upstream, front) = (UdpUpstream::echo(), free_address());
    let balancer = Balancer::start(
        &(listener("udp", front, &[upstream.address]) + "max_flows = 12000\nidle_timeout = '5m'"),
    );
    let before = balancer.process.resident_kib();
    for client in 0..10_000 {
        let source = Ipv4Addr::from_bits(0x7f01_0001 + client);
        assert_eq!(UdpClient::between(source.into(), front).ask(), "?");
    }
    assert_eq!(balancer.metric("evenkeel_listener_flows_total"), 10_000);
    let open = balancer.metric("evenkeel_listener_open_flows");
    // Only a low limit on descriptors, which the balancer shares with us, keeps fewer of them open.
    let limit =
        rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
    assert!(open >= 10_000.min(limit / 2), "{open} flows");
    let grown = balancer.process.resident_kib().saturating_sub(before);
    assert!(grown < 4096 + open, "{grown} KiB for {open} flows");
}

#[test]
fn flows_take_turns_and_each_stays_with_its_upstream() {
    let (a, b, front) = (UdpUpstream::named("a"), UdpUpstream::named("b"), free_address());
    let _balancer = Balancer::start(&listener("udp", front, &[a.address, b.address]));
    let clients = [(); 4].map(|()| UdpClient::to(front));
    for _ in 0..3 {
        assert_eq!(clients.each_ref().map(UdpClient::ask), ["a", "b", "a", "b"]);
    }
}

#[test]
fn a_burst_from_several_clients_comes_back_complete_and_in_order() {
    let (upstream, front) = (UdpUpstream::echo(), free_address());
    let balancer = one_worker(&listener("udp", front, &[upstream.address]));
    let clients = [(); 3].map(|()| UdpClient::to(front));
    // While the balancer stands still, more than a batch piles up.
    balancer.process.while_frozen(|| {
        for number in 0..40 {
            (0..).zip(&clients).for_each(|(index, client)| client.send(&[index, number]));
        }
    });
    for (index, client) in (0..).zip(&clients) {
        (0..40).for_each(|number| assert_eq!(client.receive(), [index, number]));
    }
}

#[test]
fn an_idle_flow_ends_and_frees_its_socket() {
    let (upstream, front) = (UdpUpstream::echo(), free_address());
    let balancer =
        Balancer::start(&(listener("udp", front, &[upstream.address]) + "idle_timeout = '1s'"));
    let descriptors = balancer.process.descriptors().len();
    (0..20).for_each(|_| assert_eq!(UdpClient::to(front).ask(), "?"));
    until("the flows end", || balancer.metric("evenkeel_listener_open_flows") == 0);
    until("their sockets are closed", || balancer.process.descriptors().len() <= descriptors);
}

#[test]
fn at_the_limit_the_longest_idle_flow_makes_room() {
    let (upstream, front) = (UdpUpstream::mirror(), free_address());
    let balancer = one_worker(&(listener("udp", front, &[upstream.address]) + "max_flows = 3"));
    let busy = UdpClient::to(front);
    let source = busy.ask();
    let newcomers = [(); 10].map(|()| UdpClient::to(front));
    for newcomer in &newcomers {
        assert_ne!(newcomer.ask(), source);
        assert_eq!(busy.ask(), source);
    }
    assert_eq!(balancer.metric("evenkeel_listener_open_flows"), 3);
    assert_eq!(balancer.metric("evenkeel_listener_evicted_flows_total"), 8);
}

#[test]
fn flows_leave_descriptors_for_the_other_listeners() {
    for max_flows in ["", "max_flows = 5000"] {
        let (udp, tcp, front) = (UdpUpstream::echo(), TcpUpstream::named("tcp"), free_address());
        let config = listener("udp", front, &[udp.address])
            + max_flows
            + &listener("tcp", front, &[tcp.address]);
        let balancer = Launch::with_descriptors(256).start(&config);
        (0..1000).for_each(|_| assert_eq!(UdpClient::to(front).ask(), "?"));
        assert_eq!(greeting(front), "tcp");
        assert_eq!(balancer.times_logged("`max_flows` is held to 192") > 0, !max_flows.is_empty());
    }
}

#[test]
fn a_refused_first_datagram_goes_to_the_next_upstream_and_the_refuser_is_ejected() {
    let (closed, b, front) = (free_address(), UdpUpstream::named("b"), free_address());
    let balancer = Balancer::start(&listener("udp", front, &[closed, b.address]));
    let clients = [(); 8].map(|()| UdpClient::to(front));
    assert_eq!(clients.each_ref().map(UdpClient::ask), ["b"; 8]);
    assert!(balancer.await_state(closed, "down").contains("connection refused"));
}

#[test]
fn a_flow_leaves_a_removed_upstream_at_once_and_still_gets_its_late_reply() {
    let (hold, held) = std::sync::mpsc::channel();
    let (a, b) = (
        UdpUpstream::scripted(move |request| hold.send(request).unwrap()),
        UdpUpstream::named("b"),
    );
    let front: SocketAddr = free_address();
    let balancer = Balancer::start(&listener("udp", front, &[a.address]));
    let client = UdpClient::to(front);
    client.send(b"slow");
    let slow = held.recv_timeout(PATIENCE).unwrap();

    balancer.reload(&listener("udp", front, &[b.address]));
    assert_eq!(client.ask(), "b");
    slow.reply(b"late");
    assert_eq!(client.receive(), b"late");
}
