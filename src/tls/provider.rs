//! The protocol versions, cipher suites and key exchange groups that rustls is given.

use std::sync::{Arc, LazyLock};

use aws_lc_rs::agreement::{self, ECDH_P521, PrivateKey, PublicKey, UnparsedPublicKey};
use rustls::{
    PeerMisbehaved, SupportedProtocolVersion,
    crypto::{
        ActiveKeyExchange, CryptoProvider, GetRandomFailed, SharedSecret, SupportedKxGroup,
        aws_lc_rs::{ALL_KX_GROUPS, default_provider},
    },
    version::{TLS12, TLS13},
};

use crate::config::{CipherSuite, NamedGroup, TlsVersion};

/// The crypto provider. It is always passed to rustls explicitly, because a program that embeds
/// this library may have installed a different default, or none.
pub static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
    let mut provider = default_provider();
    provider.kx_groups.push(&Secp521r1);
    Arc::new(provider)
});

/// Returns a provider with these suites and groups, in their order. A TLS version for which
/// `ciphers` has no suite keeps all of its own.
pub fn restricted(
    ciphers: Option<&[CipherSuite]>,
    groups: Option<&[NamedGroup]>,
) -> Arc<CryptoProvider> {
    if ciphers.is_none() && groups.is_none() {
        return PROVIDER.clone();
    }
    let mut provider = CryptoProvider::clone(&PROVIDER);
    if let Some(ciphers) = ciphers {
        let position = |code: u16| ciphers.iter().position(|suite| suite.code == code);
        let is_listed = |version| ciphers.iter().any(|suite| suite.version() == version);
        provider.cipher_suites.retain(|suite| {
            let version =
                if suite.tls13().is_some() { TlsVersion::Tls13 } else { TlsVersion::Tls12 };
            !is_listed(version) || position(suite.suite().into()).is_some()
        });
        provider.cipher_suites.sort_by_key(|suite| position(suite.suite().into()));
    }
    if let Some(groups) = groups {
        let find = |group: &NamedGroup| {
            let mut all = ALL_KX_GROUPS.iter().chain(&PROVIDER.kx_groups).copied();
            all.find(|other| u16::from(other.name()) == group.code)
        };
        provider.kx_groups = groups.iter().filter_map(find).collect();
    }
    Arc::new(provider)
}

pub fn protocol_versions(
    min: Option<TlsVersion>,
    max: Option<TlsVersion>,
) -> Vec<&'static SupportedProtocolVersion> {
    let mut versions = Vec::new();
    if max != Some(TlsVersion::Tls12) {
        versions.push(&TLS13);
    }
    if min != Some(TlsVersion::Tls13) {
        versions.push(&TLS12);
    }
    versions
}

/// ECDHE on P-521, which rustls leaves out. In TLS 1.2, a server may use a certificate on that
/// curve only if the client lists it as a group (RFC 8422, section 5.1).
#[derive(Debug)]
struct Secp521r1;

struct Secp521r1Exchange {
    private: PrivateKey,
    public: PublicKey,
}

impl SupportedKxGroup for Secp521r1 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, rustls::Error> {
        let private = PrivateKey::generate(&ECDH_P521).map_err(|_| GetRandomFailed)?;
        let public = private.compute_public_key().map_err(|_| GetRandomFailed)?;
        Ok(Box::new(Secp521r1Exchange { private, public }))
    }

    fn name(&self) -> rustls::NamedGroup {
        rustls::NamedGroup::secp521r1
    }
}

impl ActiveKeyExchange for Secp521r1Exchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, rustls::Error> {
        let invalid = rustls::Error::from(PeerMisbehaved::InvalidKeyShare);
        // TLS allows only this encoding of a point, but AWS-LC would take others too.
        if peer.first() != Some(&UNCOMPRESSED_POINT) {
            return Err(invalid);
        }
        let peer = UnparsedPublicKey::new(&ECDH_P521, peer);
        agreement::agree(&self.private, peer, invalid, |secret| Ok(secret.into()))
    }

    fn pub_key(&self) -> &[u8] {
        self.public.as_ref()
    }

    fn group(&self) -> rustls::NamedGroup {
        Secp521r1.name()
    }
}

const UNCOMPRESSED_POINT: u8 = 4;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rustls_has_every_suite_and_group_that_a_config_can_name() {
        let provider = restricted(Some(&CipherSuite::ALL), Some(&NamedGroup::ALL));
        let suites: Vec<u16> =
            provider.cipher_suites.iter().map(|own| own.suite().into()).collect();
        let groups: Vec<u16> = provider.kx_groups.iter().map(|own| own.name().into()).collect();
        assert_eq!(suites, CipherSuite::ALL.map(|suite| suite.code));
        assert_eq!(groups, NamedGroup::ALL.map(|group| group.code));
    }
}
