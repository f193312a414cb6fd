//! What a forwarder has to hand during one round of work.

use std::{
    hash::{BuildHasher, Hash},
    net::SocketAddr,
    time::Instant,
};

use socket2::Socket;

use super::{Sockets, flow_table::FlowTable};
use crate::{
    config::ProxyProtocol,
    net::{
        buffers::Buffers,
        dial::{self, DialError},
    },
    observe::DropReason,
    proxy::Listener,
    sys::{Outgoing, ReturnPath},
    wire::proxy_protocol::{self, Carrier},
};

#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub listener: &'a Listener,
    pub sockets: &'a Sockets,
    pub now: Instant,
}

impl Turn<'_> {
    pub fn reply(self, replies: &[Outgoing<'_>]) {
        self.listener
            .count_drops(DropReason::SendFailed, self.sockets.clients.send(replies).dropped);
    }

    /// Opens the socket for the next entry of `table`.
    ///
    /// New clients are never locked out: if descriptors or ports have run out, the entry that has been
    /// idle longest gives way.
    pub fn dial<K: Copy + Eq + Hash, V, S: BuildHasher + Default>(
        self,
        upstream: SocketAddr,
        table: &mut FlowTable<K, V, S>,
        buffers: Buffers,
    ) -> Result<Socket, DialError> {
        let socket = match dial::udp(upstream) {
            Err(DialError::Local(_)) if self.count_eviction(table.remove_oldest().is_some()) => {
                dial::udp(upstream)
            }
            socket => socket,
        };
        let socket = socket.inspect_err(|error| self.blame(upstream, error))?;
        // A size that the kernel caps has been warned of for the listener's own socket.
        let _ = buffers.apply(&socket);
        self.sockets.upstreams.add(&socket, table.next_token())?;
        Ok(socket)
    }

    pub fn count_eviction(self, evicted: bool) -> bool {
        self.listener.counters.local().evicted_flows.add(evicted.into());
        evicted
    }

    pub fn blame(self, upstream: SocketAddr, error: &DialError) {
        if let Some(upstream) = self.listener.pool.find(upstream) {
            self.listener.pool.report_dial_error(upstream, error);
        }
    }

    pub fn report_failure(self, upstream: SocketAddr, cause: &dyn std::fmt::Display) {
        if let Some(upstream) = self.listener.pool.find(upstream) {
            self.listener.pool.report_failure(upstream, cause);
        }
    }

    pub fn report_success(self, upstream: SocketAddr) {
        if let Some(upstream) = self.listener.pool.find(upstream) {
            upstream.report_success();
        }
    }

    /// Appends a client's datagram as the upstream is to get it. Each has its own PROXY header,
    /// since no other datagram is sure to have come before it.
    pub fn frame(self, into: &mut Vec<u8>, client: ReturnPath, payload: &[u8]) {
        if let Some(ProxyProtocol::V2) = self.listener.pool.proxy_protocol {
            let mut asked = self.listener.config.listen.socket_address();
            asked.set_ip(client.local.map_or(asked.ip(), |local| local.ip));
            proxy_protocol::write(into, Carrier::Datagram, client.peer, asked);
        }
        into.extend_from_slice(payload);
    }
}
