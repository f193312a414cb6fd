//! Signal handlers. Once a handler is installed, its signal no longer kills the process.

use std::io;

use futures_util::FutureExt;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::server::StopMode;

/// The signals that stop the process: TERM, INT and QUIT.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
    quit: Signal,
}

/// How the stop signals are interpreted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SignalStyle {
    /// Any stop signal starts a graceful shutdown, and a second one exits at once.
    Native,
    /// As in nginx, QUIT starts a graceful shutdown, and TERM and INT exit at once.
    Nginx,
}

impl StopSignals {
    pub fn install() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            quit: signal(SignalKind::quit())?,
        })
    }

    /// Waits for a stop signal, and returns the kind of shutdown that it means to nginx.
    pub async fn next(&mut self) -> StopMode {
        tokio::select! {
            _ = self.terminate.recv() => StopMode::Fast,
            _ = self.interrupt.recv() => StopMode::Fast,
            _ = self.quit.recv() => StopMode::Graceful,
        }
    }

    /// Waits for a signal that cuts a graceful shutdown short.
    pub async fn next_in_drain(&mut self, style: SignalStyle) {
        while self.next().await == StopMode::Graceful && style == SignalStyle::Nginx {}
    }
}

/// Returns the signal that `next` waits for, if it has arrived already.
pub async fn take_pending<T>(next: impl Future<Output = T>) -> Option<T> {
    // This lets the event loop deliver the signals that it has been sent.
    tokio::task::yield_now().await;
    next.now_or_never()
}

pub fn sighup() -> io::Result<Signal> {
    signal(SignalKind::hangup())
}

/// The signals that reopen the logs: USR1 and HUP. HUP also starts a reload, and the logs are
/// reopened even if that reload fails.
pub struct ReopenSignals {
    sigusr1: Signal,
    sighup: Signal,
}

/// A signal that reopens the logs. HUP is the greater, since it does all that USR1 does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reopen {
    Sigusr1,
    Sighup,
}

impl ReopenSignals {
    pub fn install() -> io::Result<Self> {
        Ok(Self { sigusr1: signal(SignalKind::user_defined1())?, sighup: sighup()? })
    }

    pub async fn next(&mut self) -> Reopen {
        tokio::select! {
            _ = self.sigusr1.recv() => Reopen::Sigusr1,
            _ = self.sighup.recv() => Reopen::Sighup,
        }
    }
}

/// Ignores SIGXFSZ, so that a log that outgrows `ulimit -f` does not kill the process. Writes to it
/// then fail as they would on a full disk.
pub fn ignore_sigxfsz() -> io::Result<()> {
    let _ = signal(SignalKind::from_raw(libc::SIGXFSZ))?;
    Ok(())
}
