//! Listening sockets that someone else has bound: systemd, or a program that embeds us.

use std::{io, os::fd::AsFd};

use socket2::{Socket, Type};

use crate::{
    config::{ListenAddress, SocketKey, Transport, UnixPath},
    sys,
};

/// They stay open for as long as we run, so a listener can go and come back.
#[derive(Default)]
pub struct Inherited(Vec<(SocketKey, Socket)>);

impl Inherited {
    /// Takes a stream socket that is listening, or a bound UDP socket.
    pub fn add(&mut self, socket: Socket) -> io::Result<()> {
        let local = socket.local_addr()?;
        let address = match (local.as_socket(), local.as_pathname()) {
            (Some(own), _)
                if own.ip().is_unspecified() && own.is_ipv6() && !socket.only_v6()? =>
            {
                ListenAddress::Everywhere(own.port())
            }
            (Some(own), _) => ListenAddress::At((own.ip().to_canonical(), own.port()).into()),
            (None, Some(path)) => ListenAddress::Unix(UnixPath::new(path)),
            (None, None) => {
                return Err(io::Error::other("it has no address that a config could name"));
            }
        };
        let transport =
            if socket.r#type()? == Type::DGRAM { Transport::Udp } else { Transport::Tcp };
        match (transport, local.as_socket()) {
            (Transport::Tcp, _) if !socket.is_listener()? => {
                return Err(io::Error::other("it is not listening"));
            }
            (Transport::Tcp, Some(_)) => socket.set_tcp_nodelay(true)?,
            (Transport::Udp, Some(own)) if own.ip().is_unspecified() => {
                sys::report_local_ip(socket.as_fd(), own.ip())?
            }
            _ => {}
        }
        socket.set_nonblocking(true)?;
        self.0.push((SocketKey { transport, address }, socket));
        Ok(())
    }

    /// Those whose traffic is all for `key`.
    pub fn within<'a>(
        &'a self,
        key: &'a SocketKey,
    ) -> impl Iterator<Item = &'a (SocketKey, Socket)> {
        self.0.iter().filter(|(own, _)| key.covers(own))
    }

    pub fn keys(&self) -> impl Iterator<Item = &SocketKey> {
        self.0.iter().map(|(key, _)| key)
    }
}
