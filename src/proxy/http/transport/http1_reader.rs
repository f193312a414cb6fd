//! Reads HTTP/1 heads and bodies from a connection. It holds no buffer between messages.

use std::{
    io,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use crate::{
    net::{channel::Channel, scratch},
    proxy::http::{
        body::{Frame, PolledFrame},
        error::TransferError,
    },
    wire::http::{BodyDecoder, Decoded, Framing, ParseError, parse},
};

/// A connection, and the bytes that have been read from it but not yet used.
pub struct Reader {
    pub channel: Channel,
    input: BytesMut,
    /// How much of `input` is known not to hold a whole head.
    searched: usize,
}

/// A parser for one kind of head. It returns the size and the head, or `None` if it is incomplete.
pub type Parse<H> = fn(&[u8]) -> Result<Option<(usize, H)>, ParseError>;

impl Reader {
    pub fn new(channel: Channel) -> Self {
        Self { channel, input: BytesMut::new(), searched: 0 }
    }

    pub fn input(&self) -> &[u8] {
        &self.input
    }

    /// Returns the channel, whose next reads begin with the unused input.
    pub fn into_channel(mut self) -> Channel {
        self.channel.unread(&self.input);
        self.channel
    }

    /// Reads the next head. After an error, its bytes are still in [`Self::input`].
    #[inline]
    pub fn poll_head<H>(
        &mut self,
        cx: &mut Context<'_>,
        max_size: usize,
        parse: Parse<H>,
    ) -> Poll<Result<H, TransferError>> {
        loop {
            if self.input.is_empty()
                && let Some(head) = ready!(self.poll_whole_head(cx, max_size, parse))?
            {
                return Poll::Ready(Ok(head));
            }
            // Some peers send an empty line after a body (RFC 9112, section 2.2).
            self.consume(
                self.input.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count(),
            );
            let window = &self.input[..self.input.len().min(max_size)];
            let searched = std::mem::replace(&mut self.searched, window.len()).min(window.len());
            let should_parse = if searched == 0 {
                !window.is_empty()
            } else {
                parse::may_be_complete(window, searched)
            };
            if should_parse && let Some((size, head)) = parse(window)? {
                self.searched = 0;
                self.consume(size);
                return Poll::Ready(Ok(head));
            }
            if window.len() == max_size {
                let has_line = window.contains(&b'\n');
                let error =
                    if has_line { ParseError::HeadTooLarge } else { ParseError::StartLineTooLong };
                return Poll::Ready(Err(error.into()));
            }
            if !self.input.is_empty() && ready!(self.poll_fill(cx))? == 0 {
                return Poll::Ready(Err(TransferError::Closed));
            }
        }
    }

    /// Reads once, and parses the bytes where they were read. Nearly every head arrives whole, and
    /// then only what follows it becomes input. Otherwise this returns `None`, and all of it does.
    #[inline]
    fn poll_whole_head<H>(
        &mut self,
        cx: &mut Context<'_>,
        max_size: usize,
        parse: Parse<H>,
    ) -> Poll<Result<Option<H>, TransferError>> {
        scratch::with(|scratch| {
            let bytes = ready!(poll_read(&mut self.channel, cx, scratch))?;
            if bytes.is_empty() {
                return Poll::Ready(Err(TransferError::Closed));
            }
            let (size, head) = parse(&bytes[..bytes.len().min(max_size)]).ok().flatten().unzip();
            self.input = bytes[size.unwrap_or(0)..].into();
            Poll::Ready(Ok(head))
        })
    }

    /// Reads once, and returns the number of new bytes. That is 0 at the end of the input.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        scratch::with(|scratch| {
            let bytes = ready!(poll_read(&mut self.channel, cx, scratch))?;
            self.input.extend_from_slice(bytes);
            Poll::Ready(Ok(bytes.len()))
        })
    }

    /// Like [`Self::poll_fill`], when `length` bytes are due and there is no unused input. It saves
    /// a copy.
    fn poll_fill_directly(
        &mut self,
        cx: &mut Context<'_>,
        length: usize,
    ) -> Poll<io::Result<usize>> {
        let mut buffer = BytesMut::with_capacity(length);
        let read = ready!(pin!(self.channel.read_buf(&mut buffer)).poll(cx));
        // A short read must not keep all of the buffer in memory while it waits for its receiver.
        self.input = if buffer.len() < length / 2 { buffer[..].into() } else { buffer };
        Poll::Ready(tolerate_missing_close_notify(read))
    }

    pub fn consume(&mut self, length: usize) {
        if length > 0 && length == self.input.len() {
            self.input = BytesMut::new();
        } else {
            self.input.advance(length);
        }
    }

    /// Decodes the input, and takes the body's data out of it.
    fn decode(&mut self, decoder: &mut BodyDecoder) -> Bytes {
        let Decoded { data, consumed } = decoder.decode(&mut self.input);
        if data.is_empty() || consumed < self.input.len() {
            let copy = Bytes::copy_from_slice(&self.input[data]);
            self.consume(consumed);
            return copy;
        }
        self.input.truncate(data.end);
        self.input.advance(data.start);
        std::mem::take(&mut self.input).freeze()
    }
}

