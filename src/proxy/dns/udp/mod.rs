//! DNS from UDP clients. `decide` and `queries` make the decisions, and this file connects them to
//! the sockets.

mod offload;

use std::{
    net::SocketAddr,
    rc::{Rc, Weak},
    time::Instant,
};

use super::{
    context::{QueryContext, QuerySource},
    decide::{Decision, OutgoingQuery},
    finish::ForwardedQuery,
    queries::{self, Event, Finished, Queries, QueryIo, Settings},
    stream::{Recipient, StreamForwarder},
};
use crate::{
    config::Endpoint,
    net::datagram::SocketToken,
    observe::{DropReason, FailureReason},
    proxy::{
        LiveListener,
        datagram::{
            Client, Forwarder, PollContext, Request, Sockets, earliest,
            flow_limit::LimitHandle,
            offload::Offload,
            shared_sockets::{Received, SharedSockets},
        },
    },
    sys::{Outgoing, RecvBatch, ReturnPath},
    upstream::{ActiveGuard, Fallback, Pool, PoolId, Unreachable},
    wire::dns::{Message, edns::Removal},
};

/// The DNS queries and upstream sockets of one listening socket on one worker.
pub struct Dns {
    /// It comes first, so that the fast path stops using the sockets before they close.
    offload: Option<Box<Offload>>,
    queries: Queries<Requester, Target>,
    sockets: SharedSockets,
    /// The answers that have not come from an upstream socket. They are sent in one batch.
    local_answers: Vec<(ReturnPath, Vec<u8>)>,
    /// Takes the queries for pools that are reached over TCP or TLS.
    streams: Rc<StreamForwarder>,
    listening: Weak<Sockets>,
}

/// The client of a query, and what to remove from its answer.
struct Requester {
    client: Client,
    removal: Option<Removal>,
}

/// An upstream, and the shared socket that reaches it.
#[derive(Clone, Copy)]
struct Target {
    pool: PoolId,
    upstream: SocketAddr,
    socket: SocketToken,
}

impl Dns {
    pub fn new(limit: LimitHandle, live: Rc<LiveListener>, listening: Weak<Sockets>) -> Self {
        Self {
            offload: None,
            queries: Queries::new(),
            sockets: SharedSockets::new(limit),
            local_answers: Vec::new(),
            streams: StreamForwarder::new(live),
            listening,
        }
    }

    /// Returns the queries, and what they need for their I/O.
    fn split<'a>(
        &'a mut self,
        context: PollContext<'a>,
    ) -> (&'a mut Queries<Requester, Target>, SocketIo<'a>) {
        let io = SocketIo {
            context,
            sockets: &mut self.sockets,
            local_answers: &mut self.local_answers,
        };
        (&mut self.queries, io)
    }

    fn forward(&mut self, context: PollContext<'_>, client: Client, forward: &OutgoingQuery<'_>) {
        let OutgoingQuery { pool, ref query, removal } = *forward;
        let (queries, mut io) = self.split(context);
        match io.pick_from(pool, &client, query, &[]) {
            Ok(target) => {
                queries.handle_query(&mut io, Requester { client, removal }, query, target)
            }
            Err(why) => {
                context.listener.drop_unreachable(Some(client.address().ip()), pool, &why);
                io.fail(&client, ForwardedQuery::unsent(query, removal, context.now, Some(pool)));
            }
        }
    }

    fn forward_over_stream(
        &mut self,
        context: PollContext<'_>,
        client: Client,
        forward: &OutgoingQuery<'_>,
    ) {
        // The answer to a zone transfer may be many messages, so the client has to use TCP too.
        if let Some(query) = Message::parse(&forward.query).filter(|query| query.is_zone_transfer())
        {
            let answer = query.truncated_response();
            query_context(context, &client).record_local_answer(&forward.query, &answer);
            self.local_answers.push((client.path, answer));
            return;
        }
        let recipient = Recipient::Datagram(client, context.sockets.bound, self.listening.clone());
        self.streams.forward(context.listener, recipient, forward, context.now);
    }

    /// Sends the staged queries and answers. A send can report an ICMP error, which makes more
    /// queries be resent. The loop ends because each query has a limited number of attempts.
    fn flush(&mut self, context: PollContext<'_>) {
        let mut refused_by = self.sockets.flush(context);
        while let Some(upstream) = refused_by.pop() {
            self.take_back_refused(context, upstream);
            let (queries, mut io) = self.split(context);
            queries.handle_refusal(&mut io, upstream);
            refused_by.extend(self.sockets.flush(context));
        }
        if !self.local_answers.is_empty() {
            let answers = std::mem::take(&mut self.local_answers);
            let replies =
                answers.iter().map(|(path, payload)| Outgoing { path: Some(*path), payload });
            context.reply(&replies.collect::<Vec<_>>());
        }
    }
}

