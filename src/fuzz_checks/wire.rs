//! Checks for the wire formats. Where one of our dependencies parses a format too, the two parsers
//! must agree.

use std::{collections::HashMap, fmt::Debug};

use super::dns_streams;
use crate::config::{ResponseCode, Tlv};
use crate::session::ProxyHeader;
use crate::wire::{
    Parsed, client_hello as hello,
    dns::{
        self, Message,
        edns::{self, Removal},
    },
    ntp::{self, Packet, ServerStatus},
    proxy_protocol::{self as proxy, AddressPair, Header, SocketType},
};

/// Checks that a DNS message's name is safe to log, that hickory finds the same question and
/// answers in it, and that the REFUSED response to a query is valid and no larger than the query.
/// Also checks that an edit of the OPT record leaves the message whole, and runs the checks for DNS
/// over TCP.
pub fn dns(bytes: &[u8]) {
    dns_streams::frames(bytes);
    dns_streams::transfer(bytes);
    let Some(message) = Message::parse(bytes) else {
        assert!(Message::query(bytes).is_err());
        return;
    };
    let text = message.name_as_text();
    assert_eq!(text.is_some(), message.record_type().is_some());
    assert!(text.is_none_or(|text| text.bytes().all(|byte| byte.is_ascii_graphic())));

    if let Ok(theirs) = hickory_resolver::proto::op::Message::from_vec(bytes) {
        assert!(message.is_complete());
        let question = theirs.queries.first();
        assert_eq!(question.map(|question| question.query_type().into()), message.record_type());
        let name = question.map(|question| {
            let labels = question.name().iter();
            let counted = labels.map(|label| [&[label.len().try_into().unwrap()], label].concat());
            counted.flatten().chain([0]).collect::<Vec<u8>>()
        });
        assert_eq!(name.as_deref(), message.name());
        let answers = message.records().filter(|record| record.section == dns::Section::Answer);
        let expected =
            theirs.answers.iter().map(|record| (record.record_type().into(), record.ttl));
        assert!(answers.map(|record| (record.kind, record.ttl)).eq(expected));
    }

    let mut edited = bytes.to_vec();
    for removal in [Removal::Subnet, Removal::OptRecord, Removal::HopByHopOptions] {
        let length = edns::remove(&mut edited, removal);
        edited.truncate(length);
        assert_eq!(Message::parse(&edited).unwrap().is_complete(), message.is_complete());
    }
    dns::Transfer::new(message).handle_response(message);

    let Ok(query) = Message::query(bytes) else { return };
    if let Some((extended, removal)) = edns::add_subnet(query, "192.0.2.0/24".parse().unwrap()) {
        assert!(Message::query(&extended).unwrap().edns().unwrap().subnet().is_some());
        let mut restored = extended;
        let length = edns::remove(&mut restored, removal);
        assert!(bytes.starts_with(&restored[..length]));
    }
    let mut refusal = query.empty_response(ResponseCode::REFUSED.0);
    assert!(refusal.len() <= bytes.len() && !query.is_response_to(query));
    assert!(Message::query(&refusal).is_err());
    dns::set_id(&mut refusal, !query.id());
    let read = Message::parse(&refusal).unwrap();
    assert!(read.is_response_to(query) && read.is_complete() && read.id() == !query.id());
}

/// Checks that no NTP packet is both a request and a reply, that a request's reply can be matched
/// to it, and that a kiss code is safe to log.
pub fn ntp(bytes: &[u8]) {
    let request = Packet::request(bytes).ok();
    let reply = Packet::reply(bytes);
    assert!(request.is_none() || reply.is_none());
    if let Some(request) = request {
        let reply_origins: Vec<_> = request.reply_origins().collect();
        assert!(
            reply_origins[0] == request.transmit()
                && !reply_origins[1..].contains(&reply_origins[0])
        );
        let own = ntp::request(request.transmit());
        assert!(Packet::request(&own).unwrap().reply_origins().eq([request.transmit()]));
    }
    let Some(reply) = reply else { return };
    assert!(reply.transmit().seconds_since(reply.origin()).abs() <= 2_f64.powi(31));
    match reply.server_status() {
        ServerStatus::Kiss(code) => assert!(code.bytes().all(|byte| byte.is_ascii_alphanumeric())),
        ServerStatus::Synchronised { stratum } => assert!((1..16).contains(&stratum)),
        ServerStatus::Unsynchronised => {}
    }
}

