//! Knows which responses are in memory and which are on disk, and evicts those that have gone
//! unused the longest. No I/O.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Instant, SystemTime},
};

use hashlink::LinkedHashMap;

use super::{
    entry::{Entry, Id},
    outdated::OutdatedKeys,
};
use crate::{
    config::{CacheZone, ResponseBuffers, Size},
    limits::BufferQuotas,
};

#[derive(Clone)]
pub(super) struct SharedIndex(Arc<Mutex<Index>>);

#[derive(Default)]
pub(super) struct Index {
    pub zone: CacheZone,
    /// The quotas for responses that are still being stored. They are equal to the cache's size.
    pub fill_quotas: BufferQuotas,
    /// Whether the directory may have files that are not listed here yet.
    is_scanning: bool,
    /// The keys whose unlisted files are not served. The scan removes those files.
    outdated: OutdatedKeys,
    /// In each table, the entry that was used last is at the back.
    memory: Tier<Arc<Entry>>,
    disk: Tier<CheckedAt>,
    /// How often the responses that are not stored yet have been asked for.
    uses: LinkedHashMap<Id, u32>,
    /// The files that are to be removed. Together with `disk`, this has at most `max_entries` plus
    /// [`MAX_BACKLOG`] files.
    evicted: VecDeque<Id>,
    latest: Version,
    /// The number of invalidations for each [`Id::bucket`]. A collision is harmless: at worst, a
    /// response that is being fetched for another key is not stored.
    invalidations: foldhash::HashMap<u16, u64>,
}

/// Tells whether what is stored under an id has changed, and whether there has been a purge or an
/// invalidation.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Version {
    /// It is 0 if nothing is stored, or if the response is from an earlier run.
    serial: u64,
    /// The number of purges. In the version of an id, it includes the invalidations of its bucket.
    removals: u64,
}

/// The modification time that a file had when its body was last known to be intact.
pub(super) type CheckedAt = Option<SystemTime>;

pub(super) enum Found {
    InMemory(Arc<Entry>),
    OnDisk,
    Nowhere,
}

/// How much a cache holds, in memory and on disk.
pub struct Usage {
    pub entries: [u64; 2],
    pub bytes: [u64; 2],
}

struct Tier<T> {
    slots: LinkedHashMap<Id, Slot<T>>,
    /// The keys of `slots` in order, which keeps the responses for one URL together.
    ids: BTreeSet<Id>,
    size: u64,
}

struct Slot<T> {
    value: T,
    size: u64,
    serial: u64,
    last_used: Instant,
}

