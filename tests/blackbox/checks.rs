//! What a check can be told to send and to expect, and ejection for error statuses.

use std::{
    io::{BufReader, Read, Write},
    net::SocketAddr,
};

use crate::kit::{tls::Authority, *};

/// Why the upstream goes down, or `None` if it stays up through three checks.
fn verdict(
    launch: Launch,
    upstream: SocketAddr,
    keys: &str,
    checks: &dyn Fn() -> usize,
) -> Option<String> {
    let before = checks();
    let config = pool(&[upstream])
        + "health.interval = '20ms'\nhealth.timeout = '20s'\nhealth.fall = 1\nhealth.rise = 1000\n"
        + keys;
    let balancer = launch.start(&(config + &pooled_listener("http", free_address())));
    until("there is a verdict", || {
        checks() >= before + 3 || balancer.upstream(upstream)["state"] == "down"
    });
    balancer.upstream(upstream)["reason"].as_str().map(str::to_owned)
}

#[test]
fn an_http_check_sends_its_host_and_wants_its_status_and_text() {
    let upstream = HttpUpstream::scripted(|request| match request.header("host") {
        Some("app.test") => response(401, [&noise(30_000)[..], b"all is well"].concat()),
        _ => response(200, "default site"),
    });
    for (keys, reason) in [
        ("", None),
        ("health.host = 'app.test'", Some("status 401")),
        (
            "health.host = 'app.test'\nhealth.expect_status = [200, '4xx']\nhealth.expect = 'is well'",
            None,
        ),
        ("health.expect_status = 204", Some("status 200")),
        ("health.expect = 'is well'", Some("the body does not contain what `expect` says")),
    ] {
        let found = verdict(
            Launch::new(),
            upstream.address,
            &format!("health.check = 'http'\n{keys}"),
            &|| upstream.requests(),
        );
        assert_eq!(found, reason.map(|reason| format!("http check failed: {reason}")), "{keys}");
    }
}

#[test]
fn an_http2_check_is_not_held_up_by_a_body_longer_than_its_window() {
    let upstream = http2::Upstream::scripted(|_, mut reply| async move {
        http2::answer(&mut reply, vec![b'x'; 100_000])
    });
    let keys = "protocol = 'http2'\nhealth.check = 'http'\nhealth.expect = 'is well'\n";
    assert_eq!(
        verdict(Launch::new(), upstream.address, keys, &|| 0).unwrap(),
        "http check failed: the body does not contain what `expect` says"
    );
}

/// Counts the times that `script` runs to its end.
fn counted<S>(
    script: impl Fn(S) -> std::io::Result<()>,
) -> (impl Fn(S) -> std::io::Result<()>, impl Fn() -> usize) {
    use std::sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    };
    let count = Arc::new(AtomicUsize::new(0));
    let shared = count.clone();
    (
        move |stream| script(stream).map(|()| _ = shared.fetch_add(1, SeqCst)),
        move || count.load(SeqCst),
    )
}

#[test]
fn a_tcp_check_can_send_and_expect_and_the_reply_may_come_in_pieces() {
    let (script, checks) = counted(|mut stream: std::net::TcpStream| {
        let is_ping = read_line(&stream) == "PING\r";
        stream.write_all(b"+PO")?;
        let_pass(20);
        stream.write_all(if is_ping { b"NG\r\n" } else { b"OF\r\n" })
    });
    let upstream = TcpUpstream::scripted(script);
    for (send, reason) in [
        ("PING", None),
        (
            "INFO",
            Some(
                r#"tcp check failed: the reply does not contain what `expect` says; got "+POOF\r\n""#,
            ),
        ),
    ] {
        let keys = format!("health.send = \"{send}\\r\\n\"\nhealth.expect = '+PONG'");
        assert_eq!(verdict(Launch::new(), upstream.address, &keys, &checks).as_deref(), reason);
    }
}

