//! Counters and log output for the data path. Nothing here makes a worker wait for I/O.

mod busiest;
mod counters;
mod error_log;
mod failure;
mod histogram;
mod host;
mod listener;
mod log;
mod span_queue;
mod throttle;

pub use busiest::Busiest;
pub use counters::{
    Counter, Gauge, PerWorker, RcodeCounters, StatusCounters, Traffic, set_worker_index,
};
#[cfg(feature = "cli")]
pub use error_log::set_process_log;
pub use error_log::{
    ErrorLogger, FieldValue, Record, Severity, overridden_level, override_level, process_log,
};
pub use failure::FailureReason;
pub use histogram::Histogram;
pub use host::{hostname, local_time};
pub use listener::{DropReason, ListenerCounters};
pub use log::{DROPPED_DIAGNOSTIC_LINES, LogSink, LogSinkHandle, LogTarget, LogWriter, syslog};
pub use span_queue::{EncodedSpan, SpanQueue, SpanResult};
pub(crate) use throttle::warn_throttled;
pub use throttle::{FAULT_TARGET, Throttle};
