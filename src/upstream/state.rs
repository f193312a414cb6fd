//! The shared state of one upstream, that is, of one address in one pool. It survives reloads.

use std::{
    fmt,
    num::NonZeroUsize,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{
    ClockState, UpstreamCounters,
    balance::latency::PeakEwma,
    down_signal::DownSignal,
    health::{CheckResult, FailureKind, Health, Thresholds},
    history::{History, NewState},
    pool_state::PoolState,
    saved::SavedHealth,
};
use crate::{
    config::{Endpoint, Name, Passive},
    observe::{FailureReason, PerWorker, Traffic},
};

/// One backend server, with its health, load and counters. All threads share it.
///
/// The data path reads only atomics, some of which mirror `health`. It takes the lock on `health`
/// only when the upstream fails or recovers.
pub struct Upstream {
    pub address: Endpoint,
    pub counters: PerWorker<UpstreamCounters>,
    pub traffic: Arc<PerWorker<Traffic>>,
    pub history: History,
    pool: Arc<PoolState>,
    /// The number of live [`ActiveGuard`](super::ActiveGuard)s.
    pub(super) active: AtomicU32,
    latency: PeakEwma,
    /// When slow start last began, as the pool's age in milliseconds plus one. Zero means never.
    warming_since: AtomicU64,
    up: AtomicBool,
    ejected: AtomicBool,
    /// One bit for each [`DrainSource`].
    drain_sources: AtomicU8,
    /// When the upstream last went up or down, or started or stopped draining.
    changed: Mutex<Instant>,
    wrong_time: AtomicBool,
    unchecked: AtomicBool,
    has_failures: AtomicBool,
    health: Mutex<Health>,
    clock: Mutex<ClockState>,
    /// Wakes [`Self::run_ejection_timer`].
    went_down: Notify,
    /// Ends the connections of a pool with `close_on_down`.
    pub(super) down_signal: DownSignal,
}

/// Who has asked for an upstream to be drained, so that it gets no new traffic.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DrainSource {
    Config = 1,
    Operator = 2,
}

impl DrainSource {
    /// The reason that the status page and the log give for the drain.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Config => "the config says `drain`",
            Self::Operator => "an operator has drained it",
        }
    }

    fn restore_reason(self) -> &'static str {
        match self {
            Self::Config => "the config no longer says `drain`",
            Self::Operator => "an operator has restored it",
        }
    }
}

impl Upstream {
    pub(super) fn new(address: Endpoint, pool: Arc<PoolState>, workers: NonZeroUsize) -> Self {
        Self {
            address,
            counters: PerWorker::new(workers),
            traffic: Arc::new(PerWorker::new(workers)),
            history: History::default(),
            pool,
            active: AtomicU32::new(0),
            latency: PeakEwma::default(),
            warming_since: AtomicU64::new(0),
            up: AtomicBool::new(true),
            ejected: AtomicBool::new(false),
            drain_sources: AtomicU8::new(0),
            changed: Mutex::new(Instant::now()),
            wrong_time: AtomicBool::new(false),
            unchecked: AtomicBool::new(false),
            has_failures: AtomicBool::new(false),
            clock: Mutex::default(),
            health: Mutex::default(),
            went_down: Notify::new(),
            down_signal: DownSignal::default(),
        }
    }

    /// Makes a new upstream down until its first check.
    pub(super) fn wait_for_first_check(&mut self) {
        self.health = Mutex::new(Health::unchecked());
        self.up = AtomicBool::new(false);
        self.unchecked = AtomicBool::new(true);
    }

    /// Whether the upstream still waits for a mandatory first check.
    pub fn is_unchecked(&self) -> bool {
        self.unchecked.load(Ordering::Relaxed)
    }

    pub fn is_up(&self) -> bool {
        self.up.load(Ordering::Relaxed)
    }

    /// Whether an ejection is the only reason why the upstream is down.
    pub(super) fn is_ejected(&self) -> bool {
        self.ejected.load(Ordering::Relaxed)
    }

    pub fn is_draining(&self) -> bool {
        self.drain_sources.load(Ordering::Relaxed) != 0
    }

    /// Returns who is draining the upstream. If both are, it returns the config, because an
    /// operator's `restore` cannot undo that.
    pub fn drain_source(&self) -> Option<DrainSource> {
        [DrainSource::Config, DrainSource::Operator]
            .into_iter()
            .find(|&source| self.is_drained_by(source))
    }

