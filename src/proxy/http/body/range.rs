//! Cuts a range out of any body.

use std::{
    ops::Range,
    task::{Context, Poll, ready},
};

use bytes::Buf;

use super::stream::{Body, BodyStream, Frame, PolledFrame};

impl Body {
    /// Returns the part of a body of which nothing has been read yet. `range` must lie within it.
    #[must_use]
    pub fn into_range(mut self, range: Range<u64>) -> Self {
        if let Some(part) = self.copy_range(range.clone()) {
            return part;
        }
        if let Self::Stream(stream) = &mut self
            && stream.seek(range.clone())
        {
            return self;
        }
        Self::stream(Part { source: self, to_skip: range.start, to_send: range.end - range.start })
    }

    /// Like [`Self::into_range`], for a body that can be read more than once.
    pub fn copy_range(&self, range: Range<u64>) -> Option<Self> {
        match self {
            Self::Bytes(bytes) => {
                let range = usize::try_from(range.start).ok()?..usize::try_from(range.end).ok()?;
                (range.end <= bytes.len()).then(|| Self::Bytes(bytes.slice(range)))
            }
            Self::Stream(stream) => stream.copy_range(range),
        }
    }
}

/// Reads and discards all before the range, and stops at its end.
struct Part {
    source: Body,
    to_skip: u64,
    to_send: u64,
}

impl BodyStream for Part {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        if self.is_end() {
            return Poll::Ready(None);
        }
        let mut data = match ready!(self.source.poll_frame(cx)) {
            Some(Ok(Frame::Data(data))) => data,
            other => return Poll::Ready(other),
        };
        let skipped = data.len().min(self.to_skip.try_into().unwrap_or(usize::MAX));
        self.to_skip -= skipped as u64;
        data.advance(skipped);
        data.truncate(self.to_send.try_into().unwrap_or(usize::MAX));
        self.to_send -= data.len() as u64;
        if data.is_empty() {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(Some(Ok(Frame::Data(data))))
    }

    fn is_end(&self) -> bool {
        self.to_send == 0
    }

    fn read_ahead(&mut self, cx: &mut Context<'_>) {
        self.source.read_ahead(cx);
    }
}
