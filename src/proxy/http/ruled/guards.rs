//! Who the client is, and whether it is served: `real_ip`, `limits`, `allow` and `deny`, and then `auth`.

use std::{
    net::{IpAddr, SocketAddr},
    time::Instant,
};

use http::{HeaderName, StatusCode};

use super::{Journey, Origin, Stop};
use crate::{
    config::{RealIp, RealIpSource, Require, on},
    observe::DropReason,
    proxy::http::headers,
    visit::Visit,
};

impl Journey<'_> {
    /// The first `real_ip` on the request's way that finds an address has the last word.
    pub(super) fn find_real_ip(&mut self) {
        let rule = on(self.node.rules.real_ip.as_ref()).filter(|_| !self.has_real_ip);
        if let Some(client) = rule.and_then(|rule| real_client(rule, &self.visit())) {
            self.has_real_ip = true;
            self.visit_mut().connection.client = client;
        }
    }

    pub(super) async fn guard(&mut self) -> Result<(), Stop> {
        self.check_unspoilt()?;
        self.find_real_ip();
        if !self.node.limiters.is_empty() {
            Box::pin(self.limit()).await?;
        }
        if self.origin == Origin::Guard {
            return Ok(());
        }
        let (node, client) = (self.node, self.visit().connection.client.ip());
        let has_auth =
            self.password_rule().is_some() || on(node.rules.auth_request.as_ref()).is_some();
        let require = node.rules.require.unwrap_or_default();
        match (node.admits(client), require) {
            (true, Require::Any) if node.rules.allow.is_some() => Ok(()),
            (true, _) | (false, Require::Any) if has_auth && !node.denies(client) => {
                Box::pin(self.authorise(require)).await
            }
            (true, _) => Ok(()),
            (false, _) => {
                self.exchange.listener.count_drops(DropReason::Denied, 1);
                Err(StatusCode::FORBIDDEN.into())
            }
        }
    }

    async fn limit(&mut self) -> Result<(), Stop> {
        let granted =
            self.pass.apply(&self.node.limiters, &self.record.visit.borrow(), Instant::now());
        let delay = granted.map_err(|excess| {
            self.exchange.listener.count_drops(excess.reason, 1);
            excess.status
        })?;
        self.pass.permits.extend(self.record.permits.take());
        self.record.permits.set(std::mem::take(&mut self.pass.permits));
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        self.check_unspoilt()
    }
}

/// Goes back along the chain of proxies for as long as each is trusted. What lies beyond may be forged.
fn real_client(rule: &RealIp, visit: &Visit) -> Option<SocketAddr> {
    let is_trusted = |address: SocketAddr| rule.from.contains(address.ip());
    is_trusted(visit.connection.client).then_some(())?;
    let name = match &rule.header {
        Some(RealIpSource::ProxyProtocol) => return Some(visit.connection.told?.client),
        Some(RealIpSource::Header(header)) => &header.name,
        None => &HeaderName::from_static("x-forwarded-for"),
    };
    let hops = headers::tokens(&visit.request.as_ref()?.head.headers, name)
        .flat_map(|hop| hop.split(|&byte| byte == b' '));
    let hops: Vec<_> = hops.filter(|hop| !hop.is_empty()).collect();
    let mut client = None;
    for hop in hops.into_iter().rev().map_while(address) {
        client = Some(hop);
        if rule.recursive == Some(false) || !is_trusted(hop) {
            break;
        }
    }
    client
}

fn address(text: &[u8]) -> Option<SocketAddr> {
    let text = str::from_utf8(text).ok()?;
    let bare = || text.trim_matches(['[', ']']).parse::<IpAddr>().map(|ip| (ip, 0).into());
    text.parse().or_else(|_| bare()).ok()
}
