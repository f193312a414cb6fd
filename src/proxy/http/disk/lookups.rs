//! Examines a path once for all the requests that a worker has ready at the same time.
//!
//! A request uses only a result that was obtained after it asked. So it sees every earlier change
//! to the file, just as if it had looked for itself.

use std::cell::{Cell, RefCell};

use foldhash::HashMap;
use rustix::{
    fs::{AtFlags, OFlags, StatxFlags, statx},
    io::Errno,
};

use super::{open::FileInfo, path::RootedPath};
use crate::runtime::yield_to_ready_tasks;

#[derive(Default)]
pub struct Lookups {
    /// How many times the file system has been asked.
    count: Cell<u64>,
    latest: RefCell<HashMap<RootedPath, Lookup>>,
}

#[derive(Clone, Copy)]
struct Lookup {
    /// The value of `count` after this lookup.
    number: u64,
    result: Result<FileInfo, Errno>,
}

impl Lookups {
    /// Examines a file without waiting for the disk. Fails if the kernel has not cached all of its
    /// path, or is older than Linux 5.12.
    pub async fn examine_cached(&self, path: &RootedPath) -> Result<FileInfo, Errno> {
        let count_when_asked = self.count.get();
        yield_to_ready_tasks().await;
        let mut latest = self.latest.borrow_mut();
        if let Some(lookup) = latest.get_mut(path) {
            if lookup.number <= count_when_asked {
                *lookup = self.look_up(path);
            }
            return lookup.result;
        }
        if latest.len() >= MAX_PATHS {
            latest.clear();
        }
        let lookup = self.look_up(path);
        latest.insert(path.clone(), lookup);
        lookup.result
    }

    fn look_up(&self, path: &RootedPath) -> Lookup {
        self.count.update(|count| count + 1);
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let file = path.open_cached(OFlags::PATH);
        let status = file.and_then(|file| statx(file, c"", flags, StatxFlags::BASIC_STATS));
        Lookup { number: self.count.get(), result: status.map(Into::into) }
    }
}

/// A result is of use only to the requests that are ready together, so few have to be remembered.
const MAX_PATHS: usize = 64;
