//! What has lately happened to one upstream: its failures, and its changes of state.

use std::{
    collections::VecDeque,
    fmt,
    sync::{Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

use crate::observe::{Counter, FailureReason};

/// All workers share it, since they write to it only when the upstream fails.
#[derive(Default)]
pub struct History {
    /// The failures of real traffic, by [`FailureReason`].
    failures: [Counter; FailureReason::ALL.len()],
    /// How often the upstream has gone from up to down.
    pub downs: Counter,
    recent: Mutex<Recent>,
}

#[derive(Clone, Default)]
pub struct Recent {
    /// The last failure of real traffic or of a health check.
    pub last_error: Option<(SystemTime, String)>,
    /// The last changes, oldest first.
    pub changes: VecDeque<Change>,
}

#[derive(Clone)]
pub struct Change {
    pub time: SystemTime,
    pub state: NewState,
    pub reason: String,
}

#[derive(Clone, Copy)]
pub enum NewState {
    Up,
    Down,
    Draining,
}

impl History {
    pub fn failures(&self, reason: FailureReason) -> &Counter {
        &self.failures[reason as usize]
    }

    pub fn recent(&self) -> Recent {
        self.lock().clone()
    }

    pub(super) fn record_error(&self, cause: &dyn fmt::Display) {
        let error = (SystemTime::now(), shortened(cause));
        self.lock().last_error = Some(error);
    }

    pub(super) fn record_change(&self, state: NewState, reason: &str) {
        let changes = &mut self.lock().changes;
        if changes.len() == MAX_CHANGES {
            changes.pop_front();
        }
        changes.push_back(Change { time: SystemTime::now(), state, reason: shortened(&reason) });
    }

    fn lock(&self) -> MutexGuard<'_, Recent> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn shortened(cause: &dyn fmt::Display) -> String {
    let mut text = cause.to_string();
    text.truncate(text.floor_char_boundary(MAX_TEXT_LENGTH));
    text
}

/// This shows five rounds of an upstream that flaps.
const MAX_CHANGES: usize = 10;

/// With [`MAX_CHANGES`], this keeps the history of 10,000 upstreams within about 30 MB.
const MAX_TEXT_LENGTH: usize = 256;