impl Forwarder for Dns {
    fn handle_requests(&mut self, context: PollContext<'_>, requests: &[Request<'_>]) {
        for Request { client, payload } in requests {
            match query_context(context, client).decide(payload) {
                Decision::Forward(forward) if forward.pool.config.takes_dns_over_tcp_only() => {
                    self.forward_over_stream(context, *client, &forward)
                }
                Decision::Forward(forward) => self.forward(context, *client, &forward),
                Decision::Answer(answer) => self.local_answers.push((client.path, answer)),
                Decision::Drop => {}
            }
        }
        self.flush(context);
        Offload::handle_requests(&mut self.offload, context, &mut self.sockets, requests);
    }

    fn receive(
        &mut self,
        context: PollContext<'_>,
        socket: SocketToken,
        batch: &mut RecvBatch,
        clients: &mut Vec<Option<ReturnPath>>,
    ) {
        let received = self.sockets.receive(context, socket, batch);
        match received {
            Received::Replies(_) => self.take_back_answered(context, socket, batch, clients.len()),
            Received::Refusal(upstream) => self.take_back_refused(context, upstream),
            Received::Nothing => {}
        }
        let (queries, mut io) = self.split(context);
        match received {
            Received::Replies(upstream) => batch.edit_from(clients.len(), |reply| {
                let finished = queries.handle_reply(&mut io, upstream, socket, reply);
                clients.push(finished.as_ref().map(|finished| finished.client.client.path));
                io.handle_answer(&finished?, reply)
            }),
            Received::Refusal(upstream) => queries.handle_refusal(&mut io, upstream),
            Received::Nothing => {}
        }
    }

    fn handle_time(&mut self, context: PollContext<'_>) -> Option<Instant> {
        let offload_deadline = self.take_back_late(context);
        let (queries, mut io) = self.split(context);
        queries.handle_time(&mut io);
        self.flush(context);
        earliest([
            self.queries.deadline(context.listener.config.response_timeout()),
            offload_deadline,
            self.sockets.handle_time(context),
        ])
    }

    fn awaits_reply(&self, since: Instant) -> bool {
        self.queries.any_since(since)
            || self.streams.any_since(since)
            || self.offload.as_ref().is_some_and(|offload| offload.any_since(since))
    }

    fn take_kernel_drops(&mut self) -> u64 {
        self.sockets.take_kernel_drops()
    }
}

fn query_context<'a>(context: PollContext<'a>, client: &'a Client) -> QueryContext<'a> {
    let source = QuerySource::Datagram(client, context.sockets.bound);
    QueryContext { listener: context.listener, source, now: context.now }
}

impl queries::Target for Target {
    type Upstream = SocketAddr;

    fn upstream(&self) -> SocketAddr {
        self.upstream
    }

    fn socket(&self) -> SocketToken {
        self.socket
    }

    fn address(&self) -> Endpoint {
        Endpoint::Ip(self.upstream)
    }
}

/// The [`QueryIo`] for upstreams that are reached over UDP.
struct SocketIo<'a> {
    context: PollContext<'a>,
    sockets: &'a mut SharedSockets,
    local_answers: &'a mut Vec<(ReturnPath, Vec<u8>)>,
}

