//! Reads and edits the OPT record of EDNS (RFC 6891), and the client subnet in it (RFC 7871).
//!
//! An OPT record is edited only if it is the last record. Moving a later record would break
//! compression pointers, and a later record is usually a signature over all that precedes it.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Message, OPT, Record, Section};

/// A message's OPT record.
#[derive(Clone, Copy)]
pub struct Edns<'a>(Record<'a>);

/// What to remove from a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    Subnet,
    OptRecord,
    /// The options that are meant for one client, such as a cookie.
    HopByHopOptions,
}

/// One option of an OPT record.
#[derive(Clone, Copy)]
struct EdnsOption<'a> {
    code: u16,
    data: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn edns(self) -> Option<Edns<'a>> {
        let is_opt =
            |record: &Record<'_>| record.kind == OPT && record.section == Section::Additional;
        self.records().find(is_opt).map(Edns)
    }

    /// Returns the size of the largest answer that the sender of this query takes over UDP.
    pub fn max_udp_answer(self) -> usize {
        self.edns().map_or(MIN_UDP_SIZE, |edns| edns.0.class.max(MIN_UDP_SIZE)).into()
    }

    /// Returns whether this response names another client subnet than `query` does. It is then
    /// forged or broken (RFC 7871, section 7.3).
    pub fn is_for_other_subnet_than(self, query: Self) -> bool {
        if query.count(Section::Additional) == 0 {
            return false;
        }
        let Some(asked) = query.edns().and_then(Edns::subnet) else { return false };
        self.edns().and_then(Edns::subnet).is_some_and(|answered| answered != asked)
    }

    /// Returns the OPT record if no other record follows it.
    fn final_edns(self) -> Option<Edns<'a>> {
        let edns = self.edns()?;
        (self.is_complete() && self.records().last()?.start == edns.0.start).then_some(edns)
    }
}

impl<'a> Edns<'a> {
    /// Returns the upper eight bits of the response code.
    pub fn extended_code(self) -> u8 {
        self.0.ttl.to_be_bytes()[0]
    }

    /// Returns whether the DO bit is set, which asks for DNSSEC records.
    pub fn wants_dnssec(self) -> bool {
        self.0.ttl & DNSSEC_OK != 0
    }

    /// Returns the family, the prefix length and the address of the client subnet option. The scope
    /// that a server adds is left out.
    pub fn subnet(self) -> Option<(&'a [u8], &'a [u8])> {
        let option = self.options().find(|option| option.code == CLIENT_SUBNET)?;
        Some((option.data.get(..3)?, option.data.get(4..)?))
    }

    /// Returns whether the answer to this query depends on nothing in the record but the DO bit and
    /// the client subnet.
    pub fn is_cacheable(self) -> bool {
        let subnets = self.options().filter(|option| option.code == CLIENT_SUBNET).count();
        self.0.ttl & !DNSSEC_OK == 0
            && self.is_well_formed()
            && subnets == usize::from(self.subnet().is_some())
            && self.options().all(|option| option.code == CLIENT_SUBNET || option.is_hop_by_hop())
    }

    /// Returns whether the client has a cookie from a server. It then discards any response without
    /// a cookie (RFC 7873, section 5.3).
    pub fn has_server_cookie(self) -> bool {
        self.options().any(|option| option.code == COOKIE && option.data.len() > CLIENT_COOKIE_SIZE)
    }

    pub fn has_hop_by_hop_options(self) -> bool {
        self.options().any(EdnsOption::is_hop_by_hop)
    }

    fn is_well_formed(self) -> bool {
        let length: usize = self.options().map(|option| OPTION_HEADER + option.data.len()).sum();
        length == self.0.data.len()
    }

    /// Returns the options, and stops at the first incomplete one.
    fn options(self) -> impl Iterator<Item = EdnsOption<'a>> {
        let mut rest = self.0.data;
        std::iter::from_fn(move || {
            let (header, tail) = rest.split_first_chunk::<OPTION_HEADER>()?;
            let length = u16::from_be_bytes([header[2], header[3]]);
            let (data, after) = tail.split_at_checked(length.into())?;
            rest = after;
            Some(EdnsOption { code: u16::from_be_bytes([header[0], header[1]]), data })
        })
    }
}

impl EdnsOption<'_> {
    fn is_hop_by_hop(self) -> bool {
        matches!(self.code, COOKIE | TCP_KEEPALIVE | PADDING)
    }

    fn write(self, into: &mut Vec<u8>) {
        into.extend(self.code.to_be_bytes());
        into.extend(u16::try_from(self.data.len()).unwrap_or(u16::MAX).to_be_bytes());
        into.extend(self.data);
    }
}

