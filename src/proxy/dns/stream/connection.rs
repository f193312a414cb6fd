//! A connection to an upstream, on which the queries of many clients are pipelined.
//!
//! This file has the connection's state. `connection_task` owns its socket.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use hashlink::LinkedHashMap;

use crate::{
    config::{Endpoint, HostName},
    net::{
        channel::Channel,
        datagram::SocketToken,
        dial::{DialError, FirstBytes},
    },
    proxy::dns::queries,
    upstream::{Pool, Upstream},
    wire::{dns::frame, proxy_protocol::AddressPair},
};

pub struct UpstreamConnection {
    token: SocketToken,
    pub upstream: Arc<Upstream>,
    /// The generation of the pool that last picked the connection.
    pub pool: RefCell<Arc<Pool>>,
    pub dial_target: DialTarget,
    sharing: Sharing,
    /// The queries that are still to be written, each with its length prefix.
    pub outgoing: RefCell<Vec<u8>>,
    /// The ID of each query that the upstream may still answer, and when it was sent. The oldest is
    /// first.
    in_flight: RefCell<LinkedHashMap<u16, Instant>>,
    next_id: Cell<u16>,
    /// When the last reply arrived, or else when the connection was opened.
    last_reply: Cell<Instant>,
    /// How many queries have been sent on the connection.
    queries_sent: Cell<u64>,
    state: Cell<State>,
    waker: Cell<Option<Waker>>,
}

/// Where a connection goes, and on whose behalf.
#[derive(Clone)]
pub struct DialTarget {
    /// The upstream's address, with `same_port` applied.
    pub address: Endpoint,
    pub host: Option<HostName>,
    /// The client's addresses, if the upstream is told them.
    pub client: Option<AddressPair>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Shared,
    /// The connection carries one query, which must neither wait for others nor harm them.
    SingleQuery,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    Closed,
    /// The upstream closed the connection without a reply. One of the queries may be the cause.
    Aborted,
}

/// Identifies an upstream by its `Arc` pointer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UpstreamId(usize);

impl UpstreamId {
    pub fn of(upstream: &Arc<Upstream>) -> Self {
        Self(Arc::as_ptr(upstream).addr())
    }
}

impl queries::Target for Rc<UpstreamConnection> {
    type Upstream = UpstreamId;

    fn upstream(&self) -> UpstreamId {
        UpstreamId::of(&self.upstream)
    }

    fn address(&self) -> Endpoint {
        self.upstream.address.clone()
    }

    fn socket(&self) -> SocketToken {
        self.token
    }
}

impl UpstreamConnection {
    pub fn new(
        token: SocketToken,
        pool: Arc<Pool>,
        upstream: Arc<Upstream>,
        dial_target: DialTarget,
        sharing: Sharing,
        now: Instant,
    ) -> Rc<Self> {
        Rc::new(Self {
            token,
            upstream,
            pool: RefCell::new(pool),
            dial_target,
            sharing,
            outgoing: RefCell::default(),
            in_flight: RefCell::default(),
            next_id: Cell::new(rand::random()),
            last_reply: Cell::new(now),
            queries_sent: Cell::new(0),
            state: Cell::new(State::Open),
            waker: Cell::new(None),
        })
    }

    pub async fn dial(&self, timeout: Duration) -> Result<Channel, DialError> {
        let pool = self.pool.borrow().clone();
        let DialTarget { address, host, client } = &self.dial_target;
        let connect = pool.dialler.connect(
            address,
            host.as_ref(),
            client.as_ref(),
            None,
            FirstBytes::Unknown,
        );
        let mut channel =
            tokio::time::timeout(timeout, connect).await.map_err(|_| DialError::TimedOut)??;
        self.upstream.counters.local().connections.add(1);
        channel.meter.traffic = Some(self.upstream.traffic.clone());
        Ok(channel)
    }

    /// Returns whether the connection may get another query.
    pub fn has_room(&self) -> bool {
        self.queries_in_flight() < MAX_IN_FLIGHT && self.outgoing.borrow().len() < MAX_UNSENT
    }

    /// Returns whether a new query should rather go on another connection.
    pub fn is_busy(&self, now: Instant) -> bool {
        self.queries_in_flight() >= BUSY_IN_FLIGHT || self.is_stalled(now)
    }

