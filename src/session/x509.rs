//! Writes the parts of a certificate as text, in the forms that nginx's variables have.

use base64::{Engine, prelude::BASE64_STANDARD};
use x509_parser::{
    objects::{oid_registry, oid2abbrev},
    time::ASN1Time,
    x509::{AttributeTypeAndValue, X509Name},
};

/// Formats a name as in RFC 4514. Values are escaped, so none can pose as another attribute.
pub fn distinguished_name(name: &X509Name<'_>) -> String {
    let mut parts = name_parts(name, b",+\"\\<>;", "\\");
    parts.reverse();
    parts.join(",")
}

/// Formats a name as `/O=Example/CN=client`, like OpenSSL's `X509_NAME_oneline`.
pub fn legacy_name(name: &X509Name<'_>) -> String {
    format!("/{}", name_parts(name, b"/+", "\\x").join("/"))
}

/// Formats a time as `Jan  2 15:04:05 2026 GMT`.
pub fn openssl_time(time: ASN1Time) -> Option<String> {
    let time = jiff::Timestamp::from_second(time.timestamp()).ok()?;
    Some(time.strftime("%b %e %H:%M:%S %Y GMT").to_string())
}

pub fn to_pem(certificate: &[u8]) -> String {
    let lines =
        certificate.chunks(BYTES_PER_PEM_LINE).map(|line| BASE64_STANDARD.encode(line) + "\n");
    format!("-----BEGIN CERTIFICATE-----\n{}-----END CERTIFICATE-----\n", lines.collect::<String>())
}

/// Formats each part of a name as `TYPE=value`. A `special` character gets a backslash, and a byte
/// that is not printable ASCII is written in hex after `hex_prefix`.
fn name_parts(name: &X509Name<'_>, special: &[u8], hex_prefix: &str) -> Vec<String> {
    let escape = |&byte: &u8| match byte {
        ..0x20 | 0x7f.. => format!("{hex_prefix}{byte:02X}"),
        _ if special.contains(&byte) => format!("\\{}", char::from(byte)),
        _ => char::from(byte).to_string(),
    };
    let attribute = |pair: &AttributeTypeAndValue<'_>| {
        let kind = match oid2abbrev(pair.attr_type(), oid_registry()) {
            Ok("Email") => "emailAddress".to_owned(),
            known => known.map_or_else(|_| pair.attr_type().to_id_string(), str::to_owned),
        };
        format!("{kind}={}", pair.as_slice().iter().map(escape).collect::<String>())
    };
    name.iter().map(|part| part.iter().map(attribute).collect::<Vec<_>>().join("+")).collect()
}

/// 48 bytes are 64 characters of base64, which is the line length of PEM (RFC 7468).
const BYTES_PER_PEM_LINE: usize = 48;
