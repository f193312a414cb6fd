//! Upstream sockets that many clients share. DNS and NTP can do that, because a reply identifies
//! its request.
//!
//! Each upstream has a few sockets at a time. A socket takes new requests for a few seconds and is
//! then replaced, so that an attacker cannot learn its source port and forge replies. It is closed
//! once all its requests have timed out.
//!
//! No DNS ID or NTP timestamp is used twice on one socket, so a late or duplicate reply cannot
//! match another request.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    io,
    net::SocketAddr,
    ops::Range,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use super::{
    CLOSES_PER_ROUND, Client, PollContext,
    flow_limit::{FlowPermit, LimitHandle},
    flow_table::FlowTable,
};
use crate::{
    fast_path::{LeasedSocket, ReplyOffload},
    net::{
        buffers::{BufferSizes, KernelDrops},
        datagram::{Gso, SocketToken, UpstreamSocket, is_refusal, send_all},
        dial::DialError,
    },
    observe::DropReason,
    sys::{Outgoing, RecvBatch},
    upstream::PoolId,
};

/// One worker's upstream sockets for a DNS or NTP listener, and the requests queued for them.
pub struct SharedSockets {
    table: FlowTable<(PoolId, SocketAddr, Slot), SocketEntry, foldhash::fast::RandomState>,
    /// The sockets that carry a single request, oldest first. Only these count against `max_flows`:
    /// shared sockets are few, and evicting one would lose many clients' replies.
    dedicated: BTreeMap<SocketToken, FlowPermit>,
    limit: LimitHandle,
    /// How many requests have been staged. It selects the slot for the next request.
    staged: usize,
    /// The staged datagrams, as ranges of `bytes`. They are sent in one batch for each socket.
    outbox: Vec<(SocketToken, Range<usize>)>,
    bytes: Vec<u8>,
}

/// Which of an upstream's sockets an entry is. A new socket replaces the one in its slot.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Slot {
    Shared(usize),
    Dedicated,
    /// Only the fast path sends on these. They are found by their tokens, not by this key.
    Leased,
}

struct SocketEntry {
    /// Set for a leased socket. It comes first, so that it is dropped before the port is free.
    offloaded_replies: Option<ReplyOffload>,
    socket: UpstreamSocket,
    pool: PoolId,
    upstream: SocketAddr,
    slot: Slot,
    opened: Instant,
    sent: u32,
    /// The IDs or timestamps that have been sent on the socket. Freed when the socket is replaced.
    used_ids: HashSet<u64>,
    kernel_drops: KernelDrops,
}

/// The result of reading a socket, with the address of its upstream.
pub enum Received {
    Replies(SocketAddr),
    Refusal(SocketAddr),
    Nothing,
}

impl SharedSockets {
    /// The number of shared sockets for each upstream. An upstream with several `SO_REUSEPORT`
    /// threads spreads load by source port, so one socket would keep only one thread busy.
    pub const PER_UPSTREAM: usize = 4;

    pub fn new(limit: LimitHandle) -> Self {
        Self {
            table: FlowTable::new(),
            dedicated: BTreeMap::new(),
            limit,
            staged: 0,
            outbox: Vec::new(),
            bytes: Vec::new(),
        }
    }

    /// Returns the shared socket to `upstream` in the current slot, or `offset` slots after it. The
    /// socket is replaced first if it is too old or has sent too many requests.
    pub fn shared(
        &mut self,
        context: PollContext<'_>,
        upstream: SocketAddr,
        offset: usize,
    ) -> Result<SocketToken, DialError> {
        let slot = Slot::Shared((self.staged / REQUESTS_PER_SLOT + offset) % Self::PER_UPSTREAM);
        let max_age = Self::max_age(context);
        let current = self.table.find(&(context.pool.id(), upstream, slot));
        if let Some((token, entry)) = current
            && entry.sent < MAX_SENT
            && context.now < entry.opened + max_age
        {
            return Ok(token);
        }
        let previous = current.map(|(token, _)| token);
        let opened = self.open(context, upstream, slot);
        let Some(previous) = previous else { return opened };
        let Some(entry) = self.table.get_mut(previous) else { return opened };
        match opened {
            // If no port or descriptor is available, keep using the old socket.
            Err(DialError::Local(_)) if entry.sent < MAX_SENT => return Ok(previous),
            Err(_) => {}
            Ok(_) => entry.used_ids = HashSet::new(),
        }
        opened
    }

    /// Reserves `id` for a request on the socket `token`. Returns `false` if it has been used there
    /// before.
    pub fn reserve_id(&mut self, token: SocketToken, id: u64) -> bool {
        self.table.get_mut(token).is_some_and(|entry| entry.used_ids.insert(id))
    }

