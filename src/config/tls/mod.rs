//! TLS settings: termination on a listener or a site, and TLS to the upstreams of a pool or its
//! health checks.

mod algorithms;
mod listener;
mod upstream;

pub use algorithms::{CipherSuite, NamedGroup};
pub use listener::{CertKeyPair, ClientAuth, ClientErrors, DynamicCert, ListenerTls, TlsBlock};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use upstream::{ServerName, TlsSetting, UpstreamTls};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub enum TlsVersion {
    #[serde(rename = "1.2")]
    Tls12,
    #[serde(rename = "1.3")]
    Tls13,
}

impl TlsVersion {
    /// Returns whether `min` is above `max`, which leaves no version to use.
    pub fn is_empty_range(min: Option<Self>, max: Option<Self>) -> bool {
        min == Some(Self::Tls13) && max == Some(Self::Tls12)
    }
}

/// The name of a protocol in ALPN, such as `h2`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct AlpnName(pub Vec<u8>);

impl TryFrom<String> for AlpnName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let name = text.trim().as_bytes();
        (1..=255)
            .contains(&name.len())
            .then(|| Self(name.to_vec()))
            .ok_or(r#"expected a protocol name of 1 to 255 bytes, such as "h2""#)
    }
}
