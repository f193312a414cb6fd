//! Notices a worker that has stopped running its event loop, which fails `/healthz`.
//!
//! The control thread counts its own ticks since each worker's last heartbeat, and not the time. So
//! a pause of the whole process, as in a debugger or a migrating VM, does not look like a hang.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use crate::session::log_suppressed_counts;

pub struct Watchdog {
    /// For each worker, the control thread's ticks since its last heartbeat.
    missed: Box<[AtomicU32]>,
}

impl Watchdog {
    pub fn new(workers: usize) -> Self {
        Self { missed: (0..workers).map(|_| AtomicU32::new(0)).collect() }
    }

    /// Returns a sentence about the first worker that hangs, if one does.
    pub fn hung_worker(&self) -> Option<String> {
        let mut missed = self.missed.iter().map(|missed| missed.load(Relaxed)).enumerate();
        missed
            .find(|&(_, ticks)| ticks >= MAX_MISSED)
            .map(|(worker, ticks)| describe(worker, ticks))
    }

    /// Runs on the control thread, and never returns.
    pub async fn watch(self: Arc<Self>) {
        loop {
            tokio::time::sleep(TICK).await;
            for (worker, missed) in self.missed.iter().enumerate() {
                if missed.fetch_add(1, Relaxed) + 1 == MAX_MISSED {
                    tracing::error!("{}, so /healthz fails", describe(worker, MAX_MISSED));
                }
            }
        }
    }

    /// Runs on a worker, and never returns. It also logs the throttle's counts.
    pub async fn beat(self: Arc<Self>, worker: usize) {
        loop {
            if self.missed[worker].swap(0, Relaxed) >= MAX_MISSED {
                tracing::warn!("worker-{worker} has recovered");
            }
            log_suppressed_counts(Instant::now());
            tokio::time::sleep(TICK).await;
        }
    }
}

fn describe(worker: usize, ticks: u32) -> String {
    format!("worker-{worker} has not run its event loop for {ticks} seconds")
}

const TICK: Duration = Duration::from_secs(1);

/// A busy worker runs its timers many times a second. This leaves a wide margin for one that waits
/// for a CPU, because a failed liveness probe restarts the pod.
const MAX_MISSED: u32 = 8;
