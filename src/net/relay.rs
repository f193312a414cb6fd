//! Copies bytes in both directions between two connections, and forwards each side's EOF.
//!
//! Bytes are read into the worker's scratch buffer and written at once. A connection allocates
//! memory only for bytes that the other side did not accept, so an idle one holds none. When reads
//! are large and neither side uses TLS, bytes are spliced through a pipe and never enter user
//! space.

use std::{
    io,
    net::IpAddr,
    os::fd::{AsFd, BorrowedFd},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use rustix::{
    io::Errno,
    net::{RecvFlags, SendFlags, recv, send},
};

use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{channel::Channel, pipe::Pipe, scratch, stream::Stream};
use crate::{
    runtime::wake_after_io_poll,
    session::{AbortReason, Session, SessionOutcome},
    sys::Readiness,
};

/// A client connection and an upstream connection, joined in both directions.
pub struct Relay {
    client: Channel,
    upstream: Channel,
    to_upstream: Direction,
    to_client: Direction,
    client_sent_last: bool,
    /// Why the relay's owner has ended it, if it has.
    ended_for: Option<AbortReason>,
    /// Whether one direction stays open after the other has reached EOF.
    pub half_close: bool,
}

impl Relay {
    pub fn new(client: Channel, upstream: Channel) -> Self {
        Self {
            client,
            upstream,
            to_upstream: Direction::default(),
            to_client: Direction::default(),
            client_sent_last: false,
            ended_for: None,
            half_close: true,
        }
    }

    /// Moves bytes in both directions. Returns `Ready` when the relay is finished.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Self { client, upstream, to_upstream, to_client, .. } = self;
        to_upstream.advance(cx, client, upstream);
        to_client.advance(cx, upstream, client);

        // After a failed write, that side may still have sent final bytes, such as an error
        // message. So the other direction runs to its end. After a failed read, the side is gone.
        let states = [to_upstream.state, to_client.state];
        if states.contains(&State::ReadFailed) || !states.contains(&State::Open) {
            return Poll::Ready(());
        }
        to_upstream.forward_eof(upstream);
        to_client.forward_eof(client);
        if self.half_close
            || states == [State::Open; 2]
            || states.contains(&State::WriteFailed)
            || self.has_backlog()
        {
            return Poll::Pending;
        }
        self.end(cx);
        Poll::Ready(())
    }

    /// Ends the relay because it was idle. The connections are then closed normally, not reset.
    pub fn time_out(&mut self, cx: &mut Context<'_>) {
        self.ended_for = Some(AbortReason::Idle);
        self.end(cx);
    }

    /// Records why the relay is about to be dropped, which resets the connections that are open.
    pub fn abort(&mut self, reason: AbortReason) {
        self.ended_for = Some(reason);
    }

    /// Marks both directions as finished, and sends a TLS `close_notify` where that needs no wait.
    fn end(&mut self, cx: &mut Context<'_>) {
        for channel in [&mut self.client, &mut self.upstream] {
            if channel.is_tls() && !channel.stream().is_blocked() {
                let _ = Pin::new(channel).poll_shutdown(cx);
            }
        }
        for direction in [&mut self.to_upstream, &mut self.to_client] {
            direction.state = State::EofForwarded;
        }
    }

    /// Returns whether any bytes have moved since the last call.
    pub fn take_progress(&mut self) -> bool {
        let from_client = std::mem::take(&mut self.to_upstream.progressed);
        let from_upstream = std::mem::take(&mut self.to_client.progressed);
        self.client_sent_last = from_client || (self.client_sent_last && !from_upstream);
        from_client || from_upstream
    }

    /// Returns whether any bytes have been read but not yet written.
    pub fn has_backlog(&self) -> bool {
        self.to_upstream.backlog.is_some() || self.to_client.backlog.is_some()
    }

    /// Returns whether the client may be waiting for a response: it sent the last bytes or its EOF,
    /// and the upstream has not closed.
    pub fn may_await_response(&self) -> bool {
        self.to_client.state == State::Open
            && (self.client_sent_last || self.to_upstream.state != State::Open)
    }

    /// Returns whether the upstream has reset the connection while the client was still using it.
    pub fn was_reset_by_upstream(&self) -> bool {
        self.to_client.state == State::ReadFailed && self.to_upstream.state == State::Open
    }

    /// Returns the remote address of the client's socket, unless that is a Unix socket or is closed.
    pub fn client_ip(&mut self) -> Option<IpAddr> {
        let address = SockRef::from(&*self.client.stream()).peer_addr().ok()?;
        Some(address.as_socket()?.ip())
    }

    /// Returns the client's session, which is kept only if it will be reported.
    pub fn session(&self) -> Option<&Session> {
        self.client.meter.session.as_deref()
    }

    /// Returns why the relay would be incomplete if it ended now, or `None` if it ended normally.
    fn abort_reason(&self) -> Option<AbortReason> {
        let states = [self.to_upstream.state, self.to_client.state];
        if self.ended_for.is_some() {
            self.ended_for
        } else if states.contains(&State::ReadFailed) || states.contains(&State::WriteFailed) {
            Some(AbortReason::Reset)
        } else if states.contains(&State::Open) {
            Some(AbortReason::Shutdown)
        } else {
            None
        }
    }
}

