//! Opens sockets to upstreams, and tells the upstream's failures apart from local ones.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::AsFd,
};

use socket2::{Domain, SockAddr, Socket, Type};

use super::{
    descriptors,
    stream::{self, Stream},
    transparent,
};
use crate::{
    config::{Endpoint, Name, SourceAddress, TcpKeepalive, UnixPath},
    observe::FailureReason,
    session::{ErrorEntry, ErrorKind, NginxErrno, NginxMessage},
    sys,
};

/// Why a connection to an upstream could not be set up.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    /// We ran out of descriptors, ports or memory.
    #[error("out of local resources: {0}")]
    Local(io::Error),
    #[error("cannot dial from the pool's `source_address`, {0}: {1}")]
    Source(IpAddr, io::Error),
    #[error("cannot dial from the client's address, {0}: {1}")]
    Transparent(IpAddr, io::Error),
    #[error("connection refused")]
    Refused,
    #[error("connection timed out")]
    TimedOut,
    #[error("TLS handshake failed: {0}")]
    Tls(io::Error),
    #[error("HTTP/2 handshake failed: {0}")]
    Http2(String),
    #[error("{0}")]
    Other(io::Error),
}

impl DialError {
    /// Returns whether the failure is local, and so must not count against the upstream's health.
    pub fn is_local(&self) -> bool {
        self.reason().is_none()
    }

    /// Returns how the upstream has failed, or `None` if the failure is local.
    pub fn reason(&self) -> Option<FailureReason> {
        match self {
            Self::Local(_) | Self::Source(..) | Self::Transparent(..) => None,
            Self::Refused => Some(FailureReason::ConnectionRefused),
            Self::TimedOut => Some(FailureReason::ConnectTimeout),
            Self::Tls(_) | Self::Http2(_) => Some(FailureReason::HandshakeFailed),
            Self::Other(_) => Some(FailureReason::ConnectFailed),
        }
    }

    /// Returns the error log's entry for this failure to reach `upstream`.
    pub fn log_entry<'a>(&'a self, pool: &'a Name, upstream: &'a Endpoint) -> ErrorEntry<'a> {
        let kind = self.reason().map_or(ErrorKind::Internal, ErrorKind::FailedAttempt);
        ErrorEntry::new(kind, self).nginx(self).pool(pool).upstream(upstream)
    }
}

impl NginxMessage for DialError {
    fn fmt_as_nginx(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused => f.write_str("connect() failed (111: Connection refused)")?,
            Self::TimedOut => f.write_str("upstream timed out (110: Connection timed out)")?,
            Self::Other(error) => write!(f, "connect() failed ({})", NginxErrno(error))?,
            Self::Local(error) => write!(f, "socket() failed ({})", NginxErrno(error))?,
            Self::Source(ip, error) | Self::Transparent(ip, error) => {
                write!(f, "bind({ip}) failed ({})", NginxErrno(error))?;
            }
            Self::Http2(_) => write!(f, "{self}")?,
            Self::Tls(error) => {
                return write!(
                    f,
                    "SSL_do_handshake() failed (SSL: {error}) while SSL handshaking to upstream"
                );
            }
        }
        f.write_str(" while connecting to upstream")
    }
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        use libc::{EAGAIN, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENOSPC};
        match error.raw_os_error() {
            // EAGAIN means that UDP has no free port, and ENOSPC that epoll has no free watch.
            Some(EMFILE | ENFILE | ENOBUFS | ENOMEM | ENOSPC | EAGAIN) => Self::Local(error),
            Some(libc::ECONNREFUSED) => Self::Refused,
            Some(libc::ETIMEDOUT) => Self::TimedOut,
            _ => Self::Other(error),
        }
    }
}

/// The options for the local end of an upstream socket.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Options {
    pub source: Option<Source>,
    pub keepalive: Option<TcpKeepalive>,
    pub first_bytes: FirstBytes,
}

/// Whether the first bytes for a new TCP connection are waiting already.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum FirstBytes {
    /// The upstream may have to speak first, so the handshake must be finished at once.
    #[default]
    Unknown,
    /// The last ACK of the handshake can go with those bytes, which saves a packet. This is
    /// HAProxy's `tcp-smart-connect`.
    Waiting,
}

/// The IP address that an upstream socket is bound to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    /// An address of this host.
    Local(SourceAddress),
    /// The address of the client, for a pool with `transparent`.
    Client(IpAddr),
}

