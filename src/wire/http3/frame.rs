//! Reads the frames of a client's stream as its bytes arrive, and writes the server's frames.

use std::ops::RangeBounds;

use bytes::{Buf, BufMut, Bytes};

use super::ErrorCode;

/// What a request's stream carries. The frames of a control stream are validated and then
/// discarded, because our responses use neither push nor a dynamic table.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame {
    /// A part of a DATA frame. It is never empty.
    Data(Bytes),
    /// An encoded field section.
    Headers(Vec<u8>),
    /// A HEADERS frame that is over the limit. Its payload is skipped.
    OversizedHeaders,
}

/// The streams that carry frames.
#[derive(Clone, Copy)]
pub enum StreamKind {
    Request,
    Control,
}

/// What the first number on a unidirectional stream says about it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StreamType {
    Control,
    Push,
    QpackEncoder,
    QpackDecoder,
    Unknown,
}

/// Splits a stream into frames, and checks their order. It holds at most one frame of a bounded
/// size, and never the payload of a DATA frame or of an unknown one.
pub struct FrameDecoder {
    position: Position,
    max_headers_size: usize,
    /// The frame whose payload is being read, and how much of that is still to come.
    current: Option<(Payload, u64)>,
    /// What has arrived of a frame's type and length, or of a payload that is needed whole.
    buffer: Vec<u8>,
    /// The push ID in the client's last GOAWAY, which must not rise.
    go_away_id: u64,
    /// The push ID in the client's last `MAX_PUSH_ID`, which must not fall.
    max_push_id: u64,
}

/// How far a stream has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    BeforeHead,
    InBody,
    AfterTrailers,
    BeforeSettings,
    AfterSettings,
}

/// How the payload of a frame is read.
#[derive(Clone, Copy)]
enum Payload {
    Data,
    Headers,
    Settings,
    GoAway,
    MaxPushId,
    Skipped,
}

impl FrameDecoder {
    pub fn new(kind: StreamKind, max_headers_size: usize) -> Self {
        let position = match kind {
            StreamKind::Request => Position::BeforeHead,
            StreamKind::Control => Position::BeforeSettings,
        };
        Self {
            position,
            max_headers_size,
            current: None,
            buffer: Vec::new(),
            go_away_id: u64::MAX,
            max_push_id: 0,
        }
    }

    /// Takes the next frame from the start of `input`. Returns `None` once that is used up. An
    /// error is one of the whole connection.
    pub fn decode(&mut self, input: &mut Bytes) -> Result<Option<Frame>, ErrorCode> {
        loop {
            let Some((payload, remaining)) = self.current else {
                let Some((kind, length)) = self.read_header(input) else { return Ok(None) };
                let payload = self.begin_frame(kind, length)?;
                self.current = Some((payload, length));
                if kind == HEADERS && matches!(payload, Payload::Skipped) {
                    return Ok(Some(Frame::OversizedHeaders));
                }
                continue;
            };
            let part = input.split_to(input.len().min(remaining.try_into().unwrap_or(usize::MAX)));
            let remaining = remaining - part.len() as u64;
            self.current = (remaining > 0).then_some((payload, remaining));
            match payload {
                Payload::Data if !part.is_empty() => return Ok(Some(Frame::Data(part))),
                Payload::Data | Payload::Skipped => {}
                _ => self.buffer.extend_from_slice(&part),
            }
            if remaining > 0 {
                return Ok(None);
            }
            let whole = std::mem::take(&mut self.buffer);
            match payload {
                Payload::Headers => return Ok(Some(Frame::Headers(whole))),
                Payload::Settings => check_settings(&whole)?,
                Payload::GoAway => self.go_away_id = read_push_id(&whole, ..=self.go_away_id)?,
                Payload::MaxPushId => self.max_push_id = read_push_id(&whole, self.max_push_id..)?,
                Payload::Data | Payload::Skipped => {}
            }
        }
    }

    /// Returns whether the stream may end here.
    pub fn is_between_frames(&self) -> bool {
        self.current.is_none() && self.buffer.is_empty()
    }

    /// Returns the type and the length of the next frame, once both have arrived.
    fn read_header(&mut self, input: &mut Bytes) -> Option<(u64, u64)> {
        let earlier = self.buffer.len();
        let added = input.len().min(MAX_FRAME_HEADER);
        self.buffer.extend_from_slice(&input[..added]);
        let mut rest = &self.buffer[..];
        let header = read_varint(&mut rest).and_then(|kind| Some((kind, read_varint(&mut rest)?)));
        if header.is_some() {
            input.advance(self.buffer.len() - rest.len() - earlier);
            self.buffer.clear();
        } else {
            input.advance(added);
        }
        header
    }

