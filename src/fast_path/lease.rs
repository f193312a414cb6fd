//! Offloads the DNS or NTP requests for one local address, and takes single requests back.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use bytemuck::Zeroable;

use super::{
    Direction, FastListener, FastPath, Generation, Subscription,
    flow::TranslationEntry,
    host::{IpVersion, is_routable},
    layout::{self, Addresses, Endpoint, Pending, PendingKey, SOCKETS_PER_UPSTREAM, Translation},
    nanoseconds,
    networks::NetworkList,
    slots::Slot,
};
use crate::{net::datagram::SocketToken, observe::warn_throttled};

/// Lets the program forward the requests for one address, on one worker's upstream sockets. It ends
/// when it is dropped, when its time is up, or when the generation changes.
///
/// An address has at most one lease, so other workers cannot get one until this is dropped.
pub struct Lease {
    pub local: SocketAddr,
    pub until: Instant,
    pub tokens: Vec<SocketToken>,
    generation: Generation,
    listener: Arc<FastListener>,
    _slots: Vec<Slot>,
}

/// A new socket to an upstream, on which only the program will send.
#[derive(Clone, Copy)]
pub struct LeasedSocket {
    pub token: SocketToken,
    pub source: SocketAddr,
    pub upstream: SocketAddr,
}

/// Lets the program deliver the replies on a [`LeasedSocket`], until this is dropped.
pub struct ReplyOffload {
    _entry: TranslationEntry,
}

/// A request that the program has sent, and whose reply it will no longer deliver.
pub struct TakenRequest {
    pub client: SocketAddr,
    pub local: SocketAddr,
    pub token: SocketToken,
    /// The DNS ID that it was sent with, or its NTP transmit timestamp.
    pub id: u64,
    /// The [`Event::number`](super::Event::number) of its events.
    pub number: u32,
    pub sent: Instant,
    /// A DNS query with the client's ID, or the header of an NTP request.
    pub message: Vec<u8>,
}

impl Subscription {
    /// Offloads the requests for `local`. `open` is called for each socket that the lease needs.
    /// Returns `None` if that is not possible now, for example because another worker has done it.
    pub fn lease(
        &self,
        listener: &Arc<FastListener>,
        local: SocketAddr,
        until: Instant,
        mut open: impl FnMut(SocketAddr) -> Option<LeasedSocket>,
    ) -> Option<Lease> {
        let path = &self.path;
        let generation = path.generation();
        let table = listener.table.as_ref()?;
        let contents = table.contents(&listener.metrics.pool, generation)?;
        let upstreams: Vec<_> = contents.schedule.upstreams().collect();
        let has_same_version = IpVersion::of(upstreams.first()?.ip()) == IpVersion::of(local.ip());
        let key = Endpoint::from(local);
        if !is_routable(local.ip()) || !has_same_version || path.leases.get(&key).is_some() {
            return None;
        }
        if path.free_sockets.free() < upstreams.len() * SOCKETS_PER_UPSTREAM {
            warn_throttled!(address = %local, "the fast path's map of upstream sockets is full, so the requests for this address stay on sockets");
            return None;
        }

        let list_id = |list: &Option<Arc<NetworkList>>| list.as_ref().map_or(0, |list| list.id);
        let mut entry = layout::Lease {
            rate_limit: listener.rate_limit,
            generation: generation.0,
            until: nanoseconds(until - path.epoch),
            owner: self.owner,
            protocol: listener.metrics.protocol as u32,
            allow: list_id(&listener.allow),
            deny: list_id(&listener.deny),
            table: table.slot.index,
            cycle_length: contents.cycle_length,
            key,
            padding: 0,
            // If every lease began with the first upstream, a quiet listener would favour that.
            turn: rand::random::<u32>().into(),
            sockets: Zeroable::zeroed(),
        };
        let mut tokens = Vec::new();
        let mut slots = Vec::new();
        for (&upstream, indices) in upstreams.iter().zip(&mut entry.sockets) {
            for index in indices {
                let socket = open(upstream)?;
                let slot = path.add_socket(socket)?;
                *index = slot.index.try_into().ok()?;
                tokens.push(socket.token);
                slots.push(slot);
            }
        }
        self.set_metrics(listener);
        path.leases.insert_new(&key, &entry).ok()?;
        Some(Lease { local, until, tokens, generation, listener: listener.clone(), _slots: slots })
    }

    /// Returns `None` if the map is full.
    pub fn offload_replies(
        &self,
        listener: &FastListener,
        socket: LeasedSocket,
    ) -> Option<ReplyOffload> {
        let translation = Translation {
            token: socket.token.0,
            owner: self.owner,
            protocol: listener.metrics.protocol as u16,
            direction: Direction::Reply as u16,
            key: Addresses::new(socket.upstream, socket.source),
            ..Translation::zeroed()
        };
        Some(ReplyOffload { _entry: TranslationEntry::insert(&self.path, &translation).ok()? })
    }

    /// Takes over the request that a reply with `id` on the socket `token` would answer. Returns
    /// `None` if there is no such request, for example because its reply has just been delivered.
    pub fn take_request(&self, token: SocketToken, id: u64) -> Option<TakenRequest> {
        let pending = self.path.take_pending(self.owner, token.0, id)?;
        let length = pending.message.len().min(pending.length.into());
        Some(TakenRequest {
            client: pending.addresses.source.into(),
            local: pending.addresses.destination.into(),
            token,
            id: pending.ids[0],
            number: pending.number,
            sent: self.path.instant(pending.sent_at),
            message: pending.message[..length].to_vec(),
        })
    }
}

impl FastPath {
    fn add_socket(&self, socket: LeasedSocket) -> Option<Slot> {
        let slot = self.free_sockets.take()?;
        let entry = layout::SharedSocket {
            addresses: Addresses::new(socket.source, socket.upstream),
            token: socket.token.0,
            ..Zeroable::zeroed()
        };
        self.sockets.insert(&slot.index, &entry).ok()?;
        Some(slot)
    }

    /// Removes a request from the map `pending`, by the same rule as `bpf/requests.h`.
    pub(super) fn take_pending(&self, owner: u32, token: u64, id: u64) -> Option<Pending> {
        let key = |id| PendingKey { owner: owner.into(), token, id };
        let pending = self.pending.get(&key(id))?;
        let [first, second] = pending.ids;
        if !self.pending.remove(&key(first)) {
            return None;
        }
        if second != first {
            self.pending.remove(&key(second));
        }
        Some(pending)
    }
}

impl Lease {
    /// Returns whether the lease still holds, for the worker's current `listener`.
    pub fn is_valid(&self, listener: Option<&Arc<FastListener>>, now: Instant) -> bool {
        now < self.until
            && listener.is_some_and(|listener| Arc::ptr_eq(listener, &self.listener))
            && self.generation == self.listener.path.generation()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.listener.path.leases.remove(&self.local.into());
    }
}
