//! Binds a listening address once for each worker, and never shares it with another process.
//!
//! Workers share an address through `SO_REUSEPORT`, which would also let a second instance bind it
//! and take half the traffic. So the first socket is bound without that option, which fails if the
//! address is in use. The option is set afterwards, so that the other workers' sockets can join.

use std::{
    fmt, io,
    net::{Ipv4Addr, SocketAddr},
    os::fd::AsFd,
};

use socket2::{Domain, Socket, Type};

use super::{
    socket_scan,
    unix::{self, Access, SocketFile},
};
use crate::{
    config::{Freebind, ListenAddress, SocketKey, Transport},
    sys,
};

/// The sockets of one address, one for each worker, and the socket file if it is a Unix socket.
pub struct Binding {
    pub sockets: Vec<Socket>,
    pub file: Option<SocketFile>,
}

/// An address that this process listens on, and how many sockets it has there.
pub type Held = (SocketKey, usize);

/// Binds one socket to `key` for each of `workers`. `held` lists the addresses that this process
/// already has on that port.
pub fn bind(
    key: &SocketKey,
    workers: usize,
    held: &[Held],
    freebind: Freebind,
) -> Result<Binding, BindError> {
    let binding = match &key.address {
        // Unix sockets have no `SO_REUSEPORT`, so the workers share one accept queue.
        ListenAddress::Unix(path) => {
            unix::listen(path, Access::Everyone).and_then(|(socket, file)| {
                let sockets =
                    (0..workers).map(|_| socket.try_clone()).collect::<io::Result<_>>()?;
                Ok(Binding { sockets, file: Some(file) })
            })
        }
        _ => bind_port(key, workers, held, freebind).map(|sockets| Binding { sockets, file: None }),
    };
    binding.map_err(|cause| BindError { key: key.clone(), cause })
}

/// Binds one more socket to an address whose sockets this process has already.
pub fn bind_sibling(key: &SocketKey, freebind: Freebind) -> Result<Socket, BindError> {
    open(key, PortSharing::ReusePort, freebind)
        .map_err(|cause| BindError { key: key.clone(), cause })
}

fn bind_port(
    key: &SocketKey,
    workers: usize,
    held: &[Held],
    freebind: Freebind,
) -> io::Result<Vec<Socket>> {
    if !held.iter().any(|(own, _)| own.overlaps(key)) {
        return add_siblings(open(key, PortSharing::Exclusive, freebind)?, key, workers, freebind);
    }
    // One of our own sockets overlaps `key`, so an exclusive bind would fail. Scan for other
    // processes instead: before binding, so that we take none of their traffic, and afterwards, in
    // case one was binding at the same moment.
    check_no_other_process(key, held)?;
    let sockets = (0..workers)
        .map(|_| open(key, PortSharing::ReusePort, freebind))
        .collect::<io::Result<_>>()?;
    let now_held = [held, &[(key.clone(), workers)]].concat();
    check_no_other_process(key, &now_held)?;
    Ok(sockets)
}

/// Binds one socket for each worker and transport, all on one port that the kernel chooses.
pub fn bind_any_port(
    address: &ListenAddress,
    transports: &[Transport],
    workers: usize,
    freebind: Freebind,
) -> Result<Vec<(SocketKey, Vec<Socket>)>, BindError> {
    let attempt = || {
        // The first transport gets a port from the kernel, and the others then ask for that port.
        let mut address = address.clone();
        let mut bound = Vec::new();
        for &transport in transports {
            let key = SocketKey { transport, address };
            let (key, sockets) = bind_and_read_port(&key, workers, freebind)
                .map_err(|cause| BindError { key, cause })?;
            address = key.address.clone();
            bound.push((key, sockets));
        }
        Ok(bound)
    };
    for _ in 1..ANY_PORT_ATTEMPTS {
        if let Ok(bound) = attempt() {
            return Ok(bound);
        }
    }
    attempt()
}

/// Binds `key`, whose port may be 0. Returns the sockets, and the key with the port that they got.
fn bind_and_read_port(
    key: &SocketKey,
    workers: usize,
    freebind: Freebind,
) -> io::Result<(SocketKey, Vec<Socket>)> {
    let first = open(key, PortSharing::Exclusive, freebind)?;
    let port = first.local_addr()?.as_socket().map_or(0, |local| local.port());
    let key = SocketKey { transport: key.transport, address: key.address.with_port(port) };
    let sockets = add_siblings(first, &key, workers, freebind)?;
    Ok((key, sockets))
}

/// Enables `SO_REUSEPORT` on `first`, and binds more sockets to `key` until each worker has one.
fn add_siblings(
    first: Socket,
    key: &SocketKey,
    workers: usize,
    freebind: Freebind,
) -> io::Result<Vec<Socket>> {
    first.set_reuse_port(true)?;
    std::iter::once(Ok(first))
        .chain((1..workers).map(|_| open(key, PortSharing::ReusePort, freebind)))
        .collect()
}

