//! The ways to choose among upstreams. Each is arithmetic on weights, loads and times, with no I/O.

pub mod latency;
pub mod load;
pub mod nginx;
pub mod rendezvous;
pub mod round_robin;
pub mod slow_start;
