//! Which flow a datagram belongs to, and which flow has been idle longest. No I/O.

use std::{collections::HashMap, hash::Hash, time::Instant};

use hashlink::LinkedHashMap;

use crate::net::datagram::Token;

/// Flows by key, for a client's datagrams, and by token, for replies.
///
/// A flow can be detached from its key. It then takes no more of the client's datagrams, but still
/// carries replies until it is idle. Tokens are never reused, so a late event finds no other flow.
pub struct FlowTable<K, F> {
    /// Peers choose these keys, so this map keeps the standard, flood-proof hasher.
    tokens: HashMap<K, Token>,
    /// Longest idle first.
    flows: LinkedHashMap<Token, Entry<K, F>>,
    next_token: u64,
}

struct Entry<K, F> {
    key: K,
    flow: F,
    last_used: Instant,
}

impl<K: Copy + Eq + Hash, F> FlowTable<K, F> {
    pub fn new() -> Self {
        Self { tokens: HashMap::new(), flows: LinkedHashMap::new(), next_token: 0 }
    }

    pub fn len(&self) -> usize {
        self.flows.len()
    }

    /// The token that the next flow will get.
    pub fn next_token(&self) -> Token {
        Token(self.next_token)
    }

    /// Adds a flow, and detaches any that had its key.
    pub fn insert(&mut self, key: K, flow: F, now: Instant) -> Token {
        let token = self.next_token();
        self.next_token += 1;
        self.tokens.insert(key, token);
        self.flows.insert(token, Entry { key, flow, last_used: now });
        token
    }

    pub fn find(&self, key: &K) -> Option<(Token, &F)> {
        let token = *self.tokens.get(key)?;
        Some((token, &self.flows.get(&token)?.flow))
    }

    /// Marks a flow as used now.
    pub fn touch(&mut self, token: Token, now: Instant) -> Option<&mut F> {
        let entry = self.flows.to_back(&token)?;
        entry.last_used = now;
        Some(&mut entry.flow)
    }

    pub fn remove(&mut self, token: Token) -> Option<F> {
        let Entry { key, flow, .. } = self.flows.remove(&token)?;
        if self.tokens.get(&key) == Some(&token) {
            self.tokens.remove(&key);
        }
        Some(flow)
    }

    /// The flow that has been idle longest, and since when.
    pub fn oldest(&self) -> Option<(Token, Instant)> {
        self.flows.front().map(|(&token, entry)| (token, entry.last_used))
    }

    /// The flows, most recently used first.
    pub fn newest_first(&self) -> impl Iterator<Item = (&F, Instant)> {
        self.flows.values().rev().map(|entry| (&entry.flow, entry.last_used))
    }
}
