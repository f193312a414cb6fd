//! The checks on a certificate that OpenSSL makes, and that webpki or AWS-LC leaves out.
//!
//! webpki reduces a trust anchor to its name, its key and its name constraints, and never reads
//! `keyUsage`. AWS-LC accepts any hash function and any size of key.

use x509_parser::{
    extensions::{GeneralName, GeneralSubtree, NameConstraints, ParsedExtension},
    num_bigint::BigUint,
    oid_registry as oids,
    prelude::{FromDer, X509Certificate, X509Version},
    public_key::RSAPublicKey,
    signature_algorithm::SignatureAlgorithm,
};

use crate::sys::aws_lc::Purpose;

/// Why a chain is rejected although its signatures are valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    MalformedExtension,
    UnknownCriticalExtension,
    TrustedCertificateExpired,
    TrustedCertificateNotValidYet,
    IssuerMayNotSignCertificates,
    UnsuitableKeyUsage,
    PathLengthConstraintExceeded,
    ChainTooLong,
    SubjectOutsideNameConstraints,
    WeakSignature,
    WeakKey,
    AuthorityUsedAsLeaf,
}

impl Violation {
    /// Returns the reason, in OpenSSL's words where it has any.
    pub fn message(self) -> &'static str {
        match self {
            Self::MalformedExtension => "invalid or inconsistent certificate extension",
            Self::UnknownCriticalExtension => "unhandled critical extension",
            Self::TrustedCertificateExpired => "certificate in the CA file has expired",
            Self::TrustedCertificateNotValidYet => "certificate in the CA file is not yet valid",
            Self::IssuerMayNotSignCertificates => "invalid CA certificate",
            Self::UnsuitableKeyUsage => "unsuitable certificate purpose",
            Self::PathLengthConstraintExceeded => "path length constraint exceeded",
            Self::ChainTooLong => "certificate chain too long",
            Self::SubjectOutsideNameConstraints => "permitted subtree violation",
            Self::WeakSignature => "CA signature digest algorithm too weak",
            Self::WeakKey => "certificate key too weak",
            Self::AuthorityUsedAsLeaf => "CA certificate used as an end-entity certificate",
        }
    }
}

impl From<x509_parser::error::X509Error> for Violation {
    fn from(_: x509_parser::error::X509Error) -> Self {
        Self::MalformedExtension
    }
}

pub fn parse(der: &[u8]) -> Result<X509Certificate<'_>, Violation> {
    let (_, certificate) =
        X509Certificate::from_der(der).map_err(|_| Violation::MalformedExtension)?;
    Ok(certificate)
}

pub fn is_self_issued(certificate: &X509Certificate<'_>) -> bool {
    certificate.subject().as_raw() == certificate.issuer().as_raw()
}

/// Whether a certificate may sign others. Like OpenSSL, this accepts two old kinds of root that
/// have no `basicConstraints`: an X.509 version 1 root, and one whose `keyUsage` has `keyCertSign`.
pub fn is_authority(certificate: &X509Certificate<'_>) -> bool {
    let (Ok(basic), Ok(usage)) = (certificate.basic_constraints(), certificate.key_usage()) else {
        return false;
    };
    if usage.as_ref().is_some_and(|usage| !usage.value.key_cert_sign()) {
        return false;
    }
    match basic {
        Some(basic) => basic.value.ca,
        None if certificate.version() == X509Version::V1 => is_self_issued(certificate),
        None => usage.is_some() && is_self_issued(certificate),
    }
}

