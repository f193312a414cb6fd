//! The values of metrics, against traffic of known size.

use std::io::Write;

use crate::{
    http::in_front_of,
    kit::{
        dns::{DnsUpstream, Mood},
        *,
    },
};

#[track_caller]
fn await_values(balancer: &Balancer, values: &[(&str, usize)]) {
    for &(selector, value) in values {
        let read = || balancer.metric(&format!("evenkeel_{selector}"));
        until(&format!("{selector} reaches {value}"), || read() >= value as u64);
        assert_eq!(read(), value as u64, "{selector}");
    }
}

/// From the client, to the upstream, from the upstream, and to the client.
#[track_caller]
fn await_bytes(balancer: &Balancer, asked: usize, answered: usize) {
    await_values(
        balancer,
        &[
            (r#"listener_bytes_total{direction="received"}"#, asked),
            (r#"upstream_bytes_total{direction="sent"}"#, asked),
            (r#"upstream_bytes_total{direction="received"}"#, answered),
            (r#"listener_bytes_total{direction="sent"}"#, answered),
        ],
    );
}

#[test]
fn bytes_of_a_tcp_connection_count_while_it_is_open_spliced_or_not() {
    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let balancer = Balancer::start(&listener("tcp", front, &[upstream.address]));
    let (client, length) = (connect(front), 4 << 20);
    std::thread::scope(|scope| {
        scope.spawn(|| (&client).write_all(&noise(length)).unwrap());
        std::io::Read::read_exact(&mut &client, &mut vec![0; length + 2]).unwrap();
    });
    await_bytes(&balancer, length, length + 2);
    await_values(
        &balancer,
        &[
            ("listener_open_connections", 1),
            ("upstream_active", 1),
            ("upstream_connections_total", 1),
            ("pool_latency_seconds_count", 1),
        ],
    );
}

#[test]
fn flows_and_their_bytes_are_summed_over_the_workers() {
    let (upstream, front) = (UdpUpstream::named("abc"), free_address());
    let balancer = Balancer::start(&listener("udp", front, &[upstream.address]));
    let clients = [(); 20].map(|()| UdpClient::to(front));
    assert!(clients.iter().all(|client| client.ask() == "abc"));
    await_bytes(&balancer, 20, 60);
    await_values(&balancer, &[("listener_flows_total", 20), ("listener_open_flows", 20)]);
}

#[test]
fn requests_count_by_class_and_a_slow_one_lands_in_a_slow_bucket() {
    let upstream = HttpUpstream::scripted(|request| {
        let status = request.second_word()[1..].parse().unwrap();
        let_pass(if status == 404 { 300 } else { 0 });
        response(status, "")
    });
    let (balancer, front) = in_front_of(upstream.address, "");
    let statuses = ["/200", "/200", "/404", "/500", "/.."].map(|path| get(front, path).status());
    assert_eq!(statuses, [200, 200, 404, 500, 400]);
    await_values(
        &balancer,
        &[
            (r#"listener_requests_total{class="2xx"}"#, 2),
            (r#"listener_requests_total{class="4xx"}"#, 2),
            (r#"listener_requests_total{class="5xx"}"#, 1),
            (r#"upstream_responses_total{class="4xx"}"#, 1),
            (r#"listener_request_duration_seconds_bucket{le="+Inf"}"#, 5),
            ("upstream_latency_seconds_count", 4),
        ],
    );
    assert!(balancer.metric(r#"evenkeel_listener_request_duration_seconds_bucket{le="0.25"}"#) < 5);
    assert!(balancer.metric(r#"evenkeel_pool_latency_seconds_bucket{le="0.25"}"#) < 4);
}

#[test]
fn dns_answers_count_by_code() {
    let (upstream, front) = (DnsUpstream::named("a"), free_address());
    let balancer = Balancer::start(&listener("dns", front, &[upstream.address]));
    let client = UdpClient::to(front);
    assert_eq!(dns::ask(&client, "a.test"), "a");
    upstream.set(Mood::Failing(3));
    for id in [1, 2] {
        client.exchange(&dns::query(id, "b.test", dns::A));
    }
    await_values(
        &balancer,
        &[
            (r#"listener_dns_responses_total{code="NOERROR"}"#, 1),
            (r#"listener_dns_responses_total{code="NXDOMAIN"}"#, 2),
            (r#"upstream_dns_responses_total{code="NXDOMAIN"}"#, 2),
            ("listener_request_duration_seconds_count", 3),
        ],
    );
}

#[test]
fn checks_count_by_result_and_the_process_reports_its_own_figures() {
    let (upstream, dead) = (TcpUpstream::named("a"), free_address());
    let config = pool(&[upstream.address, dead])
        + "health = { interval = '50ms', timeout = '20s' }"
        + &pooled_listener("tcp", free_address());
    let balancer = Launch::with_descriptors(300).start(&config);
    balancer.await_state(dead, "down");
    for result in ["passed", "failed"] {
        until(result, || {
            balancer.metric(&format!(r#"evenkeel_upstream_checks_total{{result="{result}"}}"#)) >= 2
        });
    }
    await_values(
        &balancer,
        &[(r#"pool_upstreams{state="down"}"#, 1), ("process_max_fds", 300), ("build_info", 1)],
    );
    let open = balancer.process.descriptors().len() as u64;
    assert!(balancer.metric("evenkeel_process_open_fds").abs_diff(open) < 6);
}
