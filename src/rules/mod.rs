//! Rules about traffic that all kinds of listener can use: where it goes, and how much of it may come.

pub mod path;
mod rate_limit;
mod routes;
mod seats;

pub use rate_limit::RateTable;
pub use routes::{LONGEST_NAME, Routes, canonical as canonical_host};
pub use seats::{Seat, Seats};
