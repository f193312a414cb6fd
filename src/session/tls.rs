//! The `$tls_*` variables.

use std::cell::Cell;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::pki_types::CertificateDer;
use x509_parser::prelude::X509Certificate;

use super::x509::{distinguished_name, legacy_name, openssl_time, to_pem};
use crate::config::{Builtin, CipherSuite, NamedGroup, TlsVariable};

/// What is known about a client's TLS connection. It comes from the handshake if we terminate TLS,
/// and otherwise from the `ClientHello`.
#[derive(Default)]
pub struct TlsInfo {
    /// The protocol version as encoded on the wire, such as `0x0304` for TLS 1.3.
    pub version: u16,
    pub cipher: Option<&'static str>,
    /// The key exchange group as encoded on the wire.
    pub group: Option<u16>,
    pub server_name: Option<Vec<u8>>,
    /// The negotiated protocol after a handshake, or else all that the `ClientHello` offers.
    pub alpn: Vec<Vec<u8>>,
    pub is_resumed: bool,
    /// The certificates that the client sent, with its own first.
    pub client_chain: Box<[CertificateDer<'static>]>,
    pub client_verify: ClientVerify,
    /// The rules that `client_verify` holds under, or `None` if no certificate was asked for.
    pub client_rules: Cell<Option<ClientRules>>,
    pub details: Option<Box<HandshakeDetails>>,
}

/// The result of verifying a client's certificate. A failure has its reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClientVerify {
    /// The client sent no certificate.
    #[default]
    None,
    Success,
    /// The only fault is that the certificate is not from a trusted authority.
    UnknownIssuer(&'static str),
    Failed(&'static str),
}

/// A hash of the settings and files by which a site verifies its clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientRules(pub [u8; 16]);

/// The parts of a handshake that are recorded only if a variable reads them. Each number is as
/// encoded on the wire.
#[derive(Default)]
pub struct HandshakeDetails {
    pub offered_ciphers: Vec<u16>,
    pub offered_groups: Vec<u16>,
    pub offered_signature_schemes: Vec<u16>,
    pub signature_scheme: Option<u16>,
    pub client_signature_scheme: Option<u16>,
    pub session_id: [u8; 32],
}

impl TlsInfo {
    /// Returns the value of a `$tls_*` variable, or `None` if it has none.
    pub(super) fn builtin(&self, builtin: Builtin) -> Option<Vec<u8>> {
        let certificate = || self.client_certificate();
        let text = match builtin {
            Builtin::TlsServerName => {
                return self.server_name.as_ref().map(|name| name.to_ascii_lowercase());
            }
            Builtin::TlsAlpn => return (!self.alpn.is_empty()).then(|| self.alpn.join(&b',')),
            Builtin::TlsVersion => {
                let index = self.version.checked_sub(SSL_3_VERSION)?;
                (*VERSIONS.get(usize::from(index))?).to_owned()
            }
            Builtin::TlsCipher => self.cipher?.replace("TLS13_", "TLS_"),
            Builtin::TlsResumed => u8::from(self.is_resumed).to_string(),
            Builtin::TlsClientSubject => distinguished_name(certificate()?.subject()),
            Builtin::TlsClientIssuer => distinguished_name(certificate()?.issuer()),
            Builtin::TlsClientSerial => hex::encode_upper(certificate()?.serial.to_bytes_be()),
            Builtin::TlsClientSha1 => {
                hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, self.client_chain.first()?))
            }
            Builtin::TlsClientCert => {
                let pem = to_pem(self.client_chain.first()?);
                utf8_percent_encode(&pem, &const { NON_ALPHANUMERIC.remove(b'-') }).to_string()
            }
            _ => return None,
        };
        Some(text.into())
    }

