//! Both logs: what they say, and that traffic never waits for them.

use std::{fs, io::Write, net::SocketAddr, os::unix::fs::OpenOptionsExt, path::Path};

use rustix::{
    fs::{CWD, Mode, mkfifoat},
    process::Signal,
};
use serde_json::{Value, json};

use crate::{http::in_front_of, kit::*};

#[track_caller]
fn await_lines(balancer: &Balancer, count: usize) -> Vec<String> {
    until("the lines are written", || balancer.process.stdout().lines().count() >= count);
    balancer.process.stdout().lines().map(str::to_owned).collect()
}

#[track_caller]
fn assert_holds(line: &str, expected: &Value) {
    let entry: Value = serde_json::from_str(line).unwrap();
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&entry[key], value, "{key} in {line}");
    }
}

const AWKWARD: &[u8] =
    b"POST /a?b HTTP/1.1\r\nHost: h\r\nUser-Agent: \"\\\t\xc3\xa9\r\nContent-Length: 2\r\n\r\nhi";

#[test]
fn a_request_is_one_line_in_which_the_clients_text_stays_text() {
    let upstream = HttpUpstream::named("abc");
    let (balancer, front) = in_front_of(upstream.address, "access_log = 'combined'");
    HttpClient::connect(front).request(AWKWARD);
    let line = &await_lines(&balancer, 1)[0];
    assert!(line.starts_with("127.0.0.1 - - ["), "{line}");
    assert!(
        line.ends_with(r#" +0000] "POST /a?b HTTP/1.1" 200 3 "-" "\x22\x5C\x09\xC3\xA9""#),
        "{line}"
    );

    balancer.reload(&(listener("http", front, &[upstream.address]) + "access_log = 'json'"));
    HttpClient::connect(front).request(AWKWARD);
    let expected = json!({
        "method": "POST", "target": "/a?b", "host": "h", "status": 200, "user_agent": "\"\\\té",
        "bytes_received": 2, "bytes_sent": 3, "upstream": upstream.address, "client": "127.0.0.1",
    });
    assert_holds(&await_lines(&balancer, 2)[1], &expected);
}

#[test]
fn a_client_that_leaves_or_talks_nonsense_is_logged_too() {
    let (upstream, _release) = HttpUpstream::gated(Vec::new());
    let (balancer, front) = in_front_of(upstream.address, "access_log = 'json'");
    let mut client = HttpClient::connect(front);
    client.write("GET / HTTP/1.1\r\nHost: x\r\n\r\n");
    until("the request is in flight", || upstream.requests() == 1);
    drop(client);
    assert_holds(&await_lines(&balancer, 1)[0], &json!({ "status": 499 }));
    assert_eq!(balancer.metric("evenkeel_listener_abandoned_requests_total"), 1);
    HttpClient::connect(front).request("\x01\r\n\r\n");
    assert_holds(&await_lines(&balancer, 2)[1], &json!({ "status": 400, "upstream": null }));
}

#[test]
fn connections_flows_and_queries_each_have_a_line_by_the_time_of_the_exit() {
    let (stream, echo) = (TcpUpstream::named("a"), UdpUpstream::named("abc"));
    let (names, clock) =
        (dns::DnsUpstream::named("a"), ntp::NtpUpstream::new(ntp::Clock::good("a")));
    let upstreams = [
        ("tcp", stream.address),
        ("udp", echo.address),
        ("dns", names.address),
        ("ntp", clock.address),
    ];
    let fronts = [(); 4].map(|()| free_address());
    let listeners = [0, 1, 2, 3].map(|index| {
        listener(upstreams[index].0, fronts[index], &[upstreams[index].1]) + "access_log = 'json'"
    });
    let mut balancer = Balancer::start(&listeners.concat());
    let mut client = connect(fronts[0]);
    client.write_all(b"hello\n").unwrap();
    assert_eq!([read_line(&client), read_line(&client)], ["a", "hello"]);
    drop(client);
    let [flow, asking, polling] = [1, 2, 3].map(|index| UdpClient::to(fronts[index]));
    let _answers = [flow.ask(), flow.ask(), dns::ask(&asking, "x.test"), ntp::poll(&polling)];

    balancer.process.signal(Signal::TERM);
    let log = balancer.process.finish().output();
    assert_eq!(log.lines().count(), 4, "{log}");
    for ((protocol, upstream), expected) in upstreams.into_iter().zip([
        json!({ "outcome": "ok", "bytes_received": 6, "bytes_sent": 8 }),
        json!({ "outcome": "ok", "bytes_received": 2, "bytes_sent": 6 }),
        json!({ "outcome": "NOERROR", "name": "x.test.", "type": "A" }),
        json!({ "outcome": "ok", "bytes_received": 48, "bytes_sent": 48 }),
    ]) {
        let line = log.lines().find(|line| line.contains(&format!(r#""protocol":"{protocol}""#)));
        assert_holds(line.unwrap(), &expected);
        assert_holds(line.unwrap(), &json!({ "upstream": upstream }));
    }
}

#[test]
fn work_that_is_cut_short_says_why() {
    let (upstream, [tcp, brief, dns]) = (TcpUpstream::named("a"), [(); 3].map(|()| free_address()));
    let (names, asked) = UdpUpstream::holding();
    let config = [
        listener("tcp", tcp, &[upstream.address]),
        listener("tcp", brief, &[upstream.address]) + "idle_timeout = '200ms'\n",
        pool(&[names.address])
            + "health.check = 'none'"
            + &pooled_listener("dns", dns)
            + "response_timeout = '1m'\n",
    ];
    let mut balancer = Balancer::start(
        &(config.map(|part| part + "access_log = 'json'").concat() + "\n[shutdown]\nidle = '10ms'"),
    );
    let [rude, held] = [tcp; 2].map(connect);
    assert_eq!([&rude, &held].map(read_line), ["a"; 2]);
    socket2::SockRef::from(&rude).set_linger(Some(std::time::Duration::ZERO)).unwrap();
    drop(rude);
    await_lines(&balancer, 1);
    let _idle = connect(brief);
    await_lines(&balancer, 2);
    UdpClient::to(dns).send(&dns::query(1, "x.test", dns::A));
    asked.recv_timeout(PATIENCE).unwrap();

    balancer.process.signal(Signal::TERM);
    let log = balancer.process.finish().output();
    let entries = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let mut outcomes: Vec<_> =
        entries.map(|entry| entry["outcome"].as_str().unwrap().to_owned()).collect();
    outcomes[2..].sort();
    assert_eq!(outcomes, ["reset", "idle", "shutdown", "unanswered"]);
}

#[test]
fn a_file_is_appended_to_and_opened_anew_on_usr1() {
    let (upstream, launch, front) = (HttpUpstream::named("a"), Launch::new(), free_address());
    let [current, rotated] =
        ["web.log", "web.log.1"].map(|name| launch.directory.path().join(name));
    fs::write(&current, "before\n").unwrap();
    let keys = "access_log = { format = 'combined', path = 'web.log' }";
    let balancer = launch.start(&(listener("http", front, &[upstream.address]) + keys));
    let lines = |path| fs::read_to_string(path).unwrap_or_default().lines().count();
    get(front, "/");
    until("the line is written", || lines(&current) == 2);
    fs::rename(&current, &rotated).unwrap();
    balancer.process.signal(Signal::USR1);
    until("there is a new file", || current.exists());
    get(front, "/");
    until("the line is written", || lines(&current) == 1);
    assert_eq!((lines(&rotated), balancer.process.stdout()), (2, String::new()));
}

#[test]
fn hup_reopens_a_file_whether_the_config_is_unchanged_changed_or_rejected() {
    let (upstream, mut launch, front) = (HttpUpstream::named("a"), Launch::new(), free_address());
    launch.command.arg("--no-watch");
    let log = launch.directory.path().join("web.log");
    let config = listener("http", front, &[upstream.address]) + "access_log.path = 'web.log'\n";
    let balancer = launch.start(&config);
    for addition in ["", "idle_timeout = '9s'", "bogus = 1"] {
        balancer.replace_file(balancer.preamble.clone() + &config + addition);
        fs::rename(&log, log.with_extension("old")).unwrap();
        balancer.hang_up();
        until("there is a new file", || log.exists());
        get(front, "/");
        until("the line is written", || fs::read_to_string(&log).unwrap().lines().count() == 1);
    }
}

fn send_long_requests(front: SocketAddr, count: usize) {
    let (mut client, target) = (HttpClient::connect(front), "/a".repeat(4000));
    assert!((0..count).all(|_| client.get(&target).status() == 200));
}

#[test]
fn a_reader_that_stalls_costs_lines_that_are_counted_and_never_traffic() {
    let (upstream, front, directory) =
        (HttpUpstream::named("a"), free_address(), tempfile::tempdir().unwrap());
    let mut launch = Launch::by_shell("mkfifo pipe && exec", "1<> pipe");
    launch.command.current_dir(&directory);
    let mut balancer =
        launch.start(&(listener("http", front, &[upstream.address]) + "access_log = 'json'"));
    send_long_requests(front, 600);
    let dropped = || balancer.metric(DROPPED_LINES);
    assert!(dropped() > 100, "{}", dropped());

    // Once it reads again, each line has been either written or counted.
    let (pipe, dropped) = (fs::File::open(directory.path().join("pipe")).unwrap(), dropped());
    balancer.process.signal(Signal::TERM);
    let written = std::io::read_to_string(pipe).unwrap().lines().count() as u64;
    // The last line may have been dropped after the count was read.
    assert!((599..=600).contains(&(written + dropped)), "{written} + {dropped}");
    assert!(balancer.process.finish().status.success());
}

/// Makes a named pipe, and returns a reader that keeps it open.
fn named_pipe(path: &Path) -> fs::File {
    mkfifoat(CWD, path, Mode::RWXU).unwrap();
    fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).unwrap()
}

fn logged_listener(front: SocketAddr, upstream: &HttpUpstream, path: &str) -> String {
    listener("http", front, &[upstream.address]) + &format!("access_log.path = '{path}'\n")
}

const DROPPED_LINES: &str = r#"evenkeel_log_lines_dropped_total{log="access"}"#;

#[test]
fn a_pipe_that_nobody_reads_costs_no_lines_of_another_log_and_goes_on_when_it_is_read() {
    let upstream = HttpUpstream::named("a");
    let launch = Launch::new();
    let [pipe, file] = ["pipe", "file"].map(|name| launch.directory.path().join(name));
    let _idle_reader = named_pipe(&pipe);
    let [to_pipe, to_file] = [(); 2].map(|()| free_address());
    let mut balancer = launch.start(
        &(logged_listener(to_pipe, &upstream, "pipe")
            + &logged_listener(to_file, &upstream, "file")),
    );
    send_long_requests(to_pipe, 600);
    assert!(balancer.metric(DROPPED_LINES) > 100);

    send_long_requests(to_file, 600);
    until("the file has every line", || fs::read_to_string(&file).unwrap().lines().count() == 600);

    let dropped = balancer.metric(DROPPED_LINES);
    let reader = fs::File::open(pipe).unwrap();
    balancer.process.signal(Signal::TERM);
    let written = std::io::read_to_string(reader).unwrap();
    assert_eq!(written.lines().count() as u64 + dropped, 600);
    assert!(written.lines().all(|line| line.matches("/a").count() == 4000));
    assert!(balancer.process.finish().status.success());
}

#[test]
fn a_stalled_pipe_that_a_reload_removes_is_closed_and_its_lines_are_counted() {
    let upstream = HttpUpstream::named("a");
    let launch = Launch::new();
    let reader = named_pipe(&launch.directory.path().join("pipe"));
    let front = free_address();
    let balancer = launch.start(&logged_listener(front, &upstream, "pipe"));
    send_long_requests(front, 50);
    balancer.reload(&listener("http", front, &[upstream.address]));
    let is_open = || balancer.process.descriptors().iter().any(|target| target.ends_with("/pipe"));
    until("the pipe is closed", || !is_open());
    let written = std::io::read_to_string(reader).unwrap().matches('\n').count() as u64;
    assert_eq!(written + balancer.metric(DROPPED_LINES), 50);
}

#[test]
fn many_files_share_one_thread_and_each_has_its_own_line_by_the_time_of_the_exit() {
    let front = free_address();
    let logs = tempfile::tempdir().unwrap();
    let log = |number: usize| logs.path().join(format!("{number}.log"));
    let server = |number| {
        let path = log(number).display().to_string();
        format!(
            "server {{ listen {front}; server_name h{number}; access_log {path}; return 204; }}"
        )
    };
    let servers: String = (0..200).map(server).collect();
    let mut balancer = Launch::new()
        .start_nginx_conf(&format!("worker_processes 2;\nevents {{}} http {{ {servers} }}"));
    let threads = balancer.process.memory_kib("Threads:");
    assert!(threads < 20, "{threads}");

    let mut client = HttpClient::connect(front);
    for number in 0..200 {
        let response = client.request(format!("GET /{number} HTTP/1.1\r\nHost: h{number}\r\n\r\n"));
        assert_eq!(response.status(), 204);
    }
    balancer.process.signal(Signal::TERM);
    assert!(balancer.process.finish().status.success());
    for number in 0..200 {
        let text = fs::read_to_string(log(number)).unwrap();
        assert_eq!(text.lines().count(), 1, "{text}");
        assert!(text.contains(&format!("GET /{number} ")), "{text}");
    }
}

#[test]
fn a_full_disk_costs_lines_that_are_counted_and_never_traffic_or_the_exit() {
    let upstream = HttpUpstream::named("a");
    let (mut balancer, front) =
        in_front_of(upstream.address, "access_log = { format = 'json', path = '/dev/full' }");
    send_long_requests(front, 20);
    until("all are counted", || balancer.metric("evenkeel_log_lines_dropped_total") == 20);
    balancer.process.signal(Signal::TERM);
    assert!(balancer.process.finish().status.success());
}

#[test]
fn the_log_as_json_has_an_object_on_each_line() {
    let (mut launch, front, dead) =
        (Launch { workers: 1, ..Launch::new() }, free_address(), free_address());
    launch.command.args(["--log-format", "json"]);
    let mut balancer = launch.start(&listener("http", front, &[dead]));
    assert!((0..20).all(|_| get(front, "/").status() == 502));
    balancer.process.signal(Signal::TERM);
    let log = balancer.process.finish().stderr;
    let entries: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let down = entries.iter().find(|entry| entry["message"] == "upstream is down").unwrap();
    assert_eq!((&down["level"], &down["upstream"]), (&json!("WARN"), &json!(dead)));
}
