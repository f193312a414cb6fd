//! What a large config costs in memory, and that memory goes back to the system after a burst.

use std::{fmt::Write, net::SocketAddr};

use crate::kit::*;

#[test]
fn memory_goes_back_to_the_system_after_a_burst_with_no_traffic_to_prompt_it() {
    let upstream = HttpUpstream::named("a");
    let (balancer, front) = crate::http::in_front_of(upstream.address, "");
    assert_eq!(get(front, "/").text(), "a");
    let before = balancer.process.resident_kib();
    let growth = || balancer.process.resident_kib().saturating_sub(before);

    // An unfinished head has to stay in memory.
    let header = format!("X-Padding: {}\r\n", "x".repeat(4000));
    let start_request = |_| {
        let mut client = HttpClient::connect(front);
        client.write(format!("GET / HTTP/1.1\r\nHost: a\r\n{}", header.repeat(7)));
        client
    };
    let clients: Vec<_> = (0..600).map(start_request).collect();
    until("the heads have been read", || growth() > 15 << 10);
    drop(clients);
    until("the memory has gone back", || growth() < 5 << 10);
}

#[test]
fn a_regex_costs_a_few_kib_even_after_it_has_matched() {
    const COUNT: u64 = 2000;
    let front = free_address();
    let resident_kib = |count| {
        let balancer = Launch::new().start_nginx_conf(&redirects(front, count));
        let mut client = HttpClient::connect(front);
        for number in 0..count {
            let response = client.get(&format!("/old{number}/page"));
            let location = response.header("location").unwrap();
            assert!(location.ends_with(&format!("/new{number}/page")), "{location}");
        }
        assert_eq!(client.get("/other").text(), "ok");
        balancer.process.resident_kib()
    };
    let each = resident_kib(COUNT).saturating_sub(resident_kib(1)) / COUNT;
    assert!(each < 10, "{each} KiB");
}

#[test]
fn a_location_that_proxies_costs_a_few_kib() {
    const COUNT: u64 = 1000;
    let upstream = HttpUpstream::named("a");
    let start = |count| {
        let front = free_address();
        let balancer = Launch::new().start_nginx_conf(&locations(front, upstream.address, count));
        assert_eq!(get(front, "/app0/").text(), "a");
        balancer
    };
    let (small, large) = (start(1), start(COUNT));
    until("the memory for loading has gone back", || {
        large.process.resident_kib().saturating_sub(small.process.resident_kib()) / COUNT < 13
    });
}

/// Returns an nginx.conf with `count` locations that inherit some headers.
fn locations(front: SocketAddr, upstream: SocketAddr, count: u64) -> String {
    let mut locations = String::new();
    for number in 0..count {
        writeln!(locations, "location /app{number}/ {{ proxy_pass http://{upstream}; }}").unwrap();
    }
    format!(
        "worker_processes 1; events {{}}
         http {{
             access_log off;
             proxy_set_header Host $host;
             proxy_set_header X-Real-IP $remote_addr;
             proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
             proxy_set_header X-Forwarded-Proto $scheme;
             add_header X-Frame-Options DENY;
             add_header X-Content-Type-Options nosniff always;
             server {{ listen {front}; {locations} }}
         }}"
    )
}

/// Returns an nginx.conf with a list of `count` redirects.
fn redirects(front: SocketAddr, count: u64) -> String {
    let mut rewrites = String::new();
    for number in 0..count {
        writeln!(rewrites, "rewrite ^/old{number}/(.*)$ /new{number}/$1 permanent;").unwrap();
    }
    format!(
        "worker_processes 2; events {{}}
         http {{
             access_log off; keepalive_requests 100000;
             server {{ listen {front}; {rewrites} location / {{ return 200 ok; }} }}
         }}"
    )
}