/// Reads into `buffer`, and returns the part that has been filled.
#[inline]
fn poll_read<'b>(
    channel: &mut Channel,
    cx: &mut Context<'_>,
    buffer: &'b mut [u8],
) -> Poll<io::Result<&'b [u8]>> {
    let mut read = ReadBuf::new(buffer);
    let result = ready!(Pin::new(channel).poll_read(cx, &mut read)).map(|()| read.filled().len());
    Poll::Ready(tolerate_missing_close_notify(result).map(|length| &buffer[..length]))
}

/// Many TLS peers close without a `close_notify`. HTTP's own framing shows whether a message was
/// cut, except for a response that has no length. nginx accepts that one too.
fn tolerate_missing_close_notify(read: io::Result<usize>) -> io::Result<usize> {
    match read {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(0),
        read => read,
    }
}

/// The state of one body that is being read.
pub struct BodyReader {
    decoder: BodyDecoder,
    /// Data that has been decoded but not yet returned.
    data: Bytes,
}

impl BodyReader {
    /// Starts on a body, and decodes the part that has arrived with its head.
    pub fn new(framing: Framing, reader: &mut Reader) -> Self {
        let mut decoder = BodyDecoder::new(framing);
        let data = if decoder.is_done() { Bytes::new() } else { reader.decode(&mut decoder) };
        Self { decoder, data }
    }

    /// Returns the whole body, if it has arrived and has no trailers.
    pub fn take_whole(&mut self) -> Option<Bytes> {
        let is_whole = self.decoder.is_done() && !self.decoder.has_trailers();
        is_whole.then(|| std::mem::take(&mut self.data))
    }

    pub fn is_end(&self) -> bool {
        self.decoder.is_done() && self.data.is_empty() && !self.decoder.has_trailers()
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>, reader: &mut Reader) -> PolledFrame {
        loop {
            if !self.data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::Data(std::mem::take(&mut self.data)))));
            }
            if let Some(error) = self.decoder.error() {
                return Poll::Ready(Some(Err(error.into())));
            }
            if self.decoder.is_done() {
                return Poll::Ready(self.decoder.take_trailers().map(Frame::Trailers).map(Ok));
            }
            let is_bulk =
                reader.input.is_empty() && self.decoder.expected_length() >= BULK_READ as u64;
            let filled = if is_bulk {
                reader.poll_fill_directly(cx, BULK_READ)
            } else {
                reader.poll_fill(cx)
            };
            if ready!(filled)? == 0 && !self.decoder.end_of_input() {
                return Poll::Ready(Some(Err(TransferError::Closed)));
            }
            self.data = reader.decode(&mut self.decoder);
        }
    }
}

/// The size of one read of a long body, which is also what a stalled receiver can keep in memory.
const BULK_READ: usize = 64 << 10;
