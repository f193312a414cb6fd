//! Numbers that each worker keeps on cache lines of its own. They are summed when someone asks.

use std::{
    cell::Cell,
    num::NonZeroUsize,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// One `T` for each worker.
pub struct PerWorker<T>(Box<[Padded<T>]>);

#[derive(Default)]
#[repr(align(64))]
struct Padded<T>(T);

impl<T: Default> PerWorker<T> {
    pub fn new(workers: NonZeroUsize) -> Self {
        Self((0..workers.get().min(MAX_SHARDS)).map(|_| Padded::default()).collect())
    }

    /// The calling worker's share.
    pub fn local(&self) -> &T {
        &self.0.get(SHARD.get()).unwrap_or(&self.0[0]).0
    }

    pub fn sum(&self, read: impl Fn(&T) -> u64) -> u64 {
        self.0.iter().map(|shard| read(&shard.0)).sum()
    }
}

/// Makes the calling thread count as worker number `worker`.
pub fn claim_shard(worker: usize) {
    SHARD.set(worker % MAX_SHARDS);
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// How many things there are now. The worker that raises it is the one that lowers it.
#[derive(Default)]
pub struct Gauge(AtomicU64);

impl Gauge {
    pub fn raise(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn lower(&self) {
        self.0.fetch_sub(1, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

thread_local! {
    static SHARD: Cell<usize> = const { Cell::new(0) };
}

/// Beyond this, workers share: 10,000 upstreams then cost 10 MB of counters on any machine.
const MAX_SHARDS: usize = 16;
