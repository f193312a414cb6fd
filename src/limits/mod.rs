//! Rate limits and connection limits, for every kind of listener.
//!
//! All workers share the counts, and the counts survive reloads.

mod buffers;
mod connections;
mod limiter;
mod rate_limit;

pub use buffers::{BufferQuotas, Reservation};
pub use connections::{ConnectionCounter, ConnectionSlot, client_key};
pub use limiter::{LimitGrants, LimitZone, Limiter, Permit};
pub use rate_limit::{RateTable, SharedEntries};
