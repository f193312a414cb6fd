//! Identifies the client of a datagram: its sender, or the address in a trusted PROXY header.

use std::{
    net::{IpAddr, SocketAddr},
    rc::Rc,
};

use super::PollContext;
use crate::{
    observe::{DropReason, Severity},
    session::{Connection, ErrorEntry, ErrorKind},
    sys::{Datagram, LocalIp, ReturnPath},
    wire::{
        Parsed,
        proxy_protocol::{self, AddressPair},
    },
};

/// A datagram client. Two datagrams are from the same client if these are equal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Client {
    /// The sender and the local address that it used. Replies go back this way.
    pub path: ReturnPath,
    /// The addresses in the PROXY header, if there was one and its sender is trusted.
    pub(super) proxy_header: Option<AddressPair>,
}

/// A client's datagram, without any PROXY header.
pub struct Request<'a> {
    pub client: Client,
    pub payload: &'a [u8],
}

impl Client {
    /// Returns the client as the socket that is bound to `bound` would report it, for a datagram
    /// from `peer` to `local`.
    pub fn between(mut peer: SocketAddr, local: IpAddr, bound: SocketAddr) -> Self {
        if let IpAddr::V4(ip) = peer.ip()
            && bound.is_ipv6()
        {
            peer.set_ip(ip.to_ipv6_mapped().into());
        }
        let local = bound.ip().is_unspecified().then_some(LocalIp { ip: local, interface: 0 });
        Self { path: ReturnPath { peer, local }, proxy_header: None }
    }

    /// Returns the client's address, which is the one in the PROXY header if there is one.
    pub fn address(&self) -> SocketAddr {
        self.proxy_header.map_or(self.path.peer, |proxy_header| proxy_header.client)
    }

    /// Describes the client for a session. `bound` is the address of the listening socket.
    pub fn connection(&self, bound: SocketAddr) -> Connection {
        let mut connection = Connection::new(Self { proxy_header: None, ..*self }.addresses(bound));
        connection.client = self.address();
        connection.proxy_header = self.proxy_header.map(|addresses| Rc::new(addresses.into()));
        connection
    }

    /// Returns the addresses to put in a PROXY header for the upstream. `bound` is the address of
    /// the listening socket.
    pub fn addresses(&self, bound: SocketAddr) -> AddressPair {
        let local = self.path.local.map_or(bound.ip(), |local| local.ip);
        self.proxy_header.unwrap_or(AddressPair {
            client: self.path.peer,
            listener: (local, bound.port()).into(),
        })
    }
}

impl<'a> Request<'a> {
    /// Strips the PROXY header and applies the ingress filter. Returns `None`, and counts a drop,
    /// if the datagram is rejected.
    pub fn admit(context: PollContext<'_>, datagram: Datagram<'a>) -> Option<Self> {
        let Datagram { path, payload } = datagram;
        let listener = context.listener;
        let mut request = Self { client: Client { path, proxy_header: None }, payload };
        if listener.config.expects_proxy_header(path.peer.ip()) {
            let Parsed::Complete(header) = proxy_protocol::parse(request.payload) else {
                listener.count_drops(DropReason::ProxyHeader, 1);
                let message = "a peer in `proxy_protocol_from` sent a datagram with no valid PROXY header; make it send one in every datagram, or remove it from that list";
                let entry =
                    ErrorEntry::new(ErrorKind::Handshake, &message).severity(Severity::FAILURE);
                listener.context.log_error(Some(path.peer.ip()), entry);
                return None;
            };
            if listener.config.trusts_proxy_header(path.peer.ip()) {
                request.client.proxy_header = header.addresses;
            }
            request.payload = &request.payload[header.length..];
        }
        listener.admits_datagram(request.client.address().ip(), context.now).then_some(request)
    }
}
