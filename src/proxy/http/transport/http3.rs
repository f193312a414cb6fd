//! Reads and writes the frames of HTTP/3 on QUIC streams, and adapts them to our bodies.

use std::{
    cell::RefCell,
    rc::Rc,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Bytes, BytesMut};

use crate::{
    net::quic::{RecvStream, SendStream, StreamClosed},
    proxy::http::{
        body::{Body, BodyStream, Frame, PolledFrame},
        error::TransferError,
    },
    wire::{
        http::{Headers, ParseError},
        http3::{self, DynamicTable, ErrorCode, FieldError, FrameDecoder, StreamKind},
    },
};

/// The frames of a client's stream. Dropping this tells the client that no more are needed.
pub struct FrameReader {
    pub stream: RecvStream,
    decoder: FrameDecoder,
    unread: Bytes,
    /// A result that has been taken from the decoder, and not returned yet.
    peeked: Option<ReadFrame>,
    max_header_size: usize,
    table: SharedTable,
    /// Whether a HEADERS frame has been read whose section has not been decoded.
    has_undecoded_section: bool,
    has_ended: bool,
    /// The trailers in `peeked`, if they have been decoded. A section can be decoded only once,
    /// because its acknowledgment lets the client evict the entries that it refers to.
    trailers: Option<Box<Headers>>,
}

/// The QPACK table of one connection.
///
/// A request's task does not wake the connection's task for an acknowledgment or a cancellation,
/// which would cost a packet for each request. These leave when that task next runs: for the
/// response, or for any packet from the client. A client never has to wait for them.
pub type SharedTable = Rc<RefCell<DynamicTable>>;

/// `Ok(None)` is the end of the stream.
type ReadFrame = Result<Option<http3::Frame>, StreamClosed>;

/// A request's body.
struct Receiver {
    frames: FrameReader,
    /// How much of the `Content-Length` is still to come.
    remaining: Option<u64>,
    has_failed: bool,
}

/// Sends a response on a stream, no faster than the client's window opens. Dropping this resets
/// the stream, unless the response is complete.
pub struct Sender {
    pub stream: SendStream,
    body: Body,
    has_queued_all: bool,
    /// What the stream's `write_sequence` was when progress was last taken.
    write_sequence: u64,
    pub body_bytes_read: u64,
}

impl FrameReader {
    /// `unread` is what has been read from `stream` already.
    pub fn new(
        stream: RecvStream,
        kind: StreamKind,
        unread: Bytes,
        max_header_size: usize,
        table: SharedTable,
    ) -> Self {
        let decoder = FrameDecoder::new(kind, max_header_size);
        Self {
            stream,
            decoder,
            unread,
            peeked: None,
            max_header_size,
            table,
            has_undecoded_section: false,
            has_ended: false,
            trailers: None,
        }
    }

    /// Returns the next frame. An invalid one closes the connection.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<ReadFrame> {
        if let Some(peeked) = self.peeked.take() {
            return Poll::Ready(peeked);
        }
        let error = loop {
            match self.decoder.decode(&mut self.unread) {
                Ok(None) => {}
                Ok(frame) => {
                    self.has_undecoded_section |= !matches!(frame, Some(http3::Frame::Data(_)));
                    return Poll::Ready(Ok(frame));
                }
                Err(error) => break error,
            }
            match ready!(self.stream.poll_read(cx))? {
                Some(bytes) => self.unread = bytes,
                None if self.decoder.is_between_frames() => {
                    self.has_ended = true;
                    return Poll::Ready(Ok(None));
                }
                None => break ErrorCode::FrameError,
            }
        };
        self.stream.connection().close(error);
        Poll::Ready(Err(StreamClosed))
    }

    /// Returns `Ready` once [`Self::poll_next`] would.
    pub fn poll_peek(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.peeked = Some(ready!(self.poll_next(cx)));
        Poll::Ready(())
    }

    /// Decodes the field section of a HEADERS frame, which is `None` if the frame was too large.
    /// After an error, no more is read.
    pub fn decode_section<T>(
        &mut self,
        section: Option<&[u8]>,
        decode: fn(&[u8], &DynamicTable, usize) -> Result<T, FieldError>,
    ) -> Result<T, FieldError> {
        let decoded = section.ok_or(FieldError::TooLarge).and_then(|section| {
            let decoded = decode(section, &self.table.borrow(), self.max_header_size)?;
            self.table.borrow_mut().acknowledge_section(self.stream.id(), section);
            Ok(decoded)
        });
        match decoded {
            Ok(_) => self.has_undecoded_section = false,
            Err(FieldError::Compression) => {
                self.stream.connection().close(ErrorCode::QpackDecompressionFailed)
            }
            Err(FieldError::TooLarge) => self.stream.stop(ErrorCode::NoError),
            Err(FieldError::Malformed) => self.stream.stop(ErrorCode::MessageError),
        }
        decoded
    }

    /// Returns whether the frame that has been peeked, if any, is valid after the end of a body.
    pub fn may_end_body(&mut self) -> bool {
        let section = match &self.peeked {
            Some(Ok(Some(http3::Frame::Data(_)))) => {
                self.stream.stop(ErrorCode::MessageError);
                return false;
            }
            Some(Ok(Some(http3::Frame::Headers(section)))) => Some(section.clone()),
            Some(Ok(Some(http3::Frame::OversizedHeaders))) => None,
            _ => return true,
        };
        if self.trailers.is_none() {
            let decoded = self.decode_section(section.as_deref(), http3::decode_trailers);
            self.trailers = decoded.ok().map(Box::new);
        }
        self.trailers.is_some()
    }

    /// Returns the body that follows the head. `length` is the request's `Content-Length`.
    pub fn into_body(mut self, length: Option<u64>) -> Body {
        // Whoever reads the body registers a waker of its own.
        let _ = self.poll_peek(&mut Context::from_waker(Waker::noop()));
        Body::stream(Receiver { frames: self, remaining: length, has_failed: false })
    }

    /// Returns the data that has arrived without a gap after `first`, up to about one read.
    fn join_data(&mut self, first: Bytes, cx: &mut Context<'_>) -> Bytes {
        let mut joined = BytesMut::new();
        let mut last = first;
        while self.poll_peek(cx).is_ready()
            && last.len() < SMALL_FRAME
            && joined.len() < MAX_JOINED
            && let Some(Ok(Some(http3::Frame::Data(next)))) = &mut self.peeked
        {
            joined.extend_from_slice(&std::mem::replace(&mut last, std::mem::take(next)));
            self.peeked = None;
        }
        if joined.is_empty() {
            return last;
        }
        joined.extend_from_slice(&last);
        joined.freeze()
    }
}

