//! `[[listener]]`: where clients arrive.

use std::{fmt, time::Duration};

use serde::Deserialize;

use super::{
    Check, ListenAddress, Name, Networks, SocketKey, Transport, Upstream,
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
    pub max_flows: Option<Bounded<1, 1_000_000>>,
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
            max_flows: None,
        }
    }

    pub fn sockets(&self) -> impl Iterator<Item = SocketKey> + use<> {
        let address = self.listen;
        self.protocol.transports().iter().map(move |&transport| SocketKey { transport, address })
    }

    pub fn idle_timeout(&self) -> Duration {
        let default = match self.protocol {
            Protocol::Tcp => 3600,
            Protocol::Udp => 30,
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
        self.response_timeout.map_or_else(|| self.idle_timeout(), Period::get)
    }

    /// The keys that are set but only make sense for some protocols, each with those protocols.
    pub(super) fn protocol_keys(
        &self,
    ) -> impl Iterator<Item = (&'static str, &'static [Protocol])> {
        use Protocol::{Http, Tcp, Udp};
        let keys: [(_, _, &[Protocol]); _] = [
            ("connect_timeout", self.connect_timeout.is_some(), &[Tcp, Http]),
            ("response_timeout", self.response_timeout.is_some(), &[Http]),
            ("trusted_proxies", self.trusted_proxies.is_some(), &[Http]),
            ("max_flows", self.max_flows.is_some(), &[Udp]),
        ];
        keys.into_iter().filter_map(|(key, set, protocols)| set.then_some((key, protocols)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    Http,
}

impl Protocol {
    pub fn transports(self) -> &'static [Transport] {
        match self {
            Self::Tcp | Self::Http => &[Transport::Tcp],
            Self::Udp => &[Transport::Udp],
        }
    }

    pub fn default_check(self) -> Check {
        match self {
            Self::Tcp | Self::Http => Check::Tcp,
            Self::Udp => Check::None,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Http => "http",
        })
    }
}
