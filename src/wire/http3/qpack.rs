//! Field sections in QPACK (RFC 9204, section 4.5), with the static table and literals only.

use std::borrow::Cow;

use super::{huffman, static_table::STATIC_TABLE};

/// A name and its value.
pub type Line<'a> = (Cow<'a, [u8]>, Cow<'a, [u8]>);

/// The start of a section that does not refer to the dynamic table.
pub const PREFIX: [u8; 2] = [0, 0];

/// Returns the lines of `section` without its prefix, or `None` if that needs the dynamic table.
pub fn strip_prefix(mut section: &[u8]) -> Option<&[u8]> {
    let required_insert_count = read_integer(&mut section, 8)?;
    let is_base_negative = section.first()? & 0x80 != 0;
    read_integer(&mut section, 7)?;
    (required_insert_count == 0 && !is_base_negative).then_some(section)
}

/// Takes one line from `input`. Returns `None` if it is not valid.
pub fn read_line<'a>(input: &mut &'a [u8]) -> Option<Line<'a>> {
    let first = *input.first()?;
    if first & INDEXED == INDEXED {
        let (name, value) = STATIC_TABLE.get(read_integer(input, 6)?)?;
        return Some((name.as_bytes().into(), value.as_bytes().into()));
    }
    let name = if first & 0xd0 == NAME_REFERENCE {
        STATIC_TABLE.get(read_integer(input, 4)?)?.0.as_bytes().into()
    } else if first & 0xe0 == LITERAL_NAME {
        read_string(input, 3)?
    } else {
        return None;
    };
    Some((name, read_string(input, 7)?))
}

/// Appends one line to `output`, with its name in lower case.
pub fn write_line(name: &[u8], value: &[u8], output: &mut Vec<u8>) {
    let mut name_index = None;
    for (index, (known_name, known_value)) in STATIC_TABLE.iter().enumerate() {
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
        write_integer(LITERAL_NAME, 3, name.len(), output);
        output.extend(name.iter().map(u8::to_ascii_lowercase));
    }
    write_integer(0, 7, value.len(), output);
    output.extend_from_slice(value);
}

/// Takes a string whose length has a prefix of `bits`. The bit before those says whether it is in
/// the Huffman code.
fn read_string<'a>(input: &mut &'a [u8], bits: u32) -> Option<Cow<'a, [u8]>> {
    let is_huffman = input.first()? & (1 << bits) != 0;
    let length = read_integer(input, bits)?;
    let text = input.split_off(..length)?;
    if !is_huffman {
        return Some(text.into());
    }
    let mut decoded = Vec::with_capacity(length * 8 / 5);
    huffman::decode(text, &mut decoded)?;
    Some(decoded.into())
}

/// Takes an integer that starts in the lowest `bits` of a byte (RFC 7541, section 5.1).
fn read_integer(input: &mut &[u8], bits: u32) -> Option<usize> {
    let max_prefix = (1 << bits) - 1;
    let mut value = usize::from(*input.split_off_first()?) & max_prefix;
    if value < max_prefix {
        return Some(value);
    }
    // 28 bits hold any length that a section may have.
    for shift in [0, 7, 14, 21] {
        let byte = *input.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[expect(clippy::cast_possible_truncation, reason = "each byte takes the lowest bits")]
fn write_integer(pattern: u8, bits: u32, value: usize, output: &mut Vec<u8>) {
    let max_prefix = (1 << bits) - 1;
    output.push(pattern | value.min(max_prefix) as u8);
    let Some(mut rest) = value.checked_sub(max_prefix) else { return };
    while rest >= 0x80 {
        output.push(0x80 | rest as u8);
        rest >>= 7;
    }
    output.push(rest as u8);
}

// The first bits of each kind of line. The first two include the bit for the static table.
const INDEXED: u8 = 0xc0;
const NAME_REFERENCE: u8 = 0x50;
const LITERAL_NAME: u8 = 0x20;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_example_of_the_rfc_is_read_and_references_to_the_dynamic_table_are_not() {
        let mut lines = strip_prefix(b"\x00\x00\x51\x0b/index.html").unwrap();
        let (name, value) = read_line(&mut lines).unwrap();
        assert_eq!((&*name, &*value), (&b":path"[..], &b"/index.html"[..]));
        assert_eq!(strip_prefix(b"\x03\x81\x10\x11"), None);
        for mut line in [&b"\x80"[..], b"\x10", b"\x40\x00", b"\x00\x00", b"\xff\x24"] {
            assert_eq!(read_line(&mut line), None);
        }
    }

    proptest! {
        #![proptest_config(crate::wire::seeded())]

        #[test]
        fn a_line_is_read_as_it_was_written(
            name in "[a-zA-Z-]{1,20}|Vary|age",
            value in "[ -~]{0,300}|origin|0",
        ) {
            let mut bytes = Vec::new();
            write_line(name.as_bytes(), value.as_bytes(), &mut bytes);
            let mut input = &bytes[..];
            let line = read_line(&mut input).unwrap();
            let name = name.to_lowercase();
            prop_assert_eq!((&*line.0, &*line.1), (name.as_bytes(), value.as_bytes()));
            prop_assert!(input.is_empty());
        }
    }
}
