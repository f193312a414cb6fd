//! Stores a response while its body arrives: in memory while that is small, and then in a file.

use std::{
    io::{self, Write},
    sync::Arc,
    time::Instant,
};

use tempfile::NamedTempFile;

use super::{
    Cache, Lock, Lookup,
    disk::QueuedWrite,
    entry::{Content, Entry, Id, Metadata},
    file::BodySum,
    index::Version,
};
use crate::{
    limits::Reservation,
    runtime::{BlockingPool, Job, drop_in_background},
};

/// A response that is being stored. Dropping it gives that up.
pub struct Fill {
    cache: Arc<Cache>,
    id: Id,
    looked_up: Version,
    metadata: Metadata,
    /// The part of the body that is not in the file.
    unwritten: Vec<u8>,
    max_in_memory: u64,
    file: Option<(NamedTempFile, BodySum)>,
    memory_reservation: Reservation,
    disk_reservation: Reservation,
    _lock: Option<Lock>,
}

/// What has to follow [`Fill::push`].
pub enum Pushed {
    /// The next piece may come.
    Kept(Box<Fill>),
    /// The next piece has to wait for this write, which returns the fill unless it fails.
    Writing(Job<Option<Box<Fill>>>),
    /// There is no room for the response.
    GivenUp,
}

impl Cache {
    /// Starts to store a response. Returns `None` if its length shows that it cannot fit.
    pub fn fill(
        self: &Arc<Self>,
        lookup: &Lookup,
        mut metadata: Metadata,
        lock: Option<Lock>,
    ) -> Option<Box<Fill>> {
        let index = self.index.lock();
        let max_in_memory = index.zone.max_body_in_memory();
        let max_on_disk = if self.disk.is_some() { index.zone.disk() } else { 0 };
        let memory_reservation = index.fill_quotas.memory.reserve();
        let disk_reservation = index.fill_quotas.disk.reserve();
        drop(index);
        let length = metadata.head.headers.content_length().ok()?;
        if length > Some(max_in_memory.max(max_on_disk)) {
            return None;
        }
        Some(Box::new(Fill {
            cache: self.clone(),
            id: lookup.assign_id(&mut metadata),
            looked_up: lookup.version,
            metadata,
            unwritten: Vec::new(),
            max_in_memory: if length > Some(max_in_memory) { 0 } else { max_in_memory },
            file: None,
            memory_reservation,
            disk_reservation,
            _lock: lock,
        }))
    }

    /// Stores the new head and freshness of a response that has been revalidated.
    pub async fn refresh(self: &Arc<Self>, lookup: &Lookup, entry: &Arc<Entry>) {
        let (id, looked_up) = (lookup.id, lookup.version);
        match (&entry.content, self.disk.clone()) {
            (Content::File(file, _), Some(disk)) => {
                let (file, entry) = (file.clone(), entry.clone());
                let update = move || {
                    disk.update(id, &file, &entry.metadata).inspect_err(|error| disk.report(error))
                };
                let _ = BlockingPool::Disk.run(update).await;
            }
            _ if self.index.lock().is_current(id, looked_up) => {
                self.insert_in_memory(id, entry.clone(), looked_up)
            }
            _ => {}
        }
    }

    /// Makes a response available at once, and has it written to disk later.
    fn insert_in_memory(&self, id: Id, entry: Arc<Entry>, looked_up: Version) {
        let mut index = self.index.lock();
        let Some(version) = index.replace(id, looked_up) else { return };
        index.insert_in_memory(id, entry.clone(), version, Instant::now());
        let mut memory = index.fill_quotas.memory.reserve();
        drop(index);
        if let Some(disk) = &self.disk
            && memory.resize(entry.memory_size())
        {
            disk.write_later(QueuedWrite { id, entry, version, _memory: memory });
        }
    }
}

impl Fill {
    /// Adds the next piece of the body.
    pub fn push(mut self: Box<Self>, data: &[u8]) -> Pushed {
        self.unwritten.extend_from_slice(data);
        let held = self.unwritten.len() as u64;
        let max_held = if self.file.is_some() { MIN_WRITE } else { self.max_in_memory };
        if held <= max_held && self.memory_reservation.resize(held) {
            return Pushed::Kept(self);
        }
        let written = self.file.as_ref().map_or(0, |(_, body)| body.length);
        if self.cache.disk.is_none() || !self.disk_reservation.resize(written + held) {
            self.give_up();
            return Pushed::GivenUp;
        }
        Pushed::Writing(BlockingPool::Disk.spawn(move || {
            let result = self.write();
            self.report(result).map(|()| self)
        }))
    }

    /// Stores the response, whose body is complete. If it has a file, it is stored only once the
    /// returned job has ended.
    pub fn finish(mut self: Box<Self>) -> Option<Job<()>> {
        if self.file.is_some() {
            return Some(BlockingPool::Disk.spawn(move || {
                let result = self.install();
                self.report(result);
            }));
        }
        self.set_content_length(self.unwritten.len() as u64);
        self.memory_reservation.resize(0);
        let content = Content::Memory(self.unwritten.into_boxed_slice().into());
        let entry = Arc::new(Entry { metadata: self.metadata, content });
        self.cache.insert_in_memory(self.id, entry, self.looked_up);
        None
    }

    /// Discards the response. Removing its file could block, so another thread does that.
    pub fn give_up(self: Box<Self>) {
        if self.file.is_some() {
            drop_in_background(self.file);
        }
    }

    fn write(&mut self) -> io::Result<()> {
        let Some(disk) = &self.cache.disk else { return Ok(()) };
        let (file, body) = match &mut self.file {
            Some(file) => file,
            none => none.insert((disk.create_temporary()?, BodySum::default())),
        };
        let data = std::mem::take(&mut self.unwritten);
        self.memory_reservation.resize(0);
        body.add(&data);
        file.write_all(&data)
    }

    fn install(&mut self) -> io::Result<()> {
        self.write()?;
        let Some(file) = self.file.take() else { return Ok(()) };
        self.set_content_length(file.1.length);
        let Some(disk) = &self.cache.disk else { return Ok(()) };
        disk.install(self.id, file, &self.metadata, |index| index.replace(self.id, self.looked_up))
    }

    /// Gives a response that came in chunks its length, without which no range could be served.
    fn set_content_length(&mut self, length: u64) {
        let head = &mut self.metadata.head;
        if length > 0 && head.headers.content_length() != Ok(Some(length)) {
            head.headers.set_content_length(length);
        }
    }

    fn report(&self, result: io::Result<()>) -> Option<()> {
        let disk = self.cache.disk.as_ref()?;
        result.inspect_err(|error| disk.report(error)).ok()
    }
}

/// Each write runs on another thread, so smaller pieces are collected first.
const MIN_WRITE: u64 = 128 << 10;
