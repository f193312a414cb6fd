//! What is known about one address of one pool. Reloads keep it.

use std::{
    fmt,
    net::SocketAddr,
    num::NonZeroUsize,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Instant,
};

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use super::{
    Clock,
    health::{Health, Thresholds, Verdict},
};
use crate::{
    config::{Name, Passive},
    observe::{Counter, PerWorker},
};

/// The data path reads only atomics. The lock is taken when something fails or recovers.
pub struct Upstream {
    pub address: SocketAddr,
    pub counters: PerWorker<UpstreamCounters>,
    pool: Arc<PoolState>,
    up: AtomicBool,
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
    /// Counts the times that an upstream went up or down.
    pub revision: AtomicU64,
}

impl Upstream {
    pub(super) fn new(address: SocketAddr, pool: Arc<PoolState>, workers: NonZeroUsize) -> Self {
        Self {
            address,
            counters: PerWorker::new(workers),
            pool,
            up: AtomicBool::new(true),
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
            self.update(Health::handle_success);
        }
    }

    pub(super) fn report_failure(&self, cause: &dyn fmt::Display, policy: Passive) {
        self.counters.local().failures.add(1);
        tracing::debug!(pool = %self.pool.name.load(), upstream = %self.address, "{cause}");
        if self.is_up() {
            self.update(|health| health.handle_failure(Instant::now(), cause, policy));
        }
    }

    pub fn report_check(&self, verdict: Verdict, thresholds: Thresholds) {
        self.update(|health| health.handle_check(verdict, thresholds));
    }

    pub fn report_checks_ended(&self) {
        self.update(Health::handle_checks_ended);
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
            self.update(|health| health.handle_time(Instant::now()));
        }
    }

    fn update(&self, change: impl FnOnce(&mut Health)) {
        let mut health = self.health();
        change(&mut health);
        self.has_failures.store(health.has_failures(), Ordering::Relaxed);
        let up = health.reason().is_none();
        let wrong_time = health.has_wrong_time();
        if (
            self.up.swap(up, Ordering::Relaxed),
            self.wrong_time.swap(wrong_time, Ordering::Relaxed),
        ) == (up, wrong_time)
        {
            return;
        }
        self.pool.revision.fetch_add(1, Ordering::Release);
        let reason = health.reason().map(str::to_owned);
        drop(health);

        let (pool, upstream) = (self.pool.name.load(), self.address);
        if let Some(reason) = reason {
            self.went_down.notify_one();
            tracing::warn!(%pool, %upstream, reason, "upstream is down");
        } else {
            tracing::info!(%pool, %upstream, "upstream is up");
        }
    }

    fn health(&self) -> MutexGuard<'_, Health> {
        self.health.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
