//! Tests that need their own mount or network namespace.

use std::{fs, process::Command};

use crate::kit::*;

/// Returns a command that runs `script` in new namespaces, and then the binary with any arguments
/// that the caller adds.
fn after(namespaces: &str, script: &str) -> Command {
    let mut command = tool("unshare");
    let script = format!("{script} \"$0\" \"$@\"");
    command.args([
        "--map-root-user",
        namespaces,
        "sh",
        "-c",
        &script,
        env!("CARGO_BIN_EXE_evenkeel"),
    ]);
    command
}

#[test]
fn a_file_mounted_by_itself_draws_one_warning_and_still_follows_writes_in_place() {
    let ([a, b], front) = (["a", "b"].map(TcpUpstream::named), free_address());
    let outside = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    let mut launch = Launch::by(after("--mount", "mount --bind \"$OUTSIDE\" \"$3\" && exec"));
    launch.command.env("OUTSIDE", &outside);
    fs::write(&outside, launch.preamble() + &listener("tcp", front, &[a.address])).unwrap();
    let balancer = launch.start("");

    fs::write(&outside, balancer.preamble.clone() + &listener("tcp", front, &[b.address])).unwrap();
    balancer.await_generation(2);
    assert_eq!(greeting(front), "b");
    assert_eq!(balancer.times_logged_at_least_once("subPath"), 1);
    assert_eq!(
        Balancer::start(&listener("tcp", free_address(), &[a.address])).times_logged("subPath"),
        0
    );
}

#[test]
fn a_low_port_without_the_capability_names_both_cures() {
    let mut command = after("--net", "exec setpriv --bounding-set=-all --inh-caps=-all");
    let finished = Process::run(command.args([
        "run",
        "--listen",
        "udp://:53",
        "--upstream",
        "127.0.0.1:5353",
    ]));
    assert_eq!(finished.status.code(), Some(1));
    for part in ["UDP :53", "CAP_NET_BIND_SERVICE", "net.ipv4.ip_unprivileged_port_start"] {
        assert!(finished.stderr.contains(part), "{}", finished.stderr);
    }
}

#[test]
fn a_dns_listener_serves_a_public_client_only_once_it_is_allowed() {
    // Both addresses exist only in the namespace. If the listener serves a client at all, it
    // answers a zone transfer itself, with REFUSED, so the test needs no upstream.
    let script = r#"
        ip link set lo up && ip address add 192.0.2.1 dev lo && ip address add 10.0.0.1 dev lo || exit
        "$0" run -c lb.toml 2> log & trap "kill $!" EXIT
        await() { for _ in $(seq 600); do grep -q "$1" log && return; sleep 0.05; done; exit 1; }
        ask() { dig -r -b "$1" @127.0.0.1 +notcp +tries=1 +timeout="$2" +comments test IXFR=1 | grep -c REFUSED; }
        await generation=1; ask 10.0.0.1 20; ask 192.0.2.1 1; await 'until it is given `allow`'
        echo "allow = ['192.0.2.0/24']" >> lb.toml; await generation=2; ask 192.0.2.1 20; exit 0;
    "#;
    let directory = tempfile::tempdir().unwrap();
    fs::write(
        directory.path().join("lb.toml"),
        listener("dns", 53, &[([127, 0, 0, 1], 5353).into()]),
    )
    .unwrap();
    assert_eq!(Process::run(after("--net", script).current_dir(&directory)).output(), "1\n0\n1\n");
}

/// Runs the calling test again in a network namespace that `script` has set up. Returns true in
/// that inner run, and false in the outer one.
pub fn is_inside(test: &str, script: &str) -> bool {
    if std::env::var_os("INSIDE_NAMESPACE").is_some() {
        return true;
    }
    let script = format!("ip link set lo up && {script} && exec \"$0\" --exact {test}");
    let mut command = tool("unshare");
    command
        .args(["--map-root-user", "--net", "sh", "-c", &script])
        .arg(std::env::current_exe().unwrap());
    let finished = command.env("INSIDE_NAMESPACE", "1").output().unwrap();
    let report = String::from_utf8_lossy(&finished.stdout);
    assert!(report.contains("1 passed"), "{report}{}", String::from_utf8_lossy(&finished.stderr));
    false
}

