//! Walks the resource records of a message.

use super::{HEADER_LENGTH, Message, Pointers, SOA, name_length};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Answer,
    Authority,
    Additional,
}

/// A resource record, and its position in its message.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub section: Section,
    /// The TYPE field.
    pub kind: u16,
    pub class: u16,
    pub ttl: u32,
    pub data: &'a [u8],
    /// The offset of the record's name.
    pub start: usize,
    /// The offset of `data`.
    pub data_start: usize,
}

impl<'a> Message<'a> {
    /// Returns the records, and stops at the first incomplete one.
    pub fn records(self) -> impl Iterator<Item = Record<'a>> {
        let mut start = HEADER_LENGTH + self.question.len();
        let sections =
            SECTIONS.into_iter().flat_map(move |each| std::iter::repeat_n(each, self.count(each)));
        sections.map_while(move |section| {
            let record = Record::parse(self.bytes, start, section)?;
            start = record.end();
            Some(record)
        })
    }

    /// Returns whether the message contains every record that its header counts.
    pub fn is_complete(&self) -> bool {
        self.records().count() == self.record_count()
    }

    /// Returns the number of records in all sections, as the header gives it.
    pub fn record_count(self) -> usize {
        SECTIONS.into_iter().map(|section| self.count(section)).sum()
    }

    /// Returns the number of records in `section`, as the header gives it.
    pub fn count(self, section: Section) -> usize {
        let at = section.count_offset();
        u16::from_be_bytes([self.header[at], self.header[at + 1]]).into()
    }

    /// Returns for how many seconds this response may be cached. Returns `None` if it is not
    /// cacheable, such as an error or a referral.
    pub fn cache_lifetime(self) -> Option<u32> {
        let has_soa = self.records().any(|record| record.negative_ttl().is_some());
        let is_cacheable = match self.response_code() {
            super::NOERROR => has_soa || self.count(Section::Answer) > 0,
            super::NXDOMAIN => has_soa,
            _ => false,
        };
        if !is_cacheable {
            return None;
        }
        self.records().filter_map(Record::lifetime).min()
    }
}

impl Section {
    /// Returns where the header has the section's number of records.
    pub(super) fn count_offset(self) -> usize {
        match self {
            Self::Answer => 6,
            Self::Authority => 8,
            Self::Additional => 10,
        }
    }
}

impl<'a> Record<'a> {
    fn parse(message: &'a [u8], start: usize, section: Section) -> Option<Self> {
        let fields_start = start + name_length(message.get(start..)?, Pointers::Allowed)?;
        let (fields, rest) = message.get(fields_start..)?.split_first_chunk::<RECORD_FIELDS>()?;
        Some(Self {
            section,
            kind: u16::from_be_bytes([fields[0], fields[1]]),
            class: u16::from_be_bytes([fields[2], fields[3]]),
            ttl: u32::from_be_bytes([fields[4], fields[5], fields[6], fields[7]]),
            data: rest.get(..u16::from_be_bytes([fields[8], fields[9]]).into())?,
            start,
            data_start: fields_start + RECORD_FIELDS,
        })
    }

    /// Returns the offset just after the record.
    pub fn end(self) -> usize {
        self.data_start + self.data.len()
    }

    /// Returns the offset of the four bytes of the TTL.
    pub fn ttl_offset(self) -> usize {
        self.data_start - 6
    }

    /// Returns for how many seconds the record may be cached. An OPT record has no TTL.
    pub fn lifetime(self) -> Option<u32> {
        let ttl = self.negative_ttl().unwrap_or(self.ttl);
        // A TTL with the top bit set counts as zero (RFC 2181, section 8).
        let ttl = if i32::try_from(ttl).is_ok() { ttl } else { 0 };
        (self.kind != super::OPT).then_some(ttl)
    }

    /// If this is the SOA record of a negative answer, returns the TTL of that answer (RFC 2308,
    /// section 5).
    pub fn negative_ttl(self) -> Option<u32> {
        if self.section != Section::Authority {
            return None;
        }
        let minimum = self.soa_numbers()?.last_chunk()?;
        Some(self.ttl.min(u32::from_be_bytes(*minimum)))
    }

    /// Returns the zone's serial number, if this is an SOA record.
    pub fn serial(self) -> Option<u32> {
        self.soa_numbers()?.first_chunk().copied().map(u32::from_be_bytes)
    }

    /// Returns the five numbers that an SOA record ends in.
    fn soa_numbers(self) -> Option<&'a [u8; 20]> {
        if self.kind == SOA { self.data.last_chunk() } else { None }
    }
}

const SECTIONS: [Section; 3] = [Section::Answer, Section::Authority, Section::Additional];

/// The bytes between a record's name and its data: type, class, TTL and data length.
const RECORD_FIELDS: usize = 10;
