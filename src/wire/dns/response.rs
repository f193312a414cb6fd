//! Writes the responses that evenkeel gives itself.

use std::net::IpAddr;

use super::{
    A, AAAA, CHECKING_DISABLED, CLASS_IN, HEADER_LENGTH, Message, NOERROR, OPCODE,
    RECURSION_AVAILABLE, RECURSION_DESIRED, RESPONSE, Section, TRUNCATED, edns,
};

impl Message<'_> {
    /// Returns a response to this query that has only a response code, which must be below 16. It
    /// is never longer than the query, so it cannot be used for amplification.
    pub fn empty_response(self, code: u8) -> Vec<u8> {
        self.end_response(self.begin_response(code))
    }

    /// Returns an empty response that tells the client to ask again over TCP.
    pub fn truncated_response(self) -> Vec<u8> {
        let mut response = self.empty_response(NOERROR);
        response[2] |= TRUNCATED;
        response
    }

    /// Returns a response with those of `addresses` that have the type which this query asks for.
    pub fn address_response(self, addresses: impl Iterator<Item = IpAddr>, ttl: u32) -> Vec<u8> {
        let mut response = self.begin_response(NOERROR);
        let mut count = 0;
        for address in addresses {
            let (record_type, data) = match address {
                IpAddr::V4(address) => (A, [&[0, 4], &address.octets()[..]].concat()),
                IpAddr::V6(address) => (AAAA, [&[0, 16], &address.octets()[..]].concat()),
            };
            let type_and_class = [record_type.to_be_bytes(), CLASS_IN].concat();
            if self.question.ends_with(&type_and_class) {
                response.extend(POINTER_TO_QUESTION);
                response.extend(type_and_class);
                response.extend(ttl.to_be_bytes());
                response.extend(data);
                count += 1;
            }
        }
        edns::set_count(&mut response, Section::Answer, count);
        self.end_response(response)
    }

    /// Returns the header and the question of a response.
    fn begin_response(self, code: u8) -> Vec<u8> {
        let mut header = [0; HEADER_LENGTH];
        // Copy the ID, the flags and the question count.
        header[..6].copy_from_slice(&self.header[..6]);
        header[2] = RESPONSE | (header[2] & (OPCODE | RECURSION_DESIRED));
        header[3] = code | (header[3] & CHECKING_DISABLED);
        // Without RA, a stub resolver takes an empty answer for a referral, and asks its next
        // server.
        if matches!(code, NOERROR | super::NXDOMAIN) && header[2] & RECURSION_DESIRED != 0 {
            header[3] |= RECURSION_AVAILABLE;
        }
        [&header[..], self.question].concat()
    }

    /// The answer to a query with EDNS must have it too (RFC 6891, section 6.1.1).
    fn end_response(self, mut response: Vec<u8>) -> Vec<u8> {
        if let Some(edns) = self.edns() {
            edns::append_to_response(&mut response, edns);
        }
        response
    }
}

/// A compression pointer to the question's name, which follows the header.
const POINTER_TO_QUESTION: [u8; 2] = [0xc0, 12];
