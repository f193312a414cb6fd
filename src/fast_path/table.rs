//! The table by which the program picks an upstream for a DNS or NTP request.

use std::sync::{Arc, Mutex, Weak};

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
    /// The pool that had this schedule when the table was last updated, and the generation then.
    pool: Weak<Pool>,
    generation: Generation,
}

impl BalancingTable {
    pub fn new(slot: Slot) -> Self {
        Self { slot, contents: Mutex::new(None) }
    }

    /// Returns `None` if the table is out of date, or if no upstream is up.
    pub fn contents(&self, pool: &Arc<Pool>, generation: Generation) -> Option<Contents> {
        let contents = lock(&self.contents).clone()?;
        let is_current =
            contents.generation == generation && contents.pool.as_ptr() == Arc::as_ptr(pool);
        is_current.then_some(contents)
    }

    /// Makes the table match `pool`. This can take a tenth of a second, so workers do not call it.
    pub fn update(&self, path: &FastPath, pool: &Arc<Pool>, generation: Generation) {
        // Leases of this generation may be using the table.
        if lock(&self.contents).as_ref().is_some_and(|old| old.generation == generation) {
            return;
        }
        let Some(schedule) = pool.schedule() else { return };
        let old = lock(&self.contents).take();
        let cycle_length = match old {
            Some(old) if old.schedule == schedule => Some(old.cycle_length),
            _ => self.write(path, &schedule),
        };
        let pool = Arc::downgrade(pool);
        *lock(&self.contents) =
            cycle_length.map(|cycle_length| Contents { schedule, cycle_length, pool, generation });
    }

    /// Writes the table into its map, and returns its [`Contents::cycle_length`].
    fn write(&self, path: &FastPath, schedule: &Schedule) -> Option<u32> {
        let picks = schedule.table();
        let mut table = bytemuck::zeroed_box::<Table>();
        table.get_mut(..picks.len())?.copy_from_slice(&picks);
        path.tables.insert(&self.slot.index, &table).ok()?;
        if schedule.is_round_robin() { picks.len().try_into().ok() } else { Some(0) }
    }
}
