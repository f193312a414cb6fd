//! Checks for the frames and the field sections of HTTP/3.

use bytes::Bytes;

use crate::wire::{
    http::{Header, Headers},
    http3::{self, DynamicTable, ErrorCode, Frame, FrameDecoder, StreamKind},
};

/// Checks that a stream has the same frames and instructions however it is split, that no accepted
/// head could break an HTTP/1 line, and that its fields are the same after they have been encoded
/// again.
pub fn http3(bytes: &[u8]) {
    for kind in [StreamKind::Control, StreamKind::Request] {
        assert_eq!(read(kind, bytes, 1), read(kind, bytes, usize::MAX));
    }
    let (table, outcome) = fill_table(bytes, usize::MAX);
    assert_eq!(outcome, fill_table(bytes, 1).1);
    let (sections, ..) = read(StreamKind::Request, bytes, usize::MAX);
    // The last bytes are tried as a section too, since they may refer to what the first have inserted.
    let ends = (0..bytes.len().min(32)).map(|length| &bytes[bytes.len() - length..]);
    for section in sections.iter().map(Vec::as_slice).chain([bytes]).chain(ends) {
        let Ok(head) = http3::decode_request(section, &table, MAX_SIZE) else { continue };
        assert!(!head.target().iter().any(|&byte| byte <= b' '));
        let encoded = http3::encode_trailers(&head.headers);
        let (sections, ..) = read(StreamKind::Request, &encoded, usize::MAX);
        let decoded = http3::decode_trailers(&sections[0], &table, 2 * MAX_SIZE).unwrap();
        assert_eq!(lines(&decoded), lines(&head.headers));
    }
}

/// Reads `bytes` as an encoder stream. Also returns what the decoder answers, or its error.
fn fill_table(bytes: &[u8], chunk_size: usize) -> (DynamicTable, Result<Vec<u8>, ErrorCode>) {
    const SET_CAPACITY_TO_4096: &[u8] = b"\x3f\xe1\x1f";
    let mut table = DynamicTable::default();
    let mut chunks = [SET_CAPACITY_TO_4096].into_iter().chain(bytes.chunks(chunk_size));
    let outcome =
        chunks.try_for_each(|chunk| table.receive(chunk)).map(|()| table.take_instructions());
    (table, outcome)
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
