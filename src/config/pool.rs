//! `[pool.NAME]`: upstreams, and how work is shared among them.

use serde::{Deserialize, Deserializer, de};

use super::{
    Health, Passive, Protocol, UpstreamAddress, text_or_table::TextOrTable, units::Bounded,
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    pub upstreams: Vec<Upstream>,
    pub balance: Option<Balance>,
    pub protocol: Option<HttpVersion>,
    pub proxy_protocol: Option<ProxyProtocol>,
    pub health: Health,
    pub passive: Passive,
}

impl Pool {
    /// The method for a pool behind a listener of `protocol`, or behind none.
    pub fn balance(&self, protocol: Option<Protocol>) -> Balance {
        // An NTP client takes its samples for those of one clock.
        let default =
            if protocol == Some(Protocol::Ntp) { Balance::ClientIp } else { Balance::RoundRobin };
        self.balance.unwrap_or(default)
    }
}

/// One entry of `upstreams`: an address alone, or a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upstream {
    pub address: UpstreamAddress,
    pub weight: Weight,
    pub backup: bool,
}

type Weight = Bounded<1, 65_535>;

impl From<UpstreamAddress> for Upstream {
    fn from(address: UpstreamAddress) -> Self {
        Self { address, weight: Bounded::of::<1>(), backup: false }
    }
}

impl<'de> Deserialize<'de> for Upstream {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Table {
            address: UpstreamAddress,
            #[serde(default = "Bounded::of::<1>")]
            weight: Weight,
            #[serde(default)]
            backup: bool,
        }

        match TextOrTable::deserialize(deserializer)? {
            TextOrTable::Text(text) => {
                UpstreamAddress::try_from(text).map(Self::from).map_err(de::Error::custom)
            }
            TextOrTable::Table(Table { address, weight, backup }) => {
                Ok(Self { address, weight, backup })
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Balance {
    RoundRobin,
    ClientIp,
}

/// What is spoken to the upstreams of an http listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HttpVersion {
    Http1,
}

/// The header that tells upstreams the client's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyProtocol {
    V2,
}
