//! Moves bytes both ways between two TCP sockets, and passes each side's end of input on.
//!
//! Bytes are read into the worker's one scratch buffer and written at once. A connection owns
//! memory only for what the other side would not take, so an idle one owns none. Once reads are
//! large, bytes go through a pipe and never reach user space.

use std::{
    cell::RefCell,
    io,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, Interest, ReadBuf},
    net::TcpStream,
};

use super::pipe::Pipe;

pub struct Relay {
    client: TcpStream,
    upstream: TcpStream,
    to_upstream: Direction,
    to_client: Direction,
}

impl Relay {
    pub fn new(client: TcpStream, upstream: TcpStream) -> Self {
        Self {
            client,
            upstream,
            to_upstream: Direction::default(),
            to_client: Direction::default(),
        }
    }

    /// Ready once both directions have ended.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Self { client, upstream, to_upstream, to_client } = self;
        to_upstream.advance(cx, client, upstream);
        to_client.advance(cx, upstream, client);

        // A side that takes no more may have had its last say, such as an error message, so the
        // other direction runs on to its end. A side that cannot be read is simply gone.
        let states = [to_upstream.state, to_client.state];
        if states.contains(&State::ReadFailed) || states.iter().all(|state| *state != State::Open) {
            return Poll::Ready(());
        }
        to_upstream.pass_on_end(upstream);
        to_client.pass_on_end(client);
        Poll::Pending
    }

    /// Whether any byte has moved since this was last asked.
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.to_upstream.progressed)
            | std::mem::take(&mut self.to_client.progressed)
    }
}

impl Drop for Relay {
    /// A stream that was cut short ends in a reset, so that nobody takes it for complete.
    fn drop(&mut self) {
        let Self { client, upstream, to_upstream, to_client } = self;
        for (direction, opposite, receiver) in
            [(&to_upstream, &to_client, upstream), (&to_client, &to_upstream, client)]
        {
            let source_failed = direction.state == State::ReadFailed
                || (opposite.state == State::WriteFailed && direction.state != State::EndPassedOn);
            if source_failed || direction.backlog.is_some() {
                reset_on_close(receiver);
            }
        }
    }
}

pub fn reset_on_close(stream: &TcpStream) {
    // This fails only on a socket that is dead already.
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

#[derive(Default)]
struct Direction {
    state: State,
    /// What has been read but not yet written. Nothing more is read until it is gone.
    backlog: Option<Backlog>,
    /// Whether the last read was large enough for `splice` to pay.
    bulk: bool,
    progressed: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Open,
    Ended,
    EndPassedOn,
    ReadFailed,
    WriteFailed,
}

enum Backlog {
    Copied(Bytes),
    Spliced(Pipe),
}

impl Direction {
    fn advance(&mut self, cx: &mut Context<'_>, from: &mut TcpStream, to: &TcpStream) {
        for _ in 0..ROUNDS_PER_TURN {
            if self.state != State::Open {
                return;
            }
            match self.poll_round(cx, from, to) {
                Poll::Ready(state) => self.state = state,
                Poll::Pending => return,
            }
        }
        // This asks for another turn once the event loop has looked at the other sockets.
        let _ = pin!(tokio::task::yield_now()).poll(cx);
    }

    fn poll_round(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut TcpStream,
        to: &TcpStream,
    ) -> Poll<State> {
        if self.backlog.is_some() {
            let writable = ready!(to.poll_write_ready(cx));
            return Poll::Ready(after_write(
                writable.and_then(|()| to.try_io(Interest::WRITABLE, || self.flush(to))),
            ));
        }
        if self.bulk
            && ready!(from.poll_read_ready(cx)).is_ok()
            && let Some(state) = self.splice(from, to)
        {
            return Poll::Ready(state);
        }
        SCRATCH.with_borrow_mut(|scratch| self.poll_copy(cx, from, to, scratch))
    }

    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut TcpStream,
        to: &TcpStream,
        scratch: &mut [u8],
    ) -> Poll<State> {
        let mut buffer = ReadBuf::new(scratch);
        if ready!(Pin::new(from).poll_read(cx, &mut buffer)).is_err() {
            return Poll::Ready(State::ReadFailed);
        }
        let read = buffer.filled();
        if read.is_empty() {
            return Poll::Ready(State::Ended);
        }
        self.note_read(read.len());
        // A socket nearly always has room, so this does not ask the event loop first.
        let written = send(to, read);
        let rest = &read[*written.as_ref().unwrap_or(&0)..];
        if !rest.is_empty() {
            self.backlog = Some(Backlog::Copied(Bytes::copy_from_slice(rest)));
        }
        Poll::Ready(after_write(written.map(drop)))
    }

    /// `None` if nothing was moved. A plain read must then decide why, because `splice` reports
    /// urgent data just as it does an empty socket or the end of input.
    fn splice(&mut self, from: &TcpStream, to: &TcpStream) -> Option<State> {
        let mut pipe = Pipe::take()?;
        match pipe.fill(from) {
            Ok(length @ 1..) => {
                self.note_read(length);
                self.backlog = Some(Backlog::Spliced(pipe));
                Some(after_write(self.flush(to)))
            }
            nothing => {
                pipe.give_back();
                nothing
                    .is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock)
                    .then_some(State::ReadFailed)
            }
        }
    }

    fn note_read(&mut self, length: usize) {
        self.progressed = true;
        self.bulk = length >= BULK;
    }

    /// Writes the backlog once.
    fn flush(&mut self, to: &TcpStream) -> io::Result<()> {
        match &mut self.backlog {
            Some(Backlog::Copied(bytes)) => bytes.advance(send(to, bytes)?),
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

    fn pass_on_end(&mut self, to: &TcpStream) {
        if self.state == State::Ended {
            self.state = State::EndPassedOn;
            // If the peer is gone, the other direction finds out.
            let _ = SockRef::from(to).shutdown(std::net::Shutdown::Write);
        }
    }
}

fn send(to: &TcpStream, bytes: &[u8]) -> io::Result<usize> {
    SockRef::from(to).send_with_flags(bytes, libc::MSG_NOSIGNAL)
}

fn after_write(result: io::Result<()>) -> State {
    match result {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => State::WriteFailed,
        _ => State::Open,
    }
}

thread_local! {
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; SCRATCH_SIZE].into());
}

/// Also the most that a stalled direction holds in memory.
const SCRATCH_SIZE: usize = 64 << 10;

/// Below this, two copies cost less than the pipe's bookkeeping and the extra call.
const BULK: usize = 16 << 10;

/// Bounds how long one fast stream keeps the worker from the others: a few megabytes.
const ROUNDS_PER_TURN: usize = 16;
