//! The library's one error.

use std::fmt;

/// Why a config was refused, or a server could not do what it was asked.
///
/// Its text names every problem with its cause. For a config, that includes the lines at fault, which
/// may hold secrets.
#[derive(thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The config is invalid, or a file that it names is.
    Config,
    /// The config is valid, but an address, a log file or a thread could not be had.
    Resource,
    /// The server has stopped, because one of its threads has died.
    Stopped,
}

impl Error {
    pub(super) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// What it is about.
    #[must_use]
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// The text as it stands, so that it is still readable when `main` returns it.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}
