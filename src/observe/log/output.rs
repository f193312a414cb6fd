//! The open file of a log, and the lines that the writer has taken but not written yet.

use std::{
    cell::Cell,
    collections::VecDeque,
    io::{self, Write},
    os::fd::BorrowedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use memchr::{memchr, memchr_iter, memrchr};

use super::{LogTarget, target::Destination};
use crate::observe::{Counter, process_log, warn_throttled};

pub struct Output {
    target: LogTarget,
    destination: Destination,
    /// The result of [`Destination::batch_size`], which costs a system call.
    batch_size: usize,
    /// Buffers of whole lines. None of them is empty.
    pending: VecDeque<Vec<u8>>,
    /// How much of the first pending buffer has been written or dropped.
    position: usize,
    last_line: LastLine,
    /// When a write first found no room, if none has succeeded since.
    stalled_since: Option<Instant>,
    dropped: Arc<Counter>,
    has_warned_on_stderr: Cell<bool>,
}

/// The state of the last line in the file.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LastLine {
    Complete,
    /// The rest of the line is pending.
    Partial,
    /// A failed write has lost the rest of the line, so the file needs a newline.
    Truncated,
}

impl Output {
    pub fn open(target: LogTarget, dropped: Arc<Counter>) -> io::Result<Self> {
        let destination = target.open()?;
        Ok(Self {
            target,
            batch_size: destination.batch_size(),
            destination,
            pending: VecDeque::new(),
            position: 0,
            last_line: LastLine::Complete,
            stalled_since: None,
            dropped,
            has_warned_on_stderr: Cell::new(false),
        })
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.destination.descriptor()
    }

    pub fn reopen(&mut self) {
        if matches!(self.target, LogTarget::Stdout | LogTarget::Stderr) {
            return;
        }
        match self.target.open() {
            Ok(destination) => {
                self.batch_size = destination.batch_size();
                self.destination = destination;
                self.last_line = LastLine::Complete;
            }
            Err(error) => {
                tracing::warn!(path = %self.target, "cannot reopen a log, so the old file stays in use: {error}")
            }
        }
    }

    pub fn append(&mut self, buffers: impl Iterator<Item = Vec<u8>>) {
        self.pending.extend(buffers.filter(|buffer| !buffer.is_empty()));
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Returns how long the reader has accepted nothing.
    pub fn stalled_for(&self) -> Duration {
        self.stalled_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Writes the pending lines until the reader has no room, and calls `on_write` after each
    /// write. The lines of a write that fails are dropped.
    pub fn write_pending(&mut self, on_write: impl Fn()) {
        while let Some(buffer) = self.pending.front() {
            let batch = whole_lines(&buffer[self.position..], self.batch_size);
            match write(self.destination.writer(), &mut self.last_line, batch) {
                Ok(length) => self.position += length,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.stalled_since.get_or_insert_with(Instant::now);
                    return;
                }
                Err(error) => {
                    self.position += batch.len();
                    self.dropped.add(count_lines(batch));
                    if self.last_line == LastLine::Partial {
                        self.last_line = LastLine::Truncated;
                    }
                    self.warn_of(&error);
                }
            }
            if self.position == buffer.len() {
                self.pending.pop_front();
                self.position = 0;
            }
            self.stalled_since = None;
            on_write();
        }
    }

    /// Drops the pending lines, and counts them.
    pub fn drop_pending(&mut self) {
        for buffer in self.pending.drain(..) {
            self.dropped.add(count_lines(&buffer[self.position..]));
            self.position = 0;
        }
    }

    fn warn_of(&self, error: &io::Error) {
        let target = &self.target;
        // A warning about stderr would itself go to stderr.
        if *target == LogTarget::Stderr {
            return;
        }
        let message = format!("cannot write the log to {target}, so lines are dropped: {error}");
        warn_throttled!("{message}");
        // A warning about the main error log may be dropped like its other lines.
        if is_main_error_log(target) && !self.has_warned_on_stderr.replace(true) {
            let _ = writeln!(io::stderr(), "evenkeel: {message}");
        }
    }
}

fn is_main_error_log(target: &LogTarget) -> bool {
    process_log().iter().any(|logger| LogTarget::of_main_error_log(&logger.config) == *target)
}

/// Makes one write of `batch`, after ending a truncated line. Returns how much of `batch` was
/// written.
fn write(file: &mut dyn Write, last_line: &mut LastLine, batch: &[u8]) -> io::Result<usize> {
    if *last_line == LastLine::Truncated {
        file.write_all(b"\n")?;
        *last_line = LastLine::Complete;
    }
    let length = file.write(batch)?;
    *last_line = match batch[..length].last() {
        None => return Err(io::ErrorKind::WriteZero.into()),
        Some(b'\n') => LastLine::Complete,
        Some(_) => LastLine::Partial,
    };
    Ok(length)
}

/// Returns the first lines that fit into `limit` bytes, so that another writer's output cannot land
/// inside a line. A longer line is returned by itself.
fn whole_lines(lines: &[u8], limit: usize) -> &[u8] {
    let newline = memrchr(b'\n', &lines[..lines.len().min(limit)]).or_else(|| memchr(b'\n', lines));
    newline.map_or(lines, |at| &lines[..=at])
}

fn count_lines(lines: &[u8]) -> u64 {
    memchr_iter(b'\n', lines).count() as u64
}
