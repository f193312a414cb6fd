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

use tokio::sync::Notify;

use super::health::{Health, Thresholds};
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
    has_failures: AtomicBool,
    health: Mutex<Health>,
    went_down: Notify,
}

#[derive(Default)]
pub struct UpstreamCounters {
    /// Connections, requests and flows given to this upstream.
    pub picks: Counter,
    /// TCP connections opened to it for traffic.
    pub connections: Counter,
    pub failures: Counter,
}

/// What every generation of one pool shares.
pub(super) struct PoolState {
    pub name: Name,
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
            has_failures: AtomicBool::new(false),
            health: Mutex::default(),
            went_down: Notify::new(),
        }
    }

    pub fn is_up(&self) -> bool {
        self.up.load(Ordering::Relaxed)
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
        tracing::debug!(pool = %self.pool.name, upstream = %self.address, "{cause}");
        if self.is_up() {
            self.update(|health| health.handle_failure(Instant::now(), cause, policy));
        }
    }

    pub fn report_check(&self, result: Result<(), String>, thresholds: Thresholds) {
        self.update(|health| match result {
            Ok(()) => health.handle_check_passed(thresholds),
            Err(reason) => health.handle_check_failed(reason, thresholds),
        });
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
        if self.up.swap(up, Ordering::Relaxed) == up {
            return;
        }
        self.pool.revision.fetch_add(1, Ordering::Release);
        let reason = health.reason().map(str::to_owned);
        drop(health);

        let (pool, upstream) = (&self.pool.name, self.address);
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
