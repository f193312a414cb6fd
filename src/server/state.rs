//! The part of a server's state that any thread may read. The status, the metrics and the admin
//! listener are built on it.

use std::{
    num::NonZeroUsize,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::SystemTime,
};

use arc_swap::{ArcSwap, ArcSwapOption};
use tokio::runtime::RuntimeMetrics;

use super::{
    events::Reloads,
    metrics,
    snapshot::Snapshot,
    status::{ConfigStatus, Status},
    tails::Tails,
    watchdog::Watchdog,
};
use crate::{
    config::{ListenAddress, Name},
    loader::{LoadedConfig, Token},
    observe::{Counter, SpanQueue},
};

pub struct State {
    /// The compiled config that is being served.
    pub(super) snapshot: Arc<ArcSwap<Snapshot>>,
    /// The bearer token from `admin.token_file`.
    pub(super) token: ArcSwapOption<Token>,
    /// The lines that any access log has dropped.
    pub(super) dropped_lines: Arc<Counter>,
    /// How many reloads were rejected.
    pub(super) rejections: AtomicU64,
    pub(super) started: SystemTime,
    /// The tokio metrics of the workers and the control thread.
    pub(super) event_loops: OnceLock<Vec<RuntimeMetrics>>,
    pub(super) watchdog: Arc<Watchdog>,
    pub(super) tails: Arc<Tails>,
    pub(super) spans: Arc<SpanQueue>,
    reloads: Mutex<Reloads>,
    config: Mutex<ConfigStatus>,
    draining: AtomicBool,
}

impl State {
    pub(super) fn new(workers: NonZeroUsize) -> Self {
        Self {
            snapshot: Arc::default(),
            token: ArcSwapOption::empty(),
            dropped_lines: Arc::default(),
            rejections: AtomicU64::new(0),
            started: SystemTime::now(),
            event_loops: OnceLock::new(),
            watchdog: Arc::new(Watchdog::new(workers.get())),
            tails: Arc::default(),
            spans: Arc::default(),
            reloads: Mutex::default(),
            config: Mutex::default(),
            draining: AtomicBool::new(false),
        }
    }

    pub fn status(&self) -> Status {
        Status::of(self)
    }

    /// Returns the metrics in Prometheus's text format.
    pub fn metrics(self: &Arc<Self>) -> prometheus::Result<String> {
        metrics::render(self)
    }

    /// Returns each listener's name and first address, in the order of the config.
    pub fn addresses(&self) -> Vec<(String, ListenAddress)> {
        let snapshot = self.snapshot.load();
        snapshot
            .listeners
            .iter()
            .map(|listener| {
                (listener.name.to_string(), listener.config.listen.first().first.clone())
            })
            .collect()
    }

    /// Records that a new config was rejected, and why.
    pub fn record_rejected_config(&self, error: String) {
        let mut config = self.config();
        self.rejections.fetch_add(1, Relaxed);
        self.reloads().record(config.generation, Some(&error));
        config.error = Some(error);
    }

    /// Clears the error of a rejected config. Call this when the source holds the running config
    /// again.
    pub fn clear_config_error(&self) {
        let mut config = self.config();
        if config.error.take().is_some() {
            let generation = config.generation;
            drop(config);
            self.reloads().record(generation, None);
        }
    }

    /// Records that every worker now serves `loaded`, and advances the generation.
    pub(super) fn record_applied_config(&self, loaded: &LoadedConfig, needs_restart: Vec<String>) {
        self.token.store(loaded.token.clone().map(Arc::new));
        let generation = self.config().generation + 1;
        *self.config() = ConfigStatus {
            generation,
            sha256: loaded.sha256.clone(),
            upstream_lists: loaded.upstream_list_hashes(),
            error: None,
            needs_restart,
        };
        if generation > 1 {
            self.reloads().record(generation, None);
        }
        tracing::info!(generation, "config applied");
    }

    pub(super) fn record_upstream_lists(&self, loaded: &LoadedConfig) {
        self.config().upstream_lists = loaded.upstream_list_hashes();
    }

    pub(super) fn config(&self) -> MutexGuard<'_, ConfigStatus> {
        self.config.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn reloads(&self) -> MutexGuard<'_, Reloads> {
        self.reloads.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the readiness check fail from now on.
    pub(super) fn begin_draining(&self) {
        self.draining.store(true, Relaxed);
    }

    /// Returns a pool whose mandatory first checks hold up readiness, if there is one.
    pub(super) fn unchecked_pool(&self) -> Option<Name> {
        let snapshot = self.snapshot.load();
        let pool = snapshot.pools.values().find(|pool| pool.blocks_readiness())?;
        Some(pool.name().clone())
    }

    pub(super) fn is_draining(&self) -> bool {
        self.draining.load(Relaxed)
    }
}
