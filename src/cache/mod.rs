//! The response cache, which all workers share. It keeps responses in memory, in front of a
//! directory.
//!
//! - `policy` decides what may be stored, and for how long it is fresh, from what `headers` parses.
//! - `index` knows what is stored, and what to evict.
//! - `lock` lets one request fetch a response while others wait.
//! - `fill` stores a response as it streams.
//! - `disk` owns the directory, and `file` is the format of the files in it.

mod disk;
mod entry;
pub mod file;
mod fill;
mod headers;
mod index;
mod lock;
mod outdated;
pub mod policy;

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use disk::Disk;
use entry::Id;
pub use entry::{Content, Entry, Key, Metadata, UnixMillis};
pub use fill::{Fill, Pushed};
pub use index::Usage;
use index::{Found, SharedIndex, Version};
use lock::Fetches;
pub use lock::{Lock, Locking};

use crate::{
    config::CacheZone,
    observe::{Counter, PerWorker},
    runtime::BlockingPool,
    session::CacheStatus,
};

/// The caches of a config, by the bytes of their names.
pub type Caches = Arc<foldhash::HashMap<Vec<u8>, Arc<Cache>>>;

/// One `[cache.NAME]`. It survives reloads for as long as its directory stays the same.
pub struct Cache {
    index: SharedIndex,
    disk: Option<Arc<Disk>>,
    fetches: Fetches,
    /// The requests of each [`CacheStatus`].
    pub requests: PerWorker<[Counter; CacheStatus::ALL.len()]>,
}

/// The result of looking for a response, which also says where a new one belongs.
#[derive(Clone)]
pub struct Lookup {
    /// The stored response that suits the request. It may be stale.
    pub entry: Option<Arc<Entry>>,
    /// The first response under the key, if the request needs another variant than that.
    primary: Option<Arc<Entry>>,
    id: Id,
    version: Version,
}

/// Which responses a purge removes.
pub enum Purge {
    All,
    Key(Vec<u8>),
    Prefix(Vec<u8>),
}

impl Cache {
    /// Returns `previous` with the new limits if it has the same directory, and else a new cache.
    /// `base` is where a relative directory starts.
    pub fn reuse_or_new(
        previous: Option<&Arc<Self>>,
        zone: &CacheZone,
        base: &Path,
        workers: NonZeroUsize,
    ) -> Arc<Self> {
        let directory = Self::directory_of(zone, base);
        if let Some(cache) = previous.filter(|cache| cache.directory() == directory.as_deref()) {
            cache.index.lock().set_limits(zone);
            return cache.clone();
        }
        let index = SharedIndex::new(zone);
        Arc::new(Self {
            disk: directory.map(|directory| Disk::start(directory, index.clone())),
            index,
            fetches: Fetches::default(),
            requests: PerWorker::new(workers),
        })
    }

    pub fn directory_of(zone: &CacheZone, base: &Path) -> Option<PathBuf> {
        zone.directory.as_ref().map(|directory| base.join(directory.as_path()))
    }

    pub fn directory(&self) -> Option<&Path> {
        self.disk.as_ref().map(|disk| disk.directory())
    }

    /// Leaves the directory to the other process of an upgrade. New responses then stay in memory.
    pub fn release_directory(&self) {
        if let Some(disk) = &self.disk {
            disk.release();
        }
    }

    /// Undoes [`Self::release_directory`].
    pub fn reclaim_directory(&self) {
        if let Some(disk) = &self.disk {
            disk.reclaim();
        }
    }

    pub fn usage(&self) -> Usage {
        self.index.lock().usage()
    }

    pub fn count(&self, status: CacheStatus) {
        self.requests.local()[status as usize].add(1);
    }

    /// Finds the response for `key`. `variant_of` returns the request's values for the header names
    /// of a `Vary`.
    pub async fn look_up(&self, key: &Key, variant_of: impl Fn(&[u8]) -> Vec<u8>) -> Lookup {
        let id = key.id();
        let (first, version) = self.get(id, key).await;
        let variant = match first.as_deref() {
            Some(Entry { metadata, .. }) if !metadata.vary.is_empty() => variant_of(&metadata.vary),
            _ => Vec::new(),
        };
        let Some(primary) = first.as_ref().filter(|entry| entry.metadata.variant != variant) else {
            return Lookup { entry: first, primary: None, id, version };
        };
        let id = key.variant_id(primary.metadata.generation, &variant);
        let (entry, version) = self.get(id, key).await;
        let entry = entry.filter(|entry| entry.metadata.variant == variant);
        Lookup { entry, primary: first, id, version }
    }

    async fn get(&self, id: Id, key: &Key) -> (Option<Arc<Entry>>, Version) {
        let (found, version) = self.index.lock().get(id, Instant::now());
        let entry = match (found, &self.disk) {
            (Found::InMemory(entry), _) => Some(entry),
            (Found::OnDisk, Some(disk)) => {
                let disk = disk.clone();
                let load = BlockingPool::Disk.run(move || disk.load(id, version));
                Box::pin(load).await.ok().flatten()
            }
            _ => None,
        };
        // Another key may have the same hash.
        (entry.filter(|entry| entry.metadata.key == *key), version)
    }

    /// Counts a request that has found nothing, and returns whether there have been `min_uses`.
    pub fn is_used_enough(&self, lookup: &Lookup, min_uses: u32) -> bool {
        min_uses <= 1 || self.index.lock().count_use(lookup.id) >= min_uses
    }

    /// Removes the responses for the text of `key`, in every variant and slice, and from every route.
    pub fn invalidate(&self, key: &Key) {
        self.index.lock().invalidate(key.id());
    }

    /// Removes the response that `lookup` has found, unless another has taken its place.
    pub fn remove(&self, lookup: &Lookup) {
        let mut index = self.index.lock();
        if index.is_current(lookup.id, lookup.version) {
            index.remove(lookup.id);
        }
    }

    /// Removes responses, and returns how many. A response that is being fetched meanwhile is not
    /// stored. For a prefix this reads every file, so it must not run on an event loop.
    pub fn purge(&self, purge: &Purge) -> usize {
        if let Some(disk) = &self.disk {
            disk.wait_for_scan();
        }
        let mut stored = self.index.lock().begin_purge();
        stored.retain(|(id, entry)| match (purge, entry) {
            (Purge::All, _) => true,
            (Purge::Key(text), _) => id.is_for(text),
            (Purge::Prefix(prefix), Some(entry)) => entry.metadata.key.text.starts_with(prefix),
            (Purge::Prefix(prefix), None) => {
                let key = self.disk.as_ref().and_then(|disk| disk.read_key(*id));
                key.is_none_or(|key| key.text.starts_with(prefix))
            }
        });
        for (id, _) in &stored {
            self.index.lock().remove(*id);
        }
        if let Some(disk) = &self.disk {
            while disk.remove_evicted() {}
        }
        stored.len()
    }
}

impl Lookup {
    /// Returns whether both lookups have led to the same variant of a response.
    pub fn is_for_same_response(&self, other: &Self) -> bool {
        self.id == other.id
    }

    /// Returns the id for a new response, and gives it the generation of its sibling variants.
    fn assign_id(&self, metadata: &mut Metadata) -> Id {
        let sibling = self.primary.as_ref().or(self.entry.as_ref());
        if let Some(sibling) = sibling.filter(|sibling| sibling.metadata.vary == metadata.vary) {
            metadata.generation = sibling.metadata.generation;
            return self.id;
        }
        metadata.generation = rand::random();
        metadata.key.id()
    }
}
