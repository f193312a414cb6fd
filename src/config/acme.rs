//! `[acme.NAME]` and `tls.acme`: certificates that are obtained and renewed by ACME (RFC 8555).

use std::{fmt, path::PathBuf};

use http::Uri;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Config, FilePath, HostPattern, Name, OneOrMany, OrFalse, Protocol, ServerName, Site,
    forms::{FromShorthand, is_default},
};

/// `[acme.NAME]`: a certificate authority, and our account with it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AcmeIssuer {
    /// The URL of the authority's ACME directory.
    ///
    /// Default: Let's Encrypt, `"https://acme-v02.api.letsencrypt.org/directory"`.
    pub directory: Option<AcmeUrl>,
    /// An email address at which the authority can reach you, or a list of addresses.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub contact: OneOrMany<Contact>,
    /// Whether you agree to the authority's terms of service. Most authorities require your
    /// agreement.
    ///
    /// Required: in every table.
    pub accept_terms: Option<bool>,
    /// How control of a host is proved: `"http-01"` on port 80, or `"tls-alpn-01"` on port 443.
    ///
    /// Default: `"http-01"` if the config has an http listener without `tls`, and otherwise
    /// `"tls-alpn-01"`.
    pub challenge: Option<AcmeChallenge>,
    /// The directory that keeps the account, the certificates and their keys. With `false`, they
    /// are kept only in memory, and every start orders new certificates.
    ///
    /// Default: `"/var/lib/evenkeel/acme"`.
    pub state_directory: Option<OrFalse<FilePath>>,
    /// The name of one of the authority's certificate profiles, such as `"shortlived"`.
    ///
    /// Default: the authority's choice.
    pub profile: Option<Name>,
    /// The key identifier for an external account binding, which some authorities require.
    ///
    /// Default: none.
    pub external_account_id: Option<String>,
    /// A file with the MAC key of the external account binding, in base64url.
    ///
    /// Default: none.
    pub external_account_key: Option<FilePath>,
    /// A PEM file with the certificate authorities that the ACME server itself is verified against.
    ///
    /// Default: the system's root certificates.
    pub ca: Option<FilePath>,
    /// Whether the ACME server's certificate is verified.
    ///
    /// Default: `true`.
    pub verify: Option<bool>,
}

impl AcmeIssuer {
    pub fn directory(&self) -> &str {
        self.directory.as_ref().map_or(LETS_ENCRYPT, |url| &url.0)
    }

    /// Returns the state directory, or `None` if nothing is to be stored.
    pub fn state_directory(&self, config: &Config) -> Option<PathBuf> {
        if self.state_directory.is_none() {
            return Some(DEFAULT_STATE_DIRECTORY.into());
        }
        let directory = super::enabled(self.state_directory.as_ref())?;
        Some(directory.relative_to(&config.directory).as_path().to_owned())
    }

    pub fn challenge(&self, config: &Config) -> AcmeChallenge {
        let default = if config.has_cleartext_http() {
            AcmeChallenge::Http01
        } else {
            AcmeChallenge::TlsAlpn01
        };
        self.challenge.unwrap_or(default)
    }
}

impl Config {
    /// Returns the issuer that `certificate` names, or the only issuer if it names none.
    pub fn acme_issuer(&self, certificate: &AcmeCertificate) -> Option<(&Name, &AcmeIssuer)> {
        match &certificate.issuer {
            Some(name) => self.acme_issuers.get_key_value(name),
            None if self.acme_issuers.len() == 1 => self.acme_issuers.first_key_value(),
            None => None,
        }
    }

    fn has_cleartext_http(&self) -> bool {
        let mut listeners = self.listeners.iter();
        listeners.any(|listener| listener.protocol == Protocol::Http && listener.tls.is_none())
    }
}

/// `tls.acme`: one certificate to obtain.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AcmeCertificate {
    /// The host names and IP addresses that the certificate is for. Wildcards are not allowed.
    ///
    /// Default: the names in the site's `host` that are neither wildcards nor regexes.
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: OneOrMany<ServerName>,
    /// The name of the `[acme.NAME]` table to order from.
    ///
    /// Default: the config's `[acme.NAME]` table, if it has only one.
    pub issuer: Option<Name>,
    /// The type of the certificate's key: `"p256"`, `"p384"`, `"p521"`, `"rsa2048"`, `"rsa3072"` or
    /// `"rsa4096"`.
    ///
    /// Default: `"p256"`.
    pub key_type: Option<AcmeKeyType>,
}

impl AcmeCertificate {
    /// Takes the exact hosts of `site`, unless the certificate has hosts of its own.
    pub(super) fn default_to_hosts_of(&mut self, site: &Site) {
        if !self.hosts.is_empty() {
            return;
        }
        let exact = site.host.iter().filter_map(|host| match host {
            HostPattern::Exact(name) => name.trim_matches(['[', ']']).to_owned().try_into().ok(),
            _ => None,
        });
        self.hosts = exact.collect();
    }
}

impl FromShorthand for AcmeCertificate {
    /// Takes `true`, or one host.
    fn from_shorthand(text: String) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().parse() {
            Ok(true) => Ok(Self::default()),
            Ok(false) => {
                Err("expected `true`, a host or a table; to do without ACME, remove the key".into())
            }
            Err(_) => Ok(Self { hosts: OneOrMany(vec![text.try_into()?]), ..Self::default() }),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum AcmeChallenge {
    #[serde(rename = "http-01")]
    Http01,
    #[serde(rename = "tls-alpn-01")]
    TlsAlpn01,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum AcmeKeyType {
    #[default]
    P256,
    P384,
    P521,
    Rsa2048,
    Rsa3072,
    Rsa4096,
}

impl fmt::Display for AcmeKeyType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The URL of an ACME directory.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct AcmeUrl(String);

impl TryFrom<String> for AcmeUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        // RFC 8555, section 6.1, requires HTTPS.
        if !text.parse::<Uri>().is_ok_and(|url| url.scheme_str() == Some("https")) {
            return Err("expected the URL of an ACME directory, which begins with https://");
        }
        Ok(Self(text.to_owned()))
    }
}

/// A contact for an account, as a URL. An email address becomes a `mailto:` URL.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct Contact(pub String);

impl TryFrom<String> for Contact {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        if text.contains(char::is_whitespace) || !text.contains([':', '@']) || text.contains(',') {
            return Err(r#"expected one email address, such as "ops@example.com""#);
        }
        Ok(Self(if text.contains(':') { text.to_owned() } else { format!("mailto:{text}") }))
    }
}

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

const DEFAULT_STATE_DIRECTORY: &str = "/var/lib/evenkeel/acme";
