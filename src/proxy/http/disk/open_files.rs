//! One worker's cache of open files.
//!
//! The file is checked for every request, so a change shows at once. The cache saves
//! opening the file, reading it, and formatting its headers.

use std::{
    cell::{Cell, RefCell},
    io,
    os::fd::AsFd,
    rc::Rc,
    time::Duration,
};

use hashlink::LinkedHashMap;
use http::StatusCode;
use rustix::{
    fs::{OFlags, fstatfs},
    io::Errno,
};

use super::{
    lookups::Lookups,
    open::{FileInfo, OpenFile},
    path::RootedPath,
};
use crate::{
    config::FileKind,
    runtime::{self, BlockingPool, drop_in_background},
};

#[derive(Default)]
pub struct OpenFiles {
    lookups: Lookups,
    /// The files by device and inode. The one that was used last is at the back.
    files: RefCell<LinkedHashMap<(u64, u64), Rc<OpenFile>>>,
    /// The sum of their [`cost`]s.
    total_cost: Cell<usize>,
    is_expiry_set: Cell<bool>,
    /// The devices on which opening a file whose path is cached does not wait.
    local_devices: RefCell<Vec<u64>>,
}

impl OpenFiles {
    /// Returns what there is at `path`. A file that cannot be examined counts as missing.
    pub async fn examine(&self, path: &RootedPath) -> Result<Option<FileInfo>, StatusCode> {
        match self.lookups.examine_cached(path).await {
            Ok(info) => Ok(Some(info)),
            Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
            Err(_) => {
                let path = path.clone();
                let examine = move || path.metadata().ok().map(FileInfo::from);
                let examined = Box::pin(BlockingPool::Disk.run(examine)).await;
                examined.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
            }
        }
    }

    pub async fn exists_as(&self, path: &RootedPath, kind: FileKind) -> Result<bool, StatusCode> {
        Ok(self.examine(path).await?.is_some_and(|info| info.is(kind)))
    }

    pub async fn open(self: &Rc<Self>, path: &RootedPath) -> io::Result<Rc<OpenFile>> {
        match self.lookups.examine_cached(path).await {
            Ok(info) if let Some(file) = self.open_at_once(path, &info) => return Ok(file),
            Err(error @ (Errno::NOENT | Errno::NOTDIR)) => return Err(error.into()),
            _ => {}
        }
        let path = path.clone();
        let open =
            move || path.open(READ).and_then(|file| Ok((is_local(&file), OpenFile::read(file)?)));
        let opened = Box::pin(BlockingPool::Disk.run(open)).await;
        let (is_local, file) =
            opened.map_err(|full| io::Error::new(io::ErrorKind::ResourceBusy, full))??;
        if !is_local {
            return Ok(Rc::new(file));
        }
        let mut devices = self.local_devices.borrow_mut();
        if !devices.contains(&file.info.device) && devices.len() < MAX_DEVICES {
            devices.push(file.info.device);
        }
        Ok(self.keep(file))
    }

    /// Returns the file that `info` describes, if that takes no waiting.
    fn open_at_once(self: &Rc<Self>, path: &RootedPath, info: &FileInfo) -> Option<Rc<OpenFile>> {
        let kept = self.files.borrow_mut().to_back(&(info.device, info.inode)).cloned();
        if let Some(file) = kept.filter(|file| file.info == *info) {
            return Some(file);
        }
        if !info.is(FileKind::File) || !self.local_devices.borrow().contains(&info.device) {
            return None;
        }
        let file = OpenFile::read_cached(path.open_cached(READ).ok()?.into()).ok()?;
        Some(self.keep(file))
    }

    fn keep(self: &Rc<Self>, file: OpenFile) -> Rc<OpenFile> {
        let file = Rc::new(file);
        if !file.info.is(FileKind::File) || !file.info.has_settled() {
            return file;
        }
        let mut files = self.files.borrow_mut();
        self.total_cost.update(|total| total + cost(&file));
        let replaced = files.insert((file.info.device, file.info.inode), file.clone());
        if let Some(old) = replaced {
            self.forget(old);
        }
        while self.total_cost.get() > MAX_COST
            && let Some((_, oldest)) = files.pop_front()
        {
            self.forget(oldest);
        }
        if !self.is_expiry_set.replace(true) {
            runtime::spawn(self.clone().expire());
        }
        file
    }

    /// Empties the cache after a while, so that a deleted file does not keep its disk space.
    async fn expire(self: Rc<Self>) {
        tokio::time::sleep(LIFETIME).await;
        self.is_expiry_set.set(false);
        self.files.take().into_iter().for_each(|(_, file)| self.forget(file));
    }

    fn forget(&self, file: Rc<OpenFile>) {
        self.total_cost.update(|total| total - cost(&file));
        // Closing a deleted file frees its blocks, which may wait for the disk.
        if let Some(file) = Rc::into_inner(file).filter(|file| file.memory_size().is_none()) {
            drop_in_background(file);
        }
    }
}

/// Returns whether the file system is one that never has to ask a server or a daemon.
fn is_local(file: &impl AsFd) -> bool {
    const ZFS: u32 = 0x2fc1_2fc1;
    const SQUASHFS: u32 = 0x7371_7368;
    const EROFS: u32 = 0xe0f5_e1e2;
    const EXT4: u32 = 0xef53;
    const XFS: u32 = 0x5846_5342;
    const BTRFS: u32 = 0x9123_683e;
    const TMPFS: u32 = 0x0102_1994;
    const OVERLAY: u32 = 0x794c_7630;
    let kind = fstatfs(file).ok().and_then(|status| u32::try_from(status.f_type).ok());
    matches!(kind, Some(EXT4 | XFS | BTRFS | ZFS | TMPFS | OVERLAY | SQUASHFS | EROFS))
}

/// Returns how much of [`MAX_COST`] a file takes. A descriptor counts as so much memory that at
/// most 64 are held.
fn cost(file: &OpenFile) -> usize {
    file.memory_size().map_or(MAX_COST / 64, |size| size + 2 * size_of::<OpenFile>())
}

/// Opening a named pipe that nobody writes to would block for ever without `NONBLOCK`.
const READ: OFlags = OFlags::RDONLY.union(OFlags::NONBLOCK);

/// This holds the assets of a typical site. Another file costs four more system calls.
const MAX_COST: usize = 8 << 20;

const LIFETIME: Duration = Duration::from_secs(30);

/// The files of any further devices are opened on another thread.
const MAX_DEVICES: usize = 64;
