//! Why a request gets an error from evenkeel, and why a message could not be transferred.

use std::{fmt, io};

use http::StatusCode;

use crate::{
    net::dial::DialError,
    observe::FailureReason,
    proxy::accept::Rejection,
    session::{ErrorEntry, ErrorKind, NginxErrno, NginxMessage, Session},
    tls::ClientRefusal,
    upstream::{BadAddress, Unreachable},
    wire::{fastcgi::InvalidRecord, http::ParseError},
};

/// Why evenkeel answers a request with an error of its own.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// A rule has chosen this status, or the request cannot be passed on safely.
    #[error("the request was refused with {0}")]
    Status(StatusCode),
    #[error("the request's body is over `max_body_size`")]
    TooLarge,
    #[error(transparent)]
    Malformed(ParseError),
    #[error(transparent)]
    Rejected(Rejection),
    #[error(transparent)]
    ClientCertificate(ClientRefusal),
    #[error(transparent)]
    Unreachable(#[from] Unreachable),
    /// `evenkeel explain` has described the request to the upstream in place of sending it.
    #[error("the request was not sent")]
    Explained,
    #[error("no valid response: {0}")]
    InvalidResponse(TransferError),
    #[error("no response in time")]
    TimedOut,
}

/// Why a head or a body was not transferred whole.
#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error(transparent)]
    Http1(#[from] ParseError),
    #[error(transparent)]
    Fastcgi(#[from] InvalidRecord),
    #[error("the FastCGI application refused the request; it may be overloaded")]
    Refused,
    #[error(transparent)]
    Http2(#[from] h2::Error),
    #[error("{0}; the pool says `protocol = \"http2\"`, but does the upstream speak it?")]
    NotHttp2(h2::Error),
    #[error("the upstream sent no HTTP/2 settings within `connect_timeout`")]
    NoSettings,
    #[error("connection error: {0}")]
    Connection(#[from] io::Error),
    #[error("connection closed before message completed")]
    Closed,
    #[error("the upstream switched to a protocol that was not asked for")]
    UnrequestedUpgrade,
    #[error("the upstream sent nothing within `read_timeout`")]
    TimedOut,
    #[error("the body is over `max_body_size`")]
    TooLarge,
    #[error("cannot read a file: {0}")]
    File(io::Error),
    #[error("too many responses wait to be compressed")]
    Compression,
    #[error("the body is not valid gzip: {0}")]
    Gunzip(io::Error),
    #[error("a slice could not be fetched, or is not the range or the version that was asked for")]
    WrongSlice,
}

impl TransferError {
    /// Logs why a response was cut short, if this process has cut it. An upstream's failure
    /// has been logged with its address, and a client that leaves is not worth a line.
    pub fn log_if_local(&self, session: &Session) {
        if matches!(
            self,
            Self::File(_) | Self::Compression | Self::TimedOut | Self::Gunzip(_) | Self::WrongSlice
        ) {
            session.log_error(ErrorEntry::new(
                ErrorKind::Internal,
                &format_args!("the response was truncated: {self}"),
            ));
        }
    }
}

impl Failure {
    pub const BAD_REQUEST: Self = Self::Status(StatusCode::BAD_REQUEST);
    pub const INTERNAL: Self = Self::Status(StatusCode::INTERNAL_SERVER_ERROR);

    pub fn status(&self) -> StatusCode {
        match self {
            Self::Status(status) => *status,
            Self::Explained => StatusCode::INTERNAL_SERVER_ERROR,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Malformed(error) => error.status(),
            Self::ClientCertificate(ClientRefusal::Misdirected) => StatusCode::MISDIRECTED_REQUEST,
            Self::Rejected(Rejection::NotTls) | Self::ClientCertificate(_) => {
                StatusCode::BAD_REQUEST
            }
            Self::Rejected(Rejection::Denied)
            | Self::Unreachable(Unreachable::Address(BadAddress::Forbidden)) => {
                StatusCode::FORBIDDEN
            }
            Self::Rejected(Rejection::ClientFull) => StatusCode::TOO_MANY_REQUESTS,
            Self::Rejected(Rejection::ListenerFull) | Self::Unreachable(Unreachable::MaxConns) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Self::Unreachable(Unreachable::Dial(error)) if error.is_local() => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Self::Unreachable(Unreachable::Dial(DialError::TimedOut)) | Self::TimedOut => {
                StatusCode::GATEWAY_TIMEOUT
            }
            Self::Unreachable(_) | Self::InvalidResponse(_) => StatusCode::BAD_GATEWAY,
        }
    }

    /// Returns the status that `error_pages` goes by. nginx has three of its own for errors that
    /// the client sees as 400.
    pub fn status_for_error_page(&self) -> StatusCode {
        match self {
            Self::ClientCertificate(ClientRefusal::Invalid(_)) => status(495),
            Self::ClientCertificate(ClientRefusal::Missing) => status(496),
            Self::Rejected(Rejection::NotTls) => status(497),
            _ => self.status(),
        }
    }

    /// Returns the text for the client: the status, and the cause if the client may know it.
    pub fn summary(&self) -> String {
        let status = self.status();
        let title = format!("{} {}", status.as_u16(), status.canonical_reason().unwrap_or("Error"));
        match self {
            Self::Rejected(Rejection::Denied) => title,
            Self::Rejected(_) | Self::Malformed(_) | Self::ClientCertificate(_) => {
                format!("{title}: {self}")
            }
            _ => title,
        }
    }

    pub fn is_clients_fault(&self) -> bool {
        matches!(
            self,
            Self::Status(_)
                | Self::TooLarge
                | Self::Malformed(_)
                | Self::Rejected(_)
                | Self::ClientCertificate(_)
        )
    }

    /// Logs why a request is refused, if the request itself is the cause. Every other failure is
    /// logged where it is noticed.
    pub fn log_if_refusal(&self, session: &Session) {
        let status = self.status().as_u16();
        let message = format_args!("answered {status}: {self}");
        let invalid = ErrorEntry::new(ErrorKind::InvalidRequest, &message);
        match self {
            Self::TooLarge => {
                let entry = ErrorEntry::new(ErrorKind::BodyTooLarge, &message);
                session.log_error(entry.nginx(&"client intended to send too large body"));
            }
            Self::ClientCertificate(_) => {
                session.log_error(ErrorEntry::new(ErrorKind::Handshake, &message))
            }
            Self::Malformed(_) | Self::Rejected(Rejection::NotTls) => session.log_error(invalid),
            Self::Status(_) if matches!(status, 400 | 408 | 414 | 417 | 431 | 501 | 505) => {
                let message = format_args!("answered {}", self.status());
                session.log_error(ErrorEntry::new(ErrorKind::InvalidRequest, &message));
            }
            _ => {}
        }
    }

    /// Returns the failure reason, for a request that has reached the upstream.
    pub fn reason(&self) -> FailureReason {
        match self {
            Self::TimedOut => FailureReason::ResponseTimeout,
            Self::InvalidResponse(TransferError::Closed | TransferError::Connection(_)) => {
                FailureReason::ConnectionClosed
            }
            Self::InvalidResponse(TransferError::Http2(error))
                if error.is_io()
                    || error.is_go_away()
                    || (error.is_reset() && error.is_remote()) =>
            {
                FailureReason::ConnectionClosed
            }
            _ => FailureReason::InvalidResponse,
        }
    }
}

/// This is for the failures of an upstream that was sent the request.
impl NginxMessage for Failure {
    fn fmt_as_nginx(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut => f.write_str("upstream timed out (110: Connection timed out)")?,
            Self::InvalidResponse(TransferError::Closed) => {
                f.write_str("upstream prematurely closed connection")?;
            }
            Self::InvalidResponse(TransferError::Connection(error)) => {
                write!(f, "recv() failed ({})", NginxErrno(error))?;
            }
            Self::InvalidResponse(cause) => write!(f, "upstream sent invalid response ({cause})")?,
            _ => write!(f, "{self}")?,
        }
        f.write_str(" while reading response header from upstream")
    }
}

/// Returns the status with this number, for those of nginx that `http` has no constant for.
pub const fn status(number: u16) -> StatusCode {
    match StatusCode::from_u16(number) {
        Ok(status) => status,
        Err(_) => StatusCode::BAD_REQUEST,
    }
}
