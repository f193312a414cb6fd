use std::{fs, net::SocketAddr};

use rustix::process::Signal;

use crate::kit::*;

fn with_file(command: &str, content: impl AsRef<[u8]>) -> Finished {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("lb.toml"), content).unwrap();
    Process::run(evenkeel().args([command, "-c", "lb.toml"]).current_dir(&directory))
}

#[test]
fn a_bad_config_exits_1_with_every_error_its_line_and_a_hint() {
    let config =
        "[[listener]]\nprotocol = \"tcp\"\nlisten = \":80\"\nupstreems = []\nidle_timeout = 30\n";
    let expected = "\
error: unknown key `upstreems`; did you mean `upstreams`?
 --> lb.toml:4:1
  |
4 | upstreems = []
  | ^^^^^^^^^

error: expected a duration with a unit, such as \"250ms\", \"2s\", \"5m\" or \"1h\"
 --> lb.toml:5:16
  |
5 | idle_timeout = 30
  |                ^^
";
    for command in ["check", "run"] {
        let finished = with_file(command, config);
        assert_eq!((finished.status.code(), finished.stdout.as_str()), (Some(1), ""));
        assert_eq!(finished.stderr, expected);
    }
}

#[test]
fn check_binds_nothing_and_dials_nothing() {
    let taken = std::net::TcpListener::bind(free_address()).unwrap();
    let address = taken.local_addr().unwrap();
    assert_eq!(
        with_file(
            "check",
            listener("tcp", address, &[free_address()])
                + &listener("tcp", free_address(), &[address])
        )
        .output(),
        "lb.toml: ok (2 listeners, 2 pools)\n"
    );
    taken.set_nonblocking(true).unwrap();
    assert!(taken.accept().is_err());
}

#[test]
fn files_that_are_not_config_text_are_named_for_what_they_are() {
    let utf16: Vec<_> = "\u{feff}workers = 1".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(with_file("check", utf16).stderr.contains("UTF-16"));
    for (path, cause) in [
        ("/dev/zero", "larger than 16 MiB"),
        ("/", "Is a directory"),
        ("/no/such.toml", "/no/such.toml: cannot read"),
    ] {
        let finished = Process::run(evenkeel().args(["check", "-c", path]));
        assert!(
            finished.status.code() == Some(1) && finished.stderr.contains(cause),
            "{finished:?}"
        );
    }
}

#[test]
fn a_file_as_people_save_it_just_works() {
    let (upstream, port, mut launch) = (TcpUpstream::named("a"), free_port(), Launch::new());
    let config = format!(
        "[[listener]]\nprotocol = \"TCP\"\n\tlisten = {port}\nupstreams = [\" ${{HOST}}:${{UNSET:-{}}} \"]\n",
        upstream.address.port()
    );
    fs::write(
        launch.path(),
        format!("\u{feff}{}{config}", launch.preamble()).replace('\n', "\r\n"),
    )
    .unwrap();
    launch.command.env("HOST", "127.0.0.1").env_remove("UNSET");
    let _balancer = launch.start_on_existing_file();
    assert_eq!(greeting(([127, 0, 0, 1], port).into()), "a");
}

#[test]
fn the_config_can_be_named_by_the_environment() {
    let finished = Process::run(evenkeel().arg("run").env("EVENKEEL_CONFIG", "/no/such.toml"));
    assert!(finished.stderr.contains("/no/such.toml"), "{finished:?}");
}

#[test]
fn a_wrong_call_exits_2() {
    for call in [
        "",
        "walk",
        "run --listen tcp://:80",
        "run --listen :80 --upstream a:1",
        "run --listen smtp://:80 --upstream a:1",
        "run --listen tcp://:80 --upstream a",
        "run --listen tcp://:80 --upstream a:1 -c x.toml",
        "run --upstream a:1 -c x.toml",
    ] {
        assert_eq!(
            Process::run(evenkeel().args(call.split_whitespace())).status.code(),
            Some(2),
            "{call}"
        );
    }
}

#[test]
fn one_listener_needs_no_file() {
    let (a, b, front) = (HttpUpstream::named("a"), HttpUpstream::named("b"), free_address());
    let call =
        format!("run --listen http://{front} --upstream {} --upstream {}", a.address, b.address);
    let process = Process::spawn(evenkeel().args(call.split(' ')));
    until("it listens", || process.stderr().contains("config applied"));
    process.signal(Signal::HUP);
    assert_eq!([get(front, "/").text(), get(front, "/").text()], ["a", "b"]);
}

#[test]
fn the_demo_does_what_it_prints() {
    let mut demo = Process::spawn(evenkeel().arg("demo"));
    until("the demo has started", || demo.stdout().contains("Ctrl-C"));
    let text = demo.stdout();
    let word_ending = |end: &str| {
        text.split_whitespace()
            .map(|word| word.trim_matches('\''))
            .find(|word| word.ends_with(end))
            .unwrap()
    };
    let address = |path: &str| {
        word_ending(path)["http://".len()..]
            .strip_suffix(path)
            .unwrap()
            .parse::<SocketAddr>()
            .unwrap()
    };
    let (front, b) = (address("/[1-4]"), address("/fail"));
    let two = || get(front, "/").text() + &get(front, "/").text();
    assert_eq!(two(), "hello from a\nhello from b\n");
    get(b, "/fail");
    until("b is out", || two() == "hello from a\nhello from a\n");

    let echo_port: u16 = text
        .lines()
        .find(|line| line.contains(" -u "))
        .unwrap()
        .rsplit(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(UdpClient::to(([127, 0, 0, 1], echo_port).into()).ask(), "a heard: ?");
    assert_eq!(get(address("/status"), "/status").status(), 200);

    let file = std::path::Path::new(word_ending("evenkeel.toml"));
    assert!(file.exists());
    demo.signal(Signal::INT);
    assert_eq!(demo.finish().status.code(), Some(0));
    assert!(!file.exists());
}
