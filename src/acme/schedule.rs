//! Decides when a certificate is renewed, and when a failed order is tried again. All times are
//! Unix times in seconds.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The record of the orders that have failed in a row. Its fields are part of the stored format.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Failures {
    /// How many of them the authority has refused, and so may count against its rate limits.
    pub refused: u32,
    /// How many have failed for a passing reason, such as a lost connection or a server error.
    #[serde(skip)]
    pub transient: u32,
    pub last: i64,
    /// The earliest time for the next order, by our own backoff.
    pub backoff_until: i64,
    /// The earliest time for the next order, by the authority's `Retry-After`.
    pub retry_after: i64,
    pub error: String,
}

/// Whether a failed order counts against the authority's rate limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    Refused,
    Transient,
}

impl Failures {
    pub fn count(&self) -> u32 {
        self.refused.saturating_add(self.transient)
    }

    pub fn next_order(&self) -> i64 {
        self.backoff_until.max(self.retry_after)
    }

    /// Returns whether a stored record has believable times. A damaged one, or one that was written
    /// while the clock was far ahead, could hold back orders until the certificate has expired.
    pub fn is_plausible(&self, now: i64) -> bool {
        let latest = now + MAX_CLOCK_SKEW;
        (1..=latest).contains(&self.last) && self.next_order() <= latest + MAX_RETRY_AFTER
    }

    pub fn add(&mut self, kind: FailureKind, now: i64) {
        let delay = match kind {
            FailureKind::Refused => {
                self.refused = self.refused.saturating_add(1);
                (MINUTE << (2 * (self.refused - 1).min(8))).min(6 * HOUR)
            }
            FailureKind::Transient => {
                self.transient = self.transient.saturating_add(1);
                (1 << self.transient.min(16)).min(10 * MINUTE)
            }
        };
        self.last = now;
        self.backoff_until = now + delay;
    }

    /// Shortens the backoff after a restart, which often follows a repair. The wait that remains
    /// keeps even a crash loop within the rate limit.
    pub fn shorten_after_restart(&mut self, now: i64) {
        self.backoff_until = self.backoff_until.min(self.last.min(now) + 15 * MINUTE);
    }
}

/// Returns when to renew a certificate with this validity period. `suggested` is the authority's
/// window (RFC 9773). `jitter` is between 0 and 1, and spreads the renewals of many certificates.
pub fn renewal_time(validity: &Range<i64>, suggested: Option<&Range<i64>>, jitter: f64) -> i64 {
    let lifetime = validity.end - validity.start;
    #[expect(clippy::cast_possible_truncation, clippy::cast_precision_loss, reason = "seconds fit")]
    let share = |length: i64| (length as f64 * jitter) as i64;
    match suggested {
        // A late window must still leave time for retries.
        Some(window) => {
            (window.start + share(window.end - window.start)).min(validity.end - lifetime / 10)
        }
        None if lifetime < SHORT_LIFETIME => validity.start + lifetime / 2 - share(lifetime / 50),
        None => validity.start + lifetime * 2 / 3 - share(lifetime / 50),
    }
}

pub const MINUTE: i64 = 60;
pub const HOUR: i64 = 60 * MINUTE;
pub const DAY: i64 = 24 * HOUR;

/// The longest of Let's Encrypt's rate limits spans a week.
pub const MAX_RETRY_AFTER: i64 = 7 * DAY;

/// How far ahead the clock of another process that shares the state directory may be. This allows
/// for a clock that is set to the wrong time zone.
const MAX_CLOCK_SKEW: i64 = DAY;

/// A certificate that lasts less than this is renewed halfway, since a third would leave too little
/// time to notice a failure.
const SHORT_LIFETIME: i64 = 10 * DAY;

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the times of the orders in `period`, if all are refused.
    fn refused_orders(period: i64, after_each: impl Fn(&mut Failures)) -> Vec<i64> {
        let mut failures = Failures::default();
        let mut orders = Vec::new();
        while failures.next_order() < period {
            orders.push(failures.next_order());
            failures.add(FailureKind::Refused, failures.next_order());
            after_each(&mut failures);
        }
        orders
    }

    /// Let's Encrypt allows five failed validations of a host in an hour, and then one more every
    /// twelve minutes.
    #[test]
    fn refused_orders_stay_within_the_rate_limit_even_in_a_crash_loop() {
        let running = refused_orders(DAY, |_| {});
        assert_eq!(running[..6], [0, 1, 5, 21, 85, 341].map(|minutes| minutes * MINUTE));
        let crashing =
            refused_orders(DAY, |failures| failures.shorten_after_restart(failures.last));
        for (index, time) in (1..).zip(crashing) {
            assert!(index <= 5 + time / (12 * MINUTE), "order {index} at {time}");
        }
    }

    #[test]
    fn an_authority_that_does_not_answer_is_tried_again_soon_and_retry_after_is_obeyed() {
        let mut failures = Failures::default();
        failures.add(FailureKind::Transient, 100);
        assert_eq!(failures.next_order(), 102);
        (0..100).for_each(|_| failures.add(FailureKind::Transient, 100));
        assert_eq!(failures.next_order(), 100 + 10 * MINUTE);
        failures.retry_after = DAY;
        failures.shorten_after_restart(200);
        assert_eq!(failures.next_order(), DAY);
    }

    #[test]
    fn a_stored_failure_from_the_far_future_is_not_believed() {
        let stored = Failures { last: DAY, retry_after: 8 * DAY, ..Failures::default() };
        assert!(stored.is_plausible(DAY));
        assert!(!Failures { last: 400 * DAY, ..stored.clone() }.is_plausible(DAY));
        assert!(!Failures { retry_after: 400 * DAY, ..stored.clone() }.is_plausible(DAY));
        assert!(!Failures { backoff_until: i64::MAX, ..stored }.is_plausible(DAY));
    }

    #[test]
    fn a_certificate_is_renewed_in_the_suggested_window_or_else_by_its_lifetime() {
        assert_eq!(renewal_time(&(0..90 * DAY), None, 0.0), 60 * DAY);
        assert!((58 * DAY..60 * DAY).contains(&renewal_time(&(0..90 * DAY), None, 0.99)));
        assert_eq!(renewal_time(&(0..6 * DAY), None, 0.0), 3 * DAY);
        assert_eq!(renewal_time(&(0..90 * DAY), Some(&(DAY..3 * DAY)), 0.5), 2 * DAY);
        assert_eq!(renewal_time(&(0..90 * DAY), Some(&(95 * DAY..96 * DAY)), 0.5), 81 * DAY);
    }
}
