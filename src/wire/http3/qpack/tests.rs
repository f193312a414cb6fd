use proptest::prelude::*;

use super::*;
use crate::wire::http3::ErrorCode;

#[test]
fn entries_are_inserted_referenced_acknowledged_and_evicted() {
    let mut table = DynamicTable::default();
    // These set a capacity of 100, and insert by a static name and by a literal one.
    for &byte in b"\x3f\x45\xc1\x02/a\x41x\x01y" {
        table.receive(&[byte]).unwrap();
    }
    assert_eq!(table.take_instructions(), [2]);
    assert_eq!(lines(b"\x03\x00\x80\x81\x40\x01z", &table).unwrap(), "x=y :path=/a x=z");
    assert_eq!(lines(b"\x03\x81\x10\x11\x00\x02/b", &table).unwrap(), ":path=/a x=y :path=/b");

    // These duplicate the first entry, which evicts it, and insert by a dynamic name.
    table.receive(b"\x01\x81\x01w").unwrap();
    assert_eq!(lines(b"\x05\x00\x80\x81", &table).unwrap(), "x=w :path=/a");
    assert_eq!(lines(b"\x05\x00\x82", &table), None);
    table.acknowledge_section(4, b"\x04\x00");
    table.acknowledge_section(8, &PREFIX);
    table.cancel_stream(12);
    assert_eq!(table.take_instructions(), [0x84, 0x4c, 1]);
}

#[test]
fn the_required_insert_count_wraps_around() {
    let mut table = DynamicTable::default();
    table.receive(b"\x3f\x45").unwrap();
    for count in 1..=600_u64 {
        let letter = b'a' + u8::try_from(count % 26).unwrap();
        table.receive(&[0x41, b'x', 1, letter]).unwrap();
        let section = |count: u64| {
            let mut section = Vec::new();
            write_integer(0, 8, count % 256 + 1, &mut section);
            [&section[..], b"\x00\x80"].concat()
        };
        assert_eq!(lines(&section(count), &table), Some(format!("x={}", char::from(letter))));
        assert_eq!(lines(&section(count + 1), &table), None);
    }
}

#[test]
fn a_reference_beyond_a_table_or_the_required_insert_count_is_refused() {
    let mut table = DynamicTable::default();
    table.receive(b"\x3f\x45\x41a\x00\x41b\x00").unwrap();
    for section in
        [&b"\0\0\x80"[..], b"\0\0\x10", b"\0\0\xff\x24", b"\0\x80", b"\x02\0\x10", b"\x04\0"]
    {
        assert_eq!(lines(section, &table), None, "{section:?}");
    }
}

#[test]
fn an_instruction_that_exceeds_the_capacity_is_refused() {
    let endless_name = [&b"\x3f\x45\x5f\xff\xff\x7f"[..], &vec![b'a'; 20_000]].concat();
    for instructions in [&b"\x3f\xe2\x1f"[..], b"\x41a\x00", b"\x3f\x45\x00", &endless_name] {
        let result = DynamicTable::default().receive(instructions);
        assert_eq!(result, Err(ErrorCode::QpackEncoderStreamError));
    }
}

#[test]
fn each_form_of_literal_has_its_own_never_indexed_bit() {
    let mut table = DynamicTable::default();
    table.receive(b"\x3f\x45\x41a\x00\x41b\x00").unwrap();
    // The names are static, relative, literal and post-base. Each comes with the bit, then without.
    let section = b"\x03\x80\x71\0\x51\0\x60\0\x40\0\x31x\0\x21x\0\x08\0\0\0";
    let mut section = Section::new(section, &table).unwrap();
    let bits = [(); 8].map(|()| section.read_line().unwrap().is_never_indexed);
    assert_eq!(bits[..], [true, false].repeat(4));
}

#[test]
fn a_delta_base_may_have_62_bits() {
    let mut section = vec![0];
    write_integer(0, 7, (1 << 62) - 1, &mut section);
    section.push(0xc1);
    assert_eq!(lines(&section, &DynamicTable::default()).unwrap(), ":path=/");
}

proptest! {
    #![proptest_config(crate::wire::seeded())]

    #[test]
    fn a_line_is_read_as_it_was_written(
        name in "[a-zA-Z-]{1,20}|Vary|age",
        value in "[ -~]{0,300}|origin|0",
    ) {
        let mut section = PREFIX.to_vec();
        write_line(name.as_bytes(), value.as_bytes(), &mut section);
        let expected = format!("{}={value}", name.to_lowercase());
        prop_assert_eq!(lines(&section, &DynamicTable::default()), Some(expected));
    }
}

/// Decodes `section` into `name=value` pairs, separated by spaces.
fn lines(section: &[u8], table: &DynamicTable) -> Option<String> {
    let mut section = Section::new(section, table)?;
    let mut lines = Vec::new();
    while !section.is_empty() {
        let Line { name, value, .. } = section.read_line()?;
        lines.push(String::from_utf8([&name[..], b"=", &value].concat()).unwrap());
    }
    Some(lines.join(" "))
}
