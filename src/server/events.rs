//! The parts of the status that tell what has happened: errors, changes of state and reloads.

use std::{collections::VecDeque, time::SystemTime};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::status::{Status, UpstreamState};
use crate::upstream::{Change, NewState};

/// The last failure of an upstream, in client traffic or in a health check.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UpstreamError {
    /// When it happened, in UTC and in the format of RFC 3339.
    pub time: String,
    /// How long ago that was.
    pub seconds_ago: u64,
    /// What went wrong.
    pub message: String,
}

/// One change of an upstream's state.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StateChange {
    /// When it happened, in UTC and in the format of RFC 3339.
    pub time: String,
    /// The state after the change.
    pub state: UpstreamState,
    /// What caused the change.
    pub reason: String,
}

/// One attempt to replace the running config.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reload {
    /// When it happened, in UTC and in the format of RFC 3339.
    pub time: String,
    /// The generation that was running afterwards.
    pub generation: u64,
    /// The first problem of a config that was rejected. `None` if the config was applied.
    pub error: Option<String>,
}

/// A change of state or a reload, as the page and `evenkeel status` list them together.
pub struct Event<'a> {
    pub time: &'a str,
    /// The pool and the address of an upstream, or `config`.
    pub subject: String,
    pub text: String,
    pub is_failure: bool,
}

/// The last reloads, oldest first.
#[derive(Default)]
pub(super) struct Reloads(pub VecDeque<Reload>);

impl UpstreamError {
    pub(super) fn new((time, message): (SystemTime, String)) -> Self {
        let seconds_ago = time.elapsed().unwrap_or_default().as_secs();
        Self { time: rfc3339(time), seconds_ago, message }
    }

    /// Returns a phrase such as `last error 3m ago: connection refused`.
    pub(crate) fn summary(&self) -> String {
        format!("last error {} ago: {}", in_largest_unit(self.seconds_ago), self.message)
    }
}

impl StateChange {
    pub(super) fn new(Change { time, state, reason }: Change) -> Self {
        let state = match state {
            NewState::Up => UpstreamState::Up,
            NewState::Down => UpstreamState::Down,
            NewState::Draining => UpstreamState::Draining,
        };
        Self { time: rfc3339(time), state, reason }
    }
}

impl Reloads {
    pub fn record(&mut self, generation: u64, error: Option<&str>) {
        if self.0.len() == MAX_RELOADS {
            self.0.pop_front();
        }
        let error = error.map(|report| report.lines().next().unwrap_or_default().to_owned());
        self.0.push_back(Reload { time: rfc3339(SystemTime::now()), generation, error });
    }
}

impl Status {
    /// Returns the latest changes of state and reloads, newest first.
    pub(crate) fn recent_events(&self) -> Vec<Event<'_>> {
        let mut events = Vec::new();
        for pool in &self.pools {
            for upstream in &pool.upstreams {
                events.extend(upstream.changes.iter().map(|change| Event {
                    time: &change.time,
                    subject: format!("{} {}", pool.name, upstream.address),
                    text: format!("{}: {}", change.state, change.reason),
                    is_failure: change.state == UpstreamState::Down,
                }));
            }
        }
        events.extend(self.reloads.iter().map(|reload| Event {
            time: &reload.time,
            subject: "config".to_owned(),
            text: match &reload.error {
                Some(error) => format!("reload rejected: {error}"),
                None => format!("reloaded, as generation {}", reload.generation),
            },
            is_failure: reload.error.is_some(),
        }));
        // All times have the same format, so they sort as text.
        events.sort_by_key(|event| event.time);
        events.into_iter().rev().take(MAX_EVENTS).collect()
    }
}

/// Returns a number of seconds in the largest unit that fits, such as `3h`.
pub(super) fn in_largest_unit(seconds: u64) -> String {
    let units = [(86_400, "d"), (3600, "h"), (60, "m")];
    let (length, unit) =
        units.into_iter().find(|&(length, _)| seconds >= length).unwrap_or((1, "s"));
    format!("{}{unit}", seconds / length)
}

fn rfc3339(time: SystemTime) -> String {
    format!("{:.3}", Timestamp::try_from(time).unwrap_or_default())
}

const MAX_RELOADS: usize = 10;

/// This many fit on a screen below the tables. `/status` has the rest.
const MAX_EVENTS: usize = 15;
