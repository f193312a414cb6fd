//! Records when the soak disrupts something, so that a client can tell whether a failure is one
//! that the manual allows.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::farm::SIZE;

#[derive(Default)]
pub struct Disruptions {
    /// For each upstream, from just before a kill until the balancer's checks have noticed it.
    pub deaths: [Disruption; SIZE],
    /// For each upstream, from just before any fault until the upstream is up again.
    pub faults: [Disruption; SIZE],
    /// From just before USR2 until the old process has exited.
    pub upgrade: Disruption,
    pub full_disk: Disruption,
}

/// A counter that is odd while the disruption lasts.
#[derive(Default)]
pub struct Disruption(AtomicU64);

/// The counters at the start of some work. Its methods return whether a disruption has been under
/// way at any time since then.
#[derive(Clone, Copy)]
pub struct Snapshot<'a> {
    now: &'a Disruptions,
    deaths: [u64; SIZE],
    faults: [u64; SIZE],
    upgrade: u64,
    full_disk: u64,
}

impl Disruptions {
    pub fn snapshot(&self) -> Snapshot<'_> {
        Snapshot {
            now: self,
            deaths: self.deaths.each_ref().map(Disruption::count),
            faults: self.faults.each_ref().map(Disruption::count),
            upgrade: self.upgrade.count(),
            full_disk: self.full_disk.count(),
        }
    }
}

impl Disruption {
    /// Records that the disruption lasts for as long as `work` runs.
    pub fn during(&self, work: impl FnOnce()) {
        self.0.fetch_add(1, SeqCst);
        work();
        self.0.fetch_add(1, SeqCst);
    }

    fn count(&self) -> u64 {
        self.0.load(SeqCst)
    }

    fn has_occurred_since(&self, count: u64) -> bool {
        count % 2 == 1 || self.count() != count
    }
}

impl Snapshot<'_> {
    /// With `None`, for work whose upstream is unknown, any death counts.
    pub fn has_died(&self, upstream: Option<usize>) -> bool {
        let has_died = |index: usize| self.now.deaths[index].has_occurred_since(self.deaths[index]);
        upstream.map_or_else(|| (0..SIZE).any(has_died), has_died)
    }

    pub fn has_had_fault(&self, upstream: usize) -> bool {
        self.now.faults[upstream].has_occurred_since(self.faults[upstream])
    }

    pub fn has_upgraded(&self) -> bool {
        self.now.upgrade.has_occurred_since(self.upgrade)
    }

    pub fn has_disk_been_full(&self) -> bool {
        self.now.full_disk.has_occurred_since(self.full_disk)
    }
}
