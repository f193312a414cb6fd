//! nginx's procedure for an upgrade: USR2, WINCH and QUIT, and its rollback.

use std::{fs, os::unix::process::CommandExt, path::PathBuf};

use rustix::process::Signal;
use tempfile::TempDir;

use super::{Flows, Services, state::count_files};
use crate::kit::*;

/// A daemon that was started as `nginx`. It answers HTTP requests with the word in its config.
struct Daemon {
    old: Descendant,
    home: Home,
}

struct Home {
    directory: TempDir,
    binary: Binary,
    services: Services,
}

impl Home {
    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn write(&self, inside: &str) {
        let Services { web, udp, udp_upstream, .. } = &self.services;
        let config = format!(
            "pid run.pid; error_log error.log info; worker_processes 2;\n\
             http {{ access_log off; proxy_cache_path cache keys_zone=pages:1m;\n\
             server {{ listen {web}; {inside} }} }}\n\
             stream {{ server {{ listen {udp} udp; proxy_pass {}; }} }}",
            udp_upstream.address
        );
        fs::write(self.path("draft"), config).unwrap();
        fs::rename(self.path("draft"), self.path("nginx.conf")).unwrap();
    }

    fn pid(&self, file: &str) -> Option<u32> {
        fs::read_to_string(self.path(file)).ok()?.trim().parse().ok()
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("error.log")).unwrap_or_default()
    }

    #[track_caller]
    fn await_log(&self, text: &str) {
        until(&format!("the log says {text:?}"), || self.log().contains(text));
    }

    /// Returns the different answers to many new connections.
    fn answers(&self) -> Vec<String> {
        let mut answers: Vec<_> = (0..32).map(|_| get(self.services.web, "/").text()).collect();
        answers.sort();
        answers.dedup();
        answers
    }
}

impl Daemon {
    fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let home = Home { directory, binary: Binary::new(), services: Services::new() };
        home.write("return 200 old;");
        let mut command = home.binary.command();
        command.arg0("nginx").env("EVENKEEL_TEMPLATES", "off");
        Process::run(command.arg("-p").arg(home.directory.path()).args(["-c", "nginx.conf"]))
            .output();
        Self { old: Descendant::new(home.pid("run.pid").unwrap()), home }
    }

    /// Sends USR2, and changes the config once the old process has stopped following it.
    fn begin_upgrade(&self, inside: &str) -> Descendant {
        const STARTED: &str = "started the new process, pid: ";
        self.home.binary.replace_with_gate("nginx");
        self.old.signal(Signal::USR2);
        self.home.await_log(STARTED);
        let log = self.home.log();
        let pid = log.rsplit(STARTED).next().unwrap().lines().next().unwrap();
        self.home.write(inside);
        Descendant::new(pid.parse().unwrap())
    }

    fn upgrade(&self) -> Descendant {
        let new = self.begin_upgrade("return 200 new;");
        self.home.binary.open_gate();
        self.home.await_log("the new process is serving");
        assert_eq!(self.pid_files(), [Some(new.pid), Some(self.old.pid)]);
        new
    }

    fn send_winch(&self) {
        self.old.signal(Signal::WINCH);
        self.home.await_log("leaving new clients to the new process");
    }

    fn pid_files(&self) -> [Option<u32>; 2] {
        ["run.pid", "run.pid.oldbin"].map(|file| self.home.pid(file))
    }

    fn load(&self) -> Load {
        let web = self.home.services.web;
        let flows = Flows::open(self.home.services.udp, 8);
        Load::start(move || {
            assert_eq!(get(web, "/").status(), 200);
            flows.assert_unchanged();
        })
    }
}

#[test]
fn usr2_winch_and_quit_replace_the_daemon() {
    let daemon = Daemon::start();
    let load = daemon.load();
    // Without a new process, WINCH only means that a terminal has changed its size.
    daemon.old.signal(Signal::WINCH);
    load.await_more(5);
    let new = daemon.upgrade();
    daemon.old.signal(Signal::USR2);
    new.signal(Signal::USR2);
    until("both have refused", || daemon.home.log().matches("USR2 is refused").count() == 2);
    daemon.send_winch();
    assert_eq!(daemon.home.answers(), ["new"]);
    assert!(daemon.old.is_running());

    daemon.old.signal(Signal::QUIT);
    daemon.old.await_exit();
    assert_eq!(daemon.pid_files(), [Some(new.pid), None]);
    load.finish();
    new.signal(Signal::QUIT);
    new.await_exit();
    assert_eq!(daemon.pid_files(), [None, None]);
}

