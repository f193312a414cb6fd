//! Offloads DNS and NTP requests to the fast path, and takes back those that it does not finish.
//!
//! A request is taken back if its reply is late, if its upstream refuses it, or if its reply arrives
//! on the socket. From then on it is handled as if it had been sent from user space.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use hashlink::LinkedHashMap;
use smallvec::SmallVec;

use super::{
    PollContext, Request, earliest,
    shared_sockets::{MAX_SENT, SharedSockets},
};
use crate::{
    fast_path::{Direction, Lease, Subscription, TakenRequest, is_routable},
    net::datagram::SocketToken,
};

/// One receive loop's leases, and the requests that the fast path has sent under them.
pub struct Offload {
    leases: Vec<Lease>,
    /// The requests without a reply, oldest first, by their socket and their number on it.
    waiting: LinkedHashMap<(SocketToken, u32), WaitingRequest, foldhash::fast::RandomState>,
    /// When to try again, after an attempt to get a lease has failed.
    next_attempt: Option<Instant>,
    subscription: Subscription,
}

struct WaitingRequest {
    id: u64,
    upstream: SocketAddr,
    sent: Instant,
}

/// What the fast path has done since the last look at its events.
#[derive(Default)]
pub struct Activity {
    pub requests: u32,
    /// The upstreams that have replied.
    pub repliers: SmallVec<[SocketAddr; 8]>,
}

