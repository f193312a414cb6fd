//! Checks for the frames and the field sections of HTTP/3.

use bytes::Bytes;

use crate::wire::{
    http::{Header, Headers},
    http3::{self, ErrorCode, Frame, FrameDecoder, StreamKind},
};

/// Checks that a stream has the same frames however it is split, that no accepted head could break
/// an HTTP/1 line, and that its fields are the same after they have been encoded again.
pub fn http3(bytes: &[u8]) {
    for kind in [StreamKind::Control, StreamKind::Request] {
        assert_eq!(read(kind, bytes, 1), read(kind, bytes, usize::MAX));
    }
    let (sections, ..) = read(StreamKind::Request, bytes, usize::MAX);
    for section in sections.iter().map(Vec::as_slice).chain([bytes]) {
        let Ok(head) = http3::decode_request(section, MAX_SIZE) else { continue };
        assert!(!head.target().iter().any(|&byte| byte <= b' '));
        let encoded = http3::encode_trailers(&head.headers);
        let (sections, ..) = read(StreamKind::Request, &encoded, usize::MAX);
        let decoded = http3::decode_trailers(&sections[0], 2 * MAX_SIZE).unwrap();
        assert_eq!(lines(&decoded), lines(&head.headers));
    }
}

/// Returns the field sections, the body, and the error or else whether the stream may end.
fn read(
    kind: StreamKind,
    bytes: &[u8],
    chunk_size: usize,
) -> (Vec<Vec<u8>>, Vec<u8>, Result<bool, ErrorCode>) {
    let mut decoder = FrameDecoder::new(kind, 2 * MAX_SIZE);
    let mut sections = Vec::new();
    let mut body = Vec::new();
    for mut chunk in bytes.chunks(chunk_size).map(Bytes::copy_from_slice) {
        loop {
            match decoder.decode(&mut chunk) {
                Ok(Some(Frame::Data(data))) => body.extend_from_slice(&data),
                Ok(Some(Frame::Headers(section))) => sections.push(section),
                Ok(Some(Frame::OversizedHeaders)) => {}
                Ok(None) => break,
                Err(code) => return (sections, body, Err(code)),
            }
        }
    }
    (sections, body, Ok(decoder.is_between_frames()))
}

/// Returns the lines besides `Content-Length`, which is never encoded as it was received.
fn lines(headers: &Headers) -> Vec<(Vec<u8>, &[u8])> {
    let fields = headers.iter().filter(|field| !field.is(Header::ContentLength));
    let lines: Vec<_> = fields
        .map(|field| (field.name().to_ascii_lowercase(), field.value().trim_ascii()))
        .collect();
    for (name, value) in &lines {
        assert!(!name.iter().chain(*value).any(|byte| b"\r\n\0".contains(byte)));
    }
    lines
}

const MAX_SIZE: usize = 4096;
