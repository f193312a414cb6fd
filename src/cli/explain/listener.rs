//! Finds the listener that a URL would reach.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::{
    cli::{error::ExplainError, traffic_args::Traffic},
    config::{Config, ListenAddress, Listener, SocketKey},
};

/// Returns the index of the listener, and the local address of the connection.
pub fn choose(config: &Config, traffic: &Traffic) -> Result<(usize, SocketAddr), ExplainError> {
    let url = &traffic.url;
    let mut candidates = Vec::new();
    for (index, (name, listener)) in config.named_listeners().enumerate() {
        let is_named = traffic.listener.as_ref().map(|wanted| wanted == name.as_str());
        if is_named == Some(false) || !url.suits(listener.protocol) {
            continue;
        }
        let has_port =
            |socket: &SocketKey| url.port.is_none_or(|port| socket.address.port() == port);
        let sockets = listener.sockets().filter(|socket| is_named.is_some() || has_port(socket));
        // A named listener is taken even if it is on another port, or on a Unix socket.
        let rank = |socket: &SocketKey| {
            (
                has_port(socket),
                fit(&socket.address, url.ip()),
                socket.transport == url.scheme.transport(),
            )
        };
        candidates
            .extend(sockets.max_by_key(rank).map(|socket| (rank(&socket), index, socket.address)));
    }
    let best = candidates.iter().map(|(rank, ..)| *rank).max();
    candidates.retain(|(rank, ..)| Some(*rank) == best);
    match &candidates[..] {
        [((_, Fit::OtherAddress, _), ..), ..] if traffic.listener.is_none() => {
            Err(ExplainError::NoListener(describe(config)))
        }
        [] => Err(ExplainError::NoListener(describe(config))),
        [(_, index, address)] => Ok((*index, local_address(address, url.ip()))),
        _ => Err(ExplainError::SeveralListeners(describe(config))),
    }
}

/// How well a listener's address fits the host of a URL, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    OtherAddress,
    /// The host is a name, which may resolve to the listener's address.
    Possible,
    Wildcard,
    SameAddress,
}

fn fit(address: &ListenAddress, host: Option<IpAddr>) -> Fit {
    let own = address.socket_address().ip();
    match (address, host) {
        (ListenAddress::Unix(_), _) => Fit::OtherAddress,
        _ if own.is_unspecified() => Fit::Wildcard,
        (_, None) => Fit::Possible,
        (_, Some(host)) if host == own => Fit::SameAddress,
        (_, Some(_)) => Fit::OtherAddress,
    }
}

/// A name stands for some address that no site is restricted to.
fn local_address(address: &ListenAddress, host: Option<IpAddr>) -> SocketAddr {
    let mut local = address.socket_address();
    if local.ip().is_unspecified() {
        local.set_ip(host.unwrap_or(Ipv4Addr::UNSPECIFIED.into()));
    }
    local
}

fn describe(config: &Config) -> String {
    let line = |(name, listener): (_, &Listener)| {
        format!("\n  {name}: {} on {}", listener.protocol, listener.listen)
    };
    config.named_listeners().map(line).collect()
}
