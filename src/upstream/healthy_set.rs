//! The members of a pool that currently get traffic, and the balancing method applied to them.
//!
//! The set is cached until an upstream changes state, so an ordinary pick does not scan the pool.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use rand::seq::IndexedRandom;

use super::{
    Member,
    balance::{
        load,
        rendezvous::{self, HashKey},
        round_robin,
    },
};
use crate::config::Balance;

/// A member's rank. Traffic goes to the lowest tier that has a member, in the derived order:
/// primaries by SRV priority, then backups by SRV priority, then upstreams that are down.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Up {
        backup: bool,
        priority: u16,
    },
    /// The last resort. An upstream that is only ejected ranks before one that fails its checks.
    Down {
        fails_checks: bool,
    },
}

impl Tier {
    /// Returns `None` for a member that must get no new traffic, because it is draining, waits for
    /// its first check, or is an NTP server with the wrong time.
    pub fn of(member: &Member) -> Option<Self> {
        let upstream = &member.upstream;
        if upstream.is_draining() {
            None
        } else if upstream.is_up() {
            Some(Self::Up { backup: member.config.backup, priority: member.priority })
        } else if upstream.has_wrong_time() || upstream.is_unchecked() {
            None
        } else {
            Some(Self::Down { fails_checks: !upstream.is_ejected() })
        }
    }

    pub fn is_down(self) -> bool {
        matches!(self, Self::Down { .. })
    }
}

/// The members of the best tier, each as an index into `Pool::members`. If no upstream is up, these
/// are the ones that are down.
pub struct HealthySet {
    pub tier: Tier,
    /// When the first of the members began slow start. It is `None` if any of them never did.
    pub earliest_start: Option<Duration>,
    pub peers: Box<[usize]>,
    mean_weight: f64,
    /// One cycle of weighted round-robin. It is empty for rendezvous hashing and for a single pick.
    cycle: Box<[usize]>,
    /// For rendezvous hashing over a large set: the index of each bucket's winner plus one, or zero
    /// if that has not been computed yet.
    winners: Box<[AtomicUsize]>,
}

impl HealthySet {
    /// Collects the best tier among `candidates`, without precomputing any table.
    pub fn for_one_pick(members: &[Member], candidates: impl Iterator<Item = usize>) -> Self {
        // Health can change concurrently, so each member's tier is read only once.
        let ranked: Vec<_> =
            candidates.filter_map(|index| Some((Tier::of(&members[index])?, index))).collect();
        let best = ranked.iter().map(|&(tier, _)| tier).min();
        let best = best.unwrap_or(Tier::Down { fails_checks: true });
        let peers: Box<_> =
            ranked.into_iter().filter(|&(tier, _)| tier == best).map(|(_, index)| index).collect();

        let mut total_weight = 0.0;
        let mut count = 0.0;
        for &index in &peers {
            total_weight += f64::from(members[index].weight);
            count += 1.0;
        }
        // `None` is less than any time, so it is the minimum if any member never began slow start.
        let starts = peers.iter().map(|&index| members[index].upstream.warming_since());
        Self {
            tier: best,
            earliest_start: starts.min().flatten(),
            peers,
            mean_weight: total_weight / count,
            cycle: Box::default(),
            winners: Box::default(),
        }
    }

    /// Collects the best tier of the whole pool, with the table that makes `balance` fast.
    pub fn for_many_picks(members: &[Member], balance: Balance) -> Self {
        let mut set = Self::for_one_pick(members, 0..members.len());
        if !balance.is_native_hash() {
            let weighted: Vec<_> =
                set.peers.iter().map(|&index| (index, members[index].weight)).collect();
            set.cycle = round_robin::cycle(&weighted);
        } else if set.is_large() {
            set.winners = (0..HashKey::BUCKETS).map(|_| AtomicUsize::new(0)).collect();
        }
        set
    }

    /// Whether the set has too many members to look at all of them on every pick.
    pub fn is_large(&self) -> bool {
        self.peers.len() > LARGE_SET
    }

