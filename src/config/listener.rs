//! `[[listener]]`: where clients arrive.

use std::{fmt, net::IpAddr, time::Duration};

use serde::Deserialize;

use super::{
    Check, ListenAddress, Name, Networks, RateLimit, Size, SocketKey, Transport, Upstream,
    units::{Bounded, Period},
};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listener {
    pub name: Option<Name>,
    pub protocol: Protocol,
    pub listen: ListenAddress,
    pub pool: Option<Name>,
    /// An unnamed pool with default settings, in place of `pool`.
    pub upstreams: Option<Vec<Upstream>>,
    pub idle_timeout: Option<Period>,
    pub connect_timeout: Option<Period>,
    pub response_timeout: Option<Period>,
    /// Clients whose own forwarding headers are kept.
    pub trusted_proxies: Option<Networks>,

    pub allow: Option<Networks>,
    pub deny: Option<Networks>,
    pub rate_limit: Option<RateLimit>,
    pub receive_buffer: Option<Size>,
    pub send_buffer: Option<Size>,

    pub max_flows: Option<Bounded<1, 1_000_000>>,
    /// The datagrams expected for each that a client sends. Zero is one-way traffic.
    pub replies: Option<Bounded<0, 65_535>>,
    /// The datagrams after which a client's next one starts a new flow.
    pub requests: Option<Bounded<1, { u32::MAX }>>,
    pub spread: Option<Spread>,

    pub resend_after: Option<Period>,
    /// Resends, as a percentage of queries.
    pub resend_budget: Option<Bounded<0, 100>>,
    pub allow_zone_operations: Option<Networks>,
}

impl Listener {
    /// A listener with every other setting at its default.
    pub fn new(protocol: Protocol, listen: ListenAddress, upstreams: Vec<Upstream>) -> Self {
        Self {
            name: None,
            protocol,
            listen,
            pool: None,
            upstreams: Some(upstreams),
            idle_timeout: None,
            connect_timeout: None,
            response_timeout: None,
            trusted_proxies: None,
            allow: None,
            deny: None,
            rate_limit: None,
            receive_buffer: None,
            send_buffer: None,
            max_flows: None,
            replies: None,
            requests: None,
            spread: None,
            resend_after: None,
            resend_budget: None,
            allow_zone_operations: None,
        }
    }

    pub fn sockets(&self) -> impl Iterator<Item = SocketKey> + use<> {
        let address = self.listen;
        self.protocol.transports().iter().map(move |&transport| SocketKey { transport, address })
    }

    pub fn idle_timeout(&self) -> Duration {
        let default = match self.protocol {
            Protocol::Tcp => 3600,
            Protocol::Udp | Protocol::Dns | Protocol::Ntp => 30,
            // Cloud balancers in front of us keep idle connections for 60 s; they must close first.
            Protocol::Http => 65,
        };
        self.idle_timeout.map_or(Duration::from_secs(default), Period::get)
    }

    pub fn connect_timeout(&self) -> Duration {
        // Long enough for a SYN that is lost twice: it is sent again after 1 s and 3 s.
        let default = Duration::from_secs(5);
        self.connect_timeout.map_or(default, Period::get).min(self.idle_timeout())
    }

    pub fn response_timeout(&self) -> Duration {
        let default = match self.protocol {
            Protocol::Tcp | Protocol::Http => self.idle_timeout(),
            // A stub resolver has given up by then.
            Protocol::Udp | Protocol::Dns | Protocol::Ntp => {
                self.idle_timeout().min(Duration::from_secs(5))
            }
        };
        self.response_timeout.map_or(default, Period::get)
    }

    pub fn resend_after(&self) -> Duration {
        self.resend_after.map_or(Duration::from_millis(500), Period::get)
    }

    pub fn resend_budget(&self) -> u32 {
        self.resend_budget.map_or(10, Bounded::get)
    }

    pub fn is_one_way(&self) -> bool {
        self.replies.is_some_and(|replies| replies.get() == 0)
    }

    /// Why `client` is not served, if it is not.
    pub fn bars(&self, client: IpAddr) -> Option<Bar> {
        match &self.allow {
            _ if self.deny.as_ref().is_some_and(|deny| deny.contains(client)) => Some(Bar::Denied),
            Some(allow) => (!allow.contains(client)).then_some(Bar::NotAllowed),
            // Upstreams may trust our address, and must not become open resolvers by it.
            None => {
                (self.protocol == Protocol::Dns && !is_private(client)).then_some(Bar::NotPrivate)
            }
        }
    }

    pub fn allows_zone_operations(&self, client: IpAddr) -> bool {
        self.allow_zone_operations
            .as_ref()
            .map_or(client.to_canonical().is_loopback(), |allow| allow.contains(client))
    }

