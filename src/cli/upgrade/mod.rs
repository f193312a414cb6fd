//! Replaces the running binary on USR2, without closing a listening socket.
//!
//! This file decides what each signal means at each stage. `successor` is what the old process
//! does, and `predecessor` is what the new one does. `server::message` lists what they send.
//!
//! `evenkeel run` drains as soon as the new process serves. As `nginx`, the old process stays until
//! it gets QUIT, and serves again if the new one stops first.

mod channel;
mod child;
mod predecessor;
mod successor;
mod transfer;

use std::{future::pending, io, pin::Pin};

use rustix::process::{Pid, Signal as SignalNumber, kill_process};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub use self::predecessor::{
    HandoverSocket, Predecessor, TakeOverError, handshake, report_failure,
};
use self::successor::{Offer, Successor, UpgradeError};
use super::{
    log,
    pid_file::PidFile,
    signals::{Reopen, ReopenSignals, take_pending},
    systemd,
};
use crate::server::{Server, StopMode};

/// This process's part in upgrades, as the old process or as the new one.
pub struct Upgrades {
    procedure: Procedure,
    stage: Stage,
    /// The process that this one has left everything to.
    successor_pid: Option<u32>,
    sigusr2: Signal,
    sigwinch: Signal,
}

/// How the process is upgraded.
pub enum Procedure {
    /// USR2 does it all.
    Native,
    /// It takes USR2, WINCH and QUIT, and the pid file says which process is which.
    Nginx(PidFile),
    /// The demo's upstreams and config would end with the old process.
    Unsupported,
}

enum Stage {
    Idle,
    /// The new process is starting, and this one serves as usual.
    Starting(Pin<Box<dyn Future<Output = Result<Successor, UpgradeError>>>>, Deferred),
    /// The new process serves, and this one is kept for a rollback.
    Standby(Successor),
    /// This is the new process, and the old one is kept for a rollback.
    TakenOver(Predecessor),
    /// The other process serves, and this one only drains.
    Replaced,
}

/// The signals that have come while the new process was starting.
#[derive(Default)]
struct Deferred {
    reopen: Option<Reopen>,
    has_sigwinch: bool,
    has_sigquit: bool,
}

pub enum Event {
    Sigusr2,
    Sigwinch,
    Started(Result<Successor, UpgradeError>),
    SuccessorStopping,
    PredecessorGone,
}

/// What the process does after an event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    Serve,
    Stop,
}

impl Upgrades {
    /// Installs the signal handlers.
    pub fn new(procedure: Procedure) -> io::Result<Self> {
        Ok(Self {
            procedure,
            stage: Stage::Idle,
            successor_pid: None,
            sigusr2: signal(SignalKind::user_defined2())?,
            sigwinch: signal(SignalKind::window_change())?,
        })
    }

    /// Announces that the server is serving: in the pid file, and to the old process or to systemd.
    pub async fn announce(&mut self, predecessor: Option<Predecessor>) {
        if let Procedure::Nginx(pid_file) = &self.procedure {
            pid_file.publish();
        }
        let Some(mut predecessor) = predecessor else { return systemd::notify_ready() };
        predecessor.confirm().await;
        self.stage = Stage::TakenOver(predecessor);
    }

    pub fn follows_nginx(&self) -> bool {
        matches!(self.procedure, Procedure::Nginx(_))
    }

    /// Returns whether a new config may be applied. During an upgrade, a reload could bind an
    /// address that the new process needs.
    pub fn allows_reload(&self) -> bool {
        matches!(self.stage, Stage::Idle | Stage::TakenOver(_))
    }

    /// Returns whether another process serves in place of this one.
    pub fn is_replaced(&self) -> bool {
        matches!(self.stage, Stage::Replaced)
    }

    /// Waits for the next event. This is cancel safe.
    pub async fn next(&mut self) -> Event {
        let progress = async {
            match &mut self.stage {
                Stage::Starting(start, _) => Event::Started(start.await),
                Stage::Standby(successor) => {
                    successor.stopping().await;
                    Event::SuccessorStopping
                }
                Stage::TakenOver(predecessor) => {
                    predecessor.gone().await;
                    Event::PredecessorGone
                }
                Stage::Idle | Stage::Replaced => pending().await,
            }
        };
        // The end of an upgrade is handled first, so that a USR2 just after it is not refused.
        tokio::select! {
            biased;
            event = progress => event,
            _ = self.sigusr2.recv() => Event::Sigusr2,
            _ = self.sigwinch.recv() => Event::Sigwinch,
        }
    }

    pub async fn handle(&mut self, event: Event, server: &mut Server) -> Next {
        match (event, std::mem::replace(&mut self.stage, Stage::Idle)) {
            (Event::Sigusr2, Stage::Idle) => self.begin(server).await,
            (Event::Sigusr2, stage) => {
                tracing::warn!("USR2 is refused, because an upgrade is under way");
                self.stage = stage;
            }
            (Event::Sigwinch, Stage::Starting(start, deferred)) => {
                self.stage = Stage::Starting(start, Deferred { has_sigwinch: true, ..deferred });
            }
            (Event::Sigwinch, stage @ Stage::Standby(_)) => {
                stop_accepting(server).await;
                self.stage = stage;
            }
            (Event::Started(started), Stage::Starting(_, deferred)) => {
                return self.finish(started, deferred, server).await;
            }
            (Event::SuccessorStopping, Stage::Standby(successor)) => {
                match successor.take_back(server, || self.restore_pid_file()).await {
                    Ok(()) => tracing::warn!("the new process stops, so this one serves again"),
                    Err(error) => tracing::error!("this process serves again: {error}"),
                }
            }
            (Event::PredecessorGone, _) => server.complete_upgrade().await,
            (_, stage) => self.stage = stage,
        }
        Next::Serve
    }

