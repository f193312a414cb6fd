//! The cache's directory, and the thread that manages it. All of this blocks.
//!
//! A file gets its name only once it is complete. The manager lists the files of an earlier run,
//! writes the responses that are also in memory, and removes the evicted ones. It never touches a
//! file whose name is not one of its own.
//!
//! During an upgrade two processes have the directory, and only the one that serves on may add to
//! it. It would not know of the other's files, so it could neither count nor purge them. Either
//! process may remove a file, which costs the other no more than a miss.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    },
    time::{Duration, Instant},
};

use tempfile::NamedTempFile;

use super::{
    entry::{Content, Entry, Id, Key, Metadata},
    file::{self, BodySum},
    index::{Index, SharedIndex, Version},
};
use crate::{limits::Reservation, observe::warn_throttled};

pub struct Disk {
    directory: PathBuf,
    index: SharedIndex,
    writes: SyncSender<QueuedWrite>,
    /// Is held while a file gets or loses its name, so that the index agrees with the directory.
    rename_lock: Mutex<()>,
    /// Whether the directory is left to the other process of an upgrade.
    is_released: AtomicBool,
    /// Tells the manager to list the files again.
    needs_scan: AtomicBool,
}

/// A response in memory that has yet to be written.
pub struct QueuedWrite {
    pub id: Id,
    pub entry: Arc<Entry>,
    pub version: Version,
    /// The queue keeps the response in memory even if it is evicted, so it counts until then.
    pub _memory: Reservation,
}

impl Disk {
    pub fn start(directory: PathBuf, index: SharedIndex) -> Arc<Self> {
        let (disk, queue) = Self::new(directory, index);
        let weak = Arc::downgrade(&disk);
        let thread = std::thread::Builder::new().name("cache".to_owned());
        if let Err(error) = thread.spawn(move || manage(&weak, &queue)) {
            disk.report(&error);
            disk.index.lock().end_scan();
        }
        disk
    }

    /// Also returns the queue of writes, which is for the manager.
    fn new(directory: PathBuf, index: SharedIndex) -> (Arc<Self>, Receiver<QueuedWrite>) {
        let (writes, queue) = mpsc::sync_channel(MAX_QUEUED_WRITES);
        let disk = Arc::new(Self {
            directory,
            index,
            writes,
            rename_lock: Mutex::default(),
            is_released: AtomicBool::new(false),
            needs_scan: AtomicBool::new(false),
        });
        (disk, queue)
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Stops adding and changing files. This does not block.
    pub fn release(&self) {
        self.is_released.store(true, SeqCst);
    }

    /// Undoes [`Self::release`], and has the manager list what the other process has added.
    pub fn reclaim(&self) {
        if self.is_released.swap(false, SeqCst) {
            let mut index = self.index.lock();
            index.begin_scan();
            self.needs_scan.store(true, SeqCst);
        }
    }

    /// Has the manager write a response, unless it is too far behind. This does not block.
    pub fn write_later(&self, write: QueuedWrite) {
        let _ = self.writes.try_send(write);
    }

    /// Reads a response, and puts it into memory if it is small. A torn file is removed.
    pub fn load(&self, id: Id, version: Version) -> Option<Arc<Entry>> {
        let entry = match File::options().read(true).write(true).open(self.path(id)) {
            Ok(file) => self.read(id, file),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) => {
                self.report(&error);
                return None;
            }
        };
        let mut index = self.index.lock();
        if index.is_current(id, version) {
            match &entry {
                Some(entry) if matches!(entry.content, Content::Memory(_)) => {
                    index.insert_in_memory(id, entry.clone(), version, Instant::now())
                }
                Some(_) => {}
                None => index.remove(id),
            }
        }
        entry
    }

