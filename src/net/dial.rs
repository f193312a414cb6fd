//! Opening a socket to an upstream, and telling its failures from ours.

use std::{io, net::SocketAddr};

use socket2::{Domain, Socket, Type};

use super::stream::Stream;

#[derive(Debug, thiserror::Error)]
pub enum DialError {
    /// We ran out of descriptors, ports or memory, which says nothing about the upstream.
    #[error("out of local resources: {0}")]
    Local(io::Error),
    #[error("connection refused")]
    Refused,
    #[error("connection timed out")]
    TimedOut,
    #[error("{0}")]
    Other(io::Error),
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        use libc::{EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
        match error.raw_os_error() {
            // EAGAIN is UDP out of ports, and ENOSPC is epoll out of watches.
            Some(EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC | EAGAIN) => Self::Local(error),
            Some(libc::ECONNREFUSED) => Self::Refused,
            Some(libc::ETIMEDOUT) => Self::TimedOut,
            _ => Self::Other(error),
        }
    }
}

/// The caller bounds the time that this takes.
pub async fn tcp(address: SocketAddr) -> Result<Stream, DialError> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    socket.set_tcp_nodelay(true)?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {}
        // This means either that our ports have run out, or that this host has no address from which
        // to reach that one. UDP tells the two apart, and sends nothing.
        Err(error) if error.raw_os_error() == Some(libc::EADDRNOTAVAIL) => {
            return Err(udp(address).err().unwrap_or(DialError::Local(error)));
        }
        result => result?,
    }
    // On loopback the handshake is over by the time `connect` returns.
    if address.ip().is_loopback() && socket.peer_addr().is_ok() {
        return Ok(Stream::new(socket)?);
    }
    Ok(Stream::connecting(socket).await?)
}

/// A connected socket: it hears only from `address`, and is told of ICMP refusals.
pub fn udp(address: SocketAddr) -> Result<Socket, DialError> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    socket.connect(&address.into())?;
    Ok(socket)
}