    pub(super) fn is_drained_by(&self, source: DrainSource) -> bool {
        self.drain_sources.load(Ordering::Relaxed) & source as u8 != 0
    }

    /// Records whether `source` wants the upstream drained. It drains while any source does.
    pub fn set_draining(&self, source: DrainSource, draining: bool) {
        let was_draining = self.is_draining();
        if draining {
            self.drain_sources.fetch_or(source as u8, Ordering::Relaxed);
        } else {
            self.drain_sources.fetch_and(!(source as u8), Ordering::Relaxed);
        }
        if self.is_draining() == was_draining {
            return;
        }
        self.start_warming();
        self.record_state_change();
        let pool = self.pool.name.load();
        let upstream = &self.address;
        if draining {
            self.history.record_change(NewState::Draining, source.reason());
            tracing::info!(%pool, %upstream, reason = source.reason(), "upstream is draining");
        } else {
            let reason = source.restore_reason();
            self.history
                .record_change(if self.is_up() { NewState::Up } else { NewState::Down }, reason);
            tracing::info!(%pool, %upstream, reason, "upstream has stopped draining");
        }
    }

    /// Returns how long the upstream has been up, down or draining.
    pub fn time_in_state(&self) -> Duration {
        self.changed.lock().unwrap_or_else(PoisonError::into_inner).elapsed()
    }

    pub(super) fn set_time_in_state(&self, time: Duration, now: Instant) {
        let changed = now.checked_sub(time).unwrap_or(now);
        *self.changed.lock().unwrap_or_else(PoisonError::into_inner) = changed;
    }

    fn record_state_change(&self) {
        *self.changed.lock().unwrap_or_else(PoisonError::into_inner) = Instant::now();
        self.pool.invalidate_healthy_set();
    }

    /// Returns the number of connections, requests, flows and queries in progress.
    pub fn active(&self) -> u32 {
        self.active.load(Ordering::Relaxed)
    }

    /// Returns the latency estimate that `least-latency` uses, in seconds.
    pub(super) fn latency(&self) -> f32 {
        self.latency.seconds(self.pool.created_at.elapsed())
    }

    /// Records how long the upstream took to connect or to respond, for metrics and for balancing.
    pub fn report_latency(&self, latency: Duration) {
        let counters = self.counters.local();
        counters.latency_samples.add(1);
        counters.latency_microseconds.add(latency.as_micros().try_into().unwrap_or(0));
        self.pool.latencies.local().observe(latency);
        self.report_delay(latency);
    }

    /// Records that the upstream has taken at least `delay`. This affects balancing but not
    /// metrics.
    pub fn report_delay(&self, delay: Duration) {
        if self.pool.tracks_latency.load(Ordering::Relaxed) {
            self.latency.observe(delay, self.pool.created_at.elapsed());
        }
    }

    /// Begins slow start, for an upstream that has joined the pool or has come back.
    pub(super) fn start_warming(&self) {
        let age = u64::try_from(self.pool.created_at.elapsed().as_millis()).unwrap_or(0);
        self.warming_since.store(age + 1, Ordering::Relaxed);
    }

    /// Returns the pool's age when slow start last began, or `None` if it never has.
    pub(super) fn warming_since(&self) -> Option<Duration> {
        self.warming_since.load(Ordering::Relaxed).checked_sub(1).map(Duration::from_millis)
    }

    pub(super) fn has_wrong_time(&self) -> bool {
        self.wrong_time.load(Ordering::Relaxed)
    }

