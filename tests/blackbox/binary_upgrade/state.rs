//! What the new process gets besides the listening sockets, and what systemd is told.

use std::{
    fs,
    net::{TcpListener, UdpSocket},
    os::{fd::OwnedFd, unix::net::UnixDatagram},
    path::Path,
    process::Command,
};

use rustix::process::Signal;
use rustls::{
    HandshakeKind::{Full, Resumed},
    version::{TLS12, TLS13},
};

use super::{Flows, Services};
use crate::kit::*;

const TOKEN: &str = "a-token-of-some-length";

fn with_token(config: &str) -> Upgradable {
    Upgradable::start_with(&format!("admin.token_file = 'token'\n{config}"), |launch| {
        fs::write(launch.directory.path().join("token"), TOKEN).unwrap();
    })
}

fn post(running: &Upgradable, target: &str) -> Message {
    let authorization = format!("Authorization: Bearer {TOKEN}\r\n");
    let response = ask(running.balancer.admin, &format!("POST {target}"), &authorization);
    assert_eq!(response.status(), 200, "{}", response.text());
    response
}

#[test]
fn an_upstream_that_is_down_or_drained_stays_so() {
    let upstreams = ["up", "sick", "drained"].map(HttpUpstream::named);
    let [_, sick, drained] = &upstreams;
    let front = free_address();
    let config = |health: &str| {
        pooled_listener("http", front)
            + &pool(&upstreams.each_ref().map(|upstream| upstream.address))
            + &format!("health = {{ {health} }}")
    };
    // Each process checks once. One pass cannot bring the upstream back, but leaves a new one up.
    let checks =
        "check = 'http', path = '/healthz', interval = '1h', timeout = '1m', fall = 1, rise = 9";
    sick.fail_checks();
    let mut running = with_token(&config(checks));
    let reason = running.balancer.await_state(sick.address, "down");
    sick.pass_checks();
    post(&running, &format!("/drain?upstream={}", drained.address));
    let load = Load::start(move || assert_eq!(get(front, "/").text(), "up"));
    running.upgrade();
    running.upgrade();
    running.await_old_processes();
    load.finish();
    assert_eq!(running.balancer.upstream(sick.address)["reason"], reason);
    assert_eq!(running.balancer.upstream(drained.address)["state"], "draining");

    let unchecked = format!("admin.token_file = 'token'\n{}", config("check = 'none'"));
    running.balancer.replace_file(running.balancer.preamble.clone() + &unchecked);
    running.upgrade();
    assert_eq!(running.balancer.upstream(sick.address)["state"], "up");
    post(&running, &format!("/restore?upstream={}", drained.address));
    assert_eq!(running.balancer.upstream(drained.address)["state"], "up");
}

#[test]
fn an_admin_request_that_never_ends_does_not_hold_up_an_upgrade() {
    let upstream = HttpUpstream::named("a");
    let mut running = with_token(&listener("http", free_address(), &[upstream.address]));
    let mut tail = HttpClient::connect(running.balancer.admin);
    tail.write(format!(
        "GET /tail HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
    ));
    assert_eq!(Message::read_head(&mut tail.0).unwrap().status(), 200);
    running.upgrade();
    running.await_old_processes();
    assert_eq!(running.balancer.upstream(upstream.address)["state"], "up");
}

#[test]
fn an_ejection_goes_on_in_the_new_process_and_ends_there() {
    let (upstream, dead, front) = (TcpUpstream::named("a"), free_address(), free_address());
    let config = |eject_for| {
        pooled_listener("tcp", front)
            + &pool(&[dead, upstream.address])
            + &format!(
                "health.check = 'none'\npassive = {{ failures = 1, eject_for = '{eject_for}' }}"
            )
    };
    for (eject_for, state) in [("4m", "down"), ("2s", "up")] {
        let mut running = Upgradable::start(&config(eject_for));
        assert_eq!([(); 2].map(|()| greeting(front)), ["a", "a"]);
        running.balancer.await_log("upstream is down");
        running.upgrade();
        running.await_old_processes();
        running.balancer.await_state(dead, state);
        running.signal(Signal::TERM);
        running.successors[0].await_exit();
    }
}

#[test]
fn the_old_process_serves_until_the_new_one_has_its_mandatory_first_checks() {
    let (old_upstream, front) = (HttpUpstream::named("old"), free_address());
    let (new_upstream, release) = HttpUpstream::gated(response(200, "new"));
    let mut running = Upgradable::start(&listener("http", front, &[old_upstream.address]));
    let config = pooled_listener("http", front)
        + &pool(&[new_upstream.address])
        + "health = { check = 'http', path = '/', mandatory = true, interval = '1h', timeout = '1m' }";
    running.balancer.replace_file(running.balancer.preamble.clone() + &config);
    let process = running.begin_upgrade();
    until("the check is under way", || new_upstream.requests() == 1);
    for _ in 0..50 {
        assert_eq!(get(running.balancer.admin, "/readyz").status(), 200);
        assert_eq!(get(front, "/").text(), "old");
    }
    drop(release);
    running.await_upgrade(process);
    running.await_old_processes();
    assert_eq!(get(front, "/").text(), "new");
}

#[test]
fn a_tls_session_is_resumed_by_the_new_process() {
    let (upstream, front) = (HttpUpstream::named("a"), free_address());
    let authority = tls::Authority::new();
    let config = listener("http", front, &[upstream.address]) + tls::KEYS;
    let mut running = Upgradable::start_with(&config, |launch| {
        authority.issue("localhost").write(launch.directory.path(), "tls");
    });
    let clients = [&TLS13, &TLS12].map(|version| authority.client_with(&[version], None));
    let visit = |client: &tls::Client| {
        let mut stream = client.connect(front, "localhost").unwrap();
        tls::get(&mut stream, "/").unwrap();
        stream.conn.handshake_kind().unwrap()
    };
    assert_eq!(clients.each_ref().map(visit), [Full; 2]);
    running.upgrade();
    running.upgrade();
    running.await_old_processes();
    assert_eq!(clients.each_ref().map(visit), [Resumed; 2]);
}

