//! Sends queries to upstreams over TCP or TLS, and delivers their answers. `queries` makes the same
//! decisions here as it does for UDP.

use std::{
    cell::{Cell, RefCell},
    net::{IpAddr, SocketAddr},
    rc::{Rc, Weak},
    sync::Arc,
    time::Instant,
};

use tokio::sync::Notify;

use super::{
    client::StreamClient,
    connection::{Sharing, UpstreamConnection, UpstreamId},
    connection_pool::{ConnectionPool, PickedConnection},
    connection_task,
};
use crate::{
    observe::{DropReason, FailureReason},
    proxy::{
        LiveListener, WorkerListener,
        datagram::{self, PollContext},
        dns::{
            context::{QueryContext, QuerySource},
            decide::{OutgoingQuery, strip_edns},
            finish::ForwardedQuery,
            queries::{self, Event, Finished, Queries, QueryIo, Settings, Target},
        },
    },
    runtime::spawn,
    sys::Outgoing,
    upstream::{ActiveGuard, Fallback, Member, Pool, Unreachable},
    wire::dns::{Message, edns::Removal},
};

/// The open queries and the upstream connections of one listener on one worker.
pub struct StreamForwarder {
    pub(super) live: Rc<LiveListener>,
    queries: RefCell<Queries<Requester, Rc<UpstreamConnection>>>,
    pub(super) connections: RefCell<ConnectionPool>,
    /// When the timer's task wakes next. `None` while there is no such task.
    timer_due: Cell<Option<Instant>>,
    timer_moved: Notify,
}

/// Who gets the answer to a query.
pub enum Recipient {
    Stream(Rc<StreamClient>),
    /// A UDP client, with the address of the listening socket and that socket itself.
    Datagram(datagram::Client, SocketAddr, Weak<datagram::Sockets>),
}

struct Requester {
    recipient: Recipient,
    removal: Option<Removal>,
}

/// What becomes of the unanswered queries of a connection that has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Recovery {
    /// They are sent to the same upstream again, on a new socket.
    Reconnect,
    FailOver,
}

impl Recipient {
    fn client_ip(&self) -> IpAddr {
        match self {
            Self::Stream(client) => client.addresses.client.ip(),
            Self::Datagram(client, ..) => client.address().ip(),
        }
    }
}

impl StreamForwarder {
    pub fn new(live: Rc<LiveListener>) -> Rc<Self> {
        Rc::new(Self {
            live,
            queries: RefCell::new(Queries::new()),
            connections: RefCell::default(),
            timer_due: Cell::new(None),
            timer_moved: Notify::new(),
        })
    }

    /// Sends a query. A stream's client is certain to get an answer to it.
    pub fn forward(
        self: &Rc<Self>,
        listener: &WorkerListener,
        recipient: Recipient,
        forward: &OutgoingQuery<'_>,
        now: Instant,
    ) {
        let OutgoingQuery { pool, ref query, removal } = *forward;
        if let Recipient::Stream(client) = &recipient {
            client.begin_query();
        }
        let mut io = StreamIo { forwarder: self, listener, now };
        let requester = Requester { recipient, removal };
        match io.pick_from(pool, &requester.recipient, query, &[], Sharing::Shared) {
            Ok(connection) => {
                self.queries.borrow_mut().handle_query(&mut io, requester, query, connection)
            }
            Err(why) => {
                listener.drop_unreachable(Some(requester.recipient.client_ip()), pool, &why);
                io.fail(&requester, ForwardedQuery::unsent(query, removal, now, Some(pool)));
            }
        }
        self.handle_time(&mut io);
    }

    /// Returns whether any unanswered query arrived at or after `since`.
    pub fn any_since(&self, since: Instant) -> bool {
        self.queries.borrow().any_since(since)
    }

    /// Delivers `reply` if it is the first valid answer to a query. Returns whether it is a reply
    /// that the connection was waiting for.
    pub(super) fn handle_reply(
        self: &Rc<Self>,
        listener: &WorkerListener,
        from: &Rc<UpstreamConnection>,
        reply: &mut [u8],
        now: Instant,
    ) -> bool {
        let wire_id = reply.first_chunk().copied().map(u16::from_be_bytes);
        let mut io = StreamIo { forwarder: self, listener, now };
        let mut queries = self.queries.borrow_mut();
        if let Some(finished) = queries.handle_reply(&mut io, from.upstream(), from.socket(), reply)
        {
            let pool = from.pool.borrow();
            let context = io.context(&finished.client.recipient);
            let forwarded = forwarded(&finished, &pool);
            let replacement = context.handle_answer(forwarded, Some(&from.upstream), reply);
            io.deliver(&finished.client, &finished.query, replacement.as_deref().unwrap_or(reply));
        } else {
            listener.count_drops(DropReason::UnmatchedReply, 1);
        }
        // After an invalid reply the query is still open, and keeps its ID.
        wire_id.is_some_and(|id| !queries.awaits(from.socket(), id) && from.handle_reply(id, now))
    }

