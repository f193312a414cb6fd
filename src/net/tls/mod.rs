//! TLS, by rustls with AWS-LC: certificates made ready at load, and the handshakes in each direction.

mod client;
mod credentials;
mod depth;
mod pem;
mod resumption;
mod server;
mod verify;

use std::sync::{Arc, LazyLock};

pub use client::Connector;
pub use credentials::Credentials;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
pub use server::Terminator;

/// Always passed explicitly: a program that embeds us may have another default, or none.
static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));
