//! The integers and strings that QPACK is made of (RFC 9204, section 4.1).

use std::borrow::Cow;

use super::huffman;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadError {
    Truncated,
    Invalid,
}

/// A string as it is on the wire.
pub struct EncodedString<'a> {
    bytes: &'a [u8],
    is_huffman: bool,
}

impl<'a> EncodedString<'a> {
    /// Takes a string whose length has a prefix of `bits`. The bit before those says whether it is
    /// in the Huffman code.
    pub fn read(input: &mut &'a [u8], bits: u32) -> Result<Self, ReadError> {
        let is_huffman = input.first().ok_or(ReadError::Truncated)? & (1 << bits) != 0;
        let length = read_integer(input, bits)?.try_into().map_err(|_| ReadError::Invalid)?;
        let bytes = input.split_off(..length).ok_or(ReadError::Truncated)?;
        Ok(Self { bytes, is_huffman })
    }

    pub fn decode(self) -> Option<Cow<'a, [u8]>> {
        if !self.is_huffman {
            return Some(self.bytes.into());
        }
        let mut decoded = Vec::with_capacity(self.bytes.len() * 8 / 5);
        huffman::decode(self.bytes, &mut decoded)?;
        Some(decoded.into())
    }
}

/// Takes an integer that starts in the lowest `bits` of a byte (RFC 7541, section 5.1).
pub fn read_integer(input: &mut &[u8], bits: u32) -> Result<u64, ReadError> {
    let mut next_byte = || input.split_off_first().copied().ok_or(ReadError::Truncated);
    let max_prefix = (1 << bits) - 1;
    let mut value = u64::from(next_byte()?) & max_prefix;
    if value < max_prefix {
        return Ok(value);
    }
    // Nine more bytes hold the 62 bits that a decoder has to accept, and cannot overflow.
    for shift in (0..63).step_by(7) {
        let byte = next_byte()?;
        value += u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(ReadError::Invalid)
}

/// Appends an integer whose first byte begins with `pattern`, and has `bits` left for the value.
#[expect(clippy::cast_possible_truncation, reason = "each byte takes the lowest bits")]
pub fn write_integer(pattern: u8, bits: u32, value: u64, output: &mut Vec<u8>) {
    let max_prefix = (1 << bits) - 1;
    output.push(pattern | value.min(max_prefix) as u8);
    let Some(mut rest) = value.checked_sub(max_prefix) else { return };
    while rest >= 0x80 {
        output.push(0x80 | rest as u8);
        rest >>= 7;
    }
    output.push(rest as u8);
}