impl Offload {
    /// Asks for a lease on each address that one of `requests` was sent to. `offload` is created
    /// when the listener first uses the fast path.
    pub fn handle_requests(
        offload: &mut Option<Box<Self>>,
        context: PollContext<'_>,
        sockets: &mut SharedSockets,
        requests: &[Request<'_>],
    ) {
        let Some(listener) = context.listener.fast_listener() else { return };
        let offload = offload.get_or_insert_with(|| {
            Box::new(Self {
                leases: Vec::new(),
                waiting: LinkedHashMap::default(),
                next_attempt: None,
                subscription: context.subscribe(listener),
            })
        });
        offload.end_invalid_leases(context, sockets);
        for request in requests {
            if offload.next_attempt.is_some_and(|due| context.now < due) {
                return;
            }
            let local = request.client.addresses(context.sockets.bound).listener;
            if is_routable(local.ip()) && offload.leases.iter().all(|lease| lease.local != local) {
                offload.lease(
                    context,
                    sockets,
                    local,
                    context.now + SharedSockets::max_age(context),
                );
            }
        }
    }

    /// Reads the fast path's events, and ends or renews the leases that are expired or used up.
    pub fn handle_events(
        &mut self,
        context: PollContext<'_>,
        sockets: &mut SharedSockets,
    ) -> Activity {
        self.end_invalid_leases(context, sockets);
        let mut activity = Activity::default();
        let mut used_up = Vec::new();
        for event in self.subscription.take_events() {
            let token = SocketToken(event.token);
            let upstream = SocketAddr::from(event.upstream);
            if event.direction() == Direction::Reply {
                self.waiting.remove(&(token, event.number));
                if !activity.repliers.contains(&upstream) {
                    activity.repliers.push(upstream);
                }
                continue;
            }
            activity.requests += 1;
            let sent = self.subscription.path.instant(event.time);
            let request = WaitingRequest { id: event.id, upstream, sent };
            self.waiting.insert((token, event.number), request);
            if event.number >= MAX_SENT && !used_up.contains(&token) {
                used_up.push(token);
            }
        }
        if activity.requests > 0 {
            self.renew_leases(context, sockets, &used_up);
        }
        activity
    }

    /// Makes the next call of [`Self::handle_events`] see all packets that have been forwarded.
    pub fn fetch_events(&self) {
        self.subscription.path.read_events();
    }

    /// Takes back the request that a reply with `id` on the socket `token` answers.
    pub fn take(&mut self, token: SocketToken, id: u64) -> Option<TakenRequest> {
        let taken = self.subscription.take_request(token, id)?;
        self.waiting.remove(&(token, taken.number));
        Some(taken)
    }

    /// Takes back a batch of the requests that have waited for `timeout`.
    pub fn take_late(&mut self, now: Instant, timeout: Duration) -> Vec<TakenRequest> {
        let mut taken = Vec::new();
        for _ in 0..TAKEN_PER_ROUND {
            let Some((&(token, _), oldest)) = self.waiting.front() else { break };
            if now < oldest.sent + timeout {
                break;
            }
            taken.extend(self.subscription.take_request(token, oldest.id));
            self.waiting.pop_front();
        }
        taken
    }

    /// Takes back all requests that wait for `upstream`.
    pub fn take_all_for(&mut self, upstream: SocketAddr) -> Vec<TakenRequest> {
        let mut taken = Vec::new();
        self.waiting.retain_with_order(|&(token, _), request| {
            if request.upstream == upstream {
                taken.extend(self.subscription.take_request(token, request.id));
            }
            request.upstream != upstream
        });
        taken
    }

    /// Returns when a lease ends, or when a request will have waited for `timeout`.
    pub fn deadline(&self, timeout: Duration) -> Option<Instant> {
        earliest([
            self.leases.iter().map(|lease| lease.until).min(),
            self.waiting.front().map(|(_, oldest)| oldest.sent + timeout),
        ])
    }

    /// Returns whether a request that was sent at or after `since` has no reply yet.
    pub fn any_since(&self, since: Instant) -> bool {
        self.waiting.back().is_some_and(|(_, newest)| newest.sent >= since)
    }

    fn lease(
        &mut self,
        context: PollContext<'_>,
        sockets: &mut SharedSockets,
        local: SocketAddr,
        until: Instant,
    ) {
        let Some(listener) = context.listener.fast_listener() else { return };
        let subscription = &self.subscription;
        let mut retry_after = RETRY_AFTER_CHECK;
        let open = |upstream| {
            retry_after = RETRY_AFTER_OPENING;
            sockets
                .leased(context, upstream, |socket| subscription.offload_replies(listener, socket))
        };
        match subscription.lease(listener, local, until, open) {
            Some(lease) => self.leases.push(lease),
            None => self.next_attempt = Some(context.now + retry_after),
        }
    }

    fn end_invalid_leases(&mut self, context: PollContext<'_>, sockets: &mut SharedSockets) {
        let listener = context.listener.fast_listener();
        for lease in self.leases.extract_if(.., |lease| !lease.is_valid(listener, context.now)) {
            end(lease, sockets, context.now);
        }
    }

    /// Replaces each lease that has a socket in `used_up`, or one that has been evicted.
    fn renew_leases(
        &mut self,
        context: PollContext<'_>,
        sockets: &mut SharedSockets,
        used_up: &[SocketToken],
    ) {
        let is_unusable =
            |token: &SocketToken| used_up.contains(token) || !sockets.is_leased(*token);
        let due: Vec<_> =
            self.leases.extract_if(.., |lease| lease.tokens.iter().any(is_unusable)).collect();
        for lease in due {
            // Only a request on the socket can show that this host still has the address, so the
            // new lease ends when the old one would have.
            let Lease { local, until, .. } = lease;
            end(lease, sockets, context.now);
            self.lease(context, sockets, local, until);
        }
        // The sockets are busy, so they must not be the first to be evicted.
        for &token in self.leases.iter().flat_map(|lease| &lease.tokens) {
            sockets.touch(token, context.now);
        }
    }
}

impl Drop for Offload {
    fn drop(&mut self) {
        self.leases.clear();
        for (&(token, _), request) in &self.waiting {
            self.subscription.take_request(token, request.id);
        }
    }
}

/// Ends `lease`. Its sockets stay open until the last requests on them have timed out.
fn end(lease: Lease, sockets: &mut SharedSockets, now: Instant) {
    for &token in &lease.tokens {
        sockets.touch(token, now);
    }
    drop(lease);
}

/// The most late requests that one round takes back. Each costs two system calls.
const TAKEN_PER_ROUND: usize = 256;

/// How soon a worker asks again if it got no lease, for example because another worker has
/// it. Asking costs a system call.
const RETRY_AFTER_CHECK: Duration = Duration::from_millis(10);

/// How soon it asks again if it had begun to open sockets, whose ports go into quarantine.
const RETRY_AFTER_OPENING: Duration = Duration::from_secs(1);
