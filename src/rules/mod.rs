//! Rules about traffic that all kinds of listener can use: where it goes, and how much of it may come.

mod limiter;
pub mod path;
mod rate_limit;
mod routes;
mod seats;

pub use limiter::{Ledger, Limiter, Pass, Permit};
pub use rate_limit::RateTable;
pub use routes::{Question, Routed, Routes};
pub use seats::{Seat, Seats, client_key};
