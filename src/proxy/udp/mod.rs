//! `protocol = "udp"`: each client's datagrams are sent from an upstream socket of its own, and
//! whatever arrives on that socket goes back to the client. That pairing is a flow.
//!
//! `select` decides which flow carries a datagram, `state` decides when a flow times out or is
//! complete, and `datagram::flow_limit` decides when it is evicted. None of them does I/O.
//! `forward` sends requests, and this file receives replies.

mod admission;
mod forward;
mod handover;
mod offload;
mod select;
mod state;

use std::{collections::BTreeSet, net::SocketAddr, os::fd::AsFd, sync::Arc, time::Instant};

use self::{
    admission::{Admission, Verdict},
    offload::Offloaded,
    select::{FlowKey, Mode},
    state::{FlowState, Settings},
};
use super::datagram::{
    CLOSES_PER_ROUND, Client, DetachedFlow, Forwarder, PollContext, Request, earliest,
    flow_limit::{FlowPermit, LimitHandle},
    flow_table::FlowTable,
};
use crate::{
    fast_path::Subscription,
    net::{
        buffers::KernelDrops,
        datagram::{SocketToken, UpstreamSocket},
    },
    observe::{DropReason, ListenerCounters, PerWorker},
    session::{Session, SessionOutcome},
    sys::{RecvBatch, ReturnPath},
    upstream::ActiveGuard,
};

/// The UDP flows of one listening socket on one worker.
pub struct Flows {
    table: FlowTable<FlowKey, Flow>,
    limit: LimitHandle,
    /// The reply deadline of each flow that is waiting for an expected reply.
    timers: BTreeSet<(Instant, SocketToken)>,
    /// Replies that the kernel dropped on flow sockets, and that are not in the metrics yet.
    kernel_drops: u64,
    /// The admission for the datagrams that are being forwarded, until a new flow takes it.
    pending_admission: Option<Box<Admission>>,
    /// Is set once a flow has been offloaded to the fast path.
    subscription: Option<Subscription>,
}

/// A socket to an upstream, and the state of the traffic on it.
struct Flow {
    /// It comes first, so that the fast path stops using the socket before it closes.
    offloaded: Option<Box<Offloaded>>,
    socket: UpstreamSocket,
    /// The client that gets the replies. `None` for a one-way flow.
    client: Option<Client>,
    upstream: SocketAddr,
    active_guard: Option<ActiveGuard>,
    opened: Instant,
    /// Writes the flow's access log line when it is dropped.
    session: Option<Box<Session>>,
    /// `None` if the flow uses the listener's pool, and has nothing else to remember.
    admission: Option<Box<Admission>>,
    state: FlowState,
    /// A copy of the flow's only datagram so far, to retry if the upstream refuses it.
    first_datagram: Option<Box<FirstDatagram>>,
    kernel_drops: KernelDrops,
    counters: Arc<PerWorker<ListenerCounters>>,
    _permit: FlowPermit,
}

/// What is needed to send a refused datagram to another upstream.
struct FirstDatagram {
    client: Client,
    payload: Box<[u8]>,
    refused_by: Vec<SocketAddr>,
}

impl Flow {
    fn record_refusal(&mut self) {
        if let Some(session) = &mut self.session {
            session.outcome = SessionOutcome::Dropped(DropReason::Refused);
        }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.counters.local().open_flows.decrement();
    }
}

