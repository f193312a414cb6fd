//! What only a mount or network namespace of our own can show.

use std::{fs, process::Command};

use crate::kit::*;

/// Runs `script` in new namespaces, and then the binary with the arguments that are added.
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
    assert_eq!(balancer.times_logged("subPath"), 1);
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
    // Both addresses exist only in the namespace. The listener answers a transfer by itself, with
    // REFUSED, if it serves the client at all; so no upstream is needed.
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
