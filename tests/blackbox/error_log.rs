//! The error log: what a line names, how lines are throttled, and where they go.

use std::{
    fs,
    io::Write,
    net::{SocketAddr, UdpSocket},
    os::unix::net::UnixDatagram,
    time::Duration,
};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::kit::*;

fn start_with_json_log(config: &str) -> Balancer {
    let mut launch = Launch { workers: 1, ..Launch::new() };
    launch.command.args(["--log-format", "json"]);
    fs::write(launch.directory.path().join("users"), "ann:{PLAIN}right").unwrap();
    launch.start(config)
}

/// Waits for a line whose message has `text`, and returns its fields without the time.
#[track_caller]
fn line_with(balancer: &Balancer, text: &str) -> Value {
    balancer.await_log(text);
    let log = balancer.process.stderr();
    let mut line: Value =
        serde_json::from_str(log.lines().find(|line| line.contains(text)).unwrap()).unwrap();
    line.as_object_mut().unwrap().remove("timestamp");
    line
}

fn unchecked_pool(upstreams: &[SocketAddr]) -> String {
    pool(upstreams) + "health.check = 'none'\npassive.failures = 0\n"
}

fn receive(socket: &UdpSocket) -> String {
    let mut message = [0; 2048];
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let length = socket.recv(&mut message).unwrap();
    String::from_utf8_lossy(&message[..length]).into_owned()
}

#[test]
fn an_attempt_that_a_retry_hides_from_the_client_is_logged_with_its_request_and_upstream() {
    let (front, dead, live) = (free_address(), free_address(), HttpUpstream::named("a"));
    let route = "name = 'web'\n[[listener.route]]\npath = '/shop'\n";
    let balancer = start_with_json_log(
        &(pooled_listener("http", front) + route + &unchecked_pool(&[dead, live.address])),
    );
    for _ in 0..2 {
        assert_eq!(get(front, "/shop/cart?token=secret").status(), 200);
    }
    let mut line = line_with(&balancer, "attempt failed");
    let message = line.as_object_mut().unwrap().remove("message").unwrap();
    assert!(message.as_str().unwrap().to_lowercase().contains("connection refused"), "{message}");
    let expected = json!({
        "level": "WARN", "listener": "web", "route": "/shop", "client": "127.0.0.1",
        "request": "GET /shop/cart", "pool": "main", "upstream": dead.to_string(),
    });
    assert_eq!(line, expected);
}

#[test]
fn the_line_for_a_502_and_for_a_dropped_connection_names_the_upstream() {
    for protocol in ["http", "tcp"] {
        let (front, dead) = (free_address(), free_address());
        let balancer =
            start_with_json_log(&(pooled_listener(protocol, front) + &unchecked_pool(&[dead])));
        match protocol {
            "http" => assert_eq!(get(front, "/").status(), 502),
            _ => assert_eq!(greeting(front), ""),
        }
        until("both lines name it", || {
            balancer.times_logged(&format!("\"upstream\":\"{dead}\"")) == 2
        });
        assert_eq!(line_with(&balancer, "attempt failed")["client"], "127.0.0.1");
    }
}

#[test]
fn a_dns_query_without_an_answer_is_logged_with_its_name_and_upstream() {
    let (front, silent) = (free_address(), UdpUpstream::scripted(|_| {}));
    let config = pooled_listener("dns", front)
        + "response_timeout = '100ms'\n"
        + &unchecked_pool(&[silent.address]);
    let balancer = start_with_json_log(&config);
    UdpClient::to(front).send(&dns::query(1, "lost.test", dns::A));
    let line = line_with(&balancer, "lost.test");
    assert_eq!(
        (&line["request"], &line["upstream"]),
        (&json!("A lost.test."), &json!(silent.address.to_string()))
    );
}

