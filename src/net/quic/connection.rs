//! One QUIC connection: its timers, its packets, and the wake-ups of its streams.

use std::{
    any::Any,
    cell::{RefCell, RefMut},
    collections::{HashMap, VecDeque},
    future::poll_fn,
    net::SocketAddr,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::fast::RandomState;
use quinn_proto::{
    ConnectionError, ConnectionEvent, ConnectionHandle, Dir, EndpointEvent, Event, StreamEvent,
    StreamId, VarInt, coding::Codec,
};

use super::{
    congestion::Congestion,
    endpoint::{Endpoint, MAX_SEGMENTS},
    stream::{RecvStream, SendStream},
};
use crate::{
    observe::{PerWorker, Traffic},
    runtime::{Timer, wake_after_io_poll},
};

/// One task must call [`Self::poll_drive`] whenever it is woken, or nothing is sent.
pub struct Connection {
    endpoint: Rc<Endpoint>,
    handle: ConnectionHandle,
    pub(super) state: RefCell<State>,
    congestion: Arc<Congestion>,
    pub(super) traffic: Arc<PerWorker<Traffic>>,
    timer: Timer,
}

pub(super) struct State {
    pub quic: quinn_proto::Connection,
    /// The task that drives the connection. It is `None` while the task is running or scheduled.
    driver: Option<Waker>,
    pub readers: HashMap<StreamId, Waker, RandomState>,
    /// Each waker comes with the value that `writes` had at its stream's last write.
    pub writers: HashMap<StreamId, (u64, Waker), RandomState>,
    pub writes: u64,
    /// The streams that the client has opened. Its limit on streams bounds them.
    opened: VecDeque<StreamId>,
    pub closed: Option<Closed>,
    is_established: bool,
    /// Whether the endpoint has forgotten the connection, and may have given its handle to another.
    is_drained: bool,
}

/// Why a connection has ended.
#[derive(Clone, Debug)]
pub enum Closed {
    Locally,
    Lost(ConnectionError),
}

/// A stream that the client has opened.
pub enum Opened {
    Bidirectional(SendStream, RecvStream),
    Unidirectional(RecvStream),
}

impl Connection {
    pub(super) fn new(
        endpoint: Rc<Endpoint>,
        handle: ConnectionHandle,
        quic: quinn_proto::Connection,
        congestion: Arc<Congestion>,
        traffic: Arc<PerWorker<Traffic>>,
    ) -> Rc<Self> {
        endpoint.inbox.route.open_connections.fetch_add(1, Relaxed);
        let state = State {
            quic,
            driver: None,
            readers: HashMap::default(),
            writers: HashMap::default(),
            writes: 0,
            opened: VecDeque::new(),
            closed: None,
            is_established: false,
            is_drained: false,
        };
        Rc::new(Self {
            endpoint,
            handle,
            state: state.into(),
            congestion,
            traffic,
            timer: Timer::default(),
        })
    }

    /// Handles what has happened, polls `work`, and sends what is due.
    pub fn poll_drive<T>(
        &self,
        cx: &mut Context<'_>,
        work: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<Result<T, Closed>> {
        self.begin_poll();
        let polled = if self.state.borrow().closed.is_none() { work(cx) } else { Poll::Pending };
        self.end_poll(cx);
        match (polled, &self.state.borrow().closed) {
            (Poll::Pending, Some(closed)) => Poll::Ready(Err(closed.clone())),
            (polled, _) => polled.map(Ok),
        }
    }

    /// Drives a closed connection for the few round trips in which a client that has missed the
    /// close is told again (RFC 9000, section 10.2).
    pub async fn linger(&self) {
        poll_fn(|cx| {
            self.begin_poll();
            self.end_poll(cx);
            if self.state.borrow().is_drained { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// Returns the next stream that the client has opened. The driving task is woken for each.
    pub fn accept_stream(self: &Rc<Self>) -> Option<Opened> {
        let id = self.state.borrow_mut().opened.pop_front()?;
        let receiving = RecvStream::new(self.clone(), id);
        Some(match id.dir() {
            Dir::Bi => Opened::Bidirectional(SendStream::new(self.clone(), id), receiving),
            Dir::Uni => Opened::Unidirectional(receiving),
        })
    }

    /// Returns `None` if the client allows no such stream.
    pub fn open_unidirectional(self: &Rc<Self>) -> Option<SendStream> {
        let id = self.state.borrow_mut().quic.streams().open(Dir::Uni)?;
        Some(SendStream::new(self.clone(), id))
    }

    /// Returns whether the handshake is complete, which also validates the client's address.
    pub fn is_established(&self) -> bool {
        self.state.borrow().is_established
    }

    /// Returns whether the client may send data before the handshake is complete.
    pub fn accepts_early_data(&self) -> bool {
        self.state.borrow().quic.has_0rtt()
    }

    /// Returns what the TLS session reports about the handshake.
    pub fn handshake_data(&self) -> Option<Box<dyn Any>> {
        self.state.borrow().quic.crypto_session().handshake_data()
    }

    /// Returns the address that the client last sent from. It may not be validated.
    pub fn peer(&self) -> SocketAddr {
        self.state.borrow().quic.remote_address()
    }

    /// Returns the number of streams whose end the client has not acknowledged yet.
    pub fn unfinished_streams(&self) -> usize {
        self.state.borrow_mut().quic.streams().send_streams()
    }

    /// Returns how many bytes the client has acknowledged.
    pub fn acked_bytes(&self) -> u64 {
        self.congestion.acked_bytes()
    }

    /// Returns the client's `max_idle_timeout`, if it has one.
    pub fn client_idle_timeout(&self) -> Option<Duration> {
        // quinn offers the transport parameters only in their encoded form.
        let mut encoded = Vec::new();
        self.state.borrow().quic.crypto_session().transport_parameters().ok()??.write(&mut encoded);
        let mut rest = &encoded[..];
        let read_number = |bytes: &mut &[u8]| VarInt::decode(bytes).ok().map(VarInt::into_inner);
        loop {
            let id = read_number(&mut rest)?;
            let length = read_number(&mut rest)?;
            let mut value = rest.split_off(..usize::try_from(length).ok()?)?;
            if id == MAX_IDLE_TIMEOUT_ID {
                let milliseconds = read_number(&mut value).filter(|&number| number > 0);
                return milliseconds.map(Duration::from_millis);
            }
        }
    }

    /// Sends a packet that restarts the idle timeout of both sides.
    pub fn ping(&self) {
        self.state_and_wake_driver().quic.ping();
    }

    /// Closes the connection at once, unless it is closed. Data that is on its way may be lost.
    pub fn close(&self, code: impl Into<u32>) {
        let mut state = self.state_and_wake_driver();
        if state.closed.is_none() {
            state.quic.close(Instant::now(), code.into().into(), Bytes::new());
            self.set_closed(&mut state, Closed::Locally);
            self.transmit(&mut state);
        }
    }

    /// Closes the connection without lingering.
    pub(super) fn abandon(&self, code: u32) {
        // After a panic, the state may be broken, and a second panic would end the process.
        if !std::thread::panicking() {
            self.close(code);
        }
        let mut state = self.state_and_wake_driver();
        self.set_closed(&mut state, Closed::Locally);
        if !std::mem::replace(&mut state.is_drained, true) {
            self.endpoint.handle_event(self.handle, EndpointEvent::drained());
        }
    }

    pub(super) fn handle_event(&self, event: ConnectionEvent) {
        self.state_and_wake_driver().quic.handle_event(event);
    }

    /// Returns the state for a change after which there may be something to send.
    pub(super) fn state_and_wake_driver(&self) -> RefMut<'_, State> {
        let mut state = self.state.borrow_mut();
        state.wake_driver();
        state
    }

    fn begin_poll(&self) {
        let state = &mut *self.state.borrow_mut();
        state.driver = None;
        let now = Instant::now();
        if state.quic.poll_timeout().is_some_and(|deadline| deadline <= now) {
            state.quic.handle_timeout(now);
        }
        // As with TCP, a connection buffers only about what its path can carry.
        let window = 2 * state.quic.congestion_state().window();
        state.quic.set_send_window(window.clamp(MIN_SEND_WINDOW, MAX_SEND_WINDOW));
        self.dispatch_events(state);
    }

    fn end_poll(&self, cx: &mut Context<'_>) {
        let state = &mut *self.state.borrow_mut();
        if state.is_drained {
            return;
        }
        if self.transmit(state) == Backlog::More {
            wake_after_io_poll(cx);
        }
        // Sending can end a connection, for example once its keys are used up.
        if state.quic.is_closed() {
            self.dispatch_events(state);
        }
        if let Some(deadline) = state.quic.poll_timeout()
            && self.timer.poll(cx, deadline).is_ready()
        {
            wake_after_io_poll(cx);
        }
        state.driver = Some(cx.waker().clone());
    }

    fn dispatch_events(&self, state: &mut State) {
        while !state.is_drained
            && let Some(event) = state.quic.poll_endpoint_events()
        {
            state.is_drained = event.is_drained();
            if let Some(answer) = self.endpoint.handle_event(self.handle, event) {
                state.quic.handle_event(answer);
            }
        }
        let mut writable = Vec::new();
        while let Some(event) = state.quic.poll() {
            match event {
                Event::Connected => {
                    state.is_established = true;
                    state.readers.drain().for_each(|(_, waker)| waker.wake());
                }
                Event::ConnectionLost { reason } => self.set_closed(state, Closed::Lost(reason)),
                Event::Stream(StreamEvent::Readable { id }) => {
                    state.readers.remove(&id).into_iter().for_each(Waker::wake);
                }
                Event::Stream(StreamEvent::Writable { id }) => {
                    writable.extend(state.writers.remove(&id));
                }
                Event::Stream(StreamEvent::Stopped { id, error_code }) => {
                    // This fails only if the stream has been reset already.
                    let _ = state.quic.send_stream(id).reset(error_code);
                    writable.extend(state.writers.remove(&id));
                }
                _ => {}
            }
        }
        for direction in [Dir::Uni, Dir::Bi] {
            state.opened.extend(std::iter::from_fn(|| state.quic.streams().accept(direction)));
        }
        // The first stream to run may fill the send window, so the streams take turns.
        writable.sort_unstable_by_key(|&(write_sequence, _)| write_sequence);
        for (_, waker) in writable {
            waker.wake();
        }
    }

    fn set_closed(&self, state: &mut State, reason: Closed) {
        if state.closed.is_some() {
            return;
        }
        state.closed = Some(reason);
        self.congestion.allow_close();
        self.endpoint.inbox.route.open_connections.fetch_sub(1, Relaxed);
        state.readers.drain().for_each(|(_, waker)| waker.wake());
        state.writers.drain().for_each(|(_, (_, waker))| waker.wake());
    }

    fn transmit(&self, state: &mut State) -> Backlog {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        BUFFER.with_borrow_mut(|buffer| {
            for _ in 0..SENDS_PER_POLL {
                buffer.clear();
                let Some(transmit) = state.quic.poll_transmit(Instant::now(), MAX_SEGMENTS, buffer)
                else {
                    return Backlog::Nothing;
                };
                // A probe for a larger MTU is expected to fail at some size.
                if transmit.segment_size.unwrap_or(transmit.size) > state.quic.current_mtu().into()
                {
                    self.endpoint.send_uncounted(&transmit, buffer);
                } else {
                    self.endpoint.send(&transmit, buffer);
                }
            }
            Backlog::More
        })
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.abandon(0);
    }
}

impl State {
    pub fn wake_driver(&mut self) {
        if let Some(driver) = self.driver.take() {
            driver.wake();
        }
    }
}

/// Whether a connection may have more to send at once.
#[derive(PartialEq, Eq)]
enum Backlog {
    Nothing,
    More,
}

/// The ID of the transport parameter `max_idle_timeout` (RFC 9000, section 18.2).
const MAX_IDLE_TIMEOUT_ID: u64 = 1;

/// After this many system calls, which send up to 90 KiB, the worker's other tasks get a turn.
const SENDS_PER_POLL: usize = 4;

/// The bounds on the data that a connection holds until the client has acknowledged it. The lower
/// one takes most responses whole, and the upper one is Linux's default for TCP.
const MIN_SEND_WINDOW: u64 = 128 << 10;
const MAX_SEND_WINDOW: u64 = 4 << 20;
