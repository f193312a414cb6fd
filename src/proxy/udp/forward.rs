//! Sends clients' datagrams to upstreams: opens flows, writes to their sockets, and retries after
//! an ICMP error. `select` makes the decisions.

use std::{io, net::SocketAddr};

use super::{
    FirstDatagram, Flow, Flows,
    admission::Admission,
    select::{FlowKey, Mode, Selection, may_try_another, select, should_keep_for_retry},
    state::{FlowState, Settings},
};
use crate::{
    net::{
        buffers::{BufferSizes, KernelDrops},
        datagram::{Gso, SocketToken, is_refusal, send_all},
        dial::DialError,
    },
    observe::DropReason,
    proxy::datagram::{Client, PollContext, Request},
    session::{Session, SessionOutcome},
    sys::Outgoing,
    upstream::{Fallback, Unreachable},
};

/// Datagrams that belong to the same flow, and so can be sent with one system call.
struct Burst<'a> {
    client: Client,
    /// The datagrams that have not been sent yet.
    datagrams: &'a [Outgoing<'a>],
    /// The upstream for the first attempt, if it has already been picked.
    picked: Option<SocketAddr>,
    /// The upstreams that refused these datagrams, or to which no socket could be opened.
    refused_by: Vec<SocketAddr>,
}

/// One request of a received batch, and its upstream if datagrams are balanced separately.
struct Assignment {
    index: usize,
    picked: Option<SocketAddr>,
}

/// Where a burst is sent next.
struct Destination {
    upstream: SocketAddr,
    /// The existing flow to use. `None` if a new flow has to be opened.
    flow: Option<SocketToken>,
}

