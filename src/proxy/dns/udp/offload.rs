//! Takes DNS queries back from the fast path, so that `queries` can match or resend them.

use std::{net::SocketAddr, time::Instant};

use super::{Dns, Requester, Target};
use crate::{
    fast_path::TakenRequest,
    net::datagram::SocketToken,
    observe::DropReason,
    proxy::{
        datagram::{Client, PollContext},
        dns::{decide::OutgoingQuery, queries::Settings},
    },
    sys::RecvBatch,
    wire::dns::Message,
};

impl Dns {
    /// Takes back the queries for the replies in `batch` from index `first` on, which the fast path
    /// has left to the socket.
    pub(super) fn take_back_answered(
        &mut self,
        context: PollContext<'_>,
        socket: SocketToken,
        batch: &mut RecvBatch,
        first: usize,
    ) {
        let Some(offload) = &mut self.offload else { return };
        if !self.sockets.is_leased(socket) {
            return;
        }
        let replies = batch.datagrams().skip(first);
        let ids = replies.filter_map(|reply| Some(Message::parse(reply.payload)?.id()));
        let taken = ids.filter_map(|id| offload.take(socket, id.into())).collect();
        self.adopt(context, taken);
    }

    /// Takes back the queries that wait for `upstream`, which has sent an ICMP error.
    pub(super) fn take_back_refused(&mut self, context: PollContext<'_>, upstream: SocketAddr) {
        let Some(offload) = &self.offload else { return };
        offload.fetch_events();
        self.handle_events(context);
        let Some(offload) = &mut self.offload else { return };
        let taken = offload.take_all_for(upstream);
        self.adopt(context, taken);
    }

    /// Takes back the queries that are due for a resend or have timed out. Returns when this has to
    /// be called next.
    pub(super) fn take_back_late(&mut self, context: PollContext<'_>) -> Option<Instant> {
        self.handle_events(context);
        let offload = self.offload.as_mut()?;
        let Settings { resend_after, timeout, .. } = Settings::of(&context.listener.config);
        let wait = resend_after.min(timeout);
        let taken = offload.take_late(context.now, wait);
        let deadline = offload.deadline(wait);
        self.adopt(context, taken);
        deadline
    }

    fn handle_events(&mut self, context: PollContext<'_>) {
        let Some(offload) = &mut self.offload else { return };
        let activity = offload.handle_events(context, &mut self.sockets);
        let settings = Settings::of(&context.listener.config);
        self.queries.handle_offloaded(settings, activity.requests, &activity.repliers, context.now);
    }

    /// Sends a query as a new one, because the socket that it was sent on has been evicted.
    fn send_again(&mut self, context: PollContext<'_>, client: Client, query: &[u8]) {
        // After a reload, the listener's own pool may no longer be the right one.
        if context.listener.fast_listener().is_none() {
            return context.listener.count_drops(DropReason::LocalLimit, 1);
        }
        context.listener.counters.local().resends.add(1);
        let query =
            OutgoingQuery { pool: &context.listener.pool, query: query.into(), removal: None };
        self.forward(context, client, &query);
    }

    fn adopt(&mut self, context: PollContext<'_>, taken: Vec<TakenRequest>) {
        let settings = Settings::of(&context.listener.config);
        for TakenRequest { client, local, token, id, sent, message, .. } in taken {
            let Ok(wire_id) = u16::try_from(id) else { continue };
            let client = Client::between(client, local.ip(), context.sockets.bound);
            let Some((pool, upstream)) = self.sockets.upstream_of(token) else {
                self.send_again(context, client, &message);
                continue;
            };
            let requester = Requester { client, removal: None };
            let target = Target { pool, upstream, socket: token };
            self.queries.adopt(settings, requester, &message, target, wire_id, sent);
        }
    }
}
