//! Allocates the indices of a BPF array.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use super::lock;

/// The free indices. The one that has been free longest is used first, so that no packet which is
/// still being processed sees the new contents.
pub struct Slots(Mutex<VecDeque<u32>>);

/// An index that is in use until this is dropped.
pub struct Slot {
    pub index: u32,
    slots: Arc<Slots>,
}

impl Slots {
    pub fn new(count: u32) -> Arc<Self> {
        Arc::new(Self(Mutex::new((0..count).collect())))
    }

    pub fn take(self: &Arc<Self>) -> Option<Slot> {
        let index = lock(&self.0).pop_front()?;
        Some(Slot { index, slots: self.clone() })
    }

    pub fn free(&self) -> usize {
        lock(&self.0).len()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.slots.0).push_back(self.index);
    }
}