#[test]
fn hup_to_the_old_process_and_quit_to_the_new_one_roll_back_without_loss() {
    let daemon = Daemon::start();
    let load = daemon.load();
    let new = daemon.upgrade();
    daemon.send_winch();
    let flows_of_the_new_process = Flows::open(daemon.home.services.udp, 8);
    daemon.old.signal(Signal::HUP);
    until("the old process accepts with its old config", || {
        daemon.home.answers().contains(&"old".to_owned())
    });

    daemon.home.write("return 200 old;");
    new.signal(Signal::QUIT);
    new.await_exit();
    assert_eq!(daemon.pid_files(), [Some(daemon.old.pid), None]);
    flows_of_the_new_process.assert_unchanged();
    until("the old config is served", || daemon.home.answers() == ["old"]);
    load.finish();
}

#[test]
fn the_old_process_serves_again_when_the_new_one_is_stopped_or_dies() {
    for (signal, keeps_flows) in [(Signal::TERM, true), (Signal::KILL, false)] {
        let daemon = Daemon::start();
        let flows = Flows::open(daemon.home.services.udp, 8);
        let new = daemon.upgrade();
        daemon.send_winch();
        new.signal(signal);
        daemon.home.await_log("serves again");
        assert_eq!(daemon.pid_files(), [Some(daemon.old.pid), None]);
        assert_eq!(get(daemon.home.services.web, "/").status(), 200);
        let flows = if keeps_flows { flows } else { Flows::open(daemon.home.services.udp, 8) };
        flows.assert_unchanged();
    }
}

#[test]
fn after_a_rollback_the_old_process_finds_what_the_new_one_has_cached() {
    let daemon = Daemon::start();
    let Services { web, web_upstream, .. } = &daemon.home.services;
    let new = daemon.begin_upgrade(&format!(
        "location / {{ proxy_pass http://{}; proxy_cache pages; proxy_cache_valid 1h; }}",
        web_upstream.address
    ));
    daemon.home.binary.open_gate();
    daemon.send_winch();
    assert_eq!(get(*web, "/").text(), "a");
    until("the response is on disk", || count_files(&daemon.home.path("cache")) == 1);
    new.signal(Signal::QUIT);
    new.await_exit();
    until("the old process has the config with the cache", || get(*web, "/").text() == "a");
    assert_eq!(web_upstream.requests(), 1);
}

#[test]
fn a_quit_that_comes_before_the_new_process_is_ready_waits_for_it() {
    let daemon = Daemon::start();
    let load = daemon.load();
    let new = daemon.begin_upgrade("return 200 new;");
    assert_eq!(daemon.pid_files(), [None, Some(daemon.old.pid)]);
    daemon.old.signal(Signal::WINCH);
    daemon.old.signal(Signal::QUIT);
    load.await_more(20);
    daemon.home.binary.open_gate();
    daemon.old.await_exit();
    assert_eq!(daemon.pid_files(), [Some(new.pid), None]);
    assert_eq!(daemon.home.answers(), ["new"]);
    load.finish();
}

#[test]
fn a_failed_upgrade_restores_the_pid_file_and_logs_the_error_of_the_new_process() {
    let daemon = Daemon::start();
    let _new = daemon.begin_upgrade("bogus;");
    daemon.home.binary.open_gate();
    daemon.home.await_log("the upgrade has failed");
    let log = daemon.home.log();
    let line = log.lines().find(|line| line.contains("the upgrade has failed")).unwrap();
    assert!(line.contains("unknown directive \"bogus\""), "{log}");
    assert_eq!(daemon.pid_files(), [Some(daemon.old.pid), None]);
    assert_eq!(daemon.home.answers(), ["old"]);
}
