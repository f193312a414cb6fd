//! DNS over UDP.

use std::{collections::HashSet, net::SocketAddr, time::Duration};

use socket2::{Domain, Protocol, Socket, Type};

use crate::{
    kit::{
        dns::{self, A, DnsUpstream, Mood},
        *,
    },
    rig::*,
};

pub fn upstreams<const N: usize>(rig: &Rig) -> [DnsUpstream; N] {
    let start = |index: usize| {
        DnsUpstream::named_at(rig.upstream(index.try_into().unwrap()), ["a", "b", "c"][index])
    };
    rig.upstreams.run(|| std::array::from_fn(start))
}

/// Returns a client whose queries take the rig's path.
fn warm_client(rig: &Rig, balancer: &Balancer) -> UdpClient {
    let client = rig.client(2);
    rig.warm_up(balancer, || drop(dns::ask(&client, "warm.test")));
    client
}

/// Sends a query that `upstream` leaves unanswered, and returns it as both ends see it.
fn hold(client: &UdpClient, upstream: &DnsUpstream) -> (Vec<u8>, Request) {
    let query = dns::query(fastrand::u16(..), "held.test", A);
    let index = upstream.seen().len();
    client.send(&query);
    (query, upstream.nth(index))
}

#[test]
fn queries_are_balanced_by_weight_and_counted_exactly() {
    on_both_paths(|rig| {
        let [a, b] = upstreams(rig);
        let config = rig.config("dns", "", 2, NO_CHECKS);
        let heavy = format!("{{ address = '{}', weight = 3 }}", b.address);
        let config = config.replace(&format!("\"{}\"", b.address), &heavy);
        let balancer = with_capabilities("+bpf,+net_admin").start(&config);
        b.set(Mood::Failing(dns::NXDOMAIN));
        let client = rig.client(2);
        let ask = |length: usize| {
            let name = format!("{}.{}", "x".repeat(1 + length % 63), "label.".repeat(length % 30));
            let query = dns::query(fastrand::u16(..), &name, A);
            let reply = client.exchange(&query);
            assert!(
                reply == dns::answer(&query, "a") || reply == dns::response(&query, dns::NXDOMAIN)
            );
        };
        rig.warm_up(&balancer, || ask(0));
        rig.assert_uses_path(&balancer, || (0..400).for_each(ask));

        let seen = [&a, &b].map(|upstream| upstream.seen().len() as u64);
        let total = seen[0] + seen[1];
        assert!(seen[0].abs_diff(total / 4) <= 5, "{seen:?}");
        assert_eq!([&a, &b].map(|each| balancer.upstream(each.address)["total"].clone()), seen);
        let answers = ["NOERROR", "NXDOMAIN"].map(|code| {
            balancer.metric(&format!(r#"evenkeel_listener_dns_responses_total{{code="{code}"}}"#))
        });
        assert_eq!(answers, seen);
        assert_eq!(balancer.metric("evenkeel_listener_queries_total"), total);
        assert_eq!(balancer.metric("evenkeel_listener_request_duration_seconds_count"), total);
        let queries = a.seen().into_iter().chain(b.seen());
        let bytes: u64 = queries.map(|query| query.payload.len() as u64).sum();
        assert_eq!(
            balancer.metric(r#"evenkeel_listener_bytes_total{direction="received"}"#),
            bytes
        );
        assert_eq!(balancer.metric(r#"evenkeel_upstream_bytes_total{direction="sent"}"#), bytes);
    });
}

#[test]
fn ids_are_random_ports_are_renewed_and_no_pair_is_used_twice() {
    on_both_paths(|rig| {
        let [upstream] = upstreams(rig);
        let balancer = rig.start("dns", "resend_after = '1m'", 1, NO_CHECKS);
        let client = warm_client(rig, &balancer);
        let query = dns::query(7, "same.test", A);
        rig.assert_uses_path(&balancer, || {
            for _ in 0..1400 {
                (0..50).for_each(|_| client.send(&query));
                (0..50).for_each(|_| assert_eq!(client.receive(), dns::answer(&query, "a")));
            }
        });
        let id = |query: &Request| u16::from_be_bytes([query.payload[0], query.payload[1]]);
        let pairs: Vec<_> = upstream.seen().iter().map(|query| (query.from, id(query))).collect();
        assert_eq!(pairs.iter().collect::<HashSet<_>>().len(), pairs.len());
        assert!(pairs.iter().map(|(from, _)| from).collect::<HashSet<_>>().len() > 5);
        let steps: HashSet<_> =
            pairs.windows(2).map(|pair| pair[1].1.wrapping_sub(pair[0].1)).collect();
        assert!(steps.len() > 40_000, "{}", steps.len());
    });
}

#[test]
fn only_the_first_reply_with_the_right_question_is_delivered() {
    on_both_paths(|rig| {
        let [upstream] = upstreams(rig);
        let balancer = rig.start("dns", "", 1, NO_CHECKS);
        let client = warm_client(rig, &balancer);
        // Every byte of the question counts, and so do the ID and the response flag.
        for at in [0, 2].into_iter().chain(12..27) {
            let (query, held) = hold(&client, &upstream);
            let mut forged = dns::answer(&held.payload, "forged");
            forged[at] ^= 0x80;
            held.reply(&forged);
            held.reply(&dns::answer(&held.payload, "real"));
            assert_eq!(client.receive(), dns::answer(&query, "real"), "byte {at}");
            held.reply(&dns::answer(&held.payload, "again"));
        }
        // Without a forged reply before it, the real one is delivered by the kernel.
        rig.warm_up(&balancer, || drop(dns::ask(&client, "warm.test")));
        let (query, held) = hold(&client, &upstream);
        rig.assert_uses_path(&balancer, || {
            (0..2).for_each(|_| held.reply(&dns::answer(&held.payload, "real")));
            assert_eq!(client.receive(), dns::answer(&query, "real"));
        });
        until("the others are counted", || balancer.drops("unmatched_reply") == 35);
        assert_eq!(client.receive_within(Duration::from_millis(1)), None);
    });
}

#[test]
fn replies_that_are_left_to_user_space_are_delivered() {
    on_both_paths(|rig| {
        let [upstream] = upstreams(rig);
        let balancer = rig.start("dns", "", 1, NO_CHECKS);
        let client = warm_client(rig, &balancer);
        let fragmented = |query: &[u8]| {
            dns::with_record(&dns::response(query, 0), dns::ANSWER, 10, 60, &noise(4000))
        };
        let upper_case =
            |query: &[u8]| [&dns::response(query, 0)[..13], b"H", &query[14..]].concat();
        let without_question = |query: &[u8]| [&dns::response(query, 1)[..4], &[0; 8]].concat();
        let bad_version = |query: &[u8]| {
            let mut reply = dns::with_edns(&dns::response(query, 0), 0, &[]);
            reply[query.len() + 5] = 1;
            reply
        };
        for reply in [fragmented, upper_case, without_question, bad_version] {
            let (query, held) = rig.assert_uses_path(&balancer, || hold(&client, &upstream));
            held.reply(&reply(&held.payload));
            assert_eq!(client.receive(), reply(&query));
        }
        assert_eq!(balancer.metric(r#"evenkeel_listener_dns_responses_total{code="other"}"#), 1);
    });
}

#[test]
fn unusual_queries_get_the_same_treatment_on_both_paths() {
    on_both_paths(|rig| {
        let [upstream] = upstreams(rig);
        let balancer = rig.start("dns", "", 1, NO_CHECKS);
        let client = warm_client(rig, &balancer);
        let plain = dns::query(7, "x.test", A);
        let cookie = [&[0, 10, 0, 8][..], &noise(8)].concat();
        let longest = format!("{0}.{0}.{0}.{1}", "x".repeat(63), "x".repeat(61));
        let offloaded = [
            dns::with_edns(&plain, 0x80, &[]),
            dns::with_edns(&dns::query(7, &longest, A), 0, &cookie),
        ];
        for query in offloaded {
            let reply = rig.assert_uses_path(&balancer, || client.exchange(&query));
            assert_eq!(reply, dns::answer(&query, "a"));
        }

        let before = (fast_path_datagrams(&balancer), upstream.seen().len());
        for query in [dns::query(7, "test", dns::AXFR), dns::with_opcode(plain.clone(), 5)] {
            assert_eq!(client.exchange(&query)[3] & 0xf, dns::REFUSED);
        }
        let whole = dns::with_edns(&plain, 0, &cookie);
        (0..whole.len()).for_each(|length| client.send(&whole[..length]));
        client.send(&dns::query(7, &format!("{longest}x"), A));
        client.send(&dns::response(&plain, 0));
        until("all are dropped", || {
            (balancer.drops("malformed"), balancer.drops("not_a_request"))
                == (whole.len() as u64 + 1, 1)
        });
        let with_subnet = dns::with_edns(&plain, 0, &[0, 8, 0, 7, 0, 1, 24, 0, 192, 0, 2]);
        assert_eq!(client.exchange(&with_subnet), dns::answer(&with_subnet, "a"));
        assert_eq!(
            (fast_path_datagrams(&balancer), upstream.seen().len()),
            (before.0, before.1 + 1)
        );
    });
}

#[test]
fn a_server_that_freezes_or_dies_costs_no_query() {
    on_both_paths(|rig| {
        let [a, b, _c] = upstreams(rig);
        let balancer = rig.start("dns", "resend_after = '100ms'", 3, NO_CHECKS);
        let client = warm_client(rig, &balancer);
        let ask_many = || {
            for _ in 0..10 {
                (0..30).for_each(|id| client.send(&dns::query(id, "x.test", A)));
                let ids: HashSet<_> = (0..30).map(|_| client.receive()[1]).collect();
                assert_eq!(ids.len(), 30);
            }
        };
        a.set(Mood::Silent);
        rig.assert_uses_path(&balancer, ask_many);
        drop(b);
        ask_many();
        assert!(balancer.metric("evenkeel_listener_resends_total") >= 10);
        assert_eq!(balancer.drops("timed_out"), 0);
    });
}

#[test]
fn a_refused_query_is_resent_at_once() {
    on_both_paths(|rig| {
        let [a, _b] = upstreams(rig);
        let balancer = rig.start("dns", "resend_after = '1m'", 2, NO_CHECKS);
        let client = warm_client(rig, &balancer);
        drop(a);
        rig.assert_uses_path(&balancer, || {
            (0..4).for_each(|_| assert_eq!(dns::ask(&client, "x.test"), "b"))
        });
    });
}

#[test]
fn a_slow_answer_arrives_and_a_missing_one_is_counted() {
    on_both_paths(|rig| {
        let [upstream] = upstreams(rig);
        let keys = "resend_after = '20ms'\nresponse_timeout = '5s'";
        let balancer = rig.start("dns", keys, 1, NO_CHECKS);
        let client = warm_client(rig, &balancer);
        let (query, held) = rig.assert_uses_path(&balancer, || hold(&client, &upstream));
        hold(&client, &upstream);
        let_pass(200);
        held.reply(&dns::answer(&held.payload, "slow"));
        assert_eq!(client.receive(), dns::answer(&query, "slow"));
        until("the other times out", || balancer.drops("timed_out") == 1);
    });
}

#[test]
fn a_drained_upstream_gets_no_further_query() {
    on_both_paths(|rig| {
        let [a, _b] = upstreams(rig);
        let token = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        std::fs::write(&token, "a-token-for-this-test").unwrap();
        let admin = format!("admin.token_file = '{}'\n", token.display());
        let balancer = Balancer::start(&(admin + &rig.config("dns", "", 2, NO_CHECKS)));
        let client = warm_client(rig, &balancer);
        Process::run(&mut balancer.command(&["drain", &a.address.to_string()])).output();
        let ask = || assert_eq!(dns::ask(&client, "x.test"), "b");
        rig.warm_up(&balancer, ask);
        (0..10).for_each(|_| ask());
    });
}

#[test]
fn a_shutdown_waits_for_the_answer_to_an_open_query() {
    on_both_paths(|rig| {
        let [upstream] = upstreams(rig);
        let mut balancer = rig.start("dns", "resend_after = '1m'", 1, NO_CHECKS);
        let client = warm_client(rig, &balancer);
        let (query, held) = rig.assert_uses_path(&balancer, || hold(&client, &upstream));
        balancer.process.signal(rustix::process::Signal::TERM);
        let_pass(200);
        held.reply(&dns::answer(&held.payload, "last"));
        assert_eq!(client.receive(), dns::answer(&query, "last"));
        assert!(balancer.process.finish().status.success());
    });
}

#[test]
fn reloads_and_upgrades_under_load_lose_no_query() {
    on_both_paths(|rig| {
        let _upstreams: [_; 2] = upstreams(rig);
        let mut upgradable = Upgradable::start(&rig.config("dns", "", 2, NO_CHECKS));
        let loads = [3, 4, 5].map(|number| {
            let client = rig.client(number);
            Load::start(move || drop(dns::ask(&client, "x.test")))
        });
        for count in [1, 2, 1] {
            let balancer = &upgradable.balancer;
            let generation = balancer.generation();
            balancer
                .replace_file(balancer.preamble.clone() + &rig.config("dns", "", count, NO_CHECKS));
            upgradable.signal(rustix::process::Signal::HUP);
            balancer.await_generation(generation + 1);
            rig.await_path(balancer);
            upgradable.upgrade();
        }
        upgradable.await_old_processes();
        for load in loads {
            load.finish();
        }
        warm_client(rig, &upgradable.balancer);
    });
}

/// Sends `payload` from the calling thread's host, with a wrong UDP checksum.
fn send_corrupt(from: SocketAddr, to: SocketAddr, payload: &[u8]) {
    let length = u16::try_from(8 + payload.len()).unwrap();
    let header = [from.port(), to.port(), length, 0x1234].map(u16::to_be_bytes);
    let socket = Socket::new(Domain::for_address(to), Type::RAW, Some(Protocol::UDP)).unwrap();
    socket.bind(&SocketAddr::new(from.ip(), 0).into()).unwrap();
    let datagram = [header.as_flattened(), payload].concat();
    socket.send_to(&datagram, &SocketAddr::new(to.ip(), 0).into()).unwrap();
}

#[test]
fn a_query_or_a_reply_with_a_wrong_checksum_is_ignored() {
    on_both_paths(|rig| {
        let [upstream] = upstreams(rig);
        let balancer = rig.start("dns", "", 1, NO_CHECKS);
        let client = warm_client(rig, &balancer);
        let queries = balancer.metric("evenkeel_listener_queries_total");
        let source = client.socket.local_addr().unwrap();
        rig.clients.run(|| send_corrupt(source, rig.listen_address(), &dns::query(7, "x.test", A)));

        let (query, held) = hold(&client, &upstream);
        let long = |query: &[u8]| {
            dns::with_record(&dns::response(query, 0), dns::ANSWER, 10, 60, &noise(1001))
        };
        rig.upstreams.run(|| send_corrupt(upstream.address, held.from, &long(&held.payload)));
        held.reply(&long(&held.payload));
        assert_eq!(client.receive(), long(&query));
        assert_eq!(balancer.metric("evenkeel_listener_queries_total"), queries + 1);
    });
}

#[test]
fn links_that_leave_checksums_unfinished_use_the_fast_path_too() {
    on_path(Path::Kernel, |rig| {
        // The balancer's own links still finish the checksums, and the other hosts verify them.
        for host in [&rig.clients, &rig.upstreams] {
            host.run(|| shell("ethtool --offload eth0 tx on"));
        }
        let _upstreams: [_; 1] = upstreams(rig);
        warm_client(rig, &rig.start("dns", "", 1, NO_CHECKS));
    });
}

#[test]
fn queries_go_to_the_socket_while_the_ring_is_full() {
    Rig::run(Path::Kernel, Version::V4, |rig| {
        let upstream = rig.upstreams.run(|| std::net::UdpSocket::bind(rig.upstream(0)).unwrap());
        answer_quickly(upstream, |message| message[2] |= 0x80);
        let balancer = rig.start("dns", "resend_after = '1m'", 1, NO_CHECKS);
        let client = rig.client(2);
        let query = dns::query(7, "x.test", A);
        let mut sent = rig.warm_up(&balancer, || drop(client.exchange(&query)));
        // Nothing reads the ring of a stopped process. On a slow machine, the lease ends first.
        balancer.process.while_frozen(|| {
            let is_answered = |_: &u32| {
                client.send(&query);
                sent += 1;
                client.receive_within(Duration::from_secs(1)).is_some()
            };
            assert!((0..40_000).take_while(is_answered).count() < 40_000);
        });
        assert_eq!(client.receive(), dns::response(&query, 0));
        assert_eq!(balancer.metric("evenkeel_listener_queries_total"), sent);
        assert_eq!(balancer.metric("evenkeel_listener_dns_responses_total"), sent);
    });
}
