//! HTTP/3 (RFC 9114) as a server needs it: frames, and field sections in QPACK (RFC 9204).

mod frame;
mod message;
mod qpack;

pub use frame::{
    Frame, FrameDecoder, StreamKind, StreamType, control_preface, data_header, decoder_preface,
    go_away, read_varint,
};
pub use message::{FieldError, decode_request, decode_trailers, encode_response, encode_trailers};
pub use qpack::DynamicTable;

/// The code with which a stream is reset or a connection is closed (RFC 9114, section 8.1).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    NoError = 0x100,
    GeneralProtocolError = 0x101,
    InternalError = 0x102,
    StreamCreationError = 0x103,
    ClosedCriticalStream = 0x104,
    FrameUnexpected = 0x105,
    FrameError = 0x106,
    ExcessiveLoad = 0x107,
    IdError = 0x108,
    SettingsError = 0x109,
    MissingSettings = 0x10a,
    RequestRejected = 0x10b,
    RequestCancelled = 0x10c,
    RequestIncomplete = 0x10d,
    MessageError = 0x10e,
    QpackDecompressionFailed = 0x200,
    QpackEncoderStreamError = 0x201,
    QpackDecoderStreamError = 0x202,
}

impl From<ErrorCode> for u32 {
    fn from(code: ErrorCode) -> Self {
        code as Self
    }
}
