//! The pool settings for a primary with replicas: `health.mandatory`, `close_on_down` and
//! `health.steps`.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
    sync::{Arc, Condvar, Mutex},
};

use crate::kit::*;

/// A mock server that answers the line `role` with its role, and any other line with its name.
struct Database {
    address: SocketAddr,
    /// While the role is `None`, the answer to a check is held back.
    role: Arc<(Mutex<Option<&'static str>>, Condvar)>,
    _server: TcpUpstream,
}

impl Database {
    fn new(name: &'static str, role: Option<&'static str>) -> Self {
        Self::at(free_address(), name, role)
    }

    fn at(address: SocketAddr, name: &'static str, role: Option<&'static str>) -> Self {
        let role = Arc::new((Mutex::new(role), Condvar::new()));
        let shared = role.clone();
        let server = TcpUpstream::scripted_at(address, move |stream| {
            for line in io::BufRead::lines(io::BufReader::new(&stream)) {
                if line? == "role" {
                    let (role, changed) = &*shared;
                    let role =
                        *changed.wait_while(role.lock().unwrap(), |role| role.is_none()).unwrap();
                    return (&stream).write_all(role.unwrap().as_bytes());
                }
                (&stream).write_all(format!("{name}\n").as_bytes())?;
            }
            Ok(())
        });
        Self { address, role, _server: server }
    }