/// Checks the validity period and the extensions of an issuer or of a pinned certificate. `now` is
/// a Unix time in seconds.
pub fn check_trusted(
    certificate: &X509Certificate<'_>,
    purpose: Purpose,
    now: i64,
) -> Result<(), Violation> {
    if now < certificate.validity().not_before.timestamp() {
        return Err(Violation::TrustedCertificateNotValidYet);
    }
    if now > certificate.validity().not_after.timestamp() {
        return Err(Violation::TrustedCertificateExpired);
    }
    for extension in certificate.extensions().iter().filter(|extension| extension.critical) {
        if matches!(
            extension.parsed_extension(),
            ParsedExtension::UnsupportedExtension { .. } | ParsedExtension::ParseError { .. }
        ) {
            return Err(Violation::UnknownCriticalExtension);
        }
    }
    let is_suitable = certificate.extended_key_usage()?.is_none_or(|usage| match purpose {
        Purpose::Client => usage.value.client_auth,
        Purpose::Server => usage.value.server_auth,
    });
    if is_suitable { Ok(()) } else { Err(Violation::UnsuitableKeyUsage) }
}

/// Checks that a certificate is signed with SHA-2 or better, by a key as strong as webpki requires.
pub fn check_strength(
    certificate: &X509Certificate<'_>,
    issuer: &X509Certificate<'_>,
) -> Result<(), Violation> {
    let is_strong_hash = match SignatureAlgorithm::try_from(&certificate.signature_algorithm) {
        Ok(SignatureAlgorithm::RSASSA_PSS(parameters)) => {
            [oids::OID_NIST_HASH_SHA256, oids::OID_NIST_HASH_SHA384, oids::OID_NIST_HASH_SHA512]
                .contains(parameters.hash_algorithm_oid())
        }
        _ => [
            oids::OID_PKCS1_SHA256WITHRSA,
            oids::OID_PKCS1_SHA384WITHRSA,
            oids::OID_PKCS1_SHA512WITHRSA,
            oids::OID_SIG_ECDSA_WITH_SHA256,
            oids::OID_SIG_ECDSA_WITH_SHA384,
            oids::OID_SIG_ECDSA_WITH_SHA512,
            oids::OID_SIG_ED25519,
        ]
        .contains(&certificate.signature_algorithm.algorithm),
    };
    if !is_strong_hash {
        return Err(Violation::WeakSignature);
    }
    let key = issuer.public_key();
    let is_strong_key = if key.algorithm.algorithm == oids::OID_KEY_TYPE_EC_PUBLIC_KEY {
        let curve =
            key.algorithm.parameters.as_ref().and_then(|parameters| parameters.as_oid().ok());
        let curves = [oids::OID_EC_P256, oids::OID_NIST_EC_P384, oids::OID_NIST_EC_P521];
        curve.is_some_and(|curve| curves.contains(&curve))
    } else {
        // An RSA key for PSS alone has another algorithm identifier, but the same encoding.
        let rsa = RSAPublicKey::from_der(&key.subject_public_key.data);
        key.algorithm.algorithm == oids::OID_SIG_ED25519
            || rsa.is_ok_and(|(_, rsa)| BigUint::from_bytes_be(rsa.modulus).bits() >= 2048)
    };
    if is_strong_key { Ok(()) } else { Err(Violation::WeakKey) }
}

/// Checks that the key of a peer's leaf certificate may be used in a handshake.
pub fn check_leaf_usage(leaf: &X509Certificate<'_>, purpose: Purpose) -> Result<(), Violation> {
    let is_suitable = leaf.key_usage()?.is_none_or(|usage| {
        usage.value.digital_signature()
            || usage.value.key_agreement()
            || (purpose == Purpose::Server && usage.value.key_encipherment())
    });
    // Older versions of easy-rsa tell servers from clients by the `nsCertType` extension.
    let has_other_type =
        leaf.extensions().iter().any(|extension| match (extension.parsed_extension(), purpose) {
            (ParsedExtension::NSCertType(kind), Purpose::Client) => !kind.ssl_client(),
            (ParsedExtension::NSCertType(kind), Purpose::Server) => !kind.ssl_server(),
            _ => false,
        });
    if is_suitable && !has_other_type { Ok(()) } else { Err(Violation::UnsuitableKeyUsage) }
}

