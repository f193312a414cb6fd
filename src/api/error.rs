//! The error type of every fallible call in the library.

use std::fmt;

/// The reason why a config was rejected, or why a server could not start or be changed.
///
/// Use [`kind`](Self::kind) to tell errors apart in code. The `Display` text is for people, and
/// lists every problem. For a config it quotes the lines at fault, which may contain secrets.
#[derive(thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The category of an [`Error`](struct@Error).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The config is invalid, or a file that it names is missing or invalid.
    Config,
    /// The config is valid, but an address could not be bound, a log file could not be opened, or a
    /// thread could not be started.
    Resource,
    /// The server has stopped, because one of its threads has died.
    Stopped,
    /// The server has no pool or upstream with the given name.
    NotFound,
}

impl Error {
    pub(super) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Returns the category of this error.
    #[must_use]
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// Prints the message without escaping it, so that it is still readable when `main` returns the
/// error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}
