//! Sends log lines to a syslog server, one in each datagram (RFC 3164).

use std::{
    io::{self, Write},
    net::ToSocketAddrs,
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use socket2::{SockAddr, Socket, Type};

use crate::{
    config::{LogLevel, Syslog, SyslogServer, UpstreamAddress},
    observe::{hostname, local_time},
};

/// Appends one message without its newline. `write` appends the text that follows the header.
pub fn write_message(
    settings: &Syslog,
    severity: LogLevel,
    into: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>),
) {
    let start = into.len();
    let time = local_time(Timestamp::now());
    // Writing to memory does not fail.
    let _ = write!(into, "<{}>{} ", settings.priority(severity), time.strftime("%b %e %H:%M:%S"));
    if settings.hostname != Some(false) {
        let _ = write!(into, "{} ", hostname());
    }
    let _ = write!(into, "{}: ", settings.tag());
    write(into);
    into.truncate(start + MAX_MESSAGE_SIZE);
    // A newline would begin another message, whose header the text could forge.
    into[start..].iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b' ');
}

/// The socket to a syslog server. It connects on first use and again after an error, so the server
/// may start later than we do, and may restart.
pub struct SyslogSocket {
    server: SyslogServer,
    socket: Option<Socket>,
    /// When a connect last failed, and why.
    last_failure: Option<(Instant, String)>,
}

impl SyslogSocket {
    pub fn new(server: SyslogServer) -> Self {
        Self { server, socket: None, last_failure: None }
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().map(AsFd::as_fd)
    }

    /// Connects to the server. The lookup of a host name blocks.
    fn connect(&self) -> io::Result<Socket> {
        let address = match &self.server.0 {
            UpstreamAddress::Ip(address) => SockAddr::from(*address),
            UpstreamAddress::Unix(path) => SockAddr::unix(path.as_path())?,
            UpstreamAddress::Host(name, port) => {
                let mut addresses = (name.as_str(), *port).to_socket_addrs()?;
                addresses.next().ok_or(io::ErrorKind::NotFound)?.into()
            }
            UpstreamAddress::Srv(_) => return Err(io::ErrorKind::Unsupported.into()),
        };
        let socket = Socket::new(address.domain(), Type::DGRAM.nonblocking(), None)?;
        socket.connect(&address)?;
        Ok(socket)
    }

    fn reconnect(&mut self) -> io::Result<&Socket> {
        self.socket = None;
        if let Some((time, cause)) = &self.last_failure
            && time.elapsed() < RECONNECT_DELAY
        {
            return Err(io::Error::other(cause.clone()));
        }
        match self.connect() {
            Ok(socket) => Ok(self.socket.insert(socket)),
            Err(error) => {
                self.last_failure = Some((Instant::now(), error.to_string()));
                Err(error)
            }
        }
    }
}

impl Write for SyslogSocket {
    /// Sends `line`, which must be exactly one line.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let message = line.strip_suffix(b"\n").unwrap_or(line);
        match self.socket.as_ref().map(|socket| socket.send(message)) {
            Some(Ok(_)) => {}
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => return Err(error),
            // The error may be about an earlier datagram, or about a server that has restarted.
            Some(Err(_)) | None => drop(self.reconnect()?.send(message)?),
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// rsyslog cuts a longer message by default.
const MAX_MESSAGE_SIZE: usize = 8096;

/// The pause after a failed connect. Without it, every line would repeat a failing DNS lookup.
const RECONNECT_DELAY: Duration = Duration::from_secs(1);
