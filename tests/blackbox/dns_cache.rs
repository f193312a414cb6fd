//! The cache of DNS answers, and client subnets.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
};

use crate::{
    dns::PATIENT,
    kit::{
        dns::{
            A, AAAA, ADDITIONAL, ANSWER, AUTHORITY, NXDOMAIN, SERVFAIL, SOA, exchange, query,
            response, soa, with_edns, with_record,
        },
        *,
    },
};

/// An upstream whose answer depends on the first label of the name. It echoes the OPT record.
struct Authority {
    address: SocketAddr,
    seen: Arc<Mutex<Vec<Vec<u8>>>>,
    _server: UdpUpstream,
}

impl Authority {
    fn start() -> Self {
        let (address, seen) = (free_address(), Arc::<Mutex<Vec<_>>>::default());
        let record = seen.clone();
        let server = UdpUpstream::scripted_at(address, move |request| {
            record.lock().unwrap().push(request.payload.clone());
            request.reply(&reply_to(&request.payload));
        });
        Self { address, seen, _server: server }
    }

    fn queries(&self) -> usize {
        self.seen.lock().unwrap().len()
    }
}

fn reply_to(query: &[u8]) -> Vec<u8> {
    let name_length = query[12..].iter().position(|&byte| byte == 0).unwrap() + 1;
    let (question, opt) = query.split_at(12 + name_length + 4);
    let mut empty = response(question, 0);
    empty[ADDITIONAL] = 0;
    let with_ttl = |ttl| with_record(&empty, ANSWER, A, ttl, &[192, 0, 2, 1]);
    let mut reply = match &query[13..][..query[12].into()] {
        b"missing" => with_record(&response(&empty, NXDOMAIN), AUTHORITY, SOA, 900, &soa(300)),
        b"nodata" => with_record(&empty, AUTHORITY, SOA, 900, &soa(300)),
        b"unsourced" => response(&empty, NXDOMAIN),
        b"failing" => response(&with_ttl(300), SERVFAIL),
        b"zero" => with_ttl(0),
        b"short" => with_ttl(1),
        b"long" => with_record(&empty, ANSWER, 16, 300, &noise(1000)),
        _ => with_ttl(300),
    };
    reply.extend(opt);
    reply[ADDITIONAL] = query[ADDITIONAL];
    reply
}

fn config(front: SocketAddr, upstream: SocketAddr, listener_keys: &str, pool_keys: &str) -> String {
    pooled_listener("dns", front)
        + listener_keys
        + &pool(&[upstream])
        + "health.check = 'none'\n"
        + pool_keys
}

fn start(listener_keys: &str, pool_keys: &str) -> (Authority, Balancer, UdpClient) {
    let (upstream, front) = (Authority::start(), free_address());
    let balancer = Balancer::start(&config(front, upstream.address, listener_keys, pool_keys));
    (upstream, balancer, UdpClient::to(front))
}

fn cached() -> (Authority, Balancer, UdpClient) {
    start(&format!("{PATIENT}answer_cache = true"), "")
}

/// Returns the TTL of the first record in the answer to a query without EDNS.
fn first_ttl(client: &UdpClient, name: &str) -> u32 {
    let asked = query(7, name, A);
    u32::from_be_bytes(*client.exchange(&asked)[asked.len() + 6..].first_chunk().unwrap())
}

#[test]
fn a_hit_has_the_id_and_the_case_of_its_query_on_any_transport_and_after_a_reload() {
    let (upstream, balancer, client) = cached();
    client.exchange(&query(1, "www.test", A));
    balancer.reload(&config(client.target, upstream.address, "answer_cache = true", ""));
    let asked = query(2, "wWw.TEST", A);
    for hit in [client.exchange(&asked), exchange(&mut connect(client.target), &asked)] {
        assert_eq!(hit[..asked.len()], reply_to(&asked)[..asked.len()]);
        assert!(hit.ends_with(&[192, 0, 2, 1]));
    }
    assert_eq!(upstream.queries(), 1);
    assert_eq!(balancer.metric("evenkeel_listener_dns_cache_lookups_total{result=\"hit\"}"), 2);
}

#[test]
fn ttls_count_down_and_an_expired_answer_is_fetched_again() {
    let (upstream, _balancer, client) = cached();
    assert_eq!([first_ttl(&client, "www.test"), first_ttl(&client, "short.test")], [300, 1]);
    until("the TTL falls", || first_ttl(&client, "www.test") < 300);
    assert_eq!(upstream.queries(), 2);
    until("the short one is fetched again", || {
        first_ttl(&client, "short.test") == 1 && upstream.queries() > 2
    });
}

#[test]
fn negative_answers_are_kept_by_their_soa_record_and_errors_are_not_kept() {
    let (upstream, _balancer, client) = cached();
    for (name, fetches) in
        [("missing", 1), ("nodata", 1), ("unsourced", 2), ("failing", 2), ("zero", 2)]
    {
        let before = upstream.queries();
        (0..2).for_each(|id| drop(client.exchange(&query(id, name, A))));
        assert_eq!(upstream.queries() - before, fetches, "{name}");
    }
    assert!(first_ttl(&client, "missing") <= 300);
}

