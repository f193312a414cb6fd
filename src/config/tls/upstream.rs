//! `[pool.NAME.tls]`: TLS to the upstreams of a pool, or for its health checks.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{CertKeyPair, CipherSuite, TlsVersion};
use crate::config::{
    Bounded, FilePath, HostName,
    forms::{TextOrTable, without_defaults},
};

/// The `tls` of a pool or a health check, written as `true`, `false` or a table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TlsSetting {
    Off,
    On,
    Custom(Box<UpstreamTls>),
}

impl TlsSetting {
    /// Returns the settings, or `None` if TLS is off.
    pub fn settings(&self) -> Option<UpstreamTls> {
        match self {
            Self::Off => None,
            Self::On => Some(UpstreamTls::default()),
            Self::Custom(settings) => Some((**settings).clone()),
        }
    }
}

impl<'de> Deserialize<'de> for TlsSetting {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match TextOrTable::deserialize(deserializer)? {
            TextOrTable::Table(settings) => Ok(Self::Custom(settings)),
            TextOrTable::Text(text) => match text.trim().to_ascii_lowercase().parse() {
                Ok(true) => Ok(Self::On),
                Ok(false) => Ok(Self::Off),
                Err(_) => Err(de::Error::custom("expected `true`, `false` or a table")),
            },
        }
    }
}

impl Serialize for TlsSetting {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Off => serializer.serialize_bool(false),
            Self::On => serializer.serialize_bool(true),
            Self::Custom(settings) => without_defaults(&**settings, serializer),
        }
    }
}

/// `[pool.NAME.tls]`: TLS to upstreams.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[expect(clippy::struct_excessive_bools, reason = "each is a setting of its own")]
pub struct UpstreamTls {
    /// A PEM file with the certificate authorities to trust instead of the system's.
    ///
    /// Default: the system's root certificates.
    pub ca: Option<FilePath>,
    /// The name that is sent as SNI, and that the upstream's certificate must match.
    ///
    /// Default: each upstream's host as written.
    pub server_name: Option<ServerName>,
    /// Whether the upstream's certificate is verified. `false` accepts any certificate.
    ///
    /// Default: `true`.
    pub verify: bool,
    /// The maximum number of intermediate certificates between an upstream's certificate and its
    /// authority.
    ///
    /// Default: `6`.
    pub depth: Option<Bounded<0, 100>>,
    /// Whether an upstream's chain may end at any trusted certificate. With `false`, it must reach
    /// a self-signed certificate in `ca`.
    ///
    /// Default: `true`.
    pub partial_chain: bool,
    /// Whether upstream certificates are verified strictly. `false` also accepts a certificate that
    /// passes only OpenSSL's [looser rules](certificates.md#strict-and-loose-rules), such as one
    /// that names its host only in the common name.
    ///
    /// Default: `true`.
    pub strict: bool,
    /// A PEM file with [certificate revocation lists](certificates.md#revocation-lists) for the
    /// upstreams' chains.
    ///
    /// Default: none.
    pub crl: Option<FilePath>,
    /// The [cipher suites](tls.md#cipher-suites-and-groups) to offer, most preferred first.
    ///
    /// Default: all.
    pub ciphers: Option<Vec<CipherSuite>>,
    /// The lowest TLS version to offer: `"1.2"` or `"1.3"`.
    ///
    /// Default: `"1.2"`.
    pub min_version: Option<TlsVersion>,
    /// The highest TLS version to offer: `"1.2"` or `"1.3"`.
    ///
    /// Default: `"1.3"`.
    pub max_version: Option<TlsVersion>,
    /// Whether the server name is sent in the handshake (SNI).
    ///
    /// Default: `true`.
    pub sni: bool,
    /// Whether TLS sessions are resumed.
    ///
    /// Default: `true`.
    pub resume: bool,
    /// A PEM file with a client certificate to present to upstreams, for mutual TLS.
    ///
    /// Default: none.
    pub cert: Option<FilePath>,
    /// A PEM file with the client certificate's private key.
    ///
    /// Default: read from the `cert` file.
    pub key: Option<FilePath>,
    /// A file with the passphrase of an encrypted `key`. If it has several lines, each is tried.
    ///
    /// Default: none.
    pub passphrase_file: Option<FilePath>,
}

impl Default for UpstreamTls {
    fn default() -> Self {
        Self {
            ca: None,
            server_name: None,
            verify: true,
            depth: None,
            partial_chain: true,
            strict: true,
            crl: None,
            ciphers: None,
            min_version: None,
            max_version: None,
            sni: true,
            resume: true,
            cert: None,
            key: None,
            passphrase_file: None,
        }
    }
}

impl UpstreamTls {
    /// Returns the certificate to present to upstreams, if there is one.
    pub fn client_cert(&self) -> Option<CertKeyPair> {
        self.cert.clone().map(|cert| CertKeyPair {
            cert,
            key: self.key.clone(),
            ocsp_response: None,
        })
    }
}

/// The host name or IP address that an upstream's certificate is verified against.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct ServerName(pub String);

impl TryFrom<String> for ServerName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        if text.parse::<IpAddr>().is_err() && HostName::parse(text).is_none() {
            return Err("expected a host name or an IP address, with no port");
        }
        Ok(Self(text.to_owned()))
    }
}
