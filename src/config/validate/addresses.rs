//! Checks listen addresses: no two overlap, none is port 0 unless that is allowed, and no listener
//! is its own upstream.

use std::collections::{HashMap, HashSet};

use super::Validator;
use crate::config::{Admin, KeyPath, ListenSet, Listener, Name, SocketKey, Upstream};

/// For each pool, the upstreams that lead back to some listener of this config.
pub(super) type LocalUpstreams<'a> = HashMap<&'a Name, Vec<&'a Upstream>>;

impl<'a> Validator<'a> {
    /// Rejects each listener with an address that the admin listener or an earlier listener binds.
    pub(super) fn address_conflicts(&mut self) {
        let config = self.config;
        let mut claimed = ClaimedSockets::default();
        if let Some(admin) = &config.admin {
            self.claim_sockets(&KeyPath::of("admin"), admin.sockets(), &mut claimed);
        }
        for (index, listener) in config.listeners.iter().enumerate() {
            let path = KeyPath::of("listener").index(index);
            self.claim_sockets(&path, listener.sockets(), &mut claimed);
        }
    }

    /// Adds `sockets` to `claimed`, and stops at the first that conflicts.
    fn claim_sockets(
        &mut self,
        path: &KeyPath,
        sockets: impl Iterator<Item = SocketKey>,
        claimed: &mut ClaimedSockets,
    ) {
        for socket in sockets.filter(|socket| !socket.address.is_any_port()) {
            if let Some(other) = claimed.conflict_with(&socket) {
                let message = format!(
                    "this config already listens on {other}; use another port or address here"
                );
                self.reject(path.key("listen"), message);
                return;
            }
            claimed.insert(socket);
        }
    }

    /// Rejects port 0. See [`UsedBy`](super::UsedBy).
    pub(super) fn fixed_ports(&mut self) {
        const MESSAGE: &str = "expected a port from 1 to 65535";
        let config = self.config;
        for address in config.admin.iter().flat_map(Admin::addresses) {
            if address.is_any_port() {
                self.reject(KeyPath::of("admin").key("listen"), MESSAGE);
            }
        }
        for (index, listener) in config.listeners.iter().enumerate() {
            if listener.listen.entries().any(|entry| entry.first.is_any_port()) {
                self.reject(KeyPath::of("listener").index(index).key("listen"), MESSAGE);
            }
        }
    }

    /// Finds the upstreams that could form a loop. Most pools have none, so [`Self::no_loop`] has
    /// few left to compare with each listener.
    pub(super) fn local_upstreams(&self) -> LocalUpstreams<'a> {
        let all: ListenSet =
            self.config.listeners.iter().flat_map(|listener| listener.listen.entries()).collect();
        let mut by_pool = LocalUpstreams::new();
        for (name, pool) in &self.config.pools {
            let local = pool
                .upstreams
                .iter()
                .filter(|upstream| pool.loops_back_to(&all, &upstream.address));
            by_pool.insert(name, local.collect());
        }
        by_pool
    }

    /// Rejects a listener that is one of its own upstreams. The first health check would go round
    /// that loop until the process had no file descriptor left.
    pub(super) fn no_loop(
        &mut self,
        path: &KeyPath,
        listener: &Listener,
        local: &LocalUpstreams<'_>,
    ) {
        let own_addresses = &listener.listen.entries().collect::<ListenSet>();
        let mut pool_names: Vec<_> = listener.named_pools().collect();
        pool_names.sort_unstable();
        pool_names.dedup();

        let in_named_pool = pool_names.into_iter().find_map(|name| {
            let pool = self.config.pools.get(name)?;
            let mut candidates = local.get(name)?.iter().copied();
            candidates.find(|upstream| pool.loops_back_to(own_addresses, &upstream.address))
        });
        let looping = in_named_pool.or_else(|| {
            let mut inline = listener.upstreams.iter().flatten();
            inline.find(|upstream| own_addresses.is_reached_by(&upstream.address))
        });
        if let Some(upstream) = looping {
            let message = format!(
                "the upstream {} is this listener itself, so traffic would loop; \
                 give one of them another port",
                upstream.address
            );
            self.reject(path.key("listen"), message);
        }
    }
}

/// The sockets seen so far, indexed so that an overlap is found without comparing every pair.
#[derive(Default)]
struct ClaimedSockets {
    sockets: HashSet<SocketKey>,
    /// Maps a wildcard socket to one of `sockets` that it would cover.
    by_wildcard: HashMap<SocketKey, SocketKey>,
}

impl ClaimedSockets {
    /// Returns a claimed socket that equals `socket`, covers it or is covered by it.
    fn conflict_with(&self, socket: &SocketKey) -> Option<SocketKey> {
        let same_or_wider = socket.covering().find(|wider| self.sockets.contains(wider));
        same_or_wider.or_else(|| self.by_wildcard.get(socket).cloned())
    }

    fn insert(&mut self, socket: SocketKey) {
        // The first that `covering` yields is the socket itself.
        for wildcard in socket.covering().skip(1) {
            self.by_wildcard.entry(wildcard).or_insert_with(|| socket.clone());
        }
        self.sockets.insert(socket);
    }
}
