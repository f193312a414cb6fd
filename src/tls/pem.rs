//! Parses certificates, revocation lists and private keys from PEM, with a specific error for each
//! common mistake.

use std::ffi::CString;

use base64::{Engine, prelude::BASE64_STANDARD};
use rustls::pki_types::CertificateDer;
use x509_parser::{
    asn1_rs::{Any, Class, FromDer, Oid, Tag, oid},
    parse_x509_certificate,
};

use crate::sys::aws_lc::{PrivateKey, Purpose};

/// What is wrong with a file. Each message follows the file's name, and none quotes its content.
#[derive(Debug, thiserror::Error)]
pub enum PemError {
    #[error("holds no certificate; expected PEM, with a line `-----BEGIN CERTIFICATE-----`")]
    NoCertificate,
    #[error("holds a PKCS#7 bundle; convert it with `openssl pkcs7 -print_certs`")]
    Pkcs7,
    #[error("holds no CRL; expected PEM, with a line `-----BEGIN X509 CRL-----`")]
    NoRevocationList,
    #[error("holds no private key; expected PEM with a PKCS#8, PKCS#1 or SEC1 key")]
    NoKey,
    #[error(
        "holds an encrypted key; name a file with its passphrase in `passphrase_file` (`ssl_password_file` in an nginx.conf)"
    )]
    Encrypted,
    #[error(
        "holds an encrypted key that none of the passphrases decrypts; if one is right, encrypt the key again with `openssl pkey -aes256`"
    )]
    WrongPassphrase,
    #[error("is cut short or damaged")]
    Damaged,
    #[error(
        "holds a key of a kind that is not supported; expected RSA of 2048 bits or more, ECDSA or Ed25519"
    )]
    Unsupported,
    #[error("holds a key that does not match the certificate")]
    Mismatch,
    #[error(
        "does not begin with the certificate that matches the key; put that one first, and its issuers after it"
    )]
    OutOfOrder,
}

/// The passphrases to try on an encrypted key.
#[derive(Clone, Default)]
pub struct Passphrases(Vec<CString>);

impl Passphrases {
    /// Takes each line of `file` as a passphrase.
    pub fn parse(file: &[u8]) -> Self {
        let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
        let lines = file.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty());
        // An editor may have added white space, but a passphrase may also have its own.
        let mut forms: Vec<_> = lines.flat_map(|line| [line, line.trim_ascii()]).collect();
        forms.dedup();
        Self(forms.into_iter().filter_map(|line| CString::new(line).ok()).collect())
    }
}

/// Returns all the certificates in a PEM file, of which there must be at least one.
pub fn certificates(file: &[u8]) -> Result<Vec<CertificateDer<'static>>, PemError> {
    Ok(certificates_with_trust(file)?.into_iter().map(|(certificate, _)| certificate).collect())
}

/// Returns the certificates in a CA file, except those that it marks as not trusted for `purpose`.
pub fn authorities(
    file: &[u8],
    purpose: Purpose,
) -> Result<Vec<CertificateDer<'static>>, PemError> {
    let mut trusted = Vec::new();
    for (certificate, settings) in certificates_with_trust(file)? {
        if settings.is_empty() || is_trusted_for(&settings, purpose).ok_or(PemError::Damaged)? {
            trusted.push(certificate);
        }
    }
    Ok(trusted)
}

/// Returns the revocation lists in a file, in DER. Authorities publish them in DER, so the file may
/// be that too.
pub fn revocation_lists(file: &[u8]) -> Result<Vec<Vec<u8>>, PemError> {
    if x509_parser::parse_x509_crl(file).is_ok() {
        return Ok(vec![file.to_vec()]);
    }
    let lists = sections(file).into_iter().filter(|section| section.label == "X509 CRL");
    let lists: Vec<_> = lists.map(|section| section.decode()).collect::<Result<_, _>>()?;
    if lists.is_empty() { Err(PemError::NoRevocationList) } else { Ok(lists) }
}

/// Returns the first private key in a PEM file.
pub fn key(file: &[u8], passphrases: &Passphrases) -> Result<PrivateKey, PemError> {
    let is_key = |section: &Section| section.label.ends_with("PRIVATE KEY");
    let section = sections(file).into_iter().find(is_key).ok_or(PemError::NoKey)?;
    if section.headers.is_empty() && !section.label.starts_with("ENCRYPTED") {
        return PrivateKey::from_der(&section.decode()?).ok_or(PemError::Unsupported);
    }
    if passphrases.0.is_empty() {
        return Err(PemError::Encrypted);
    }
    let pem = section.to_pem()?;
    let decrypt = |passphrase: &CString| PrivateKey::decrypt(pem.as_bytes(), passphrase);
    passphrases.0.iter().find_map(decrypt).ok_or(PemError::WrongPassphrase)
}

