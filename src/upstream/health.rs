//! The state machine that decides whether an upstream is up. It is given the time and does no I/O.
//!
//! An upstream is down while its active health checks fail, or while it is ejected. Ejection is the
//! passive health check: it follows from failures of real traffic, as with nginx's `max_fails`.
//! With `health.mandatory`, a new upstream is also down until its first check.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::saved::{SavedEjection, SavedHealth};
use crate::{config::Passive, observe::FailureReason};

/// The active and passive health state of one upstream.
#[derive(Debug, Default)]
pub struct Health {
    /// The reason of the last failed check, while active checks have the upstream marked down.
    check_failure: Option<String>,
    /// Whether the upstream waits for a mandatory first check. `check_failure` says so meanwhile.
    unchecked: bool,
    /// Whether an NTP check has found the upstream's time wrong since it was last up.
    wrong_time: bool,
    /// Consecutive checks that contradict the current state: failures while up, passes while down.
    streak: u32,
    /// The number of consecutive failures of real traffic, and the time of the last one.
    failures: Option<(u32, Instant)>,
    /// The end of `passive.window`. Before then, a success does not reset `failures`.
    window_end: Option<Instant>,
    ejection: Option<Ejection>,
    /// The planned length and end of the last ejection, from which the next one backs off.
    last_ejection: Option<(Duration, Instant)>,
}

#[derive(Debug)]
struct Ejection {
    until: Instant,
    kind: FailureKind,
    reason: String,
}

/// How real traffic to an upstream failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// The upstream refused the connection or did not reply. This is the only kind of ejection that
    /// passing health checks end early, because they prove that the upstream is reachable again.
    NoContact,
    /// The upstream accepted an HTTP request, but sent no valid response in time.
    BadResponse,
    /// The upstream responded with an error status.
    ErrorStatus,
}

impl From<FailureReason> for FailureKind {
    fn from(reason: FailureReason) -> Self {
        use FailureReason::{
            ConnectFailed, ConnectTimeout, ConnectionClosed, ConnectionRefused, ErrorStatus,
            HandshakeFailed, IncompleteResponse, InvalidResponse, NoReply, ResponseTimeout,
        };
        match reason {
            ConnectionRefused | ConnectTimeout | ConnectFailed | HandshakeFailed | NoReply => {
                Self::NoContact
            }
            ConnectionClosed | ResponseTimeout | InvalidResponse | IncompleteResponse => {
                Self::BadResponse
            }
            ErrorStatus => Self::ErrorStatus,
        }
    }
}

/// The result of one active health check. Each kind of failure carries the reason to report.
pub enum CheckResult {
    Passed,
    /// An ordinary failure. It takes `fall` of these in a row to mark the upstream down.
    Failed(String),
    /// An NTP server told us to slow down or stop. This marks it down at once.
    KissOfDeath(String),
    /// An NTP server would mislead its clients. It is marked down at once, and is not used even as
    /// a last resort.
    WrongTime(String),
}

/// How many consecutive checks mark an upstream down (`fall`) or up (`rise`), as in HAProxy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thresholds {
    pub fall: u32,
    pub rise: u32,
}

impl Health {
    /// Returns the state of an upstream that is down until its first check.
    pub fn unchecked() -> Self {
        let reason = "waiting for its first check".to_owned();
        Self { check_failure: Some(reason), unchecked: true, ..Self::default() }
    }

    pub fn is_unchecked(&self) -> bool {
        self.unchecked
    }

    /// Returns why the upstream is down, or `None` if it is up.
    pub fn reason(&self) -> Option<&str> {
        let ejection_reason = self.ejection.as_ref().map(|ejection| ejection.reason.as_str());
        self.check_failure.as_deref().or(ejection_reason)
    }

    fn is_down(&self) -> bool {
        self.reason().is_some()
    }

    pub fn has_wrong_time(&self) -> bool {
        self.wrong_time
    }

    /// Whether an ejection is the only reason why the upstream is down.
    pub fn is_only_ejected(&self) -> bool {
        self.ejection.is_some() && self.check_failure.is_none()
    }

    pub fn has_failures(&self) -> bool {
        self.failures.is_some()
    }

    /// Returns when [`Self::handle_time`] must next be called, which is when the ejection ends.
    pub fn deadline(&self) -> Option<Instant> {
        self.ejection.as_ref().map(|ejection| ejection.until)
    }