impl Drop for Relay {
    /// Resets a connection whose data was truncated, so that its peer does not take it as complete.
    fn drop(&mut self) {
        let abort_reason = self.abort_reason();
        let Self { client, upstream, to_upstream, to_client, .. } = self;
        if let Some((session, abort_reason)) = client.meter.session.as_mut().zip(abort_reason) {
            session.outcome = SessionOutcome::Aborted(abort_reason);
        }
        for (direction, opposite, receiver) in
            [(&to_upstream, &to_client, upstream), (&to_client, &to_upstream, client)]
        {
            let source_failed = matches!(direction.state, State::Open | State::ReadFailed)
                || (opposite.state == State::WriteFailed && direction.state != State::EofForwarded);
            if source_failed || direction.backlog.is_some() || receiver.stream().is_blocked() {
                receiver.stream().reset_on_close();
            }
        }
    }
}

/// One direction of a relay.
#[derive(Default)]
struct Direction {
    state: State,
    /// Bytes that have been read but not yet written. Nothing more is read until they are written.
    backlog: Option<Backlog>,
    /// Whether the last read was large enough for `splice` to be cheaper than copying.
    use_splice: bool,
    /// Bytes that were read directly from the socket, and are not in the channels' meters yet.
    uncounted: usize,
    progressed: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Open,
    /// The source has reached EOF, and the destination has not been told yet.
    Eof,
    EofForwarded,
    ReadFailed,
    WriteFailed,
}

enum Backlog {
    /// Boxed to keep [`Relay`] small, since most connections have no backlog.
    Copied(Box<Bytes>),
    Spliced(Pipe),
}

impl Backlog {
    fn of(bytes: &[u8]) -> Self {
        Self::Copied(Box::new(Bytes::copy_from_slice(bytes)))
    }
}

impl Direction {
    /// Moves bytes until a socket would block, the direction ends, or this poll's budget is spent.
    fn advance(&mut self, cx: &mut Context<'_>, from: &mut Channel, to: &mut Channel) {
        let mut moved = 0;
        for _ in 0..ROUNDS_PER_POLL {
            if self.state != State::Open {
                return;
            }
            let round = match from.raw_stream().zip(to.raw_stream()) {
                Some((from, to)) => self.poll_raw_round(cx, from, to),
                None => self.poll_channel_round(cx, from, to),
            };
            // A raw round bypasses the channels, so its bytes have to be counted here.
            if let length @ 1.. = std::mem::take(&mut self.uncounted) {
                from.meter.count_received(length);
                to.meter.count_sent(length);
                moved += length;
            }
            match round {
                Poll::Ready(state) => self.state = state,
                Poll::Pending => return,
            }
            if moved >= BYTES_PER_POLL {
                break;
            }
        }
        wake_after_io_poll(cx);
    }

