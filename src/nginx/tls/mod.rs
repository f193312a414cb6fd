//! Translates TLS settings: `ssl_*` for clients, and `proxy_ssl_*` and `grpc_ssl_*` for upstreams.

mod acme;
mod certificates;
mod ciphers;
mod common;
mod listener;
mod sessions;
mod upstream;
mod versions;

pub use listener::PortTls;
