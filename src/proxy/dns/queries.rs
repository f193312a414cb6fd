//! Tracks each query from its first send, through any resends, to its answer or timeout. No I/O.
//!
//! A resend does not cancel earlier attempts. The first valid answer from any upstream wins, and
//! the client gets at most one.

use std::{
    collections::BTreeSet,
    hash::Hash,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::resend_policy::ResendPolicy;
use crate::{
    config::{self, Endpoint},
    net::datagram::SocketToken,
    observe::FailureReason,
    proxy::datagram::{
        earliest,
        pending::{ExpiryCause, PendingRequests, ReplyKey, RequestId},
    },
    upstream::ActiveGuard,
    wire::dns::{self, Message},
};

/// The clock, sockets and pools that [`Queries`] uses. `C` identifies a client.
pub trait QueryIo<C, T: Target> {
    fn now(&self) -> Instant;
    fn settings(&self) -> Settings;
    /// Draws a query ID. Returns `None` if that ID may not be used on the socket of `target`.
    fn draw_id(&mut self, target: &T) -> Option<u16>;
    /// Picks the target for a resend. `tried` has the upstream of each attempt so far, and `last`
    /// is the target of the latest one, whose ID `query` has.
    fn pick_target(
        &mut self,
        client: &C,
        query: &[u8],
        tried: &[T::Upstream],
        last: &T,
    ) -> Option<T>;
    /// Queues `query` for sending. The returned guard counts it as active on the upstream.
    fn send(&mut self, target: &T, client: &C, query: &[u8]) -> Option<ActiveGuard>;
    /// Returns whether the upstream is down or has been removed from the pool.
    fn is_unavailable(&self, target: &T) -> bool;
    fn report(&mut self, event: Event<'_, T>);
    /// Is called once for each query that gets no answer.
    fn give_up(&mut self, finished: Finished<C, T>);
}

/// An upstream, and the socket or the connection that reaches it.
pub trait Target {
    type Upstream: Copy + Eq + Hash;

    fn upstream(&self) -> Self::Upstream;
    fn socket(&self) -> SocketToken;

    fn address(&self) -> Endpoint;
}

/// A query that has been answered or given up.
pub struct Finished<C, T> {
    pub client: C,
    /// The query, with the client's ID.
    pub query: Box<[u8]>,
    pub began: Instant,
    /// The target that answered, or the last one tried if none did.
    pub target: T,
    /// When the query was sent to `target`.
    pub sent: Instant,
    /// How the attempt at `target` has failed. `None` if it was answered.
    pub failure: Option<FailureReason>,
    /// The attempts before the one at `target`.
    pub earlier: Vec<EarlierAttempt>,
}

/// An attempt after which its query was resent.
pub struct EarlierAttempt {
    pub upstream: Endpoint,
    pub failure: FailureReason,
    /// The time until the query was resent.
    pub waited: Duration,
}

/// The listener's `resend_after`, `resend_budget` and `response_timeout`.
#[derive(Clone, Copy)]
pub struct Settings {
    pub resend_after: Duration,
    /// The allowed resends, as a percentage of queries.
    pub budget: u32,
    pub timeout: Duration,
}

impl Settings {
    pub fn of(listener: &config::Listener) -> Self {
        Self {
            resend_after: listener.resend_after(),
            budget: listener.resend_budget(),
            timeout: listener.response_timeout(),
        }
    }
}

/// Something that [`Queries`] reports for the metrics or the passive health check.
pub enum Event<'a, T> {
    Expired(ExpiryCause),
    /// A query's connections have all failed, and no upstream is left to try.
    Lost,
    Resent,
    /// This upstream has stopped replying, and another one answered its query.
    Silent(&'a T),
}

/// The queries that are waiting for an answer.
pub struct Queries<C, T: Target> {
    pending: PendingRequests<Query<C, T>, foldhash::fast::RandomState>,
    /// The oldest query that is not late yet. Queries become late in order of arrival, so this
    /// cursor replaces a timer for each of the many that are answered in time.
    oldest_on_time: RequestId,
    /// When the query at that cursor becomes late.
    next_late: Option<Instant>,
    /// For each late query, when to consider resending it.
    timers: BTreeSet<(Instant, RequestId)>,
    /// For each upstream, the queries to resend if it refuses. Some may be finished already.
    sent: HashMap<T::Upstream, Vec<RequestId>>,
    resend_policy: ResendPolicy<T::Upstream>,
    next_cleanup: Option<Instant>,
}

struct Query<C, T> {
    client: C,
    /// The ID that the client chose, which is restored in the answer.
    client_id: u16,
    /// The query, with the ID of its latest attempt.
    message: Box<[u8]>,
    /// Only a standard query is resent. An UPDATE, for example, must not be applied twice.
    resendable: bool,
    attempts: SmallVec<[Attempt<T>; 1]>,
    timer: Option<Instant>,
}

/// One send of a query to an upstream.
struct Attempt<T> {
    target: T,
    sent: Instant,
    state: AttemptState,
    active_guard: Option<ActiveGuard>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum AttemptState {
    Waiting,
    /// ICMP has said that nothing listens at the upstream's port.
    Unreachable,
    /// The connection has failed, or the query could not be sent.
    Lost,
}

impl<C, T: Target> Queries<C, T> {
    pub fn new() -> Self {
        Self {
            pending: PendingRequests::new(),
            oldest_on_time: RequestId::FIRST,
            next_late: None,
            timers: BTreeSet::new(),
            sent: HashMap::default(),
            resend_policy: ResendPolicy::new(),
            next_cleanup: None,
        }
    }

    /// Sends a well-formed query to its first target.
    pub fn handle_query(
        &mut self,
        io: &mut impl QueryIo<C, T>,
        client: C,
        message: &[u8],
        target: T,
    ) {
        let Some(parsed) = Message::parse(message) else { return };
        self.resend_policy.handle_query(io.settings().budget);
        let query = Query {
            client,
            client_id: parsed.id(),
            message: message.into(),
            resendable: parsed.is_standard_query(),
            attempts: SmallVec::new(),
            timer: None,
        };
        let id = self.pending.insert(query, message.len(), io.now());
        self.attempt(io, id, target);
        self.next_late.get_or_insert(io.now() + io.settings().resend_after);
    }

    /// Takes over a standard query that the fast path has sent to `target` with `wire_id`.
    pub fn adopt(
        &mut self,
        settings: Settings,
        client: C,
        message: &[u8],
        target: T,
        wire_id: u16,
        sent: Instant,
    ) {
        let Some(parsed) = Message::parse(message) else { return };
        let key = ReplyKey { socket: target.socket(), id: wire_id.into() };
        let upstream = target.upstream();
        let attempt = Attempt { target, sent, state: AttemptState::Waiting, active_guard: None };
        let mut query = Query {
            client,
            client_id: parsed.id(),
            message: message.into(),
            resendable: true,
            attempts: SmallVec::from_buf([attempt]),
            timer: None,
        };
        dns::set_id(&mut query.message, wire_id);
        let id = self.pending.insert(query, message.len(), sent);
        self.pending.add_key(id, key);
        self.set_timer(id, sent + settings.resend_after);
        self.remember_sent(upstream, id);
    }

    /// Tells the resend policy of `queries` that the fast path has sent, and of the upstreams whose
    /// replies it has delivered.
    pub fn handle_offloaded(
        &mut self,
        settings: Settings,
        queries: u32,
        repliers: &[T::Upstream],
        now: Instant,
    ) {
        for _ in 0..queries {
            self.resend_policy.handle_query(settings.budget);
        }
        for &upstream in repliers {
            self.resend_policy.handle_reply(upstream, now);
        }
    }

    /// If `reply` is the first valid answer to a query, restores the client's ID in it and returns
    /// the query. Returns `None` for any other reply.
    pub fn handle_reply(
        &mut self,
        io: &mut impl QueryIo<C, T>,
        upstream: T::Upstream,
        socket: SocketToken,
        reply: &mut [u8],
    ) -> Option<Finished<C, T>> {
        let now = io.now();
        let resend_after = io.settings().resend_after;
        self.resend_policy.handle_reply(upstream, now);
        let parsed = Message::parse(reply)?;
        let id = self.pending.find(ReplyKey { socket, id: parsed.id().into() })?;
        // Check the question before removing the query, so that a forged reply cannot make us drop
        // the real answer.
        let query = self.pending.get(id)?;
        let asked = Message::parse(&query.message)?;
        if !parsed.is_response_to(asked) || parsed.is_for_other_subnet_than(asked) {
            return None;
        }
        let winner = query.attempts.iter().position(|attempt| attempt.target.socket() == socket)?;
        let query = self.pending.remove(id)?;
        self.cancel_timer(id, query.timer);

        // A prompt answer shows that the name is not slow, so the earlier upstreams are at fault.
        let is_prompt = now < query.attempts[winner].sent + resend_after;
        for loser in &query.attempts[..winner] {
            if let Some(active_guard) = &loser.active_guard {
                active_guard.upstream().report_delay(now - loser.sent);
            }
            let upstream = loser.target.upstream();
            if is_prompt
                && loser.state != AttemptState::Unreachable
                && self.resend_policy.handle_answered_elsewhere(upstream, now, resend_after)
            {
                io.report(Event::Silent(&loser.target));
            }
        }
        dns::set_id(reply, query.client_id);
        query.finish(winner)
    }

    /// Returns whether an open query was sent on `socket` with `wire_id`.
    pub fn awaits(&self, socket: SocketToken, wire_id: u16) -> bool {
        !self.pending.is_free(ReplyKey { socket, id: wire_id.into() })
    }

    /// Returns the open query that was sent on `socket` with `wire_id`, if it may be sent twice.
    pub fn message_for_resend(&self, socket: SocketToken, wire_id: u16) -> Option<Vec<u8>> {
        let query =
            self.pending.get(self.pending.find(ReplyKey { socket, id: wire_id.into() })?)?;
        let mut message = query.resendable.then(|| query.message.to_vec())?;
        dns::set_id(&mut message, wire_id);
        Some(message)
    }

    /// Handles the failure of the connection on which a query was sent with `wire_id`. The query is
    /// resent at once, without using the resend budget, or else given up.
    pub fn handle_lost(&mut self, io: &mut impl QueryIo<C, T>, socket: SocketToken, wire_id: u16) {
        let Some(id) = self.pending.find(ReplyKey { socket, id: wire_id.into() }) else { return };
        let Some(query) = self.pending.get_mut(id) else { return };
        let Some(lost) = query.attempts.iter().position(|each| each.target.socket() == socket)
        else {
            return;
        };
        query.attempts[lost].fail(AttemptState::Lost);
        if lost + 1 == query.attempts.len() {
            self.resend(io, id);
        }
        let all_attempts_failed =
            |query: &Query<C, T>| query.attempts.iter().all(Attempt::has_failed);
        if self.pending.get(id).is_some_and(all_attempts_failed)
            && let Some(query) = self.pending.remove(id)
        {
            self.give_up(io, id, query);
            io.report(Event::Lost);
        }
    }

    /// Handles an ICMP error from `upstream`. Nothing is listening there, so every query that is
    /// waiting for it is resent at once, without using the resend budget.
    pub fn handle_refusal(&mut self, io: &mut impl QueryIo<C, T>, upstream: T::Upstream) {
        let mut resent = 0;
        for id in self.sent.remove(&upstream).unwrap_or_default() {
            let last = self.pending.get_mut(id).and_then(|query| query.attempts.last_mut());
            if let Some(attempt) = last.filter(|attempt| attempt.target.upstream() == upstream) {
                attempt.fail(AttemptState::Unreachable);
                if resent < RESENDS_PER_ROUND {
                    resent += 1;
                    self.resend(io, id);
                } else {
                    self.set_timer(id, io.now());
                }
            }
        }
    }

    /// Expires old queries, and resends late ones as far as the resend policy allows.
    pub fn handle_time(&mut self, io: &mut impl QueryIo<C, T>) {
        let now = io.now();
        let Settings { resend_after, timeout, .. } = io.settings();
        while let Some((id, query, expiry)) = self.pending.pop_expired(now, timeout) {
            self.give_up(io, id, query);
            io.report(Event::Expired(expiry));
        }
        self.arm_resend_timers(now, resend_after);
        for _ in 0..RESENDS_PER_ROUND {
            let Some(&(due, id)) = self.timers.first().filter(|&&(due, _)| due <= now) else {
                break;
            };
            self.timers.remove(&(due, id));
            let Some(last) = self.pending.get(id).and_then(|query| query.attempts.last()) else {
                continue;
            };
            // An overloaded upstream fails its checks but goes on replying. Its queries must not be
            // resent freely, because that would add to the overload.
            let upstream = last.target.upstream();
            let is_gone = io.is_unavailable(&last.target)
                && self.resend_policy.is_silent(upstream, now, resend_after);
            if last.has_failed()
                || is_gone
                || self.resend_policy.allow_resend(upstream, now, resend_after)
            {
                self.resend(io, id);
            } else {
                // Check again soon, since a probe may show by then that the upstream is dead.
                self.set_timer(id, now + resend_after / RECHECKS_PER_INTERVAL);
            }
        }
        if self.next_cleanup.is_none_or(|due| due <= now) {
            self.next_cleanup = Some(now + CLEANUP_INTERVAL);
            self.sent.retain(|_, ids| ids.iter().any(|&id| self.pending.get(id).is_some()));
            self.resend_policy.forget_inactive(now, CLEANUP_INTERVAL);
        }
    }

    /// Returns when [`Self::handle_time`] has to be called next.
    pub fn deadline(&self, timeout: Duration) -> Option<Instant> {
        earliest([
            self.timers.first().map(|&(due, _)| due),
            self.next_late,
            self.pending.deadline(timeout),
        ])
    }

    /// Returns whether any unanswered query arrived at or after `since`.
    pub fn any_since(&self, since: Instant) -> bool {
        self.pending.any_since(since)
    }

    /// Ends a query that has been removed from the table without an answer.
    fn give_up(&mut self, io: &mut impl QueryIo<C, T>, id: RequestId, query: Query<C, T>) {
        self.cancel_timer(id, query.timer);
        let last = query.attempts.len().saturating_sub(1);
        let failure = query.attempts.last().map(Attempt::failure);
        if let Some(finished) = query.finish(last) {
            io.give_up(Finished { failure, ..finished });
        }
    }

    /// Advances `oldest_on_time`, and starts a timer for each query that has become late.
    fn arm_resend_timers(&mut self, now: Instant, resend_after: Duration) {
        self.next_late = None;
        while let Some(query) = self.pending.seek(&mut self.oldest_on_time) {
            if let [first] = &query.attempts[..]
                && query.timer.is_none()
                && query.may_be_resent()
            {
                let due = first.sent + resend_after;
                if now < due {
                    self.next_late = Some(due);
                    return;
                }
                self.set_timer(self.oldest_on_time, due);
            }
            self.oldest_on_time = self.oldest_on_time.next();
        }
    }

    /// Sends a query to a new target, if it has attempts left.
    fn resend(&mut self, io: &mut impl QueryIo<C, T>, id: RequestId) {
        let Some(query) = self.pending.get(id).filter(|query| query.may_be_resent()) else {
            return;
        };
        let tried: Vec<_> =
            query.attempts.iter().map(|attempt| attempt.target.upstream()).collect();
        let Some(last) = query.attempts.last() else { return };
        if let Some(target) = io.pick_target(&query.client, &query.message, &tried, &last.target) {
            io.report(Event::Resent);
            self.attempt(io, id, target);
        } else {
            // Another upstream may be up by then.
            self.set_timer(id, io.now() + io.settings().resend_after);
        }
    }

    /// Gives a query a new ID, and sends it to `target`.
    fn attempt(&mut self, io: &mut impl QueryIo<C, T>, id: RequestId, target: T) {
        let key = |wire_id: u16| ReplyKey { socket: target.socket(), id: wire_id.into() };
        let mut candidates =
            std::iter::repeat_with(|| io.draw_id(&target)).take(MAX_ID_DRAWS).flatten();
        let wire_id = candidates.find(|&wire_id| self.pending.is_free(key(wire_id)));
        if let Some(wire_id) = wire_id {
            self.pending.add_key(id, key(wire_id));
        }

        let Some(query) = self.pending.get_mut(id) else { return };
        let upstream = target.upstream();
        let mut attempt =
            Attempt { target, sent: io.now(), state: AttemptState::Lost, active_guard: None };
        if let Some(wire_id) = wire_id {
            dns::set_id(&mut query.message, wire_id);
            attempt.active_guard = io.send(&attempt.target, &query.client, &query.message);
            attempt.state = AttemptState::Waiting;
        }
        query.attempts.push(attempt);
        if !query.may_be_resent() {
            let timer = query.timer.take();
            return self.cancel_timer(id, timer);
        }
        if query.attempts.len() > 1 {
            self.set_timer(id, io.now() + io.settings().resend_after);
        }
        self.remember_sent(upstream, id);
    }

    /// Adds a query to those that are resent if `upstream` refuses.
    fn remember_sent(&mut self, upstream: T::Upstream, id: RequestId) {
        // Finished queries are removed from the list only when it would otherwise have to grow.
        let sent = self.sent.entry(upstream).or_default();
        if sent.len() == sent.capacity() {
            sent.retain(|&id| self.pending.get(id).is_some());
            sent.reserve(sent.len());
        }
        sent.push(id);
    }

    fn set_timer(&mut self, id: RequestId, due: Instant) {
        let Some(query) = self.pending.get_mut(id) else { return };
        let old = query.timer.replace(due);
        self.cancel_timer(id, old);
        self.timers.insert((due, id));
    }

    fn cancel_timer(&mut self, id: RequestId, due: Option<Instant>) {
        if let Some(due) = due {
            self.timers.remove(&(due, id));
        }
    }
}

impl<T: Target> Attempt<T> {
    /// Returns why an attempt that was not answered has failed.
    fn failure(&self) -> FailureReason {
        match self.state {
            AttemptState::Waiting => FailureReason::NoReply,
            AttemptState::Unreachable => FailureReason::ConnectionRefused,
            AttemptState::Lost => FailureReason::ConnectionClosed,
        }
    }

    fn followed_by(&self, next: &Self) -> EarlierAttempt {
        EarlierAttempt {
            upstream: self.target.address(),
            failure: self.failure(),
            waited: next.sent - self.sent,
        }
    }

    fn has_failed(&self) -> bool {
        self.state != AttemptState::Waiting
    }

    fn fail(&mut self, state: AttemptState) {
        self.state = state;
        self.active_guard = None;
    }
}

impl<C, T: Target> Query<C, T> {
    /// `attempt_index` is the index of the attempt that was answered, or else that of the last one.
    fn finish(mut self, attempt_index: usize) -> Option<Finished<C, T>> {
        let began = self.attempts.first()?.sent;
        let pairs = self.attempts[..=attempt_index].windows(2);
        let earlier = pairs.map(|pair| pair[0].followed_by(&pair[1])).collect();
        let Attempt { target, sent, .. } = self.attempts.swap_remove(attempt_index);
        dns::set_id(&mut self.message, self.client_id);
        Some(Finished {
            client: self.client,
            query: self.message,
            began,
            target,
            sent,
            failure: None,
            earlier,
        })
    }

    fn may_be_resent(&self) -> bool {
        self.resendable && self.attempts.len() < MAX_ATTEMPTS
    }
}

/// The cause that is reported for [`Event::Silent`].
pub const SILENCE: &str = "timed out; another upstream answered the query";

/// The most times that one query is sent. It bounds the load that one query causes in a
/// large pool.
pub const MAX_ATTEMPTS: usize = 8;

/// The most resends in one call, which is about a millisecond of work. When an upstream dies, the
/// whole table can be due at once.
const RESENDS_PER_ROUND: usize = 256;

/// How often the state of inactive upstreams is discarded. That state is small, so
/// there is no hurry.
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);

/// How often per `resend_after` a query that was denied a resend asks again. More would shorten
/// the wait after an upstream dies, but cost more timer work while the budget is empty.
const RECHECKS_PER_INTERVAL: u32 = 4;

/// At least three quarters of a socket's IDs are free, so in practice one of this many draws finds
/// one. If none does, the attempt counts as lost.
const MAX_ID_DRAWS: usize = 64;
