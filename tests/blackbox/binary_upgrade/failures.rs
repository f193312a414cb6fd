//! When an upgrade fails, the old process says why and loses nothing.

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};

use super::Services;
use crate::kit::*;

/// Lines of a script that stands in for the new process.
const GREET: &str = "echo 'evenkeel handover 1' >&0";
const SAY_READY: &str = r#"printf '\0\0\0\045\0\0\0\0{"Ready":{"pid":0,"socket_files":[]}}' >&0"#;
const AWAIT_STATE: &str = "while read -r -d '{' text && [[ $text != *State* ]]; do :; done";

/// Calls `fail` under load, and then shows that a good upgrade still works.
fn survives(variables: &[(&str, &str)], fail: impl FnOnce(&Upgradable)) {
    let services = Services::new();
    let mut running = Upgradable::start_with(&services.config(), |launch| {
        launch.command.envs(variables.iter().copied());
    });
    let load = services.load();
    fail(&running);
    load.await_more(5);
    assert_eq!(get(running.balancer.admin, "/readyz").status(), 200);
    if variables.is_empty() {
        running.binary.restore();
        running.balancer.replace_file(running.balancer.preamble.clone() + &services.config());
        running.upgrade();
        running.await_old_processes();
    }
    load.finish();
}

#[track_caller]
fn assert_fails_with(running: &Upgradable, expected: &str) {
    let reason = running.fail_to_upgrade();
    assert!(reason.contains(expected), "{reason}");
}

#[test]
fn a_binary_that_is_missing_or_is_not_evenkeel() {
    survives(&[], |running| {
        running.binary.remove();
        let path = running.binary.path();
        assert_fails_with(running, &format!("cannot start {}: No such file", path.display()));
        std::fs::write(&path, "").unwrap();
        assert_fails_with(running, "Permission denied");
        for (script, reason) in [
            ("exit 3", "has ended with exit status: 3"),
            ("echo hello >&0; exec sleep 60", "does not speak evenkeel's handover protocol"),
            (&format!("{GREET}; echo 12345678 >&0; exec sleep 60"), "larger than 256 MiB"),
            (&format!(r"{GREET}; printf '\0\0\0\1\0\0\0\0?' >&0; exec sleep 60"), "not valid"),
        ] {
            running.binary.replace_with_script(script);
            assert_fails_with(running, reason);
        }
    });
}

#[test]
fn another_version_of_the_handover_format_is_refused_by_either_process() {
    survives(&[], |running| {
        running.binary.replace_with_script("echo 'evenkeel handover 99' >&0; exec sleep 60");
        assert_fails_with(
            running,
            "version 99 of the handover format, and this process has version 1",
        );
        running
            .binary
            .replace_with_script(&format!("EVENKEEL_HANDOVER=98 exec {REAL_BINARY} \"$@\""));
        assert_fails_with(running, "the old process: it has version 98 of the handover format");
    });
}

#[test]
fn a_config_that_is_invalid_cannot_be_bound_or_changes_the_user() {
    survives(&[], |running| {
        let taken = TcpUpstream::named("a");
        let in_use = listener("tcp", taken.address, &[free_address()]);
        for (config, reason) in [
            ("wokers = 1".to_owned(), "wokers"),
            (in_use.clone(), "the address is already in use"),
            (format!("user = 'nobody'\n{in_use}"), "a change to `user` needs a restart"),
        ] {
            running.balancer.replace_file(config);
            assert_fails_with(running, reason);
        }
    });
}

#[test]
fn a_new_process_that_crashes_before_it_is_ready_or_during_the_handover() {
    survives(&[], |running| {
        for script in [
            format!("{GREET}; kill -KILL $$"),
            format!("{GREET}; {SAY_READY}; head -c 1 >/dev/null; kill -KILL $$"),
            format!("{GREET}; {SAY_READY}; {AWAIT_STATE}; kill -KILL $$"),
        ] {
            running.binary.replace_with_script(&script);
            assert_fails_with(running, "has ended with signal: 9");
        }
    });
}

#[test]
fn a_new_process_that_hangs_before_it_is_ready_is_killed() {
    survives(&[("EVENKEEL_UPGRADE_TIMEOUT", "2s")], |running| {
        running.binary.replace_with_script("exec sleep 60");
        let process = running.begin_upgrade();
        running.balancer.await_log("the new process was not ready within 2s, and has been killed");
        process.await_exit();
    });
}

#[test]
fn a_new_process_that_hangs_during_the_handover_is_killed_and_the_flows_go_on() {
    survives(&[], |running| {
        running.binary.replace_with_script(&format!("{GREET}; {SAY_READY}; exec sleep 60"));
        let process = running.begin_upgrade();
        running.balancer.await_log("it has stopped answering during the handover");
        process.await_exit();
    });
}