#[test]
fn the_old_process_adds_nothing_to_a_cache_that_the_new_one_may_have_purged() {
    let page = |body: &[u8]| {
        let head = format!(
            "HTTP/1.1 200 OK\r\nCache-Control: max-age=600\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        [head.as_bytes(), body].concat()
    };
    let body = noise(100 << 10);
    let answer = page(&body);
    let quick = HttpUpstream::scripted(move |_| answer.clone());
    let (slow, release) = HttpUpstream::gated(page(&body));
    let [quick_front, slow_front] = [(); 2].map(|()| free_address());
    let directory = tempfile::tempdir().unwrap();
    let cached = |front, upstream: &HttpUpstream| {
        listener("http", front, &[upstream.address]) + "cache = 'pages'\n"
    };
    let zone =
        format!("[cache.pages]\ndirectory = '{}'\nmemory = '0B'", directory.path().display());
    let mut running =
        with_token(&(cached(quick_front, &quick) + &cached(slow_front, &slow) + &zone));
    let files = || count_files(directory.path());

    // A failed upgrade must leave the directory in use.
    running.binary.remove();
    running.fail_to_upgrade();
    running.binary.restore();
    get(quick_front, "/quick");
    until("the response is on disk", || files() == 1);
    let mut client = HttpClient::connect(slow_front);
    client.write("GET /slow HTTP/1.1\r\nHost: test\r\n\r\n");
    until("the request is under way", || slow.requests() == 1);

    running.upgrade();
    running.balancer.await_log("shutting down gracefully");
    assert_eq!(get(quick_front, "/quick").body, body);
    assert_eq!(quick.requests(), 1);
    post(&running, "/purge?cache=pages&all");
    drop(release);
    assert_eq!(client.response().body, body);
    drop(client);
    running.await_old_processes();
    assert_eq!(files(), 0);
}

/// Counts the complete files of a cache.
pub fn count_files(directory: &Path) -> usize {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let subdirectories = entries.filter(|entry| entry.file_name() != "tmp");
    subdirectories.map(|entry| fs::read_dir(entry.path()).unwrap().count()).sum()
}

#[test]
fn systemd_is_told_of_each_new_main_process_and_of_no_stop_before_the_last() {
    let services = Services::new();
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let told = || {
        let mut message = [0; 64];
        let length = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).trim().to_owned()
    };
    let mut running = Upgradable::start_with(&services.config(), |launch| {
        launch.command.env("NOTIFY_SOCKET", &path);
    });
    assert_eq!(told(), "READY=1");
    for index in 0..2 {
        running.upgrade();
        assert_eq!(told(), format!("MAINPID={}", running.successors[index].pid));
    }
    running.await_old_processes();
    running.signal(Signal::TERM);
    assert_eq!(told(), "STOPPING=1");
}

#[test]
fn sockets_from_systemd_are_passed_on_and_outlive_their_listener() {
    let services = Services::new();
    let sockets: [OwnedFd; 2] = [
        TcpListener::bind(services.web).unwrap().into(),
        UdpSocket::bind(services.udp).unwrap().into(),
    ];
    for socket in sockets {
        let mut running = Upgradable::start_with(&services_of(&services, &socket), |launch| {
            let mut shell = Command::new("sh");
            shell.args(["-c", "LISTEN_FDS=1 LISTEN_PID=$$ exec \"$0\" \"$@\" 3<&0"]);
            shell.arg(launch.command.get_program()).args(launch.command.get_args());
            launch.command = shell;
            launch.input = socket.try_clone().unwrap().into();
        });
        let config = running.balancer.preamble.clone() + &services_of(&services, &socket);
        let flows = Flows::open(services.udp, if is_udp(&socket) { 8 } else { 0 });
        running.upgrade();
        flows.assert_unchanged();

        // The test still has the socket, so the last process could not bind this address itself.
        let other = listener("tcp", free_address(), &[free_address()]);
        running.balancer.replace_file(running.balancer.preamble.clone() + &other);
        running.upgrade();
        running.balancer.replace_file(config);
        running.upgrade();
        running.await_old_processes();
        if is_udp(&socket) {
            Flows::open(services.udp, 8).assert_unchanged();
        } else {
            assert_eq!(get(services.web, "/").text(), "a");
        }
    }
}

fn is_udp(socket: &OwnedFd) -> bool {
    socket2::SockRef::from(socket).r#type().unwrap() == socket2::Type::DGRAM
}

/// Returns the table of the listener that `socket` is for.
fn services_of(services: &Services, socket: &OwnedFd) -> String {
    if is_udp(socket) {
        listener("udp", services.udp, &[services.udp_upstream.address])
    } else {
        listener("http", services.web, &[services.web_upstream.address])
    }
}

#[test]
fn the_result_of_a_mandatory_check_outranks_the_health_that_the_old_process_knew() {
    let (primary, replica, front) =
        (TcpUpstream::named("primary"), TcpUpstream::named("replica"), free_address());
    let config = pooled_listener("tcp", front) + &pool(&[primary.address, replica.address]);
    let mut running = Upgradable::start(&config);
    let check =
        "health = { mandatory = true, expect = 'primary', interval = '1h', timeout = '3s' }";
    running.balancer.replace_file(running.balancer.preamble.clone() + &config + check);
    running.upgrade();
    running.await_old_processes();
    assert_eq!([(); 6].map(|()| greeting(front)), ["primary"; 6]);
}
