//! `allow`, `deny` and `rate_limit`.

use std::time::Duration;

use crate::{kit::*, rig::*};

/// A protocol, and a function that returns a request for it.
type Protocol = (&'static str, fn() -> Vec<u8>);

const PROTOCOLS: [Protocol; 3] = [
    ("udp", || b"?".to_vec()),
    ("dns", || dns::query(7, "x.test", dns::A)),
    ("ntp", || ntp::request(fastrand::u64(..))),
];

/// Starts an upstream for `protocol`, which serves until the result is dropped.
fn upstream(rig: &Rig, protocol: &str) -> Box<dyn std::any::Any> {
    match protocol {
        "udp" => Box::new(crate::udp::echo(rig, 0)),
        "dns" => Box::new(crate::dns::upstreams::<1>(rig)),
        _ => Box::new(crate::ntp::upstream(rig, 0)),
    }
}

#[track_caller]
fn assert_is_denied(balancer: &Balancer, client: &UdpClient, request: fn() -> Vec<u8>) {
    let before = balancer.drops("denied");
    (0..3).for_each(|_| client.send(&request()));
    until("all are denied", || balancer.drops("denied") == before + 3);
    assert_eq!(client.receive_within(Duration::from_millis(1)), None);
}

#[test]
fn deny_outranks_allow_and_a_reload_applies_both_at_once() {
    on_both_paths(|rig| {
        for (protocol, request) in PROTOCOLS {
            let _upstream = upstream(rig, protocol);
            let [allowed, denied, stranger] = [2, 5, 9].map(|number| rig.client(number));
            let lists = "allow = ['10.1.0.0/29', 'fd00:1::/125', '10.1.0.5', 'fd00:1::5']\n\
                         deny = ['10.1.0.4/31', 'fd00:1::4/127']";
            let balancer = rig.start(protocol, lists, 1, NO_CHECKS);
            rig.warm_up(&balancer, || drop(allowed.exchange(&request())));
            assert_is_denied(&balancer, &denied, request);
            assert_is_denied(&balancer, &stranger, request);

            let swapped = format!("deny = ['{}']", rig.client_ip(2));
            balancer.reload(&rig.config(protocol, &swapped, 1, NO_CHECKS));
            assert_is_denied(&balancer, &allowed, request);
            rig.warm_up(&balancer, || drop(denied.exchange(&request())));
            assert_is_denied(&balancer, &allowed, request);
        }
    });
}

#[test]
fn a_range_of_one_ip_version_has_no_client_of_the_other() {
    on_both_paths(|rig| {
        let (protocol, request) = PROTOCOLS[1];
        let _upstream = upstream(rig, protocol);
        let other = if rig.version == Version::V4 { "::/0" } else { "0.0.0.0/0" };
        let keys = format!("allow = ['{other}', '{}']", rig.client_ip(2));
        let balancer = rig.start(protocol, &keys, 1, NO_CHECKS);
        let client = rig.client(2);
        rig.warm_up(&balancer, || drop(client.exchange(&request())));
        assert_is_denied(&balancer, &rig.client(3), request);
    });
}

#[test]
fn dns_serves_no_public_client_by_default() {
    on_both_paths(|rig| {
        let (protocol, request) = PROTOCOLS[1];
        let _upstream = upstream(rig, protocol);
        let public = if rig.version == Version::V4 { "192.0.2.7" } else { "2001:db8::7" };
        rig.clients.run(|| shell(&format!("ip address add {public} dev eth0")));
        shell(&format!("ip route add {public} dev clients"));
        let balancer = rig.start(protocol, "", 1, NO_CHECKS);
        let client = rig.client(2);
        rig.warm_up(&balancer, || drop(client.exchange(&request())));
        let stranger =
            rig.clients.run(|| UdpClient::between(public.parse().unwrap(), rig.listen_address()));
        assert_is_denied(&balancer, &stranger, request);
    });
}

#[test]
fn one_rate_limit_counts_a_clients_datagrams_on_whichever_path_they_take() {
    const BURST: u64 = 5000;
    on_both_paths(|rig| {
        for (protocol, request) in PROTOCOLS {
            let _upstream = upstream(rig, protocol);
            let keys = format!("rate_limit = {{ rate = '1/m', burst = {BURST} }}");
            let balancer = rig.start(protocol, &keys, 1, NO_CHECKS);
            let client = rig.client(2);
            let mut used = rig.warm_up(&balancer, || drop(client.exchange(&request())));
            balancer.reload(&rig.config(protocol, &(keys + "\nidle_timeout = '1h'"), 1, NO_CHECKS));
            used += rig.warm_up(&balancer, || drop(client.exchange(&request())));
            rig.assert_uses_path(&balancer, || {
                (used..BURST).for_each(|_| drop(client.exchange(&request())))
            });

            (0..5).for_each(|_| client.send(&request()));
            until("the rest are dropped", || balancer.drops("rate_limited") == 5);
            // An IPv6 /64 is one client.
            let neighbour = rig.client(3);
            if rig.version == Version::V4 {
                neighbour.exchange(&request());
            } else {
                neighbour.send(&request());
                until("it is dropped too", || balancer.drops("rate_limited") == 6);
            }
        }
    });
}

#[test]
fn a_listener_on_loopback_stays_out_of_reach() {
    Rig::run(Path::Kernel, Version::V4, |rig| {
        let [upstream] = crate::dns::upstreams(rig);
        let local = ([127, 0, 0, 1], PORT).into();
        let config = rig.config("dns", "", 1, NO_CHECKS).replace("':5300'", "'127.0.0.1:5300'");
        let balancer = Balancer::start(&config);
        balancer.await_log("the fast path is attached");
        for _ in 0..20 {
            dns::ask(&UdpClient::to(local), "x.test");
            let_pass(5);
        }
        let remote = rig.clients.run(|| {
            shell(
                "ip address del 127.0.0.1/8 dev lo; echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet; \
                 ip route add 127.0.0.1 via 10.1.0.1",
            );
            UdpClient::between(rig.client_ip(2), local)
        });
        remote.send(&dns::query(7, "x.test", dns::A));
        assert_eq!(remote.receive_within(Duration::from_millis(300)), None);
        assert_eq!((upstream.seen().len(), fast_path_datagrams(&balancer)), (20, 0));
    });
}

#[test]
fn a_source_that_the_kernel_would_drop_as_forged_is_not_served() {
    Rig::run(Path::Kernel, Version::V4, |rig| {
        let [upstream] = crate::dns::upstreams(rig);
        shell("echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter");
        let balancer = rig.start("dns", "", 1, NO_CHECKS);
        let client = rig.client(2);
        let mut served = rig.warm_up(&balancer, || drop(dns::ask(&client, "x.test")));
        // One address belongs behind the other interface, and one is the balancer's own.
        for source in ["10.2.0.9", "10.2.0.1"] {
            let forger = rig.clients.run(|| {
                shell(&format!("ip address add {source} dev lo"));
                UdpClient::between(source.parse().unwrap(), rig.listen_address())
            });
            forger.send(&dns::query(7, "forged.test", dns::A));
            dns::ask(&client, "x.test");
            served += 1;
        }
        assert_eq!(balancer.metric("evenkeel_listener_queries_total"), served);
        assert_eq!(upstream.seen().len() as u64, served);
    });
}

#[test]
fn traffic_for_an_address_that_has_left_the_host_soon_stops() {
    Rig::run(Path::Kernel, Version::V4, |rig| {
        for (protocol, request) in &PROTOCOLS[..2] {
            let _upstream = upstream(rig, protocol);
            shell("ip address add 10.1.0.99/32 dev clients");
            let balancer = rig.start(protocol, "", 1, NO_CHECKS);
            let client = UdpClient { target: ([10, 1, 0, 99], PORT).into(), ..rig.client(2) };
            rig.warm_up(&balancer, || drop(client.exchange(&request())));
            shell("ip address del 10.1.0.99/32 dev clients");
            until("the replies stop", || {
                client.send(&request());
                client.receive_within(Duration::from_secs(1)).is_none()
            });
        }
    });
}
