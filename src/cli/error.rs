//! The errors with which a command can fail. Each one makes the process exit with status 1.

use std::io;

use super::upgrade::TakeOverError;
use crate::{
    config::{Name, Report, UpstreamAddress},
    server::StartError,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Config(Report),
    #[error(transparent)]
    Start(#[from] StartError),
    #[error(transparent)]
    TakeOver(#[from] TakeOverError),
    #[error(transparent)]
    Admin(#[from] AdminError),
    #[error(transparent)]
    Pool(#[from] PoolError),
    #[error(transparent)]
    Explain(#[from] ExplainError),
    #[error("--wait timed out while the upstream was still active; it stays drained")]
    DrainTimedOut,
    #[error("the upstream is still draining because the config sets `drain`; remove that setting")]
    DrainedByConfig,
    #[cfg(feature = "controller")]
    #[error(transparent)]
    Controller(#[from] crate::controller::Error),
    #[error("a worker has died")]
    WorkerDied,
    #[error("the control thread has died")]
    ControlDied,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub fn report(&self) -> Option<&Report> {
        if let Self::Config(report) = self { Some(report) } else { None }
    }
}

impl From<Report> for Error {
    fn from(report: Report) -> Self {
        Self::Config(report)
    }
}

/// Why a request to the admin listener of a running balancer failed.
#[derive(Debug, thiserror::Error)]
pub enum AdminError {
    #[error(
        "cannot reach the admin listener at {0}: {1}; enable it with `admin.listen` in the config, or give its address with --admin"
    )]
    Unreachable(UpstreamAddress, String),
    #[error("{0} enables no admin listener; set `admin.listen`, or give an address with --admin")]
    Disabled(String),
    #[error("no valid response from {0}: {1}; check that this is evenkeel's admin listener")]
    BadResponse(UpstreamAddress, String),
    /// The listener responded with an error status.
    #[error("{0}")]
    Refused(String),
    #[error(
        "the stream has ended, because the balancer has stopped or its admin token has changed"
    )]
    StreamEnded,
    /// The token file could not be read.
    #[error("{0}")]
    Token(String),
}

/// Why a pool fails `evenkeel probe --pool`.
#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    #[error("no pool is named {0:?}; did you mean {1:?}?")]
    Misspelled(String, String),
    #[error("no pool is named {0:?}; `evenkeel status` lists the pools")]
    Unknown(String),
    #[error("the pool {0:?} has no upstream that is up; `evenkeel status` says why")]
    Down(String),
}

/// Why `evenkeel explain` cannot tell where traffic goes. A string lists the config's listeners.
#[derive(Debug, thiserror::Error)]
pub enum ExplainError {
    #[error(
        "no listener takes this URL; change its scheme or its port, or name one of these with --listener:{0}"
    )]
    NoListener(String),
    #[error("several listeners could take this URL; name one of these with --listener:{0}")]
    SeveralListeners(String),
    #[error("the listener {0} has no `tls`; use an http:// URL")]
    NoTls(Name),
    #[error("the listener {0} terminates TLS; use a tls:// URL")]
    NeedsTls(Name),
}
