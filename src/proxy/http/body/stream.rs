//! The interface that every source of a body, and every body filter, implements.

use std::{
    fs::File,
    ops::Range,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;

use crate::{proxy::http::error::TransferError, wire::http::Headers};

pub enum Body {
    /// All of the body is at hand, as it is for most messages.
    Bytes(Bytes),
    Stream(Box<dyn BodyStream>),
}

pub enum Frame {
    /// It is never empty.
    Data(Bytes),
    /// Nothing follows the trailers.
    Trailers(Box<Headers>),
}

/// A part of a file that is in the page cache, and so can be sent without waiting for the disk.
pub struct FileRange {
    pub file: Arc<File>,
    pub range: Range<u64>,
}

/// `None` is the end of the body.
pub type PolledFrame = Poll<Option<Result<Frame, TransferError>>>;

/// A body that is produced over time. A filter is a stream that wraps another [`Body`].
pub trait BodyStream {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame;

    /// Returns whether it is known that no frame and no error will follow.
    fn is_end(&self) -> bool;

    /// Is called in place of [`Self::poll_frame`] while the receiver cannot take more. A filter
    /// must pass the call on, so that a buffer behind it can go on reading.
    fn read_ahead(&mut self, _cx: &mut Context<'_>) {}

    /// Takes the next part of the body as a range of a file, for `sendfile`. Returns `None` if that
    /// part has to be read with [`Self::poll_frame`].
    fn take_file_range(&mut self) -> Option<FileRange> {
        None
    }

    /// Restricts a body that has not been read yet to `range`. Returns `false` if it cannot skip.
    fn seek(&mut self, _range: Range<u64>) -> bool {
        false
    }

    /// Returns a part of a body that has not been read yet, if it can be read more than once.
    fn copy_range(&self, _range: Range<u64>) -> Option<Body> {
        None
    }
}

impl Body {
    pub fn stream(stream: impl BodyStream + 'static) -> Self {
        Self::Stream(Box::new(stream))
    }

    #[inline]
    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        match self {
            Self::Bytes(bytes) if bytes.is_empty() => Poll::Ready(None),
            Self::Bytes(bytes) => Poll::Ready(Some(Ok(Frame::Data(std::mem::take(bytes))))),
            Self::Stream(stream) => stream.poll_frame(cx),
        }
    }

    #[inline]
    pub fn is_end(&self) -> bool {
        match self {
            Self::Bytes(bytes) => bytes.is_empty(),
            Self::Stream(stream) => stream.is_end(),
        }
    }

    pub fn read_ahead(&mut self, cx: &mut Context<'_>) {
        if let Self::Stream(stream) = self {
            stream.read_ahead(cx);
        }
    }

    #[inline]
    pub fn take_file_range(&mut self) -> Option<FileRange> {
        if let Self::Stream(stream) = self { stream.take_file_range() } else { None }
    }
}

impl Default for Body {
    fn default() -> Self {
        Self::Bytes(Bytes::new())
    }
}
