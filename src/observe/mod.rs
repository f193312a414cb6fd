//! Counters and log output for the data path. Nothing here makes a worker wait for I/O.

mod busiest;
mod counters;
mod histogram;
mod listener;
mod log;
mod throttle;

pub use busiest::Busiest;
pub use counters::{
    Counter, Gauge, PerWorker, RcodeCounters, StatusCounters, Traffic, set_worker_index,
};
pub use histogram::Histogram;
pub use listener::{DropReason, ListenerCounters};
pub use log::{DROPPED_DIAGNOSTIC_LINES, LogSink, LogSinkHandle, LogTarget, LogWriter};
pub use throttle::Throttle;
pub(crate) use throttle::warn_throttled;
