//! The ways to choose among upstreams. Each is arithmetic on weights, with no state and no I/O.

pub mod rendezvous;
pub mod round_robin;