    /// Returns what NTP health checks know about the upstream's clock.
    pub fn clock(&self) -> ClockState {
        *self.clock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_clock(&self, clock: ClockState) {
        *self.clock.lock().unwrap_or_else(PoisonError::into_inner) = clock;
    }

    /// Returns why the upstream is down, or `None` if it is up.
    pub fn reason(&self) -> Option<String> {
        self.health().reason().map(str::to_owned)
    }

    /// Records a success of real traffic. It takes no lock unless there are failures to reset.
    pub fn report_success(&self) {
        if self.has_failures.load(Ordering::Relaxed) {
            self.update("", |health| health.handle_success(Instant::now()));
        }
    }

    /// Counts a failure in the metrics and the latency estimate, but not towards ejection. For
    /// that, call [`Pool::report_failure`](super::Pool::report_failure) instead.
    pub fn count_failure(&self, reason: FailureReason, cause: &dyn fmt::Display) {
        self.counters.local().failures.add(1);
        self.history.failures(reason).add(1);
        self.history.record_error(cause);
        self.report_delay(FAILURE_LATENCY);
    }

    pub fn pool_name(&self) -> Arc<Name> {
        self.pool.name.load_full()
    }

    pub(super) fn report_failure(
        &self,
        kind: FailureKind,
        cause: &dyn fmt::Display,
        policy: &Passive,
        may_eject: impl FnOnce() -> bool,
    ) {
        self.update("", |health| {
            health.handle_failure(Instant::now(), kind, cause, policy, may_eject)
        });
    }

    pub fn report_check(&self, result: CheckResult, thresholds: Thresholds) {
        if let CheckResult::Failed(cause)
        | CheckResult::KissOfDeath(cause)
        | CheckResult::WrongTime(cause) = &result
        {
            self.history.record_error(cause);
        }
        self.update("its checks pass", |health| health.handle_check(result, thresholds));
    }

    pub fn report_checks_ended(&self) {
        self.update("its checks are turned off", Health::handle_checks_ended);
    }

    pub(super) fn save_health(&self, now: Instant) -> SavedHealth {
        self.health().save(now)
    }

    pub(super) fn load_health(&self, saved: SavedHealth, now: Instant) {
        self.update("it was up before the upgrade", |health| *health = Health::load(saved, now));
        // The end of an ejection may have moved, even if the upstream was down already.
        self.went_down.notify_one();
    }

    /// Ends each ejection when it expires. Never returns.
    pub async fn run_ejection_timer(&self) {
        loop {
            let deadline = self.health().deadline();
            let went_down = self.went_down.notified();
            match deadline {
                Some(deadline) => {
                    // Checks may end this ejection early and a shorter one may follow, so a new
                    // ejection has to interrupt the wait.
                    let _ = tokio::time::timeout_at(deadline.into(), went_down).await;
                }
                None => went_down.await,
            }
            self.update("its ejection has ended", |health| health.handle_time(Instant::now()));
        }
    }

    /// Applies `change` to the health state, copies the result to the atomics, and logs any
    /// transition. `up_reason` is the reason to log if the upstream comes up.
    fn update(&self, up_reason: &str, change: impl FnOnce(&mut Health)) {
        let mut health = self.health();
        change(&mut health);
        self.has_failures.store(health.has_failures(), Ordering::Relaxed);

        let ejected = health.is_only_ejected();
        let was_ejected = self.ejected.swap(ejected, Ordering::Relaxed);
        if ejected != was_ejected {
            self.pool.invalidate_healthy_set();
        }

        let up = health.reason().is_none();
        let was_up = self.up.swap(up, Ordering::Relaxed);
        let wrong_time = health.has_wrong_time();
        let had_wrong_time = self.wrong_time.swap(wrong_time, Ordering::Relaxed);
        let unchecked = health.is_unchecked();
        let was_unchecked = self.unchecked.swap(unchecked, Ordering::Relaxed);
        if up == was_up && wrong_time == had_wrong_time && unchecked == was_unchecked {
            return;
        }
        if up {
            self.start_warming();
        }
        self.record_state_change();
        let down_reason = health.reason().map(str::to_owned);
        // These are recorded under the lock, which keeps the changes in their order.
        match &down_reason {
            Some(reason) => self.history.record_change(NewState::Down, reason),
            None => self.history.record_change(NewState::Up, up_reason),
        }
        self.history.downs.add(u64::from(was_up && !up));
        drop(health);

        let pool = self.pool.name.load();
        let upstream = &self.address;
        if let Some(reason) = down_reason {
            self.went_down.notify_one();
            if self.pool.closes_on_down.load(Ordering::Relaxed) {
                self.down_signal.send();
            }
            tracing::warn!(%pool, %upstream, reason, "upstream is down");
        } else {
            tracing::info!(%pool, %upstream, reason = up_reason, "upstream is up");
        }
    }

    fn health(&self) -> MutexGuard<'_, Health> {
        self.health.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The latency that a failure counts as. Without this penalty, `least-latency` would prefer an
/// upstream that fails quickly. A second is far above the latency of a typical healthy upstream.
const FAILURE_LATENCY: Duration = Duration::from_secs(1);
