//! Listening sockets that were bound for us, by systemd's socket activation or by a program that
//! embeds the library.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::AsFd,
};

use socket2::{Socket, Type};

use super::listen::BindError;
use crate::{
    config::{ListenAddress, SocketKey, Transport, UnixPath},
    sys,
};

/// The inherited sockets. They stay open while the server runs, so one reload can remove a listener
/// and a later one can add it back.
#[derive(Default)]
pub struct Inherited(Vec<(SocketKey, Socket)>);

impl Inherited {
    /// Adds a listening stream socket or a bound UDP socket. Fails for any other socket.
    pub fn add(&mut self, socket: Socket) -> io::Result<()> {
        let local = socket.local_addr()?;
        let address = match (local.as_socket(), local.as_pathname()) {
            (Some(bound), _)
                if bound.ip().is_unspecified() && bound.is_ipv6() && !socket.only_v6()? =>
            {
                ListenAddress::AllAddresses(bound.port())
            }
            (Some(bound), _) => ListenAddress::Ip((bound.ip().to_canonical(), bound.port()).into()),
            (None, Some(path)) => ListenAddress::Unix(UnixPath::new(path)),
            (None, None) => {
                return Err(io::Error::other(
                    "the socket has neither an IP address nor a path, so no listener can refer to it",
                ));
            }
        };
        let transport =
            if socket.r#type()? == Type::DGRAM { Transport::Udp } else { Transport::Tcp };
        match (transport, local.as_socket()) {
            (Transport::Tcp, _) if !socket.is_listener()? => {
                return Err(io::Error::other(
                    "the socket is not listening; call `listen` on it before passing it in",
                ));
            }
            (Transport::Tcp, Some(_)) => socket.set_tcp_nodelay(true)?,
            (Transport::Udp, Some(bound)) if bound.ip().is_unspecified() => {
                sys::report_local_ip(socket.as_fd(), bound.ip())?
            }
            _ => {}
        }
        socket.set_nonblocking(true)?;
        self.0.push((SocketKey { transport, address }, socket));
        Ok(())
    }

    /// Returns the sockets that receive only traffic for `key`.
    pub fn within<'a>(
        &'a self,
        key: &'a SocketKey,
    ) -> impl Iterator<Item = &'a (SocketKey, Socket)> {
        self.0.iter().filter(|(bound, _)| key.covers(bound))
    }

    /// Returns a socket that receives all the traffic for `key` and also other traffic, such as a
    /// wildcard socket on the same port.
    pub fn wider_than(&self, key: &SocketKey) -> Option<&(SocketKey, Socket)> {
        self.0.iter().find(|(bound, _)| bound != key && bound.covers(key))
    }

    /// Fails if [`Self::wider_than`] finds a socket. This is for callers that cannot share one:
    /// binding `key` next to it would fail with a misleading error.
    pub fn refuse_wider_than(&self, key: &SocketKey) -> Result<(), BindError> {
        let Some((wider, _)) = self.wider_than(key) else { return Ok(()) };
        let cause = io::Error::other(format!(
            "the process inherited a socket for {wider}, which also covers other addresses; \
             give the socket and the config the same address"
        ));
        Err(BindError { key: key.clone(), cause })
    }

    /// If `key` is for all addresses, but only the IPv4 or only the IPv6 wildcard was inherited,
    /// returns the wildcard that is missing.
    pub fn missing_ip_version(&self, key: &SocketKey) -> Option<SocketKey> {
        let ListenAddress::AllAddresses(port) = key.address else { return None };
        let wildcard = |ip: IpAddr| SocketKey {
            transport: key.transport,
            address: ListenAddress::Ip((ip, port).into()),
        };
        let v4 = wildcard(Ipv4Addr::UNSPECIFIED.into());
        let v6 = wildcard(Ipv6Addr::UNSPECIFIED.into());
        let lacks = |given: &SocketKey, other: &SocketKey| {
            self.keys().any(|bound| bound == given)
                && !self.keys().any(|bound| bound.overlaps(other))
        };
        if lacks(&v4, &v6) {
            Some(v6)
        } else if lacks(&v6, &v4) {
            Some(v4)
        } else {
            None
        }
    }

    pub fn sockets(&self) -> impl Iterator<Item = &(SocketKey, Socket)> {
        self.0.iter()
    }

    pub fn keys(&self) -> impl Iterator<Item = &SocketKey> {
        self.0.iter().map(|(key, _)| key)
    }
}
