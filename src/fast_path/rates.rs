//! The memory of a `rate_limit` that both the program and the workers charge.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{FastPath, slots::Slot};
use crate::{
    limits::{RateTable, SharedEntries},
    sys::SharedMemory,
};

/// One listener's part of the map `rates`. If listeners shared entries, a flood on one could evict
/// the clients of another.
struct RateMemory {
    memory: Arc<SharedMemory>,
    slot: Slot,
}

impl FastPath {
    /// Returns an empty table that the program can charge too, or `None` if all are in use.
    pub fn rate_table(&self) -> Option<RateTable> {
        let memory = RateMemory { memory: self.rates.clone(), slot: self.free_rate_tables.take()? };
        memory.entries().iter().for_each(|entry| entry.store(0, Relaxed));
        Some(RateTable::shared(Box::new(memory), self.epoch))
    }
}

impl SharedEntries for RateMemory {
    fn entries(&self) -> &[AtomicU64] {
        let start = self.slot.index as usize * <RateTable>::ENTRIES;
        &self.memory.words()[start..][..<RateTable>::ENTRIES]
    }

    fn index(&self) -> u32 {
        self.slot.index
    }
}
