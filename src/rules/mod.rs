//! What decides whether a client is served. No I/O.

mod rate_limit;

pub use rate_limit::RateTable;