    pub fn handle_check(&mut self, result: CheckResult, thresholds: Thresholds) {
        let is_first = std::mem::take(&mut self.unchecked);
        match result {
            // `rise` guards against an upstream that flaps, and this one has not failed yet.
            CheckResult::Passed if is_first => *self = Self::default(),
            CheckResult::Passed => self.handle_check_passed(thresholds),
            CheckResult::Failed(reason) => self.handle_check_failed(reason, thresholds.fall),
            CheckResult::KissOfDeath(reason) => self.handle_check_failed(reason, 1),
            CheckResult::WrongTime(reason) => {
                self.wrong_time = true;
                self.handle_check_failed(reason, 1);
            }
        }
    }

    fn handle_check_passed(&mut self, thresholds: Thresholds) {
        self.streak = if self.is_down() { self.streak + 1 } else { 0 };
        if self.streak < thresholds.rise {
            return;
        }
        let ejected_for = self.ejection.as_ref().map(|ejection| ejection.kind);
        if self.check_failure.is_some() {
            // The upstream has most likely restarted, so its earlier failures no longer count.
            *self = Self::default();
        } else if ejected_for == Some(FailureKind::NoContact) {
            *self = Self { last_ejection: self.last_ejection, ..Self::default() };
        }
    }

    fn handle_check_failed(&mut self, reason: String, fall: u32) {
        self.streak += 1;
        // While the upstream is ejected, the streak counts passes, so one failed check is enough.
        if self.is_down() || self.streak >= fall {
            self.check_failure = Some(reason);
            self.streak = 0;
        }
    }

    /// Clears the results of active checks after a reload has turned them off. Otherwise an
    /// upstream that they had marked down would stay down for ever.
    pub fn handle_checks_ended(&mut self) {
        self.check_failure = None;
        self.unchecked = false;
        self.wrong_time = false;
        self.streak = 0;
    }

    /// Resets the count of failures of real traffic, unless `passive.window` is still open.
    pub fn handle_success(&mut self, now: Instant) {
        if self.window_end.is_none_or(|end| end <= now) {
            self.failures = None;
        }
    }

    /// Counts a failure of real traffic. Ejects the upstream if that reaches the limit in `policy`
    /// and `may_eject` says that the pool can spare it.
    pub fn handle_failure(
        &mut self,
        now: Instant,
        kind: FailureKind,
        cause: &dyn std::fmt::Display,
        policy: &Passive,
        may_eject: impl FnOnce() -> bool,
    ) {
        if policy.failures() == 0 || self.is_down() {
            return;
        }
        let count = match self.failures {
            Some((count, last)) if now < last + FAILURE_MEMORY => count.saturating_add(1),
            _ => 1,
        };
        self.failures = Some((count, now));
        self.window_end = policy.window.map(|window| now + window.get());
        if count >= policy.failures() && may_eject() {
            let reason = match count {
                1 => format!("ejected after a failure: {cause}"),
                _ => format!("ejected after {count} failures in a row: {cause}"),
            };
            let length = self.next_ejection_length(now, policy);
            self.last_ejection = Some((length, now + length));
            self.ejection = Some(Ejection { until: now + length, kind, reason });
            self.streak = 0;
        }
    }

    /// Backs off exponentially: an ejection that closely follows another lasts twice as long.
    fn next_ejection_length(&self, now: Instant, policy: &Passive) -> Duration {
        let length = match self.last_ejection {
            Some((length, ended)) if now < ended + FAILURE_MEMORY => length * 2,
            _ => Duration::ZERO,
        };
        length.clamp(policy.eject_for(), policy.max_eject_for())
    }

    /// Ends the ejection if it has expired. The failure count is kept, so a single further failure
    /// ejects the upstream again.
    pub fn handle_time(&mut self, now: Instant) {
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        self.ejection = None;
        if let Some((_, last_failure)) = &mut self.failures {
            *last_failure = now;
        }
        if self.check_failure.is_none() {
            self.streak = 0;
        }
    }

    pub(super) fn save(&self, now: Instant) -> SavedHealth {
        let ejection = self.ejection.as_ref().map(|ejection| SavedEjection {
            remaining: ejection.until.saturating_duration_since(now),
            length: self.last_ejection.map_or(Duration::ZERO, |(length, _)| length),
            kind: ejection.kind,
            reason: ejection.reason.clone(),
        });
        SavedHealth {
            check_failure: self.check_failure.clone(),
            wrong_time: self.wrong_time,
            streak: self.streak,
            ejection,
        }
    }

