//! The settings that only DNS has: fixed answers, the answer cache, client subnets and transports.

use std::{net::IpAddr, time::Duration};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Bounded, ConfigDuration, Name, NonZeroDuration, ResponseCode, Size,
    forms::{FromShorthand, default_if_true},
};

/// One entry of `answer`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum FixedAnswer {
    Code(ResponseCode),
    Address(IpAddr),
}

impl FixedAnswer {
    /// The most addresses in an `answer`. A response with this many fits in any client's 512 bytes.
    pub const MAX_ADDRESSES: usize = 8;

    pub fn address(&self) -> Option<IpAddr> {
        if let Self::Address(address) = self { Some(*address) } else { None }
    }
}

impl TryFrom<String> for FixedAnswer {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if let Ok(address) = text.trim().parse() {
            return Ok(Self::Address(address));
        }
        ResponseCode::try_from(text).map(Self::Code).map_err(
            |_| r#"expected a response code such as "REFUSED" or "NXDOMAIN", or an IP address"#,
        )
    }
}

/// The name of another listener.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct ListenerName(pub Name);

/// `[listener.answer_cache]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AnswerCache {
    /// The maximum memory for cached answers, from 1 MiB to 64 GiB. When the cache is full, the
    /// least recently used answers are evicted.
    ///
    /// Default: `"32MiB"`.
    pub max_size: Option<Size<{ 1 << 20 }, { 64 << 30 }>>,
    /// The maximum time that an answer is cached. It also caps the TTL of answers served from the
    /// cache.
    ///
    /// Default: `"1d"`.
    pub max_ttl: Option<NonZeroDuration>,
    /// Like `max_ttl`, for negative answers, which say that a name or a record does not exist. With
    /// `"0s"`, negative answers are not cached.
    ///
    /// Default: `"1h"`.
    pub max_negative_ttl: Option<ConfigDuration>,
    /// How long after its TTL has expired an answer may still be served if the upstreams fail.
    ///
    /// Default: `"0s"`.
    pub serve_stale: Option<ConfigDuration>,
}

impl AnswerCache {
    pub fn max_size(self) -> usize {
        self.max_size.map_or(32 << 20, Size::bytes)
    }

    pub fn max_ttl(self) -> Duration {
        self.max_ttl.map_or(Duration::from_secs(86_400), NonZeroDuration::get)
    }

    pub fn max_negative_ttl(self) -> Duration {
        self.max_negative_ttl.map_or(Duration::from_secs(3600), |ttl| ttl.0).min(self.max_ttl())
    }

    pub fn serve_stale(self) -> Duration {
        self.serve_stale.map_or(Duration::ZERO, |time| time.0)
    }
}

impl FromShorthand for AnswerCache {
    fn from_shorthand(text: String) -> Result<Self, String> {
        default_if_true(&text)
    }
}

/// `[pool.NAME.client_subnet]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClientSubnet {
    /// How many bits of an IPv4 client's address the upstream gets.
    ///
    /// Default: `24`.
    pub ipv4_prefix: Option<Bounded<0, 32>>,
    /// How many bits of an IPv6 client's address the upstream gets.
    ///
    /// Default: `56`.
    pub ipv6_prefix: Option<Bounded<0, 128>>,
}

impl ClientSubnet {
    /// Returns the subnet that stands for `client`.
    pub fn subnet_for(self, client: IpAddr) -> Option<IpNet> {
        let client = client.to_canonical();
        let prefix = match client {
            IpAddr::V4(_) => self.ipv4_prefix.map_or(24, Bounded::get),
            IpAddr::V6(_) => self.ipv6_prefix.map_or(56, Bounded::get),
        };
        IpNet::new(client, prefix.try_into().ok()?).ok()
    }
}

impl FromShorthand for ClientSubnet {
    fn from_shorthand(text: String) -> Result<Self, String> {
        default_if_true(&text)
    }
}

/// How the queries of UDP clients reach a pool. Those of other clients always go over TCP or TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DnsTransport {
    Same,
    Tcp,
}
