//! A range of a file as a body. The worker reads what is in the page cache, and another thread
//! reads the rest.

use std::{
    fs::File,
    io::{self, IoSliceMut},
    ops::Range,
    os::unix::fs::FileExt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use rustix::io::{ReadWriteFlags, preadv2};

use super::stream::{Body, BodyStream, FileRange, Frame, PolledFrame};
use crate::{
    proxy::http::error::TransferError,
    runtime::{BlockingPool, Job},
};

pub struct FileBody {
    file: Arc<File>,
    /// What is left to read.
    pub range: Range<u64>,
    reading: Option<Job<io::Result<Vec<u8>>>>,
    /// Whether the whole file has just been found in the page cache.
    is_known_to_be_cached: bool,
}

impl FileBody {
    pub fn new(file: Arc<File>, range: Range<u64>) -> Self {
        Self { file, range, reading: None, is_known_to_be_cached: false }
    }

    /// Returns a whole file for which [`Self::is_small_and_cached`] has just held.
    pub fn cached(file: Arc<File>, length: u64) -> Self {
        Self { is_known_to_be_cached: true, ..Self::new(file, 0..length) }
    }

    /// Returns whether one `sendfile` can send all of a file, without waiting for the disk.
    pub fn is_small_and_cached(file: &File, length: u64) -> bool {
        length <= SENDFILE_PIECE && is_in_page_cache(file, &(0..length))
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Vec<u8>>> {
        if let Some(job) = &mut self.reading {
            let result = ready!(Pin::new(job).poll(cx));
            self.reading = None;
            return Poll::Ready(result?);
        }
        let offset = self.range.start;
        let length = usize::try_from(self.range.end - offset).map_or(PIECE, |left| left.min(PIECE));
        let mut piece = vec![0; length];
        let buffers = &mut [IoSliceMut::new(&mut piece)];
        if let Ok(cached @ 1..) = preadv2(&self.file, buffers, offset, ReadWriteFlags::NOWAIT) {
            piece.truncate(cached);
            return Poll::Ready(Ok(piece));
        }
        let file = self.file.clone();
        // A file that has shrunk is an error, so that nobody takes the body for complete.
        let read = move || file.read_exact_at(&mut piece, offset).map(|()| piece);
        self.reading = Some(BlockingPool::Disk.spawn(read));
        self.poll_read(cx)
    }
}

impl BodyStream for FileBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        if self.is_end() {
            return Poll::Ready(None);
        }
        let piece = ready!(self.poll_read(cx)).map_err(TransferError::File)?;
        self.range.start += piece.len() as u64;
        Poll::Ready(Some(Ok(Frame::Data(piece.into()))))
    }

    fn is_end(&self) -> bool {
        self.range.is_empty()
    }

    /// `sendfile` waits for the disk if it has to, so it gets only what is in the page cache.
    fn take_file_range(&mut self) -> Option<FileRange> {
        let range = self.range.start..self.range.end.min(self.range.start + SENDFILE_PIECE);
        let is_worth_it = self.reading.is_none() && range.end - range.start >= MIN_SENDFILE;
        if !is_worth_it || !(self.is_known_to_be_cached || is_in_page_cache(&self.file, &range)) {
            return None;
        }
        self.range.start = range.end;
        Some(FileRange { file: self.file.clone(), range })
    }

    fn copy_range(&self, part: Range<u64>) -> Option<Body> {
        let range = self.range.start + part.start..self.range.start + part.end;
        Some(Body::stream(Self::new(self.file.clone(), range)))
    }
}

/// The page cache is filled and emptied in long runs, so a range whose first and last bytes are
/// there is nearly always there whole.
fn is_in_page_cache(file: &File, range: &Range<u64>) -> bool {
    let has_byte = |offset| {
        preadv2(file, &mut [IoSliceMut::new(&mut [0])], offset, ReadWriteFlags::NOWAIT) == Ok(1)
    };
    has_byte(range.start) && has_byte(range.end.saturating_sub(1))
}

/// How much of a file is sent before the page cache is checked again.
const SENDFILE_PIECE: u64 = 512 << 10;

/// Reading less than this costs fewer system calls than checking and sending it.
const MIN_SENDFILE: u64 = 16 << 10;

/// The size of one read, which is also what a stalled client can keep in memory.
const PIECE: usize = 64 << 10;