    /// The keys that are set but only make sense for some protocols, each with those protocols.
    pub(super) fn protocol_keys(
        &self,
    ) -> impl Iterator<Item = (&'static str, &'static [Protocol])> {
        use Protocol::{Dns, Http, Ntp, Tcp, Udp};
        let keys: [(_, _, &[Protocol]); _] = [
            ("connect_timeout", self.connect_timeout.is_some(), &[Tcp, Http, Dns]),
            ("response_timeout", self.response_timeout.is_some(), &[Http, Udp, Dns, Ntp]),
            ("trusted_proxies", self.trusted_proxies.is_some(), &[Http]),
            ("allow", self.allow.is_some(), &[Tcp, Udp, Dns, Ntp]),
            ("deny", self.deny.is_some(), &[Tcp, Udp, Dns, Ntp]),
            ("rate_limit", self.rate_limit.is_some(), &[Udp, Dns, Ntp]),
            ("receive_buffer", self.receive_buffer.is_some(), &[Udp, Dns, Ntp]),
            ("send_buffer", self.send_buffer.is_some(), &[Udp, Dns, Ntp]),
            ("max_flows", self.max_flows.is_some(), &[Udp]),
            ("replies", self.replies.is_some(), &[Udp]),
            ("requests", self.requests.is_some(), &[Udp]),
            ("spread", self.spread.is_some(), &[Udp]),
            ("resend_after", self.resend_after.is_some(), &[Dns]),
            ("resend_budget", self.resend_budget.is_some(), &[Dns]),
            ("allow_zone_operations", self.allow_zone_operations.is_some(), &[Dns]),
        ];
        keys.into_iter().filter_map(|(key, set, protocols)| set.then_some((key, protocols)))
    }
}

/// Why a client is not served, in words that name the cure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Bar {
    #[error("it is in the listener's `deny`")]
    Denied,
    #[error("it is not in the listener's `allow`")]
    NotAllowed,
    #[error(
        "a dns listener serves only private addresses until it is given `allow`; for everyone, write `allow = [\"0.0.0.0/0\", \"::/0\"]`"
    )]
    NotPrivate,
}

fn is_private(ip: IpAddr) -> bool {
    match ip.to_canonical() {
        IpAddr::V4(ip) => {
            let carrier_nat = matches!(ip.octets(), [100, 64..128, ..]);
            ip.is_loopback() || ip.is_private() || ip.is_link_local() || carrier_nat
        }
        IpAddr::V6(ip) => ip.is_loopback() || ip.is_unique_local() || ip.is_unicast_link_local(),
    }
}

/// What a udp listener picks an upstream for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Spread {
    Flow,
    Packet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    Http,
    Dns,
    Ntp,
}

impl Protocol {
    pub fn transports(self) -> &'static [Transport] {
        match self {
            Self::Tcp | Self::Http => &[Transport::Tcp],
            Self::Udp | Self::Ntp => &[Transport::Udp],
            Self::Dns => &[Transport::Udp, Transport::Tcp],
        }
    }

    pub fn default_check(self) -> Check {
        match self {
            Self::Tcp | Self::Http => Check::Tcp,
            Self::Udp => Check::None,
            Self::Dns => Check::Dns,
            Self::Ntp => Check::Ntp,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Http => "http",
            Self::Dns => "dns",
            Self::Ntp => "ntp",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dns_listener_serves_only_private_clients_by_default() {
        let listener =
            |protocol| Listener::new(protocol, ListenAddress::Everywhere(53), Vec::new());
        let bar = |protocol, client: &str| listener(protocol).bars(client.parse().unwrap());
        let private = "127.0.0.9 10.0.0.1 172.31.0.1 192.168.0.1 100.64.0.1 100.127.0.1 169.254.0.1 ::1 fd00::1 fe80::1 ::ffff:10.0.0.1";
        for client in private.split(' ') {
            assert_eq!(bar(Protocol::Dns, client), None, "{client}");
        }
        for client in
            "192.0.2.1 172.32.0.1 100.63.0.1 100.128.0.1 2001:db8::1 ::ffff:192.0.2.1".split(' ')
        {
            assert_eq!(
                (bar(Protocol::Dns, client), bar(Protocol::Ntp, client)),
                (Some(Bar::NotPrivate), None),
                "{client}"
            );
        }
        let zones = ["::ffff:127.0.0.1", "::1", "10.0.0.1"]
            .map(|client| listener(Protocol::Dns).allows_zone_operations(client.parse().unwrap()));
        assert_eq!(zones, [true, true, false]);
    }
}
