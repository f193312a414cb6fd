//! `[pool.NAME]`: upstreams, and how their health is judged.

use std::{fmt, time::Duration};

use http::uri::PathAndQuery;
use serde::{Deserialize, Deserializer, de};

use super::{
    Protocol, UpstreamAddress,
    units::{Bounded, Period},
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    pub upstreams: Vec<Upstream>,
    pub balance: Option<Balance>,
    pub protocol: Option<HttpVersion>,
    pub health: Health,
    pub passive: Passive,
}

/// One entry of `upstreams`: an address alone, or a table.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Upstream {
    pub address: UpstreamAddress,
    #[serde(default = "Bounded::of::<1>")]
    pub weight: Bounded<1, 65_535>,
    #[serde(default)]
    pub backup: bool,
}

impl From<UpstreamAddress> for Upstream {
    fn from(address: UpstreamAddress) -> Self {
        Self { address, weight: Bounded::of::<1>(), backup: false }
    }
}

impl<'de> Deserialize<'de> for Upstream {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct AddressOrTable;

        impl<'de> de::Visitor<'de> for AddressOrTable {
            type Value = Upstream;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#""host:port" or { address = "host:port" }"#)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Upstream, E> {
                UpstreamAddress::try_from(text.to_owned()).map(Upstream::from).map_err(E::custom)
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Upstream, A::Error> {
                Upstream::deserialize(de::value::MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(AddressOrTable)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Balance {
    RoundRobin,
}

/// What is spoken to the upstreams of an http listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HttpVersion {
    Http1,
}

/// `[pool.NAME.health]`: active checks.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    pub check: Option<Check>,
    pub path: Option<RequestPath>,
    pub interval: Option<Period>,
    pub timeout: Option<Period>,
    pub fall: Option<Bounded<1, 1000>>,
    pub rise: Option<Bounded<1, 1000>>,
}

impl Health {
    /// The check for a pool behind a listener of `protocol`, or behind none.
    pub fn check(&self, protocol: Option<Protocol>) -> Check {
        self.check.or(protocol.map(Protocol::default_check)).unwrap_or(Check::None)
    }

    pub fn path(&self) -> PathAndQuery {
        self.path.as_ref().map_or(PathAndQuery::from_static("/"), |path| path.0.clone())
    }

    pub fn interval(&self) -> Duration {
        self.interval.map_or(Duration::from_secs(2), Period::get)
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(1), Period::get)
    }

    pub fn fall(&self) -> u32 {
        self.fall.map_or(2, Bounded::get)
    }

    pub fn rise(&self) -> u32 {
        self.rise.map_or(2, Bounded::get)
    }

    /// The keys that are set but belong to one kind of check, each with that kind.
    pub(super) fn check_keys(&self) -> impl Iterator<Item = (&'static str, Check)> {
        [("path", self.path.is_some(), Check::Http)]
            .into_iter()
            .filter_map(|(key, set, check)| set.then_some((key, check)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    None,
    Tcp,
    Http,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Tcp => "tcp",
            Self::Http => "http",
        })
    }
}

/// A path, with or without a query, that can stand in a request line.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct RequestPath(PathAndQuery);

impl TryFrom<String> for RequestPath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        match text.parse() {
            Ok(path) if text.starts_with('/') && text.is_ascii() => Ok(Self(path)),
            _ => Err(
                r#"expected a path such as "/healthz", with spaces and accents percent-encoded"#,
            ),
        }
    }
}

/// `[pool.NAME.passive]`: ejection by what real traffic sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Passive {
    pub failures: Option<Bounded<0, 1000>>,
    pub eject_for: Option<Period>,
}

impl Passive {
    /// How many failures in a row eject an upstream. Zero turns ejection off.
    pub fn failures(self) -> u32 {
        self.failures.map_or(3, Bounded::get)
    }

    pub fn eject_for(self) -> Duration {
        self.eject_for.map_or(Duration::from_secs(10), Period::get)
    }
}
