//! The ways in which an HTTP/1 message can be invalid.

use http::StatusCode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("the first line is not valid HTTP")]
    StartLine,
    #[error("the first line is too long")]
    StartLineTooLong,
    #[error("the HTTP version is not 1.x")]
    Version,
    #[error("a header has a NUL byte, a bare CR, or a space or control byte in its name")]
    Header,
    #[error("the head is too large")]
    HeadTooLarge,
    #[error("`Content-Length` is not a number")]
    Length,
    #[error("the headers give conflicting lengths for the body")]
    ConflictingLengths,
    #[error("`Transfer-Encoding` is not just `chunked`")]
    TransferCoding,
    #[error("a chunk of the body is malformed")]
    Chunk,
    #[error("the `Status` header does not begin with a status code")]
    CgiStatus,
    #[error("the application ended its output before the end of the headers")]
    IncompleteCgiHead,
    #[error("the application wrote a text of `fail_on_stderr`")]
    CaughtStderr,
}

impl ParseError {
    /// Returns the status for a client whose request has this error.
    pub fn status(self) -> StatusCode {
        match self {
            Self::StartLineTooLong => StatusCode::URI_TOO_LONG,
            Self::Version => StatusCode::HTTP_VERSION_NOT_SUPPORTED,
            Self::HeadTooLarge => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::TransferCoding => StatusCode::NOT_IMPLEMENTED,
            _ => StatusCode::BAD_REQUEST,
        }
    }
}