    /// Writes the backlog, or else does one read and write, directly on the sockets. Returns the
    /// new state.
    fn poll_raw_round(
        &mut self,
        cx: &mut Context<'_>,
        from: &Stream,
        to: &mut Stream,
    ) -> Poll<State> {
        if self.backlog.is_some() {
            let written = ready!(to.poll_write_with(cx, |to| self.flush(to)));
            return Poll::Ready(if written.is_ok() { State::Open } else { State::WriteFailed });
        }
        let Ok(mut readable) = ready!(from.poll_readable(cx)) else {
            return Poll::Ready(State::ReadFailed);
        };
        let to = to.as_fd();
        let spliced =
            if self.use_splice { self.splice(from.as_fd(), to, &mut readable) } else { None };
        Poll::Ready(spliced.unwrap_or_else(|| {
            scratch::with(|scratch| {
                let (length, next_state) = read(from, scratch, &mut readable);
                self.write(to, &scratch[..length], next_state)
            })
        }))
    }

    /// Does one round through the channels, for TLS or pushed-back bytes. Unlike a socket, TLS has
    /// to be flushed, and signals EOF with a `close_notify`.
    fn poll_channel_round(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Channel,
        to: &mut Channel,
    ) -> Poll<State> {
        let mut to = Pin::new(to);
        if let Some(Backlog::Copied(bytes)) = &mut self.backlog {
            let Ok(written) = ready!(to.poll_write(cx, bytes)) else {
                return Poll::Ready(State::WriteFailed);
            };
            bytes.advance(written);
            if bytes.is_empty() {
                self.backlog = None;
            }
            self.progressed = true;
            return Poll::Ready(State::Open);
        }
        if ready!(to.as_mut().poll_flush(cx)).is_err() {
            return Poll::Ready(State::WriteFailed);
        }
        scratch::with(|scratch| {
            let mut buffer = ReadBuf::new(scratch);
            match ready!(Pin::new(from).poll_read(cx, &mut buffer)) {
                Ok(()) if buffer.filled().is_empty() => {
                    return to.poll_shutdown(cx).map(|_| State::EofForwarded);
                }
                Ok(()) => self.progressed = true,
                // The peer closed without a close_notify. Forward that as a FIN without one too.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    return Poll::Ready(State::Eof);
                }
                Err(_) => return Poll::Ready(State::ReadFailed),
            }
            let rest = match to.poll_write(cx, buffer.filled()) {
                Poll::Ready(Err(_)) => return Poll::Ready(State::WriteFailed),
                Poll::Ready(Ok(written)) => &buffer.filled()[written..],
                Poll::Pending => buffer.filled(),
            };
            self.backlog = (!rest.is_empty()).then(|| Backlog::of(rest));
            Poll::Ready(State::Open)
        })
    }

    /// Writes `bytes`, and keeps what the socket does not accept as the backlog. `next_state` is
    /// the state that the read found after those bytes.
    fn write(&mut self, to: BorrowedFd<'_>, bytes: &[u8], next_state: State) -> State {
        if bytes.is_empty() {
            return next_state;
        }
        self.record_read(bytes.len());
        // `MSG_MORE` lets the last bytes share a packet with the FIN that follows at once.
        let flags = if next_state == State::Eof { SendFlags::MORE } else { SendFlags::empty() };
        let written = send(to, bytes, flags | SendFlags::NOSIGNAL);
        let rest = &bytes[written.unwrap_or(0)..];
        if rest.is_empty() || next_state == State::ReadFailed {
            return next_state;
        }
        self.backlog = Some(Backlog::of(rest));
        after_write(written.map(|_| ()).map_err(Into::into))
    }

    /// Moves bytes through a pipe, and returns the new state. Returns `None` if nothing was moved.
    /// An ordinary read must then find out why, because `splice` reports urgent data in the same
    /// way as an empty socket or EOF.
    fn splice(
        &mut self,
        from: BorrowedFd<'_>,
        to: BorrowedFd<'_>,
        readable: &mut Readiness<'_>,
    ) -> Option<State> {
        let mut pipe = Pipe::take()?;
        let length = match pipe.fill(from) {
            Ok(length @ 1..) => length,
            Err(error) if is_fatal(&error) => {
                pipe.give_back();
                return Some(State::ReadFailed);
            }
            _ => {
                pipe.give_back();
                return None;
            }
        };
        self.record_read(length);
        self.backlog = Some(Backlog::Spliced(pipe));
        let state = after_write(self.flush(to));
        // A short splice may mean a full pipe rather than an empty socket. A peek is the cheapest
        // way to tell.
        match recv(from, &mut [0], RecvFlags::PEEK) {
            Ok(_) => {}
            Err(Errno::AGAIN) => readable.clear_ready(),
            Err(_) => return Some(State::ReadFailed),
        }
        Some(state)
    }

    fn record_read(&mut self, length: usize) {
        self.progressed = true;
        self.uncounted += length;
        self.use_splice = length >= SPLICE_THRESHOLD;
    }

    /// Makes one attempt to write the backlog.
    fn flush(&mut self, to: BorrowedFd<'_>) -> io::Result<()> {
        match &mut self.backlog {
            Some(Backlog::Copied(bytes)) => bytes.advance(send(to, bytes, SendFlags::NOSIGNAL)?),
            Some(Backlog::Spliced(pipe)) => pipe.drain(to)?,
            None => {}
        }
        self.progressed = true;
        self.backlog = match self.backlog.take() {
            Some(Backlog::Copied(bytes)) if bytes.is_empty() => None,
            Some(Backlog::Spliced(pipe)) if pipe.is_empty() => {
                pipe.give_back();
                None
            }
            rest => rest,
        };
        Ok(())
    }

    fn forward_eof(&mut self, to: &mut Channel) {
        if self.state == State::Eof {
            self.state = State::EofForwarded;
            to.stream().shutdown_write();
        }
    }
}

