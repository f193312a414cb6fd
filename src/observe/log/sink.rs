//! The workers' side of a log: the buffers in which lines wait for the writer thread.

use std::{
    io,
    num::NonZeroUsize,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Instant,
};

use super::{
    LogTarget, LogWriter, lock,
    output::Output,
    writer::{Log, Requests},
};
use crate::observe::{Counter, PerWorker};

/// An open log. When it is dropped, the writer writes the remaining lines and closes the file.
pub struct LogSink(Arc<Log>);

/// Flushes or reopens a sink without keeping it open. It can still wait for the last lines after
/// the sink has been dropped.
pub struct LogSinkHandle(Weak<Log>);

impl LogSink {
    /// Opens `target`, and starts a writer thread for it alone. The lines of each worker stay in
    /// order. Lines that cannot be written are counted in `dropped`.
    pub fn open(
        target: LogTarget,
        workers: NonZeroUsize,
        dropped: Arc<Counter>,
    ) -> io::Result<Self> {
        Self::open_with(LogWriter::start()?, target, workers, dropped)
    }

    /// Like [`Self::open`], but with a writer that other logs may share.
    pub fn open_with(
        writer: LogWriter,
        target: LogTarget,
        workers: NonZeroUsize,
        dropped: Arc<Counter>,
    ) -> io::Result<Self> {
        Ok(Self(Arc::new(Log {
            buffers: PerWorker::new(workers),
            output: Mutex::new(Some(Output::open(target, dropped.clone())?)),
            dropped,
            requests: Requests::default(),
            flushed: AtomicU64::new(0),
            is_scheduled: AtomicBool::new(false),
            writer,
        })))
    }

    /// Queues one line, which `write` must append with its newline. The line is dropped if the
    /// worker's buffer is full.
    pub fn push(&self, write: impl FnOnce(&mut Vec<u8>)) {
        let mut buffer = lock(self.0.buffers.local());
        let before = buffer.len();
        if before >= MAX_BUFFERED_BYTES {
            return self.0.dropped.add(1);
        }
        if before == 0 {
            buffer.reserve(INITIAL_CAPACITY);
        }
        write(&mut buffer);
        drop(buffer);
        if before == 0 {
            self.0.schedule();
        }
    }

    pub fn handle(&self) -> LogSinkHandle {
        LogSinkHandle(Arc::downgrade(&self.0))
    }
}

impl Drop for LogSink {
    fn drop(&mut self) {
        self.0.requests.close.store(true, SeqCst);
        self.0.schedule();
    }
}

impl LogSinkHandle {
    /// Returns whether the sink is still open, or its last lines are still being written.
    pub fn is_needed(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// Asks the writer to reopen the file. Does nothing if the file has been closed.
    pub fn reopen(&self) {
        if let Some(log) = self.0.upgrade() {
            log.requests.reopen.store(true, SeqCst);
            log.schedule();
        }
    }

    /// Blocks until all lines that these sinks have queued so far are written. Gives up at
    /// `deadline`, or when the readers have stalled. The sinks are flushed at once, so that their
    /// delays do not add up.
    pub fn flush_all<'a>(handles: impl IntoIterator<Item = &'a Self>, deadline: Instant) {
        let start = Instant::now();
        let request_flush = |handle: &Self| {
            let log = handle.0.upgrade()?;
            let number = log.requests.flushes.fetch_add(1, SeqCst) + 1;
            log.schedule();
            Some((log, number))
        };
        let flushes: Vec<_> = handles.into_iter().filter_map(request_flush).collect();
        for (log, number) in flushes {
            log.writer.wait_until(start, deadline, || log.flushed.load(SeqCst) >= number);
        }
    }
}

/// The size at which a worker's buffer is full: about 7,000 access log lines. A larger buffer would
/// outlast a longer stall of the reader, and cost that much more memory for each worker and log.
const MAX_BUFFERED_BYTES: usize = 1 << 20;

/// The writer frees each buffer that it has written, so a quiet log holds no memory. A new buffer
/// starts with room for about 25 lines.
const INITIAL_CAPACITY: usize = 4 << 10;