#[test]
fn queries_that_may_get_different_answers_do_not_share_one() {
    let (upstream, _balancer, client) = cached();
    let plain = query(1, "www.test", A);
    let with_flags = |at: usize, bits: u8| {
        let mut query = plain.clone();
        query[at] ^= bits;
        query
    };
    let subnet = |last: u8| with_edns(&plain, 0, &[0, 8, 0, 7, 0, 1, 24, 0, 192, 0, last]);
    let variants = [
        plain.clone(),
        query(1, "www.test", AAAA),
        with_flags(2, 0x01),
        with_flags(3, 0x10),
        with_flags(3, 0x20),
        with_edns(&plain, 0, &[]),
        with_edns(&plain, 0x80, &[]),
        subnet(2),
        subnet(3),
    ];
    for variant in variants.iter().chain(&variants) {
        client.exchange(variant);
    }
    assert_eq!(upstream.queries(), variants.len());
}

#[test]
fn one_clients_cookie_never_reaches_another() {
    let (upstream, _balancer, client) = cached();
    let with_cookie = |cookie: &[u8]| {
        let option = [&[0, 10, 0, cookie.len().try_into().unwrap()], cookie].concat();
        client.exchange(&with_edns(&query(1, "www.test", A), 0, &option))
    };
    assert!(with_cookie(b"alice's!").ends_with(b"alice's!"));
    assert!(with_cookie(b"bob's!!!").ends_with(&[0, 41, 4, 208, 0, 0, 0, 0, 0, 0]));
    assert_eq!(upstream.queries(), 1);
    assert!(with_cookie(b"bob's!!!server's").ends_with(b"server's"));
}

#[test]
fn the_answer_of_one_pool_is_not_given_to_the_clients_of_another() {
    let inside = Authority::start();
    let keys = format!(
        "answer_cache = true\nroute = [{{ client = ['127.0.0.2'], pool = 'inside' }}]\n\
         [pool.inside]\nupstreams = ['{}']\nhealth.check = 'none'",
        inside.address
    );
    let (outside, _balancer, client) = start(&keys, "");
    let insider = UdpClient::between(Ipv4Addr::new(127, 0, 0, 2).into(), client.target);
    for client in [&insider, &client, &insider, &client] {
        client.exchange(&query(1, "www.test", A));
    }
    assert_eq!((inside.queries(), outside.queries()), (1, 1));
}

#[test]
fn the_cache_stays_within_its_size_and_keeps_what_is_used() {
    let (upstream, balancer, client) = start("answer_cache.max_size = '1MiB'", "");
    for number in 0..2000 {
        client.exchange(&with_edns(&query(1, &format!("long.n{number}.test"), A), 0, &[]));
        client.exchange(&query(1, "www.test", A));
    }
    assert_eq!(upstream.queries(), 2001);
    let bytes = balancer.metric("evenkeel_listener_dns_cache_bytes");
    assert!((900_000..=1 << 20).contains(&bytes), "{bytes}");
}

#[test]
fn a_stale_answer_is_given_only_when_no_upstream_answers() {
    let keys = "response_timeout = '1s'\nanswer_cache.serve_stale = '1h'";
    let (upstream, _balancer, client) = start(keys, "");
    until("it has been fetched twice", || {
        first_ttl(&client, "short.test") == 1 && upstream.queries() > 1
    });
    drop(upstream);
    until("the stale answer is given", || first_ttl(&client, "short.test") == 30);
}

#[test]
fn the_clients_subnet_reaches_the_upstream_but_not_the_client_and_keeps_answers_apart() {
    let (upstream, _balancer, client) = start("answer_cache = true", "client_subnet = true");
    let plain = query(1, "www.test", A);
    let from = |source: [u8; 4], asked: &[u8]| {
        let answer = UdpClient::between(source.into(), client.target).exchange(asked);
        assert_eq!((answer.len(), answer[ADDITIONAL]), (reply_to(asked).len(), asked[ADDITIONAL]));
    };
    from([127, 0, 5, 1], &plain);
    from([127, 0, 5, 2], &with_edns(&plain, 0, &[]));
    from([127, 0, 6, 1], &with_edns(&plain, 0, &[]));
    from([127, 0, 6, 1], &plain);
    let opt_out = [0, 8, 0, 4, 0, 1, 0, 0];
    from([127, 0, 6, 1], &with_edns(&plain, 0, &opt_out));
    let seen = upstream.seen.lock().unwrap();
    assert_eq!(seen.len(), 3);
    assert!(seen[0].ends_with(&[0, 8, 0, 7, 0, 1, 24, 0, 127, 0, 5]));
    assert!(seen[1].ends_with(&[127, 0, 6]) && seen[2].ends_with(&opt_out));
}

#[test]
fn a_stale_answer_takes_the_place_of_servfail() {
    let (front, mut has_answered) = (free_address(), false);
    let upstream = UdpUpstream::scripted(move |request| {
        let is_first = !std::mem::replace(&mut has_answered, true);
        let failure = response(&request.payload, SERVFAIL);
        request.reply(&if is_first { reply_to(&request.payload) } else { failure });
    });
    let _balancer =
        Balancer::start(&config(front, upstream.address, "answer_cache.serve_stale = '1h'", ""));
    let client = UdpClient::to(front);
    until("the stale answer is given", || first_ttl(&client, "short.test") == 30);
}

#[test]
fn an_answer_for_another_subnet_is_dropped() {
    let front = free_address();
    let upstream = UdpUpstream::scripted(|request| {
        let mut forged = response(&request.payload, NXDOMAIN);
        *forged.last_mut().unwrap() ^= 1;
        request.reply(&forged);
        request.reply(&reply_to(&request.payload));
    });
    let _balancer =
        Balancer::start(&config(front, upstream.address, PATIENT, "client_subnet = true"));
    assert_eq!(first_ttl(&UdpClient::to(front), "www.test"), 300);
}
