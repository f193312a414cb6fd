//! The ways to choose among upstreams. Each is arithmetic on weights, with no state and no I/O.

pub mod round_robin;
