//! The one buffer that a worker reads streams into, so that a connection needs none of its own.

use std::cell::RefCell;

pub fn with<R>(work: impl FnOnce(&mut [u8]) -> R) -> R {
    thread_local! {
        static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; SIZE].into());
    }
    SCRATCH.with_borrow_mut(|scratch| work(scratch))
}

/// Also the most that a stalled direction of a relay holds in memory.
const SIZE: usize = 64 << 10;