impl Flows {
    /// Groups `requests` into bursts, and forwards each burst.
    pub(super) fn forward_requests(&mut self, context: PollContext<'_>, requests: &[Request<'_>]) {
        if requests.is_empty() {
            return;
        }
        let mode = Mode::for_listener(&context.listener.config);
        let encoded = with_proxy_headers(context, requests);
        let payload = |index: usize| match &encoded {
            Some(encoded) => &encoded[index][..],
            None => requests[index].payload,
        };
        let same_flow = |a: &Assignment, b: &Assignment| {
            a.picked == b.picked
                && (mode == Mode::OneWay || requests[a.index].client == requests[b.index].client)
        };
        for run in assign_upstreams(context, mode, requests).chunk_by(same_flow) {
            let datagrams: Vec<_> = run
                .iter()
                .map(|assignment| Outgoing { path: None, payload: payload(assignment.index) })
                .collect();
            let burst = Burst {
                client: requests[run[0].index].client,
                datagrams: &datagrams,
                picked: run[0].picked,
                refused_by: Vec::new(),
            };
            self.forward(context, burst);
        }
    }

    /// Sends a burst, and moves on to another upstream after each refusal. Datagrams that no
    /// upstream takes are counted as dropped.
    fn forward(&mut self, context: PollContext<'_>, mut burst: Burst<'_>) {
        let mode = Mode::for_listener(&context.listener.config);
        let tries = self.allowed_tries(context, burst.client);
        let mut last_error = Unreachable::Dial(DialError::Refused);
        while !burst.datagrams.is_empty() && may_try_another(&burst.refused_by, tries) {
            let Destination { upstream, flow } = match self.destination(context, mode, &mut burst) {
                Ok(destination) => destination,
                Err(error) => {
                    // An earlier refusal explains more than "no upstream is left" does.
                    if burst.refused_by.is_empty() {
                        last_error = error;
                    }
                    break;
                }
            };
            let token = match flow {
                Some(token) => Ok(token),
                None => self.open(context, mode.key(burst.client, upstream), upstream),
            };
            if let Err(error) = token.and_then(|token| self.send(context, token, &mut burst)) {
                burst.refused_by.push(upstream);
                last_error = Unreachable::Dial(error);
            }
        }
        for _ in burst.datagrams {
            context.drop_unreachable(&burst.client, &last_error);
        }
    }

    /// Returns how many upstreams the client's route lets one datagram try.
    fn allowed_tries(&self, context: PollContext<'_>, client: Client) -> usize {
        let flow_admission = || self.table.find(&FlowKey::Client(client))?.1.admission.as_ref();
        match self.pending_admission.as_ref().or_else(flow_admission) {
            Some(admission) => admission.tries,
            None => context.default_tries(),
        }
    }

    /// Returns the upstream for the burst's next attempt, and the flow to reuse if there is one.
    fn destination(
        &self,
        context: PollContext<'_>,
        mode: Mode,
        burst: &mut Burst<'_>,
    ) -> Result<Destination, Unreachable> {
        let settings = Settings::for_listener(&context.listener.config);
        let client = burst.client;
        let pick = |tried: &[SocketAddr]| context.pick(&client, Fallback::AllowDown, tried);
        if mode.is_spread() {
            let upstream = match burst.picked.take() {
                Some(upstream) => upstream,
                None => pick(&burst.refused_by)?,
            };
            let flow = match self.table.find(&mode.key(client, upstream)) {
                Some((token, flow)) if flow.state.capacity(settings) > 0 => Some(token),
                _ => None,
            };
            return Ok(Destination { upstream, flow });
        }
        let Some((token, flow)) = self.table.find(&FlowKey::Client(client)) else {
            return Ok(Destination { upstream: pick(&burst.refused_by)?, flow: None });
        };
        let current = flow.upstream;
        let keeps_affinity = || context.pool.keeps_affinity(current);
        let upstream =
            match select(&flow.state, settings, current, &burst.refused_by, keeps_affinity) {
                Selection::Reuse => {
                    return Ok(Destination { upstream: current, flow: Some(token) });
                }
                Selection::Reopen => pick(&burst.refused_by)?,
                Selection::FailOver => {
                    context.pick(&client, Fallback::AvoidDown, &[current]).or_else(|_| pick(&[]))?
                }
            };
        Ok(Destination { upstream, flow: None })
    }

    /// Opens a flow to `upstream`. An older flow with the same key then only carries replies.
    fn open(
        &mut self,
        context: PollContext<'_>,
        key: FlowKey,
        upstream: SocketAddr,
    ) -> Result<SocketToken, DialError> {
        let client = key.client();
        let buffers = BufferSizes::for_listener(&context.listener.config);
        let socket = context.dial(upstream, client, &mut self.table, buffers)?;
        let inherited = self.retire(key);
        let mut admission = self.pending_admission.take().or(inherited);
        let mut session = flow_session(context, admission.as_deref_mut(), client, upstream);
        if let Some(session) = &mut session {
            session.release_config();
        }

        let permit = self.limit.acquire();
        if self.limit.is_overrun(context.listener.max_flows) {
            self.evict_oldest(context);
        } else {
            self.evict_if_over_limit(context);
        }
        let counters = context.listener.counters.clone();
        counters.local().flows.add(1);
        counters.local().open_flows.increment();
        let active_guard = match key {
            FlowKey::Client(_) => context.pool.count_active(upstream),
            // These datagrams are balanced one by one, so their flow is not a load on the upstream.
            FlowKey::Spread(..) | FlowKey::OneWay(_) => None,
        };
        let flow = Flow {
            offloaded: None,
            socket,
            client,
            upstream,
            active_guard,
            opened: context.now,
            session,
            admission,
            state: FlowState::default(),
            first_datagram: None,
            kernel_drops: KernelDrops::default(),
            counters,
            _permit: permit,
        };
        Ok(self.table.insert(key, flow, context.now))
    }

    /// Takes the flow that currently has `key` off the fast path, and returns its admission.
    fn retire(&mut self, key: FlowKey) -> Option<Box<Admission>> {
        let (token, _) = self.table.find(&key)?;
        let flow = self.table.get_mut(token)?;
        flow.offloaded = None;
        flow.admission.take()
    }

    /// Sends as much of the burst as the flow has capacity for. A refusal closes the flow.
    fn send(
        &mut self,
        context: PollContext<'_>,
        token: SocketToken,
        burst: &mut Burst<'_>,
    ) -> Result<(), DialError> {
        let settings = Settings::for_listener(&context.listener.config);
        let flow = self.table.touch(token, context.now).ok_or(DialError::Refused)?;
        let count = burst.datagrams.len().min(flow.state.capacity(settings));
        let datagrams = &burst.datagrams[..count];
        if settings.replies != Some(0) {
            flow.socket.expect_reply(context.now);
        }
        // Until the upstream has replied, its port may well be closed.
        let gso = if flow.state.replies() > 0 { Gso::Allowed } else { Gso::Avoided };
        let outcome = send_all(&flow.socket, datagrams, gso);
        context.listener.count_drops(DropReason::SendFailed, outcome.dropped);
        if let Some((sent, error)) = outcome.refused {
            burst.datagrams = &burst.datagrams[sent..];
            let error = error.into();
            context.listener.count_drops(DropReason::Refused, 1);
            context.report_dial_error(flow.client, flow.upstream, &error);
            flow.record_refusal();
            if let Some(admission) = flow.admission.take() {
                self.pending_admission = Some(admission);
            }
            self.table.remove(token);
            return Err(error);
        }
        burst.datagrams = &burst.datagrams[count..];

        let bytes = context.report_sent(flow.upstream, datagrams);
        if let Some(session) = &mut flow.session {
            session.received += bytes;
        }
        flow.state.handle_requests(count, settings, context.now);
        flow.first_datagram = match datagrams.first() {
            Some(first) if should_keep_for_retry(&flow.state, first.payload.len()) => {
                Some(Box::new(FirstDatagram {
                    client: burst.client,
                    payload: first.payload.into(),
                    refused_by: burst.refused_by.clone(),
                }))
            }
            _ => None,
        };
        if let Some(deadline) = flow.state.deadline() {
            self.timers.insert((deadline, token));
        }
        self.offload(context, token);
        Ok(())
    }

    /// Handles an error from reading a flow's socket. A refusal closes the flow, and its first
    /// datagram goes to another upstream if a copy was kept. Other errors are ignored.
    pub(super) fn handle_error(
        &mut self,
        context: PollContext<'_>,
        token: SocketToken,
        error: io::Error,
    ) {
        if !is_refusal(&error) {
            return;
        }
        let Some(mut flow) = self.table.remove(token) else { return };
        context.report_dial_error(flow.client, flow.upstream, &error.into());
        if flow.state.requests() == 1 {
            flow.socket.expect_no_reply();
        }
        flow.record_refusal();
        let Some(first) = flow.first_datagram.take() else {
            context.listener.count_drops(DropReason::Refused, 1);
            return;
        };
        let FirstDatagram { client, payload, mut refused_by } = *first;
        refused_by.push(flow.upstream);
        let datagrams = &[Outgoing { path: None, payload: &payload }];
        self.pending_admission = flow.admission.take();
        self.forward(context, Burst { client, datagrams, picked: None, refused_by });
        self.pending_admission = None;
    }
}

