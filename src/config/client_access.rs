//! Which client addresses a listener serves.

use std::{net::IpAddr, sync::LazyLock};

use super::{Listener, Network, Networks, Protocol};

impl Listener {
    /// Returns why the listener refuses `client`, or `None` if it serves that client.
    pub fn deny_reason(&self, client: IpAddr) -> Option<DenyReason> {
        if self.deny.as_ref().is_some_and(|deny| deny.contains(client)) {
            return Some(DenyReason::Denied);
        }
        if self.allowed_networks()?.contains(client) {
            None
        } else if self.allow.is_some() {
            Some(DenyReason::NotAllowed)
        } else {
            Some(DenyReason::NotPrivate)
        }
    }

    /// Returns `allow` or its default, or `None` if every client is allowed.
    pub fn allowed_networks(&self) -> Option<&Networks> {
        match &self.allow {
            // The upstreams may trust our address, so serving everyone would make an open resolver.
            None if self.protocol == Protocol::Dns => Some(&PRIVATE_NETWORKS),
            allow => allow.as_ref(),
        }
    }

    /// Returns whether `client` may send DNS zone transfers, updates and notifications.
    pub fn allows_zone_operations(&self, client: IpAddr) -> bool {
        self.allow_zone_operations
            .as_ref()
            .map_or(client.to_canonical().is_loopback(), |allow| allow.contains(client))
    }
}

/// Why a listener refuses a client. The message names the setting to change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DenyReason {
    #[error("it is in the listener's `deny`")]
    Denied,
    #[error("it is not in the listener's `allow`")]
    NotAllowed,
    #[error(
        "a dns listener serves only private addresses until it is given `allow`; for everyone, write `allow = [\"0.0.0.0/0\", \"::/0\"]`"
    )]
    NotPrivate,
}

/// The loopback, link-local, private (RFC 1918, RFC 4193) and carrier-grade NAT (RFC 6598) ranges.
static PRIVATE_NETWORKS: LazyLock<Networks> = LazyLock::new(|| {
    let ipv4 = "127.0.0.0/8 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 169.254.0.0/16 100.64.0.0/10";
    let ipv6 = "::1/128 fc00::/7 fe80::/10";
    ipv4.split(' ').chain(ipv6.split(' ')).flat_map(str::parse).map(Network).collect()
});

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Listen;

    #[test]
    fn a_dns_listener_serves_only_private_clients_by_default() {
        let listener = |protocol| Listener::new(protocol, Listen::default(), Vec::new());
        let reason =
            |protocol, client: &str| listener(protocol).deny_reason(client.parse().unwrap());
        let private = "127.0.0.9 10.0.0.1 172.31.0.1 192.168.0.1 100.64.0.1 100.127.0.1 169.254.0.1 ::1 fd00::1 fe80::1 ::ffff:10.0.0.1";
        for client in private.split(' ') {
            assert_eq!(reason(Protocol::Dns, client), None, "{client}");
        }
        for client in
            "192.0.2.1 172.32.0.1 100.63.0.1 100.128.0.1 2001:db8::1 ::ffff:192.0.2.1".split(' ')
        {
            assert_eq!(reason(Protocol::Dns, client), Some(DenyReason::NotPrivate), "{client}");
            assert_eq!(reason(Protocol::Ntp, client), None, "{client}");
        }
        let zones = ["::ffff:127.0.0.1", "::1", "10.0.0.1"]
            .map(|client| listener(Protocol::Dns).allows_zone_operations(client.parse().unwrap()));
        assert_eq!(zones, [true, true, false]);
    }
}
