//! Checks for what the two processes of an upgrade send each other: the greeting, the frames and
//! their messages, and the QUIC datagrams that one endpoint forwards to another.

use serde_json::Value;

#[cfg(feature = "http3")]
use crate::net::quic;
use crate::{
    server::message::{Message, SocketLabel},
    wire::handover::{self, FrameHeader, MAX_GREETING_LENGTH},
};

/// Checks that whatever is accepted means the same when it is sent on, as it is in a rollback or in
/// the next upgrade.
pub fn handover(bytes: &[u8]) {
    greeting(bytes);
    frame_header(bytes);
    message(bytes);
    #[cfg(feature = "http3")]
    forwarded_datagram(bytes);
}

fn greeting(line: &[u8]) {
    let Some(version) = handover::parse_greeting(line) else { return };
    let written = handover::greeting(version);
    assert!(written.len() <= MAX_GREETING_LENGTH);
    assert_eq!(handover::parse_greeting(written.as_bytes()), Some(version));
}

/// Checks that a header which is accepted could have been sent, and so has a bounded length.
fn frame_header(bytes: &[u8]) {
    let Some(&bytes) = bytes.first_chunk() else { return };
    let Some(header) = FrameHeader::parse(bytes) else { return };
    assert_eq!(header.encode().unwrap(), bytes);
}

fn message(json: &[u8]) {
    let Ok(received) = serde_json::from_slice::<Message>(json) else { return };
    let sent = to_value(&received);
    let read = |value: Value| to_value(&serde_json::from_value(value).unwrap());
    assert_eq!(read(sent.clone()), sent);

    // A later release may add a field without a new version.
    let mut extended = sent.clone();
    for content in extended.as_object_mut().into_iter().flat_map(|message| message.values_mut()) {
        content["a_later_field"] = true.into();
    }
    assert_eq!(read(extended), sent);

    let Message::Sockets { sockets, .. } = received else { return };
    for label in sockets {
        let role = label.role;
        let Ok(key) = label.key() else { continue };
        assert_eq!(SocketLabel::new(role, &key).key(), Ok(key));
    }
}

/// Returns a message as JSON, with its set of names in a fixed order.
fn to_value(message: &Message) -> Value {
    let mut value = serde_json::to_value(message).unwrap();
    if let Some(Value::Array(names)) = value.pointer_mut("/Sockets/resolved_names") {
        names.sort_by_key(Value::to_string);
    }
    value
}

/// Checks that the addresses survive being forwarded again, and that the datagram is routed by the
/// connection ID that quinn finds in it.
#[cfg(feature = "http3")]
fn forwarded_datagram(message: &[u8]) {
    use quinn_proto::{DEFAULT_SUPPORTED_VERSIONS, FixedLengthConnectionIdParser, PartialDecode};

    let Some((path, datagram)) = quic::parse_forwarded(message) else { return };
    assert!([path.peer.ip(), path.local].iter().all(|ip| *ip == ip.to_canonical()));
    let forwarded = [&quic::encode_path(path), datagram].concat();
    assert_eq!(quic::parse_forwarded(&forwarded), Some((path, datagram)));
    // An IPv4 address has no scope, so that field is lost.
    assert!(forwarded == message || path.peer.is_ipv4());

    let ours = quic::destination_id(datagram);
    let parser = FixedLengthConnectionIdParser::new(quic::ID_LENGTH);
    let decoded = PartialDecode::new(datagram.into(), &parser, DEFAULT_SUPPORTED_VERSIONS, true);
    let Ok((packet, _)) = decoded else { return };
    let theirs = &packet.dst_cid()[..];
    assert_eq!(ours, (theirs.len() == quic::ID_LENGTH).then_some(theirs));
}
