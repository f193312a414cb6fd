//! `protocol = "ntp"`: each request is balanced separately. A reply is matched to its request by
//! the origin timestamp, so packets are forwarded unchanged.
//!
//! Requests are never resent or delayed, because any delay in the proxy becomes an error in the
//! client's clock.

mod requests;

use std::{net::SocketAddr, time::Instant};

use self::requests::RequestTable;
use super::datagram::{
    Client, Forwarder, PollContext, Request, earliest,
    flow_limit::LimitHandle,
    offload::Offload,
    pending::PendingRequests,
    shared_sockets::{Received, SharedSockets},
};
use crate::{
    config::Endpoint,
    net::datagram::SocketToken,
    observe::{DropReason, FailureReason, warn_throttled},
    session::{ErrorEntry, Session, SessionOutcome},
    sys::{RecvBatch, ReturnPath},
    upstream::{ActiveGuard, Fallback, Unreachable},
    wire::ntp::{BadRequest, Packet, ServerStatus},
};

/// The NTP requests and upstream sockets of one listening socket on one worker.
pub struct Ntp {
    /// It comes first, so that the fast path stops using the sockets before they close.
    offload: Option<Box<Offload>>,
    requests: RequestTable<WaitingClient>,
    sockets: SharedSockets,
}

/// A client whose request has been forwarded and not answered yet.
struct WaitingClient {
    client: ReturnPath,
    upstream: SocketAddr,
    sent: Instant,
    _active_guard: Option<ActiveGuard>,
    session: Option<Box<Session>>,
}

impl Ntp {
    pub fn new(limit: LimitHandle) -> Self {
        Self {
            offload: None,
            requests: RequestTable(PendingRequests::new()),
            sockets: SharedSockets::new(limit),
        }
    }

    /// Picks an upstream and a socket for `request`, and records it as pending. Returns the socket
    /// to send it on. `length` is the size of the whole datagram.
    fn forward(
        &mut self,
        context: PollContext<'_>,
        client: &Client,
        request: Packet<'_>,
        length: usize,
    ) -> Result<SocketToken, Unreachable> {
        let upstream = context.pick(client, Fallback::AllowDown, &[])?;
        // Simple clients send a zero or coarse timestamp, so timestamps can collide. Try each
        // shared socket until the timestamp is unique on one, and open a dedicated socket as a last
        // resort.
        for offset in 0..=SharedSockets::PER_UPSTREAM {
            let socket = if offset < SharedSockets::PER_UPSTREAM {
                self.sockets.shared(context, upstream, offset)
            } else {
                self.sockets.dedicated(context, upstream)
            };
            let socket = socket.map_err(Unreachable::Dial)?;
            if !request.reply_origins().all(|origin| self.sockets.reserve_id(socket, origin.0)) {
                continue;
            }
            let waiting = || {
                // The session is logged as timed out unless a reply changes its outcome.
                let mut session = context.session_for_log(client, upstream, context.now, || {
                    SessionOutcome::Dropped(DropReason::TimedOut)
                });
                if let Some(session) = &mut session {
                    session.received = length as u64;
                }
                WaitingClient {
                    client: client.path,
                    upstream,
                    sent: context.now,
                    _active_guard: context.listener.pool.count_active_query(upstream),
                    session,
                }
            };
            if self.requests.insert(waiting, request, socket, context.now) {
                return Ok(socket);
            }
        }
        Err(Unreachable::NoneAvailable)
    }

    /// Adds the request that `reply` answers to the table, if the fast path has sent it.
    fn take_back(
        &mut self,
        context: PollContext<'_>,
        upstream: SocketAddr,
        socket: SocketToken,
        reply: Packet<'_>,
    ) {
        let Some(offload) = self.offload.as_mut().filter(|_| self.sockets.is_leased(socket)) else {
            return;
        };
        let Some(taken) = offload.take(socket, reply.origin().0) else { return };
        let Ok(request) = Packet::request(&taken.message) else { return };
        let client = Client::between(taken.client, taken.local.ip(), context.sockets.bound).path;
        let waiting = || WaitingClient {
            client,
            upstream,
            sent: taken.sent,
            _active_guard: None,
            session: None,
        };
        self.requests.insert(waiting, request, socket, taken.sent);
    }

