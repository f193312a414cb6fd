//! Reads and writes length-prefixed DNS messages on a connection.

use std::{
    io,
    mem::MaybeUninit,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{net::channel::Channel, wire::dns::frame};

pub struct Framed {
    pub channel: Channel,
    incoming: Vec<u8>,
    /// How much of `incoming` has been taken as messages.
    taken: usize,
    /// Whether the TLS layer holds bytes that the socket has not accepted yet.
    is_flush_pending: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    More,
    Eof,
}

impl Framed {
    pub fn new(channel: Channel) -> Self {
        Self { channel, incoming: Vec::new(), taken: 0, is_flush_pending: false }
    }

    /// Reads once. The caller bounds the buffer, by taking all messages before it calls this.
    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Input>> {
        discard_start(&mut self.incoming, std::mem::take(&mut self.taken));
        let mut space = [MaybeUninit::uninit(); READ_SIZE];
        let mut buffer = ReadBuf::uninit(&mut space);
        match ready!(Pin::new(&mut self.channel).poll_read(cx, &mut buffer)) {
            // Every message states its length, so a missing close_notify cannot hide a truncation.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            result => result?,
        }
        self.incoming.extend_from_slice(buffer.filled());
        Poll::Ready(Ok(if buffer.filled().is_empty() { Input::Eof } else { Input::More }))
    }

    /// Takes the next message, if all of it has been read.
    pub fn take_message(&mut self) -> Option<&mut [u8]> {
        let message = frame::first_message(&mut self.incoming[self.taken..])?;
        self.taken += frame::PREFIX_LENGTH + message.len();
        Some(message)
    }

    /// Returns whether anything has been read that has not been taken.
    pub fn has_input(&self) -> bool {
        self.taken < self.incoming.len()
    }

    pub fn discard_input(&mut self) {
        self.taken = self.incoming.len();
    }

    /// Writes as much of `outgoing` as the connection takes, and removes that. Returns whether it
    /// wrote anything.
    pub fn write(&mut self, cx: &mut Context<'_>, outgoing: &mut Vec<u8>) -> io::Result<bool> {
        if outgoing.is_empty() && !self.is_flush_pending {
            return Ok(false);
        }
        let mut written = 0;
        while written < outgoing.len()
            && let Poll::Ready(length) =
                Pin::new(&mut self.channel).poll_write(cx, &outgoing[written..])?
        {
            written += length;
        }
        discard_start(outgoing, written);
        self.is_flush_pending = Pin::new(&mut self.channel).poll_flush(cx)?.is_pending();
        Ok(written > 0)
    }

    pub fn is_flushed(&self) -> bool {
        !self.is_flush_pending
    }
}

/// Removes `length` bytes from the start of `buffer`, and frees what a burst has made it grow by.
fn discard_start(buffer: &mut Vec<u8>, length: usize) {
    buffer.drain(..length);
    if buffer.is_empty() {
        buffer.shrink_to(RETAINED_CAPACITY);
    }
}

/// The size of the stack buffer for one read. It holds one full TLS record.
const READ_SIZE: usize = 16 << 10;

/// The capacity that an empty buffer keeps. It holds a busy connection's usual batch of messages.
const RETAINED_CAPACITY: usize = 8 << 10;
