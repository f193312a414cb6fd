//! The state that all generations of one pool share, so that it survives reloads.

use std::{
    collections::HashSet,
    num::NonZeroUsize,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Instant,
};

use arc_swap::ArcSwap;

use super::{UpstreamSelector, retry_budget::RetryBudget};
use crate::{
    config::Name,
    observe::{Histogram, PerWorker},
};

pub(super) struct PoolState {
    /// The name to log. It can change, because an inline pool is named after its listener.
    pub name: ArcSwap<Name>,
    /// The round-robin position. All workers share it, so the order holds for the pool as a whole.
    pub turn: AtomicU64,
    /// Increases whenever an upstream changes state. A cached healthy set is valid for one
    /// revision.
    pub revision: AtomicU64,
    /// Is called after each such change.
    pub on_change: OnceLock<Box<dyn Fn() + Send + Sync>>,
    /// Whether the pool balances by `least-latency`. Other methods skip the latency estimates.
    pub tracks_latency: AtomicBool,
    /// The pool's `close_on_down`, as the latest generation has it.
    pub closes_on_down: AtomicBool,
    /// Whether an earlier generation has had upstreams, and a check result for each of them.
    pub has_been_checked: AtomicBool,
    pub retries: PerWorker<RetryBudget>,
    /// Held while an ejection is decided, so that two workers cannot together exceed `max_ejected`.
    pub ejection_lock: Mutex<()>,
    pub latencies: PerWorker<Histogram>,
    /// The origin of the times that slow start and the latency estimates store in atomics.
    pub created_at: Instant,
    /// The upstreams that an operator has drained through the admin API.
    pub drain_overrides: Mutex<HashSet<UpstreamSelector>>,
}

impl PoolState {
    pub fn new(name: &Name, workers: NonZeroUsize) -> Self {
        Self {
            name: ArcSwap::from_pointee(name.clone()),
            turn: AtomicU64::new(0),
            revision: AtomicU64::new(0),
            on_change: OnceLock::new(),
            tracks_latency: AtomicBool::new(false),
            closes_on_down: AtomicBool::new(false),
            has_been_checked: AtomicBool::new(false),
            retries: PerWorker::new(workers),
            ejection_lock: Mutex::default(),
            latencies: PerWorker::new(workers),
            created_at: Instant::now(),
            drain_overrides: Mutex::default(),
        }
    }

    /// Makes the next pick rebuild the healthy set.
    pub fn invalidate_healthy_set(&self) {
        self.revision.fetch_add(1, Ordering::Release);
        if let Some(on_change) = self.on_change.get() {
            on_change();
        }
    }
}