/// Fails with `EADDRINUSE` if a socket of another process overlaps `key`. Any socket beyond those
/// that `held` counts is someone else's.
fn check_no_other_process(key: &SocketKey, held: &[Held]) -> io::Result<()> {
    let overlapping = |address| {
        key.overlaps(&SocketKey { address: ListenAddress::Ip(address), transport: key.transport })
    };
    let found = socket_scan::listeners(key.transport, key.address.port());
    // `/proc/net` shows a socket for all addresses as `[::]`, or as `0.0.0.0` on a host without
    // IPv6.
    let is_at = |own: &SocketKey, address: SocketAddr| match own.address {
        _ if own.transport != key.transport => false,
        ListenAddress::AllAddresses(_) => address.ip().is_unspecified(),
        ListenAddress::Ip(at) => at.ip() == address.ip(),
        ListenAddress::Unix(_) => false,
    };
    let has_foreign_socket = |&address: &SocketAddr| {
        let ours: usize =
            held.iter().filter(|(own, _)| is_at(own, address)).map(|(_, count)| count).sum();
        overlapping(address) && found.iter().filter(|&&other| other == address).count() > ours
    };
    if found.iter().any(has_foreign_socket) {
        Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
    } else {
        Ok(())
    }
}

/// Binds a single socket without `SO_REUSEPORT`. Only our own user may connect to a Unix socket
/// that is bound this way.
pub fn bind_exclusive(key: &SocketKey) -> Result<(Socket, Option<SocketFile>), BindError> {
    let bound = match &key.address {
        ListenAddress::Unix(path) => {
            unix::listen(path, Access::Owner).map(|(socket, file)| (socket, Some(file)))
        }
        _ => open(key, PortSharing::Exclusive, Freebind::Off).map(|socket| (socket, None)),
    };
    bound.map_err(|cause| BindError { key: key.clone(), cause })
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum PortSharing {
    Exclusive,
    ReusePort,
}

/// Creates and binds one TCP or UDP socket. An address for all interfaces gets a dual-stack socket,
/// or an IPv4 socket on a host without IPv6.
fn open(key: &SocketKey, sharing: PortSharing, freebind: Freebind) -> io::Result<Socket> {
    let kind = match key.transport {
        Transport::Tcp => Type::STREAM.nonblocking(),
        Transport::Udp => Type::DGRAM.nonblocking(),
    };
    let everywhere = matches!(key.address, ListenAddress::AllAddresses(_));
    let mut address = key.address.socket_address();
    let socket = match Socket::new(Domain::for_address(address), kind, None) {
        Err(error) if everywhere && error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port()));
            Socket::new(Domain::IPV4, kind, None)?
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(!everywhere)?;
    }
    match freebind {
        Freebind::Off => {}
        Freebind::On if address.is_ipv4() => socket.set_freebind_v4(true)?,
        Freebind::On => socket.set_freebind_v6(true)?,
    }
    socket.set_reuse_port(sharing == PortSharing::ReusePort)?;
    match key.transport {
        Transport::Tcp => {
            socket.set_reuse_address(true)?;
            // Accepted sockets inherit this option, which saves a system call for each.
            socket.set_tcp_nodelay(true)?;
            socket.bind(&address.into())?;
            socket.listen(unix::BACKLOG)?;
        }
        Transport::Udp => {
            if address.ip().is_unspecified() {
                sys::report_local_ip(socket.as_fd(), address.ip())?;
            }
            socket.bind(&address.into())?;
        }
    }
    Ok(socket)
}

/// A failure to listen. Its message names the address, the cause and the cure.
#[derive(Debug)]
pub struct BindError {
    pub key: SocketKey,
    pub cause: io::Error,
}

impl fmt::Display for BindError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot listen on {}: ", self.key)?;
        let port = self.key.address.port();
        let is_file = matches!(self.key.address, ListenAddress::Unix(_));
        match self.cause.raw_os_error() {
            Some(libc::EADDRINUSE) if is_file => {
                f.write_str("a process listens there, or the path is some other file; stop the process, remove the file, or choose another path")
            }
            Some(libc::ENOENT) => f.write_str("its directory does not exist; create it, or choose another path"),
            Some(libc::EADDRINUSE) => write!(
                f,
                "the address is already in use; stop the process that holds it \
                 (`ss -lntup sport = :{port}` shows which), or choose another port"
            ),
            Some(libc::EACCES) if port < 1024 && !is_file => write!(
                f,
                "permission denied; a port below 1024 needs the capability CAP_NET_BIND_SERVICE, \
                 or the sysctl net.ipv4.ip_unprivileged_port_start set to {port} or lower"
            ),
            Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT) => write!(
                f,
                "this host has no such address; use one that it has, or \":{port}\" for all of them \
                 (a `[[listener]]` with `freebind = true` can bind an address that comes later)"
            ),
            Some(libc::EMFILE) => write!(f, "too many open files; raise the limit (`ulimit -n`)"),
            _ => self.cause.fmt(f),
        }
    }
}

impl std::error::Error for BindError {}

/// How many ports are tried. A port that is free for one transport may be in use for the other, but
/// that is unlikely to happen many times in a row.
const ANY_PORT_ATTEMPTS: usize = 16;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_low_port_names_the_capability_and_the_sysctl() {
        let key = SocketKey { transport: Transport::Udp, address: ListenAddress::AllAddresses(53) };
        let message =
            BindError { key, cause: io::Error::from_raw_os_error(libc::EACCES) }.to_string();
        for part in ["UDP :53", "CAP_NET_BIND_SERVICE", "net.ipv4.ip_unprivileged_port_start"] {
            assert!(message.contains(part), "{message}");
        }
    }
}
