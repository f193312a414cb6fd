//! Names the destination of a log, and opens it.

use std::{
    fmt,
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::OpenOptionsExt,
    },
    path::{Path, PathBuf},
};

use super::syslog::SyslogSocket;
use crate::config::SyslogServer;

/// Where a log is written.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LogTarget {
    Stdout,
    Stderr,
    File(PathBuf),
    Syslog(SyslogServer),
}

/// An open [`LogTarget`].
pub(super) enum Destination {
    File(File),
    Syslog(SyslogSocket),
}

impl LogTarget {
    /// Returns the target for `path`.
    ///
    /// Paths such as `/dev/stdout`, and links to them, use the descriptor that we already have.
    /// Opening them by name fails if the output is a socket or another user's pipe, which is common
    /// in containers.
    pub fn at(path: &Path) -> Self {
        let names = [Some(path.to_owned()), path.read_link().ok()];
        let is_any = |known: [&str; 3]| {
            names.iter().flatten().any(|name| known.iter().any(|known| name == Path::new(known)))
        };
        if is_any(["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"]) {
            Self::Stdout
        } else if is_any(["/dev/stderr", "/dev/fd/2", "/proc/self/fd/2"]) {
            Self::Stderr
        } else {
            Self::File(path.components().collect())
        }
    }

    pub(super) fn open(&self) -> io::Result<Destination> {
        let file = match self {
            Self::Stdout => io::stdout().as_fd().try_clone_to_owned()?.into(),
            Self::Stderr => io::stderr().as_fd().try_clone_to_owned()?.into(),
            // Without `O_NONBLOCK`, a named pipe would block its opening while it has no reader, and
            // a write while it is full.
            Self::File(path) => File::options()
                .append(true)
                .create(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(path)?,
            Self::Syslog(server) => {
                return Ok(Destination::Syslog(SyslogSocket::new(server.clone())));
            }
        };
        Ok(Destination::File(file))
    }
}

impl Destination {
    /// Returns `None` while there is no socket to a syslog server.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self {
            Self::File(file) => Some(file.as_fd()),
            Self::Syslog(socket) => socket.descriptor(),
        }
    }

    pub fn writer(&mut self) -> &mut dyn Write {
        match self {
            Self::File(file) => file,
            Self::Syslog(socket) => socket,
        }
    }

    /// Returns the most bytes that one write may have, unless it is a single line. A regular file
    /// keeps a write of any size in one piece, and a pipe one of `PIPE_BUF` bytes. Syslog takes each
    /// line by itself.
    pub fn batch_size(&self) -> usize {
        match self {
            Self::File(file) if file.metadata().is_ok_and(|metadata| metadata.is_file()) => {
                usize::MAX
            }
            Self::File(_) => libc::PIPE_BUF,
            Self::Syslog(_) => 0,
        }
    }
}

impl fmt::Display for LogTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stdout => f.write_str("stdout"),
            Self::Stderr => f.write_str("stderr"),
            Self::File(path) => write!(f, "{}", path.display()),
            Self::Syslog(server) => write!(f, "syslog at {}", server.0),
        }
    }
}
