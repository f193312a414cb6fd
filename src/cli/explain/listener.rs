//! Finds the listener that a URL would reach.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::{
    cli::{error::ExplainError, traffic_args::Traffic},
    config::{Config, ListenAddress, Listener, SocketKey},
};

/// Returns the index of the listener, and the local address of the connection.
pub fn choose(config: &Config, traffic: &Traffic) -> Result<(usize, SocketAddr), ExplainError> {
    let url = &traffic.url;
    let is_ipv4 = url.ip().unwrap_or(traffic.client).is_ipv4();
    let mut candidates = Vec::new();
    for (index, (name, listener)) in config.named_listeners().enumerate() {
        let is_named = traffic.listener.as_ref().map(|wanted| wanted == name.as_str());
        if is_named == Some(false) || !url.can_be_served_by(listener.protocol) {
            continue;
        }
        let rank = |socket: &SocketKey| Rank {
            has_port: url.port.is_none_or(|port| socket.address.port() == port),
            address: address_match(&socket.address, url.ip()),
            has_transport: socket.transport == url.scheme.transport(),
            has_family: socket.address.socket_address().is_ipv4() == is_ipv4,
        };
        // A named listener is taken even if it is on another port, or on a Unix socket.
        let is_usable = |rank: Rank| {
            is_named.is_some() || (rank.has_port && rank.address != AddressMatch::Other)
        };
        let best = listener.sockets().filter(|socket| is_usable(rank(socket))).max_by_key(rank);
        candidates.extend(best.map(|socket| (rank(&socket), index, socket.address)));
    }
    let best = candidates.iter().map(|(rank, ..)| *rank).max();
    candidates.retain(|(rank, ..)| Some(*rank) == best);
    match &candidates[..] {
        [] => Err(ExplainError::NoListener(describe(config, |_| true))),
        [(_, index, address)] => Ok((*index, local_address(address, url.ip()))),
        _ => {
            let is_candidate = |index| candidates.iter().any(|&(_, other, _)| other == index);
            Err(ExplainError::SeveralListeners(describe(config, is_candidate)))
        }
    }
}

/// How well a socket matches a URL. The fields are compared in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    has_port: bool,
    address: AddressMatch,
    has_transport: bool,
    /// Whether the socket has the IP version of the host, or else of the client.
    has_family: bool,
}

/// How well a listener's address matches the host of a URL, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum AddressMatch {
    Other,
    /// The host is a name, which may resolve to the listener's address.
    Possible,
    Wildcard,
    Same,
}

fn address_match(address: &ListenAddress, host: Option<IpAddr>) -> AddressMatch {
    let own = address.socket_address().ip();
    match (address, host) {
        (ListenAddress::Unix(_), _) => AddressMatch::Other,
        _ if own.is_unspecified() => AddressMatch::Wildcard,
        (_, None) => AddressMatch::Possible,
        (_, Some(host)) if host == own => AddressMatch::Same,
        (_, Some(_)) => AddressMatch::Other,
    }
}

/// A host name is not resolved. On a wildcard listener its local address stays unspecified, so it
/// matches no site that is restricted to an address.
fn local_address(address: &ListenAddress, host: Option<IpAddr>) -> SocketAddr {
    let mut local = address.socket_address();
    if local.ip().is_unspecified() {
        local.set_ip(host.unwrap_or(Ipv4Addr::UNSPECIFIED.into()));
    }
    local
}

/// Lists the listeners whose index `is_wanted` accepts.
fn describe(config: &Config, is_wanted: impl Fn(usize) -> bool) -> String {
    let line = |(name, listener): (_, &Listener)| {
        format!("\n  {name}: {} on {}", listener.protocol, listener.listen)
    };
    let wanted = config.named_listeners().enumerate().filter(|&(index, _)| is_wanted(index));
    wanted.map(|(_, named)| line(named)).collect()
}
