//! Records a session's attempts to use upstreams, for the `$upstream_*` variables. Nothing is
//! recorded unless the listener's templates or logs read it.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
    time::{Duration, Instant},
};

use http::StatusCode;

use super::{ErrorEntry, ErrorKind, Session};
use crate::{
    config::{Endpoint, Name},
    observe::FailureReason,
    wire::{http::Headers, trace_context::SpanId},
};

/// One attempt to use one upstream. Its durations are measured from `began`.
pub struct Attempt {
    /// `None` if the pool had no healthy upstream left to try.
    pub upstream: Option<Endpoint>,
    pub pool: Name,
    /// Whether this is the first attempt since the request was sent to a pool, and not a retry.
    pub is_first: bool,
    pub began: Instant,
    pub connect_time: Option<Duration>,
    pub header_time: Option<Duration>,
    /// The time until the upstream's first byte, for a connection or a flow.
    pub first_byte_time: Option<Duration>,
    /// `None` while the attempt is in progress.
    pub response_time: Option<Duration>,
    pub status: Option<StatusCode>,
    pub failure: Option<FailureReason>,
    /// Set once an upstream has been told the ID of the attempt's span.
    pub span_id: Option<SpanId>,
    pub sent: u64,
    /// The size of the response head. `received` does not include it.
    pub head_received: u64,
    pub received: u64,
    /// Set once an HTTP response has been accepted. It gives `received` and `response_time`.
    pub download: Option<Rc<Download>>,
}

/// How far the body of an upstream's response has been read. With buffering, that is ahead of the
/// client.
#[derive(Default)]
pub struct Download {
    pub bytes: Cell<u64>,
    pub ended: Cell<Option<Instant>>,
    pub is_truncated: Cell<bool>,
    /// Set only if a template reads any trailer.
    pub trailers: OnceCell<Box<Headers>>,
}

impl Attempt {
    /// Returns the status that the upstream has sent. If it has sent none, `status` is the one that
    /// the client would have got.
    pub fn received_status(&self) -> Option<u16> {
        self.header_time.and(self.status).map(|status| status.as_u16())
    }
}

impl Session {
    /// Ends the current attempt, if there is one, and starts another.
    #[inline]
    pub fn begin_attempt(&self, pool: &Name, upstream: Option<&Endpoint>) {
        if !self.needs().attempts {
            return;
        }
        self.end_attempt();
        self.attempts.borrow_mut().push(Attempt {
            upstream: upstream.cloned(),
            pool: pool.clone(),
            is_first: !self.is_retrying.replace(true),
            began: Instant::now(),
            connect_time: None,
            header_time: None,
            first_byte_time: None,
            response_time: None,
            status: None,
            failure: None,
            span_id: None,
            sent: 0,
            head_received: 0,
            received: 0,
            download: None,
        });
    }

    /// Counts bytes that a connection or a flow relays from its upstream to the client.
    #[inline]
    pub fn count_relayed(&mut self, length: u64) {
        if self.sent == 0 && length > 0 {
            self.update_attempt(|attempt, time| attempt.first_byte_time = Some(time));
        }
        self.sent += length;
    }

    /// Makes the next attempt count as a first one, because the request goes to a pool again.
    pub fn restart_attempts(&self) {
        self.is_retrying.set(false);
    }

    /// Calls `change` with the attempt in progress and its duration so far. Does nothing if there
    /// is none.
    #[inline]
    pub fn update_attempt(&self, change: impl FnOnce(&mut Attempt, Duration)) {
        if let Some(attempt) = self.attempts.borrow_mut().last_mut()
            && attempt.response_time.is_none()
        {
            change(attempt, attempt.began.elapsed());
        }
    }

    /// Logs why the attempt in progress has failed, and records that.
    #[cold]
    pub fn fail_attempt(&self, entry: ErrorEntry<'_>) {
        if let ErrorKind::FailedAttempt(reason) = entry.kind {
            self.update_attempt(|attempt, _| attempt.failure = Some(reason));
        }
        self.details().failed_upstream.replace(entry.upstream.cloned());
        self.log_error(entry);
    }

    /// Logs that no attempt has succeeded. The line names the upstream of the last one, if there was
    /// any.
    #[cold]
    pub fn log_unreachable(&self, entry: ErrorEntry<'_>) {
        match self.details().failed_upstream.take() {
            Some(upstream) => self.log_error(entry.upstream(&upstream)),
            None => self.log_error(entry),
        }
    }

    pub fn end_attempt(&self) {
        self.update_attempt(|attempt, time| {
            attempt.response_time = Some(time);
            let Some(download) = &attempt.download else { return };
            attempt.received = download.bytes.get();
            if download.is_truncated.get() {
                attempt.failure = Some(FailureReason::IncompleteResponse);
            }
            if let Some(ended) = download.ended.get() {
                attempt.response_time = Some(ended - attempt.began);
            }
        });
    }

    /// Returns the pool that the session was last sent to.
    pub(super) fn pool(&self) -> Option<Name> {
        Some(self.attempts.borrow().last()?.pool.clone())
    }
}