impl SocketIo<'_> {
    /// Picks an upstream of `pool` that is not in `tried`, and a socket to reach it on.
    fn pick_from(
        &mut self,
        pool: &Pool,
        client: &Client,
        query: &[u8],
        tried: &[SocketAddr],
    ) -> Result<Target, Unreachable> {
        let hash_key = query_context(self.context, client).hash_key(pool, query);
        let mut tried = tried.to_vec();
        let mut dial_error = None;
        for _ in 0..queries::MAX_ATTEMPTS {
            // An upstream that is down may send SERVFAIL at once, which would beat a slow but
            // correct answer from another one.
            let upstream = match pool.pick_address(hash_key, Fallback::AvoidDown, &tried) {
                Ok(upstream) => upstream,
                Err(none_left) => return Err(dial_error.unwrap_or(none_left)),
            };
            match self.sockets.shared(PollContext { pool, ..self.context }, upstream, 0) {
                Ok(socket) => return Ok(Target { pool: pool.id(), upstream, socket }),
                Err(error) => dial_error = Some(Unreachable::Dial(error)),
            }
            tried.push(upstream);
        }
        Err(dial_error.unwrap_or(Unreachable::NoneAvailable))
    }

    /// Returns what the client gets in place of `answer`, if it does not get that unchanged.
    fn handle_answer(
        &self,
        finished: &Finished<Requester, Target>,
        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let address = Endpoint::Ip(finished.target.upstream);
        let forwarded = forwarded(self.context, finished, &address);
        let upstream = forwarded.pool.and_then(|pool| pool.find(finished.target.upstream));
        let context = query_context(self.context, &finished.client.client);
        context.handle_answer(forwarded, upstream.map(AsRef::as_ref), answer)
    }

    fn fail(&mut self, client: &Client, forwarded: ForwardedQuery<'_>) {
        if let Some(answer) = query_context(self.context, client).handle_failure(forwarded) {
            self.local_answers.push((client.path, answer));
        }
    }
}

fn forwarded<'a>(
    context: PollContext<'a>,
    finished: &'a Finished<Requester, Target>,
    address: &'a Endpoint,
) -> ForwardedQuery<'a> {
    ForwardedQuery {
        query: &finished.query,
        removal: finished.client.removal,
        began: finished.began,
        pool: context.listener.router.pool_with_id(finished.target.pool).map(AsRef::as_ref),
        address: Some(address),
        sent: finished.sent,
        failure: finished.failure,
        earlier: &finished.earlier,
    }
}

impl QueryIo<Requester, Target> for SocketIo<'_> {
    fn now(&self) -> Instant {
        self.context.now
    }

    fn settings(&self) -> Settings {
        Settings::of(&self.context.listener.config)
    }

    fn draw_id(&mut self, target: &Target) -> Option<u16> {
        // IDs must be unpredictable. The thread-local generator is cryptographically secure.
        let id: u16 = rand::random();
        self.sockets.reserve_id(target.socket, id.into()).then_some(id)
    }

    fn pick_target(
        &mut self,
        requester: &Requester,
        query: &[u8],
        tried: &[SocketAddr],
        _: &Target,
    ) -> Option<Target> {
        let pool = query_context(self.context, &requester.client).pool_for(query)?;
        // A reload may have moved the query to a pool that must not get datagrams.
        if pool.config.takes_dns_over_tcp_only() {
            return None;
        }
        self.pick_from(pool, &requester.client, query, tried).ok()
    }

    fn send(
        &mut self,
        target: &Target,
        requester: &Requester,
        query: &[u8],
    ) -> Option<ActiveGuard> {
        let context = self.context.for_pool(target.pool);
        self.sockets.stage(context, target.socket, &requester.client, query);
        context.pool.count_active_query(target.upstream)
    }

    fn is_unavailable(&self, target: &Target) -> bool {
        !self.context.for_pool(target.pool).pool.keeps_affinity(target.upstream)
    }

    fn give_up(&mut self, finished: Finished<Requester, Target>) {
        let address = Endpoint::Ip(finished.target.upstream);
        self.fail(&finished.client.client, forwarded(self.context, &finished, &address));
    }

    fn report(&mut self, event: Event<'_, Target>) {
        let listener = self.context.listener;
        match event {
            Event::Expired(expiry) => listener.count_drops(expiry.into(), 1),
            Event::Lost => listener.count_drops(DropReason::NoUpstream, 1),
            Event::Resent => listener.counters.local().resends.add(1),
            Event::Silent(target) => {
                let pool = self.context.for_pool(target.pool).pool;
                if let Some(upstream) = pool.find(target.upstream) {
                    pool.report_failure(upstream, FailureReason::NoReply, &queries::SILENCE);
                }
            }
        }
    }
}
