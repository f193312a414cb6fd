//! Rate-limits warnings, so that a fault that affects every request cannot flood the log.

use std::time::{Duration, Instant};

/// Allows one log line in each [`QUIET_PERIOD`], and counts the lines that it suppresses.
#[derive(Clone, Copy)]
pub struct Throttle {
    quiet_until: Option<Instant>,
    suppressed: u64,
}

impl Throttle {
    pub const NEW: Self = Self { quiet_until: None, suppressed: 0 };

    /// Returns `None` if the line must be suppressed. Otherwise returns how many lines were
    /// suppressed since the last one.
    pub fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.quiet_until.is_some_and(|until| now < until) {
            self.suppressed += 1;
            return None;
        }
        self.quiet_until = Some(now + QUIET_PERIOD);
        Some(std::mem::take(&mut self.suppressed))
    }
}

/// Like `tracing::warn!`, but logs at most once in ten seconds for each call site and thread. The
/// field `similar` gives the number of lines that were suppressed.
macro_rules! warn_throttled {
    ($($line:tt)+) => {{
        use $crate::observe::Throttle;
        thread_local!(static THROTTLE: std::cell::RefCell<Throttle> = const { std::cell::RefCell::new(Throttle::NEW) });
        if let Some(suppressed) = THROTTLE.with_borrow_mut(|throttle| throttle.admit(std::time::Instant::now())) {
            tracing::warn!(target: $crate::observe::FAULT_TARGET, similar = (suppressed > 0).then_some(suppressed), $($line)+);
        }
    }};
}
pub(crate) use warn_throttled;

/// The tracing target of [`warn_throttled`]. In nginx's format, these warnings are errors.
pub const FAULT_TARGET: &str = "evenkeel::fault";

/// A lasting fault logs six lines a minute on each thread. A longer period would hide a new cause
/// at the same call site for longer.
const QUIET_PERIOD: Duration = Duration::from_secs(10);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_line_reports_how_many_were_suppressed() {
        let mut throttle = Throttle::NEW;
        let start = Instant::now();
        let admitted =
            [0, 1, 9, 10, 11, 30].map(|second| throttle.admit(start + Duration::from_secs(second)));
        assert_eq!(admitted, [Some(0), None, None, Some(2), None, Some(1)]);
    }
}
