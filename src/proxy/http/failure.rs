//! Why a request got no answer from an upstream, and the status that says so.

use http::StatusCode;

use crate::{net::dial::DialError, upstream::Unreachable};

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The request cannot be passed on safely.
    #[error("the request was refused with {0}")]
    Refused(StatusCode),
    #[error("the client's body was cut short or malformed")]
    BadUpload,
    #[error("the client stopped sending its body")]
    StalledUpload,
    #[error(transparent)]
    Unreachable(#[from] Unreachable),
    #[error("no valid response: {0}")]
    Broken(hyper::Error),
    #[error("the response used an upgrade or a transfer coding that was not asked for")]
    Unasked,
    #[error("no response in time")]
    TimedOut,
}

impl Failure {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Refused(status) => *status,
            Self::BadUpload => StatusCode::BAD_REQUEST,
            Self::StalledUpload => StatusCode::REQUEST_TIMEOUT,
            Self::Unreachable(Unreachable::Dial(DialError::Local(_))) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            Self::Unreachable(Unreachable::Dial(DialError::TimedOut)) | Self::TimedOut => {
                StatusCode::GATEWAY_TIMEOUT
            }
            Self::Unreachable(_) | Self::Broken(_) | Self::Unasked => StatusCode::BAD_GATEWAY,
        }
    }

    pub fn is_clients_fault(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::BadUpload | Self::StalledUpload)
    }
}
