//! Implements nginx's `daemon on`. The command runs itself again as a child process, and exits once
//! that child is serving or has failed. The child's stdin is a socket on which it reports
//! readiness.

use std::{
    fs::File,
    io::{self, Read},
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Command, ExitCode, Stdio},
};

use rustix::stdio;

use crate::{cli::binary, config::Config};

/// Returns whether this process is the child that [`start`] has spawned.
pub fn is_daemon() -> bool {
    std::env::var_os(DAEMON_VARIABLE).is_some()
}

/// Spawns the daemon, waits until it is ready or has failed, and returns the parent's exit status.
pub fn start(config: &Config) -> io::Result<ExitCode> {
    let (mut ours, theirs) = UnixStream::pair()?;
    // If the config names no log file, its access log would go to the terminal forever.
    let names_log =
        config.rule_blocks().any(|block| block.rules.logs().any(|log| log.path.is_some()));
    let mut daemon = Command::new(binary::path()?)
        .arg0("nginx")
        .args(std::env::args_os().skip(1))
        .env(DAEMON_VARIABLE, "1")
        .stdin(OwnedFd::from(theirs))
        .stdout(if names_log { Stdio::inherit() } else { Stdio::null() })
        .spawn()?;
    if ours.read(&mut [0])? == 1 {
        return Ok(ExitCode::SUCCESS);
    }
    // The daemon has failed to start, and has printed the reason to stderr.
    daemon.wait()?;
    Ok(ExitCode::FAILURE)
}

/// In the daemon, detaches from the terminal and lets the waiting parent exit. Otherwise does
/// nothing.
pub fn notify_ready() -> io::Result<()> {
    if !is_daemon() {
        return Ok(());
    }
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::process::setsid()?;
    stdio::dup2_stdout(&null)?;
    stdio::dup2_stderr(&null)?;
    rustix::io::write(stdio::stdin(), b"+")?;
    Ok(stdio::dup2_stdin(&null)?)
}

/// The environment variable that tells the child that it is the daemon.
const DAEMON_VARIABLE: &str = "EVENKEEL_IS_DAEMON";