    /// Recovers the queries that `connection` has left unanswered.
    pub(super) fn handle_close(
        self: &Rc<Self>,
        connection: &Rc<UpstreamConnection>,
        recovery: Recovery,
    ) {
        let listener = self.live.get();
        let mut io = StreamIo { forwarder: self, listener: &listener, now: Instant::now() };
        for id in connection.take_unanswered() {
            let mut queries = self.queries.borrow_mut();
            match queries.message_for_resend(connection.socket(), id) {
                Some(query) if recovery == Recovery::Reconnect => {
                    connection.send(id, &query, io.now)
                }
                _ => queries.handle_lost(&mut io, connection.socket(), id),
            }
        }
        self.handle_time(&mut io);
    }

    /// Expires and resends queries, and then sets the timer for the next deadline.
    fn handle_time(self: &Rc<Self>, io: &mut StreamIo<'_>) {
        let mut queries = self.queries.borrow_mut();
        queries.handle_time(io);
        let Some(due) = queries.deadline(io.settings().timeout) else { return };
        match self.timer_due.get() {
            Some(earlier) if earlier <= due => return,
            Some(_) => self.timer_moved.notify_one(),
            None => spawn(self.clone().run_timer()),
        }
        self.timer_due.set(Some(due));
    }

    /// Waits until `timer_due`, and then calls [`Self::handle_time`], which may start another
    /// timer.
    async fn run_timer(self: Rc<Self>) {
        while let Some(due) = self.timer_due.get()
            && tokio::time::timeout_at(due.into(), self.timer_moved.notified()).await.is_ok()
        {
        }
        self.timer_due.set(None);
        let listener = self.live.get();
        self.handle_time(&mut StreamIo {
            forwarder: &self,
            listener: &listener,
            now: Instant::now(),
        });
    }
}

fn forwarded<'a>(
    finished: &'a Finished<Requester, Rc<UpstreamConnection>>,
    pool: &'a Pool,
) -> ForwardedQuery<'a> {
    ForwardedQuery {
        query: &finished.query,
        removal: finished.client.removal,
        began: finished.began,
        pool: Some(pool),
        address: Some(&finished.target.upstream.address),
        sent: finished.sent,
        failure: finished.failure,
        earlier: &finished.earlier,
    }
}

/// The [`QueryIo`] for upstreams that are reached over TCP or TLS.
struct StreamIo<'a> {
    forwarder: &'a Rc<StreamForwarder>,
    listener: &'a WorkerListener,
    now: Instant,
}

