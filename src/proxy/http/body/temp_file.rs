//! A temporary file for a buffered body. Unless the config asks for its path, it has no name, so
//! nothing is left behind after a crash.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tempfile::{NamedTempFile, TempPath};

use super::file::FileBody;
use crate::{
    config::FilePath,
    runtime::{BlockingPool, Job, drop_in_background},
};

pub struct TempFile {
    /// `None` stands for the default directory.
    directory: Option<PathBuf>,
    /// It is created by the first write.
    file: Option<Arc<File>>,
    length: u64,
    /// The write in progress, and its data.
    writing: Option<(Job<io::Result<Arc<File>>>, Bytes)>,
}

impl TempFile {
    /// `base` is the directory in which a relative `directory` starts.
    pub fn new(directory: Option<&FilePath>, base: &Path) -> Self {
        let directory = directory.map(|path| base.join(path.as_path()));
        Self { directory, file: None, length: 0, writing: None }
    }

    pub fn directory(&self) -> PathBuf {
        self.directory.clone().unwrap_or_else(std::env::temp_dir)
    }

    /// Creates the file now, and with a name. Dropping the returned path deletes the file.
    pub async fn create_named(&mut self) -> io::Result<TempPath> {
        let directory = self.directory();
        let create = move || {
            // If this fails, so does the next step.
            let _ = fs::create_dir_all(&directory);
            NamedTempFile::with_prefix_in("body-", directory)
                .or_else(|_| NamedTempFile::with_prefix("body-"))
        };
        let (file, path) = BlockingPool::Disk.spawn(create).await??.into_parts();
        self.file = Some(Arc::new(file));
        Ok(path)
    }

    /// Returns how many bytes have been written.
    pub fn len(&self) -> u64 {
        self.length
    }

    /// Starts to append `data`. [`Self::poll_written`] must be ready before the next call.
    pub fn append(&mut self, data: Bytes) {
        let (file, directory) = (self.file.clone(), self.directory());
        let (bytes, offset) = (data.clone(), self.length);
        let write = move || {
            let create = || tempfile::tempfile_in(directory).or_else(|_| tempfile::tempfile());
            let file = file.map_or_else(|| create().map(Arc::new), Ok)?;
            file.write_all_at(&bytes, offset).map(|()| file)
        };
        self.writing = Some((BlockingPool::Disk.spawn(write), data));
    }

    /// Waits until no write is in progress. A failed write gives its data back.
    pub fn poll_written(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), (io::Error, Bytes)>> {
        let Some((job, data)) = &mut self.writing else { return Poll::Ready(Ok(())) };
        let written = ready!(Pin::new(job).poll(cx)).unwrap_or_else(|full| Err(full.into()));
        let data = std::mem::take(data);
        self.writing = None;
        self.file = Some(written.map_err(|error| (error, data.clone()))?);
        self.length += data.len() as u64;
        Poll::Ready(Ok(()))
    }

    /// Returns a body with all that has been written from `offset` on.
    pub fn read_from(&self, offset: u64) -> Option<FileBody> {
        Some(FileBody::new(self.file.clone()?, offset..self.length))
    }

    /// Closes the file, which frees its space. The next write creates another.
    pub fn clear(&mut self) {
        let file = self.file.take();
        if std::mem::take(&mut self.length) > QUICK_TO_CLOSE {
            drop_in_background(file);
        }
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Freeing the pages of a file of this size takes well under a millisecond.
const QUICK_TO_CLOSE: u64 = 1 << 20;
