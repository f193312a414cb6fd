//! Writes one HTTP/1 message, in as few system calls as possible.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;

use crate::{
    net::channel::Channel,
    proxy::http::{
        body::{Body, FileRange, Frame},
        error::TransferError,
    },
    runtime::Budget,
    wire::http::{
        Framing, Header, Headers, Kinds, ListedNames,
        encode::{self, Case},
    },
};

#[allow(clippy::struct_excessive_bools, reason = "each flag is a fact of its own")]
pub struct Writer {
    /// The head, the framing and small pieces of data. These are written first.
    output: Vec<u8>,
    /// A piece of data that is too large to be worth copying. It follows `output`.
    data: Bytes,
    /// A part of a file that follows `output`, in place of `data`.
    file: Option<Box<FileRange>>,
    /// Whether `data` is a chunk, whose end has yet to be written.
    is_in_chunk: bool,
    /// `None` once all of it has been taken, or it has failed.
    body: Option<Body>,
    /// `Length` holds the number of bytes that remain.
    framing: Framing,
    /// Reported once all that came before it has been written.
    error: Option<Box<TransferError>>,
    budget: Budget<KIB_WRITTEN_PER_POLL>,
    has_progressed: bool,
    /// How many bytes of data have been taken from the body.
    pub body_bytes_read: u64,
    /// Whether only the head may be written for now.
    pub is_paused: bool,
    /// Whether the channel can take a file by `sendfile`.
    pub sends_files: bool,
    /// The trailers that may be sent.
    pub trailers: ListedNames,
    case: Case,
}

impl Writer {
    /// `head` is encoded, and announces `framing`.
    #[inline]
    pub fn new(head: Vec<u8>, body: Body, framing: Framing, case: Case) -> Self {
        Self {
            output: head,
            data: Bytes::new(),
            file: None,
            sends_files: false,
            is_in_chunk: false,
            body: (framing != Framing::Length(0)).then_some(body),
            framing,
            error: None,
            budget: Budget::default(),
            has_progressed: false,
            body_bytes_read: 0,
            is_paused: false,
            trailers: ListedNames::default(),
            case,
        }
    }

    /// Returns a buffer for a head of about `size` bytes. It also has room for a small body.
    pub fn head_buffer(size: usize, body: &Body) -> Vec<u8> {
        let body_size = if let Body::Bytes(bytes) = body { bytes.len() } else { 0 };
        Vec::with_capacity(size + body_size.min(MAX_COPIED) + SPARE_BYTES)
    }

