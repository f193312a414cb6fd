//! Counting and logging on the data path, at a cost that the data path can bear.

mod counters;
mod histogram;
mod listener;
mod sink;
mod throttle;

pub use counters::{Counter, DnsCodes, Gauge, PerWorker, StatusClasses, Traffic, claim_shard};
pub use histogram::Histogram;
pub use listener::{DropReason, ListenerCounters};
pub use sink::{Flusher, LOST_DIAGNOSTICS, Sink, Target};
pub use throttle::Throttle;
pub(crate) use throttle::warn_rarely;
