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

#[cfg(feature = "acme")]
mod acme;
mod admin;
mod bodies;
mod certificates;
mod configs;
mod dns_streams;
mod files;
mod gunzip;
mod handover;
mod headers;
mod http1;
#[cfg(feature = "http3")]
mod http3;
mod links_and_cookies;
mod requests;
mod responses;
mod ssi;
mod texts;
mod wire;

pub use admin::admin;
pub use certificates::certificates;
#[cfg(feature = "controller")]
pub use configs::resource;
pub use configs::{nginx, toml};
pub use files::files;
pub use gunzip::gunzip;
pub use handover::handover;
pub use headers::headers;
pub use http1::http;
#[cfg(feature = "http3")]
pub use http3::http3;
pub use responses::responses;
pub use ssi::ssi;
pub use texts::{htpasswd, path, template};
pub use wire::{client_hello, dns, ntp, proxy_protocol};
