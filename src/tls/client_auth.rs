//! Mutual TLS: verifies a client's certificate, and decides whether the client is let in.

use std::sync::Arc;

use rustls::{
    DigitallySignedStruct, DistinguishedName, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    pki_types::{CertificateDer, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};

use super::{
    handshake::Handshake,
    signature,
    trust::{ChainError, NotAfter, Policy, TrustStore},
};
use crate::{
    config::{Bounded, ClientAuth, ClientErrors, ListenerTls, TlsVersion},
    session::{ClientRules, ClientVerify, TlsInfo},
    sys::aws_lc::Purpose,
};

#[derive(Debug)]
pub struct ClientVerifier {
    pub rules: ClientRules,
    trust: Arc<TrustStore>,
    policy: Policy,
    auth: ClientAuth,
    errors: ClientErrors,
    /// The CA names in the certificate request, by which clients choose their certificate.
    authority_names: Vec<DistinguishedName>,
}

/// Why a request is refused because of its client's certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClientRefusal {
    #[error("the client certificate is invalid: {0}")]
    Invalid(&'static str),
    #[error("no required client certificate was sent")]
    Missing,
    #[error("the TLS handshake was not made for this Host; open a new connection")]
    Misdirected,
}

impl ClientVerifier {
    pub fn new(
        tls: &ListenerTls,
        trust: Arc<TrustStore>,
        authority_names: Vec<DistinguishedName>,
        rules: ClientRules,
    ) -> Self {
        let policy = Policy {
            purpose: Purpose::Client,
            depth: tls.client_depth.map(Bounded::get),
            is_strict: tls.client_strict.unwrap_or(true),
        };
        let auth = tls.client_auth.unwrap_or(ClientAuth::Required);
        let errors = tls.client_errors.unwrap_or(ClientErrors::Alert);
        Self { rules, trust, policy, auth, errors, authority_names }
    }

    pub fn requires_certificate(&self) -> bool {
        self.auth == ClientAuth::Required
    }

    /// Decides on a client whose certificate had this result.
    pub fn admit(&self, result: ClientVerify) -> Result<(), ClientRefusal> {
        let refusal = match result {
            ClientVerify::None if self.requires_certificate() => ClientRefusal::Missing,
            ClientVerify::UnknownIssuer(_) if self.auth == ClientAuth::OptionalNoCa => {
                return Ok(());
            }
            ClientVerify::UnknownIssuer(reason) | ClientVerify::Failed(reason) => {
                ClientRefusal::Invalid(reason)
            }
            ClientVerify::None | ClientVerify::Success => return Ok(()),
        };
        match self.errors {
            ClientErrors::Http => Err(refusal),
            // These settings would have failed the handshake, so it was made with others.
            ClientErrors::Alert => Err(ClientRefusal::Misdirected),
        }
    }

    /// Verifies the certificate of a connection whose handshake had other rules. The connection
    /// can go on only if the result is the same, since its variables already report that.
    pub fn verify_again(&self, tls: &TlsInfo) -> Result<(), ClientRefusal> {
        if let Some((leaf, issuers)) = tls.client_chain.split_first() {
            let verified = self.trust.verify(leaf, issuers, self.policy, UnixTime::now());
            if result_of(verified) != tls.client_verify {
                return Err(ClientRefusal::Misdirected);
            }
        }
        tls.client_rules.set(Some(self.rules));
        Ok(())
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        let verified = self.trust.verify(leaf, issuers, self.policy, now);
        let result = result_of(verified);
        if let Err(error) = verified
            && self.errors == ClientErrors::Alert
            && self.admit(result).is_err()
        {
            return Err(error.into());
        }
        let recorded = Handshake::with_current(|handshake| {
            handshake.client_verify = result;
            handshake.origin.restart(handshake.now, verified.unwrap_or(NotAfter::PASSED));
        });
        recorded.ok_or(rustls::Error::HandshakeNotComplete)?;
        Ok(ClientCertVerified::assertion())
    }

    fn client_auth_mandatory(&self) -> bool {
        self.requires_certificate() && self.errors == ClientErrors::Alert
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.authority_names
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        record_scheme(signed.scheme);
        signature::verify(TlsVersion::Tls12, message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        record_scheme(signed.scheme);
        signature::verify(TlsVersion::Tls13, message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        signature::schemes()
    }
}

fn result_of(verified: Result<NotAfter, ChainError>) -> ClientVerify {
    match verified {
        Ok(_) => ClientVerify::Success,
        Err(error) if error.is_unknown_issuer() => ClientVerify::UnknownIssuer(error.message()),
        Err(error) => ClientVerify::Failed(error.message()),
    }
}

fn record_scheme(scheme: SignatureScheme) {
    Handshake::with_current(|handshake| {
        if let Some(details) = &mut handshake.details {
            details.client_signature_scheme = Some(scheme.into());
        }
    });
}
