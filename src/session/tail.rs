//! Passes finished sessions to a running `evenkeel tail`.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use tokio::sync::mpsc;

use super::{Session, json_log::Audience};
use crate::config::{Name, Networks, StatusRange};

/// One client of `/tail`.
pub struct Tail {
    pub filter: TailFilter,
    lines: mpsc::Sender<Vec<u8>>,
    /// The lines that did not fit into the queue, and that the client has not been told about yet.
    dropped: AtomicU64,
}

/// What a tail is limited to. A session has to match every part that is set.
#[derive(Default)]
pub struct TailFilter {
    pub listener: Option<String>,
    /// The label of a route, or the name that logs give it.
    pub route: Option<String>,
    /// A session has to match one of these, unless there are none.
    pub statuses: Vec<StatusFilter>,
    pub clients: Option<Networks>,
    pub slower_than: Option<Duration>,
}

pub enum StatusFilter {
    Status(StatusRange),
    /// A value of `$outcome`, such as `NXDOMAIN`.
    Outcome(String),
}

impl Tail {
    /// Returns a tail, and the queue of its lines.
    pub fn new(filter: TailFilter) -> (Self, mpsc::Receiver<Vec<u8>>) {
        let (lines, queue) = mpsc::channel(QUEUE_LENGTH);
        (Self { filter, lines, dropped: AtomicU64::new(0) }, queue)
    }

    /// Returns how many lines were dropped since the last call.
    pub fn take_dropped(&self) -> u64 {
        self.dropped.swap(0, Relaxed)
    }

    /// Queues the line for `session`, if it matches the filter. This never waits for the client.
    pub(super) fn write(&self, session: &Session) {
        if !self.filter.matches(session) {
            return;
        }
        let Ok(slot) = self.lines.try_reserve() else {
            self.dropped.fetch_add(1, Relaxed);
            return;
        };
        let mut line = Vec::new();
        session.write_json(Audience::Tail, &mut line);
        line.push(b'\n');
        slot.send(line);
    }
}

impl TailFilter {
    pub fn includes(&self, listener: &Name) -> bool {
        self.listener.as_ref().is_none_or(|wanted| wanted == listener.as_str())
    }

    fn matches(&self, session: &Session) -> bool {
        let has_status = |filter: &StatusFilter| match filter {
            StatusFilter::Status(range) => range.contains(session.status()),
            StatusFilter::Outcome(wanted) => {
                session.outcome_label().is_some_and(|label| label.eq_ignore_ascii_case(wanted))
            }
        };
        self.route.as_ref().is_none_or(|name| session.route_context().has_name(name))
            && (self.statuses.is_empty() || self.statuses.iter().any(has_status))
            && self.clients.as_ref().is_none_or(|all| all.contains(session.connection.client.ip()))
            && self.slower_than.is_none_or(|time| session.began.elapsed() > time)
    }
}

/// This holds a burst while the control thread is busy. A line has about 500 bytes.
const QUEUE_LENGTH: usize = 1024;
