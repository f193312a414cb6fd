//! Certificates that are replaced while a config runs, without a reload. ACME supplies them.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use arc_swap::ArcSwapOption;
use rustls::{ServerConfig, sign::SingleCertAndKey};

use super::{identity::Identity, provider::PROVIDER};
use crate::config::{AcmeCertificate, AcmeKeyType, Config, Name};

/// What identifies an ACME certificate from one config to the next.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CertificateRequest {
    pub issuer: Name,
    /// Host names in lower case and IP addresses, sorted and without duplicates.
    pub hosts: Vec<String>,
    pub key_type: AcmeKeyType,
}

/// The current certificate for one request. It outlives the configs that use it.
#[derive(Debug, Default)]
pub struct ManagedCertificate {
    pub identity: ArcSwapOption<Identity>,
    /// An earlier certificate for some of the hosts, which is presented while there is no `identity`.
    pub previous: ArcSwapOption<Identity>,
    /// The certificates that answer TLS-ALPN-01 challenges (RFC 8737), by the server name that the
    /// authority sends. There is at most one for each host of the request.
    pub challenges: Mutex<HashMap<String, Arc<Identity>>>,
}

/// Where a config's TLS contexts look for a managed certificate. The server fills it in before it
/// applies that config.
pub type CertificateSlot = Arc<ArcSwapOption<ManagedCertificate>>;

impl CertificateRequest {
    /// Returns `None` if `config` has no issuer for `certificate`, which validation rules out.
    pub(super) fn new(config: &Config, certificate: &AcmeCertificate) -> Option<Self> {
        let hosts = certificate.hosts.iter().map(|host| host.0.trim_end_matches('.'));
        let mut hosts: Vec<_> = hosts.map(str::to_ascii_lowercase).collect();
        hosts.sort();
        hosts.dedup();
        let (issuer, _) = config.acme_issuer(certificate)?;
        Some(Self {
            issuer: issuer.clone(),
            hosts,
            key_type: certificate.key_type.unwrap_or_default(),
        })
    }
}

impl ManagedCertificate {
    /// Returns the certificate that clients get.
    pub fn to_present(&self) -> Option<Arc<Identity>> {
        self.identity.load_full().or_else(|| self.previous.load_full())
    }

    /// Returns the config for a handshake that validates `server_name`, if one is expected.
    pub(super) fn challenge_config(&self, server_name: &str) -> Option<ServerConfig> {
        let challenges = self.challenges.lock().unwrap_or_else(PoisonError::into_inner);
        let certified = challenges.get(server_name)?.certified.clone();
        let builder = ServerConfig::builder_with_provider(PROVIDER.clone());
        let mut config = builder
            .with_safe_default_protocol_versions()
            .ok()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
        config.alpn_protocols = vec![ACME_TLS_ALPN.to_vec()];
        Some(config)
    }
}

/// The ALPN protocol with which an authority asks for the answer to a challenge.
pub(super) const ACME_TLS_ALPN: &[u8] = b"acme-tls/1";
