//! The dynamic table that a client fills, and our instructions that acknowledge its use (RFC 9204,
//! sections 3.2, 4.3 and 4.4).

use std::collections::VecDeque;

use bytes::Bytes;

use super::{
    primitives::{EncodedString, ReadError, read_integer, write_integer},
    static_entry,
};
use crate::wire::http3::ErrorCode;

#[derive(Default)]
pub struct DynamicTable {
    /// The newest entry is at the back.
    entries: VecDeque<Entry>,
    size: usize,
    capacity: usize,
    insert_count: u64,
    /// How many insertions we have acknowledged, including those in `decoder_instructions`.
    known_received_count: u64,
    /// The start of an instruction from the client, whose end has not arrived.
    unread: Vec<u8>,
    /// What is to be sent on our decoder stream.
    decoder_instructions: Vec<u8>,
}

#[derive(Clone)]
struct Entry {
    name: Bytes,
    value: Bytes,
}

impl DynamicTable {
    /// The capacity that we offer. It equals that of HTTP/2's table.
    pub const MAX_CAPACITY: usize = 4096;

    /// Applies the next bytes of the client's encoder stream.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<(), ErrorCode> {
        let mut unread = std::mem::take(&mut self.unread);
        unread.extend_from_slice(bytes);
        let mut input = &unread[..];
        loop {
            let mut rest = input;
            match self.apply_instruction(&mut rest) {
                Ok(()) => input = rest,
                Err(ReadError::Truncated) if input.len() <= MAX_INSTRUCTION_SIZE => break,
                Err(_) => return Err(ErrorCode::QpackEncoderStreamError),
            }
        }
        // A connection without an incomplete instruction keeps no buffer.
        if !input.is_empty() {
            let consumed = unread.len() - input.len();
            unread.drain(..consumed);
            self.unread = unread;
        }
        Ok(())
    }

    /// Records that `section` has been decoded, so that the client may evict the entries in it.
    pub fn acknowledge_section(&mut self, stream: u64, mut section: &[u8]) {
        if let Some(count @ 1..) = self.read_required_insert_count(&mut section) {
            self.known_received_count = self.known_received_count.max(count);
            write_integer(SECTION_ACKNOWLEDGMENT, 7, stream, &mut self.decoder_instructions);
        }
    }

    /// Records that no more sections of `stream` will be decoded.
    pub fn cancel_stream(&mut self, stream: u64) {
        // A client refers only to acknowledged entries, so an unused table has none to release.
        if self.insert_count > 0 {
            write_integer(STREAM_CANCELLATION, 6, stream, &mut self.decoder_instructions);
        }
    }

    /// Returns how many bytes wait to be sent on our decoder stream.
    pub fn unsent_size(&self) -> usize {
        self.decoder_instructions.len()
    }

    /// Takes the bytes to send on our decoder stream.
    pub fn take_instructions(&mut self) -> Vec<u8> {
        let increment = self.insert_count - self.known_received_count;
        if increment > 0 {
            write_integer(INSERT_COUNT_INCREMENT, 6, increment, &mut self.decoder_instructions);
            self.known_received_count = self.insert_count;
        }
        std::mem::take(&mut self.decoder_instructions)
    }

    /// Takes the first integer of a section (section 4.5.1.1). Returns `None` if the section needs
    /// entries that have not arrived, because we allow no blocked streams.
    pub(super) fn read_required_insert_count(&self, section: &mut &[u8]) -> Option<u64> {
        const FULL_RANGE: u64 = 2 * (DynamicTable::MAX_CAPACITY / ENTRY_OVERHEAD) as u64;
        let remainder = match read_integer(section, 8).ok()? {
            0 => return Some(0),
            encoded @ 1..=FULL_RANGE => encoded - 1,
            _ => return None,
        };
        // The count is sent modulo `FULL_RANGE`. It is at most half of that range behind our own
        // count, and any other remainder stands for a count that is ahead of ours.
        let behind = (self.insert_count + FULL_RANGE - remainder) % FULL_RANGE;
        let count = self.insert_count.checked_sub(behind)?;
        (count > 0 && behind < FULL_RANGE / 2).then_some(count)
    }

    /// Returns the name and the value at an absolute index.
    pub(super) fn get(&self, index: u64) -> Option<(&[u8], &[u8])> {
        let relative_index = self.insert_count.checked_sub(index)?.checked_sub(1)?;
        let Entry { name, value } = self.get_relative(relative_index).ok()?;
        Some((name, value))
    }

    /// Takes one instruction from `input`. A truncated one changes nothing.
    fn apply_instruction(&mut self, input: &mut &[u8]) -> Result<(), ReadError> {
        let entry = match input.first().ok_or(ReadError::Truncated)? {
            0xc0.. => {
                let (name, _) = static_entry(read_integer(input, 6)?).ok_or(ReadError::Invalid)?;
                Entry {
                    name: Bytes::from_static(name),
                    value: decode(EncodedString::read(input, 7)?)?,
                }
            }
            0x80.. => {
                let name = self.get_relative(read_integer(input, 6)?)?.name.clone();
                Entry { name, value: decode(EncodedString::read(input, 7)?)? }
            }
            0x40.. => {
                let name = EncodedString::read(input, 5)?;
                let value = EncodedString::read(input, 7)?;
                Entry { name: decode(name)?, value: decode(value)? }
            }
            0x20.. => return self.set_capacity(read_integer(input, 5)?),
            _ => self.get_relative(read_integer(input, 5)?)?.clone(),
        };
        self.insert(entry)
    }

    fn set_capacity(&mut self, capacity: u64) -> Result<(), ReadError> {
        let capacity = usize::try_from(capacity).ok().filter(|&size| size <= Self::MAX_CAPACITY);
        self.capacity = capacity.ok_or(ReadError::Invalid)?;
        self.evict_down_to(self.capacity);
        Ok(())
    }

    fn insert(&mut self, entry: Entry) -> Result<(), ReadError> {
        self.evict_down_to(self.capacity.checked_sub(entry.size()).ok_or(ReadError::Invalid)?);
        self.size += entry.size();
        self.insert_count += 1;
        self.entries.push_back(entry);
        Ok(())
    }

    fn evict_down_to(&mut self, size: usize) {
        while self.size > size
            && let Some(oldest) = self.entries.pop_front()
        {
            self.size -= oldest.size();
        }
    }

    /// Returns an entry by its relative index, which is 0 for the newest.
    fn get_relative(&self, index: u64) -> Result<&Entry, ReadError> {
        let index = usize::try_from(index).map_err(|_| ReadError::Invalid)?;
        self.entries.iter().nth_back(index).ok_or(ReadError::Invalid)
    }
}

impl Entry {
    fn size(&self) -> usize {
        self.name.len() + self.value.len() + ENTRY_OVERHEAD
    }
}

fn decode(string: EncodedString<'_>) -> Result<Bytes, ReadError> {
    Ok(Bytes::copy_from_slice(&string.decode().ok_or(ReadError::Invalid)?))
}

/// What each entry adds to the size of the table, besides its name and value (section 3.2.1).
const ENTRY_OVERHEAD: usize = 32;

/// The Huffman code takes at most 30 bits for a byte, so a longer instruction cannot fit the table.
const MAX_INSTRUCTION_SIZE: usize = 4 * DynamicTable::MAX_CAPACITY;

// The first bits of each instruction on the decoder stream.
const SECTION_ACKNOWLEDGMENT: u8 = 0x80;
const STREAM_CANCELLATION: u8 = 0x40;
const INSERT_COUNT_INCREMENT: u8 = 0x00;
