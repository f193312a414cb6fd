//! Gives a forwarder access to its listener, pool and sockets during one round of the receive loop.

use std::{
    fmt::Display,
    hash::{BuildHasher, Hash},
    io,
    net::SocketAddr,
    time::Instant,
};

use super::{Client, Sockets, flow_table::FlowTable};
use crate::{
    config::{Endpoint, HashOn},
    fast_path::{FastListener, Subscription},
    net::{
        buffers::BufferSizes,
        datagram::{ClientId, RESERVATION, UpstreamSocket},
        dial::DialError,
    },
    observe::{DropReason, FailureReason},
    proxy::WorkerListener,
    session::{ErrorEntry, Session, SessionOutcome},
    sys::{Outgoing, RecvBatch},
    upstream::{Fallback, Pool, PoolId, Unreachable},
    wire::proxy_protocol::SocketType,
};

/// The current config generation and time, for one round of the receive loop.
#[derive(Clone, Copy)]
pub struct PollContext<'a> {
    pub listener: &'a WorkerListener,
    /// The listener's pool, unless rules chose another for the flow that is being handled.
    pub pool: &'a Pool,
    pub sockets: &'a Sockets,
    pub now: Instant,
}

impl PollContext<'_> {
    /// Sends `replies` to clients, and counts those that the kernel does not accept.
    pub fn reply(self, replies: &[Outgoing<'_>]) {
        if replies.is_empty() {
            return;
        }
        self.listener.traffic.local().sent.add(bytes_in(replies));
        let outcome = self.sockets.clients.send(replies);
        self.listener.count_drops(DropReason::SendFailed, outcome.dropped);
    }

    /// Picks an upstream for `client` that is not in `tried`.
    pub fn pick(
        self,
        client: &Client,
        fallback: Fallback,
        tried: &[SocketAddr],
    ) -> Result<SocketAddr, Unreachable> {
        let hash_key = self.pool.hash_key(client.address(), |hash_on| {
            let HashOn::Template(key) = hash_on else { return None };
            let connection = client.connection(self.sockets.bound);
            let mut session = self.listener.session(connection, self.now, SessionOutcome::Proxied);
            // This session only evaluates the template, so it must not write an access log line.
            session.disable_reporting();
            Some(session.evaluate(key).bytes.into())
        });
        self.pool.pick_address(hash_key, fallback, tried)
    }

    /// Returns this context with the pool `id`, unless a reload has removed that pool.
    pub fn for_pool(self, id: PoolId) -> Self {
        Self {
            pool: self.listener.router.pool_with_id(id).map_or(self.pool, AsRef::as_ref),
            ..self
        }
    }

    /// Counts and logs a datagram that was dropped because no upstream could be reached.
    pub fn drop_unreachable(self, client: &Client, why: &Unreachable) {
        self.listener.drop_unreachable(Some(client.address().ip()), self.pool, why);
    }

    /// Returns a session that writes an access log line when it is dropped, or `None` if the
    /// listener has no access log.
    pub fn session_for_log(
        self,
        client: &Client,
        upstream: SocketAddr,
        began: Instant,
        outcome: impl FnOnce() -> SessionOutcome,
    ) -> Option<Box<Session>> {
        if !self.listener.router.root.id.is_reported {
            return None;
        }
        let session = Box::new(self.listener.session(
            client.connection(self.sockets.bound),
            began,
            outcome(),
        ));
        self.record_upstream(&session, upstream);
        session.update_attempt(|attempt, _| attempt.began = began);
        Some(session)
    }

    /// Records in `session` that its traffic goes to `upstream`. UDP has no handshake, so the
    /// connect time is zero.
    pub fn record_upstream(self, session: &Session, upstream: SocketAddr) {
        session.begin_attempt(self.pool.name(), Some(&Endpoint::Ip(upstream)));
        session.update_attempt(|attempt, _| attempt.connect_time = Some(std::time::Duration::ZERO));
    }

    /// Opens and registers the upstream socket for the next entry of `table`. `client` is the
    /// client that gets all its replies, or `None` for a shared socket.
    ///
    /// If descriptors or ports have run out, the least recently used entry is evicted, so that new
    /// clients are not locked out.
    pub fn dial<K: Copy + Eq + Hash, V, S: BuildHasher + Default>(
        self,
        upstream: SocketAddr,
        client: Option<Client>,
        table: &mut FlowTable<K, V, S>,
        buffers: BufferSizes,
    ) -> Result<UpstreamSocket, DialError> {
        let pool = self.pool;
        let mut destination = upstream;
        destination.set_port(pool.port_for(self.sockets.bound.port()).unwrap_or(upstream.port()));
        let options = pool.dialler.options_for(client.as_ref().map(Client::address));
        let client_id = client.map(|client| ClientId::of((client, self.sockets.bound)));
        let connect = || UpstreamSocket::connect(&options, destination, client_id);
        let mut socket = connect();
        for _ in 0..EVICTIONS_PER_DIAL {
            let Err(DialError::Local(error)) = &socket else { break };
            if !eviction_may_help(error, table.oldest_use(), self.now)
                || table.remove_oldest().is_none()
            {
                break;
            }
            self.count_eviction();
            socket = connect();
        }
        if let Err(error) = &socket {
            self.report_dial_error(client, upstream, error);
        }
        let socket = socket?;
        // If the kernel caps a size, that was already logged for the listening socket.
        let _ = buffers.apply(&socket);
        self.sockets.upstreams.add(&socket, table.next_token())?;
        Ok(socket)
    }

    /// Subscribes the receive loop to the fast path's events.
    pub fn subscribe(self, listener: &FastListener) -> Subscription {
        Subscription::new(listener, self.sockets.control.waker())
    }

    pub fn count_eviction(self) {
        self.listener.counters.local().evicted_flows.add(1);
    }

    /// Logs a failed connect or an ICMP error, and reports it to the passive health check of
    /// `upstream`. `client` is `None` for a socket that clients share.
    pub fn report_dial_error(
        self,
        client: Option<Client>,
        upstream: SocketAddr,
        error: &DialError,
    ) {
        if let Some(upstream) = self.pool.find(upstream) {
            self.log_error(client, error.log_entry(self.pool.name(), &upstream.address));
            self.pool.report_dial_error(upstream, error);
        }
    }

    /// Like [`Self::report_dial_error`], for a missing reply.
    pub fn report_no_reply(
        self,
        client: Option<Client>,
        upstream: SocketAddr,
        cause: &dyn Display,
    ) {
        if let Some(upstream) = self.pool.find(upstream) {
            let entry = ErrorEntry::no_reply(cause).pool(self.pool.name());
            self.log_error(client, entry.upstream(&upstream.address));
            self.pool.report_failure(upstream, FailureReason::NoReply, cause);
        }
    }

    fn log_error(self, client: Option<Client>, entry: ErrorEntry<'_>) {
        self.listener.context.log_error(client.map(|client| client.address().ip()), entry);
    }

    /// Counts the datagrams of `batch` from index `first` on as replies from `upstream`, which is a
    /// success for its passive health check. Returns their total size.
    pub fn report_replies(self, upstream: SocketAddr, batch: &mut RecvBatch, first: usize) -> u64 {
        let bytes = batch.datagrams().skip(first).map(|reply| reply.payload.len() as u64).sum();
        if let Some(upstream) = self.pool.find(upstream) {
            upstream.report_success();
            upstream.traffic.local().received.add(bytes);
        }
        bytes
    }

    /// Counts `datagrams` as sent to `upstream`, and returns their total size.
    pub fn report_sent(self, upstream: SocketAddr, datagrams: &[Outgoing<'_>]) -> u64 {
        let bytes = bytes_in(datagrams);
        if let Some(upstream) = self.pool.find(upstream) {
            upstream.traffic.local().sent.add(bytes);
        }
        bytes
    }

    /// Appends `payload` to `into`, after a PROXY header if the pool sends those. Every datagram
    /// has its own header, because earlier datagrams may have been lost.
    pub fn encode(self, into: &mut Vec<u8>, client: &Client, payload: &[u8]) {
        let dialler = &self.pool.dialler;
        if dialler.proxy_protocol.is_some() {
            dialler.write_proxy_header(
                into,
                SocketType::Datagram,
                Some(client.addresses(self.sockets.bound)),
            );
        }
        into.extend_from_slice(payload);
    }
}

/// Returns whether closing the socket that was last used at `oldest_use` could cure `error`.
fn eviction_may_help(error: &io::Error, oldest_use: Option<Instant>, now: Instant) -> bool {
    // An error that is not from the kernel means that every free port is reserved. It does not help
    // to close a socket whose port would be reserved too.
    let is_from_kernel = error.raw_os_error().is_some();
    is_from_kernel || oldest_use.is_some_and(|used| used + RESERVATION <= now)
}

fn bytes_in(datagrams: &[Outgoing<'_>]) -> u64 {
    datagrams.iter().map(|datagram| datagram.payload.len() as u64).sum()
}

/// The most sockets that are evicted to open one. It is more than one because another worker may
/// take the port or descriptor that an eviction frees.
const EVICTIONS_PER_DIAL: usize = 4;
