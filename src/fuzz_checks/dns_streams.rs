//! Checks for DNS over TCP: the frames around the messages, and the end of a zone transfer.

use crate::wire::dns::{self, Message, Transfer, frame};

/// Checks that the messages of a stream give the same bytes when they are framed again, and that
/// no message is taken before its last byte has arrived.
pub fn frames(bytes: &[u8]) {
    let mut stream = bytes.to_vec();
    let mut taken = Vec::new();
    while let Some(message) = frame::first_message(&mut stream[taken.len()..]) {
        let start = taken.len();
        frame::write(message, &mut taken);
        assert!(frame::first_message(&mut stream[start..taken.len() - 1]).is_none());
    }
    let rest = bytes.strip_prefix(&taken[..]).unwrap();
    if let [high, low, body @ ..] = rest {
        assert!(body.len() < u16::from_be_bytes([*high, *low]).into());
    }
}

/// Checks that a well-formed zone transfer ends at its last message and at no other, however its
/// records are divided among the messages. `choices` decide what the transfer looks like.
pub fn transfer(choices: &[u8]) {
    let Some((serial, choices)) = choices.split_first_chunk() else { return };
    let client_serial = u32::from_be_bytes(*serial);
    let choices = &choices[..choices.len().min(MAX_CHOICES)];
    let ixfr = message(IXFR, AUTHORITY_COUNT, &[Some(client_serial)]);
    let whole_zone = whole_zone(client_serial.wrapping_add(1), choices.len());
    for (request, records) in [
        (&message(AXFR, AUTHORITY_COUNT, &[]), &whole_zone),
        // A server may answer an IXFR with the whole zone (RFC 1995, section 4).
        (&ixfr, &whole_zone),
        (&ixfr, &differences(client_serial, choices)),
        (&ixfr, &vec![Some(client_serial)]),
    ] {
        let request = Message::parse(request).unwrap();
        let mut transfer = Transfer::new(request);
        let mut sizes = choices.iter().map(|choice| 1 + usize::from(choice >> 5));
        let mut rest = &records[..];
        while !rest.is_empty() {
            let size = sizes.next().unwrap_or(usize::MAX).min(rest.len());
            let part = rest.split_off(..size).unwrap();
            let response = message(request.record_type().unwrap(), ANSWER_COUNT, part);
            let is_last = transfer.handle_response(Message::parse(&response).unwrap());
            assert_eq!(is_last, rest.is_empty(), "{records:?}");
        }
    }
}

/// An SOA record with this serial number, or else an A record.
type Record = Option<u32>;

fn whole_zone(serial: u32, addresses: usize) -> Vec<Record> {
    [vec![Some(serial)], vec![None; addresses], vec![Some(serial)]].concat()
}

/// Returns an incremental transfer with one new version for each of `choices`, and one more.
fn differences(mut serial: u32, choices: &[u8]) -> Vec<Record> {
    let mut records = Vec::new();
    for choice in choices.iter().chain(&[0]) {
        let deleted = vec![None; (choice & 3).into()];
        let added = vec![None; (choice >> 2 & 3).into()];
        records.push(Some(serial));
        records.extend(deleted);
        serial = serial.wrapping_add(1);
        records.push(Some(serial));
        records.extend(added);
    }
    [vec![Some(serial)], records, vec![Some(serial)]].concat()
}

/// Returns a message with `records` in the section whose count is at `count_offset`.
fn message(query_type: u16, count_offset: usize, records: &[Record]) -> Vec<u8> {
    let mut message = dns::query(0, ["zone"].into_iter(), query_type);
    let count = u16::try_from(records.len()).unwrap();
    message[count_offset..][..2].copy_from_slice(&count.to_be_bytes());
    for record in records {
        let (record_type, data) = match record {
            Some(serial) => (SOA, [&[0, 0], &serial.to_be_bytes()[..], &[0; 16]].concat()),
            None => (A, vec![192, 0, 2, 1]),
        };
        // The name is the root, the class is IN, and the TTL is 0.
        message.extend([0, 0, record_type, 0, 1, 0, 0, 0, 0, 0, data.len().try_into().unwrap()]);
        message.extend(data);
    }
    message
}

// The types of records and of queries.
const A: u8 = 1;
const SOA: u8 = 6;
const IXFR: u16 = 251;
const AXFR: u16 = 252;

// Where a header counts the records of a section.
const ANSWER_COUNT: usize = 6;
const AUTHORITY_COUNT: usize = 8;

/// A longer transfer has no new cases, and would slow the fuzzer down.
const MAX_CHOICES: usize = 8;
