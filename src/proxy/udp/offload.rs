//! Offloads flows to the fast path, and keeps their state up to date from its events.

use std::time::{Duration, Instant};

use super::{Flows, state::Settings};
use crate::{
    fast_path::{self, Direction, FlowAddresses, Generation},
    net::datagram::SocketToken,
    proxy::datagram::PollContext,
};

/// The last attempt to offload a flow.
pub struct Offloaded {
    generation: Generation,
    time: Instant,
    /// `None` if the attempt failed.
    flow: Option<fast_path::Flow>,
}

impl Flows {
    /// Offloads a flow that has just sent a datagram of an allowed client, if that is due.
    pub(super) fn offload(&mut self, context: PollContext<'_>, token: SocketToken) {
        let Some(listener) = context.listener.fast_listener() else { return };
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
            && (last.flow.is_some() || context.now < last.time + RETRY_AFTER)
        {
            return;
        }
        flow.offloaded = None;
        // The upstream may have gone down before the generation was read.
        if !context.pool.keeps_affinity(flow.upstream) {
            return;
        }
        let Some((client, source)) = flow.client.zip(flow.socket.local_address()) else { return };
        let addresses = FlowAddresses {
            client: client.path.peer,
            listener: client.addresses(context.sockets.bound).listener,
            source,
            upstream: flow.upstream,
        };
        let subscription = self.subscription.get_or_insert_with(|| context.subscribe(listener));
        flow.offloaded = Some(Box::new(Offloaded {
            generation,
            time: context.now,
            flow: subscription.offload_flow(listener, generation, token, addresses),
        }));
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

/// How soon a flow that could not be offloaded tries again.
const RETRY_AFTER: Duration = Duration::from_secs(5);
