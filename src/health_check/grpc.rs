//! `check = "grpc"`: calls `grpc.health.v1.Health/Check`, and expects the status SERVING.
//!
//! The request and the response each have a single field, so they are encoded and decoded here
//! without a protobuf library. A gRPC message starts with a byte that says whether it is
//! compressed, and with its length in four bytes.

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode, header};

use super::{CheckError, HealthCheck, unhealthy};

pub async fn check(health_check: &HealthCheck) -> Result<(), CheckError> {
    let request = Request::post(health_check.url("/grpc.health.v1.Health/Check"))
        .header(header::CONTENT_TYPE, "application/grpc")
        .header(header::TE, "trailers");
    let service = health_check.settings.service.as_deref().unwrap_or_default();
    let (response, _connection) = health_check.send_http2(request, encode_request(service)).await?;
    let (head, mut body) = response.into_parts();
    if head.status != StatusCode::OK {
        return Err(unhealthy(format_args!("status {}", head.status.as_u16())));
    }
    let mut message = Vec::new();
    while let Some(data) = body.data().await {
        message.extend(data.map_err(unhealthy)?);
        if message.len() > MAX_RESPONSE {
            return Err(unhealthy(INVALID_RESPONSE));
        }
    }
    // An error may come as a Trailers-Only response, which has its status in the headers.
    let trailers = body.trailers().await.map_err(unhealthy)?.unwrap_or(head.headers);
    check_response(&trailers, &message).map_err(unhealthy)
}

/// Encodes a `HealthCheckRequest` as an uncompressed gRPC message.
fn encode_request(service: &str) -> Bytes {
    let mut message = vec![SERVICE_TAG];
    // The length of the string is a varint: seven bits to a byte, the lowest first.
    let mut length = service.len();
    while length >= 0x80 {
        message.push(length.to_le_bytes()[0] | 0x80);
        length >>= 7;
    }
    message.push(length.to_le_bytes()[0]);
    message.extend(service.bytes());

    let mut framed = vec![0];
    framed.extend(u32::try_from(message.len()).unwrap_or(u32::MAX).to_be_bytes());
    framed.extend(message);
    framed.into()
}

/// Returns the reason for failure, unless `message` is a `HealthCheckResponse` that says SERVING.
pub fn check_response(trailers: &HeaderMap, message: &[u8]) -> Result<(), String> {
    let code = trailers.get("grpc-status").and_then(|code| code.to_str().ok()?.parse::<u8>().ok());
    let reason = match (code, message) {
        (Some(OK), [0, _, _, _, _, STATUS_TAG, SERVING, ..]) => return Ok(()),
        (Some(OK), [0, _, _, _, _, STATUS_TAG, NOT_SERVING, ..]) => "the server says NOT_SERVING",
        (Some(OK), [0, _, _, _, _, STATUS_TAG, SERVICE_UNKNOWN, ..]) | (Some(NOT_FOUND), _) => {
            "the server knows no such `service`"
        }
        // UNKNOWN is zero, and protobuf omits a field that is zero, so the message is empty.
        (Some(OK), [0, 0, 0, 0, 0]) => "the server says UNKNOWN",
        (Some(UNIMPLEMENTED), _) => "the server has no health service",
        (Some(OK) | None, _) => INVALID_RESPONSE,
        (Some(code), _) => return Err(format!("gRPC status {code}")),
    };
    Err(reason.to_owned())
}

// The protobuf tags of field 1, which is a string in the request and an enum in the response.
const SERVICE_TAG: u8 = 0x0a;
const STATUS_TAG: u8 = 0x08;

// The values of `ServingStatus`.
const SERVING: u8 = 1;
const NOT_SERVING: u8 = 2;
const SERVICE_UNKNOWN: u8 = 3;

// The values of the `grpc-status` trailer.
const OK: u8 = 0;
const NOT_FOUND: u8 = 5;
const UNIMPLEMENTED: u8 = 12;

const INVALID_RESPONSE: &str = "the response is not a gRPC health check response";

/// A real response has seven bytes, so this leaves ample room for fields that may be added.
const MAX_RESPONSE: usize = 4096;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_service_name_has_a_length_of_two_bytes() {
        assert_eq!(encode_request("ab"), &b"\0\0\0\0\x04\x0a\x02ab"[..]);
        assert!(encode_request(&"a".repeat(300)).starts_with(b"\0\0\0\x01\x2f\x0a\xac\x02a"));
    }
}