    /// Does what HUP or USR1 means during an upgrade, besides reopening the logs.
    pub async fn handle_reopen(&mut self, reopen: Reopen, server: &Server) {
        match &mut self.stage {
            Stage::Starting(_, deferred) => deferred.reopen = deferred.reopen.max(Some(reopen)),
            Stage::Standby(_) if reopen == Reopen::Sighup => {
                server.accept_again().await;
                tracing::info!("accepting beside the new process");
            }
            _ => {}
        }
    }

    /// Does what a stop signal means during an upgrade.
    pub async fn handle_stop(&mut self, mode: StopMode, server: &mut Server) -> Next {
        // A script may send USR2 and QUIT so quickly that they are delivered in the wrong order.
        if self.follows_nginx()
            && mode == StopMode::Graceful
            && matches!(self.stage, Stage::Idle)
            && take_pending(self.sigusr2.recv()).await.is_some()
        {
            self.begin(server).await;
        }
        match std::mem::replace(&mut self.stage, Stage::Idle) {
            // nginx's scripts send QUIT a fixed time after USR2, and expect the new process to
            // stay.
            Stage::Starting(start, deferred)
                if self.follows_nginx() && mode == StopMode::Graceful =>
            {
                self.stage = Stage::Starting(start, Deferred { has_sigquit: true, ..deferred });
                return Next::Serve;
            }
            Stage::Starting(..) => {
                self.restore_pid_file();
                tracing::warn!("the upgrade is cancelled, because this process has to stop");
            }
            Stage::Standby(successor) => self.retire(successor, server),
            Stage::TakenOver(predecessor) => {
                if predecessor.hand_back(server).await {
                    self.stage = Stage::Replaced;
                } else {
                    server.complete_upgrade().await;
                }
            }
            stage @ (Stage::Idle | Stage::Replaced) => self.stage = stage,
        }
        Next::Stop
    }

    /// Handles USR2, HUP and USR1 during a shutdown. Never returns.
    pub async fn handle_signals_while_stopping(
        &mut self,
        reopen: &mut ReopenSignals,
        server: &Server,
    ) {
        loop {
            tokio::select! {
                            _ = self.sigusr2.recv() => {
                                tracing::warn!("USR2 is refused, because this process is shutting down");
                            }
                            signal = reopen.next() => {
                                server.reopen_logs();
            log::reopen();
                                // The sender may not know yet that another process is the main one.
                                if let Some(pid) = self.successor_pid {
                                    forward(signal, pid);
                                }
                            }
                        }
        }
    }

    async fn begin(&mut self, server: &Server) {
        if matches!(self.procedure, Procedure::Unsupported) {
            return tracing::error!("USR2 is refused, because the demo cannot be upgraded");
        }
        if std::process::id() == 1 {
            return tracing::error!(
                "USR2 is refused, because this process is PID 1, and its exit would end the new process too; replace the container instead"
            );
        }
        let offer = match Offer::new(server).await {
            Ok(offer) => offer,
            Err(error) => return log_failure(&error),
        };
        // The new process lists a cache's files as it starts, and would miss any later ones.
        server.pause_cache_writes();
        if let Procedure::Nginx(pid_file) = &self.procedure {
            pid_file.move_to_oldbin();
        }
        self.stage = Stage::Starting(Box::pin(Successor::start(offer)), Deferred::default());
    }

    /// Hands over to a new process that is ready, or serves on if it has failed.
    async fn finish(
        &mut self,
        started: Result<Successor, UpgradeError>,
        deferred: Deferred,
        server: &mut Server,
    ) -> Next {
        let handed_over = match started {
            Ok(successor) => successor.hand_over(server).await,
            Err(error) => Err(error),
        };
        let successor = match handed_over {
            Ok(successor) => successor,
            Err(error) => {
                server.resume_cache_writes();
                self.restore_pid_file();
                log_failure(&error);
                return if deferred.has_sigquit { Next::Stop } else { Next::Serve };
            }
        };
        let pid = successor.pid;
        if let Some(reopen) = deferred.reopen {
            forward(reopen, pid);
        }
        let next = if self.follows_nginx() && !deferred.has_sigquit {
            if deferred.has_sigwinch {
                stop_accepting(server).await;
            }
            self.stage = Stage::Standby(successor);
            Next::Serve
        } else {
            self.retire(successor, server);
            Next::Stop
        };
        tracing::info!(pid, "the new process is serving");
        next
    }

    /// Leaves everything to the new process, which rules out a rollback.
    fn retire(&mut self, successor: Successor, server: &mut Server) {
        let pid = successor.pid;
        successor.release(server);
        systemd::notify_main_pid(pid);
        self.successor_pid = Some(pid);
        self.stage = Stage::Replaced;
    }

    fn restore_pid_file(&self) {
        if let Procedure::Nginx(pid_file) = &self.procedure {
            pid_file.move_back();
        }
    }
}

async fn stop_accepting(server: &Server) {
    server.stop_accepting().await;
    tracing::info!("leaving new clients to the new process");
}

/// Passes a signal on to the new process, which may have read its files before the signal came.
fn forward(reopen: Reopen, pid: u32) {
    let signal = match reopen {
        Reopen::Sigusr1 => SignalNumber::USR1,
        Reopen::Sighup => SignalNumber::HUP,
    };
    if let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) {
        let _ = kill_process(pid, signal);
    }
}

fn log_failure(error: &UpgradeError) {
    tracing::error!("the upgrade has failed, and this process serves on: {error}");
}