impl Drop for FrameReader {
    fn drop(&mut self) {
        self.stream.stop(ErrorCode::NoError);
        // The client keeps the entries of each section that we have not acknowledged, until we
        // cancel the stream (RFC 9204, section 2.2.2.2).
        if !self.has_ended || self.has_undecoded_section {
            self.table.borrow_mut().cancel_stream(self.stream.id());
        }
    }
}

impl BodyStream for Receiver {
    /// The window opens only by what is read here.
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        if self.has_failed {
            return Poll::Ready(Some(Err(TransferError::Closed)));
        }
        let frame = ready!(self.frames.poll_next(cx));
        let converted = self.convert(frame, cx);
        self.has_failed = converted.is_err();
        Poll::Ready(converted.transpose())
    }

    fn is_end(&self) -> bool {
        matches!(self.frames.peeked, Some(Ok(None))) && self.has_whole_length() && !self.has_failed
    }
}

impl Receiver {
    fn convert(
        &mut self,
        frame: ReadFrame,
        cx: &mut Context<'_>,
    ) -> Result<Option<Frame>, TransferError> {
        let section = match frame.map_err(|StreamClosed| TransferError::Closed)? {
            Some(http3::Frame::Data(data)) => {
                let data = self.frames.join_data(data, cx);
                if let Some(remaining) = self.remaining {
                    let remaining = remaining.checked_sub(data.len() as u64);
                    self.remaining = Some(remaining.ok_or_else(|| self.refuse_length())?);
                }
                // This fails before the last bytes, or the upstream would see a complete request.
                if self.remaining == Some(0) && !self.frames.may_end_body() {
                    return Err(self.refuse_length());
                }
                return Ok(Some(Frame::Data(data)));
            }
            _ if !self.has_whole_length() => return Err(self.refuse_length()),
            None => {
                self.frames.peeked = Some(Ok(None));
                return Ok(None);
            }
            Some(http3::Frame::Headers(section)) => Some(section),
            Some(http3::Frame::OversizedHeaders) => None,
        };
        let trailers = if let Some(decoded) = self.frames.trailers.take() {
            decoded
        } else {
            let decoded = self.frames.decode_section(section.as_deref(), http3::decode_trailers);
            Box::new(decoded.map_err(|_| ParseError::Header)?)
        };
        let _ = self.frames.poll_peek(cx);
        Ok(Some(Frame::Trailers(trailers)))
    }

    fn has_whole_length(&self) -> bool {
        matches!(self.remaining, None | Some(0))
    }

    /// A body that differs from its `Content-Length` makes the request malformed.
    fn refuse_length(&mut self) -> TransferError {
        self.frames.stream.stop(ErrorCode::MessageError);
        ParseError::ConflictingLengths.into()
    }
}

impl Sender {
    pub fn new(stream: SendStream) -> Self {
        Self {
            stream,
            body: Body::default(),
            has_queued_all: false,
            write_sequence: 0,
            body_bytes_read: 0,
        }
    }

    /// Sets the final response, for [`Self::poll`] to send. `head` is its HEADERS frame.
    pub fn respond(&mut self, head: Bytes, body: Body) {
        self.stream.queue(head);
        self.body = body;
    }

    /// Sends until the response has ended. After an error, the stream has been reset.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransferError>> {
        loop {
            let Poll::Ready(flushed) = self.stream.poll_flush(cx) else {
                self.body.read_ahead(cx);
                return Poll::Pending;
            };
            flushed.map_err(|StreamClosed| TransferError::Closed)?;
            if self.has_queued_all || self.body.is_end() {
                self.stream.finish();
                return Poll::Ready(Ok(()));
            }
            let Poll::Ready(frame) = self.body.poll_frame(cx) else {
                return self.stream.poll_stopped(cx).map(|StreamClosed| Err(TransferError::Closed));
            };
            match frame.transpose().inspect_err(|_| self.stream.reset(ErrorCode::InternalError))? {
                Some(Frame::Data(data)) => {
                    self.body_bytes_read += data.len() as u64;
                    self.stream.queue(http3::data_header(data.len()));
                    self.stream.queue(data);
                }
                Some(Frame::Trailers(trailers)) => {
                    self.stream.queue(http3::encode_trailers(&trailers));
                    self.has_queued_all = true;
                }
                None => self.has_queued_all = true,
            }
        }
    }

    /// Returns whether anything has been written since the last call.
    pub fn take_progress(&mut self) -> bool {
        let write_sequence = self.stream.write_sequence();
        std::mem::replace(&mut self.write_sequence, write_sequence) != write_sequence
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.stream.reset(ErrorCode::RequestCancelled);
    }
}

/// Data below this size is joined with what follows it, so that small frames do not each cost a
/// write to the upstream.
const SMALL_FRAME: usize = 4 << 10;
const MAX_JOINED: usize = 32 << 10;