    /// Opens a socket to `upstream` for a single request.
    pub fn dedicated(
        &mut self,
        context: PollContext<'_>,
        upstream: SocketAddr,
    ) -> Result<SocketToken, DialError> {
        let token = self.open(context, upstream, Slot::Dedicated)?;
        let permit = self.limit.acquire();
        if self.limit.is_overrun(context.listener.max_flows) {
            self.evict_oldest(context);
        } else {
            self.evict_if_over_limit(context);
        }
        self.dedicated.insert(token, permit);
        Ok(token)
    }

    /// Opens a socket to `upstream` for the fast path. `offload_replies` is called with it.
    pub fn leased(
        &mut self,
        context: PollContext<'_>,
        upstream: SocketAddr,
        offload_replies: impl FnOnce(LeasedSocket) -> Option<ReplyOffload>,
    ) -> Option<LeasedSocket> {
        let token = self.open(context, upstream, Slot::Leased).ok()?;
        let entry = self.table.get_mut(token)?;
        let socket = LeasedSocket { token, source: entry.socket.local_address()?, upstream };
        entry.offloaded_replies = Some(offload_replies(socket)?);
        Some(socket)
    }

    pub fn is_leased(&self, token: SocketToken) -> bool {
        self.table.get(token).is_some_and(|entry| entry.slot == Slot::Leased)
    }

    /// Records that a request may have been sent on the socket `token` until `now`.
    pub fn touch(&mut self, token: SocketToken, now: Instant) {
        if let Some(entry) = self.table.touch(token, now) {
            entry.socket.expect_reply(now);
        }
    }

    pub fn upstream_of(&self, token: SocketToken) -> Option<(PoolId, SocketAddr)> {
        self.table.get(token).map(|entry| (entry.pool, entry.upstream))
    }

    /// Returns for how long a socket may take new requests.
    pub fn max_age(context: PollContext<'_>) -> Duration {
        MAX_AGE.min(context.listener.config.response_timeout())
    }

    /// Evicts the oldest dedicated socket if `max_flows` requires it. Returns whether it did.
    fn evict_if_over_limit(&mut self, context: PollContext<'_>) -> bool {
        let oldest = self.oldest_dedicated();
        self.limit.must_evict(oldest, context.listener.max_flows) && self.evict_oldest(context)
    }

    /// Returns when the oldest dedicated socket was opened. On the way, it releases the permits of
    /// sockets that the table has already closed.
    fn oldest_dedicated(&mut self) -> Option<Instant> {
        loop {
            let first = self.dedicated.first_entry()?;
            if let Some(entry) = self.table.get(*first.key()) {
                return Some(entry.opened);
            }
            first.remove();
        }
    }

    /// Closes the oldest dedicated socket. Returns whether one was closed.
    fn evict_oldest(&mut self, context: PollContext<'_>) -> bool {
        let Some((token, _)) = self.dedicated.pop_first() else { return false };
        let evicted = self.table.remove(token).is_some();
        if evicted {
            context.count_eviction();
        }
        evicted
    }

    fn open(
        &mut self,
        context: PollContext<'_>,
        upstream: SocketAddr,
        slot: Slot,
    ) -> Result<SocketToken, DialError> {
        let buffers = if slot == Slot::Dedicated {
            BufferSizes::default()
        } else {
            BufferSizes::for_listener(&context.listener.config).with_large_default()
        };
        let socket = context.dial(upstream, None, &mut self.table, buffers)?;
        let entry = SocketEntry {
            offloaded_replies: None,
            socket,
            pool: context.pool.id(),
            upstream,
            slot,
            opened: context.now,
            sent: 0,
            used_ids: HashSet::new(),
            kernel_drops: KernelDrops::default(),
        };
        Ok(self.table.insert((context.pool.id(), upstream, slot), entry, context.now))
    }

    /// Records that a request on the socket `token` was answered. A dedicated socket is then
    /// closed.
    pub fn release(&mut self, token: SocketToken) {
        if self.dedicated.remove(&token).is_some()
            && let Some(mut entry) = self.table.remove(token)
        {
            entry.socket.expect_no_reply();
        }
    }

    /// Queues a client's datagram for [`Self::flush`].
    pub fn stage(
        &mut self,
        context: PollContext<'_>,
        token: SocketToken,
        client: &Client,
        payload: &[u8],
    ) {
        let start = self.bytes.len();
        context.encode(&mut self.bytes, client, payload);
        self.outbox.push((token, start..self.bytes.len()));
        self.staged = self.staged.wrapping_add(1);
        if let Some(entry) = self.table.touch(token, context.now) {
            entry.sent += 1;
            entry.socket.expect_reply(context.now);
        }
    }

