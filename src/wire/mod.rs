//! Parsers and writers for the wire formats that the proxies inspect. No I/O. Every parser accepts
//! arbitrary bytes and never panics.

pub mod cgi;
pub mod client_hello;
pub mod dns;
pub mod fastcgi;
pub mod handover;
pub mod http;
#[cfg(feature = "http3")]
pub mod http3;
pub mod ip;
pub mod ntp;
pub mod otlp;
pub mod proxy_protocol;
pub mod scan;
pub mod ssi;
pub mod trace_context;

/// The result of parsing the bytes that have arrived so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parsed<T> {
    Complete(T),
    /// More bytes are needed.
    Partial,
    Invalid,
}

/// Returns a proptest config with a fixed seed, so that every run tests the same cases.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, cases: 2000, ..Default::default() }
}