impl Forwarder for Flows {
    fn handle_requests(&mut self, context: PollContext<'_>, requests: &[Request<'_>]) {
        // Spread datagrams do not belong to one flow. So rate limits count each datagram, and no
        // datagram holds a permit of a concurrency limit.
        let is_limited_per_datagram = Mode::for_listener(&context.listener.config).is_spread()
            && context.listener.router.has_limits;
        // These requests need no admission, so they are forwarded together.
        let mut batch = 0..0;
        for run in requests.chunk_by(|a, b| a.client == b.client && !is_limited_per_datagram) {
            let verdict = self.verdict(context, run);
            let end = batch.end + run.len();
            if matches!(verdict, Verdict::DefaultPool) {
                batch.end = end;
                continue;
            }
            self.forward_requests(context, &requests[batch]);
            batch = end..end;
            match verdict {
                Verdict::ExistingFlow(pool) => {
                    self.forward_requests(PollContext { pool, ..context }, run)
                }
                Verdict::NewFlow(mut admission) => {
                    if is_limited_per_datagram {
                        admission.grants.permits.clear();
                    }
                    self.forward_admitted(context, admission, run);
                }
                Verdict::DefaultPool | Verdict::Handled => {}
            }
        }
        self.forward_requests(context, &requests[batch]);
    }

    fn receive(
        &mut self,
        context: PollContext<'_>,
        token: SocketToken,
        batch: &mut RecvBatch,
        clients: &mut Vec<Option<ReturnPath>>,
    ) {
        let Some(flow) = self.table.get(token) else { return };
        let context = context.with_admission(flow.admission.as_deref()).unwrap_or(context);
        // A reload may have denied the client or removed the upstream. An upstream that keeps
        // sending must not keep such a flow alive.
        if flow.client.is_some_and(|client| !context.listener.admits(client.address().ip())) {
            self.table.remove(token);
            return;
        }
        let is_member = context.pool.find(flow.upstream).is_some();
        let flow = if is_member {
            self.table.touch(token, context.now)
        } else {
            self.table.get_mut(token)
        };
        let Some(flow) = flow else { return };
        if let Err(error) = batch.receive_connected(flow.socket.as_fd()) {
            return self.handle_error(context, token, error);
        }
        let count = batch.len() - clients.len();
        clients.resize(batch.len(), flow.client.map(|client| client.path));
        // Reading the drop counter costs a system call, so skip it if no overflow is possible.
        let has_custom_buffer = context.listener.config.receive_buffer.is_some();
        if count > MAX_REPLIES_WITHOUT_OVERFLOW || batch.is_full() || has_custom_buffer {
            self.kernel_drops += flow.kernel_drops.take(&flow.socket);
        }
        let bytes = context.report_replies(flow.upstream, batch, batch.len() - count);
        if let Some(session) = &mut flow.session {
            session.count_relayed(bytes);
        }
        if flow.state.replies() == 0
            && let Some(active_guard) = &flow.active_guard
        {
            active_guard.upstream().report_latency(context.now - flow.opened);
        }
        flow.first_datagram = None;
        if let Some(deadline) = flow.state.deadline() {
            self.timers.remove(&(deadline, token));
        }
        let settings = Settings::for_listener(&context.listener.config);
        flow.state.handle_replies(count, settings);
        if !flow.state.has_unanswered_requests(settings) {
            flow.socket.expect_no_reply();
        }
        if flow.state.is_complete(settings) {
            self.table.remove(token);
        }
        self.offload(context, token);
    }

    fn handle_time(&mut self, context: PollContext<'_>) -> Option<Instant> {
        self.handle_events(context);
        self.take_back_expiring(context);
        // A closed flow's timer stays until it is due, so evictions could pile up stale timers.
        if self.timers.len() > 2 * self.table.len() {
            self.timers.retain(|&(_, token)| self.table.get(token).is_some());
        }
        while let Some(&(due, token)) = self.timers.first().filter(|&&(due, _)| due <= context.now)
        {
            self.timers.remove(&(due, token));
            if let Some(flow) = self.table.get_mut(token)
                && flow.state.handle_time(context.now)
            {
                let context = context.with_admission(flow.admission.as_deref()).unwrap_or(context);
                context.report_no_reply(
                    flow.client,
                    flow.upstream,
                    &"no reply within `response_timeout`",
                );
            }
        }
        let next_expiry = self.table.expire(context.now, context.listener.config.idle_timeout());
        let has_more_to_evict = (0..CLOSES_PER_ROUND).all(|_| self.evict_if_over_limit(context));
        let next_eviction = has_more_to_evict.then_some(context.now);
        earliest([next_expiry, next_eviction, self.timers.first().map(|&(due, _)| due)])
    }

    fn awaits_reply(&self, since: Instant) -> bool {
        self.table
            .newest_first()
            .take_while(|&(_, used)| used >= since)
            .any(|(flow, _)| flow.state.awaits_reply())
    }

    fn take_kernel_drops(&mut self) -> u64 {
        std::mem::take(&mut self.kernel_drops)
    }

    fn detach_flows(&mut self, context: PollContext<'_>) -> Vec<DetachedFlow> {
        self.handle_events(context);
        self.detach_all(context)
    }

    fn attach_flows(&mut self, context: PollContext<'_>, flows: Vec<DetachedFlow>) {
        self.attach_all(context, flows);
    }
}

impl Flows {
    pub fn new(limit: LimitHandle) -> Self {
        Self {
            table: FlowTable::new(),
            limit,
            timers: BTreeSet::new(),
            kernel_drops: 0,
            pending_admission: None,
            subscription: None,
        }
    }

    /// Returns what is to be done with a run of one client's datagrams. The listener's rules run
    /// unless the client has a flow that has been admitted already.
    fn verdict<'a>(&self, context: PollContext<'a>, run: &[Request<'_>]) -> Verdict<'a> {
        let client = run[0].client;
        let known = self.table.find(&FlowKey::Client(client)).and_then(|(_, flow)| {
            let Some(admission) = &flow.admission else {
                return (flow.opened >= context.listener.since).then_some(Verdict::DefaultPool);
            };
            Some(Verdict::ExistingFlow(context.with_admission(Some(admission))?.pool))
        });
        known.unwrap_or_else(|| context.admit(&client, run.len()))
    }

    /// Forwards the datagrams of one client, and lets a new flow take their `admission`.
    fn forward_admitted(
        &mut self,
        context: PollContext<'_>,
        admission: Box<Admission>,
        run: &[Request<'_>],
    ) {
        let routed = context.with_admission(Some(&admission));
        self.pending_admission = Some(admission);
        if let Some(context) = routed {
            self.forward_requests(context, run);
        }
        // No new flow took this session. An existing flow writes its own access log line.
        if let Some(admission) = self.pending_admission.take()
            && let Some(mut session) = admission.session
        {
            session.disable_reporting();
        }
    }

    /// Evicts this worker's least recently used flow if `max_flows` requires it. Returns whether it
    /// did.
    fn evict_if_over_limit(&mut self, context: PollContext<'_>) -> bool {
        self.limit.must_evict(self.table.oldest_use(), context.listener.max_flows)
            && self.evict_oldest(context)
    }

    /// Closes this worker's least recently used flow. Returns `false` if there is none.
    fn evict_oldest(&mut self, context: PollContext<'_>) -> bool {
        let evicted = self.table.remove_oldest().is_some();
        if evicted {
            context.count_eviction();
        }
        evicted
    }
}

/// The kernel's default receive buffer holds two datagrams of any size. If a read returns two or
/// fewer, the buffer cannot have overflowed.
const MAX_REPLIES_WITHOUT_OVERFLOW: usize = 2;