    /// Chooses a member by the method `balance`. Returns `None` if the set is empty.
    ///
    /// `ramp` returns a member's slow start factor. `next_turn` advances the round-robin position.
    pub fn choose(
        &self,
        members: &[Member],
        balance: Balance,
        hash_key: HashKey,
        ramp: impl Fn(usize) -> f32,
        next_turn: impl FnOnce() -> usize,
    ) -> Option<usize> {
        let next_in_turn = || match self.cycle.len() {
            0 => self.random_member(members),
            length => Some(self.cycle[next_turn() % length]),
        };
        let load = |index: usize| members[index].load(ramp(index));
        match balance {
            // The nginx hashes get here only if they found no upstream. nginx then uses
            // round-robin.
            Balance::RoundRobin
            | Balance::NginxHash
            | Balance::NginxConsistent
            | Balance::NginxIpHash => next_in_turn(),
            Balance::LeastConn if self.is_large() => {
                let sample = (1..LEAST_CONN_SAMPLE).filter_map(|_| self.random_member(members));
                load::least_loaded(next_in_turn().into_iter().chain(sample), load)
            }
            Balance::LeastConn => {
                // The first candidate wins a tie. So the member whose turn it is comes first, and
                // the rest start at a random point, so that none of them is always favoured.
                let (before, after) = self.peers.split_at(rand::random_range(0..=self.peers.len()));
                let candidates = next_in_turn()
                    .into_iter()
                    .chain(self.random_member(members))
                    .chain(after.iter().chain(before).copied());
                load::least_loaded(candidates, load)
            }
            Balance::RandomTwo => load::least_loaded(self.random_pair(members)?.into_iter(), load),
            Balance::LeastLatency => {
                let cost =
                    |index| load(index).cost(members[index].upstream.latency(), self.mean_weight);
                Some(load::cheaper(self.random_pair(members)?, cost))
            }
            Balance::ClientIp | Balance::Hash => self.winner(members, hash_key),
        }
    }

    /// Returns a random member, with a probability in proportion to its weight.
    pub fn random_member(&self, members: &[Member]) -> Option<usize> {
        let random = &mut rand::rng();
        // The cycle holds each member in proportion to its weight, so one uniform draw is enough.
        if let Some(&index) = self.cycle.choose(random) {
            return Some(index);
        }
        self.peers.choose_weighted(random, |&index| u64::from(members[index].weight)).ok().copied()
    }

    /// Returns one member drawn by weight, and a different one drawn uniformly. The two are the
    /// same only if the set has a single member.
    fn random_pair(&self, members: &[Member]) -> Option<[usize; 2]> {
        let first = self.random_member(members)?;
        // The last member is left out of the draw, and stands in for `first` if that is drawn
        // again.
        let (&last, others) = self.peers.split_last()?;
        let second = match others.choose(&mut rand::rng()) {
            Some(&second) if second != first => second,
            _ => last,
        };
        Some([first, second])
    }

    /// Returns the member that rendezvous hashing assigns to `hash_key`.
    fn winner(&self, members: &[Member], hash_key: HashKey) -> Option<usize> {
        let cached = self.winners.get(hash_key.bucket());
        if let Some(cached) = cached
            && let Some(index) = cached.load(Relaxed).checked_sub(1)
        {
            return Some(index);
        }
        let nodes = self.peers.iter().map(|&index| (index, members[index].rendezvous_node));
        let index = rendezvous::winner(hash_key, nodes)?;
        if let Some(cached) = cached {
            cached.store(index + 1, Relaxed);
        }
        Some(index)
    }
}

/// Above this many members, `least-conn` samples and rendezvous hashing caches its winners. Up to
/// here a full scan is cheap, and is better than an inexact sample or a table of 2 MiB.
const LARGE_SET: usize = 32;

/// The number of members that `least-conn` compares in a large set. The least loaded of eight is in
/// practice as good as the least loaded of all, and each further one costs an atomic load.
const LEAST_CONN_SAMPLE: usize = 8;
