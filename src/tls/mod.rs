//! TLS termination for clients and TLS to upstreams, on rustls with AWS-LC.
//!
//! [`Credentials`] reads and checks every certificate and key when a config is loaded, so no
//! handshake reads a file. It holds a [`Terminator`] for each TLS listener, and a [`Connector`] for
//! each distinct set of upstream TLS settings.

mod client;
mod constraints;
mod credentials;
mod pem;
mod resumption;
mod server;
mod ticket_keys;
mod trust;
mod verify;

use std::sync::{Arc, LazyLock};

pub use client::Connector;
pub use credentials::Credentials;
use rustls::{
    SupportedProtocolVersion,
    crypto::{CryptoProvider, aws_lc_rs},
    version::{TLS12, TLS13},
};
pub use server::Terminator;
pub use ticket_keys::TicketKeys;

use crate::config::TlsVersion;

/// The crypto provider. It is always passed to rustls explicitly, because a program that embeds
/// this library may have installed a different default, or none.
static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

fn protocol_versions(
    min: Option<TlsVersion>,
    max: Option<TlsVersion>,
) -> Vec<&'static SupportedProtocolVersion> {
    let mut versions = Vec::new();
    if max != Some(TlsVersion::Tls12) {
        versions.push(&TLS13);
    }
    if min != Some(TlsVersion::Tls13) {
        versions.push(&TLS12);
    }
    versions
}
