use proptest::prelude::*;

use super::*;

fn asking(name: &str, record_type: u16) -> Vec<u8> {
    query(7, name.split('.'), record_type)
}

fn with(mut message: Vec<u8>, changes: &[(usize, u8)]) -> Vec<u8> {
    for &(at, byte) in changes {
        message[at] = byte;
    }
    message
}

fn answers(reply: &[u8], query: &[u8]) -> bool {
    Message::parse(reply).is_some_and(|reply| reply.is_response_to(Message::query(query).unwrap()))
}

const REFUSED: u8 = 5;

/// An OPT record with two bytes of data.
const EDNS: &[u8] = &[0, 0, 41, 4, 208, 0, 0, 0, 0, 0, 2, 9, 9];

#[test]
fn a_reply_must_repeat_the_question_but_may_change_its_case() {
    let reply = |name, record_type| with(asking(name, record_type), &[(2, RESPONSE)]);
    let query = asking("Ab.example", 65);
    assert!(answers(&reply("aB.EXAMPLE", 65), &query));
    assert!(!answers(&reply("ac.example", 65), &query));
    // Types 65 and 97 differ as `A` and `a` do.
    assert!(!answers(&reply("Ab.example", 97), &query));
    assert!(!answers(&query, &query));
    assert!(!answers(&with(reply("Ab.example", 65), &[(2, RESPONSE | UPDATE << 3)]), &query));
}

#[test]
fn only_errors_truncations_and_updates_may_leave_the_question_out() {
    let bare = |flags: u8, code| with(vec![0; HEADER_LENGTH], &[(2, RESPONSE | flags), (3, code)]);
    let query = asking("a", 1);
    assert!(answers(&bare(0, 1), &query) && answers(&bare(TRUNCATED, NOERROR), &query));
    assert!(!answers(&bare(0, NOERROR), &query) && !answers(&bare(0, NXDOMAIN), &query));
    assert!(answers(&bare(UPDATE << 3, NOERROR), &with(query, &[(2, UPDATE << 3)])));
}

#[test]
fn malformed_queries_and_responses_are_told_apart() {
    let fault = |bytes: &[u8]| Message::query(bytes).err();
    assert_eq!(fault(&with(asking("a", 1), &[(2, RESPONSE)])), Some(BadQuery::IsResponse));
    for bytes in [
        with([asking("a", 1), asking("a", AXFR).split_off(HEADER_LENGTH)].concat(), &[(5, 2)]),
        with(asking("a", 1), &[(HEADER_LENGTH, 0xc0)]),
        with(asking("a", 1), &[(11, 1)]),
        asking(&["a"; 128].join("."), 1),
    ] {
        assert_eq!(fault(&bytes), Some(BadQuery::Malformed), "{bytes:?}");
    }
    assert_eq!(fault(&asking(&["a"; 127].join("."), 1)), None);
    assert_eq!(fault(&[0; HEADER_LENGTH]), None);
    assert_eq!(fault(&with([&[0; HEADER_LENGTH], EDNS].concat(), &[(11, 1)])), None);
}

#[test]
fn transfers_updates_and_notifies_are_zone_operations() {
    let is = |bytes: Vec<u8>| Message::query(&bytes).unwrap().is_zone_operation();
    assert!(is(asking("a", AXFR)) && is(asking("a", IXFR)) && !is(asking("a", 6)));
    assert!(
        is(with(asking("a", 6), &[(2, UPDATE << 3)]))
            && is(with(asking("a", 6), &[(2, NOTIFY << 3)]))
    );
}

#[test]
fn a_refused_response_has_edns_exactly_when_its_query_does() {
    let plain = asking("a", IXFR);
    let extended = with([&plain, EDNS].concat(), &[(11, 1)]);
    for (query, types) in [(plain, &[][..]), (extended, &[OPT])] {
        let refusal = Message::query(&query).unwrap().empty_response(REFUSED);
        let records = Message::parse(&refusal).unwrap().records();
        assert_eq!(records.map(|record| record.kind).collect::<Vec<_>>(), types);
    }
}

/// Returns `message` with one more record, for the root, in the section whose count is at
/// `count_at`.
fn adding(message: &[u8], count_at: usize, record_type: u16, ttl: u32, data: &[u8]) -> Vec<u8> {
    let length = u16::try_from(data.len()).unwrap().to_be_bytes();
    let fields = [&[0][..], &record_type.to_be_bytes(), &[4, 208], &ttl.to_be_bytes(), &length];
    with([message, &fields.concat(), data].concat(), &[(count_at + 1, message[count_at + 1] + 1)])
}

fn soa(serial: u32, minimum: u32) -> Vec<u8> {
    [&[0, 0][..], &serial.to_be_bytes(), &[0; 12], &minimum.to_be_bytes()].concat()
}

fn parsed(bytes: &[u8]) -> Message<'_> {
    Message::parse(bytes).unwrap()
}

