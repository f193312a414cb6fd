//! `real_ip`: finds the client's address in what a trusted proxy has sent. No I/O.

use std::net::SocketAddr;

use crate::{
    config::{RealIp, RealIpSource},
    proxy::http::context::RequestContext,
    session::{Session, Stage},
    wire::{
        http::{Header, Name},
        ip,
    },
};

/// Applies the `real_ip` of the current route. Once a `real_ip` has found an address, later ones
/// are skipped.
#[inline]
pub fn run(context: &mut RequestContext<'_>) {
    if let Some(rule) = &context.route.real_ip
        && !context.transaction.has_real_ip
        && let Some(client) = find_client(rule, context.session())
    {
        context.transaction.has_real_ip = true;
        context.transaction.session.connection.client = client;
        context.session().explain(|explanation| {
            explanation.add_for_key(
                Stage::Guard,
                format!("`real_ip` sets the client's address to {}", client.ip()),
                &["real_ip"],
            );
        });
    }
}

/// Goes back along the chain of proxies for as long as each is trusted. What lies beyond may be
/// forged.
fn find_client(rule: &RealIp, session: &Session) -> Option<SocketAddr> {
    if !rule.from.contains(session.connection.client.ip()) {
        return None;
    }
    let name: Name<'_> = match &rule.header {
        Some(RealIpSource::ProxyProtocol) => {
            return Some(session.connection.proxy_header.as_ref()?.client);
        }
        Some(RealIpSource::Header(header)) => (&header.name).into(),
        None => Header::XForwardedFor.into(),
    };
    let lines = session.request().head.headers.get_all(name);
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

/// A line without any hop yields an empty one, so that the lines before it are not believed.
fn hops_from_the_end(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut hops = line.rsplit(|byte| b", \t".contains(byte)).filter(|hop| !hop.is_empty());
    std::iter::once(hops.next().unwrap_or_default()).chain(hops)
}
