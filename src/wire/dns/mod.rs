//! Reads as much of a DNS message (RFC 1035, section 4) as a load balancer needs: the header, the
//! question, and where the records are. Messages are read in place and never re-encoded, so
//! everything else passes through unchanged.

pub mod edns;
pub mod frame;
mod records;
mod response;
#[cfg(test)]
mod tests;
mod transfer;

use std::fmt::Write;

pub use records::{Record, Section};
pub use transfer::Transfer;

/// A DNS message whose header and question are well-formed.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    bytes: &'a [u8],
    header: &'a [u8; HEADER_LENGTH],
    /// The name, type and class. Empty if the message has no question.
    question: &'a [u8],
}

/// Why a client's message is not forwarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadQuery {
    Malformed,
    /// The message is a response. Forwarding it would let an attacker make two servers answer each
    /// other forever.
    IsResponse,
}

impl<'a> Message<'a> {
    /// Parses a client's message, and checks that it is a query with all its records.
    pub fn query(bytes: &'a [u8]) -> Result<Self, BadQuery> {
        if bytes.len() >= HEADER_LENGTH && bytes[2] & RESPONSE != 0 {
            return Err(BadQuery::IsResponse);
        }
        Self::parse(bytes).filter(Self::is_complete).ok_or(BadQuery::Malformed)
    }

    /// Parses the header and the question. Returns `None` if either is malformed.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, body) = bytes.split_first_chunk()?;
        // More than one question is an error (RFC 9619), and could hide a zone transfer from us.
        let length = match u16::from_be_bytes([header[4], header[5]]) {
            0 => 0,
            1 => name_length(body, Pointers::Refused)? + TYPE_AND_CLASS,
            _ => return None,
        };
        Some(Self { bytes, header, question: body.get(..length)? })
    }

    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// Returns the question's name, type and class in wire format.
    pub fn question(self) -> &'a [u8] {
        self.question
    }

    pub fn id(self) -> u16 {
        u16::from_be_bytes([self.header[0], self.header[1]])
    }

    /// Returns the question's name in wire format.
    pub fn name(self) -> Option<&'a [u8]> {
        self.question.split_last_chunk::<TYPE_AND_CLASS>().map(|(name, _)| name)
    }

    pub fn name_as_text(self) -> Option<String> {
        name_as_text(self.name()?)
    }

    pub fn record_type(self) -> Option<u16> {
        self.question.last_chunk().map(|&[high, low, _, _]| u16::from_be_bytes([high, low]))
    }

    /// Returns the response code, with the upper bits that EDNS adds. No code above 255 is
    /// assigned, so those are all returned as 255.
    pub fn response_code(self) -> u8 {
        let low_bits = self.header[3] & 0x0f;
        // The codes that need EDNS are errors, which come without an answer or an authority.
        if self.count(Section::Answer) > 0 || self.count(Section::Authority) > 0 {
            return low_bits;
        }
        let high_bits = self.edns().map_or(0, edns::Edns::extended_code);
        high_bits.saturating_mul(16).saturating_add(low_bits)
    }

    /// Returns the flags of a query that can change its answer: RD, AD and CD.
    pub fn query_flags(self) -> u8 {
        (self.header[2] & RECURSION_DESIRED)
            | (self.header[3] & (AUTHENTIC_DATA | CHECKING_DISABLED))
    }

    pub fn is_truncated(self) -> bool {
        self.header[2] & TRUNCATED != 0
    }

    /// Returns whether the opcode is QUERY, which changes nothing on a server.
    pub fn is_standard_query(self) -> bool {
        self.opcode() == QUERY
    }

    /// Returns whether this is a zone transfer (AXFR or IXFR), an UPDATE or a NOTIFY.
    pub fn is_zone_operation(self) -> bool {
        matches!(self.opcode(), NOTIFY | UPDATE) || self.is_zone_transfer()
    }

    pub fn is_zone_transfer(self) -> bool {
        matches!(self.record_type(), Some(IXFR | AXFR))
    }

    /// Returns whether the message cannot share a connection with those of other clients. A zone
    /// transfer has many answers, changes must stay in order, a TKEY negotiation has to continue on
    /// one server, and SIG(0) signs the ID. Some servers close the connection at a query without a
    /// question.
    pub fn needs_own_connection(self) -> bool {
        !self.is_standard_query()
            || self.question.is_empty()
            || self.is_zone_transfer()
            || self.record_type() == Some(TKEY)
            || self.records().any(|record| record.kind == SIG)
    }

    /// Returns whether this is a response to `query`. The IDs are not compared.
    pub fn is_response_to(self, query: Self) -> bool {
        if self.header[2] & RESPONSE == 0 || self.opcode() != query.opcode() {
            return false;
        }
        match (
            self.question.split_last_chunk::<TYPE_AND_CLASS>(),
            query.question.split_last_chunk::<TYPE_AND_CLASS>(),
        ) {
            // Label lengths are below 64, so ignoring case cannot confuse them with letters.
            (Some((name, kind)), Some((asked, kind_asked))) => {
                kind == kind_asked && name.eq_ignore_ascii_case(asked)
            }
            (Some(_), None) => false,
            (None, None) => true,
            // Servers leave the question out of errors, truncated answers and answers to UPDATE.
            (None, Some(_)) => {
                !matches!(self.response_code(), NOERROR | NXDOMAIN)
                    || self.is_truncated()
                    || !self.is_standard_query()
            }
        }
    }

    fn opcode(self) -> u8 {
        (self.header[2] & OPCODE) >> 3
    }
}

