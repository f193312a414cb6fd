//! The DNS names, zones, record types and response codes that a config can contain.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::address::{MAX_LABEL_LENGTH, MAX_NAME_LENGTH};

/// A domain name to query. It keeps its letter case, and has no trailing dot. The root is the empty
/// string.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct DomainName(String);

impl DomainName {
    pub fn labels(&self) -> impl Iterator<Item = &str> {
        self.0.split_terminator('.')
    }
}

impl fmt::Display for DomainName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_empty() { "." } else { &self.0 })
    }
}

impl TryFrom<String> for DomainName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let name = text.strip_suffix('.').unwrap_or(text);
        let is_label = |label: &str| {
            (1..=MAX_LABEL_LENGTH).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_graphic())
        };
        if text == "." || (name.len() <= MAX_NAME_LENGTH && name.split('.').all(is_label)) {
            Ok(Self(name.to_owned()))
        } else {
            Err(r#"expected a domain name in ASCII, such as "example.com", or "." for the root"#)
        }
    }
}

/// A domain name that stands for itself and for every name below it. It is in lower case.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct Zone(pub DomainName);

impl TryFrom<String> for Zone {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.contains('*') {
            return Err("expected a zone without `*`; a zone includes every name below it");
        }
        // Reverse zones may have a slash (RFC 2317), but a URL has a colon too.
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_/".contains(&byte);
        match DomainName::try_from(text.to_ascii_lowercase()) {
            Ok(name) if name.0.bytes().all(is_allowed) => Ok(Self(name)),
            _ => Err(r#"expected a zone in ASCII, such as "example.com", or "." for the root"#),
        }
    }
}

/// A DNS record type, written by name or by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct RecordType(pub u16);

impl RecordType {
    pub const NS: Self = Self(2);
}

impl fmt::Display for RecordType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match RECORD_TYPES.iter().find(|&&(_, number)| number == self.0) {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "TYPE{}", self.0),
        }
    }
}

impl TryFrom<String> for RecordType {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // `TYPE65` is how RFC 3597 writes a type by its number.
        by_name_or_number(text.trim().to_ascii_uppercase().trim_start_matches("TYPE"), RECORD_TYPES)
            .map(Self)
            .ok_or(r#"expected a record type such as "A", "AAAA" or "SOA", or its number"#)
    }
}

/// A DNS response code (RCODE), written by name or by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct ResponseCode(pub u8);

impl ResponseCode {
    pub const SERVFAIL: Self = Self(2);
    pub const NOTIMP: Self = Self(4);
    pub const REFUSED: Self = Self(5);
}

impl TryFrom<String> for ResponseCode {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // The header of a DNS message has four bits for the code.
        let code = by_name_or_number(&text, RESPONSE_CODES).filter(|&code| code < 16);
        code.map(Self).ok_or(r#"expected a response code such as "NOERROR", "NXDOMAIN" or "REFUSED", or a number up to 15"#)
    }
}

impl fmt::Display for ResponseCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match RESPONSE_CODES.iter().find(|&&(_, code)| code == self.0) {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "RCODE{}", self.0),
        }
    }
}

/// Looks `text` up in `names`, ignoring case, or else parses it as a number.
fn by_name_or_number<T: Copy + std::str::FromStr>(text: &str, names: &[(&str, T)]) -> Option<T> {
    let named = names.iter().find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    named.map(|&(_, number)| number).or_else(|| text.trim().parse().ok())
}

#[rustfmt::skip]
const RECORD_TYPES: &[(&str, u16)] = &[
    ("A", 1), ("NS", 2), ("CNAME", 5), ("SOA", 6), ("PTR", 12), ("MX", 15), ("TXT", 16), ("AAAA", 28),
    ("HINFO", 13), ("SRV", 33), ("SSHFP", 44), ("RRSIG", 46), ("NSEC", 47),
    ("NAPTR", 35), ("DS", 43), ("DNSKEY", 48), ("TLSA", 52), ("SVCB", 64), ("HTTPS", 65),
    ("IXFR", 251), ("AXFR", 252), ("ANY", 255), ("CAA", 257),
];

#[rustfmt::skip]
const RESPONSE_CODES: &[(&str, u8)] = &[
    ("NOERROR", 0), ("FORMERR", 1), ("SERVFAIL", 2), ("NXDOMAIN", 3), ("NOTIMP", 4), ("REFUSED", 5),
    ("NOTAUTH", 9), ("BADVERS", 16), ("BADCOOKIE", 23),
];
