//! Tests a cache that has no manager, so that each test decides when the manager's work is done.

use std::num::NonZeroUsize;

use futures_util::FutureExt;
use tempfile::TempDir;

use super::*;
use crate::{
    cache::{Cache, Lookup, Pushed, UnixMillis, entry::Freshness, index::Found, lock::Fetches},
    config::CacheZone,
    observe::PerWorker,
    wire::http::parse,
};

struct Unmanaged {
    cache: Arc<Cache>,
    disk: Arc<Disk>,
    queue: Receiver<QueuedWrite>,
}

impl Unmanaged {
    /// Returns a cache whose scan has yet to begin. `limits` has keys of `[cache.NAME]`.
    fn unscanned(directory: &TempDir, limits: &[(&str, &str)]) -> Self {
        let mut keys = serde_json::json!({ "directory": directory.path() });
        for &(key, value) in limits {
            keys[key] = value.into();
        }
        let zone: CacheZone = serde_json::from_value(keys).unwrap();
        let index = SharedIndex::new(&zone);
        let (disk, queue) = Disk::new(directory.path().to_owned(), index.clone());
        let cache = Arc::new(Cache {
            index,
            disk: Some(disk.clone()),
            fetches: Fetches::default(),
            requests: PerWorker::new(NonZeroUsize::MIN),
        });
        Self { cache, disk, queue }
    }

    fn scanned(directory: &TempDir, limits: &[(&str, &str)]) -> Self {
        let cache = Self::unscanned(directory, limits);
        cache.scan();
        cache
    }

    fn scan(&self) {
        for subdirectory in 0..=u8::MAX {
            self.disk.scan(subdirectory);
        }
        while self.disk.remove_evicted() {}
        self.cache.index.lock().end_scan();
    }

    /// Counts a use of `key`, and returns where its response is.
    fn find(&self, key: &Key) -> (Found, Version) {
        self.cache.index.lock().get(key.id(), Instant::now())
    }

    fn has(&self, key: &Key) -> bool {
        !matches!(self.find(key).0, Found::Nowhere)
    }

    /// Looks for a response that is not on disk.
    fn look_up(&self, key: &Key) -> Lookup {
        self.cache.look_up(key, |_| Vec::new()).now_or_never().unwrap()
    }

    fn store_in_memory(&self, lookup: &Lookup, key: &Key, body: &[u8]) {
        let fill = self.cache.fill(lookup, metadata(key), None).unwrap();
        let Pushed::Kept(fill) = fill.push(body) else { panic!("the body is too large") };
        assert!(fill.finish().is_none());
    }

    /// Stores an empty response directly on disk, as a large one would be stored.
    fn store_on_disk(&self, key: &Key) {
        let (_, version) = self.find(key);
        let file = (self.disk.create_temporary().unwrap(), BodySum::default());
        let replace = |index: &mut Index| index.replace(key.id(), version);
        self.disk.install(key.id(), file, &metadata(key), replace).unwrap();
    }

    fn file_count(&self) -> usize {
        let subdirectories = files_in(self.disk.directory());
        subdirectories.flat_map(|subdirectory| files_in(&subdirectory.path())).count()
    }
}

fn key(number: usize) -> Key {
    Key { text: format!("/{number}").into(), qualifier: Vec::new() }
}

fn slice_of(key: &Key, number: u8) -> Key {
    Key { text: key.text.clone(), qualifier: vec![number] }
}

fn metadata(key: &Key) -> Metadata {
    let time = UnixMillis(0);
    Metadata {
        key: key.clone(),
        vary: Vec::new(),
        variant: Vec::new(),
        generation: 0,
        freshness: Freshness {
            generated: time,
            fresh_until: time,
            while_revalidating_until: time,
            if_error_until: time,
            must_revalidate: false,
        },
        head: parse::response(b"HTTP/1.1 200 OK\r\n\r\n").unwrap().unwrap(),
    }
}

/// Returns a directory in which an earlier run has stored the responses for `keys`.
fn directory_with(keys: &[Key]) -> TempDir {
    let directory = TempDir::new().unwrap();
    let earlier = Unmanaged::scanned(&directory, &[]);
    for key in keys {
        earlier.store_on_disk(key);
    }
    directory
}

#[test]
fn the_least_recently_used_file_is_removed_at_max_entries_or_at_the_size_of_the_disk() {
    for limit in [("max_entries", "2"), ("disk", "8KiB")] {
        let directory = TempDir::new().unwrap();
        let cache = Unmanaged::scanned(&directory, &[limit]);
        cache.store_on_disk(&key(0));
        cache.store_on_disk(&key(1));
        assert!(cache.has(&key(0)));
        cache.store_on_disk(&key(2));
        assert_eq!([0, 1, 2].map(|number| cache.has(&key(number))), [true, false, true]);
        while cache.disk.remove_evicted() {}
        assert_eq!(cache.file_count(), 2);
    }
}

#[test]
fn the_least_recently_used_response_is_evicted_when_memory_is_full() {
    let directory = TempDir::new().unwrap();
    let cache = Unmanaged::scanned(&directory, &[("memory", "64KiB")]);
    for new in (0..100).map(key) {
        cache.store_in_memory(&cache.look_up(&new), &new, &[0; 2048]);
        // The queue of writes would use up the quota for responses that are being stored.
        cache.queue.try_iter().for_each(drop);
        assert!(cache.has(&key(0)));
        assert!(cache.cache.usage().bytes[0] <= 64 << 10);
    }
    assert_eq!([0, 1, 99].map(|number| cache.has(&key(number))), [true, false, true]);
}