    /// Checks that a frame may come here (RFC 9114, sections 4.1 and 7.2).
    fn begin_frame(&mut self, kind: u64, length: u64) -> Result<Payload, ErrorCode> {
        use Position::{AfterSettings, AfterTrailers, BeforeHead, BeforeSettings, InBody};
        let headers =
            if length > self.max_headers_size as u64 { Payload::Skipped } else { Payload::Headers };
        let (payload, next) = match (self.position, kind) {
            (BeforeHead, HEADERS) => (headers, InBody),
            (InBody, DATA) => (Payload::Data, InBody),
            (InBody, HEADERS) => (headers, AfterTrailers),
            (BeforeSettings, SETTINGS) if length > MAX_SETTINGS_SIZE => {
                return Err(ErrorCode::ExcessiveLoad);
            }
            (BeforeSettings, SETTINGS) => (Payload::Settings, AfterSettings),
            (BeforeSettings, _) => return Err(ErrorCode::MissingSettings),
            (AfterSettings, GOAWAY | MAX_PUSH_ID) if length > 8 => {
                return Err(ErrorCode::FrameError);
            }
            (AfterSettings, GOAWAY) => (Payload::GoAway, AfterSettings),
            (AfterSettings, MAX_PUSH_ID) => (Payload::MaxPushId, AfterSettings),
            // No push has been promised.
            (AfterSettings, CANCEL_PUSH) => return Err(ErrorCode::IdError),
            // This range has the other frames of HTTP/3, and those that only HTTP/2 has.
            (_, ..=9 | MAX_PUSH_ID) => return Err(ErrorCode::FrameUnexpected),
            (position, _) => (Payload::Skipped, position),
        };
        self.position = next;
        Ok(payload)
    }
}

fn check_settings(mut payload: &[u8]) -> Result<(), ErrorCode> {
    let mut seen = Vec::new();
    while !payload.is_empty() {
        let identifier = read_varint(&mut payload).ok_or(ErrorCode::FrameError)?;
        read_varint(&mut payload).ok_or(ErrorCode::FrameError)?;
        let is_from_http2 = matches!(identifier, 0 | 2..=5);
        if is_from_http2 || seen.contains(&identifier) {
            return Err(ErrorCode::SettingsError);
        }
        seen.push(identifier);
    }
    Ok(())
}

fn read_push_id(mut payload: &[u8], valid: impl RangeBounds<u64>) -> Result<u64, ErrorCode> {
    let id =
        read_varint(&mut payload).filter(|_| payload.is_empty()).ok_or(ErrorCode::FrameError)?;
    if valid.contains(&id) { Ok(id) } else { Err(ErrorCode::IdError) }
}

impl From<u64> for StreamType {
    fn from(number: u64) -> Self {
        match number {
            CONTROL_STREAM => Self::Control,
            1 => Self::Push,
            2 => Self::QpackEncoder,
            DECODER_STREAM => Self::QpackDecoder,
            _ => Self::Unknown,
        }
    }
}

/// Returns the start of the server's QPACK decoder stream, which is its type.
pub fn decoder_preface() -> Bytes {
    let mut preface = Vec::new();
    write_varint(DECODER_STREAM, &mut preface);
    preface.into()
}

/// Returns the start of the server's control stream: its type, and the SETTINGS frame.
pub fn control_preface(max_field_section_size: usize) -> Bytes {
    let mut settings = Vec::new();
    for (setting, value) in [
        (QPACK_MAX_TABLE_CAPACITY, super::DynamicTable::MAX_CAPACITY),
        (MAX_FIELD_SECTION_SIZE, max_field_section_size),
        (RESERVED_SETTING, 0),
    ] {
        write_varint(setting, &mut settings);
        write_varint(value as u64, &mut settings);
    }
    let mut preface = Vec::new();
    write_varint(CONTROL_STREAM, &mut preface);
    preface.extend_from_slice(&encode(SETTINGS, &settings));
    preface.into()
}

/// Returns a GOAWAY frame, which says that no request is served on this stream or a later one.
pub fn go_away(stream: u64) -> Bytes {
    let mut payload = Vec::new();
    write_varint(stream, &mut payload);
    encode(GOAWAY, &payload)
}

/// Returns what precedes `length` bytes of a body.
pub fn data_header(length: usize) -> Bytes {
    let mut header = Vec::with_capacity(MAX_FRAME_HEADER);
    write_varint(DATA, &mut header);
    write_varint(length as u64, &mut header);
    header.into()
}

pub(super) fn headers(section: &[u8]) -> Bytes {
    encode(HEADERS, section)
}

fn encode(kind: u64, payload: &[u8]) -> Bytes {
    let mut frame = Vec::with_capacity(MAX_FRAME_HEADER + payload.len());
    write_varint(kind, &mut frame);
    write_varint(payload.len() as u64, &mut frame);
    frame.extend_from_slice(payload);
    frame.into()
}

/// Takes a variable-length integer (RFC 9000, section 16) from `input`, if all of it is there.
pub fn read_varint(input: &mut &[u8]) -> Option<u64> {
    let first = *input.first()?;
    let (bytes, rest) = input.split_at_checked(1 << (first >> 6))?;
    *input = rest;
    let append = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
    Some(bytes[1..].iter().fold(u64::from(first & 0x3f), append))
}

