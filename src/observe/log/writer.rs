//! The thread that writes logs. It visits only those that have something to do.
//!
//! A log whose pipe is full is set aside until the pipe has room, so it does not delay the others.
//! A write that blocks delays them all. Stdout and stderr may block, so they should not share a
//! writer.

use std::{
    io, mem,
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::{lock, output::Output};
use crate::observe::{Counter, PerWorker};

/// A handle to a writer thread. The thread exits once all its handles and logs are gone.
#[derive(Clone)]
pub struct LogWriter {
    /// The logs that have something to do. `is_scheduled` keeps each from being here twice.
    queue: Sender<Arc<Log>>,
    progress: Arc<Progress>,
}

/// The state of one log, which its sink and its writer share.
pub struct Log {
    /// Complete lines that wait to be written. The writer locks a worker's buffer only to take it.
    pub buffers: PerWorker<Mutex<Vec<u8>>>,
    /// Only the writer locks this. It is `None` once the file has been closed.
    pub output: Mutex<Option<Output>>,
    pub dropped: Arc<Counter>,
    pub requests: Requests,
    /// How many of the requested flushes are complete.
    pub flushed: AtomicU64,
    /// Whether the writer will visit this log without being told again.
    pub is_scheduled: AtomicBool,
    pub writer: LogWriter,
}

/// What the writer has been asked to do with a log.
#[derive(Default)]
pub struct Requests {
    pub reopen: AtomicBool,
    pub close: AtomicBool,
    /// The number of flushes since the log was opened.
    pub flushes: AtomicU64,
}

/// What a flush watches to tell a slow reader from a stalled one.
struct Progress {
    last_write: Mutex<Instant>,
    flush_completed: Condvar,
}

/// How a visit to a log has ended.
#[derive(PartialEq, Eq)]
enum Outcome {
    Done,
    /// The reader has no room for the remaining lines.
    Stalled,
}

impl LogWriter {
    pub fn start() -> io::Result<Self> {
        let (queue, scheduled) = mpsc::channel();
        thread::Builder::new().name("log".to_owned()).spawn(move || run(&scheduled))?;
        let progress =
            Progress { last_write: Mutex::new(Instant::now()), flush_completed: Condvar::new() };
        Ok(Self { queue, progress: Arc::new(progress) })
    }

    /// Blocks until `is_flushed` returns `true`. Gives up at `deadline`, or once nothing has been
    /// written for [`STALL_TIMEOUT`] after `start`.
    pub(super) fn wait_until(
        &self,
        start: Instant,
        deadline: Instant,
        is_flushed: impl Fn() -> bool,
    ) {
        let mut last_write = lock(&self.progress.last_write);
        while !is_flushed() {
            let end = deadline.min(start.max(*last_write) + STALL_TIMEOUT);
            let Some(timeout) = end.checked_duration_since(Instant::now()) else { return };
            let waited = self.progress.flush_completed.wait_timeout(last_write, timeout);
            last_write = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

fn run(scheduled: &Receiver<Arc<Log>>) {
    let mut logs = Vec::new();
    loop {
        if logs.is_empty() {
            let Ok(log) = scheduled.recv() else { return };
            logs.push(log);
        }
        logs.extend(scheduled.try_iter());
        // Only the stalled logs remain, unless they have been scheduled again meanwhile.
        logs.retain(|log| log.visit() == Outcome::Stalled && !log.is_scheduled.swap(true, SeqCst));
        if logs.is_empty() {
            thread::sleep(BATCH_DELAY);
        } else {
            wait_for_room(&logs);
        }
    }
}

/// Waits until one of the `stalled` logs can be written, or the others are due.
fn wait_for_room(stalled: &[Arc<Log>]) {
    let outputs: Vec<_> = stalled.iter().map(|log| lock(&log.output)).collect();
    let mut files: Vec<_> = outputs
        .iter()
        .filter_map(|output| {
            Some(PollFd::from_borrowed_fd(output.as_ref()?.descriptor()?, PollFlags::OUT))
        })
        .collect();
    if poll(&mut files, Some(&POLL_TIMEOUT)).is_err() {
        thread::sleep(BATCH_DELAY);
    }
}

impl Log {
    /// Makes the writer visit this log.
    pub fn schedule(self: &Arc<Self>) {
        if !self.is_scheduled.swap(true, SeqCst) {
            // The writer runs for as long as this log holds a handle to it.
            let _ = self.writer.queue.send(self.clone());
        }
    }

    /// Carries out the requests, and writes as many lines as the reader has room for.
    fn visit(&self) -> Outcome {
        // Whatever arrives after this is either seen below, or schedules another visit.
        self.is_scheduled.store(false, SeqCst);
        // These are read before the buffers, so that they cover every line that came before them.
        let is_closing = self.requests.close.load(SeqCst);
        let flushes = self.requests.flushes.load(SeqCst);

        let mut slot = lock(&self.output);
        if let Some(output) = slot.as_mut() {
            if self.requests.reopen.swap(false, SeqCst) {
                output.reopen();
            }
            if self.write_lines(output) == Outcome::Stalled {
                // Without this limit, each reload could leave another log behind for good.
                if !is_closing || output.stalled_for() < STALL_TIMEOUT {
                    return Outcome::Stalled;
                }
                output.append(self.take_buffers());
                output.drop_pending();
            }
        }
        if is_closing {
            // The file is closed here, because closing can block and a worker may drop the log.
            *slot = None;
        }
        if self.flushed.swap(flushes, SeqCst) != flushes {
            // Taking the lock keeps a flush from missing the notification.
            let _last_write = lock(&self.writer.progress.last_write);
            self.writer.progress.flush_completed.notify_all();
        }
        Outcome::Done
    }

    /// Writes the lines that remain from the last visit, and only then takes new ones. So a stalled
    /// log holds at most two buffers for each worker.
    fn write_lines(&self, output: &mut Output) -> Outcome {
        let on_write = || *lock(&self.writer.progress.last_write) = Instant::now();
        output.write_pending(on_write);
        if !output.has_pending() {
            output.append(self.take_buffers());
            output.write_pending(on_write);
        }
        if output.has_pending() { Outcome::Stalled } else { Outcome::Done }
    }

    fn take_buffers(&self) -> impl Iterator<Item = Vec<u8>> {
        self.buffers.shards().map(|buffer| mem::take(&mut *lock(buffer)))
    }
}

/// The writer sleeps this long between rounds. Under load, lines are then written in batches, and
/// workers need not wake it for each one.
const BATCH_DELAY: Duration = Duration::from_millis(2);

/// While a log is stalled, the others are written this often. A worker would have to write 100 MB/s
/// to fill a buffer meanwhile.
const POLL_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };

/// How long a flush or a closed log waits for a reader that accepts nothing, so that a stuck reader
/// cannot block the exit.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);