    /// Matches a datagram from `upstream` to its request, and records the exchange. Returns the
    /// client to forward it to, or `None` if it answers no pending request.
    fn handle_reply(
        &mut self,
        context: PollContext<'_>,
        upstream: SocketAddr,
        socket: SocketToken,
        payload: &[u8],
    ) -> Option<ReturnPath> {
        let reply = Packet::reply(payload)?;
        self.take_back(context, upstream, socket, reply);
        let waiting = self.requests.take(reply, socket)?;
        self.sockets.release(socket);
        record_kiss_of_death(context, upstream, reply);
        let latency = context.now - waiting.sent;
        context.listener.counters.local().durations.observe(latency);
        if let Some(upstream) = context.listener.pool.find(upstream) {
            upstream.report_latency(latency);
        }
        if let Some(mut session) = waiting.session {
            session.outcome = SessionOutcome::Proxied;
            session.sent = payload.len() as u64;
        }
        Some(waiting.client)
    }
}

impl Forwarder for Ntp {
    fn handle_requests(&mut self, context: PollContext<'_>, requests: &[Request<'_>]) {
        for Request { client, payload } in requests {
            match Packet::request(payload) {
                Ok(request) => {
                    context.listener.counters.local().queries.add(1);
                    match self.forward(context, client, request, payload.len()) {
                        Ok(socket) => self.sockets.stage(context, socket, client, payload),
                        Err(why) => context.drop_unreachable(client, &why),
                    }
                }
                Err(BadRequest::Malformed) => {
                    context.listener.count_drops(DropReason::Malformed, 1)
                }
                Err(BadRequest::OtherMode) => {
                    context.listener.count_drops(DropReason::NotARequest, 1)
                }
            }
        }
        self.sockets.flush(context);
        Offload::handle_requests(&mut self.offload, context, &mut self.sockets, requests);
    }

    fn receive(
        &mut self,
        context: PollContext<'_>,
        socket: SocketToken,
        batch: &mut RecvBatch,
        clients: &mut Vec<Option<ReturnPath>>,
    ) {
        let Received::Replies(upstream) = self.sockets.receive(context, socket, batch) else {
            return;
        };
        for datagram in batch.datagrams().skip(clients.len()) {
            clients.push(self.handle_reply(context, upstream, socket, datagram.payload));
        }
    }

    fn handle_time(&mut self, context: PollContext<'_>) -> Option<Instant> {
        let RequestTable(pending) = &mut self.requests;
        let timeout = context.listener.config.response_timeout();
        while let Some((_, request, expiry)) = pending.pop_expired(context.now, timeout) {
            let waiting = request.client;
            let upstream = Endpoint::Ip(waiting.upstream);
            let entry = ErrorEntry::no_reply(&expiry).pool(context.pool.name()).upstream(&upstream);
            context.listener.context.log_error(Some(waiting.client.peer.ip()), entry);
            context.listener.count_drops(expiry.into(), 1);
            if let Some(session) = &waiting.session {
                session.update_attempt(|attempt, _| attempt.failure = Some(FailureReason::NoReply));
            }
        }
        let offload_deadline = self.offload.as_mut().and_then(|offload| {
            offload.handle_events(context, &mut self.sockets);
            let timed_out = offload.take_late(context.now, timeout).len();
            context.listener.count_drops(DropReason::TimedOut, timed_out as u64);
            offload.deadline(timeout)
        });
        earliest([pending.deadline(timeout), offload_deadline, self.sockets.handle_time(context)])
    }

    fn awaits_reply(&self, since: Instant) -> bool {
        self.requests.0.any_since(since)
            || self.offload.as_ref().is_some_and(|offload| offload.any_since(since))
    }

    fn take_kernel_drops(&mut self) -> u64 {
        self.sockets.take_kernel_drops()
    }
}

/// Counts `reply` if it is a kiss-o'-death packet, and warns if the server is rate-limiting us.
fn record_kiss_of_death(context: PollContext<'_>, upstream: SocketAddr, reply: Packet<'_>) {
    let ServerStatus::Kiss(code) = reply.server_status() else { return };
    if let Some(upstream) = context.listener.pool.find(upstream) {
        upstream.counters.local().kiss_codes.add(1);
    }
    if code == "RATE" {
        warn_throttled!(%upstream, "the NTP server sent a RATE kiss-o'-death, because it sees all our clients as one address; exempt this host from its rate limit");
    }
}
