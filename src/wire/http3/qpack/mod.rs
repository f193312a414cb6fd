//! Field sections in QPACK (RFC 9204, section 4.5).
//!
//! A client may use the dynamic table, but only the entries that have arrived. So a lost packet never
//! holds up another stream's request. Responses use the static table and literals only.

mod dynamic_table;
mod huffman;
mod primitives;
mod static_table;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

pub use dynamic_table::DynamicTable;

use self::{
    primitives::{EncodedString, read_integer, write_integer},
    static_table::STATIC_TABLE,
};

/// One field line.
pub struct Line<'a> {
    pub name: Cow<'a, [u8]>,
    pub value: Cow<'a, [u8]>,
    /// Whether the client forbids every hop to put the line into a table (section 7.1.3).
    pub is_never_indexed: bool,
}

/// The start of a section that does not refer to the dynamic table.
pub const PREFIX: [u8; 2] = [0, 0];

/// The lines of a field section that have not been read yet.
pub struct Section<'a> {
    input: &'a [u8],
    table: &'a DynamicTable,
    required_insert_count: u64,
    /// The absolute index that the section's references count from.
    base: u64,
}

impl<'a> Section<'a> {
    /// Reads the section's prefix. Returns `None` if that is not valid.
    pub fn new(mut input: &'a [u8], table: &'a DynamicTable) -> Option<Self> {
        let required_insert_count = table.read_required_insert_count(&mut input)?;
        let is_delta_negative = input.first()? & 0x80 != 0;
        let delta = read_integer(&mut input, 7).ok()?;
        let base = if is_delta_negative {
            required_insert_count.checked_sub(delta + 1)?
        } else {
            required_insert_count.checked_add(delta)?
        };
        Some(Self { input, table, required_insert_count, base })
    }

    pub fn is_empty(&self) -> bool {
        self.input.is_empty()
    }

    /// Takes one line. Returns `None` if it is not valid.
    pub fn read_line(&mut self) -> Option<Line<'a>> {
        let indexed = |(name, value): (&'a [u8], &'a [u8])| Line {
            name: name.into(),
            value: value.into(),
            is_never_indexed: false,
        };
        let first = *self.input.first()?;
        let (name, never_indexed_bit) = match first {
            0xc0.. => return static_entry(self.read_index(6)?).map(indexed),
            0x80.. => return self.read_relative(6).map(indexed),
            0x40.. if first & 0x10 != 0 => (static_entry(self.read_index(4)?)?.0.into(), 0x20),
            0x40.. => (self.read_relative(4)?.0.into(), 0x20),
            0x20.. => (self.read_string(3)?, 0x10),
            0x10.. => return self.read_post_base(4).map(indexed),
            _ => (self.read_post_base(3)?.0.into(), 0x08),
        };
        let is_never_indexed = first & never_indexed_bit != 0;
        Some(Line { name, value: self.read_string(7)?, is_never_indexed })
    }

    /// Takes an index that counts down from the base, and returns its entry.
    fn read_relative(&mut self, bits: u32) -> Option<(&'a [u8], &'a [u8])> {
        let index = self.read_index(bits)?;
        self.dynamic_entry(self.base.checked_sub(index + 1)?)
    }

    /// Takes an index that counts up from the base, and returns its entry.
    fn read_post_base(&mut self, bits: u32) -> Option<(&'a [u8], &'a [u8])> {
        let index = self.read_index(bits)?;
        self.dynamic_entry(self.base.checked_add(index)?)
    }

    fn dynamic_entry(&self, index: u64) -> Option<(&'a [u8], &'a [u8])> {
        if index < self.required_insert_count { self.table.get(index) } else { None }
    }

    fn read_index(&mut self, bits: u32) -> Option<u64> {
        read_integer(&mut self.input, bits).ok()
    }

    fn read_string(&mut self, bits: u32) -> Option<Cow<'a, [u8]>> {
        EncodedString::read(&mut self.input, bits).ok()?.decode()
    }
}

/// Appends one line to `output`, with its name in lower case.
pub fn write_line(name: &[u8], value: &[u8], output: &mut Vec<u8>) {
    let mut name_index = None;
    for (index, (known_name, known_value)) in (0..).zip(&STATIC_TABLE) {
        if known_name.as_bytes().eq_ignore_ascii_case(name) {
            if known_value.as_bytes() == value {
                return write_integer(INDEXED, 6, index, output);
            }
            name_index.get_or_insert(index);
        }
    }
    if let Some(index) = name_index {
        write_integer(NAME_REFERENCE, 4, index, output);
    } else {
        write_integer(LITERAL_NAME, 3, name.len() as u64, output);
        output.extend(name.iter().map(u8::to_ascii_lowercase));
    }
    write_integer(0, 7, value.len() as u64, output);
    output.extend_from_slice(value);
}

fn static_entry<'a>(index: u64) -> Option<(&'a [u8], &'a [u8])> {
    let (name, value) = STATIC_TABLE.get(usize::try_from(index).ok()?)?;
    Some((name.as_bytes(), value.as_bytes()))
}

// The first bits of each kind of line that we write. The first two include the bit for the static
// table.
const INDEXED: u8 = 0xc0;
const NAME_REFERENCE: u8 = 0x50;
const LITERAL_NAME: u8 = 0x20;