    fn set_role(&self, role: &'static str) {
        *self.role.0.lock().unwrap() = Some(role);
        self.role.1.notify_all();
    }
}

const PRIMARY: Option<&str> = Some("primary");
const REPLICA: Option<&str> = Some("replica");

const CHECK: &str = "health.send = \"role\\n\"\nhealth.expect = 'primary'\n\
                     health.interval = '20ms'\nhealth.timeout = '1m'\n";
const MANDATORY: &str = "health.mandatory = true\n";
const WAITING: &str = "waiting for its first check";

fn config(front: SocketAddr, upstreams: &[&Database], keys: &str) -> String {
    let addresses: Vec<_> = upstreams.iter().map(|database| database.address).collect();
    pooled_listener("tcp", front) + "access_log = 'json'" + &pool(&addresses) + CHECK + keys
}

/// Returns the name of the server at the other end, or an empty string if the connection is closed.
fn query(mut session: &TcpStream) -> String {
    let mut name = [0; 2];
    match session.write_all(b"who\n").and_then(|()| session.read_exact(&mut name)) {
        Ok(()) => char::from(name[0]).to_string(),
        Err(error) => {
            assert_ne!(error.kind(), ErrorKind::WouldBlock);
            String::new()
        }
    }
}

/// Returns the servers that four new connections reach.
fn reached(front: SocketAddr) -> String {
    (0..4).map(|_| query(&connect(front))).collect()
}

fn readiness(balancer: &Balancer) -> u16 {
    get(balancer.admin, "/readyz").status()
}

#[track_caller]
fn assert_is_reset(mut session: &TcpStream) {
    assert_eq!(session.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
}

#[test]
fn traffic_and_readiness_wait_for_the_first_checks() {
    let [a, b] = ["a", "b"].map(|name| Database::new(name, None));
    let front = free_address();
    // Neither `rise` nor `last_resort` applies to an upstream that has not been checked.
    let keys = format!("{MANDATORY}health.rise = 1000\nlast_resort = true");
    let balancer = Balancer::start(&config(front, &[&a, &b], &keys));
    assert_eq!(balancer.await_state(a.address, "down"), WAITING);
    assert_eq!(reached(front), "");
    assert!(get(balancer.admin, "/readyz").text().contains("`main` waits for its first"));

    a.set_role("primary");
    balancer.await_state(a.address, "up");
    assert_eq!(reached(front), "aaaa");
    assert_eq!(readiness(&balancer), 503);

    b.set_role("replica");
    until("it is ready", || readiness(&balancer) == 200);
    assert!(balancer.await_state(b.address, "down").ends_with(r#"got "replica""#));
    assert_eq!(balancer.times_logged_at_least_once("upstream is down"), 1);
}

#[test]
fn without_a_primary_no_client_reaches_a_replica() {
    let replica = Database::new("a", REPLICA);
    for (keys, expected) in
        [(MANDATORY, ""), ("close_on_down = true", ""), ("last_resort = false", ""), ("", "aaaa")]
    {
        let front = free_address();
        let balancer = Balancer::start(&config(front, &[&replica], keys));
        balancer.await_log("upstream is down");
        assert_eq!(reached(front), expected, "{keys}");
    }
}

#[test]
fn an_upstream_from_a_reload_waits_and_readiness_fails_only_if_no_other_is_up() {
    let a = Database::new("a", PRIMARY);
    let b = Database::new("b", None);
    let front = free_address();
    let balancer = Balancer::start(&config(front, &[&a], MANDATORY));
    balancer.await_state(a.address, "up");

    balancer.reload(&config(front, &[&a, &b], MANDATORY));
    assert_eq!(balancer.await_state(b.address, "down"), WAITING);
    assert_eq!(reached(front), "aaaa");
    assert_eq!(readiness(&balancer), 200);

    balancer.reload(&config(front, &[&b], MANDATORY));
    assert_eq!(reached(front), "");
    assert_eq!(readiness(&balancer), 503);

    balancer
        .reload(&(pooled_listener("tcp", front) + &pool(&[b.address]) + "health.check = 'none'"));
    balancer.await_state(b.address, "up");
    assert_eq!(reached(front), "bbbb");
    assert_eq!(readiness(&balancer), 200);
}

#[test]
fn an_address_from_dns_waits_and_the_one_that_it_replaces_loses_its_connections() {
    let names = NameServer::new();
    let port = free_port();
    let a = Database::at(([127, 0, 0, 2], port).into(), "a", PRIMARY);
    let b = Database::at(([127, 0, 0, 3], port).into(), "b", None);
    let front = free_address();
    names.point("db.test", &[a.address.ip()]);
    let balancer = Balancer::start(&format!(
        "{}{}[pool.main]\nupstreams = ['db.test.:{port}']\nclose_on_down = true\n{CHECK}{MANDATORY}",
        names.config(),
        pooled_listener("tcp", front),
    ));
    balancer.await_state(a.address, "up");
    until("the workers have the address", || reached(front) == "aaaa");
    let session = connect(front);
    assert_eq!(query(&session), "a");

    names.point("db.test", &[b.address.ip()]);
    assert_is_reset(&session);
    assert_eq!(balancer.await_state(b.address, "down"), WAITING);
    assert_eq!(readiness(&balancer), 503);
    b.set_role("primary");
    until("the new address serves", || reached(front) == "bbbb");
    assert_eq!(readiness(&balancer), 200);
}

#[test]
fn mandatory_works_from_an_nginx_conf() {
    let database = Database::new("a", None);
    let front = free_address();
    let balancer = Launch::new().start_nginx_conf(&format!(
        r#"stream {{ match role {{ send "role\n"; expect primary; }} upstream db {{ server {}; }}
           server {{ listen {front}; proxy_pass db; health_check mandatory match=role; health_check_timeout 1m; }} }}"#,
        database.address
    ));
    assert_eq!(balancer.await_state(database.address, "down"), WAITING);
    assert_eq!(reached(front), "");
    database.set_role("primary");
    balancer.await_state(database.address, "up");
    assert_eq!(reached(front), "aaaa");
}

#[test]
fn only_the_connections_to_an_upstream_that_goes_down_are_closed() {
    let [a, b] = ["a", "b"].map(|name| Database::new(name, PRIMARY));
    let front = free_address();
    let balancer = Balancer::start(&config(front, &[&a, &b], "close_on_down = true"));
    let (on_a, on_b): (Vec<_>, Vec<_>) =
        (0..20).map(|_| connect(front)).partition(|session| query(session) == "a");
    assert_eq!(on_a.len(), 10);

    a.set_role("replica");
    on_a.iter().for_each(assert_is_reset);
    assert!(on_b.iter().all(|session| query(session) == "b"));
    until("each is logged", || balancer.process.stdout().matches("upstream_down").count() == 10);
    until("none is active", || balancer.upstream(a.address)["active"] == 0);

    a.set_role("primary");
    balancer.await_state(a.address, "up");
    assert!(reached(front).contains('a'));
}

#[test]
fn a_connection_survives_reloads_and_drains_and_stays_once_close_on_down_is_off() {
    let a = Database::new("a", PRIMARY);
    let front = free_address();
    let closing = config(front, &[&a], "close_on_down = true");
    let balancer = Balancer::start(&closing);
    let session = connect(front);
    assert_eq!(query(&session), "a");

    let address = format!("\"{}\"", a.address);
    balancer
        .reload(&closing.replace(&address, &format!("{{ address = {address}, drain = true }}")));
    balancer.await_state(a.address, "draining");
    assert_eq!(query(&session), "a");

    balancer.reload(&config(front, &[&a], ""));
    a.set_role("replica");
    balancer.await_log("upstream is down");
    assert_eq!(query(&session), "a");
}

#[test]
fn without_a_last_resort_a_flow_leaves_an_upstream_that_fails_its_checks() {
    let upstream = UdpUpstream::echo();
    let front = free_address();
    let config = |expected: &str| {
        pooled_listener("udp", front)
            + &pool(&[upstream.address])
            + "last_resort = false\n[pool.main.health]\ncheck = 'udp'\ninterval = '20ms'\n"
            + &format!("timeout = '1m'\nsend = 'ping'\nexpect = '{expected}'")
    };
    let balancer = Balancer::start(&config("ping"));
    let client = UdpClient::to(front);
    assert_eq!(client.ask(), "?");
    balancer.reload(&config("pong"));
    balancer.await_log("upstream is down");
    client.send(b"?");
    until("the datagram is dropped", || balancer.drops("no_upstream") == 1);
}

/// Returns why a check with `steps` fails, or `None` if it passes.
fn verdict(upstream: &TcpUpstream, timeout: &str, steps: &str) -> Option<String> {
    let health = format!("{MANDATORY}health.timeout = '{timeout}'\nhealth.steps = [{steps}]");
    let balancer = Balancer::start(
        &(pooled_listener("tcp", free_address()) + &pool(&[upstream.address]) + &health),
    );
    until("it has been checked", || readiness(&balancer) == 200);
    let reason = balancer.upstream(upstream.address)["reason"].as_str()?.to_owned();
    Some(reason.strip_prefix("tcp check failed: ").unwrap().to_owned())
}

const MISMATCH: &str = "the reply does not contain what `expect` says";

#[test]
fn steps_run_in_order_and_a_failure_shows_its_step_and_the_escaped_reply() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        stream.write_all(b"hello\r\n")?;
        let mut request = [0; 2];
        stream.read_exact(&mut request)?;
        stream.write_all(if request == [0, 0xff] { b"\xfe\0ok" } else { b"\"no\"\x1b\xff\n" })
    });
    for (steps, reason) in [
        (
            "{ expect = 'hello' }, { send.hex = '00' }, { send.hex = 'ff', expect.hex = 'fe00' }, { expect = 'ok' }",
            None,
        ),
        (
            "{ expect = 'hello' }, { send = 'hi', expect = 'ok' }",
            Some(format!(r#"step 2: {MISMATCH}; got "\r\n\"no\"\x1b\xff\n""#)),
        ),
        // What one step has matched cannot satisfy the next.
        (
            "{ send.hex = '00ff', expect = 'ok' }, { expect = 'ok' }",
            Some("step 2: the connection was closed without a reply".to_owned()),
        ),
    ] {
        assert_eq!(verdict(&upstream, "20s", steps), reason, "{steps}");
    }
}

#[test]
fn a_step_that_times_out_shows_what_had_arrived() {
    let upstream = TcpUpstream::named("busy");
    let reason = verdict(&upstream, "2s", "{ expect = 'ready' }").unwrap();
    assert_eq!(reason, format!(r#"step 1: {MISMATCH} after 2s; got "busy\n""#));
}

#[test]
fn a_step_reads_64_kib_and_its_reason_shows_200_bytes() {
    let upstream = TcpUpstream::scripted(|mut stream| {
        stream.write_all(&[&vec![b'x'; 65_534][..], b"abc"].concat())?;
        io::copy(&mut stream, &mut io::sink()).map(drop)
    });
    assert_eq!(verdict(&upstream, "20s", "{ expect = 'ab' }, { expect = 'c' }"), None);
    assert_eq!(
        verdict(&upstream, "20s", "{ expect = 'abc' }").unwrap(),
        format!(r#"step 1: {MISMATCH}; got "{}" and 65336 more bytes"#, "x".repeat(200))
    );
}

#[test]
fn settings_that_cannot_be_honoured_are_refused_with_their_cause() {
    let too_many = format!("health.steps = [{}]", "{ send = 'a' },".repeat(33));
    for (protocol, keys, cause) in [
        ("udp", MANDATORY, "`mandatory` needs a check"),
        ("http", "close_on_down = true", "`close_on_down` needs protocol `tcp`"),
        ("tcp", "close_on_down = true\nlast_resort = true", "would close them at once"),
        ("tcp", "health.steps = []", "expected 1 to 32 steps"),
        ("tcp", &too_many, "expected 1 to 32 steps"),
        ("tcp", "health.steps = [{}]", "a step needs `send`, `expect` or both"),
        ("tcp", "health = { send = 'a', steps = [{ send = 'a' }] }", "not both"),
        ("tcp", "health.steps = [{ send.hex = 'f' }]", "pairs of hex digits"),
        ("dns", "health.steps = [{ send = 'a' }]", "`steps` needs"),
    ] {
        let config = pooled_listener(protocol, free_address()) + &pool(&[free_address()]) + keys;
        let report = config_error(&config);
        assert!(report.contains(cause), "{report}");
    }
}
