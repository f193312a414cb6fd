//! The table by which the program picks an upstream for a DNS or NTP request.

use std::sync::Mutex;

use super::{FastPath, Generation, layout::Table, lock, slots::Slot};
use crate::upstream::{Pool, Schedule};

/// One listener's table. It survives reloads, because a table of hashes is slow to compute.
pub struct BalancingTable {
    pub slot: Slot,
    contents: Mutex<Option<Contents>>,
}

#[derive(Clone)]
pub struct Contents {
    pub schedule: Schedule,
    /// The length of the round-robin cycle, or zero for a table of hashes.
    pub cycle_length: u32,
    /// The latest generation in which the pool had this schedule.
    generation: Generation,
}

impl BalancingTable {
    pub fn new(slot: Slot) -> Self {
        Self { slot, contents: Mutex::new(None) }
    }

    /// Returns `None` if the table is out of date, or if no upstream is up.
    pub fn contents(&self, generation: Generation) -> Option<Contents> {
        lock(&self.contents).as_ref().filter(|contents| contents.generation == generation).cloned()
    }

    /// Makes the table match `pool`. This can take a tenth of a second, so workers do not call it.
    pub fn update(&self, path: &FastPath, pool: &Pool, generation: Generation) {
        // Leases of this generation may be using the table.
        if self.contents(generation).is_some() {
            return;
        }
        let Some(schedule) = pool.schedule() else { return };
        let old = lock(&self.contents).take();
        let contents = match old {
            Some(old) if old.schedule == schedule => Some(Contents { generation, ..old }),
            _ => self.write(path, schedule, generation),
        };
        *lock(&self.contents) = contents;
    }

    fn write(
        &self,
        path: &FastPath,
        schedule: Schedule,
        generation: Generation,
    ) -> Option<Contents> {
        let picks = schedule.table();
        let mut table = bytemuck::zeroed_box::<Table>();
        table.get_mut(..picks.len())?.copy_from_slice(&picks);
        path.tables.insert(&self.slot.index, &table).ok()?;
        let cycle_length =
            if schedule.is_round_robin() { picks.len().try_into().ok()? } else { 0 };
        Some(Contents { schedule, cycle_length, generation })
    }
}