impl SharedIndex {
    pub fn new(zone: &CacheZone) -> Self {
        let mut index = Index { is_scanning: zone.directory.is_some(), ..Index::default() };
        index.set_limits(zone);
        Self(Arc::new(Mutex::new(index)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Index> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Index {
    pub fn set_limits(&mut self, zone: &CacheZone) {
        self.zone = zone.clone();
        let limits = ResponseBuffers { memory: Size(zone.memory()), disk: Size(zone.disk()) };
        self.fill_quotas = self.fill_quotas.reloaded(limits);
        self.evict(0);
    }

    pub fn is_scanning(&self) -> bool {
        self.is_scanning
    }

    pub fn begin_scan(&mut self) {
        self.is_scanning = true;
    }

    pub fn end_scan(&mut self) {
        self.is_scanning = false;
        self.outdated = OutdatedKeys::default();
    }

    pub fn usage(&self) -> Usage {
        Usage {
            entries: [self.memory.slots.len() as u64, self.disk.slots.len() as u64],
            bytes: [self.memory.size, self.disk.size],
        }
    }

    /// Returns where a response is, and counts that as a use.
    pub fn get(&mut self, id: Id, now: Instant) -> (Found, Version) {
        self.remove_inactive(now);
        let on_disk = self.disk.touch(id, now).map(|slot| slot.serial);
        let in_memory = self.memory.touch(id, now).map(|slot| (slot.value.clone(), slot.serial));
        let (found, serial) = match (in_memory, on_disk) {
            (Some((entry, serial)), _) => (Found::InMemory(entry), serial),
            (None, Some(serial)) => (Found::OnDisk, serial),
            (None, None) if self.is_scanning && !self.outdated.contains(id) => (Found::OnDisk, 0),
            (None, None) => (Found::Nowhere, 0),
        };
        (found, Version { serial, ..self.latest_for(id) })
    }

    /// Returns whether the entry `id` is unchanged since `version`.
    pub fn is_current(&self, id: Id, version: Version) -> bool {
        let in_memory = self.memory.slots.get(&id).map(|slot| slot.serial);
        let serial = in_memory.or_else(|| Some(self.disk.slots.get(&id)?.serial));
        version == Version { serial: serial.unwrap_or(0), ..self.latest_for(id) }
    }

    /// Removes what `id` has, and returns the version for its successor. Returns `None` if there
    /// has been a purge or an invalidation since `looked_up`, which the new response might predate.
    pub fn replace(&mut self, id: Id, looked_up: Version) -> Option<Version> {
        if looked_up.removals != self.latest_for(id).removals {
            return None;
        }
        self.remove(id);
        self.latest.serial += 1;
        Some(self.latest_for(id))
    }

    /// Removes every response whose key has the same text as that of `id`, and stops those that are
    /// being fetched from being stored.
    pub fn invalidate(&mut self, id: Id) {
        *self.invalidations.entry(id.bucket()).or_default() += 1;
        if self.is_scanning {
            self.outdated.insert(id);
        }
        let tiers = [&self.memory.ids, &self.disk.ids];
        let stored = tiers.into_iter().flat_map(|ids| ids.range(id.with_same_text()));
        // An unlisted file of `id` itself is removed without waiting for the scan to reach it.
        for stored in stored.copied().chain([id]).collect::<Vec<_>>() {
            self.remove(stored);
        }
    }

    fn latest_for(&self, id: Id) -> Version {
        let invalidations = self.invalidations.get(&id.bucket()).copied().unwrap_or(0);
        Version { removals: self.latest.removals + invalidations, ..self.latest }
    }

    pub fn insert_in_memory(&mut self, id: Id, entry: Arc<Entry>, version: Version, now: Instant) {
        let size = entry.memory_size();
        self.memory.insert(id, Slot { value: entry, size, serial: version.serial, last_used: now });
        self.evict(0);
    }

    pub fn insert_on_disk(
        &mut self,
        id: Id,
        size: u64,
        checked_at: CheckedAt,
        version: Version,
        now: Instant,
    ) {
        let size = size.next_multiple_of(BLOCK_SIZE);
        let slot = Slot { value: checked_at, size, serial: version.serial, last_used: now };
        self.disk.insert(id, slot);
        self.evict(0);
    }

    /// Lists a file from an earlier run, or evicts it if it has been replaced or invalidated since.
    pub fn insert_scanned(&mut self, id: Id, size: u64, now: Instant) {
        // The scan empties `evicted` before each file, so this search is short.
        if self.has_file(id) || self.evicted.contains(&id) {
            return;
        }
        let is_replaced = self.memory.slots.get(&id).is_some_and(|slot| slot.serial != 0);
        if is_replaced || self.outdated.contains(id) {
            self.evicted.push_back(id);
        } else {
            self.insert_on_disk(id, size, None, Version::default(), now);
        }
    }

    pub fn has_file(&self, id: Id) -> bool {
        self.disk.slots.contains_key(&id)
    }

    pub fn checked_at(&mut self, id: Id) -> Option<&mut CheckedAt> {
        Some(&mut self.disk.slots.get_mut(&id)?.value)
    }

    pub fn count_use(&mut self, id: Id) -> u32 {
        let uses = self.uses.remove(&id).unwrap_or(0).saturating_add(1);
        self.uses.insert(id, uses);
        if self.uses.len() > self.zone.max_entries() {
            self.uses.pop_front();
        }
        uses
    }

    pub fn remove(&mut self, id: Id) {
        self.memory.remove(id);
        self.uses.remove(&id);
        // During the scan of the directory, `id` may have a file that is not listed yet.
        let was_listed = self.disk.remove(id);
        if was_listed || (self.is_scanning && !self.is_backlog_full()) {
            self.evicted.push_back(id);
        } else if self.is_scanning {
            self.outdated.insert(id);
        }
    }

    /// Stops the responses that are being fetched from being stored. Returns all that are stored,
    /// each with its entry if that is in memory.
    pub fn begin_purge(&mut self) -> Vec<(Id, Option<Arc<Entry>>)> {
        self.latest.removals += 1;
        let in_memory = self.memory.slots.iter().map(|(id, slot)| (*id, Some(slot.value.clone())));
        let only_on_disk = self.disk.slots.keys().filter(|id| !self.memory.slots.contains_key(id));
        in_memory.chain(only_on_disk.map(|id| (*id, None))).collect()
    }

    /// Evicts responses until the limits are met, and until `missing_space` more is free on disk.
    pub fn evict(&mut self, missing_space: u64) {
        while self.memory.size > self.zone.memory()
            && let Some((id, _)) = self.memory.oldest()
        {
            self.memory.remove(id);
        }
        let max_size = self.zone.disk().min(self.disk.size.saturating_sub(missing_space));
        while (self.disk.size > max_size || self.disk.slots.len() > self.zone.max_entries())
            && let Some((id, _)) = self.disk.oldest()
        {
            self.remove(id);
        }
    }

    pub fn remove_inactive(&mut self, now: Instant) {
        let Some(limit) = self.zone.inactive else { return };
        let is_inactive = |&(_, last_used): &(Id, Instant)| now >= last_used + limit.get();
        while let Some((id, _)) =
            self.memory.oldest().filter(is_inactive).or(self.disk.oldest().filter(is_inactive))
        {
            self.remove(id);
        }
    }

    /// Returns whether so many files wait for their removal that their number must not grow.
    pub fn is_backlog_full(&self) -> bool {
        self.evicted.len() >= MAX_BACKLOG
    }

    /// Returns the next file to remove.
    pub fn next_evicted(&mut self) -> Option<Id> {
        self.evicted.pop_front()
    }
}

impl<T> Default for Tier<T> {
    fn default() -> Self {
        Self { slots: LinkedHashMap::new(), ids: BTreeSet::new(), size: 0 }
    }
}

impl<T> Tier<T> {
    fn touch(&mut self, id: Id, now: Instant) -> Option<&Slot<T>> {
        let slot = self.slots.to_back(&id)?;
        slot.last_used = now;
        Some(slot)
    }

    fn insert(&mut self, id: Id, slot: Slot<T>) {
        self.remove(id);
        self.size += slot.size;
        self.slots.insert(id, slot);
        self.ids.insert(id);
    }

    /// Returns whether there was such a slot.
    fn remove(&mut self, id: Id) -> bool {
        self.ids.remove(&id);
        self.slots.remove(&id).inspect(|slot| self.size -= slot.size).is_some()
    }

    fn oldest(&self) -> Option<(Id, Instant)> {
        self.slots.front().map(|(id, slot)| (*id, slot.last_used))
    }
}

/// Nearly every file system gives a file whole blocks of this size.
const BLOCK_SIZE: u64 = 4096;

/// While this many files wait for their removal, storing a file first removes one of them. A disk
/// that keeps up never reaches this number.
const MAX_BACKLOG: usize = 4096;
