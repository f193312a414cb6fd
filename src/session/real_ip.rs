//! Finds the client's address in what a trusted proxy has sent. No I/O.

use std::net::{IpAddr, SocketAddr};

use super::Session;
use crate::{
    config::{RealIp, RealIpSource},
    wire::{
        http::{Header, Name},
        ip,
    },
};

impl Session {
    /// Goes back along the chain of proxies from `peer`, for as long as each is trusted. What lies
    /// beyond may be forged.
    pub fn client_behind(&self, peer: IpAddr, rule: &RealIp) -> Option<SocketAddr> {
        if !rule.from.contains(peer) {
            return None;
        }
        let name: Name<'_> = match &rule.header {
            Some(RealIpSource::ProxyProtocol) => {
                return Some(self.connection.proxy_header.as_ref()?.addresses.client);
            }
            Some(RealIpSource::Header(header)) => (&header.name).into(),
            None => Header::XForwardedFor.into(),
        };
        let lines = self.request().head.headers.get_all(name);
        let lines: Vec<_> = lines.take(if rule.first_line { 1 } else { usize::MAX }).collect();
        let hops = lines.into_iter().rev().flat_map(hops_from_the_end);
        let mut client = None;
        for hop in hops.map_while(|hop| ip::parse_with_port(str::from_utf8(hop).ok()?)) {
            client = Some(hop);
            if rule.recursive == Some(false) || !rule.from.contains(hop.ip()) {
                break;
            }
        }
        client
    }
}

/// A line without any hop yields an empty one, so that the lines before it are not believed.
fn hops_from_the_end(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut hops = line.rsplit(|byte| b", \t".contains(byte)).filter(|hop| !hop.is_empty());
    std::iter::once(hops.next().unwrap_or_default()).chain(hops)
}
