//! Counting and logging on the data path, at a cost that the data path can bear.

mod counters;
mod listener;
mod throttle;

pub use counters::{Counter, Gauge, PerWorker, claim_shard};
pub use listener::{DropReason, ListenerCounters};
pub use throttle::Throttle;
pub(crate) use throttle::warn_rarely;
