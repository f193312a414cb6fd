//! Translates the handshake of a WebSocket over HTTP/2 (RFC 8441) to that of HTTP/1.1 (RFC 6455).
//!
//! Rules and upstreams see the `GET` with `Upgrade` that an HTTP/1.1 client would have sent.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{
    Method, StatusCode, Version,
    header::{SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY},
};

use super::response::Response;
use crate::wire::http::{Header, RequestHead, ResponseHead};

/// Turns an extended `CONNECT` into a request for an upgrade.
pub fn translate_request(head: &mut RequestHead) {
    head.method = Method::GET;
    head.headers.remove(Header::ContentLength);
    head.headers.set(Header::Upgrade, "websocket");
    head.headers.set(Header::Connection, "Upgrade");
    head.headers.set(&SEC_WEBSOCKET_KEY, BASE64_STANDARD.encode(rand::random::<[u8; 16]>()));
}

/// Returns whether [`translate_request`] has made `head`. An HTTP/2 client cannot send `Upgrade`.
#[inline]
pub fn is_translated(head: &RequestHead) -> bool {
    head.version == Version::HTTP_2 && head.headers.contains(Header::Upgrade)
}

/// Returns whether the client would take `response` for an open WebSocket, although it is none.
/// To that client, every 2xx means success.
pub fn is_failed_upgrade(request: &RequestHead, response: &Response) -> bool {
    if response.head.status != StatusCode::SWITCHING_PROTOCOLS {
        return response.head.status.is_success();
    }
    let key = request.headers.get(&SEC_WEBSOCKET_KEY).unwrap_or_default();
    let expected =
        BASE64_STANDARD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, &[key, KEY_SUFFIX].concat()));
    response.head.headers.get(&SEC_WEBSOCKET_ACCEPT) != Some(expected.as_bytes())
}

/// Turns `101 Switching Protocols` into the response to an extended `CONNECT`.
pub fn translate_response(head: &mut ResponseHead) {
    head.status = StatusCode::OK;
    head.headers.remove(&SEC_WEBSOCKET_ACCEPT);
    for header in [Header::Upgrade, Header::Connection, Header::ContentLength] {
        head.headers.remove(header);
    }
}

/// A server proves that it speaks WebSocket by hashing the client's key with this (RFC 6455,
/// section 4.2.2).
const KEY_SUFFIX: &[u8] = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