/// Returns each request with a PROXY header in front, or `None` if the pool sends no such headers.
fn with_proxy_headers(context: PollContext<'_>, requests: &[Request<'_>]) -> Option<Vec<Vec<u8>>> {
    let encode = |request: &Request<'_>| {
        let mut encoded = Vec::new();
        context.encode(&mut encoded, &request.client, request.payload);
        encoded
    };
    let sends_headers = context.pool.dialler.proxy_protocol.is_some();
    sends_headers.then(|| requests.iter().map(encode).collect())
}

/// Picks an upstream for each request if `mode` calls for that, and sorts the requests by upstream.
fn assign_upstreams(
    context: PollContext<'_>,
    mode: Mode,
    requests: &[Request<'_>],
) -> Vec<Assignment> {
    let mut assignments = Vec::with_capacity(requests.len());
    for (index, request) in requests.iter().enumerate() {
        let picked = if mode.is_spread() {
            context.pick(&request.client, Fallback::AllowDown, &[]).ok()
        } else {
            None
        };
        assignments.push(Assignment { index, picked });
    }
    // The sort is stable, so each upstream still gets its datagrams in order.
    assignments.sort_by_key(|assignment| assignment.picked);
    assignments
}

/// Returns the session for a new flow: the one that the rules ran on, or else a new one if there is
/// an access log.
fn flow_session(
    context: PollContext<'_>,
    admission: Option<&mut Admission>,
    client: Option<Client>,
    upstream: SocketAddr,
) -> Option<Box<Session>> {
    let Some(mut session) = admission.and_then(|admission| admission.session.take()) else {
        return context
            .session_for_log(&client?, upstream, context.now, || SessionOutcome::Proxied);
    };
    context.record_upstream(&session, upstream);
    if client.is_none() {
        // A one-way flow carries many clients' datagrams, so it is not logged as one client's.
        session.disable_reporting();
    }
    Some(session)
}