#[test]
fn each_refusal_and_missing_file_has_a_line_with_its_cause() {
    let front = free_address();
    let balancer = start_with_json_log(&format!(
        "[limit.one]\nrate = '1/m'\n[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nrespond.body = 'ok'\nroute = [\
         {{ path = '/denied', deny = ['127.0.0.1'] }}, {{ path = '/secret', basic_auth = 'users' }},\
         {{ path = '/limited', limits = 'one' }}, {{ path = '/small', max_body_size = '1B' }},\
         {{ path = '/quiet', files.alias = '/no/such', log_not_found = false }},\
         {{ path = '/files', files.alias = '/no/such' }}]"
    ));
    assert_eq!(get(front, "/quiet/hidden.css").status(), 404);
    get(front, "/limited");
    for (path, headers, status, cause) in [
        ("/denied", "", 403, "its address is in `deny`"),
        ("/secret", "Authorization: Basic YW5uOndyb25n\r\n", 401, "the password is wrong"),
        ("/limited", "", 429, "`one`"),
        ("/small", "Content-Length: 2\r\n", 413, "max_body_size"),
        ("/files", "", 404, "No such file"),
    ] {
        assert_eq!(ask(front, &format!("GET {path}/a.css"), headers).status(), status);
        let line = line_with(&balancer, cause);
        assert_eq!(
            (&line["route"], &line["client"]),
            (&json!(path), &json!("127.0.0.1")),
            "{line}"
        );
    }
    assert_eq!(line_with(&balancer, "No such file")["path"], "/no/such/a.css");
    assert_eq!(balancer.times_logged("hidden.css"), 0);
}

#[test]
fn a_flood_from_one_upstream_is_counted_and_does_not_hide_another() {
    let [noisy, quiet, noisy_upstream, quiet_upstream] = [(); 4].map(|()| free_address());
    let config = pooled_listener("http", noisy)
        + &listener("http", quiet, &[quiet_upstream])
        + &unchecked_pool(&[noisy_upstream]);
    let mut balancer = start_with_json_log(&config);
    for _ in 0..25 {
        get(noisy, "/");
    }
    get(quiet, "/");
    balancer.process.signal(Signal::TERM);
    let log = balancer.process.finish().stderr;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let attempts = |upstream: SocketAddr| {
        let own = || lines.iter().filter(move |line| line["upstream"] == upstream.to_string());
        let written =
            own().filter(|line| line["message"].as_str().unwrap().starts_with("attempt failed"));
        let counts = own().filter(|line| line["kind"] == "connection_refused");
        (written.count() as u64, counts.map(|line| line["similar"].as_u64().unwrap()).sum::<u64>())
    };
    let (written, left_out) = attempts(noisy_upstream);
    assert!(left_out > 0 && written + left_out == 25, "{log}");
    assert_eq!(attempts(quiet_upstream), (1, 0));
}

#[test]
fn a_client_cannot_forge_a_line() {
    let front = free_address();
    let balancer = Balancer::start(&format!(
        "[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nfiles = '/no/such'"
    ));
    assert_eq!(get(front, "/a%0Aforged%1B[2J").status(), 404);
    balancer.await_log("forged");
    let log = balancer.process.stderr();
    assert!(!log.contains("\nforged") && !log.contains('\x1b'), "{log}");
}

#[test]
fn a_route_with_its_own_error_log_writes_there_at_that_level_and_nowhere_else() {
    let front = free_address();
    let balancer = Balancer::start(&format!(
        "[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nfiles = '/no/such'\n[[listener.route]]\npath = '/own'\n\
         error_log = ['own.log', {{ path = 'severe.log', level = 'error' }}]"
    ));
    get(front, "/own/a");
    get(front, "/other");
    let read = |name| fs::read_to_string(balancer.directory.path().join(name)).unwrap();
    until("the route's log has the line", || read("own.log").contains("/own/a"));
    balancer.await_log("/other");
    assert_eq!(
        (balancer.times_logged("/own/a"), read("own.log").lines().count(), read("severe.log")),
        (0, 1, String::new())
    );
}