/// `value` must be below 2^62.
fn write_varint(value: u64, output: &mut Vec<u8>) {
    match value {
        ..0x40 => output.put_uint(value, 1),
        0x40..0x4000 => output.put_uint(1 << 14 | value, 2),
        0x4000..0x4000_0000 => output.put_uint(2 << 30 | value, 4),
        _ => output.put_u64(3 << 62 | value),
    }
}

// The types of frames.
const DATA: u64 = 0;
const HEADERS: u64 = 1;
const CANCEL_PUSH: u64 = 3;
const SETTINGS: u64 = 4;
const GOAWAY: u64 = 7;
const MAX_PUSH_ID: u64 = 0xd;

const CONTROL_STREAM: u64 = 0;
const DECODER_STREAM: u64 = 3;

// The identifiers of settings.
const QPACK_MAX_TABLE_CAPACITY: u64 = 1;
const MAX_FIELD_SECTION_SIZE: u64 = 6;

/// A setting without meaning, which keeps clients able to ignore unknown ones (RFC 9114, section
/// 7.2.4.1).
const RESERVED_SETTING: u64 = 0x21;

/// A type and a length take up to 8 bytes each.
const MAX_FRAME_HEADER: usize = 16;

/// Browsers send about 30 bytes of settings.
const MAX_SETTINGS_SIZE: u64 = 1024;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Returns the body, the other frames, and whether the stream may end.
    fn read(
        kind: StreamKind,
        bytes: &[u8],
        chunk_size: usize,
    ) -> Result<(Vec<u8>, Vec<Frame>, bool), ErrorCode> {
        let mut decoder = FrameDecoder::new(kind, 4);
        let mut body = Vec::new();
        let mut others = Vec::new();
        for chunk in bytes.chunks(chunk_size) {
            let mut chunk = Bytes::copy_from_slice(chunk);
            while let Some(frame) = decoder.decode(&mut chunk)? {
                match frame {
                    Frame::Data(data) => body.extend_from_slice(&data),
                    other => others.push(other),
                }
            }
            assert!(chunk.is_empty());
        }
        Ok((body, others, decoder.is_between_frames()))
    }

    #[test]
    fn unknown_and_empty_frames_are_skipped_and_large_headers_are_not_kept() {
        let stream = b"\x21\x02??\x01\x02hd\x00\x00\x00\x40\x02ab\x00\x01c\x01\x05large";
        let frames = vec![Frame::Headers(b"hd".into()), Frame::OversizedHeaders];
        assert_eq!(read(StreamKind::Request, stream, 3), Ok((b"abc".into(), frames, true)));
    }

    #[test]
    fn a_frame_in_the_wrong_place_is_an_error_of_the_connection() {
        use StreamKind::{Control, Request};
        for (kind, stream, code) in [
            (Request, &b"\x00\x00"[..], ErrorCode::FrameUnexpected),
            (Request, b"\x04\x00", ErrorCode::FrameUnexpected),
            (Request, b"\x01\x00\x01\x00\x00\x00", ErrorCode::FrameUnexpected),
            (Control, b"\x07\x01\x00", ErrorCode::MissingSettings),
            (Control, b"\x04\x00\x04\x00", ErrorCode::FrameUnexpected),
            (Control, b"\x04\x02\x02\x00", ErrorCode::SettingsError),
            (Control, b"\x04\x04\x06\x00\x06\x00", ErrorCode::SettingsError),
            (Control, b"\x04\x01\x06", ErrorCode::FrameError),
            (Control, b"\x04\x7f\xff", ErrorCode::ExcessiveLoad),
            (Control, b"\x04\x00\x07\x01\x01\x07\x01\x02", ErrorCode::IdError),
            (Control, b"\x04\x00\x0d\x01\x02\x0d\x01\x01", ErrorCode::IdError),
            (Control, b"\x04\x00\x07\x02\x00\x00", ErrorCode::FrameError),
        ] {
            assert_eq!(read(kind, stream, 64), Err(code), "{stream:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::wire::seeded())]

        #[test]
        fn a_stream_reads_the_same_however_it_is_split(
            rest in prop::collection::vec(prop_oneof![0..3_u8, Just(0x21), any::<u8>()], 0..40),
            chunk_size in 1..20_usize,
        ) {
            for (kind, start) in [(StreamKind::Request, [1, 0]), (StreamKind::Control, [4, 0])] {
                let stream = [&start[..], &rest].concat();
                prop_assert_eq!(read(kind, &stream, chunk_size), read(kind, &stream, 64));
            }
        }

        #[test]
        fn a_number_is_read_as_it_was_written(bits in any::<u64>(), shift in 2..64_u32) {
            let mut bytes = Vec::new();
            write_varint(bits >> shift, &mut bytes);
            prop_assert_eq!(read_varint(&mut &bytes[..]), Some(bits >> shift));
        }
    }
}
