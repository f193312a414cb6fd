//! Translates the destination of a `proxy_pass` or `grpc_pass` into pools, for both `http` and
//! `stream`.
//!
//! The entry points are in `pass`. It asks `pool` for each pool that it needs, and `pool` builds
//! that from an `upstream` block, from a single address, or from an address that is known only when
//! a request arrives.

mod health;
mod pass;
mod pool;
mod resolver;
mod sticky;
mod upstream;

pub use pass::{PassDirective, Scheme, VariableTarget};
pub use pool::{ConnectOptions, MAX_TRIES};
