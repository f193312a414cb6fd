//! Decides whether an unanswered query may be resent to another upstream. No I/O.
//!
//! A missing answer has two causes that look alike at first. If the *name* is slow to resolve, a
//! resend only doubles the load, so resends are limited by a budget. If the *upstream* is dead, all
//! its queries must be resent.
//!
//! An upstream counts as dead if it has been silent while another upstream promptly answered one of
//! its queries. It stops counting as dead when it sends any reply. An empty budget must not hide a
//! dead upstream, so a silent upstream always gets one free resend, a probe, per `resend_after`.

use std::{
    hash::Hash,
    time::{Duration, Instant},
};

use foldhash::HashMap;

/// The resend budget, and what is known about each upstream's silence.
pub struct ResendPolicy<U> {
    /// The resends that are available, in hundredths.
    budget: u32,
    upstreams: HashMap<U, UpstreamActivity>,
}

#[derive(Default)]
struct UpstreamActivity {
    last_reply: Option<Instant>,
    last_probe: Option<Instant>,
    dead_since: Option<Instant>,
}

impl<U: Copy + Eq + Hash> ResendPolicy<U> {
    pub fn new() -> Self {
        Self { budget: MAX_BUDGET, upstreams: HashMap::default() }
    }

    /// Adds a new query's share to the budget: `percent` hundredths of a resend.
    pub fn handle_query(&mut self, percent: u32) {
        // A budget of 0% also removes the initial allowance.
        let max_budget = if percent == 0 { 0 } else { MAX_BUDGET };
        self.budget = (self.budget + percent).min(max_budget);
    }

    /// Records that `upstream` is alive.
    pub fn handle_reply(&mut self, upstream: U, now: Instant) {
        let activity = self.upstreams.entry(upstream).or_default();
        activity.last_reply = Some(now);
        activity.dead_since = None;
    }

    /// Records that another upstream promptly answered a query that `upstream` did not. Returns
    /// whether `upstream` has been dead for long enough to report a failure.
    pub fn handle_answered_elsewhere(
        &mut self,
        upstream: U,
        now: Instant,
        resend_after: Duration,
    ) -> bool {
        let activity = self.upstreams.entry(upstream).or_default();
        if !is_past(activity.last_reply, resend_after, now) {
            return false;
        }
        let dead_since = *activity.dead_since.get_or_insert(now);
        dead_since + FAILURE_DELAY * resend_after <= now
    }

    /// Returns whether to resend a query that `upstream` has not answered in time. Unless the
    /// upstream is dead, a resend uses up budget or the current probe.
    pub fn allow_resend(&mut self, upstream: U, now: Instant, resend_after: Duration) -> bool {
        let activity = self.upstreams.entry(upstream).or_default();
        if activity.dead_since.is_some() {
            true
        } else if self.budget >= RESEND_COST {
            self.budget -= RESEND_COST;
            true
        } else if is_past(activity.last_reply, resend_after, now)
            && is_past(activity.last_probe, resend_after, now)
        {
            activity.last_probe = Some(now);
            true
        } else {
            false
        }
    }

    /// Returns whether `upstream` has sent no reply for `resend_after`.
    pub fn is_silent(&self, upstream: U, now: Instant, resend_after: Duration) -> bool {
        let last_reply = self.upstreams.get(&upstream).and_then(|activity| activity.last_reply);
        is_past(last_reply, resend_after, now)
    }

    /// Forgets the upstreams of which nothing new has been learnt for `span`.
    pub fn forget_inactive(&mut self, now: Instant, span: Duration) {
        self.upstreams.retain(|_, activity| {
            let times = [activity.last_reply, activity.last_probe, activity.dead_since];
            times.into_iter().any(|time| !is_past(time, span, now))
        });
    }
}

/// Returns whether `span` has passed since `last`, or `last` never happened.
fn is_past(last: Option<Instant>, span: Duration, now: Instant) -> bool {
    last.is_none_or(|last| last + span <= now)
}

/// How many times `resend_after` an upstream must look dead before that is reported as a failure.
/// On a quiet listener, a few slow answers look like a dead upstream until they arrive.
const FAILURE_DELAY: u32 = 4;

/// The cost of one resend. It is 100 so that each query can add a whole percentage to the budget.
const RESEND_COST: u32 = 100;

/// The most budget that can be saved up. Twenty resends cover a short burst of loss, and are too
/// few to matter to an overloaded server.
const MAX_BUDGET: u32 = 20 * RESEND_COST;