/// Returns `query` with `subnet` added, and what has to be removed from its answer. Returns `None`
/// if the query has a subnet already, or has any record besides the OPT record.
pub fn add_subnet(query: Message<'_>, subnet: IpNet) -> Option<(Vec<u8>, Removal)> {
    let mut extended = query.bytes[..super::HEADER_LENGTH + query.question.len()].to_vec();
    let removal = match (query.record_count(), query.edns()) {
        (0, _) => {
            append_opt_record(&mut extended, MIN_UDP_SIZE, 0);
            Removal::OptRecord
        }
        (1, Some(edns)) if edns.is_well_formed() => {
            if edns.options().any(|option| option.code == CLIENT_SUBNET) {
                return None;
            }
            extended.extend(&query.bytes[edns.0.start..edns.0.end()]);
            Removal::Subnet
        }
        _ => return None,
    };
    let data_start = Message::parse(&extended)?.edns()?.0.data_start;
    EdnsOption { code: CLIENT_SUBNET, data: &encode_subnet(subnet) }.write(&mut extended);
    // A message has to fit its two-byte length prefix.
    u16::try_from(extended.len()).ok()?;
    let data_length = extended.len() - data_start;
    set_data_length(&mut extended, data_start, data_length);
    Some((extended, removal))
}

/// Edits `response` in place, and returns its new length.
pub fn remove(response: &mut [u8], removal: Removal) -> usize {
    let Some(message) = Message::parse(response) else { return response.len() };
    let Some(edns) = message.final_edns() else { return response.len() };
    let Record { start, data_start, .. } = edns.0;
    if removal == Removal::OptRecord {
        let count = message.count(Section::Additional) - 1;
        set_count(response, Section::Additional, count);
        return start;
    }
    let is_removed = |option: EdnsOption<'_>| match removal {
        Removal::HopByHopOptions => option.is_hop_by_hop(),
        Removal::Subnet | Removal::OptRecord => option.code == CLIENT_SUBNET,
    };
    let mut kept = Vec::new();
    for option in edns.options().filter(|&option| !is_removed(option)) {
        option.write(&mut kept);
    }
    let end = data_start + kept.len();
    response[data_start..end].copy_from_slice(&kept);
    set_data_length(response, data_start, kept.len());
    end
}

/// Appends the OPT record of a response that evenkeel makes itself.
pub(super) fn append_to_response(response: &mut Vec<u8>, query: Edns<'_>) {
    append_opt_record(response, OUR_UDP_SIZE, query.0.ttl & DNSSEC_OK);
}

/// Appends an OPT record without options, as the only additional record.
fn append_opt_record(message: &mut Vec<u8>, udp_size: u16, flags: u32) {
    set_count(message, Section::Additional, 1);
    message.push(0);
    message.extend(OPT.to_be_bytes());
    message.extend(udp_size.to_be_bytes());
    message.extend(flags.to_be_bytes());
    message.extend([0, 0]);
}

fn encode_subnet(subnet: IpNet) -> Vec<u8> {
    let (family, mut address) = match subnet.network() {
        IpAddr::V4(address) => (1, address.octets().to_vec()),
        IpAddr::V6(address) => (2, address.octets().to_vec()),
    };
    address.truncate(subnet.prefix_len().div_ceil(8).into());
    [&[0, family, subnet.prefix_len(), 0], &address[..]].concat()
}

pub(super) fn set_count(message: &mut [u8], section: Section, count: usize) {
    set_number(message, section.count_offset(), count);
}

fn set_data_length(message: &mut [u8], data_start: usize, length: usize) {
    set_number(message, data_start - 2, length);
}

fn set_number(message: &mut [u8], offset: usize, number: usize) {
    let number = u16::try_from(number).unwrap_or(u16::MAX);
    message[offset..offset + 2].copy_from_slice(&number.to_be_bytes());
}

/// The size of answer that every client takes over UDP.
const MIN_UDP_SIZE: u16 = 512;

/// The UDP payload size that our own responses advertise. It avoids fragments on nearly any path.
const OUR_UDP_SIZE: u16 = 1232;

/// The DO bit, in the field that other records use for their TTL.
const DNSSEC_OK: u32 = 0x8000;

/// The code and the length that precede an option's data.
const OPTION_HEADER: usize = 4;

const CLIENT_COOKIE_SIZE: usize = 8;

// Option codes.
const CLIENT_SUBNET: u16 = 8;
const COOKIE: u16 = 10;
const TCP_KEEPALIVE: u16 = 11;
const PADDING: u16 = 12;
