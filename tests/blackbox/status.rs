//! `evenkeel status` and `evenkeel probe`.

use rustix::process::Signal;

use crate::kit::*;

#[test]
fn the_table_is_aligned_has_trouble_first_and_is_coloured_only_on_demand() {
    let (upstream, dead, front) = (TcpUpstream::named("a"), free_address(), free_address());
    let balancer = Balancer::start(
        &(pool(&[upstream.address, dead])
            + "health.fall = 1"
            + &pooled_listener("tcp", front)
            + "name = 'db'"),
    );
    let reason = balancer.await_state(dead, "down");
    balancer
        .rejection_of(|| balancer.replace_file(balancer.preamble.clone() + "\x1b[31m nonsense"));
    let status = || balancer.command(&["status"]);

    let plain = Process::run(&mut status()).output();
    assert!(plain.contains("The last reload was rejected") && !plain.contains('\x1b'), "{plain}");
    let rows: Vec<_> = plain.lines().skip_while(|line| !line.starts_with("POOL")).collect();
    let cell = |row: usize, title| &rows[row][rows[0].find(title).unwrap()..];
    assert!(cell(1, "UPSTREAM").starts_with(&dead.to_string()), "{plain}");
    assert!(
        cell(1, "STATE").starts_with("down ") && cell(2, "STATE").starts_with("up "),
        "{plain}"
    );
    assert_eq!(cell(1, "REASON"), reason);
    assert!(rows[5].starts_with("db ") && rows[5].contains(&front.to_string()), "{plain}");

    let coloured = Process::run(status().env("CLICOLOR_FORCE", "1")).output();
    assert!(coloured.contains("\x1b[32mup"), "{coloured}");
}

#[test]
fn watching_shows_a_change_and_outlasts_the_balancer() {
    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let balancer = Balancer::start(
        &(pool(&[upstream.address]) + "health.interval = '50ms'" + &pooled_listener("tcp", front)),
    );
    let mut watch = Process::spawn(&mut balancer.command(&["status", "--watch"]));
    until("it shows up", || watch.stdout().contains(" up "));
    drop(upstream);
    until("it shows why", || watch.stdout().contains("connection refused"));
    let admin = balancer.admin.to_string();
    drop(balancer);
    until("it says that nobody answers", || watch.stdout().contains(&admin));
    assert!(watch.is_running());
}

#[test]
fn a_probe_follows_readiness_or_life() {
    let balancer = Balancer::start(
        &(listener("tcp", free_address(), &[free_address()]) + "[shutdown]\ndelay = '1h'"),
    );
    let admin = balancer.admin.to_string();
    let probes = || {
        [&[][..], &["--live"]].map(|flags| {
            Process::run(evenkeel().args(["probe", "--admin", &admin]).args(flags)).status.code()
        })
    };
    assert_eq!(probes(), [Some(0), Some(0)]);
    balancer.process.signal(Signal::TERM);
    until("only readiness fails", || probes() == [Some(1), Some(0)]);
    drop(balancer);
    assert_eq!(probes(), [Some(1), Some(1)]);
}