    /// Returns whether the query `id` seems to suffer from head-of-line blocking. Some servers
    /// answer the queries of a connection one after the other.
    pub fn is_blocked(&self, id: u16, now: Instant) -> bool {
        let in_flight = self.in_flight.borrow();
        let is_first = in_flight.front().is_some_and(|(&first, _)| first == id);
        in_flight.contains_key(&id) && !is_first && self.is_stalled(now)
    }

    fn is_stalled(&self, now: Instant) -> bool {
        let oldest = self.in_flight.borrow().front().map(|(_, &sent)| sent);
        oldest.is_some_and(|sent| sent.max(self.last_reply.get()) + STALL <= now)
    }

    pub fn was_aborted(&self) -> bool {
        self.state.get() == State::Aborted
    }

    pub fn has_carried_several_queries(&self) -> bool {
        self.queries_sent.get() > 1
    }

    /// Returns whether the connection takes no more queries. It has been idle, or it is dead.
    pub fn is_retired(&self, now: Instant) -> bool {
        self.state.get() != State::Open || self.idle_deadline() <= now
    }

    pub fn queries_in_flight(&self) -> usize {
        self.in_flight.borrow().len()
    }

    /// Returns the next ID that no unanswered query has.
    pub fn draw_id(&self) -> Option<u16> {
        let in_flight = self.in_flight.borrow();
        let first = self.next_id.get();
        let mut ids = (0..=u16::MAX).map(|offset| first.wrapping_add(offset));
        let id = ids.find(|id| !in_flight.contains_key(id))?;
        self.next_id.set(id.wrapping_add(1));
        Some(id)
    }

    /// Queues `query`, whose ID is `id`.
    pub fn send(&self, id: u16, query: &[u8], now: Instant) {
        self.in_flight.borrow_mut().insert(id, now);
        self.queries_sent.update(|sent| sent + 1);
        frame::write(query, &mut self.outgoing.borrow_mut());
        self.wake();
    }

    /// Returns whether a query with this ID was waiting for a reply.
    pub fn handle_reply(&self, id: u16, now: Instant) -> bool {
        let was_waiting = self.in_flight.borrow_mut().remove(&id).is_some();
        if was_waiting {
            self.last_reply.set(now);
        }
        was_waiting
    }

    /// Forgets the queries that are older than `timeout`. Returns when to call this again, or
    /// `None` if the socket is no longer needed.
    pub fn handle_time(&self, now: Instant, timeout: Duration) -> Option<Instant> {
        let mut in_flight = self.in_flight.borrow_mut();
        while in_flight.front().is_some_and(|(_, &sent)| sent + timeout <= now) {
            in_flight.pop_front();
        }
        match in_flight.front() {
            _ if self.state.get() != State::Open => None,
            Some((_, &sent)) => Some(sent + timeout),
            None if self.is_retired(now) || self.sharing == Sharing::SingleQuery => None,
            None => Some(self.idle_deadline()),
        }
    }

    /// Forgets all queries after the socket has failed, and returns their IDs.
    pub fn take_unanswered(&self) -> Vec<u16> {
        self.outgoing.take();
        self.in_flight.take().keys().copied().collect()
    }

    pub fn close(&self) {
        if self.state.get() == State::Open {
            self.state.set(State::Closed);
        }
        self.wake();
    }

    /// Records that the upstream has closed the connection without a reply.
    pub fn mark_as_aborted(&self) {
        self.state.set(State::Aborted);
    }

    /// Wakes the task of `cx` at the next query, or when the connection is closed.
    pub fn register_waker(&self, cx: &Context<'_>) {
        self.waker.set(Some(cx.waker().clone()));
    }

    fn wake(&self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    fn idle_deadline(&self) -> Instant {
        self.last_reply.get() + MAX_SILENCE
    }
}

/// A connection without a reply for this long is closed. Servers have few slots for connections, so
/// RFC 7766 asks clients not to keep idle ones.
const MAX_SILENCE: Duration = Duration::from_secs(10);

/// After this long without a reply to a waiting query, new queries prefer another connection. It is
/// well above the round trip to a nearby server, and well below the default of `resend_after`.
const STALL: Duration = Duration::from_millis(50);

/// With this many queries waiting, new queries prefer another connection.
const BUSY_IN_FLIGHT: usize = 256;

/// The most unanswered queries on one connection. It leaves most IDs free.
const MAX_IN_FLIGHT: usize = 4096;

/// The most bytes that may wait for an upstream that does not read.
const MAX_UNSENT: usize = 256 << 10;
