//! Properties that each parser has for any input. Each function panics if its property does not
//! hold.
//!
//! The fuzzers in `tests/fuzz/` and the seeded tests in `tests/parsers.rs` both call these.

#![allow(
    clippy::unwrap_used,
    clippy::panic,
    clippy::missing_panics_doc,
    reason = "a panic is how a check reports a failure"
)]

mod certificates;
mod configs;
mod dns_streams;
mod files;
mod headers;
mod http1;
#[cfg(feature = "http3")]
mod http3;
mod responses;
mod texts;
mod wire;

pub use certificates::certificates;
#[cfg(feature = "controller")]
pub use configs::resource;
pub use configs::{nginx, toml};
pub use files::files;
pub use headers::headers;
pub use http1::http;
#[cfg(feature = "http3")]
pub use http3::http3;
pub use responses::responses;
pub use texts::{htpasswd, path, template};
pub use wire::{client_hello, dns, ntp, proxy_protocol};
