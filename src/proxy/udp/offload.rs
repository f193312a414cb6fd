//! Offloads flows to the fast path, and keeps their state up to date from its events.

use std::time::{Duration, Instant};

use super::{Flows, select::FlowKey, state::Settings};
use crate::{
    fast_path::{self, Direction, FlowAddresses, Generation},
    net::datagram::SocketToken,
    proxy::datagram::PollContext,
};

/// The last attempt to offload a flow.
pub struct Offloaded {
    generation: Generation,
    until: Instant,
    /// `None` if the attempt failed.
    _flow: Option<fast_path::Flow>,
}

impl Flows {
    /// Offloads a flow whose client is allowed, unless it is offloaded or waits to try again.
    pub(super) fn offload(&mut self, context: PollContext<'_>, token: SocketToken) {
        let Some(listener) = context.listener.fast_listener() else { return };
        let Some(client) = self.table.get(token).and_then(|flow| flow.client) else { return };
        // The PROXY header of this client came before a reload, and the fast path would not strip it.
        if client.address() != client.path.peer {
            return;
        }
        // A flow that a newer one has replaced gets no more requests.
        if self.table.find(&FlowKey::Client(client)).is_none_or(|(current, _)| current != token) {
            return;
        }
        let Some(flow) = self.table.get_mut(token) else { return };
        if flow.state.requests() < MIN_REQUESTS
            || flow.admission.is_some()
            || flow.session.is_some()
        {
            return;
        }
        let generation = listener.path.generation();
        if let Some(last) = &flow.offloaded
            && last.generation == generation
            && context.now < last.until
        {
            return;
        }
        flow.offloaded = None;
        // Health is checked after the generation is read, so that no change is missed.
        if !context.pool.keeps_affinity(flow.upstream) {
            return;
        }
        let Some(source) = flow.socket.local_address() else { return };
        let addresses = FlowAddresses {
            client: client.path.peer,
            listener: client.addresses(context.sockets.bound).listener,
            source,
            upstream: flow.upstream,
        };
        let subscription = self.subscription.get_or_insert_with(|| context.subscribe(listener));
        let until = context.now + OFFLOAD_TIME;
        flow.offloaded = Some(Box::new(Offloaded {
            generation,
            until,
            _flow: subscription.offload_flow(listener, generation, token, addresses, until),
        }));
    }

    /// Takes the flows that are about to expire off the fast path. One that has just had a datagram
    /// there then turns out not to be idle.
    pub(super) fn take_back_expiring(&mut self, context: PollContext<'_>) {
        let Some(subscription) = &self.subscription else { return };
        let expiring = self.table.expiring(context.now, context.listener.config.idle_timeout());
        if expiring.filter_map(|flow| flow.offloaded.take()).count() > 0 {
            subscription.path.read_events();
            self.handle_events(context);
        }
    }

    /// Records the datagrams that the fast path has forwarded, so that their flows are not idle.
    pub(super) fn handle_events(&mut self, context: PollContext<'_>) {
        let Some(subscription) = &self.subscription else { return };
        // The datagrams were forwarded under settings that count neither requests nor replies.
        let settings = Settings {
            requests: None,
            replies: None,
            ..Settings::for_listener(&context.listener.config)
        };
        for event in subscription.take_events() {
            let Some(flow) = self.table.touch(SocketToken(event.token), context.now) else {
                continue;
            };
            if event.direction() == Direction::Request {
                flow.state.handle_requests(1, settings, context.now);
                flow.socket.expect_reply(context.now);
                continue;
            }
            if flow.state.replies() == 0
                && let Some(active_guard) = &flow.active_guard
            {
                let latency = subscription.path.instant(event.time) - flow.opened;
                active_guard.upstream().report_latency(latency);
            }
            flow.state.handle_replies(1, settings);
            if !flow.state.has_unanswered_requests(settings) {
                flow.socket.expect_no_reply();
            }
        }
    }
}

/// A flow is offloaded when it has sent this many datagrams. That costs five system calls, which
/// would be wasted on the many flows that send only one.
const MIN_REQUESTS: u64 = 2;

/// After this long, one datagram of a flow goes through its socket again. That shows that this host
/// still has the address, and keeps the flow in a firewall's connection tracking.
const OFFLOAD_TIME: Duration = Duration::from_secs(5);
