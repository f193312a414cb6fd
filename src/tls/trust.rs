//! The trust store: verifies a peer's certificate chain against the certificates of a CA file.
//!
//! A CA certificate in the file is trusted for what it has signed, within its validity period and
//! its constraints. Any other certificate in the file is pinned: it is trusted only as a peer's own
//! leaf.
//!
//! webpki builds and verifies the path. If it finds none, or if there are revocation lists, AWS-LC
//! does, which also takes what webpki cannot parse: X.509 version 1, critical certificate policies
//! and more. Either way, [`constraints`] adds the checks that they leave out.

use std::{
    cell::Cell,
    collections::HashSet,
    fmt, io,
    sync::{Arc, OnceLock},
};

use rustls::{
    CertificateError, OtherError,
    pki_types::{CertificateDer, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime},
};
use webpki::{EndEntityCert, KeyUsage, RawPublicKeyEntity, VerifiedPath};
use x509_parser::prelude::X509Certificate;

use super::{
    constraints::{self, Violation},
    pem::PemError,
    provider::PROVIDER,
};
use crate::sys::aws_lc::{Certificate, CertificateStore, Purpose, VerifyError, VerifyOptions};

/// The certificates of one CA file, sorted by the role that each can have in a chain.
#[derive(Debug)]
pub struct TrustStore {
    /// The certificates that are trusted when a peer presents them as its own.
    pinned: HashSet<Vec<u8>>,
    anchors: Vec<TrustAnchor<'static>>,
    /// The full certificate of each of `anchors`.
    anchor_certificates: Vec<CertificateDer<'static>>,
    /// CA certificates that are not anchors. They must chain to an anchor, so its constraints apply
    /// to them too.
    intermediates: Vec<CertificateDer<'static>>,
    chain_end: ChainEnd,
    /// The anchors as AWS-LC holds them. Most configs never need this.
    aws_lc_store: OnceLock<Option<CertificateStore>>,
    /// When each CRL is due to be replaced. It is empty if there are no CRLs.
    crl_expiries: Vec<NotAfter>,
}

/// Where a peer's chain may end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ChainEnd {
    /// At any certificate of the file, as with OpenSSL's `-partial_chain`.
    AnyTrusted,
    /// At a self-signed certificate of the file, as in nginx.
    Root,
}

impl ChainEnd {
    pub fn from_setting(partial_chain: bool) -> Self {
        if partial_chain { Self::AnyTrusted } else { Self::Root }
    }
}

/// What the config requires of a peer's chain.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub purpose: Purpose,
    /// The maximum number of intermediate certificates.
    pub depth: Option<u32>,
    /// Whether to refuse what only OpenSSL's looser rules accept.
    pub is_strict: bool,
}

/// Why a chain is not trusted.
#[derive(Clone, Copy, Debug)]
pub enum ChainError {
    Path(VerifyError),
    Violation(Violation),
}

/// The earliest expiry of any certificate in a verified chain, as a Unix time in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NotAfter(pub i64);

impl NotAfter {
    pub const NEVER: Self = Self(i64::MAX);
    pub const PASSED: Self = Self(i64::MIN);

    pub fn has_passed(self, now: UnixTime) -> bool {
        now.as_secs().cast_signed() > self.0
    }

    fn of(certificate: &X509Certificate<'_>) -> Self {
        Self(certificate.validity().not_after.timestamp())
    }
}