    /// Sends the staged datagrams. Returns the upstreams whose sockets reported an ICMP error for
    /// an earlier datagram.
    pub fn flush(&mut self, context: PollContext<'_>) -> Vec<SocketAddr> {
        let mut refused_by = Vec::new();
        // Datagrams of one length, and then a shorter one, can be sent as one message.
        self.outbox.sort_by_key(|(token, range)| (token.0, Reverse(range.len())));
        for run in self.outbox.chunk_by(|a, b| a.0 == b.0) {
            let Some(entry) = self.table.get(run[0].0) else {
                context.listener.count_drops(DropReason::LocalLimit, run.len() as u64);
                continue;
            };
            let datagrams: Vec<_> = run
                .iter()
                .map(|(_, range)| Outgoing { path: None, payload: &self.bytes[range.clone()] })
                .collect();
            let context = context.for_pool(entry.pool);
            context.report_sent(entry.upstream, &datagrams);
            if let Some(error) = send_through_refusals(context, &entry.socket, &datagrams) {
                context.report_dial_error(None, entry.upstream, &error.into());
                refused_by.push(entry.upstream);
            }
        }
        self.outbox.clear();
        self.bytes.clear();
        // Release the memory that a burst of resends has taken.
        self.bytes.shrink_to(RETAINED_OUTBOX_BYTES);
        refused_by
    }

    /// Reads the socket `token` into `batch`, and reports the result to the upstream's passive
    /// health check.
    pub fn receive(
        &self,
        context: PollContext<'_>,
        token: SocketToken,
        batch: &mut RecvBatch,
    ) -> Received {
        let Some(entry) = self.table.get(token) else { return Received::Nothing };
        let context = context.for_pool(entry.pool);
        let first = batch.len();
        match batch.receive_connected(entry.socket.as_fd()) {
            Ok(()) => {
                context.report_replies(entry.upstream, batch, first);
                Received::Replies(entry.upstream)
            }
            Err(error) if is_refusal(&error) => {
                context.report_dial_error(None, entry.upstream, &error.into());
                Received::Refusal(entry.upstream)
            }
            Err(_) => Received::Nothing,
        }
    }

    /// Closes the sockets whose requests have all timed out, enforces `max_flows`, and returns the
    /// next deadline.
    pub fn handle_time(&mut self, context: PollContext<'_>) -> Option<Instant> {
        let next_expiry =
            self.table.expire(context.now, context.listener.config.response_timeout());
        let has_more_to_evict = (0..CLOSES_PER_ROUND).all(|_| self.evict_if_over_limit(context));
        if has_more_to_evict { Some(context.now) } else { next_expiry }
    }

    /// Returns how many replies the kernel has dropped on shared sockets since the last call.
    pub fn take_kernel_drops(&self) -> u64 {
        let shared = self.table.newest_first().filter(|(entry, _)| entry.slot != Slot::Dedicated);
        shared.map(|(entry, _)| entry.kernel_drops.take(&entry.socket)).sum()
    }
}

/// Sends `datagrams`, and returns the last refusal that the socket reported, if any.
///
/// An ICMP error is about an earlier datagram, but the kernel reports it by failing the next send.
/// That send is repeated once, because the upstream may be back.
fn send_through_refusals(
    context: PollContext<'_>,
    socket: &UpstreamSocket,
    mut datagrams: &[Outgoing<'_>],
) -> Option<io::Error> {
    let mut refusal = None;
    loop {
        let outcome = send_all(socket, datagrams, Gso::Allowed);
        context.listener.count_drops(DropReason::SendFailed, outcome.dropped);
        let Some((index, error)) = outcome.refused else { return refusal };
        let failed_twice = refusal.is_some() && index == 0;
        refusal = Some(error);
        datagrams = &datagrams[index..];
        if failed_twice {
            context.listener.count_drops(DropReason::SendFailed, 1);
            datagrams = &datagrams[1..];
        }
    }
}

/// How many consecutive requests use one slot. It is several batches, so that most batches are not
/// split across sockets.
const REQUESTS_PER_SLOT: usize = 256;

/// How long a socket takes new requests. It bounds the time that an attacker has to find the source
/// port. A shorter time would put more ports into quarantine.
const MAX_AGE: Duration = Duration::from_secs(5);

/// The most requests on one socket. It is a quarter of all DNS IDs, so a random ID is usually free.
pub const MAX_SENT: u32 = 16_384;

/// The capacity that the staging buffer keeps between flushes. A batch of full Ethernet frames fits
/// in it.
const RETAINED_OUTBOX_BYTES: usize = 64 << 10;