    /// Like [`Self::builtin`], for a variable whose name is not reserved.
    pub(super) fn variable(&self, variable: TlsVariable) -> Option<String> {
        let details = self.details.as_deref();
        let certificate = || self.client_certificate();
        let cipher_name = |code| CipherSuite::from_code(code).map(|suite| suite.openssl_name);
        let group_name = |code| NamedGroup::from_code(code).map(NamedGroup::openssl_name);
        Some(match variable {
            TlsVariable::Group => names(&[self.group?], group_name),
            TlsVariable::OfferedCiphers => names(&details?.offered_ciphers, cipher_name),
            TlsVariable::OfferedGroups => names(&details?.offered_groups, group_name),
            TlsVariable::OfferedSignatureSchemes => {
                names(&details?.offered_signature_schemes, scheme_name)
            }
            TlsVariable::SessionId => hex::encode(details?.session_id),
            TlsVariable::SignatureScheme if self.is_resumed => return None,
            TlsVariable::SignatureScheme => names(&[details?.signature_scheme?], scheme_name),
            TlsVariable::ClientSignatureScheme => {
                names(&[details?.client_signature_scheme?], scheme_name)
            }
            TlsVariable::ClientVerify => match self.client_verify {
                ClientVerify::None => "NONE".to_owned(),
                ClientVerify::Success => "SUCCESS".to_owned(),
                ClientVerify::UnknownIssuer(reason) | ClientVerify::Failed(reason) => {
                    format!("FAILED:{reason}")
                }
            },
            TlsVariable::ClientPem => to_pem(self.client_chain.first()?),
            TlsVariable::ClientPemOneLine => {
                to_pem(self.client_chain.first()?).trim_end().replace('\n', " ")
            }
            TlsVariable::ClientSubjectLegacy => legacy_name(certificate()?.subject()),
            TlsVariable::ClientIssuerLegacy => legacy_name(certificate()?.issuer()),
            TlsVariable::ClientNotBefore => openssl_time(certificate()?.validity().not_before)?,
            TlsVariable::ClientNotAfter => openssl_time(certificate()?.validity().not_after)?,
            TlsVariable::ClientDaysLeft => {
                let expires = certificate()?.validity().not_after.timestamp();
                let seconds = expires - jiff::Timestamp::now().as_second();
                (seconds.max(0) / SECONDS_PER_DAY).to_string()
            }
        })
    }

    fn client_certificate(&self) -> Option<X509Certificate<'_>> {
        let (_, parsed) = x509_parser::parse_x509_certificate(self.client_chain.first()?).ok()?;
        Some(parsed)
    }
}

/// Joins the names of `codes` with colons. As in nginx, one without a name is written in hex.
fn names(codes: &[u16], name: impl Fn(u16) -> Option<&'static str>) -> String {
    let text = |&code: &u16| name(code).map_or_else(|| format!("{code:#06x}"), str::to_owned);
    codes.iter().map(text).collect::<Vec<_>>().join(":")
}

/// Returns the name of a signature scheme in RFC 8446, section 4.2.3.
fn scheme_name(code: u16) -> Option<&'static str> {
    Some(match code {
        0x0401 => "rsa_pkcs1_sha256",
        0x0501 => "rsa_pkcs1_sha384",
        0x0601 => "rsa_pkcs1_sha512",
        0x0403 => "ecdsa_secp256r1_sha256",
        0x0503 => "ecdsa_secp384r1_sha384",
        0x0603 => "ecdsa_secp521r1_sha512",
        0x0804 => "rsa_pss_rsae_sha256",
        0x0805 => "rsa_pss_rsae_sha384",
        0x0806 => "rsa_pss_rsae_sha512",
        0x0807 => "ed25519",
        0x0809 => "rsa_pss_pss_sha256",
        0x080a => "rsa_pss_pss_sha384",
        0x080b => "rsa_pss_pss_sha512",
        _ => return None,
    })
}

/// The names of the protocol versions, counted from [`SSL_3_VERSION`].
const VERSIONS: [&str; 5] = ["SSLv3", "TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];

const SSL_3_VERSION: u16 = 0x0300;

const SECONDS_PER_DAY: i64 = 24 * 60 * 60;
