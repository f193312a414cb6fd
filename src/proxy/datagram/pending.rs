//! The table of requests that were sent on shared sockets and are waiting for a reply. No I/O.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use hashlink::LinkedHashMap;
use smallvec::SmallVec;

use crate::net::datagram::SocketToken;

/// Matches a reply to its request: the socket that it arrives on, and its DNS ID or NTP origin
/// timestamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReplyKey {
    pub socket: SocketToken,
    pub id: u64,
}

/// Identifies a request. IDs increase in order of arrival, and are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

impl RequestId {
    pub const FIRST: Self = Self(1);

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// Requests in order of arrival, indexed by the keys that their replies can have. A key belongs to
/// at most one request, and is removed with that request.
///
/// If peers can choose the keys, `S` must be the standard hasher, which resists hash flooding.
pub struct PendingRequests<R, S = RandomState> {
    /// Oldest first.
    requests: LinkedHashMap<RequestId, RequestEntry<R>>,
    keys: HashMap<ReplyKey, RequestId, S>,
    next_id: u64,
    bytes: usize,
}

struct RequestEntry<R> {
    request: R,
    arrived: Instant,
    bytes: usize,
    keys: SmallVec<[ReplyKey; 2]>,
}

/// Why a request was removed without a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExpiryCause {
    #[error("no reply within `response_timeout`")]
    TimedOut,
    #[error("no reply before the request had to make room for a newer one")]
    TableFull,
}

impl<R, S: BuildHasher + Default> PendingRequests<R, S> {
    pub fn new() -> Self {
        Self { requests: LinkedHashMap::new(), keys: HashMap::default(), next_id: 0, bytes: 0 }
    }

    /// Adds a request that holds `bytes` of client data. This never fails: [`Self::pop_expired`]
    /// enforces the table's bounds.
    pub fn insert(&mut self, request: R, bytes: usize, now: Instant) -> RequestId {
        self.next_id += 1;
        self.bytes += bytes;
        let id = RequestId(self.next_id);
        // A request from the fast path is older than its place in the queue.
        let now = self.requests.back().map_or(now, |(_, newest)| newest.arrived.max(now));
        self.requests
            .insert(id, RequestEntry { request, arrived: now, bytes, keys: SmallVec::new() });
        id
    }

    /// Returns whether no request has `key`.
    pub fn is_free(&self, key: ReplyKey) -> bool {
        !self.keys.contains_key(&key)
    }

    /// Makes replies with `key` match the request `id`. The key must be free.
    pub fn add_key(&mut self, id: RequestId, key: ReplyKey) {
        if let Some(entry) = self.requests.get_mut(&id) {
            entry.keys.push(key);
            self.keys.insert(key, id);
        }
    }

    /// Returns the request that a reply with `key` belongs to.
    pub fn find(&self, key: ReplyKey) -> Option<RequestId> {
        self.keys.get(&key).copied()
    }

    pub fn get(&self, id: RequestId) -> Option<&R> {
        self.requests.get(&id).map(|entry| &entry.request)
    }

    /// Returns the oldest request whose ID is at least `id`, and advances `id` to it.
    pub fn seek(&self, id: &mut RequestId) -> Option<&R> {
        while id.0 <= self.next_id {
            if let Some(request) = self.get(*id) {
                return Some(request);
            }
            *id = id.next();
        }
        None
    }

    pub fn get_mut(&mut self, id: RequestId) -> Option<&mut R> {
        self.requests.get_mut(&id).map(|entry| &mut entry.request)
    }

    pub fn remove(&mut self, id: RequestId) -> Option<R> {
        let entry = self.requests.remove(&id)?;
        self.bytes -= entry.bytes;
        for key in &entry.keys {
            self.keys.remove(key);
        }
        Some(entry.request)
    }

    /// Removes and returns the oldest request, if it has timed out or the table is over its bounds.
    pub fn pop_expired(
        &mut self,
        now: Instant,
        timeout: Duration,
    ) -> Option<(RequestId, R, ExpiryCause)> {
        let (&id, oldest) = self.requests.front()?;
        let expiry = if oldest.arrived + timeout <= now {
            ExpiryCause::TimedOut
        } else if self.requests.len() > MAX_REQUESTS || self.bytes > MAX_BYTES {
            ExpiryCause::TableFull
        } else {
            return None;
        };
        Some((id, self.remove(id)?, expiry))
    }

    /// Returns when the oldest request times out.
    pub fn deadline(&self, timeout: Duration) -> Option<Instant> {
        self.requests.front().map(|(_, oldest)| oldest.arrived + timeout)
    }

    /// Returns whether any pending request arrived at or after `since`.
    pub fn any_since(&self, since: Instant) -> bool {
        self.requests.back().is_some_and(|(_, newest)| newest.arrived >= since)
    }
}

impl From<ExpiryCause> for crate::observe::DropReason {
    fn from(expiry: ExpiryCause) -> Self {
        match expiry {
            ExpiryCause::TimedOut => Self::TimedOut,
            ExpiryCause::TableFull => Self::TableFull,
        }
    }
}

/// About half a second of requests at a worker's full load. Queries to a frozen upstream therefore
/// stay in the table until they are resent.
const MAX_REQUESTS: usize = 65_536;

/// Bounds the memory that unusually large requests can hold. It allows a full table of requests
/// that average 256 bytes.
const MAX_BYTES: usize = 16 << 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_either_bound_the_oldest_requests_are_removed_with_their_keys() {
        for (bytes, room) in [(0, MAX_REQUESTS), (1 << 16, 256)] {
            let mut pending = PendingRequests::<_>::new();
            let now = Instant::now();
            let key = |number: usize| ReplyKey { socket: SocketToken(0), id: number as u64 };
            for number in 0..room + 10 {
                let id = pending.insert(number, bytes, now);
                pending.add_key(id, key(number));
                let expired = pending
                    .pop_expired(now, Duration::from_secs(1))
                    .map(|(_, number, expiry)| (number, expiry));
                assert_eq!(
                    expired,
                    number.checked_sub(room).map(|oldest| (oldest, ExpiryCause::TableFull))
                );
            }
            assert!(pending.is_free(key(9)) && !pending.is_free(key(10)));
            assert_eq!(pending.keys.len(), room);
        }
    }
}
