//! Verifies the signature by which a peer proves that it has the key of its certificate.
//!
//! rustls's own functions for this refuse a certificate that webpki cannot parse, such as one of
//! X.509 version 1. These need only the public key.

use rustls::{
    CertificateError, DigitallySignedStruct, PeerMisbehaved, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::verify_tls13_signature_with_raw_key,
    pki_types::{CertificateDer, SubjectPublicKeyInfoDer},
};
use webpki::RawPublicKeyEntity;

use super::{constraints, provider::PROVIDER, rsa_pss};
use crate::config::TlsVersion;

pub fn schemes() -> Vec<SignatureScheme> {
    let mut schemes = PROVIDER.signature_verification_algorithms.supported_schemes();
    schemes.extend(rsa_pss::SCHEMES.iter().map(|pss| pss.scheme));
    schemes
}

pub fn verify(
    version: TlsVersion,
    message: &[u8],
    leaf: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    let leaf = constraints::parse(leaf).map_err(|_| CertificateError::BadEncoding)?;
    let der = SubjectPublicKeyInfoDer::from(leaf.public_key().raw);
    let supported = &PROVIDER.signature_verification_algorithms;
    let is_valid = if let Some(pss) =
        rsa_pss::SCHEMES.iter().find(|pss| pss.scheme == signed.scheme)
    {
        pss.is_valid(leaf.public_key(), message, signed.signature())
    } else if version == TlsVersion::Tls13 {
        return verify_tls13_signature_with_raw_key(message, &der, signed, supported);
    } else {
        // In TLS 1.2, a scheme does not name a curve, so it stands for several algorithms.
        let (_, algorithms) = supported
            .mapping
            .iter()
            .find(|(scheme, _)| *scheme == signed.scheme)
            .ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
        let key = RawPublicKeyEntity::try_from(&der).map_err(|_| CertificateError::BadEncoding)?;
        let verify = |&algorithm| key.verify_signature(algorithm, message, signed.signature());
        algorithms.iter().any(|algorithm| verify(algorithm).is_ok())
    };
    if !is_valid {
        return Err(CertificateError::BadSignature.into());
    }
    Ok(HandshakeSignatureValid::assertion())
}
