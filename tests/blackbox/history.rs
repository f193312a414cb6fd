//! What the status, the page and the metrics remember after a fault has passed.

use serde_json::{Value, json};

use crate::kit::*;

fn values_of(list: &Value, key: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

#[test]
fn a_recovered_upstream_keeps_its_last_error_and_its_changes_of_state_through_a_reload() {
    let (front, upstream) = (free_address(), HttpUpstream::named("a"));
    let config = pooled_listener("http", front)
        + &pool(&[upstream.address])
        + "health = { check = 'http', path = '/healthz', interval = '50ms', timeout = '20s' }\n";
    let balancer = Balancer::start(&config);
    upstream.fail_checks();
    balancer.await_state(upstream.address, "down");
    upstream.pass_checks();
    balancer.await_state(upstream.address, "up");
    balancer.reload(&(config + "slow_start = '1s'"));

    let status = balancer.upstream(upstream.address);
    assert!(status["last_error"]["message"].as_str().unwrap().contains("503"), "{status}");
    assert_eq!(values_of(&status["changes"], "state"), json!(["down", "up"]));
    assert_eq!(balancer.metric("evenkeel_upstream_downs_total"), 1);
    let page = get(balancer.admin, "/").text();
    assert!(page.contains("last error") && page.contains("Recent events"), "{page}");
}

#[test]
fn the_last_ten_reloads_are_kept_with_their_results() {
    let config = listener("tcp", free_address(), &[free_address()]);
    let balancer = Balancer::start(&config);
    for limit in 1..=10 {
        balancer.reload(&format!("{config}max_connections = {limit}"));
    }
    balancer.rejection_of(|| {
        balancer.replace_file(balancer.preamble.clone() + &config + "nonsense = 1")
    });
    let reloads = &balancer.status()["reloads"];
    assert_eq!(values_of(reloads, "generation"), json!([3, 4, 5, 6, 7, 8, 9, 10, 11, 11]));
    assert!(
        reloads[8]["error"].is_null() && reloads[9]["error"].as_str().unwrap().contains("nonsense"),
        "{reloads}"
    );

    // Restoring the running config is a reload too, so the history does not end with the rejection.
    balancer.replace_file(format!("{}{config}max_connections = 10", balancer.preamble));
    until("the last reload has no error", || balancer.status()["reloads"][9]["error"].is_null());
}

#[test]
fn failures_are_counted_by_their_reason() {
    let upstream = HttpUpstream::scripted(|request| match request.second_word() {
        "/invalid_response" => b"\0\r\n\r\n".to_vec(),
        "/error_status" => response(503, ""),
        _ => Vec::new(),
    });
    let (front, other, dead) = (free_address(), free_address(), free_address());
    let balancer = Balancer::start(&format!(
        "{}{}route = [{{ path = '/response_timeout', response_timeout = '100ms' }}]\n{}passive.statuses = [503]",
        listener("http", other, &[dead]),
        pooled_listener("http", front),
        pool(&[upstream.address])
    ));
    for (address, reason) in [
        (front, "invalid_response"),
        (front, "error_status"),
        (front, "response_timeout"),
        (other, "connection_refused"),
    ] {
        assert!(get(address, &format!("/{reason}")).status() >= 500);
        assert_eq!(
            balancer.metric(&format!("evenkeel_upstream_errors_total{{reason=\"{reason}\"}}")),
            1
        );
    }
}

#[test]
fn only_a_route_with_a_label_has_metrics_and_they_outlast_a_reload() {
    let front = free_address();
    let config = format!(
        "[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nrespond.body = 'ok'\nroute = [{{ path = '/plain' }},\
         {{ path = '/a', label = 'api' }}, {{ path = '/b', label = 'api', respond.status = 500 }}]\n"
    );
    let balancer = Balancer::start(&config);
    for path in ["/plain", "/a", "/a", "/b"] {
        get(front, path);
    }
    balancer.reload(&(config + "max_requests = 9"));
    let count =
        |labels: &str| balancer.metric(&format!("evenkeel_route_requests_total{{{labels}}}"));
    assert_eq!([count(""), count("route=\"api\""), count("class=\"5xx\"")], [3, 3, 1]);
    assert_eq!(balancer.metric("evenkeel_route_request_duration_seconds_count"), 3);
}
