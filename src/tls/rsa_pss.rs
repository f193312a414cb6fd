//! Certificates whose RSA key may only be used with PSS (RFC 4055), which rustls leaves out.
//!
//! Their signatures are the same as those of an ordinary RSA key with PSS. Only the numbers of the
//! signature schemes differ (RFC 8446, section 4.2.3).

use std::sync::Arc;

use aws_lc_rs::signature::{self, RsaParameters, UnparsedPublicKey};
use rustls::{
    SignatureAlgorithm, SignatureScheme,
    sign::{Signer, SigningKey},
};
use x509_parser::{
    der_parser::Oid,
    oid_registry::{
        OID_NIST_HASH_SHA256, OID_NIST_HASH_SHA384, OID_NIST_HASH_SHA512, OID_PKCS1_RSASSAPSS,
    },
    signature_algorithm::RsaSsaPssParams,
    x509::SubjectPublicKeyInfo,
};

/// One of the `rsa_pss_pss_*` signature schemes.
#[derive(Debug)]
pub struct PssScheme {
    pub scheme: SignatureScheme,
    /// The scheme that makes the same signatures with an ordinary RSA key.
    ordinary: SignatureScheme,
    hash: Oid<'static>,
    algorithm: &'static RsaParameters,
}

pub static SCHEMES: [PssScheme; 3] = [
    PssScheme {
        scheme: SignatureScheme::Unknown(0x0809),
        ordinary: SignatureScheme::RSA_PSS_SHA256,
        hash: OID_NIST_HASH_SHA256,
        algorithm: &signature::RSA_PSS_2048_8192_SHA256,
    },
    PssScheme {
        scheme: SignatureScheme::Unknown(0x080a),
        ordinary: SignatureScheme::RSA_PSS_SHA384,
        hash: OID_NIST_HASH_SHA384,
        algorithm: &signature::RSA_PSS_2048_8192_SHA384,
    },
    PssScheme {
        scheme: SignatureScheme::Unknown(0x080b),
        ordinary: SignatureScheme::RSA_PSS_SHA512,
        hash: OID_NIST_HASH_SHA512,
        algorithm: &signature::RSA_PSS_2048_8192_SHA512,
    },
];

impl PssScheme {
    pub fn is_valid(
        &self,
        key: &SubjectPublicKeyInfo<'_>,
        message: &[u8],
        signature: &[u8],
    ) -> bool {
        let public = UnparsedPublicKey::new(self.algorithm, &key.subject_public_key.data);
        self.suits(key) && public.verify(message, signature).is_ok()
    }

    /// Returns whether `key` is a PSS key that allows this scheme's hash function.
    fn suits(&self, key: &SubjectPublicKeyInfo<'_>) -> bool {
        let allows_hash = |parameters| {
            RsaSsaPssParams::try_from(parameters)
                .is_ok_and(|pss| *pss.hash_algorithm_oid() == self.hash)
        };
        key.algorithm.algorithm == OID_PKCS1_RSASSAPSS
            && key.algorithm.parameters.as_ref().is_none_or(allows_hash)
    }
}

/// The private key of such a certificate.
#[derive(Debug)]
pub struct PssKey {
    ordinary: Arc<dyn SigningKey>,
    schemes: Vec<&'static PssScheme>,
}

impl PssKey {
    /// `ordinary` is the same key, loaded as an ordinary RSA key.
    pub fn new(ordinary: Arc<dyn SigningKey>, public: &SubjectPublicKeyInfo<'_>) -> Self {
        Self { ordinary, schemes: SCHEMES.iter().filter(|scheme| scheme.suits(public)).collect() }
    }
}

impl SigningKey for PssKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let chosen = self.schemes.iter().find(|own| offered.contains(&own.scheme))?;
        let ordinary = self.ordinary.choose_scheme(&[chosen.ordinary])?;
        Some(Box::new(PssSigner { ordinary, scheme: chosen.scheme }))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::RSA
    }
}

#[derive(Debug)]
struct PssSigner {
    ordinary: Box<dyn Signer>,
    scheme: SignatureScheme,
}

impl Signer for PssSigner {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        self.ordinary.sign(message)
    }

    fn scheme(&self) -> SignatureScheme {
        self.scheme
    }
}
