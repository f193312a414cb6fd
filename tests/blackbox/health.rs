use crate::kit::*;

pub const HTTP_CHECK: &str =
    "health = { check = 'http', path = '/healthz', interval = '50ms', timeout = '10s' }\n";

#[test]
fn an_upstream_that_fails_its_http_check_leaves_and_returns() {
    let (a, b, front) = (HttpUpstream::named("a"), HttpUpstream::named("b"), free_address());
    let balancer = Balancer::start(
        &(pooled_listener("http", front) + &pool(&[a.address, b.address]) + HTTP_CHECK),
    );
    let up = || {
        balancer.metric(&format!(r#"evenkeel_upstream_up{{pool="main",upstream="{}"}}"#, b.address))
    };

    b.fail_checks();
    assert_eq!(balancer.await_state(b.address, "down"), "http check failed: status 503");
    assert_eq!(([(); 4].map(|()| get(front, "/").text()).concat(), up()), ("aaaa".into(), 0));

    b.pass_checks();
    balancer.await_state(b.address, "up");
    assert_eq!(([(); 4].map(|()| get(front, "/").text()).concat(), up()), ("abab".into(), 1));
    balancer.await_log("upstream is up");
    assert_eq!(
        (
            balancer.times_logged_at_least_once("upstream is down"),
            balancer.times_logged_at_least_once("upstream is up")
        ),
        (1, 1)
    );
}

#[test]
fn tcp_checks_are_on_by_default() {
    let closed = free_address();
    let balancer = Balancer::start(&listener("http", free_address(), &[closed]));
    assert_eq!(balancer.await_state(closed, "down"), "tcp check failed: connection refused");
}

#[test]
fn the_first_check_runs_at_once_and_one_that_hangs_fails_at_its_timeout() {
    let hole = BlackHole::new();
    let health = "health = { interval = '1h', timeout = '100ms', fall = 1 }";
    let balancer = Balancer::start(
        &(pooled_listener("tcp", free_address()) + &pool(&[hole.address]) + health),
    );
    assert_eq!(
        balancer.await_state(hole.address, "down"),
        "tcp check failed: no answer within 100ms"
    );
}

#[test]
fn when_every_upstream_is_down_all_are_still_tried() {
    let (a, b, front) = (HttpUpstream::named("a"), HttpUpstream::named("b"), free_address());
    let balancer = Balancer::start(
        &(pooled_listener("http", front) + &pool(&[a.address, b.address]) + HTTP_CHECK),
    );
    for upstream in [&a, &b] {
        upstream.fail_checks();
        balancer.await_state(upstream.address, "down");
    }
    assert_eq!([(); 4].map(|()| get(front, "/").text()), ["a", "b", "a", "b"]);
}

#[test]
fn real_traffic_ejects_an_upstream_for_a_while() {
    let (closed, b, front) = (free_address(), TcpUpstream::named("b"), free_address());
    let settings = "health.check = 'none'\npassive = { failures = 2, eject_for = '300ms' }";
    let balancer =
        Balancer::start(&(pooled_listener("tcp", front) + &pool(&[closed, b.address]) + settings));
    assert_eq!([greeting(front), greeting(front)], ["b", "b"]);
    balancer.await_log("ejected after 2 failures in a row: connection refused");

    let _a = TcpUpstream::named_at(closed, "a");
    balancer.await_state(closed, "up");
    assert_eq!([greeting(front), greeting(front)], ["a", "b"]);
}

#[test]
fn turning_checks_off_forgets_their_verdict() {
    let (a, front) = (HttpUpstream::named("a"), free_address());
    a.fail_checks();
    let config = pooled_listener("http", front) + &pool(&[a.address]);
    let balancer = Balancer::start(&(config.clone() + HTTP_CHECK));
    balancer.await_state(a.address, "down");
    balancer.reload(&(config + "health.check = 'none'"));
    assert_eq!(balancer.await_state(a.address, "up"), "");
}