impl TrustStore {
    /// Builds the store. A certificate that cannot be parsed is ignored.
    pub fn new(certificates: &[CertificateDer<'static>], chain_end: ChainEnd) -> Self {
        let mut store = Self {
            pinned: HashSet::new(),
            anchors: Vec::new(),
            anchor_certificates: Vec::new(),
            intermediates: Vec::new(),
            chain_end,
            aws_lc_store: OnceLock::new(),
            crl_expiries: Vec::new(),
        };
        let mut authorities = Vec::new();
        for der in certificates {
            let Ok(certificate) = constraints::parse(der) else { continue };
            if chain_end == ChainEnd::AnyTrusted || constraints::is_self_issued(&certificate) {
                store.pinned.insert(der.to_vec());
            }
            if constraints::is_authority(&certificate) {
                authorities.push(certificate);
            }
        }
        for authority in &authorities {
            let der = CertificateDer::from(authority.as_raw().to_vec());
            let has_issuer_in_file =
                || authorities.iter().any(|issuer| has_signed(issuer, authority));
            let is_anchor = constraints::is_self_issued(authority)
                || (chain_end == ChainEnd::AnyTrusted && !has_issuer_in_file());
            if !is_anchor {
                store.intermediates.push(der);
            } else if let Ok(anchor) = webpki::anchor_from_trusted_cert(&der) {
                store.anchors.push(anchor.to_owned());
                store.anchor_certificates.push(der);
            }
        }
        store
    }

    /// Adds revocation lists in DER. Every certificate below an anchor then needs one from its
    /// issuer, as in nginx.
    pub fn with_revocation_lists(self, lists: &[Vec<u8>]) -> Result<Self, PemError> {
        let mut store = self.new_aws_lc_store().ok_or(PemError::Damaged)?;
        if !lists.iter().all(|list| store.add_revocation_list(list)) {
            return Err(PemError::Damaged);
        }
        let expiry = |der: &Vec<u8>| {
            let (_, list) = x509_parser::parse_x509_crl(der).map_err(|_| PemError::Damaged)?;
            Ok(list.next_update().map_or(NotAfter::NEVER, |time| NotAfter(time.timestamp())))
        };
        let crl_expiries = lists.iter().map(expiry).collect::<Result<_, PemError>>()?;
        Ok(Self { aws_lc_store: Some(store).into(), crl_expiries, ..self })
    }

    pub fn has_expired_crl(&self, now: UnixTime) -> bool {
        self.crl_expiries.iter().any(|expiry| expiry.has_passed(now))
    }

    pub fn is_pinned(&self, leaf: &CertificateDer<'_>) -> bool {
        self.pinned.contains(leaf.as_ref())
    }

    /// Verifies a peer's chain, but not the name in it. `sent` are the certificates that came after
    /// `leaf`.
    pub fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        sent: &[CertificateDer<'_>],
        policy: Policy,
        now: UnixTime,
    ) -> Result<NotAfter, ChainError> {
        let seconds = now.as_secs().cast_signed();
        let parsed = constraints::parse(leaf)?;
        constraints::check_leaf_usage(&parsed, policy.purpose)?;
        // A pinned certificate that has an issuer can be revoked by it.
        let is_revocable = !self.crl_expiries.is_empty() && !constraints::is_self_issued(&parsed);
        if self.is_pinned(leaf) && !is_revocable {
            constraints::check_trusted(&parsed, policy.purpose, seconds)?;
            return Ok(NotAfter::of(&parsed));
        }
        let candidates: Vec<_> =
            self.intermediates.iter().chain(sent).map(|der| der.as_ref().into()).collect();
        if self.crl_expiries.is_empty()
            && let Some(result) = self.verify_by_webpki(&parsed, &candidates, policy, now)
        {
            return Ok(result?);
        }
        self.verify_by_aws_lc(&parsed, &candidates, policy, seconds)
    }

    /// Returns `None` if webpki finds no path from `leaf` through `candidates` to an anchor.
    fn verify_by_webpki(
        &self,
        leaf: &X509Certificate<'_>,
        candidates: &[CertificateDer<'_>],
        policy: Policy,
        now: UnixTime,
    ) -> Option<Result<NotAfter, Violation>> {
        // webpki offers paths until one passes. This keeps our result for the last one, because
        // webpki's own error type cannot carry it.
        let checked = Cell::new(None);
        let check = |path: &VerifiedPath<'_>| {
            // A renewed root may differ from the old one only in its dates, which an anchor does
            // not have. So anchors are compared by pointer.
            let index = self.anchors.iter().position(|anchor| std::ptr::eq(anchor, path.anchor()));
            let anchor = &self.anchor_certificates[index.ok_or(webpki::Error::UnknownIssuer)?];
            let mut issuers: Vec<_> =
                path.intermediate_certificates().map(webpki::Cert::der).collect();
            issuers.push(anchor.as_ref().into());
            let result = self.check_path(leaf, &issuers, policy, now.as_secs().cast_signed());
            checked.set(Some(result));
            if result.is_ok() { Ok(()) } else { Err(webpki::Error::UnknownIssuer) }
        };
        let usage = match policy.purpose {
            Purpose::Client => KeyUsage::client_auth(),
            Purpose::Server => KeyUsage::server_auth(),
        };
        let der = CertificateDer::from(leaf.as_raw());
        let end_entity = EndEntityCert::try_from(&der).ok()?;
        let algorithms = PROVIDER.signature_verification_algorithms.all;
        let path = end_entity.verify_for_usage(
            algorithms,
            &self.anchors,
            candidates,
            now,
            usage,
            None,
            Some(&check),
        );
        checked.get().filter(|result| result.is_ok() == path.is_ok())
    }

    fn verify_by_aws_lc(
        &self,
        leaf: &X509Certificate<'_>,
        candidates: &[CertificateDer<'_>],
        policy: Policy,
        now: i64,
    ) -> Result<NotAfter, ChainError> {
        let build_path = || {
            let store = self.aws_lc_store.get_or_init(|| self.new_aws_lc_store()).as_ref()?;
            let candidates: Vec<_> =
                candidates.iter().filter_map(|der| Certificate::from_der(der)).collect();
            let options = VerifyOptions {
                purpose: policy.purpose,
                depth: policy.depth.unwrap_or(0).max(MAX_INTERMEDIATES),
                checks_policies: policy.is_strict,
                now,
            };
            store.verify(&Certificate::from_der(leaf.as_raw())?, &candidates, options)
        };
        let mut path = build_path().ok_or(Violation::MalformedExtension)?;
        // An anchor needs no CRL, since its own issuer may not even be known.
        let top = path.certificates.len().saturating_sub(1);
        path.errors.retain(|&(index, error)| index != top || !error.is_about_crl());
        // A revocation is reported first. An unknown issuer comes last, because `optional_no_ca`
        // overlooks that error.
        let errors = path.errors.iter().map(|&(_, error)| error);
        if let Some(worst) =
            errors.min_by_key(|&error| (error != VerifyError::REVOKED, error.is_unknown_issuer()))
        {
            return Err(ChainError::Path(worst));
        }

        if policy.is_strict && leaf.is_ca() {
            return Err(Violation::AuthorityUsedAsLeaf.into());
        }
        for pair in path.certificates.windows(2) {
            constraints::check_strength(
                &constraints::parse(&pair[0])?,
                &constraints::parse(&pair[1])?,
            )?;
        }
        let issuers: Vec<_> =
            path.certificates.into_iter().skip(1).map(CertificateDer::from).collect();
        let not_after = self.check_path(leaf, &issuers, policy, now)?;
        // A session must not outlast the CRLs that it was checked against.
        let current_crls = self.crl_expiries.iter().filter(|expiry| expiry.0 >= now);
        Ok(current_crls.copied().fold(not_after, NotAfter::min))
    }

    fn new_aws_lc_store(&self) -> Option<CertificateStore> {
        let mut store = CertificateStore::new()?;
        for anchor in self.anchor_certificates.iter().filter_map(|der| Certificate::from_der(der)) {
            store.add_anchor(&anchor);
        }
        Some(store)
    }

    /// Applies our own checks to a path that has been verified, and returns when it expires.
    fn check_path(
        &self,
        leaf: &X509Certificate<'_>,
        issuers: &[CertificateDer<'_>],
        policy: Policy,
        now: i64,
    ) -> Result<NotAfter, Violation> {
        if policy.depth.is_some_and(|depth| self.depth_of(issuers) > depth as usize) {
            return Err(Violation::ChainTooLong);
        }
        let issuers: Vec<_> =
            issuers.iter().map(|der| constraints::parse(der)).collect::<Result<_, _>>()?;
        let mut not_after = NotAfter::of(leaf);
        for (position, issuer) in issuers.iter().enumerate() {
            if !constraints::is_authority(issuer) {
                return Err(Violation::IssuerMayNotSignCertificates);
            }
            constraints::check_trusted(issuer, policy.purpose, now)?;
            constraints::check_path_length(issuer, &issuers[..position])?;
            constraints::check_subject(issuer, leaf)?;
            not_after = not_after.min(NotAfter::of(issuer));
        }
        Ok(not_after)
    }

    /// Counts the intermediates between a leaf and the first certificate at which its chain may
    /// end.
    fn depth_of(&self, issuers: &[CertificateDer<'_>]) -> usize {
        match self.chain_end {
            ChainEnd::Root => issuers.len().saturating_sub(1),
            ChainEnd::AnyTrusted => {
                issuers.iter().take_while(|der| !self.pinned.contains(der.as_ref())).count()
            }
        }
    }
}

fn has_signed(issuer: &X509Certificate<'_>, certificate: &X509Certificate<'_>) -> bool {
    if issuer.subject().as_raw() != certificate.issuer().as_raw() {
        return false;
    }
    let spki = SubjectPublicKeyInfoDer::from(issuer.public_key().raw);
    let Ok(key) = RawPublicKeyEntity::try_from(&spki) else { return false };
    let message = certificate.tbs_certificate.as_ref();
    let signature = &certificate.signature_value.data;
    let mut algorithms = PROVIDER.signature_verification_algorithms.all.iter();
    algorithms.any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok())
}

impl ChainError {
    /// Returns whether the only fault is that the chain leads to no certificate of the CA file.
    pub fn is_unknown_issuer(self) -> bool {
        matches!(self, Self::Path(error) if error.is_unknown_issuer())
    }

    pub fn message(self) -> &'static str {
        match self {
            Self::Path(error) => error.message(),
            Self::Violation(violation) => violation.message(),
        }
    }
}

impl fmt::Display for ChainError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl std::error::Error for ChainError {}

impl From<Violation> for ChainError {
    fn from(violation: Violation) -> Self {
        Self::Violation(violation)
    }
}

/// The variant matters, because rustls uses it to choose the alert that the peer gets.
impl From<ChainError> for rustls::Error {
    fn from(error: ChainError) -> Self {
        Self::InvalidCertificate(match error {
            ChainError::Path(VerifyError::EXPIRED) => CertificateError::Expired,
            ChainError::Path(VerifyError::REVOKED) => CertificateError::Revoked,
            _ if error.is_unknown_issuer() => CertificateError::UnknownIssuer,
            _ => CertificateError::Other(OtherError(Arc::new(error))),
        })
    }
}

/// Gives a failed handshake the text of its [`ChainError`], which rustls would print with `Debug`.
pub fn with_readable_cause(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(CertificateError::Other(cause))) => {
            io::Error::new(error.kind(), format!("invalid peer certificate: {cause}"))
        }
        _ => error,
    }
}

/// webpki builds no path with more intermediates than this.
const MAX_INTERMEDIATES: u32 = 6;
