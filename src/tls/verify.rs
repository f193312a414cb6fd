//! The verifiers that rustls calls with the certificate of an upstream.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering},
};

use rustls::{
    CertificateError, DigitallySignedStruct, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::{
    signature,
    trust::{NotAfter, Policy, TrustStore},
};
use crate::{
    config::TlsVersion,
    sys::aws_lc::{Certificate, CommonName},
};

/// Verifies the certificate chain and the name of an upstream.
#[derive(Debug)]
pub struct UpstreamVerifier {
    trust: Arc<TrustStore>,
    policy: Policy,
    /// The earliest [`NotAfter`] of all the chains that it has accepted.
    first_expiry: AtomicI64,
}

impl UpstreamVerifier {
    pub fn new(trust: Arc<TrustStore>, policy: Policy) -> Self {
        Self { trust, policy, first_expiry: NotAfter::NEVER.0.into() }
    }

    /// Returns a verifier with the same rules that has not accepted any chain yet.
    pub fn renewed(&self) -> Self {
        Self::new(self.trust.clone(), self.policy)
    }

    pub fn first_expiry(&self) -> NotAfter {
        NotAfter(self.first_expiry.load(Ordering::Relaxed))
    }

    fn verify_name(
        &self,
        leaf: &CertificateDer<'_>,
        name: &ServerName<'_>,
    ) -> Result<(), rustls::Error> {
        let by_webpki =
            ParsedCertificate::try_from(leaf).map(|parsed| verify_server_name(&parsed, name));
        if matches!(by_webpki, Ok(Ok(()))) {
            return Ok(());
        }
        let parsed = Certificate::from_der(leaf).ok_or(CertificateError::BadEncoding)?;
        // The common name of a pinned certificate is as good as any other name in it, because the
        // config trusts the whole certificate.
        let is_loose = !self.policy.is_strict || self.trust.is_pinned(leaf);
        let matches = match name {
            _ if is_loose && parsed.is_for_host(&name.to_str(), CommonName::Fallback) => true,
            _ if by_webpki.is_ok() => false,
            ServerName::IpAddress(ip) => parsed.is_for_ip((*ip).into()),
            _ => parsed.is_for_host(&name.to_str(), CommonName::Ignored),
        };
        if matches {
            return Ok(());
        }
        by_webpki.unwrap_or(Err(CertificateError::NotValidForName.into()))
    }
}

impl ServerCertVerifier for UpstreamVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let not_after = self.trust.verify(leaf, issuers, self.policy, now)?;
        self.verify_name(leaf, name)?;
        self.first_expiry.fetch_min(not_after.0, Ordering::Relaxed);
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        signature::verify(TlsVersion::Tls12, message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        signature::verify(TlsVersion::Tls13, message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        signature::schemes()
    }
}

/// The verifier for `verify = false`, which accepts everything.
///
/// It skips the handshake signature too, since a signature by an unverified key proves nothing.
#[derive(Debug)]
pub struct Unverified;

impl ServerCertVerifier for Unverified {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        signature::schemes()
    }
}