/// Reads into `scratch`. Returns the number of bytes, and the state that follows them: still open,
/// EOF, or an error.
fn read(from: &Stream, scratch: &mut [u8], readable: &mut Readiness<'_>) -> (usize, State) {
    let mut length = 0;
    while length < scratch.len() {
        match recv(from, &mut scratch[length..], RecvFlags::empty()) {
            Ok((0, _)) => return (length, State::Eof),
            Ok((more, _)) => length += more,
            Err(Errno::AGAIN) => break,
            Err(_) => return (length, State::ReadFailed),
        }
        if !from.may_hold_more() {
            break;
        }
    }
    if length < scratch.len() {
        readable.clear_ready();
    }
    (length, State::Open)
}

fn after_write(result: io::Result<()>) -> State {
    if result.is_err_and(|error| is_fatal(&error)) { State::WriteFailed } else { State::Open }
}

fn is_fatal(error: &io::Error) -> bool {
    error.kind() != io::ErrorKind::WouldBlock
}

/// The smallest read after which `splice` is used. Below this, two copies cost less than the pipe's
/// bookkeeping and the extra system call.
const SPLICE_THRESHOLD: usize = 16 << 10;

/// The most rounds in one direction before the task yields, so that one fast stream cannot starve
/// the worker's other connections.
const ROUNDS_PER_POLL: usize = 16;

/// The task also yields after this many bytes, which is what [`ROUNDS_PER_POLL`] rounds can copy. A
/// round that splices can move eight times as much as one that copies.
const BYTES_PER_POLL: usize = 1 << 20;