/// Converts a name without compression pointers to zone file format: with a final dot, and unusual
/// bytes as `\DDD`.
pub fn name_as_text(mut name: &[u8]) -> Option<String> {
    let mut text = String::new();
    while let [length @ 1..=u8::MAX, tail @ ..] = name {
        let (label, after_label) = tail.split_at_checked((*length).into())?;
        name = after_label;
        for &byte in label {
            if byte.is_ascii_alphanumeric() || b"-_*".contains(&byte) {
                text.push(byte.into());
            } else {
                write!(text, "\\{byte:03}").ok()?;
            }
        }
        text.push('.');
    }
    Some(if text.is_empty() { ".".to_owned() } else { text })
}

/// Converts a name to wire format. Each label must have 1 to 63 bytes.
pub fn encode_name<'a>(labels: impl Iterator<Item = &'a str>) -> Vec<u8> {
    let mut name = Vec::new();
    for label in labels {
        name.push(u8::try_from(label.len()).unwrap_or(u8::MAX));
        name.extend(label.as_bytes());
    }
    name.push(0);
    name
}

/// Returns a name in wire format, and then each of its ancestors up to the root.
pub fn name_and_ancestors(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(name), |name| match name {
        [length @ 1..=u8::MAX, rest @ ..] => rest.get(usize::from(*length)..),
        _ => None,
    })
}

/// Overwrites the ID of `message`. Does nothing if it is too short to have one.
pub fn set_id(message: &mut [u8], id: u16) {
    if let Some(field) = message.first_chunk_mut() {
        *field = id.to_be_bytes();
    }
}

/// Builds a recursive query in class IN. Each label must have 1 to 63 bytes.
pub fn query<'a>(id: u16, labels: impl Iterator<Item = &'a str>, record_type: u16) -> Vec<u8> {
    let mut message = vec![0, 0, RECURSION_DESIRED, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    set_id(&mut message, id);
    [&message[..], &encode_name(labels), &record_type.to_be_bytes(), &CLASS_IN].concat()
}

/// Whether a name may end in a compression pointer.
#[derive(Clone, Copy)]
enum Pointers {
    Allowed,
    /// For the question, which has no earlier name to point at.
    Refused,
}

/// Returns the encoded length of the name at the start of `bytes`, or `None` if it is malformed. A
/// compression pointer ends the name, and is not followed.
fn name_length(bytes: &[u8], pointers: Pointers) -> Option<usize> {
    let mut at = 0;
    while at < MAX_NAME_LENGTH {
        match (*bytes.get(at)?, pointers) {
            (0, _) => return Some(at + 1),
            (label @ 1..=63, _) => at += 1 + usize::from(label),
            (0xc0.., Pointers::Allowed) => return Some(at + 2),
            _ => return None,
        }
    }
    None
}

pub const HEADER_LENGTH: usize = 12;
pub const MAX_NAME_LENGTH: usize = 255;

/// The bytes that follow the name in a question.
const TYPE_AND_CLASS: usize = 4;

const CLASS_IN: [u8; 2] = [0, 1];

// Bits of the header's third byte.
const RESPONSE: u8 = 0x80;
const OPCODE: u8 = 0x78;
const TRUNCATED: u8 = 0x02;
const RECURSION_DESIRED: u8 = 0x01;

// Bits of the header's fourth byte.
const RECURSION_AVAILABLE: u8 = 0x80;
const AUTHENTIC_DATA: u8 = 0x20;
const CHECKING_DISABLED: u8 = 0x10;

// Opcodes.
const QUERY: u8 = 0;
const NOTIFY: u8 = 4;
const UPDATE: u8 = 5;

// Response codes.
pub const NOERROR: u8 = 0;
pub const NXDOMAIN: u8 = 3;

// Record types.
const A: u16 = 1;
const SOA: u16 = 6;
const SIG: u16 = 24;
const AAAA: u16 = 28;
const OPT: u16 = 41;
const TKEY: u16 = 249;
const IXFR: u16 = 251;
const AXFR: u16 = 252;
