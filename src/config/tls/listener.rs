//! `[listener.tls]` and `[listener.site.tls]`: TLS termination.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AlpnName, CipherSuite, NamedGroup, TlsVersion};
use crate::config::{
    AcmeCertificate, Bounded, Config, ConfigDuration, FilePath, KeyPath, Listener, Protocol,
    Shorthand, Site, Size, Template, forms::is_default,
};

/// `[listener.tls]`: TLS termination. A site's `tls` has the same keys.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ListenerTls {
    /// A PEM file with the server certificate, followed by its issuers.
    ///
    /// Required: unless there are `certificates`, `dynamic_certificates`, `acme` or `supplied`.
    pub cert: Option<FilePath>,
    /// A PEM file with the certificate's private key.
    ///
    /// Default: read from the `cert` file.
    pub key: Option<FilePath>,
    /// A file with the [OCSP response to staple](tls.md#ocsp-stapling) to `cert`, in DER.
    ///
    /// Default: none.
    pub ocsp_response: Option<FilePath>,
    /// More certificates, for other names or key types. Each is a table:
    /// `{ cert = "…", key = "…" }`.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub certificates: Vec<CertKeyPair>,
    /// Certificates whose [paths have variables](tls.md#certificate-paths-with-variables), and
    /// which are read during the handshake. Each is a table: `{ cert = "…", key = "…" }`.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub dynamic_certificates: Vec<DynamicCert>,
    /// Obtains and renews a certificate by [ACME](acme.md). It takes a host name, a
    /// [table](#listenertlsacme), or `true` for the hosts of each site.
    ///
    /// Default: none.
    pub acme: Option<Shorthand<AcmeCertificate>>,
    /// Whether a program that embeds the library [supplies certificates](embedding.md#certificates).
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub supplied: bool,
    /// A file with the passphrase of encrypted keys. If it has several lines, each is tried.
    ///
    /// Default: none.
    pub passphrase_file: Option<FilePath>,
    /// Whether every handshake is refused with the alert `unrecognized_name`. On the default site,
    /// this refuses every client whose server name (SNI) matches no other site.
    ///
    /// Default: `false`.
    pub reject_handshake: Option<bool>,
    /// Turns on mutual TLS (mTLS). It names a PEM file with the certificate authorities that client
    /// certificates are verified against; see [what a CA file
    /// trusts](certificates.md#what-a-ca-file-trusts).
    ///
    /// Default: none.
    pub client_ca: Option<FilePath>,
    /// Works like `client_ca`, but the names of these authorities are not sent to clients. It can
    /// be used with `client_ca` or instead of it.
    ///
    /// Default: none.
    pub client_trusted_ca: Option<FilePath>,
    /// A PEM file with [certificate revocation lists](certificates.md#revocation-lists) for the
    /// clients' chains.
    ///
    /// Default: none.
    pub client_crl: Option<FilePath>,
    /// Whether a client certificate is `"required"` or `"optional"`. An invalid certificate is
    /// refused either way. `"optional-no-ca"` also lets in a certificate from an unknown authority,
    /// and `"off"` asks for none.
    ///
    /// Default: `"required"`.
    pub client_auth: Option<ClientAuth>,
    /// The maximum number of intermediate certificates between a client's certificate and its
    /// authority.
    ///
    /// Default: `6`.
    pub client_depth: Option<Bounded<0, 100>>,
    /// Whether a client's chain may end at any trusted certificate. With `false`, it must reach a
    /// self-signed certificate in `client_ca` or `client_trusted_ca`.
    ///
    /// Default: `true`.
    pub client_partial_chain: Option<bool>,
    /// Whether client certificates are verified strictly. `false` also accepts a certificate that
    /// passes only OpenSSL's [looser rules](certificates.md#strict-and-loose-rules).
    ///
    /// Default: `true`.
    pub client_strict: Option<bool>,
    /// How a client with an invalid or missing certificate is refused. `"alert"` fails the
    /// handshake. `"http"` answers its requests with 400, or with the error page for 495 (invalid)
    /// or 496 (missing).
    ///
    /// Default: `"alert"`.
    pub client_errors: Option<ClientErrors>,
    /// The lowest TLS version to accept: `"1.2"` or `"1.3"`.
    ///
    /// Default: `"1.2"`.
    pub min_version: Option<TlsVersion>,
    /// The highest TLS version to accept: `"1.2"` or `"1.3"`.
    ///
    /// Default: `"1.3"`.
    pub max_version: Option<TlsVersion>,
    /// The [cipher suites](tls.md#cipher-suites-and-groups) to accept, most preferred first. If
    /// the list has no suite for a TLS version, all the suites of that version stay enabled.
    ///
    /// Default: all.
    pub ciphers: Option<Vec<CipherSuite>>,
    /// Whether the cipher suite is chosen by the order of `ciphers` instead of by the client's
    /// preference.
    ///
    /// Default: `false`.
    pub prefer_server_ciphers: Option<bool>,
    /// The [groups](tls.md#cipher-suites-and-groups) (curves) to accept for the key exchange.
    ///
    /// Default: `["X25519MLKEM768", "X25519", "secp256r1", "secp384r1", "secp521r1"]`.
    pub groups: Option<Vec<NamedGroup>>,
    /// The maximum amount of data in one TLS record, from 32 bytes to 16 KiB. A client cannot
    /// decrypt a record until all of it has arrived.
    ///
    /// Default: `"16KiB"`.
    pub record_size: Option<Size<32, { 16 << 10 }>>,
    /// The ALPN protocols to offer, most preferred first. For http, leave out `h2` to disable
    /// HTTP/2 for a site.
    ///
    /// Default: `["h2", "http/1.1", "http/1.0"]` for http, and none for tcp.
    pub alpn: Option<Vec<AlpnName>>,
    /// Whether clients get tickets with which to [resume their
    /// sessions](tls.md#session-resumption).
    ///
    /// Default: `true`.
    pub session_tickets: Option<bool>,
    /// Files of at least 32 random bytes, from which the keys for tickets are derived. Replicas
    /// that share these files can resume each other's sessions. The first file's key encrypts new
    /// tickets, and every file's key can decrypt.
    ///
    /// Default: random keys that change every six hours.
    pub session_ticket_keys: Option<Vec<FilePath>>,
    /// The maximum number of sessions that are cached in memory for clients without a ticket, up to
    /// 1,000,000. `0` turns the cache off.
    ///
    /// Default: `4096`.
    pub session_cache: Option<Bounded<0, 1_000_000>>,
    /// How long after its full handshake a session can be resumed. `"0s"` turns resumption off.
    ///
    /// Default: `"12h"`.
    pub session_timeout: Option<ConfigDuration>,
}