    /// Returns whether all of the body has been taken. Its end may not have been written yet.
    pub fn is_body_consumed(&self) -> bool {
        self.body.is_none()
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// Returns whether anything has been taken or written since the last call.
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    /// Takes frames until there is enough for a write. Returns `Pending` if the body has no more
    /// just now.
    pub fn poll_gather(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.data.is_empty() && std::mem::take(&mut self.is_in_chunk) {
            self.output.extend_from_slice(b"\r\n");
        }
        while let Some(body) = &mut self.body
            && self.data.is_empty()
            && self.file.is_none()
            && self.output.len() < MAX_GATHERED
        {
            if self.is_paused {
                return Poll::Pending;
            }
            if let (true, Framing::Length(left)) = (self.sends_files, self.framing)
                && let Some(file) = body.take_file_range()
            {
                self.push_file(file, left);
                break;
            }
            match ready!(body.poll_frame(cx)) {
                Some(Ok(Frame::Data(data))) => self.push(data),
                Some(Ok(Frame::Trailers(trailers))) => self.end(&trailers),
                None => self.end(&Headers::default()),
                Some(Err(error)) => self.fail(error),
            }
            self.has_progressed = true;
        }
        Poll::Ready(())
    }

    /// Writes until the message is complete. `write` has to call [`Self::poll_write`]. The channel
    /// is not passed directly, because reading the body may need it too.
    #[inline]
    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        mut write: impl FnMut(&mut Self, &mut Context<'_>) -> Poll<io::Result<()>>,
    ) -> Poll<Result<(), TransferError>> {
        loop {
            ready!(self.budget.poll_proceed(cx));
            let gathered = self.poll_gather(cx);
            let unwritten = self.data.len();
            if write(self, cx)?.is_pending() {
                self.handle_blocked_write(cx, unwritten);
                return Poll::Pending;
            }
            if self.body.is_none() && !self.is_in_chunk {
                return Poll::Ready(self.error.take().map_or(Ok(()), |error| Err(*error)));
            }
            ready!(gathered);
        }
    }

    /// Writes and flushes what has been gathered.
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        channel: &mut Channel,
    ) -> Poll<io::Result<()>> {
        if self.file.is_some() {
            ready!(self.poll_write_file(cx, channel))?;
        }
        let mut channel = Pin::new(channel);
        loop {
            let written = match (&self.output[..], &self.data[..]) {
                ([], []) => return channel.poll_flush(cx),
                (only, []) | ([], only) => channel.as_mut().poll_write(cx, only),
                (output, data) => {
                    channel.as_mut().poll_write_vectored(cx, &[output, data].map(IoSlice::new))
                }
            };
            let length = match ready!(written)? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                length => length,
            };
            let from_output = length.min(self.output.len());
            if from_output == self.output.len() {
                self.output.clear();
            } else {
                self.output.drain(..from_output);
            }
            self.data.advance(length - from_output);
            self.budget.spend(length.div_ceil(1024));
            self.has_progressed = true;
        }
    }

    fn poll_write_file(
        &mut self,
        cx: &mut Context<'_>,
        channel: &mut Channel,
    ) -> Poll<io::Result<()>> {
        while let Some(part) = self.file.as_mut().filter(|part| !part.range.is_empty()) {
            let length = ready!(channel.poll_send_file(cx, &self.output, &part.file, &part.range))?;
            if length == 0 {
                let error = TransferError::File(io::Error::other("it has shrunk"));
                self.error = Some(Box::new(error));
                self.body = None;
                self.data.clear();
                break;
            }
            if self.output.is_empty() {
                part.range.start += length as u64;
            } else {
                self.output.drain(..length);
            }
            self.budget.spend(length.div_ceil(1024));
            self.has_progressed = true;
        }
        self.file = None;
        Poll::Ready(Ok(()))
    }

    /// `left` is how much of the body's length remains.
    fn push_file(&mut self, mut file: FileRange, left: u64) {
        let length = left.min(file.range.end - file.range.start);
        file.range.end = file.range.start + length;
        self.file = Some(Box::new(file));
        self.framing = Framing::Length(left - length);
        self.body.take_if(|_| left == length);
        self.body_bytes_read += length;
    }

    /// Frees the memory of what has been written, and lets a buffer read ahead. `before` is the
    /// length that `data` had before the write.
    #[cold]
    fn handle_blocked_write(&mut self, cx: &mut Context<'_>, before: usize) {
        if self.data.len() < before.min(MAX_COMPACTED) {
            self.data = Bytes::copy_from_slice(&self.data);
        }
        self.output.shrink_to_fit();
        if let Some(body) = &mut self.body {
            body.read_ahead(cx);
        }
    }

    fn push(&mut self, mut data: Bytes) {
        match &mut self.framing {
            Framing::Length(left) => {
                data.truncate((*left).try_into().unwrap_or(usize::MAX));
                *left -= data.len() as u64;
            }
            Framing::Chunked => encode::chunk_size(data.len(), &mut self.output),
            Framing::UntilClose => {}
        }
        self.body.take_if(|_| self.framing == Framing::Length(0));
        self.body_bytes_read += data.len() as u64;
        if data.len() > MAX_COPIED {
            self.data = data;
            self.is_in_chunk = self.framing == Framing::Chunked;
            return;
        }
        self.output.extend_from_slice(&data);
        if self.framing == Framing::Chunked {
            self.output.extend_from_slice(b"\r\n");
        }
    }

    fn end(&mut self, trailers: &Headers) {
        self.body = None;
        match self.framing {
            Framing::Length(_) => self.fail(TransferError::Closed),
            Framing::Chunked => {
                let announced = trailers.iter().filter(|&field| {
                    self.trailers.contains(field) && !HEADERS_ONLY.contains(field.kind())
                });
                encode::last_chunk(announced, self.case, &mut self.output);
            }
            Framing::UntilClose => {}
        }
    }

    fn fail(&mut self, error: TransferError) {
        self.body = None;
        self.error = Some(Box::new(error));
    }
}

/// These may not be trailers (RFC 9110, section 6.5.1). Some recipients would merge them into the
/// headers, after those have been checked.
const HEADERS_ONLY: Kinds = Kinds::of(&[
    Header::Authorization,
    Header::CacheControl,
    Header::ContentEncoding,
    Header::ContentRange,
    Header::ContentType,
    Header::Host,
    Header::MaxForwards,
    Header::SetCookie,
    Header::Trailer,
]);

/// Data up to this size is copied behind the head, which is cheaper than a vectored write.
const MAX_COPIED: usize = 4 << 10;

/// Small pieces are gathered up to this size before they are written.
const MAX_GATHERED: usize = 32 << 10;

/// A remainder below this size is copied out of its buffer. A longer one did not come from one
/// read.
const MAX_COMPACTED: usize = 64 << 10;

/// Room for the headers that are added to a head, and for the framing of one chunk.
const SPARE_BYTES: usize = 160;

/// How much of a message is written before the worker polls its other sockets. Encrypting and
/// sending this much takes under a millisecond.
const KIB_WRITTEN_PER_POLL: u16 = 512;
