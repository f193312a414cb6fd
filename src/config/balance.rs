//! How a pool picks an upstream: `balance` and `hash_on`.

use std::fmt;

use http::HeaderName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Protocol, Template, http::is_token};

/// A load-balancing method.
///
/// The `Nginx` methods pick the same upstream as nginx does, so that both can run side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Balance {
    RoundRobin,
    LeastConn,
    RandomTwo,
    LeastLatency,
    ClientIp,
    Hash,
    NginxHash,
    NginxConsistent,
    NginxIpHash,
}

impl Balance {
    /// Returns whether this is one of evenkeel's own hash methods, as opposed to nginx's.
    pub fn is_native_hash(self) -> bool {
        matches!(self, Self::ClientIp | Self::Hash)
    }

    pub fn is_nginx_compatible(self) -> bool {
        matches!(self, Self::NginxHash | Self::NginxConsistent | Self::NginxIpHash)
    }

    /// Returns whether the method needs `hash_on`.
    pub(super) fn takes_key(self) -> bool {
        matches!(self, Self::Hash | Self::NginxHash | Self::NginxConsistent)
    }
}

/// The key that a hash method balances by.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub enum HashOn {
    /// The client's address and port.
    Client,
    /// The host of a request, the TLS server name, or the name in a DNS question.
    Host,
    Path,
    /// The path and the query.
    Target,
    Header(HeaderName),
    Cookie(CookieName),
    Query(String),
    Template(Template),
}

impl HashOn {
    /// Returns the protocols whose traffic has this key.
    pub(super) fn protocols(&self) -> &'static [Protocol] {
        use Protocol::{Dns, Http, Ntp, Tcp, Udp};
        match self {
            Self::Client | Self::Template(_) => &[Tcp, Udp, Http, Dns, Ntp],
            Self::Host => &[Tcp, Http, Dns],
            _ => &[Http],
        }
    }
}

impl TryFrom<String> for HashOn {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        const EXPECTED: &str = r#"expected "client", "host", "path", "target", "header:NAME", "cookie:NAME", "query:NAME" or a template"#;
        let (kind, name) = text.split_once(':').unwrap_or((&text, ""));
        match (kind.trim().to_ascii_lowercase().as_str(), name.trim()) {
            ("client", "") => Ok(Self::Client),
            ("host", "") => Ok(Self::Host),
            ("path", "") => Ok(Self::Path),
            ("target", "") => Ok(Self::Target),
            ("header", name) => name.parse().map(Self::Header).map_err(|_| EXPECTED),
            ("cookie", name) => name.to_owned().try_into().map(Self::Cookie).map_err(|_| EXPECTED),
            ("query", name) if !name.is_empty() => Ok(Self::Query(name.to_owned())),
            _ => {
                let template = Template::parse(&text)?;
                // A template without variables would send all traffic to one upstream.
                if template.as_literal().is_some() {
                    return Err(EXPECTED);
                }
                Ok(Self::Template(template))
            }
        }
    }
}

impl fmt::Display for HashOn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Client => f.write_str("client"),
            Self::Host => f.write_str("host"),
            Self::Path => f.write_str("path"),
            Self::Target => f.write_str("target"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{}", name.as_str()),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Template(template) => template.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct CookieName(String);

impl CookieName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for CookieName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let name = text.trim();
        is_token(name)
            .then(|| Self(name.to_owned()))
            .ok_or("expected a cookie's name, with no spaces, commas, semicolons or equals signs")
    }
}
