//! Turns flows into sockets and plain data for an upgrade, and back into flows.
//!
//! A flow keeps its socket, so its upstream sees the same source port before and after. Each
//! process writes an access log line for the part of the flow that it has carried.

use std::{io, os::fd::AsFd, time::Duration};

use super::{Flow, Flows, admission::Admission, select::FlowKey, state::FlowState};
use crate::{
    limits::LimitGrants,
    net::{
        buffers::KernelDrops,
        datagram::{ClientId, UpstreamSocket},
    },
    observe::warn_throttled,
    proxy::datagram::{DetachedFlow, PollContext, SavedFlow, SavedKey, flow_table::Attachment},
    session::SessionOutcome,
};

impl Flows {
    /// Empties the table, and returns its flows. The least recently used one comes first.
    pub(super) fn detach_all(&mut self, context: PollContext<'_>) -> Vec<DetachedFlow> {
        self.timers.clear();
        let mut flows = Vec::with_capacity(self.table.len());
        for (key, attachment, flow, last_used) in self.table.drain() {
            // Closing this descriptor would leave the socket in the set, because a copy stays open.
            context.sockets.upstreams.remove(&flow.socket);
            let admission = flow.admission.as_ref();
            let saved = SavedFlow {
                key: match key {
                    FlowKey::Client(client) => SavedKey::Client(client.into()),
                    FlowKey::Spread(client, _) => SavedKey::Spread(client.into()),
                    FlowKey::OneWay(_) => SavedKey::OneWay,
                },
                is_replaced: attachment == Attachment::Detached,
                upstream: flow.upstream,
                admission: admission.map(|admission| (admission.pool.clone(), admission.tries)),
                requests: flow.state.requests(),
                replies: flow.state.replies(),
                awaits_reply: flow.state.awaits_reply(),
                age: context.now - flow.opened,
                idle: context.now - last_used,
            };
            match flow.socket.as_fd().try_clone_to_owned() {
                Ok(socket) => flows.push(DetachedFlow { saved, socket }),
                Err(error) => report_lost_flow(context, &error),
            }
        }
        flows
    }

    /// Adds `flows` to the table, which must be empty. The least recently used one comes first.
    pub(super) fn attach_all(&mut self, context: PollContext<'_>, flows: Vec<DetachedFlow>) {
        for flow in flows {
            if let Err(error) = self.attach(context, flow) {
                report_lost_flow(context, &error);
            }
        }
    }

    fn attach(&mut self, context: PollContext<'_>, flow: DetachedFlow) -> io::Result<()> {
        let DetachedFlow { saved, socket } = flow;
        let upstream = saved.upstream;
        let key = match saved.key {
            SavedKey::Client(client) => FlowKey::Client(client.into()),
            SavedKey::Spread(client) => FlowKey::Spread(client.into(), upstream),
            SavedKey::OneWay => FlowKey::OneWay(upstream),
        };
        let client = key.client();
        let client_id = client.map(|client| ClientId::of((client, context.sockets.bound)));
        let mut socket = UpstreamSocket::from_connected(socket.into(), client_id)?;
        context.sockets.upstreams.add(&socket, self.table.next_token())?;
        if saved.awaits_reply {
            socket.expect_reply(context.now);
        }
        // The other process has counted the kernel's drops so far.
        let kernel_drops = KernelDrops::default();
        kernel_drops.take(&socket);

        let admission = saved.admission.clone().map(|(pool, tries)| {
            Box::new(Admission { pool, tries, session: None, grants: LimitGrants::default() })
        });
        let context = context.with_admission(admission.as_deref()).unwrap_or(context);
        let mut session = client.and_then(|client| {
            context.session_for_log(&client, upstream, context.now, || SessionOutcome::Proxied)
        });
        if let Some(session) = &mut session {
            session.release_config();
        }
        let active_guard = match key {
            FlowKey::Client(_) => context.pool.count_active(upstream),
            FlowKey::Spread(..) | FlowKey::OneWay(_) => None,
        };
        let counters = context.listener.counters.clone();
        counters.local().flows.add(1);
        counters.local().open_flows.increment();
        let ago = |time: Duration| context.now.checked_sub(time).unwrap_or(context.now);
        let flow = Flow {
            offloaded: None,
            socket,
            client,
            upstream,
            active_guard,
            opened: ago(saved.age),
            session,
            admission,
            state: FlowState::resumed(&saved),
            first_datagram: None,
            kernel_drops,
            counters,
            _permit: self.limit.acquire(),
        };
        if saved.is_replaced {
            self.table.insert_detached(key, flow, ago(saved.idle));
        } else {
            self.table.insert(key, flow, ago(saved.idle));
        }
        Ok(())
    }
}

fn report_lost_flow(context: PollContext<'_>, error: &io::Error) {
    warn_throttled!(listener = %context.listener.name, "a flow ends because it cannot be handed over: {error}");
}
