//! Sockets: binding, accepting, dialling, and moving bytes and datagrams. This layer knows nothing
//! about pools or routes.

pub mod accept;
pub mod buffers;
pub mod channel;
pub mod cork;
pub mod datagram;
pub mod descriptors;
pub mod dial;
#[cfg(feature = "cli")]
pub mod fetch;
pub mod inherited;
pub mod listen;
pub mod pace;
mod pipe;
#[cfg(feature = "http3")]
pub mod quic;
pub mod relay;
pub mod scratch;
mod socket_scan;
pub mod socket_set;
pub mod stream;
pub mod transparent;
pub mod unix;

/// Formats a hyper error with its source. hyper's own message leaves out the cause, such as a TLS
/// alert from the peer.
pub fn error_with_cause(error: &hyper::Error) -> String {
    std::error::Error::source(error)
        .map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"))
}