#[test]
fn both_logs_go_to_syslog_with_their_priority_and_tag() {
    let (front, errors) = (free_address(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let launch = Launch::new();
    let path = launch.directory.path().join("log.sock");
    let access = UnixDatagram::bind(&path).unwrap();
    let _balancer = launch.start(&format!(
        "[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nfiles = '/no/such'\nerror_log.syslog = '{}'\n\
         access_log = {{ template = '$path', syslog = {{ server = 'unix:{}', facility = 'daemon', tag = 'web', hostname = false }} }}",
        errors.local_addr().unwrap(),
        path.display()
    ));
    get(front, "/a");
    let error = receive(&errors);
    assert!(
        error.starts_with("<188>") && error.contains(" evenkeel: ") && error.contains("/no/such/a"),
        "{error}"
    );
    let mut message = [0; 100];
    access.set_read_timeout(Some(PATIENCE)).unwrap();
    let length = access.recv(&mut message).unwrap();
    assert_eq!(
        (&message[..4], &message["<30>Dec 31 23:59:59".len()..length]),
        (&b"<30>"[..], &b" web: /a"[..])
    );
}

#[test]
fn the_main_error_log_can_go_to_syslog() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    let output = format!("syslog:server={},tag=lb", server.local_addr().unwrap());
    let listen = format!("tcp://{}", free_address());
    let upstream = free_address().to_string();
    let _process = Process::spawn(evenkeel().args([
        "run",
        "--log-output",
        &output,
        "--listen",
        &listen,
        "--upstream",
        &upstream,
    ]));
    until("a line says that it listens", || {
        let message = receive(&server);
        message.contains(" lb: ") && message.contains("listening")
    });
}

#[test]
fn the_level_changes_while_the_process_runs_and_only_with_the_token() {
    let (launch, front) = (Launch::new(), free_address());
    fs::write(launch.directory.path().join("token"), "0123456789abcdef").unwrap();
    let balancer = launch.start(&format!(
        "admin.token_file = 'token'\n[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nfiles = '/no/such'"
    ));
    let run = |arguments: &[&str]| Process::run(&mut balancer.command(arguments)).output();
    assert_eq!(ask(balancer.admin, "POST /log-level?level=error", "").status(), 401);
    assert_eq!(run(&["log-level"]), "info\n");
    assert_eq!(run(&["log-level", "error"]), "error (the configured level is info)\n");
    get(front, "/unseen");
    assert_eq!(run(&["log-level", "--reset"]), "info\n");
    get(front, "/seen");
    balancer.await_log("/no/such/seen");
    assert_eq!(balancer.times_logged("unseen"), 0);
    assert_eq!(balancer.times_logged("the log level to"), 2);
}

#[test]
fn a_tcp_upstream_that_resets_its_connection_is_logged_and_counted() {
    let upstream = TcpUpstream::scripted(|stream| {
        read_line(&stream);
        socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))
    });
    let front = free_address();
    let balancer = start_with_json_log(
        &(pooled_listener("tcp", front) + &unchecked_pool(&[upstream.address])),
    );
    let mut client = connect(front);
    client.write_all(b"hello\n").unwrap();
    let line = line_with(&balancer, "has reset the connection");
    assert_eq!(
        (&line["client"], &line["upstream"]),
        (&json!("127.0.0.1"), &json!(upstream.address))
    );
    assert_eq!(balancer.metric("evenkeel_upstream_errors_total{reason=\"connection_closed\"}"), 1);
}

#[test]
fn a_main_error_log_that_cannot_be_written_is_reported_on_stderr() {
    let (listen, upstream) = (format!("tcp://{}", free_address()), free_address().to_string());
    let output = ["run", "--log-output", "syslog:server=unix:/no/such/socket"];
    let process = Process::spawn(evenkeel().args(output).args([
        "--listen",
        &listen,
        "--upstream",
        &upstream,
    ]));
    until("stderr has a warning", || process.stderr().contains("cannot write the log to"));
}
