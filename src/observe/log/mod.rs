//! Writes log lines to a file, stdout, stderr or syslog.
//!
//! Workers append lines to buffers in memory, and a writer thread writes them out. A stalled reader
//! or a full disk therefore loses log lines, but never delays traffic.

mod output;
mod sink;
pub mod syslog;
mod target;
mod writer;

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

pub use self::{
    sink::{LogSink, LogSinkHandle},
    target::LogTarget,
    writer::LogWriter,
};
use super::Counter;

/// Counts the lines of the diagnostic log (nginx's error log) that could not be written.
pub static DROPPED_DIAGNOSTIC_LINES: LazyLock<Arc<Counter>> = LazyLock::new(Arc::default);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
