//! Chooses among the certificates of one TLS context, by server name and by type of key.

use std::{collections::HashMap, sync::Arc};

use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::{handshake::Handshake, identity::Identity, managed::CertificateSlot};
use crate::session::HandshakeDetails;

#[derive(Debug)]
pub struct CertificateResolver {
    all: Vec<Arc<Identity>>,
    /// The certificates by the names that they are valid for. It is empty if there is only one.
    by_name: HashMap<String, Vec<Arc<Identity>>>,
    managed: Option<CertificateSlot>,
}

impl CertificateResolver {
    pub fn new(all: Vec<Arc<Identity>>, managed: Option<CertificateSlot>) -> Self {
        let mut by_name = HashMap::<_, Vec<_>>::new();
        if all.len() > 1 || managed.is_some() {
            for identity in &all {
                for name in &identity.names {
                    by_name.entry(name.clone()).or_default().push(identity.clone());
                }
            }
        }
        Self { all, by_name, managed }
    }

    /// Returns the certificate from ACME, once there is one.
    fn managed_identity(&self) -> Option<Arc<Identity>> {
        self.managed.as_ref()?.load().as_ref()?.to_present()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty() && self.managed_identity().is_none()
    }

    /// Returns whether the only certificate is one that ACME has yet to obtain.
    pub fn awaits_acme(&self) -> bool {
        self.managed.is_some() && self.is_empty()
    }

    /// Returns the first certificate whose key supports one of the client's signature schemes.
    /// Those for the server name come first, exact matches before wildcards.
    fn choose(
        &self,
        hello: &ClientHello<'_>,
        dynamic: &[Arc<Identity>],
    ) -> Option<Arc<CertifiedKey>> {
        let managed = self.managed_identity();
        if let ([only], [], None) = (&self.all[..], dynamic, &managed) {
            return Some(only.certified.clone());
        }
        let name = hello.server_name().unwrap_or_default().trim_end_matches('.');
        let wildcard =
            name.split_once('.').and_then(|(_, parent)| self.by_name.get(&format!("*.{parent}")));
        let managed_for_name =
            managed.iter().filter(|identity| identity.names.iter().any(|own| own == name));
        let files_for_name = [self.by_name.get(name), wildcard].into_iter().flatten().flatten();
        let for_name = dynamic.iter().chain(managed_for_name).chain(files_for_name);
        let mut keys =
            for_name.chain(&self.all).chain(&managed).map(|identity| &identity.certified);
        keys.find(|certified| certified.key.choose_scheme(hello.signature_schemes()).is_some())
            .cloned()
    }
}

impl ResolvesServerCert for CertificateResolver {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Handshake::with_current(|handshake| {
            let chosen = self.choose(&hello, &handshake.dynamic_certificates)?;
            if let Some(details) = &mut handshake.details {
                record_details(details, &hello, &chosen);
            }
            Some(chosen)
        })?
    }
}

fn record_details(details: &mut HandshakeDetails, hello: &ClientHello<'_>, chosen: &CertifiedKey) {
    fn codes<T: Copy + Into<u16>>(list: &[T]) -> Vec<u16> {
        list.iter().take(MAX_RECORDED).map(|&item| item.into()).collect()
    }
    details.offered_ciphers = codes(hello.cipher_suites());
    details.offered_groups = codes(hello.named_groups().unwrap_or_default());
    details.offered_signature_schemes = codes(hello.signature_schemes());
    let signer = chosen.key.choose_scheme(hello.signature_schemes());
    details.signature_scheme = signer.map(|signer| signer.scheme().into());
}

/// The most entries that are kept of each list in a `ClientHello`. OpenSSL has fewer suites in all.
const MAX_RECORDED: usize = 256;