/// The TLS settings that are in effect for a listener, or for one of its sites.
pub struct TlsBlock<'a> {
    /// The position of the `tls` table in the config. A site that has none has its listener's.
    pub path: KeyPath,
    /// This is `None` for the handshakes and requests that match no site.
    pub site: Option<&'a Site>,
    pub settings: ListenerTls,
}

impl Config {
    /// Returns the position of a `tls.supplied` that is set, if there is one.
    pub fn supplied_certificate_key(&self) -> Option<KeyPath> {
        let listeners = self.listeners.iter().enumerate();
        let mut blocks = listeners.flat_map(|(index, listener)| {
            listener.tls_blocks(&KeyPath::of("listener").index(index))
        });
        blocks.find(|block| block.settings.supplied).map(|block| block.path.key("supplied"))
    }
}

impl Listener {
    /// Returns the TLS settings of each site, and then those for what matches no site. `path` is the
    /// listener's position in the config.
    pub fn tls_blocks(&self, path: &KeyPath) -> Vec<TlsBlock<'_>> {
        let Some(outer) = &self.tls else { return Vec::new() };
        let mut blocks = Vec::new();
        for (index, site) in self.sites.iter().enumerate() {
            let (path, mut settings) = match &site.tls {
                Some(own) => (path.key("site").index(index).key("tls"), own.inheriting_from(outer)),
                None => (path.key("tls"), outer.clone()),
            };
            if let Some(Shorthand(acme)) = &mut settings.acme {
                acme.default_to_hosts_of(site);
            }
            blocks.push(TlsBlock { path, site: Some(site), settings });
        }
        let mut settings = outer.clone();
        let has_own_certificate = outer.has_certificate_files()
            || outer.supplied
            || outer.acme.as_ref().is_some_and(|acme| !acme.hosts.is_empty());
        if !has_own_certificate && !self.sites.is_empty() {
            // The listener's rules for clients still apply to a request whose host has no site.
            settings.reject_handshake = Some(true);
        }
        blocks.push(TlsBlock { path: path.key("tls"), site: None, settings });
        blocks
    }

    /// Returns the ALPN names of the protocols that the listener speaks over TCP, most preferred
    /// first. A tcp listener speaks none itself.
    pub fn alpn_protocols(&self) -> &'static [&'static str] {
        match self.protocol {
            Protocol::Http if self.allows_http2() => &["h2", "http/1.1", "http/1.0"],
            Protocol::Http => &["http/1.1", "http/1.0"],
            Protocol::Dns => &["dot"],
            Protocol::Tcp | Protocol::Udp | Protocol::Ntp => &[],
        }
    }

    /// Returns the templates in the `tls` tables of the listener and its sites.
    pub fn tls_templates(&self) -> impl Iterator<Item = &Template> {
        let tables =
            self.tls.iter().chain(self.sites.iter().filter_map(|site| site.tls.as_deref()));
        tables.flat_map(|tls| &tls.dynamic_certificates).flat_map(DynamicCert::templates)
    }
}

impl ListenerTls {
    pub fn verifies_clients(&self) -> bool {
        match self.client_auth {
            Some(ClientAuth::Off) => false,
            Some(ClientAuth::OptionalNoCa) => true,
            // Without a CA file this lets no certificate in, as some nginx configs ask.
            Some(_) if self.client_errors == Some(ClientErrors::Http) => true,
            _ => self.has_client_ca(),
        }
    }