#[test]
fn a_check_on_another_port_is_plain_unless_it_is_told_to_speak_tls() {
    let (authority, plain) = (Authority::new(), HttpUpstream::named("well"));
    let (count, checks) = counted(|()| Ok(()));
    let secure = tls::upstream(authority.issue("127.0.0.1").server(None), move |stream| {
        Message::read(&mut BufReader::new(&mut *stream))?;
        stream.write_all(&response(200, "well")).and(count(()))
    });
    let traffic =
        "protocol = 'http2'\nproxy_protocol = 'v2'\ntls.ca = 'ca.crt'\nhealth.check = 'http'";
    for (port, keys, complaint) in [
        (plain.address.port(), "", None),
        (secure.address.port(), "health.tls = true", None),
        (
            secure.address.port(),
            "health.tls = { ca = 'ca.crt', server_name = 'other.test' }",
            Some("TLS handshake failed: invalid peer certificate"),
        ),
        (free_port(), "", Some("connection refused")),
    ] {
        let found = verdict(
            authority.launch(),
            free_address(),
            &format!("{traffic}\nhealth.port = {port}\n{keys}"),
            &|| checks() + plain.requests(),
        );
        assert_eq!(found.is_some(), complaint.is_some(), "{keys}: {found:?}");
        assert!(found.zip(complaint).is_none_or(|(found, complaint)| found.contains(complaint)));
    }
}

#[test]
fn checks_announce_themselves_to_an_upstream_that_expects_a_proxy_header() {
    for (version, header) in
        [("v1", &b"PROXY UNKNOWN\r\n"[..]), ("v2", b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0")]
    {
        let (script, checks) = counted(move |mut stream: std::net::TcpStream| {
            let mut first = vec![0; header.len()];
            stream.read_exact(&mut first)?;
            Message::read(&mut BufReader::new(&stream))?;
            stream.write_all(&response(if first == header { 200 } else { 400 }, ""))
        });
        let upstream = TcpUpstream::scripted(script);
        assert_eq!(
            verdict(
                Launch::new(),
                upstream.address,
                &format!("proxy_protocol = '{version}'\nhealth.check = 'http'"),
                &checks
            ),
            None
        );
    }
}

#[test]
fn error_statuses_eject_half_a_pool_at_most_and_passing_checks_do_not_undo_that() {
    let upstreams = [(); 4].map(|()| {
        HttpUpstream::scripted(|request| response(request.second_word()[1..].parse().unwrap(), ""))
    });
    let (addresses, front) =
        (upstreams.each_ref().map(|upstream| upstream.address), free_address());
    let balancer = Balancer::start(
        &(pool(&addresses)
            + "passive.eject_for = '1h'\nhealth = { interval = '10ms', timeout = '20s' }"
            + &pooled_listener("http", front)),
    );
    let mut client = HttpClient::connect(front);
    for (status, up) in [(404, 4), (501, 4), (503, 2)] {
        (0..40).for_each(|_| assert_eq!(client.get(&format!("/{status}")).status(), status));
        let_pass(100);
        assert_eq!(balancer.metric("evenkeel_upstream_up"), up, "{status}");
    }
    assert_eq!(
        (
            balancer.times_logged_at_least_once("upstream is down"),
            balancer.times_logged_at_least_once("ejected after 3 failures in a row: status 503")
        ),
        (2, 2)
    );
}

#[test]
fn an_ejection_that_ends_is_logged_with_that_reason() {
    let ([bad, good], front) = (
        [500, 200].map(|status| HttpUpstream::scripted(move |_| response(status, ""))),
        free_address(),
    );
    let balancer = Balancer::start(
        &(pool(&[bad.address, good.address])
            + "passive = { failures = 1, eject_for = '100ms' }"
            + &pooled_listener("http", front)),
    );
    assert_eq!(get(front, "/").status(), 500);
    balancer.await_log("its ejection has ended");
    assert_eq!(
        (
            balancer.times_logged_at_least_once("upstream is down"),
            balancer.times_logged_at_least_once("upstream is up")
        ),
        (1, 1)
    );
}