#[test]
fn each_new_file_removes_an_evicted_one_while_4096_wait_for_their_removal() {
    let directory = TempDir::new().unwrap();
    let cache = Unmanaged::scanned(&directory, &[("max_entries", "10")]);
    for key in (0..4200).map(key) {
        cache.store_on_disk(&key);
        assert!(cache.has(&key));
    }
    assert_eq!(cache.file_count(), 10 + 4096);
    while cache.disk.remove_evicted() {}
    assert_eq!(cache.file_count(), 10);
}

#[test]
fn a_response_is_kept_only_in_memory_while_4096_writes_wait() {
    let directory = TempDir::new().unwrap();
    let cache = Unmanaged::scanned(&directory, &[]);
    for key in (0..4097).map(key) {
        cache.store_in_memory(&cache.look_up(&key), &key, b"body");
    }
    assert_eq!(cache.queue.try_iter().count(), 4096);
    assert_eq!(cache.cache.usage().entries, [4097, 0]);
}

#[test]
fn the_uses_of_at_most_max_entries_keys_are_counted() {
    let directory = TempDir::new().unwrap();
    let cache = Unmanaged::scanned(&directory, &[("max_entries", "2")]);
    let is_second_use = |number| cache.cache.is_used_enough(&cache.look_up(&key(number)), 2);
    assert_eq!([0, 1, 0, 2, 0, 1].map(is_second_use), [false, false, true, false, true, false]);
}

#[test]
fn an_invalidation_stops_the_fetch_of_another_key_only_if_they_share_a_count() {
    let directory = TempDir::new().unwrap();
    let cache = Unmanaged::scanned(&directory, &[]);
    let bucket = key(0).id().bucket();
    for shares_count in [true, false] {
        let mut others = (1..1 << 24).map(key);
        let other = others.find(|other| (other.id().bucket() == bucket) == shares_count).unwrap();
        let lookup = cache.look_up(&other);
        cache.cache.invalidate(&key(0));
        cache.store_in_memory(&lookup, &other, b"body");
        assert_eq!(cache.has(&other), !shares_count);
    }
}

#[test]
fn a_file_with_more_than_64_mib_of_metadata_is_a_miss() {
    let with_key_of = |length: usize| {
        let file = tempfile::tempfile().unwrap();
        let key = Key { text: vec![0; length], qualifier: Vec::new() };
        file::write_metadata(&file, &metadata(&key), BodySum::default()).unwrap();
        file::read_metadata(&file, file.metadata().unwrap().len())
    };
    assert!(with_key_of((64 << 20) - 1024).is_some());
    assert!(with_key_of(64 << 20).is_none());
}

#[test]
fn an_invalidation_during_the_scan_removes_the_unlisted_files_of_every_slice() {
    let [first, second, third] = [0, 1, 2].map(|number| slice_of(&key(0), number));
    let directory = directory_with(&[first.clone(), second.clone(), third.clone(), key(1)]);
    let cache = Unmanaged::unscanned(&directory, &[]);
    cache.cache.invalidate(&key(0));
    assert_eq!([&first, &second, &key(1)].map(|key| cache.has(key)), [false, false, true]);

    cache.store_on_disk(&third);
    cache.scan();
    let kept = [&first, &second, &third, &key(1)].map(|key| cache.has(key));
    assert_eq!(kept, [false, false, true, true]);
    assert_eq!(cache.file_count(), 2);
}

#[test]
fn a_removal_during_the_scan_is_not_lost_while_4096_others_wait() {
    let directory = directory_with(&[key(0)]);
    let cache = Unmanaged::unscanned(&directory, &[]);
    for _ in 0..5000 {
        cache.cache.index.lock().remove(key(1).id());
    }
    cache.cache.index.lock().remove(key(0).id());
    assert_eq!(std::iter::from_fn(|| cache.cache.index.lock().next_evicted()).count(), 4096);
    cache.scan();
    assert_eq!(cache.file_count(), 0);
}

#[test]
fn a_file_that_is_removed_just_as_the_scan_finds_it_does_not_come_back() {
    let directory = directory_with(&[key(0)]);
    let cache = Unmanaged::unscanned(&directory, &[]);
    let mut index = cache.cache.index.lock();
    index.remove(key(0).id());
    index.insert_scanned(key(0).id(), 1, Instant::now());
    drop(index);
    cache.scan();
    assert_eq!((cache.has(&key(0)), cache.file_count()), (false, 0));
}

#[test]
fn a_file_that_is_read_before_the_scan_reaches_it_is_listed_and_can_be_removed() {
    let directory = directory_with(&[key(0)]);
    let cache = Unmanaged::unscanned(&directory, &[]);
    assert!(cache.disk.load(key(0).id(), cache.find(&key(0)).1).is_some());
    cache.scan();
    assert_eq!(cache.cache.usage().entries, [1, 1]);
    cache.cache.invalidate(&key(0));
    while cache.disk.remove_evicted() {}
    assert_eq!(cache.file_count(), 0);
}