    fn read(&self, id: Id, file: File) -> Option<Arc<Entry>> {
        let status = file.metadata().ok().filter(fs::Metadata::is_file)?;
        let (metadata, body) = file::read_metadata(&file, status.len())?;
        let max_in_memory = self.index.lock().zone.max_body_in_memory();
        if body.length <= max_in_memory {
            let mut bytes = Vec::with_capacity(body.length.try_into().ok()?);
            let is_intact = file::read_body(&file, body, |piece| bytes.extend_from_slice(piece));
            let content = Content::Memory(bytes.into());
            return is_intact.then(|| Arc::new(Entry { metadata, content }));
        }
        // A power cut can leave holes in a file that has its footer. So a large body is read once,
        // and then trusted for as long as the file is unchanged.
        let modified = status.modified().ok();
        if self.index.lock().checked_at(id).is_none_or(|checked_at| *checked_at != modified) {
            if !file::read_body(&file, body, |_| {}) {
                return None;
            }
            if let Some(checked_at) = self.index.lock().checked_at(id) {
                *checked_at = modified;
            }
        }
        Some(Arc::new(Entry { metadata, content: Content::File(Arc::new(file), body.length) }))
    }

    pub fn read_key(&self, id: Id) -> Option<Key> {
        let file = File::open(self.path(id)).ok()?;
        Some(file::read_metadata(&file, file.metadata().ok()?.len())?.0.key)
    }

    /// Replaces the metadata in the open file of a response that has been revalidated.
    pub fn update(&self, id: Id, file: &File, metadata: &Metadata) -> io::Result<()> {
        let _lock = self.lock_names();
        if self.is_released.load(SeqCst) {
            return Ok(());
        }
        let Some((_, body)) = file::read_metadata(file, file.metadata()?.len()) else {
            return Ok(());
        };
        file::write_metadata(file, metadata, body)?;
        let modified = file.metadata()?.modified().ok();
        if let Some(checked_at) = self.index.lock().checked_at(id) {
            *checked_at = modified;
        }
        Ok(())
    }

    pub fn create_temporary(&self) -> io::Result<NamedTempFile> {
        let directory = self.directory.join(TEMPORARY);
        in_directory(&directory, || {
            tempfile::Builder::new().prefix(TEMPORARY_PREFIX).tempfile_in(&directory)
        })
    }

    /// Completes a file whose body is written, and gives it its name. `version` returns the entry's
    /// version, or `None` to discard the file.
    pub fn install(
        &self,
        id: Id,
        (temporary, body): (NamedTempFile, BodySum),
        metadata: &Metadata,
        version: impl FnOnce(&mut Index) -> Option<Version>,
    ) -> io::Result<()> {
        file::write_metadata(temporary.as_file(), metadata, body)?;
        let status = temporary.as_file().metadata()?;
        let path = self.path(id);
        let names = self.lock_names();
        if self.is_released.load(SeqCst) {
            return Ok(());
        }
        if self.index.lock().is_backlog_full() {
            self.remove_next_evicted(&names);
        }
        in_directory(path.parent().unwrap_or(&path), || fs::rename(temporary.path(), &path))?;
        // The temporary name is gone, so there is nothing to clean up.
        let _ = temporary.keep();
        let mut index = self.index.lock();
        if let Some(version) = version(&mut index) {
            index.insert_on_disk(id, status.len(), status.modified().ok(), version, Instant::now());
            return Ok(());
        }
        if index.has_file(id) {
            index.remove(id);
        }
        drop(index);
        fs::remove_file(path)
    }

    /// Removes one evicted file. Returns `false` if there is none.
    pub fn remove_evicted(&self) -> bool {
        self.remove_next_evicted(&self.lock_names())
    }

    /// Like [`Self::remove_evicted`], for a caller that holds the lock on the names.
    fn remove_next_evicted(&self, _names: &MutexGuard<'_, ()>) -> bool {
        let mut index = self.index.lock();
        let Some(id) = index.next_evicted() else { return false };
        if !index.has_file(id) {
            drop(index);
            // A file that is already gone needs no removal, and one that stays is only a waste.
            let _ = fs::remove_file(self.path(id));
        }
        true
    }

