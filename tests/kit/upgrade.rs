//! Upgrades a balancer in place, and keeps track of the processes that follow the first.

use std::{
    fs,
    os::{
        fd::OwnedFd,
        unix::fs::{PermissionsExt, symlink},
    },
    path::PathBuf,
    process::Command,
    sync::PoisonError,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal},
};
use tempfile::TempDir;

use super::{Balancer, Launch, evenkeel, process::FORK_LOCK, until};

pub const REAL_BINARY: &str = env!("CARGO_BIN_EXE_evenkeel");

/// The path that a balancer is started by. It is a link to the real binary until a test replaces
/// it.
pub struct Binary(TempDir);

/// A process that a balancer has started. It is killed when the test drops it.
pub struct Descendant {
    pub pid: u32,
    pidfd: OwnedFd,
}

/// A balancer that was started by a [`Binary`].
pub struct Upgradable {
    /// The processes that upgrades have put in place, oldest first.
    pub successors: Vec<Descendant>,
    /// Its process is the first one. The log is that of all processes.
    pub balancer: Balancer,
    pub binary: Binary,
}

impl Binary {
    pub fn new() -> Self {
        let binary = Self(tempfile::tempdir().unwrap());
        binary.restore();
        binary
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("evenkeel")
    }

    /// Like [`evenkeel`], but by this path.
    pub fn command(&self) -> Command {
        let mut command = Command::new(self.path());
        for (name, _) in evenkeel().get_envs() {
            command.env_remove(name);
        }
        command
    }

    pub fn remove(&self) {
        let _ = fs::remove_file(self.path());
    }

    pub fn restore(&self) {
        self.remove();
        symlink(REAL_BINARY, self.path()).unwrap();
    }

    pub fn replace_with_script(&self, script: &str) {
        self.remove();
        // A child forked at this moment would keep the file open, and it could then not be run.
        let _no_fork = FORK_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        fs::write(self.path(), format!("#!/bin/bash\n{script}\n")).unwrap();
        fs::set_permissions(self.path(), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// Makes a new process wait for [`Self::open_gate`] before it runs the real binary as `name`.
    pub fn replace_with_gate(&self, name: &str) {
        let gate = self.0.path().join("gate");
        self.replace_with_script(&format!(
            "for _ in $(seq 3000); do [ -e {} ] && exec -a {name} {REAL_BINARY} \"$@\"; sleep 0.02 <&-; done",
            gate.display()
        ));
    }

    pub fn open_gate(&self) {
        fs::write(self.0.path().join("gate"), "").unwrap();
    }
}

impl Descendant {
    #[track_caller]
    pub fn new(pid: u32) -> Self {
        let pidfd = pidfd_open(Pid::from_raw(pid.cast_signed()).unwrap(), PidfdFlags::empty());
        Self { pid, pidfd: pidfd.unwrap() }
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        pidfd_send_signal(&self.pidfd, signal).unwrap();
    }

    pub fn is_running(&self) -> bool {
        poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], Some(&Timespec::default())) != Ok(1)
    }

    #[track_caller]
    pub fn await_exit(&self) {
        until(&format!("process {} ends", self.pid), || !self.is_running());
    }
}

impl Drop for Descendant {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }
}

impl Upgradable {
    #[track_caller]
    pub fn start(config: &str) -> Self {
        Self::start_with(config, |_| {})
    }

    /// Starts a balancer that reloads only on HUP, so that a test can leave a change to an upgrade.
    #[track_caller]
    pub fn start_with(config: &str, adjust: impl FnOnce(&mut Launch)) -> Self {
        let binary = Binary::new();
        let mut launch = Launch::by(binary.command());
        launch.command.arg("--no-watch");
        adjust(&mut launch);
        Self { successors: Vec::new(), balancer: launch.start(config), binary }
    }

    /// Signals the process that is serving.
    pub fn signal(&self, signal: Signal) {
        match self.successors.last() {
            Some(process) => process.signal(signal),
            None => self.balancer.process.signal(signal),
        }
    }

    /// Sends USR2, and waits until the new process serves.
    #[track_caller]
    pub fn upgrade(&mut self) {
        let process = self.begin_upgrade();
        self.await_upgrade(process);
    }

    /// Sends USR2, and returns the process that this starts.
    #[track_caller]
    pub fn begin_upgrade(&self) -> Descendant {
        Descendant::new(self.logged_after_usr2("started the new process pid=").parse().unwrap())
    }

    #[track_caller]
    pub fn await_upgrade(&mut self, process: Descendant) {
        self.balancer.await_log(&format!("the new process is serving pid={}\n", process.pid));
        self.successors.push(process);
    }

    /// Sends USR2, waits until the upgrade has failed, and returns the reason.
    #[track_caller]
    pub fn fail_to_upgrade(&self) -> String {
        self.logged_after_usr2("the upgrade has failed, and this process serves on: ")
    }

    /// Waits until only the newest process is left, and asserts that the first has exited with 0.
    #[track_caller]
    pub fn await_old_processes(&mut self) {
        assert!(self.balancer.process.await_exit().success());
        self.successors.iter().rev().skip(1).for_each(Descendant::await_exit);
    }

    /// Sends USR2, waits for one more line of the log with `text`, and returns the rest of that
    /// line.
    #[track_caller]
    fn logged_after_usr2(&self, text: &str) -> String {
        let before = self.balancer.times_logged(text);
        self.signal(Signal::USR2);
        until(&format!("the log says {text:?}"), || self.balancer.times_logged(text) > before);
        let log = self.balancer.process.stderr();
        log.rsplit(text).next().unwrap().lines().next().unwrap().to_owned()
    }
}
