//! A certificate chain with the key that belongs to it.

use std::sync::Arc;

use rustls::{
    pki_types::{CertificateDer, PrivateKeyDer},
    sign::{CertifiedKey, SigningKey},
};
use x509_parser::{extensions::GeneralName, prelude::X509Certificate};

use super::{
    constraints,
    pem::{self, Passphrases, PemError},
    provider::PROVIDER,
    rsa_pss::PssKey,
};
use crate::sys::aws_lc::{Certificate, PrivateKey};

#[derive(Debug)]
pub struct Identity {
    pub certified: Arc<CertifiedKey>,
    /// The DNS names of the leaf certificate in lower case, including wildcards such as
    /// `*.example.com`.
    pub names: Vec<String>,
    /// When the leaf certificate becomes valid, as a Unix time in seconds.
    #[cfg(feature = "acme")]
    pub begins: i64,
    /// When the leaf certificate expires, as a Unix time in seconds.
    pub expires: i64,
}

impl Identity {
    /// Fails unless the first certificate of `chain` has the public half of `key`. `ocsp` is the
    /// response to staple.
    pub(super) fn new(
        chain: Vec<CertificateDer<'static>>,
        key: &PrivateKey,
        ocsp: Option<Vec<u8>>,
    ) -> Result<Self, PemError> {
        let has_key = |der: &CertificateDer<'_>| {
            Certificate::from_der(der).is_some_and(|certificate| key.belongs_to(&certificate))
        };
        match chain.iter().position(has_key) {
            Some(0) => {}
            Some(_) => return Err(PemError::OutOfOrder),
            None => return Err(PemError::Mismatch),
        }
        let leaf = constraints::parse(&chain[0]).map_err(|_| PemError::Damaged)?;
        let key = signing_key(key, &leaf).ok_or(PemError::Unsupported)?;
        Ok(Self {
            names: names(&leaf),
            #[cfg(feature = "acme")]
            begins: leaf.validity().not_before.timestamp(),
            expires: leaf.validity().not_after.timestamp(),
            certified: Arc::new(CertifiedKey { cert: chain, key, ocsp }),
        })
    }

    pub(super) fn from_files(
        cert: &[u8],
        key: &[u8],
        passphrases: &Passphrases,
    ) -> Result<Self, PemError> {
        Self::new(pem::certificates(cert)?, &pem::key(key, passphrases)?, None)
    }

    /// Parses a chain and its key, which is not encrypted. One file may hold both.
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, PemError> {
        Self::from_files(chain, key, &Passphrases::default())
    }
}

fn signing_key(key: &PrivateKey, leaf: &X509Certificate<'_>) -> Option<Arc<dyn SigningKey>> {
    let load = |der| PROVIDER.key_provider.load_private_key(der).ok();
    if key.is_rsa_pss() {
        let ordinary = load(PrivateKeyDer::Pkcs1(key.to_pkcs1()?.into()))?;
        return Some(Arc::new(PssKey::new(ordinary, leaf.public_key())));
    }
    load(PrivateKeyDer::Pkcs8(key.to_pkcs8()?.into()))
}

/// Returns the DNS names of `leaf`. The common name is used only if the certificate has no subject
/// alternative names.
fn names(leaf: &X509Certificate<'_>) -> Vec<String> {
    let Ok(Some(alternatives)) = leaf.subject_alternative_name() else {
        let common = leaf.subject().iter_common_name().filter_map(|name| name.as_str().ok());
        return common.map(str::to_ascii_lowercase).collect();
    };
    let names = alternatives.value.general_names.iter().filter_map(|name| match name {
        GeneralName::DNSName(name) => Some(name.to_ascii_lowercase()),
        _ => None,
    });
    names.collect()
}