#[test]
fn an_extended_error_may_leave_the_question_out() {
    let bare = with(vec![0; HEADER_LENGTH], &[(2, RESPONSE)]);
    let bad_version = adding(&bare, 10, OPT, 1 << 24, &[]);
    assert_eq!(parsed(&bad_version).response_code(), 16);
    assert!(answers(&bad_version, &asking("a", 1)));
    assert!(!answers(&adding(&bare, 10, OPT, 0, &[]), &asking("a", 1)));
}

#[test]
fn a_response_may_be_cached_for_its_shortest_ttl() {
    let empty = with(asking("a", 1), &[(2, RESPONSE)]);
    let missing = with(empty.clone(), &[(3, NXDOMAIN)]);
    let found = adding(&empty, 6, A, 300, &[0; 4]);
    for (response, expected) in [
        (adding(&found, 10, OPT, 0, &[]), Some(300)),
        (adding(&found, 10, A, 20, &[0; 4]), Some(20)),
        (adding(&empty, 6, A, 1 << 31, &[0; 4]), Some(0)),
        (adding(&empty, 6, SOA, 300, &soa(1, 60)), Some(300)),
        (adding(&empty, 8, SOA, 300, &soa(1, 60)), Some(60)),
        (adding(&missing, 8, SOA, 30, &soa(1, 60)), Some(30)),
        (adding(&empty, 8, 2, 300, &[0]), None),
        (with(found, &[(3, 2)]), None),
        (missing, None),
    ] {
        assert_eq!(parsed(&response).cache_lifetime(), expected, "{response:?}");
    }
}

#[test]
fn a_subnet_is_added_without_its_host_bits_and_can_be_removed_again() {
    let cookie = [0, 10, 0, 8, 1, 2, 3, 4, 5, 6, 7, 8];
    for query in [asking("a", 1), adding(&asking("a", 1), 10, OPT, 0, &cookie)] {
        let subnet = "198.51.103.7/22".parse().unwrap();
        let (mut extended, removal) = edns::add_subnet(parsed(&query), subnet).unwrap();
        assert!(extended.ends_with(&[0, 8, 0, 7, 0, 1, 22, 0, 198, 51, 100]));
        assert!(edns::add_subnet(parsed(&extended), subnet).is_none());
        assert_eq!(parsed(&extended).max_udp_answer(), parsed(&query).max_udp_answer());
        let length = edns::remove(&mut extended, removal);
        assert_eq!(extended[..length], query);
    }
}

#[test]
fn a_signed_message_is_never_edited() {
    let mut signed = adding(&adding(&asking("a", 1), 10, OPT, 0, &[]), 10, 250, 0, b"signature");
    assert!(edns::add_subnet(parsed(&signed), "192.0.2.0/24".parse().unwrap()).is_none());
    assert_eq!(edns::remove(&mut signed, edns::Removal::OptRecord), signed.len());
}

#[test]
fn a_transfer_ends_at_its_last_soa_record() {
    let full = asking("a", AXFR);
    let since = |serial| adding(&asking("a", IXFR), 8, SOA, 0, &soa(serial, 0));
    // Each number stands for one message. Zero is an A record, and any other is an SOA record.
    for (request, serials) in [
        (full.clone(), &[7, 0, 0, 7][..]),
        (full, &[7, 7]),
        (since(5), &[7, 0, 7]),
        (since(5), &[7, 5, 0, 6, 0, 6, 7, 0, 7]),
        (since(u32::MAX), &[7, 0, 7]),
        (since(7), &[7]),
        (since(8), &[7]),
    ] {
        let mut transfer = Transfer::new(parsed(&request));
        let empty = with(vec![0; HEADER_LENGTH], &[(2, RESPONSE)]);
        let last = serials.iter().position(|&serial| {
            let record_type = if serial == 0 { A } else { SOA };
            transfer.handle_response(parsed(&adding(&empty, 6, record_type, 0, &soa(serial, 0))))
        });
        assert_eq!(last, Some(serials.len() - 1), "{serials:?}");
    }
}

proptest! {
    #![proptest_config(crate::wire::seeded())]

    #[test]
    fn a_complete_query_parses_and_a_truncated_one_is_malformed(name in "[a-zA-Z0-9_-]{1,40}(\\.[a-z]{1,40}){0,4}", record_type: u16, cut: prop::sample::Index) {
        let bytes = with([&asking(&name, record_type), EDNS].concat(), &[(11, 1)]);
        prop_assert_eq!(Message::query(&bytes).map(Message::id), Ok(7));
        prop_assert_eq!(Message::query(&bytes[..cut.index(bytes.len())]).err(), Some(BadQuery::Malformed));
    }

    #[test]
    fn any_query_that_is_accepted_can_be_refused_without_amplifying(changes in prop::collection::vec((0..40_usize, prop_oneof![0..4_u8, any::<u8>()]), 0..6)) {
        let bytes = with(with([&asking("abc.example", 1), EDNS].concat(), &[(11, 1)]), &changes);
        if let Ok(query) = Message::query(&bytes) {
            let refusal = query.empty_response(REFUSED);
            let read = Message::parse(&refusal).unwrap();
            prop_assert!(read.is_response_to(query) && read.is_complete() && refusal.len() <= bytes.len());
            prop_assert_eq!((read.id(), read.response_code()), (query.id(), REFUSED));
        }
    }
}