/// Checks the path length constraint of `issuer` against the `intermediates` between it and the
/// leaf. As RFC 5280 says, a self-issued intermediate does not count.
pub fn check_path_length(
    issuer: &X509Certificate<'_>,
    intermediates: &[X509Certificate<'_>],
) -> Result<(), Violation> {
    let limit = issuer.basic_constraints()?.and_then(|basic| basic.value.path_len_constraint);
    let length = intermediates.iter().filter(|below| !is_self_issued(below)).count();
    if limit.is_some_and(|limit| length > limit as usize) {
        return Err(Violation::PathLengthConstraintExceeded);
    }
    Ok(())
}

/// Applies the name constraints of `issuer` to the subject of `leaf`, which is what usually
/// identifies a client. webpki applies them only to the subject alternative names.
pub fn check_subject(
    issuer: &X509Certificate<'_>,
    leaf: &X509Certificate<'_>,
) -> Result<(), Violation> {
    let Some(constraints) = issuer.name_constraints()? else { return Ok(()) };
    let has_dns_name = leaf.subject_alternative_name()?.is_some_and(|names| {
        names.value.general_names.iter().any(|name| matches!(name, GeneralName::DNSName(_)))
    });
    let mut names = Vec::new();
    if !has_dns_name {
        for name in leaf.subject().iter_common_name() {
            let name = name.as_str()?;
            if looks_like_host(name) {
                names.push(GeneralName::DNSName(name));
            }
        }
    }
    for address in leaf.subject().iter_email() {
        names.push(GeneralName::RFC822Name(address.as_str()?));
    }
    if names.iter().all(|name| permits(constraints.value, name)) {
        Ok(())
    } else {
        Err(Violation::SubjectOutsideNameConstraints)
    }
}

/// OpenSSL treats a common name as a host name if it has two or more valid labels.
fn looks_like_host(name: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    name.contains('.') && name.split('.').all(is_label)
}

/// Whether `name` is in none of the excluded subtrees, and in one of the permitted subtrees if
/// there are any for its kind of name.
fn permits(constraints: &NameConstraints<'_>, name: &GeneralName<'_>) -> bool {
    let matches = |subtrees: &Option<Vec<GeneralSubtree<'_>>>| -> Vec<bool> {
        subtrees.iter().flatten().filter_map(|subtree| is_within(name, &subtree.base)).collect()
    };
    let permitted = matches(&constraints.permitted_subtrees);
    let excluded = matches(&constraints.excluded_subtrees);
    (permitted.is_empty() || permitted.contains(&true)) && !excluded.contains(&true)
}

/// Whether `name` is in the subtree `base`, by RFC 5280, section 4.2.1.10. Returns `None` if the
/// two are different kinds of name.
fn is_within(name: &GeneralName<'_>, base: &GeneralName<'_>) -> Option<bool> {
    match (name, base) {
        (GeneralName::DNSName(name), GeneralName::DNSName(base)) => {
            let name = format!(".{}", name.to_ascii_lowercase());
            let dot = if base.is_empty() || base.starts_with('.') { "" } else { "." };
            let is_only_parent = base.starts_with('.') && name.eq_ignore_ascii_case(base);
            Some(name.ends_with(&format!("{dot}{}", base.to_ascii_lowercase())) && !is_only_parent)
        }
        (GeneralName::RFC822Name(address), GeneralName::RFC822Name(base)) => {
            let (mailbox, host) = address.rsplit_once('@').unwrap_or(("", address));
            Some(match base.rsplit_once('@') {
                Some((base_mailbox, base_host)) => {
                    (base_mailbox.is_empty() || base_mailbox == mailbox)
                        && host.eq_ignore_ascii_case(base_host)
                }
                None if base.starts_with('.') => {
                    host.to_ascii_lowercase().ends_with(&base.to_ascii_lowercase())
                }
                None => host.eq_ignore_ascii_case(base),
            })
        }
        _ => None,
    }
}