    pub fn has_client_ca(&self) -> bool {
        self.client_ca.is_some() || self.client_trusted_ca.is_some()
    }

    pub fn has_certificate(&self) -> bool {
        self.has_certificate_files() || self.acme.is_some() || self.supplied
    }

    fn has_certificate_files(&self) -> bool {
        self.cert.is_some()
            || !self.certificates.is_empty()
            || !self.dynamic_certificates.is_empty()
    }

    pub fn rejects_handshakes(&self) -> bool {
        self.reject_handshake == Some(true)
    }

    /// Returns every certificate with its position below `path`. The first is the default, for
    /// clients whose server name matches no certificate.
    pub fn cert_key_pairs(&self, path: &KeyPath) -> Vec<(KeyPath, CertKeyPair)> {
        let first = self.cert.clone().map(|cert| {
            let ocsp_response = self.ocsp_response.clone();
            (path.clone(), CertKeyPair { cert, key: self.key.clone(), ocsp_response })
        });
        let more = self.certificates.iter().cloned().enumerate();
        first
            .into_iter()
            .chain(more.map(|(index, pair)| (path.key("certificates").index(index), pair)))
            .collect()
    }

    /// Returns a site's settings, with each key that it lacks taken from `outer`. A site that has a
    /// certificate inherits no other. One that has a CA file inherits neither the other CA file nor
    /// `client_auth`, which could be `off`.
    fn inheriting_from(&self, outer: &Self) -> Self {
        let certificates = if self.has_certificate() || self.key.is_some() { self } else { outer };
        let authorities = if self.has_client_ca() { self } else { outer };
        Self {
            cert: certificates.cert.clone(),
            key: certificates.key.clone(),
            ocsp_response: self.ocsp_response.clone().or(certificates.ocsp_response.clone()),
            certificates: certificates.certificates.clone(),
            dynamic_certificates: certificates.dynamic_certificates.clone(),
            acme: certificates.acme.clone(),
            supplied: certificates.supplied,
            passphrase_file: self.passphrase_file.clone().or(outer.passphrase_file.clone()),
            reject_handshake: self.reject_handshake.or(certificates.reject_handshake),
            client_ca: authorities.client_ca.clone(),
            client_trusted_ca: authorities.client_trusted_ca.clone(),
            client_crl: self.client_crl.clone().or(outer.client_crl.clone()),
            client_auth: self.client_auth.or(authorities.client_auth),
            client_depth: self.client_depth.or(outer.client_depth),
            client_partial_chain: self.client_partial_chain.or(outer.client_partial_chain),
            client_strict: self.client_strict.or(outer.client_strict),
            client_errors: self.client_errors.or(outer.client_errors),
            min_version: self.min_version.or(outer.min_version),
            max_version: self.max_version.or(outer.max_version),
            ciphers: self.ciphers.clone().or(outer.ciphers.clone()),
            prefer_server_ciphers: self.prefer_server_ciphers.or(outer.prefer_server_ciphers),
            groups: self.groups.clone().or(outer.groups.clone()),
            record_size: self.record_size.or(outer.record_size),
            alpn: self.alpn.clone().or(outer.alpn.clone()),
            session_tickets: self.session_tickets.or(outer.session_tickets),
            session_ticket_keys: self
                .session_ticket_keys
                .clone()
                .or(outer.session_ticket_keys.clone()),
            session_cache: self.session_cache.or(outer.session_cache),
            session_timeout: self.session_timeout.or(outer.session_timeout),
        }
    }
}

/// The files of a certificate chain and its private key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CertKeyPair {
    /// A PEM file with the certificate, followed by its issuers.
    pub cert: FilePath,
    /// A PEM file with the certificate's private key.
    ///
    /// Default: read from the `cert` file.
    pub key: Option<FilePath>,
    /// A file with the OCSP response to staple to this certificate, in DER.
    ///
    /// Default: none.
    pub ocsp_response: Option<FilePath>,
}

/// The files of a certificate and its key, whose paths have variables.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DynamicCert {
    /// The path of a PEM file with the certificate, followed by its issuers.
    pub cert: Template,
    /// The path of a PEM file with the certificate's private key.
    ///
    /// Default: read from the `cert` file.
    pub key: Option<Template>,
}

impl DynamicCert {
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        std::iter::once(&self.cert).chain(&self.key)
    }
}

/// Whether a client must present a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ClientAuth {
    Required,
    /// A client may omit its certificate, but an invalid one is still refused.
    Optional,
    /// Like `optional`, but the certificate need not come from a trusted authority.
    OptionalNoCa,
    /// No client is asked for a certificate.
    Off,
}

/// How a client learns that its certificate is invalid or missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ClientErrors {
    /// The handshake fails with a TLS alert.
    Alert,
    /// The handshake completes, and each request gets an error response.
    Http,
}
