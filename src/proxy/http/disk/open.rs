//! An open file, with the headers that describe it.

use std::{
    cell::Cell,
    fs::{File, Metadata},
    io::{self, IoSliceMut},
    os::unix::fs::{FileExt, MetadataExt},
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use rustix::{
    fs::{FileType, Statx, makedev},
    io::{ReadWriteFlags, preadv2},
};

use crate::{
    config::FileKind,
    proxy::http::body::{Body, FileBody},
    wire::http::MAX_DATE,
};

/// What the file system says about a file. Any change to the file changes this too.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileInfo {
    pub(super) device: u64,
    pub(super) inode: u64,
    mode: u32,
    pub length: u64,
    /// These are Unix times, with their nanoseconds.
    modified: (i64, i64),
    changed: (i64, i64),
}

pub struct OpenFile {
    pub info: FileInfo,
    /// The tag is the one that nginx gives the file, so caches stay valid while both serve it.
    pub etag: String,
    pub last_modified: Option<String>,
    content: Content,
    /// Until when the file is assumed to stay in the page cache.
    cached_until: Cell<Option<Instant>>,
}

enum Content {
    /// A small file is sent in one write together with its head, and needs no descriptor.
    Memory(Bytes),
    File(Arc<File>),
}

impl FileInfo {
    pub fn is(&self, kind: FileKind) -> bool {
        match kind {
            FileKind::File => FileType::from_raw_mode(self.mode) == FileType::RegularFile,
            FileKind::Directory => FileType::from_raw_mode(self.mode) == FileType::Directory,
            FileKind::Executable => self.mode & libc::S_IXUSR != 0,
            FileKind::Any => true,
        }
    }

    /// Returns whether the timestamps are old enough that another write would change them. A write
    /// within the same tick of the file system's clock would not.
    pub(super) fn has_settled(&self) -> bool {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
        now > self.changed.0.saturating_add(COARSEST_TICK_SECONDS)
    }

    fn small_length(&self) -> Option<usize> {
        let length = usize::try_from(self.length).ok()?;
        (self.is(FileKind::File) && length <= SMALL_FILE).then_some(length)
    }
}

impl From<Metadata> for FileInfo {
    fn from(status: Metadata) -> Self {
        Self {
            device: status.dev(),
            inode: status.ino(),
            mode: status.mode(),
            length: status.len(),
            modified: (status.mtime(), status.mtime_nsec()),
            changed: (status.ctime(), status.ctime_nsec()),
        }
    }
}

impl From<Statx> for FileInfo {
    fn from(status: Statx) -> Self {
        Self {
            device: makedev(status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            mode: status.stx_mode.into(),
            length: status.stx_size,
            modified: (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec.into()),
            changed: (status.stx_ctime.tv_sec, status.stx_ctime.tv_nsec.into()),
        }
    }
}

impl OpenFile {
    /// Examines a file, and reads it if it is small. This may wait for the disk.
    pub(super) fn read(file: File) -> io::Result<Self> {
        Self::new(file, |file, content| file.read_exact_at(content, 0))
    }

    /// Like [`Self::read`], but fails if a small file is not all in the page cache.
    pub(super) fn read_cached(file: File) -> io::Result<Self> {
        Self::new(file, |file, content| {
            let length = content.len();
            let read = preadv2(file, &mut [IoSliceMut::new(content)], 0, ReadWriteFlags::NOWAIT)?;
            if read == length { Ok(()) } else { Err(io::ErrorKind::WouldBlock.into()) }
        })
    }

    fn new(file: File, read: fn(&File, &mut [u8]) -> io::Result<()>) -> io::Result<Self> {
        let info = FileInfo::from(file.metadata()?);
        let content = match info.small_length() {
            Some(length) => {
                let mut bytes = vec![0; length];
                read(&file, &mut bytes)?;
                Content::Memory(bytes.into())
            }
            None => Content::File(Arc::new(file)),
        };
        let seconds = u64::try_from(info.modified.0).ok().filter(|&seconds| seconds <= MAX_DATE);
        let modified = seconds.map(|seconds| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds));
        Ok(Self {
            info,
            etag: format!("\"{:x}-{:x}\"", info.modified.0, info.length),
            last_modified: modified.map(httpdate::fmt_http_date),
            content,
            cached_until: Cell::new(None),
        })
    }

    pub fn body(&self, now: Instant) -> Body {
        let length = self.info.length;
        match &self.content {
            Content::Memory(bytes) => Body::Bytes(bytes.clone()),
            Content::File(file) if self.is_small_and_cached(file, now) => {
                Body::stream(FileBody::cached(file.clone(), length))
            }
            Content::File(file) => Body::stream(FileBody::new(file.clone(), 0..length)),
        }
    }

    fn is_small_and_cached(&self, file: &File, now: Instant) -> bool {
        if self.cached_until.get().is_some_and(|until| now < until) {
            return true;
        }
        let is_cached = FileBody::is_small_and_cached(file, self.info.length);
        self.cached_until.set(is_cached.then(|| now + PAGE_CACHE_LIFETIME));
        is_cached
    }

    /// Returns how much memory the content takes, or `None` if it takes a descriptor.
    pub(super) fn memory_size(&self) -> Option<usize> {
        if let Content::Memory(bytes) = &self.content { Some(bytes.len()) } else { None }
    }
}

/// Up to this size, copying a file costs less than the further system call for `sendfile`.
const SMALL_FILE: usize = 16 << 10;

/// The kernel evicts the pages that have gone unused for longest, so one that was just read stays.
const PAGE_CACHE_LIFETIME: Duration = Duration::from_secs(1);

/// Some file systems keep times in whole seconds.
const COARSEST_TICK_SECONDS: i64 = 1;
