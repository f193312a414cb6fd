//! Reads and writes HTTP messages on a connection. Clients and upstreams get the same code.

pub mod http1_reader;
pub mod http1_writer;
pub mod http2;
#[cfg(feature = "http3")]
pub mod http3;
