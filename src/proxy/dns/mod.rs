//! `protocol = "dns"`: a DNS proxy that balances each query separately, on every transport.
//!
//! `udp` and `stream` receive the queries. Each query then goes through the same steps:
//!
//! 1. `decide` checks it, finds its route, and answers it if the route or the `cache` can.
//! 2. `queries` tracks it from its first send, through the resends that `resend_policy` allows.
//! 3. `finish` stores, counts and logs the result.

pub mod cache;
mod context;
mod decide;
mod explain;
mod finish;
mod queries;
mod resend_policy;
#[cfg(test)]
mod simulation;
pub mod stream;
pub(super) mod udp;

pub use explain::explain;
