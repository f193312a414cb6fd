//! How long a client's connection may stand still while a request is under way.

use std::time::{Duration, Instant};

use super::socket::Signs;
use crate::{
    config,
    proxy::http::call::{Call, Phase},
};

pub struct Watch<'a> {
    call: &'a Call,
    signs: &'a Signs,
    last_progress: Option<Instant>,
}

impl<'a> Watch<'a> {
    pub fn new(call: &'a Call, signs: &'a Signs) -> Self {
        Self { call, signs, last_progress: None }
    }

    pub fn last_progress(&mut self) -> Instant {
        if self.call.progressed.take() {
            self.last_progress = None;
        }
        *self.last_progress.get_or_insert_with(Instant::now)
    }

    /// When the response is cut short. `None` if none is being sent.
    pub fn deadline(&mut self, config: &config::Listener) -> Option<Instant> {
        let pause = || self.call.read_timeout().unwrap_or(config.idle_timeout());
        let patience = match self.call.phase() {
            // The next request may have come in while the last response is still being written.
            _ if self.signs.is_blocked.get() => config.write_timeout(),
            Phase::Responding if self.signs.ended_late.get() => pause().min(DESERTED),
            Phase::Responding => pause(),
            Phase::Forwarding | Phase::Idle => return None,
        };
        Some(self.last_progress() + patience)
    }
}

/// How long a response may stall once its client has stopped sending in the middle of it. Nearly
/// always that client has left, but nothing can be sent to find out.
const DESERTED: Duration = Duration::from_secs(3);
