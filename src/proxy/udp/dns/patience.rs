//! Whether an unanswered query may go to another upstream. No I/O.
//!
//! Silence has two causes that look alike at first. If the *name* is slow, resending only doubles the
//! load, so resends come out of a budget. If the *upstream* is dead, every query must be resent. An
//! upstream counts as dead once it has been silent while another promptly answered one of its
//! queries, and until it says anything at all. So that an empty budget cannot hide a death, a silent
//! upstream is always allowed a scout now and then.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use foldhash::HashMap;

pub struct Patience {
    /// In hundredths of a resend.
    budget: u32,
    upstreams: HashMap<SocketAddr, Record>,
}

#[derive(Default)]
struct Record {
    heard: Option<Instant>,
    scouted: Option<Instant>,
    dead_since: Option<Instant>,
}

impl Patience {
    pub fn new() -> Self {
        Self { budget: MAX_SAVED, upstreams: HashMap::default() }
    }

    pub fn handle_query(&mut self, percent: u32) {
        // With no budget configured, there are no savings to start from either.
        self.budget = (self.budget + percent).min(if percent == 0 { 0 } else { MAX_SAVED });
    }

    pub fn handle_reply(&mut self, upstream: SocketAddr, now: Instant) {
        let record = self.upstreams.entry(upstream).or_default();
        (record.heard, record.dead_since) = (Some(now), None);
    }

    /// Another upstream has promptly answered a query of this one's. True if this one has been dead
    /// for long enough to be blamed.
    pub fn handle_rescue(
        &mut self,
        upstream: SocketAddr,
        now: Instant,
        resend_after: Duration,
    ) -> bool {
        let record = self.upstreams.entry(upstream).or_default();
        // On a quiet listener, a few slow answers look just the same until they arrive.
        is_past(record.heard, resend_after, now)
            && *record.dead_since.get_or_insert(now) + BENEFIT_OF_DOUBT * resend_after <= now
    }

    /// Whether to resend a query that `upstream` has not answered in time. Yes uses up the allowance.
    pub fn allow_resend(
        &mut self,
        upstream: SocketAddr,
        now: Instant,
        resend_after: Duration,
    ) -> bool {
        let record = self.upstreams.entry(upstream).or_default();
        if record.dead_since.is_some() {
            true
        } else if self.budget >= COST {
            self.budget -= COST;
            true
        } else if is_past(record.heard, resend_after, now)
            && is_past(record.scouted, resend_after, now)
        {
            record.scouted = Some(now);
            true
        } else {
            false
        }
    }

    pub fn retain(&mut self, keep: impl Fn(SocketAddr) -> bool) {
        self.upstreams.retain(|&upstream, _| keep(upstream));
    }
}

fn is_past(last: Option<Instant>, span: Duration, now: Instant) -> bool {
    last.is_none_or(|last| last + span <= now)
}

/// In units of `resend_after`.
const BENEFIT_OF_DOUBT: u32 = 4;

const COST: u32 = 100;

/// Enough for a short burst of loss, and too little to matter to an overloaded server.
const MAX_SAVED: u32 = 20 * COST;
