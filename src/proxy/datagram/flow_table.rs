//! The flow table: finds the flow of a datagram, and keeps flows in LRU order. No I/O.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    time::{Duration, Instant},
};

use hashlink::LinkedHashMap;

use super::CLOSES_PER_ROUND;
use crate::net::datagram::SocketToken;

/// Flows indexed by key, for requests, and by socket token, for replies.
///
/// A new flow detaches an older one with the same key. The detached flow gets no more requests, but
/// still carries replies until it expires. Tokens are never reused, so a late event cannot reach
/// the wrong flow.
///
/// If peers can choose the keys, `S` must be the standard hasher, which resists hash flooding.
pub struct FlowTable<K, F, S = RandomState> {
    tokens: HashMap<K, SocketToken, S>,
    /// The least recently used flow comes first.
    flows: LinkedHashMap<SocketToken, FlowEntry<K, F>>,
    next_token: u64,
}

/// Whether a flow is the one that its key leads to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attachment {
    Attached,
    Detached,
}

struct FlowEntry<K, F> {
    key: K,
    flow: F,
    last_used: Instant,
}

impl<K: Copy + Eq + Hash, F, S: BuildHasher + Default> FlowTable<K, F, S> {
    pub fn new() -> Self {
        Self { tokens: HashMap::default(), flows: LinkedHashMap::new(), next_token: 0 }
    }

    pub fn len(&self) -> usize {
        self.flows.len()
    }

    /// Returns the token that the next inserted flow will get.
    pub fn next_token(&self) -> SocketToken {
        SocketToken(self.next_token)
    }

    /// Adds a flow, and detaches the flow that had its key, if any.
    pub fn insert(&mut self, key: K, flow: F, now: Instant) -> SocketToken {
        let token = self.insert_detached(key, flow, now);
        self.tokens.insert(key, token);
        token
    }

    /// Adds a flow that only carries replies.
    pub fn insert_detached(&mut self, key: K, flow: F, now: Instant) -> SocketToken {
        let token = self.next_token();
        self.next_token += 1;
        self.flows.insert(token, FlowEntry { key, flow, last_used: now });
        token
    }

    /// Returns the flow that is attached to `key`.
    pub fn find(&self, key: &K) -> Option<(SocketToken, &F)> {
        let token = *self.tokens.get(key)?;
        Some((token, &self.flows.get(&token)?.flow))
    }

    pub fn get(&self, token: SocketToken) -> Option<&F> {
        self.flows.get(&token).map(|entry| &entry.flow)
    }

    pub fn get_mut(&mut self, token: SocketToken) -> Option<&mut F> {
        self.flows.get_mut(&token).map(|entry| &mut entry.flow)
    }

    /// Marks a flow as used at `now`, and returns it.
    pub fn touch(&mut self, token: SocketToken, now: Instant) -> Option<&mut F> {
        let entry = self.flows.to_back(&token)?;
        entry.last_used = now;
        Some(&mut entry.flow)
    }

    pub fn remove(&mut self, token: SocketToken) -> Option<F> {
        let FlowEntry { key, flow, .. } = self.flows.remove(&token)?;
        if self.tokens.get(&key) == Some(&token) {
            self.tokens.remove(&key);
        }
        Some(flow)
    }

    /// Removes the least recently used flow.
    pub fn remove_oldest(&mut self) -> Option<F> {
        self.remove(*self.flows.front()?.0)
    }

    /// Removes all flows, and returns each with the time of its last use, least recent first.
    pub fn drain(&mut self) -> impl Iterator<Item = (K, Attachment, F, Instant)> + use<K, F, S> {
        let tokens = std::mem::take(&mut self.tokens);
        std::mem::take(&mut self.flows).into_iter().map(move |(token, entry)| {
            let is_attached = tokens.get(&entry.key) == Some(&token);
            let attachment = if is_attached { Attachment::Attached } else { Attachment::Detached };
            (entry.key, attachment, entry.flow, entry.last_used)
        })
    }

    /// Returns when the least recently used flow was last used.
    pub fn oldest_use(&self) -> Option<Instant> {
        self.flows.front().map(|(_, entry)| entry.last_used)
    }

    /// Returns the flows that [`Self::expire`] would remove.
    pub fn expiring(&mut self, now: Instant, timeout: Duration) -> impl Iterator<Item = &mut F> {
        let entries = self.flows.values_mut().take(CLOSES_PER_ROUND);
        entries
            .take_while(move |entry| entry.last_used + timeout <= now)
            .map(|entry| &mut entry.flow)
    }

    /// Removes up to [`CLOSES_PER_ROUND`] flows that have been idle for `timeout`. Returns when the
    /// next flow expires.
    pub fn expire(&mut self, now: Instant, timeout: Duration) -> Option<Instant> {
        for _ in 0..CLOSES_PER_ROUND {
            if now < self.oldest_use()? + timeout {
                break;
            }
            self.remove_oldest();
        }
        Some(self.oldest_use()? + timeout)
    }

    /// Returns each flow with the time of its last use, most recent first.
    pub fn newest_first(&self) -> impl Iterator<Item = (&F, Instant)> {
        self.flows.values().rev().map(|entry| (&entry.flow, entry.last_used))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Compares random operations with a model: a list of (token, key if attached, last use) in LRU
    /// order.
    #[test]
    fn the_table_agrees_with_a_simple_list_under_random_operations() {
        const TIMEOUT: Duration = Duration::from_millis(100);
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut now = Instant::now();
            let mut table = FlowTable::<_, _>::new();
            let mut list = Vec::<(SocketToken, Option<u8>, Instant)>::new();
            for _ in 0..5000 {
                now += Duration::from_millis(random.u64(0..4));
                let key = random.u8(0..16);
                let token = SocketToken(table.next_token().0.saturating_sub(random.u64(0..30)));
                let position = list.iter().position(|entry| entry.0 == token);
                match random.u8(0..4) {
                    0 => {
                        list.iter_mut()
                            .filter(|entry| entry.1 == Some(key))
                            .for_each(|entry| entry.1 = None);
                        list.push((table.insert(key, table.next_token(), now), Some(key), now));
                    }
                    1 => assert_eq!(table.remove(token), position.map(|at| list.remove(at).0)),
                    _ => {
                        assert_eq!(table.touch(token, now).copied(), position.map(|_| token));
                        let touched = position.map(|at| list.remove(at));
                        list.extend(touched.map(|(token, key, _)| (token, key, now)));
                    }
                }
                list.retain(|entry| now < entry.2 + TIMEOUT);
                assert_eq!(
                    table.expire(now, TIMEOUT),
                    list.first().map(|entry| entry.2 + TIMEOUT),
                    "seed {seed}"
                );
                let attached = list.iter().find(|entry| entry.1 == Some(key));
                assert_eq!(
                    table.find(&key).map(|(token, _)| token),
                    attached.map(|entry| entry.0),
                    "seed {seed}"
                );
                assert_eq!(
                    (table.len(), table.tokens.len()),
                    (list.len(), list.iter().filter_map(|entry| entry.1).count())
                );
            }
        }
    }
}
