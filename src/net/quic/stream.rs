//! The two halves of a QUIC stream.

use std::{
    collections::VecDeque,
    rc::Rc,
    task::{Context, Poll},
};

use bytes::{Bytes, BytesMut};
use quinn_proto::{ReadError, StreamId, WriteError};

use super::connection::Connection;

/// The receiving half. Its owner must read it to its end or call [`Self::stop`], or else the
/// client cannot open another stream in its place.
pub struct RecvStream {
    connection: Rc<Connection>,
    id: StreamId,
    /// Set once nothing more can be read. It is `Ok` if the stream has ended normally.
    end: Option<Result<(), StreamClosed>>,
}

/// The sending half. Its owner must call [`Self::finish`] or [`Self::reset`].
pub struct SendStream {
    connection: Rc<Connection>,
    id: StreamId,
    /// What flow control has not let through yet.
    unsent: VecDeque<Bytes>,
    write_sequence: u64,
    has_ended: bool,
}

/// The stream has been reset or stopped, or its connection has ended.
#[derive(Clone, Copy, Debug)]
pub struct StreamClosed;

impl RecvStream {
    pub(super) fn new(connection: Rc<Connection>, id: StreamId) -> Self {
        Self { connection, id, end: None }
    }

    pub fn id(&self) -> u64 {
        self.id.into()
    }

    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Returns the bytes that have arrived, or `None` at the end. The window opens by as much.
    pub fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, StreamClosed>> {
        if self.end.is_none() {
            let data = self.read(cx);
            if !data.is_empty() {
                self.connection.traffic.local().received.add(data.len() as u64);
                return Poll::Ready(Ok(Some(data.freeze())));
            }
        }
        self.end.map_or(Poll::Pending, |end| Poll::Ready(end.map(|()| None)))
    }

    /// Joins the data of many packets, so that it can be passed on in one write.
    fn read(&mut self, cx: &mut Context<'_>) -> BytesMut {
        let state = &mut *self.connection.state.borrow_mut();
        let mut data = BytesMut::new();
        let mut stream = state.quic.recv_stream(self.id);
        let Ok(mut chunks) = stream.read(true) else {
            self.end = Some(Err(StreamClosed));
            return data;
        };
        while data.len() < READ_SIZE && self.end.is_none() {
            match chunks.next(READ_SIZE - data.len()) {
                Ok(Some(chunk)) => data.extend_from_slice(&chunk.bytes),
                Ok(None) => self.end = Some(Ok(())),
                Err(ReadError::Blocked) if state.closed.is_none() => {
                    state.readers.insert(self.id, cx.waker().clone());
                    break;
                }
                Err(_) => self.end = Some(Err(StreamClosed)),
            }
        }
        if chunks.finalize().should_transmit() {
            state.wake_driver();
        }
        data
    }

    /// Returns `Ready` once the connection's handshake is complete.
    pub fn poll_established(&self, cx: &mut Context<'_>) -> Poll<Result<(), StreamClosed>> {
        if self.connection.is_established() {
            return Poll::Ready(Ok(()));
        }
        let mut state = self.connection.state.borrow_mut();
        if state.closed.is_some() {
            return Poll::Ready(Err(StreamClosed));
        }
        state.readers.insert(self.id, cx.waker().clone());
        Poll::Pending
    }

    /// Discards the rest, and asks the client to stop sending, unless the stream has ended.
    pub fn stop(&mut self, code: impl Into<u32>) {
        if self.end.is_none() {
            self.end = Some(Err(StreamClosed));
            let mut state = self.connection.state_and_wake_driver();
            // This fails only on a stream that has ended.
            let _ = state.quic.recv_stream(self.id).stop(code.into().into());
        }
    }
}

impl Drop for RecvStream {
    fn drop(&mut self) {
        self.connection.state.borrow_mut().readers.remove(&self.id);
    }
}

impl SendStream {
    pub(super) fn new(connection: Rc<Connection>, id: StreamId) -> Self {
        Self { connection, id, unsent: VecDeque::new(), write_sequence: 0, has_ended: false }
    }

    pub fn id(&self) -> u64 {
        self.id.into()
    }

    /// Adds to what [`Self::poll_flush`] writes.
    pub fn queue(&mut self, data: Bytes) {
        self.unsent.push_back(data);
    }

    pub fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Returns a number that grows whenever the stream has written something.
    pub fn write_sequence(&self) -> u64 {
        self.write_sequence
    }

    /// Hands the queued data to the connection, as fast as flow control allows.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), StreamClosed>> {
        self.try_flush()?;
        if self.is_flushed() { Poll::Ready(Ok(())) } else { self.poll_stopped(cx).map(Err) }
    }

    /// Hands over as much of the queued data as flow control allows at present.
    pub fn try_flush(&mut self) -> Result<(), StreamClosed> {
        while !self.unsent.is_empty() {
            let mut state = self.connection.state_and_wake_driver();
            match state.quic.send_stream(self.id).write_chunks(self.unsent.make_contiguous()) {
                Ok(written) => {
                    self.unsent.drain(..written.chunks);
                    self.connection.traffic.local().sent.add(written.bytes as u64);
                    state.writes += 1;
                    self.write_sequence = state.writes;
                }
                Err(WriteError::Blocked) => break,
                Err(_) => return Err(StreamClosed),
            }
        }
        Ok(())
    }

    /// Returns `Ready` once the client wants no more, or the connection has ended.
    pub fn poll_stopped(&self, cx: &mut Context<'_>) -> Poll<StreamClosed> {
        let mut state = self.connection.state.borrow_mut();
        if state.closed.is_some() || state.quic.send_stream(self.id).stopped() != Ok(None) {
            return Poll::Ready(StreamClosed);
        }
        state.writers.insert(self.id, (self.write_sequence, cx.waker().clone()));
        Poll::Pending
    }

    /// Ends a stream that has been flushed. The connection goes on to deliver its data.
    pub fn finish(&mut self) {
        self.has_ended = true;
        // This fails only on a stream that the client has stopped, which the connection resets.
        let _ = self.connection.state_and_wake_driver().quic.send_stream(self.id).finish();
    }

    /// Ends the stream without delivering the rest, unless it has ended.
    pub fn reset(&mut self, code: impl Into<u32>) {
        if !std::mem::replace(&mut self.has_ended, true) {
            let mut state = self.connection.state_and_wake_driver();
            // This fails only on a stream that has been reset.
            let _ = state.quic.send_stream(self.id).reset(code.into().into());
        }
    }
}

impl Drop for SendStream {
    fn drop(&mut self) {
        self.connection.state.borrow_mut().writers.remove(&self.id);
    }
}

/// The most that one read returns. A larger write to an upstream would save little.
const READ_SIZE: usize = 32 << 10;