    pub fn wait_for_scan(&self) {
        while self.index.lock().is_scanning() {
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub fn report(&self, error: &io::Error) {
        warn_throttled!(directory = %self.directory.display(), "cannot use the cache's directory, so a response is not stored there: {error}");
    }

    fn write(&self, QueuedWrite { id, entry, version, .. }: &QueuedWrite) -> io::Result<()> {
        let Content::Memory(bytes) = &entry.content else { return Ok(()) };
        let if_current = |index: &mut Index| index.is_current(*id, *version).then_some(*version);
        if if_current(&mut self.index.lock()).is_none() {
            return Ok(());
        }
        let mut temporary = self.create_temporary()?;
        temporary.write_all(bytes)?;
        let mut body = BodySum::default();
        body.add(bytes);
        self.install(*id, (temporary, body), &entry.metadata, if_current)
    }

    /// Lists the files in one of the 256 subdirectories.
    fn scan(&self, subdirectory: u8) {
        for file in files_in(&self.directory.join(format!("{subdirectory:02x}"))) {
            if let Some(id) = file.file_name().to_str().and_then(Id::parse)
                && file.path() == self.path(id)
            {
                // A response that has been removed during the scan must not come back.
                while self.remove_evicted() {}
                if let Ok(status) = file.metadata() {
                    self.index.lock().insert_scanned(id, status.len(), Instant::now());
                }
            }
        }
    }

    /// Removes the temporary files that a crash has left behind.
    fn remove_abandoned(&self) {
        for file in files_in(&self.directory.join(TEMPORARY)) {
            let age =
                file.metadata().ok().and_then(|status| status.modified().ok()?.elapsed().ok());
            let is_ours = file.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX);
            if is_ours && age > Some(ABANDONED_AFTER) {
                let _ = fs::remove_file(file.path());
            }
        }
    }

    /// Applies `inactive` and `min_free`.
    fn evict(&self) {
        let free = rustix::fs::statvfs(&self.directory)
            .map_or(u64::MAX, |status| status.f_bavail.saturating_mul(status.f_frsize));
        let mut index = self.index.lock();
        index.remove_inactive(Instant::now());
        let missing_space = index.zone.min_free.map_or(0, |size| size.0.saturating_sub(free));
        index.evict(missing_space);
    }

    fn path(&self, id: Id) -> PathBuf {
        let name = id.to_string();
        self.directory.join(&name[..2]).join(name)
    }

    fn lock_names(&self) -> MutexGuard<'_, ()> {
        self.rename_lock.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The manager's loop, which ends once no config has the cache.
fn manage(disk: &Weak<Disk>, queue: &Receiver<QueuedWrite>) {
    let mut unscanned = 0..=u8::MAX;
    let mut next_eviction = Instant::now();
    let mut next_clean_up = Instant::now();
    loop {
        let pause = if unscanned.is_empty() { INTERVAL } else { Duration::ZERO };
        let write = match queue.recv_timeout(pause) {
            Err(RecvTimeoutError::Disconnected) => return,
            write => write.ok(),
        };
        let Some(disk) = disk.upgrade() else { return };
        if let Some(Err(error)) = write.map(|write| disk.write(&write)) {
            disk.report(&error);
        }
        if disk.needs_scan.swap(false, SeqCst) {
            unscanned = 0..=u8::MAX;
        }
        if let Some(subdirectory) = unscanned.next() {
            disk.scan(subdirectory);
            while disk.remove_evicted() {}
            let mut index = disk.index.lock();
            if unscanned.is_empty() && !disk.needs_scan.load(SeqCst) {
                index.end_scan();
            }
        }
        let now = Instant::now();
        if now >= next_eviction && !disk.is_released.load(SeqCst) {
            next_eviction = now + INTERVAL;
            disk.evict();
        }
        if now >= next_clean_up {
            next_clean_up = now + ABANDONED_AFTER;
            disk.remove_abandoned();
        }
        while disk.remove_evicted() {}
    }
}

/// Runs `work`, and once more after creating `directory` if that is missing.
fn in_directory<T>(directory: &Path, work: impl Fn() -> io::Result<T>) -> io::Result<T> {
    match work() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            // Cached responses may be private, and whoever can write here can choose them.
            DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            work()
        }
        result => result,
    }
}

/// Returns the entries of a directory, or none if it cannot be read.
fn files_in(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

/// The subdirectory and the prefix of the files that are still being written.
const TEMPORARY: &str = "tmp";
const TEMPORARY_PREFIX: &str = "evenkeel-";

/// A temporary file that is unmodified for this long is abandoned. A newer one may belong to
/// another process, which shares the directory during an upgrade.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// How often the manager looks for work that no write has caused.
const INTERVAL: Duration = Duration::from_millis(500);

/// A slow disk makes the cache skip writes beyond this many, and never makes a client wait.
const MAX_QUEUED_WRITES: usize = 4096;

#[cfg(test)]
mod tests;