#[test]
fn running_out_of_ports_is_our_own_fault_and_ends_when_they_are_free() {
    // Turn off TIME_WAIT, so that the test's own requests to the admin listener use up no ports.
    let script = "echo 40000 40199 > /proc/sys/net/ipv4/ip_local_port_range && echo 0 > /proc/sys/net/ipv4/tcp_max_tw_buckets";
    if !is_inside(
        "namespaces::running_out_of_ports_is_our_own_fault_and_ends_when_they_are_free",
        script,
    ) {
        return;
    }
    let (web, raw, [http, tcp]) =
        (HttpUpstream::named("a"), TcpUpstream::named("a"), [(); 2].map(|()| free_address()));
    // Setting `source_address` must not reduce the number of usable ports.
    let keys =
        "source_address = '127.0.0.1'\nhealth = { interval = '50ms', timeout = '20s', fall = 1 }";
    let balancer = Balancer::start(
        &(pool(&[raw.address])
            + keys
            + &pooled_listener("tcp", tcp.port())
            + &listener("http", http, &[web.address])),
    );
    let mut client = HttpClient::connect(http);
    (0..20_000).for_each(|_| assert_eq!(client.get("/").text(), "a"));
    assert_eq!(web.connections(), 1);

    // The clients connect to two addresses, so they can open twice as many connections as the
    // balancer can.
    let held: Vec<_> = (0..300_u16)
        .map(|number| {
            let stream = connect(([127, 0, 1, u8::from(number % 2 == 0) + 1], tcp.port()).into());
            (read_line(&stream), stream)
        })
        .collect();
    let served = held.iter().filter(|(name, _)| name == "a").count() as u64;
    assert!((190..=200).contains(&served), "{served}");
    balancer.await_log("out of local resources");
    assert_eq!((balancer.drops("local_limit"), balancer.drops("no_upstream")), (300 - served, 0));
    drop(held);
    until("service resumes", || greeting(tcp) == "a");
    assert_eq!(
        (
            balancer.times_logged("upstream is down"),
            balancer.metric("evenkeel_upstream_failures_total")
        ),
        (0, 0)
    );
}

/// Runs the Python `script` beside a UDP listener that has `keys`, in a namespace with only `count`
/// ephemeral ports. Returns the script's output.
fn with_source_ports(count: u16, keys: &str, script: &str) -> String {
    let last = 40_000 + count - 1;
    let shell = format!(
        r#"
        ip link set lo up && echo 40000 {last} > /proc/sys/net/ipv4/ip_local_port_range || exit
        "$0" run -c lb.toml 2> log & trap "kill $!" EXIT
        for _ in $(seq 600); do grep -q generation=1 log && break; sleep 0.05; done
        python3 clients.py; exit;
    "#
    );
    let helpers = r#"
import itertools, socket, time
ports = itertools.count(5301)
def bound(port=None):
    new = socket.socket(type=socket.SOCK_DGRAM)
    new.bind(("127.0.0.1", port or next(ports)))
    new.settimeout(30)
    return new
upstream = bound()
def ask(client):
    client.sendto(b"?", ("127.0.0.1", 5300))
    return upstream.recvfrom(99)[1]
def exchange():
    client = bound()
    source = ask(client)
    upstream.sendto(b"!", source)
    assert client.recv(99) == b"!"
    return source
"#;
    let directory = tempfile::tempdir().unwrap();
    let config = listener("udp", "127.0.0.1:5300", &[([127, 0, 0, 1], 5301).into()]);
    fs::write(directory.path().join("lb.toml"), format!("workers = 1{config}{keys}")).unwrap();
    fs::write(directory.path().join("clients.py"), [helpers, script].concat()).unwrap();
    Process::run(after("--net", &shell).current_dir(&directory)).output()
}

#[test]
fn with_few_source_ports_answered_flows_go_on_and_no_late_reply_goes_astray() {
    let script = r"
sources = [exchange() for _ in range(40)]
waiting = bound()
start = time.monotonic()
reserved = ask(waiting)
later = [exchange() for _ in range(20)]
again = ask(waiting)
# On a machine that stalls, the reservation may have run out.
if time.monotonic() < start + 2:
    assert reserved not in later and again == reserved
print(len(sources + later))
";
    assert_eq!(with_source_ports(8, "max_flows = 2", script), "60\n");
}

#[test]
fn a_new_client_gets_the_last_free_source_port_though_all_older_ones_are_in_use() {
    let script = r"
newest = [exchange() for _ in range(300)][-1]
others = [bound(port) for port in range(40000, 40200) if port != newest[1]]
print(exchange() == newest)
";
    assert_eq!(with_source_ports(200, "replies = 1", script), "True\n");
}