/// Checks that a PROXY header ends at the length that it reports, however its bytes arrive, and
/// that its addresses survive being written as version 1 and 2 and parsed again. Also checks its
/// TLVs.
pub fn proxy_protocol(bytes: &[u8]) {
    let Parsed::Complete(Header { length, addresses, tlv_offset }) =
        parse_incrementally(bytes, proxy::parse)
    else {
        return;
    };
    assert_eq!(proxy::parse(&bytes[..length - 1]), Parsed::Partial);
    assert_eq!(proxy::parse(&bytes[..length]), proxy::parse(bytes));
    let Some(addresses) = addresses else { return };
    assert_tlvs_are_found(&ProxyHeader { addresses, tlvs: bytes[tlv_offset..length].into() });
    let canonical = |AddressPair { client, listener }| {
        [client, listener].map(|address| (address.ip().to_canonical(), address.port()))
    };
    // The broadcast address stands for the client of a Unix socket, whose header has no addresses.
    let expected = (addresses.client.ip() != std::net::Ipv4Addr::BROADCAST).then_some(addresses);
    let mut v1 = Vec::new();
    proxy::write_v1(&mut v1, addresses);
    let mut v2 = Vec::new();
    proxy::write_v2(&mut v2, SocketType::Stream, addresses);
    for written in [v1, v2] {
        let Parsed::Complete(read) = proxy::parse(&written) else { panic!("{written:?}") };
        assert_eq!(
            (read.length, read.addresses.map(canonical)),
            (written.len(), expected.map(canonical))
        );
    }
}

/// Asserts that each variable of a TLV has the value of the first TLV of its type.
fn assert_tlvs_are_found(header: &ProxyHeader) {
    let outer = first_tlvs(&header.tlvs);
    let ssl = outer.get(&Tlv::SSL).and_then(|ssl| ssl.split_at_checked(5));
    let inner = first_tlvs(ssl.unwrap_or_default().1);
    for kind in 0..=u8::MAX {
        assert_eq!(header.value(Tlv::Field(kind)).as_deref(), outer.get(&kind).copied());
        assert_eq!(header.value(Tlv::SslField(kind)).as_deref(), inner.get(&kind).copied());
    }
    let number = |tlv| Some(str::from_utf8(&header.value(tlv)?).unwrap().parse::<u64>().unwrap());
    let verify = number(Tlv::SslVerify).map(|result| u32::try_from(result).unwrap().to_be_bytes());
    assert_eq!(verify.map(Vec::from), ssl.map(|(start, _)| start[1..].to_vec()));
    if let Some(id) = header.value(Tlv::AwsVpcEndpointId) {
        assert_eq!(outer[&0xea], [&[1], &*id].concat());
    }
    if let Some(id) = number(Tlv::AzureLinkId) {
        assert_eq!(outer[&0xee], [&[1], &id.to_le_bytes()[..4]].concat());
    }
    if let Some(id) = number(Tlv::GcpConnectionId) {
        assert_eq!(outer[&0xe0], id.to_be_bytes());
    }
}

/// Returns the first value of each type, up to the first TLV that is cut short.
fn first_tlvs(mut tlvs: &[u8]) -> HashMap<u8, &[u8]> {
    let mut values = HashMap::new();
    while let [kind, high, low, rest @ ..] = tlvs
        && let Some((value, after)) =
            rest.split_at_checked(u16::from_be_bytes([*high, *low]).into())
    {
        values.entry(*kind).or_insert(value);
        tlvs = after;
    }
    values
}

/// Checks that a TLS `ClientHello` parses the same however its bytes arrive, and has the server
/// name and ALPN protocols that rustls finds in it.
pub fn client_hello(bytes: &[u8]) {
    let ours = parse_incrementally(bytes, hello::parse);
    let mut acceptor = rustls::server::Acceptor::default();
    let mut rest = bytes;
    while acceptor.read_tls(&mut rest).is_ok_and(|length| length > 0) {}
    let Parsed::Complete(ours) = ours else { return };
    let Ok(Some(accepted)) = acceptor.accept() else { return };
    let theirs = accepted.client_hello();
    if let Some(name) = theirs.server_name() {
        let own = String::from_utf8(ours.server_name.unwrap()).unwrap().to_ascii_lowercase();
        assert_eq!(own.trim_end_matches('.'), name.trim_end_matches('.'));
    }
    assert_eq!(ours.alpn, theirs.alpn().into_iter().flatten().collect::<Vec<_>>());
}

/// Parses `bytes`, and asserts that once a prefix gives a result other than `Partial`, no further
/// byte changes it.
fn parse_incrementally<T: Debug + PartialEq>(
    bytes: &[u8],
    parse: fn(&[u8]) -> Parsed<T>,
) -> Parsed<T> {
    let result = parse(bytes);
    let cuts = (0..bytes.len()).step_by(1 + bytes.len() / MAX_CUTS);
    for early in cuts.map(|cut| parse(&bytes[..cut])).skip_while(|early| *early == Parsed::Partial)
    {
        assert_eq!(early, result);
    }
    result
}

/// The prefixes of an input that are parsed. Parsing every one would take quadratic time.
const MAX_CUTS: usize = 64;