impl Options {
    /// Connects to a TCP or Unix endpoint. The caller must apply a timeout.
    pub async fn stream(&self, to: &Endpoint) -> Result<Stream, DialError> {
        match to {
            Endpoint::Ip(address) => self.tcp(*address).await,
            Endpoint::Unix(path) => match self.source {
                Some(Source::Client(ip)) => Err(DialError::Transparent(
                    ip,
                    io::Error::other("the upstream is a Unix socket"),
                )),
                _ => unix(path),
            },
        }
    }

    /// Opens a connected UDP socket, which receives only from `address` and reports ICMP errors.
    pub fn udp(&self, address: SocketAddr) -> Result<Socket, DialError> {
        let socket = self.socket(address, Type::DGRAM)?;
        socket.connect(&address.into()).map_err(|error| self.connect_error(error))?;
        Ok(socket)
    }

    /// Opens a UDP socket like [`Self::udp`], but on the local `port`. Returns `None` if that port
    /// cannot be bound.
    pub fn udp_on_port(&self, address: SocketAddr, port: u16) -> Result<Option<Socket>, DialError> {
        let socket = new_socket(Domain::for_address(address), Type::DGRAM)?;
        let ip = match self.source {
            Some(Source::Local(SourceAddress(ip))) => ip,
            Some(Source::Client(ip)) => {
                transparent::prepare(&socket, ip, address)
                    .map_err(|error| DialError::Transparent(ip, error))?;
                ip
            }
            None if address.is_ipv4() => Ipv4Addr::UNSPECIFIED.into(),
            None => Ipv6Addr::UNSPECIFIED.into(),
        };
        if socket.bind(&SocketAddr::new(ip, port).into()).is_err() {
            return Ok(None);
        }
        socket.connect(&address.into()).map_err(|error| self.connect_error(error))?;
        Ok(Some(socket))
    }

    async fn tcp(&self, address: SocketAddr) -> Result<Stream, DialError> {
        let socket = self.socket(address, Type::STREAM)?;
        socket.set_tcp_nodelay(true)?;
        stream::set_keepalive(&socket, self.keepalive);
        if self.first_bytes == FirstBytes::Waiting {
            // A sandbox that lacks the option sends the ACK by itself, which does no harm.
            let _ = socket.set_tcp_quickack(false);
        }
        match socket.connect(&address.into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => {}
            // Either our ports have run out, or this host has no source address for that
            // destination. A UDP connect tells the two apart without sending anything.
            Err(error) if error.raw_os_error() == Some(libc::EADDRNOTAVAIL) => {
                return Err(self.udp(address).err().unwrap_or(DialError::Local(error)));
            }
            result => result.map_err(|error| self.connect_error(error))?,
        }
        // On loopback the handshake is usually complete when `connect` returns, which saves a wait.
        if address.ip().is_loopback() && socket.peer_addr().is_ok() {
            return Ok(Stream::new(socket)?);
        }
        Ok(Stream::connecting(socket).await?)
    }

    /// Creates a non-blocking socket, bound to the source address if there is one.
    fn socket(&self, to: SocketAddr, kind: Type) -> Result<Socket, DialError> {
        let socket = new_socket(Domain::for_address(to), kind)?;
        match self.source {
            Some(Source::Local(SourceAddress(ip))) => {
                bind_source(&socket, ip).map_err(|error| DialError::Source(ip, error))?
            }
            Some(Source::Client(ip)) => transparent::prepare(&socket, ip, to)
                .and_then(|()| bind_source(&socket, ip))
                .map_err(|error| DialError::Transparent(ip, error))?,
            None => {}
        }
        Ok(socket)
    }

    /// Classifies the error of a `connect` call. The kernel refuses some sources for some
    /// destinations, such as loopback for another host. A client's address must not get the
    /// upstream ejected in that way.
    fn connect_error(&self, error: io::Error) -> DialError {
        match (self.source, error.raw_os_error()) {
            (Some(Source::Client(ip)), Some(libc::EINVAL | libc::EADDRNOTAVAIL)) => {
                DialError::Transparent(ip, error)
            }
            _ => error.into(),
        }
    }
}

fn bind_source(socket: &Socket, ip: IpAddr) -> io::Result<()> {
    sys::defer_port(socket.as_fd())?;
    socket.bind(&SocketAddr::new(ip, 0).into())
}

fn new_socket(domain: Domain, kind: Type) -> io::Result<Socket> {
    Socket::new(domain, kind.nonblocking(), None).inspect_err(descriptors::report_if_exhausted)
}

fn unix(path: &UnixPath) -> Result<Stream, DialError> {
    let socket = new_socket(Domain::UNIX, Type::STREAM)?;
    socket.connect(&SockAddr::unix(path.as_path())?).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => {
            DialError::Other(io::Error::other("the upstream's accept queue is full"))
        }
        _ => error.into(),
    })?;
    Ok(Stream::new(socket)?)
}