    pub(super) fn load(saved: SavedHealth, now: Instant) -> Self {
        let SavedHealth { check_failure, wrong_time, streak, ejection } = saved;
        let mut health = Self { check_failure, wrong_time, streak, ..Self::default() };
        if let Some(SavedEjection { remaining, length, kind, reason }) = ejection {
            let until = now.checked_add(remaining).unwrap_or(now);
            health.ejection = Some(Ejection { until, kind, reason });
            health.last_ejection = Some((length, until));
        }
        health
    }
}

/// Failures or ejections that are further apart than this do not count as consecutive. One-way UDP
/// traffic never reports a success, so its failures would otherwise add up over days.
const FAILURE_MEMORY: Duration = Duration::from_secs(120);

#[cfg(test)]
mod tests {
    use super::*;

    const THRESHOLDS: Thresholds = Thresholds { fall: 2, rise: 3 };

    /// Plays one event each second, and returns the state after each: `U` for up, `D` for down, and
    /// `T` for down with the wrong time.
    ///
    /// - Checks: `+` passes, `-` fails, and `t` finds the wrong time.
    /// - Real traffic: `o` succeeds, `x` cannot connect, and `5` gets an error status.
    /// - `.` is ten seconds without any event.
    fn play(events: &str) -> String {
        play_from(Health::default(), events)
    }

    fn play_from(mut health: Health, events: &str) -> String {
        let mut now = Instant::now();
        let step = |event| {
            now += Duration::from_secs(if event == '.' { 10 } else { 1 });
            health.handle_time(now);
            match event {
                '+' => health.handle_check(CheckResult::Passed, THRESHOLDS),
                '-' => health.handle_check(CheckResult::Failed("check".into()), THRESHOLDS),
                't' => health.handle_check(CheckResult::WrongTime("time".into()), THRESHOLDS),
                'o' => health.handle_success(now),
                'x' | '5' => {
                    let kind = if event == 'x' {
                        FailureKind::NoContact
                    } else {
                        FailureKind::ErrorStatus
                    };
                    health.handle_failure(now, kind, &"failed", &Passive::default(), || true);
                }
                _ => {}
            }
            match health.reason() {
                Some(_) if health.has_wrong_time() => 'T',
                Some(_) => 'D',
                None => 'U',
            }
        };
        events.chars().map(step).collect()
    }

    #[test]
    fn only_consecutive_checks_change_the_state() {
        assert_eq!(play("-+-+--++-+++-"), "UUUUUDDDDDDUU");
    }

    #[test]
    fn a_wrong_time_marks_the_upstream_down_at_once_and_until_checks_pass() {
        assert_eq!(play("+t--o.++-+++--"), "UTTTTTTTTTTUUD");
    }

    #[test]
    fn a_mandatory_first_check_decides_alone_and_later_ones_count_as_usual() {
        assert_eq!(play_from(Health::unchecked(), ".o+--"), "DDUUD");
        assert_eq!(play_from(Health::unchecked(), "-+++"), "DDDU");
    }

    #[test]
    fn only_consecutive_failures_eject() {
        assert_eq!(play("xxoxxoxxx"), "UUUUUUUUD");
    }

    #[test]
    fn an_ejection_ends_by_itself_but_one_more_failure_renews_it_for_twice_as_long() {
        assert_eq!(play("xxx.x..x....ox"), "UUDUDDUDDDDUUU");
    }

    #[test]
    fn ejections_grow_no_longer_than_five_minutes_and_reset_after_a_quiet_period() {
        let lengths = |events: &str| {
            play(events).split('U').map(str::len).filter(|&length| length > 0).collect::<Vec<_>>()
        };
        let rounds = [1, 2, 4, 8, 16, 30, 30].map(|tens| format!("x{}", ".".repeat(tens))).concat();
        assert_eq!(
            lengths(&format!("xx{rounds}{}xxx.", ".".repeat(13))),
            [1, 2, 4, 8, 16, 30, 30, 1]
        );
    }

    #[test]
    fn checks_end_an_ejection_for_error_statuses_only_if_they_failed_meanwhile() {
        assert_eq!(play("555++++-+++"), "UUDDDDDDDDU");
    }

    #[test]
    fn passing_checks_end_an_ejection_early() {
        assert_eq!(play("++xxx+++x"), "UUUUDDDUU");
    }

    #[test]
    fn an_upstream_that_fails_its_check_stays_down_after_its_ejection() {
        assert_eq!(play("xxx-.o+++"), "UUDDDDDDU");
    }

    #[test]
    fn failures_minutes_apart_do_not_add_up() {
        assert!(!play("xx............xx............x").contains('D'));
    }
}