impl<'a> StreamIo<'a> {
    fn context<'r>(&self, recipient: &'r Recipient) -> QueryContext<'r>
    where
        'a: 'r,
    {
        match recipient {
            Recipient::Stream(client) => client.context(self.listener, self.now),
            Recipient::Datagram(client, bound, _) => QueryContext {
                listener: self.listener,
                source: QuerySource::Datagram(client, *bound),
                now: self.now,
            },
        }
    }

    /// Picks an upstream of `pool` that is not in `tried`, and a connection to reach it on.
    fn pick_from(
        &self,
        pool: &Arc<Pool>,
        recipient: &Recipient,
        query: &[u8],
        tried: &[UpstreamId],
        sharing: Sharing,
    ) -> Result<Rc<UpstreamConnection>, Unreachable> {
        let (pool, client, local_port) = match recipient {
            Recipient::Stream(client) => (client.resolved(pool), Some(client), client.local_port),
            Recipient::Datagram(_, bound, _) => (pool, None, bound.port()),
        };
        let hash_key = self.context(recipient).hash_key(pool, query);
        let mut tried = tried.to_vec();
        for _ in 0..queries::MAX_ATTEMPTS {
            let was_tried = |member: &Member| tried.contains(&UpstreamId::of(&member.upstream));
            let member = pool.pick_member(hash_key, Fallback::AvoidDown, was_tried)?;
            let mut connections = self.forwarder.connections.borrow_mut();
            if let Some(picked) =
                connections.pick((pool, member), client, local_port, sharing, self.now)
            {
                return Ok(self.start(picked));
            }
            tried.push(UpstreamId::of(&member.upstream));
        }
        Err(Unreachable::NoneAvailable)
    }

    /// Opens a connection for a single query to the same upstream as `like`.
    fn open_like(&self, like: &UpstreamConnection) -> Option<Rc<UpstreamConnection>> {
        let picked = self.forwarder.connections.borrow_mut().open_like(like, self.now)?;
        Some(self.start(picked))
    }

    /// Starts the task of a connection that is new.
    fn start(&self, picked: PickedConnection) -> Rc<UpstreamConnection> {
        match picked {
            PickedConnection::Existing(connection) => connection,
            PickedConnection::New(connection, key) => {
                spawn(connection_task::run(self.forwarder.clone(), connection.clone(), key));
                connection
            }
        }
    }

    fn fail(&self, requester: &Requester, forwarded: ForwardedQuery<'_>) {
        if let Some(answer) = self.context(&requester.recipient).handle_failure(forwarded) {
            self.deliver(requester, forwarded.query, &answer);
        }
    }

    fn deliver(&self, requester: &Requester, query: &[u8], answer: &[u8]) {
        let (client, sockets) = match &requester.recipient {
            Recipient::Stream(client) => return client.finish_query(answer),
            Recipient::Datagram(client, _, sockets) => (client, sockets),
        };
        let (Some(sockets), Some(query)) = (sockets.upgrade(), Message::parse(query)) else {
            return;
        };
        let is_too_long = answer.len() > query.max_udp_answer();
        let truncated =
            is_too_long.then(|| strip_edns(query.truncated_response(), requester.removal));
        let payload = truncated.as_deref().unwrap_or(answer);
        let Self { listener, now, .. } = *self;
        let context = PollContext { listener, pool: &listener.pool, sockets: &sockets, now };
        context.reply(&[Outgoing { path: Some(client.path), payload }]);
    }
}

impl QueryIo<Requester, Rc<UpstreamConnection>> for StreamIo<'_> {
    fn now(&self) -> Instant {
        self.now
    }

    fn settings(&self) -> Settings {
        Settings::of(&self.listener.config)
    }

    fn draw_id(&mut self, connection: &Rc<UpstreamConnection>) -> Option<u16> {
        connection.draw_id()
    }

    fn pick_target(
        &mut self,
        requester: &Requester,
        query: &[u8],
        tried: &[UpstreamId],
        last: &Rc<UpstreamConnection>,
    ) -> Option<Rc<UpstreamConnection>> {
        let pool = self.context(&requester.recipient).pool_for(query)?;
        let is_same_pool = pool.id() == last.pool.borrow().id();
        // Any query on an aborted connection may be the cause. So each is tried alone, first on the
        // same upstream, and one client cannot make the queries of others fail.
        if last.was_aborted()
            && last.has_carried_several_queries()
            && is_same_pool
            && let Some(alone) = self.open_like(last)
        {
            return Some(alone);
        }
        let sharing = if last.was_aborted() { Sharing::SingleQuery } else { Sharing::Shared };
        if let Ok(connection) = self.pick_from(pool, &requester.recipient, query, tried, sharing) {
            return Some(connection);
        }
        let is_blocked = last.is_blocked(Message::parse(query)?.id(), self.now);
        if is_blocked && is_same_pool { self.open_like(last) } else { None }
    }

    fn send(
        &mut self,
        to: &Rc<UpstreamConnection>,
        _: &Requester,
        query: &[u8],
    ) -> Option<ActiveGuard> {
        to.send(u16::from_be_bytes(*query.first_chunk()?), query, self.now);
        to.pool.borrow().count_active_query_on(&to.upstream)
    }

    fn is_unavailable(&self, connection: &Rc<UpstreamConnection>) -> bool {
        let pool = self.listener.router.pool_with_id(connection.pool.borrow().id());
        !pool.is_some_and(|pool| pool.keeps_affinity_at(&connection.upstream.address))
    }

    fn give_up(&mut self, finished: Finished<Requester, Rc<UpstreamConnection>>) {
        self.fail(&finished.client, forwarded(&finished, &finished.target.pool.borrow()));
    }

    fn report(&mut self, event: Event<'_, Rc<UpstreamConnection>>) {
        match event {
            Event::Expired(expiry) => self.listener.count_drops(expiry.into(), 1),
            Event::Lost => self.listener.count_drops(DropReason::NoUpstream, 1),
            Event::Resent => self.listener.counters.local().resends.add(1),
            Event::Silent(connection) => {
                let (pool, upstream) = (connection.pool.borrow(), &connection.upstream);
                pool.report_failure(upstream, FailureReason::NoReply, &queries::SILENCE);
            }
        }
    }
}