/// Returns each certificate with the trust settings that follow it in a `TRUSTED CERTIFICATE`,
/// which `openssl x509 -trustout` writes.
fn certificates_with_trust(
    file: &[u8],
) -> Result<Vec<(CertificateDer<'static>, Vec<u8>)>, PemError> {
    let sections = sections(file);
    let mut found = Vec::new();
    for section in &sections {
        if ["CERTIFICATE", "X509 CERTIFICATE", "TRUSTED CERTIFICATE"].contains(&&*section.label) {
            let mut der = section.decode()?;
            let (rest, _) = parse_x509_certificate(&der).map_err(|_| PemError::Damaged)?;
            let settings = der.split_off(der.len() - rest.len());
            found.push((der.into(), settings));
        }
    }
    if !found.is_empty() {
        Ok(found)
    } else if sections.iter().any(|section| section.label == "PKCS7") {
        Err(PemError::Pkcs7)
    } else {
        Err(PemError::NoCertificate)
    }
}

/// Reads OpenSSL's trust settings: a sequence with an optional list of trusted uses, and an
/// optional list of rejected ones that is tagged 0. Returns `None` if they are malformed.
fn is_trusted_for(settings: &[u8], purpose: Purpose) -> Option<bool> {
    let any_use = oid!(2.5.29.37.0);
    let this_use = match purpose {
        Purpose::Server => oid!(1.3.6.1.5.5.7.3.1),
        Purpose::Client => oid!(1.3.6.1.5.5.7.3.2),
    };
    let has_use = |mut list: &[u8]| {
        while let Ok((rest, listed)) = Oid::from_der(list) {
            if listed == this_use || listed == any_use {
                return true;
            }
            list = rest;
        }
        false
    };
    let mut fields = Any::from_der(settings).ok()?.1.data;
    let mut is_trusted = true;
    while !fields.is_empty() {
        let (rest, field) = Any::from_der(fields).ok()?;
        match (field.class(), field.tag()) {
            (Class::Universal, Tag::Sequence) => is_trusted &= has_use(field.data),
            (Class::ContextSpecific, Tag(0)) => is_trusted &= !has_use(field.data),
            _ => {}
        }
        fields = rest;
    }
    Some(is_trusted)
}

/// The text from one `-----BEGIN` line to its `-----END` line.
struct Section {
    label: String,
    /// The lines that name the cipher of a key in OpenSSL's traditional format.
    headers: Vec<String>,
    /// This is `None` if the end line is missing.
    base64: Option<String>,
}

/// Splits a file into its sections. White space does not matter, so they survive an editor's line
/// ends, indentation from YAML, and two files that were joined without a newline between them.
fn sections(file: &[u8]) -> Vec<Section> {
    let section = |text: &str| {
        let (label, rest) = text.split_once("-----").unwrap_or((text, ""));
        let body = rest.split_once("-----END").map(|(body, _)| body);
        let lines = body.unwrap_or_default().split(['\r', '\n']).map(str::trim);
        let (headers, data): (Vec<_>, Vec<_>) = lines.partition(|line| line.contains(':'));
        Section {
            label: label.to_owned(),
            headers: headers.into_iter().map(str::to_owned).collect(),
            base64: body.map(|_| data.concat().split_whitespace().collect()),
        }
    };
    let text = String::from_utf8_lossy(file);
    // OpenSSL passes over a section whose first line has been commented out.
    let lines =
        text.split_inclusive(['\r', '\n']).filter(|line| !line.trim_start().starts_with('#'));
    lines.collect::<String>().split("-----BEGIN ").skip(1).map(section).collect()
}

impl Section {
    fn decode(&self) -> Result<Vec<u8>, PemError> {
        let base64 = self.base64.as_ref().ok_or(PemError::Damaged)?;
        BASE64_STANDARD.decode(base64).map_err(|_| PemError::Damaged)
    }

    /// Returns the section exactly as OpenSSL writes it.
    fn to_pem(&self) -> Result<String, PemError> {
        let mut lines = vec![format!("-----BEGIN {}-----", self.label)];
        if !self.headers.is_empty() {
            lines.push(self.headers.join("\n") + "\n");
        }
        lines
            .extend(self.decode()?.chunks(BYTES_PER_LINE).map(|line| BASE64_STANDARD.encode(line)));
        lines.push(format!("-----END {}-----\n", self.label));
        Ok(lines.join("\n"))
    }
}

/// 48 bytes are 64 characters of base64, which is the line length of PEM (RFC 7468).
const BYTES_PER_LINE: usize = 48;