#[test]
fn an_upgrade_fails_if_the_old_process_has_no_second_descriptor_for_each_socket() {
    let fronts: Vec<_> = (0..40).map(|_| free_address()).collect();
    let responding =
        |front| format!("[[listener]]\nprotocol = 'http'\nlisten = '{front}'\nrespond = 200\n");
    let mut running = Upgradable::start(&fronts.iter().map(responding).collect::<String>());
    let pid = Pid::from_raw(running.balancer.process.id().cast_signed());
    let current = Some(running.balancer.process.descriptors().len() as u64 + 20);
    let lowered = Rlimit { current, ..getrlimit(Resource::Nofile) };
    let original = prlimit(pid, Resource::Nofile, lowered).unwrap();
    assert_fails_with(&running, "open files");

    prlimit(pid, Resource::Nofile, original).unwrap();
    assert_eq!(get(fronts[0], "/").status(), 200);
    running.upgrade();
}

#[test]
fn a_timeout_that_is_no_duration() {
    survives(&[("EVENKEEL_UPGRADE_TIMEOUT", "soon")], |running| {
        assert_fails_with(running, "EVENKEEL_UPGRADE_TIMEOUT is not a duration");
    });
}

#[test]
fn a_second_usr2_during_an_upgrade_is_refused() {
    let services = Services::new();
    let mut running = Upgradable::start(&services.config());
    running.binary.replace_with_gate("evenkeel");
    let process = running.begin_upgrade();
    running.signal(Signal::USR2);
    running.balancer.await_log("USR2 is refused, because an upgrade is under way");
    running.binary.open_gate();
    running.await_upgrade(process);
    running.await_old_processes();
    assert_eq!(running.balancer.times_logged("started the new process"), 1);
    assert_eq!(get(services.web, "/").text(), "a");
}

#[test]
fn a_stop_signal_during_an_upgrade_ends_both_processes() {
    let services = Services::new();
    let mut running = Upgradable::start(&services.config());
    running.binary.replace_with_gate("evenkeel");
    let process = running.begin_upgrade();
    running.signal(Signal::TERM);
    process.await_exit();
    assert!(running.balancer.process.await_exit().success());
    assert!(is_refused(services.web));
}

#[test]
fn the_variable_of_an_upgrade_is_refused_from_anyone_else() {
    let finished = Process::run(evenkeel().env("EVENKEEL_HANDOVER", "1").arg("run"));
    assert_eq!(finished.status.code(), Some(1));
    assert!(finished.stderr.contains("only an upgrade may set it"), "{}", finished.stderr);
}

#[test]
fn a_stop_signal_to_the_new_process_before_it_is_ready_ends_only_that_process() {
    let (upstream, _release) = HttpUpstream::gated(response(200, ""));
    survives(&[], |running| {
        let config = pooled_listener("http", free_address())
            + &pool(&[upstream.address])
            + "health = { check = 'http', mandatory = true, timeout = '1m' }";
        running.balancer.replace_file(running.balancer.preamble.clone() + &config);
        let process = running.begin_upgrade();
        until("the check is under way", || upstream.requests() == 1);
        process.signal(Signal::TERM);
        running.balancer.await_log("the upgrade has failed");
        process.await_exit();
    });
}

#[test]
fn a_name_that_resolves_only_for_the_old_process() {
    let (names, upstream, front) = (NameServer::new(), TcpUpstream::named("a"), free_address());
    names.point("db.test", &[upstream.address.ip()]);
    let port = upstream.address.port();
    let listener = format!(
        "[[listener]]\nprotocol = 'tcp'\nlisten = '{front}'\nupstreams = ['db.test:{port}']\n"
    );
    let running = Upgradable::start(&(listener + &names.config()));
    assert_eq!(greeting(front), "a");
    names.fail_for("db.test");
    assert_fails_with(&running, "for which the old process has addresses");
    assert_eq!(greeting(front), "a");
}

#[test]
fn a_hup_to_the_old_process_while_it_drains_reaches_the_new_one() {
    let ([a, b], front) = (["a", "b"].map(TcpUpstream::named), free_address());
    let config =
        |upstream| listener("tcp", front, &[upstream]) + "[shutdown]\nidle = '1m'\ntimeout = '1m'";
    let mut running = Upgradable::start(&config(a.address));
    let open = connect(front);
    assert_eq!(read_line(&open), "a");
    running.upgrade();
    running.balancer.replace_file(running.balancer.preamble.clone() + &config(b.address));
    running.balancer.process.signal(Signal::HUP);
    until("the new process has reloaded", || greeting(front) == "b");
}
