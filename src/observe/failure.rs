//! The ways in which an upstream fails, as metrics and logs tell them apart.

/// Why an attempt at an upstream has failed. `docs/monitoring.md` explains each reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FailureReason {
    ConnectionRefused,
    ConnectTimeout,
    ConnectFailed,
    HandshakeFailed,
    ConnectionClosed,
    ResponseTimeout,
    InvalidResponse,
    ErrorStatus,
    IncompleteResponse,
    NoReply,
}

impl FailureReason {
    /// Every reason with its label, in the order of the variants.
    pub const ALL: [(Self, &str); 10] = [
        (Self::ConnectionRefused, "connection_refused"),
        (Self::ConnectTimeout, "connect_timeout"),
        (Self::ConnectFailed, "connect_failed"),
        (Self::HandshakeFailed, "handshake_failed"),
        (Self::ConnectionClosed, "connection_closed"),
        (Self::ResponseTimeout, "response_timeout"),
        (Self::InvalidResponse, "invalid_response"),
        (Self::ErrorStatus, "error_status"),
        (Self::IncompleteResponse, "incomplete_response"),
        (Self::NoReply, "no_reply"),
    ];

    pub fn label(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}
