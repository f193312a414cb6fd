//! A pool's picks as a table that is computed in advance, for the fast path.

use std::net::SocketAddr;

use super::{
    HashKey, Pool,
    balance::{
        rendezvous::{self, RendezvousNode},
        round_robin,
    },
    healthy_set::HealthySet,
};
use crate::config::{Balance, Endpoint};

/// All that a pool's picks depend on, if it balances by `round-robin` or `client-ip`.
#[derive(Clone, PartialEq, Eq)]
pub struct Schedule {
    balance: Balance,
    /// The members of the healthy set, each with its weight.
    upstreams: Vec<(SocketAddr, u32)>,
}

impl Pool {
    /// Returns `None` if no upstream is up.
    pub fn schedule(&self) -> Option<Schedule> {
        let set = HealthySet::for_one_pick(&self.members, 0..self.members.len());
        if set.tier.is_down() {
            return None;
        }
        let members = set.peers.iter().map(|&index| &self.members[index]);
        let upstreams = members.map(|member| Some((member.upstream.address.ip()?, member.weight)));
        Some(Schedule { balance: self.balance, upstreams: upstreams.collect::<Option<_>>()? })
    }

    /// Has `on_change` called whenever an upstream changes state, in this generation of the pool
    /// and in later ones. Only the first call for a pool has an effect.
    pub fn watch(&self, on_change: impl Fn() + Send + Sync + 'static) {
        self.state.on_change.get_or_init(|| Box::new(on_change));
    }
}

impl Schedule {
    pub fn upstreams(&self) -> impl Iterator<Item = SocketAddr> {
        self.upstreams.iter().map(|&(address, _)| address)
    }

    pub fn is_round_robin(&self) -> bool {
        self.balance == Balance::RoundRobin
    }

    /// Returns indices into [`Self::upstreams`]: one cycle of round-robin, or else the winner of
    /// each bucket of [`HashKey`]. Only the first 256 upstreams take part.
    pub fn table(&self) -> Box<[u8]> {
        let indexed = || (0..=u8::MAX).zip(&self.upstreams);
        if self.is_round_robin() {
            let weights: Vec<_> = indexed().map(|(index, &(_, weight))| (index, weight)).collect();
            return round_robin::cycle(&weights);
        }
        let node = |&(address, weight)| RendezvousNode::new(&Endpoint::Ip(address), weight);
        let nodes: Vec<_> = indexed().map(|(index, upstream)| (index, node(upstream))).collect();
        HashKey::all().filter_map(|key| rendezvous::winner(key, nodes.iter().copied())).collect()
    }
}
