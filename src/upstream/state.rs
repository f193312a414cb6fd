//! What is known about one address of one pool. Reloads keep it.

use std::{
    fmt,
    num::NonZeroUsize,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use super::{
    Clock,
    balance::latency::PeakEwma,
    health::{Fault, Health, Thresholds, Verdict},
    retry_budget::RetryBudget,
};
use crate::{
    config::{Endpoint, Name, Passive},
    observe::{Counter, PerWorker},
};

/// The data path reads only atomics. The lock is taken when something fails or recovers.
pub struct Upstream {
    pub address: Endpoint,
    pub counters: PerWorker<UpstreamCounters>,
    pool: Arc<PoolState>,
    /// The number of its [`Lease`](super::Lease)s.
    pub(super) active: AtomicU32,
    latency: PeakEwma,
    /// The pool's age in milliseconds, plus one, when it last joined or came back. Zero if it never has.
    warming_since: AtomicU64,
    up: AtomicBool,
    ejected: AtomicBool,
    draining: AtomicBool,
    wrong_time: AtomicBool,
    has_failures: AtomicBool,
    health: Mutex<Health>,
    clock: Mutex<Clock>,
    went_down: Notify,
}

#[derive(Default)]
pub struct UpstreamCounters {
    /// Connections, requests, queries and flows given to this upstream.
    pub picks: Counter,
    /// TCP connections opened to it for traffic.
    pub connections: Counter,
    pub failures: Counter,
    /// Kiss codes that it has sent to NTP clients.
    pub kisses: Counter,
}

/// What every generation of one pool shares.
pub(super) struct PoolState {
    /// For the log. An unnamed pool is renamed with its listener.
    pub name: ArcSwap<Name>,
    /// Counts picks on all workers, so that the pool as a whole takes turns.
    pub turn: AtomicU64,
    /// Counts the times that an upstream changed its state.
    pub revision: AtomicU64,
    /// Whether latencies are wanted.
    pub is_timed: AtomicBool,
    pub retries: PerWorker<RetryBudget>,
    pub ejecting: Mutex<()>,
    born: Instant,
}

impl PoolState {
    pub fn new(name: &Name, workers: NonZeroUsize) -> Self {
        Self {
            name: ArcSwap::from_pointee(name.clone()),
            turn: AtomicU64::new(0),
            revision: AtomicU64::new(0),
            is_timed: AtomicBool::new(false),
            retries: PerWorker::new(workers),
            ejecting: Mutex::default(),
            born: Instant::now(),
        }
    }
}

impl Upstream {
    pub const DRAIN_REASON: &str = "the config says `drain`";

    pub(super) fn new(address: Endpoint, pool: Arc<PoolState>, workers: NonZeroUsize) -> Self {
        Self {
            address,
            counters: PerWorker::new(workers),
            pool,
            active: AtomicU32::new(0),
            latency: PeakEwma::default(),
            warming_since: AtomicU64::new(0),
            up: AtomicBool::new(true),
            ejected: AtomicBool::new(false),
            draining: AtomicBool::new(false),
            wrong_time: AtomicBool::new(false),
            has_failures: AtomicBool::new(false),
            clock: Mutex::default(),
            health: Mutex::default(),
            went_down: Notify::new(),
        }
    }

    pub fn is_up(&self) -> bool {
        self.up.load(Ordering::Relaxed)
    }

    pub(super) fn is_ejected(&self) -> bool {
        self.ejected.load(Ordering::Relaxed)
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::Relaxed)
    }

    pub(super) fn set_draining(&self, draining: bool) {
        if self.draining.swap(draining, Ordering::Relaxed) == draining {
            return;
        }
        self.pool.revision.fetch_add(1, Ordering::Release);
        let (pool, upstream) = (self.pool.name.load(), &self.address);
        if draining {
            tracing::info!(%pool, %upstream, reason = Self::DRAIN_REASON, "upstream is draining");
        } else {
            self.start_warming();
            tracing::info!(%pool, %upstream, reason = "the config no longer says `drain`", "upstream has stopped draining");
        }
    }

    /// The connections, requests, flows and queries that it is busy with.
    pub fn active(&self) -> u32 {
        self.active.load(Ordering::Relaxed)
    }

    /// In seconds.
    pub(super) fn latency(&self) -> f32 {
        self.latency.seconds(self.pool.born.elapsed())
    }

    pub(super) fn report_latency(&self, latency: impl FnOnce() -> Duration) {
        if self.pool.is_timed.load(Ordering::Relaxed) {
            self.latency.observe(latency(), self.pool.born.elapsed());
        }
    }

    pub(super) fn start_warming(&self) {
        let age = u64::try_from(self.pool.born.elapsed().as_millis()).unwrap_or(0);
        self.warming_since.store(age + 1, Ordering::Relaxed);
    }

    /// The part of its share that it gets now, if slow start takes `period`.
    pub(super) fn warmth(&self, period: Duration) -> f32 {
        let Some(since) = self.warming_since.load(Ordering::Relaxed).checked_sub(1) else {
            return 1.0;
        };
        self.pool
            .born
            .elapsed()
            .saturating_sub(Duration::from_millis(since))
            .div_duration_f32(period)
    }

    pub(super) fn has_wrong_time(&self) -> bool {
        self.wrong_time.load(Ordering::Relaxed)
    }

    pub fn clock(&self) -> Clock {
        *self.clock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_clock(&self, clock: Clock) {
        *self.clock.lock().unwrap_or_else(PoisonError::into_inner) = clock;
    }

    /// Why it is down, or `None` if it is up.
    pub fn reason(&self) -> Option<String> {
        self.health().reason().map(str::to_owned)
    }

    pub fn report_success(&self) {
        if self.has_failures.load(Ordering::Relaxed) {
            self.update("", Health::handle_success);
        }
    }

    pub(super) fn count_failure(&self, cause: &dyn fmt::Display) {
        self.counters.local().failures.add(1);
        self.report_latency(|| FAILURE_LATENCY);
        tracing::debug!(pool = %self.pool.name.load(), upstream = %self.address, "{cause}");
    }

    pub(super) fn report_failure(
        &self,
        fault: Fault,
        cause: &dyn fmt::Display,
        policy: &Passive,
        may_eject: impl FnOnce() -> bool,
    ) {
        self.update("", |health| {
            health.handle_failure(Instant::now(), fault, cause, policy, may_eject)
        });
    }

    pub fn report_check(&self, verdict: Verdict, thresholds: Thresholds) {
        self.update("its checks pass", |health| health.handle_check(verdict, thresholds));
    }

    pub fn report_checks_ended(&self) {
        self.update("its checks are turned off", Health::handle_checks_ended);
    }

    /// Ends each ejection when its time is up. Never returns.
    pub async fn time_ejections(&self) {
        loop {
            let deadline = self.health().deadline();
            match deadline {
                // Checks may end this ejection early, and a shorter one may follow.
                Some(deadline) => {
                    drop(tokio::time::timeout_at(deadline.into(), self.went_down.notified()).await)
                }
                None => self.went_down.notified().await,
            }
            self.update("its ejection has ended", |health| health.handle_time(Instant::now()));
        }
    }

    /// `cure` is the reason to give if the change brings it up.
    fn update(&self, cure: &str, change: impl FnOnce(&mut Health)) {
        let mut health = self.health();
        change(&mut health);
        self.has_failures.store(health.has_failures(), Ordering::Relaxed);
        self.ejected.store(health.is_only_ejected(), Ordering::Relaxed);
        let up = health.reason().is_none();
        let wrong_time = health.has_wrong_time();
        if (
            self.up.swap(up, Ordering::Relaxed),
            self.wrong_time.swap(wrong_time, Ordering::Relaxed),
        ) == (up, wrong_time)
        {
            return;
        }
        if up {
            self.start_warming();
        }
        self.pool.revision.fetch_add(1, Ordering::Release);
        let reason = health.reason().map(str::to_owned);
        drop(health);

        let (pool, upstream) = (self.pool.name.load(), &self.address);
        if let Some(reason) = reason {
            self.went_down.notify_one();
            tracing::warn!(%pool, %upstream, reason, "upstream is down");
        } else {
            tracing::info!(%pool, %upstream, reason = cure, "upstream is up");
        }
    }

    fn health(&self) -> MutexGuard<'_, Health> {
        self.health.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Failing fast must not look like being fast.
const FAILURE_LATENCY: Duration = Duration::from_secs(1);
