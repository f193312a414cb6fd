//! The upstreams that get work while a pool's health stays as it is, laid out for a quick pick.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use rand::seq::IndexedRandom;

use super::{
    Member,
    balance::{
        load,
        rendezvous::{self, Slot},
        round_robin,
    },
};
use crate::config::Balance;

/// Work goes to the first tier that has a member.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Up {
        backup: bool,
        priority: u16,
    },
    /// As a last resort, one that passes its checks is the better bet.
    Down {
        fails_checks: bool,
    },
}

impl Tier {
    pub fn is_down(self) -> bool {
        matches!(self, Self::Down { .. })
    }
}

/// Members are given by their places in the pool.
pub struct Rotation {
    pub tier: Tier,
    /// Since when the warmest member has been warming up, unless one never had to.
    pub eldest: Option<Duration>,
    peers: Box<[usize]>,
    usual_weight: f64,
    /// One cycle of turns by weight. Empty for a hash, and for a single pick.
    cycle: Box<[usize]>,
    /// For a hash over many members: one more than the place of each slot's winner, once it is known.
    winners: Box<[AtomicUsize]>,
}

impl Rotation {
    /// The best tier among `candidates`, with nothing worked out ahead.
    pub fn for_one_pick(members: &[Member], candidates: impl Iterator<Item = usize>) -> Self {
        // Health can change meanwhile, so each tier is read only once.
        let ranked: Vec<_> =
            candidates.filter_map(|place| Some((tier(&members[place])?, place))).collect();
        let tier =
            ranked.iter().map(|&(tier, _)| tier).min().unwrap_or(Tier::Down { fails_checks: true });
        let peers: Box<_> =
            ranked.into_iter().filter(|ranked| ranked.0 == tier).map(|(_, place)| place).collect();
        let (total, count) = peers.iter().fold((0.0, 0.0), |(total, count), &place| {
            (total + f64::from(members[place].weight), count + 1.0)
        });
        Self {
            tier,
            eldest: peers
                .iter()
                .map(|&place| members[place].upstream.warming_since())
                .min()
                .flatten(),
            peers,
            usual_weight: total / count,
            cycle: Box::default(),
            winners: Box::default(),
        }
    }

    pub fn for_many_picks(members: &[Member], balance: Balance) -> Self {
        let mut rotation = Self::for_one_pick(members, 0..members.len());
        if !balance.is_hash() {
            let weighted: Vec<_> =
                rotation.peers.iter().map(|&place| (place, members[place].weight)).collect();
            rotation.cycle = round_robin::cycle(&weighted);
        } else if rotation.is_large() {
            rotation.winners = (0..Slot::COUNT).map(|_| AtomicUsize::new(0)).collect();
        }
        rotation
    }

    /// Whether looking at every member is too slow for each pick.
    pub fn is_large(&self) -> bool {
        self.peers.len() > FEW
    }

    /// `turn` takes the pool's next turn.
    pub fn choose(
        &self,
        members: &[Member],
        balance: Balance,
        slot: Slot,
        warmth: impl Fn(usize) -> f32,
        turn: impl FnOnce() -> usize,
    ) -> Option<usize> {
        let due = || match self.cycle.len() {
            0 => self.draw(members),
            length => Some(self.cycle[turn() % length]),
        };
        let load = |place: usize| members[place].load(warmth(place));
        match balance {
            // The hashes of nginx take turns when their own candidates are used up.
            Balance::RoundRobin
            | Balance::NginxHash
            | Balance::NginxConsistent
            | Balance::NginxIpHash => due(),
            Balance::LeastConn if self.is_large() => load::lightest(
                due().into_iter().chain((1..SAMPLE).filter_map(|_| self.draw(members))),
                load,
            ),
            Balance::LeastConn => {
                // Ties go to the one whose turn it is, and else to no fixed favourite.
                let (before, after) = self.peers.split_at(rand::random_range(0..=self.peers.len()));
                load::lightest(
                    due()
                        .into_iter()
                        .chain(self.draw(members))
                        .chain(after.iter().chain(before).copied()),
                    load,
                )
            }
            Balance::RandomTwo => load::lightest(self.draw_two(members)?.into_iter(), load),
            Balance::LeastLatency => {
                let cost =
                    |place| load(place).cost(members[place].upstream.latency(), self.usual_weight);
                Some(load::cheaper(self.draw_two(members)?, cost))
            }
            Balance::ClientIp | Balance::Hash => self.winner(members, slot),
        }
    }

    /// At random, by weight.
    pub fn draw(&self, members: &[Member]) -> Option<usize> {
        let random = &mut rand::rng();
        let by_cycle = self.cycle.choose(random);
        by_cycle
            .or_else(|| {
                self.peers.choose_weighted(random, |&place| u64::from(members[place].weight)).ok()
            })
            .copied()
    }

    /// One by weight, and any other if there is one.
    fn draw_two(&self, members: &[Member]) -> Option<[usize; 2]> {
        let first = self.draw(members)?;
        let (&last, others) = self.peers.split_last()?;
        let second = others.choose(&mut rand::rng()).copied().filter(|&second| second != first);
        Some([first, second.unwrap_or(last)])
    }

    fn winner(&self, members: &[Member], slot: Slot) -> Option<usize> {
        let memo = self.winners.get(slot.index());
        memo.and_then(|memo| memo.load(Relaxed).checked_sub(1)).or_else(|| {
            let place = rendezvous::winner(
                slot,
                self.peers.iter().map(|&place| (place, members[place].bidder)),
            )?;
            memo.inspect(|memo| memo.store(place + 1, Relaxed));
            Some(place)
        })
    }
}

/// One that is draining, or has the wrong time, is in none.
pub fn tier(Member { upstream, config, priority, .. }: &Member) -> Option<Tier> {
    if upstream.is_draining() {
        None
    } else if upstream.is_up() {
        Some(Tier::Up { backup: config.backup, priority: *priority })
    } else {
        (!upstream.has_wrong_time()).then_some(Tier::Down { fails_checks: !upstream.is_ejected() })
    }
}

/// Up to here, asking every member is too cheap to be worth a memo or a sample.
const FEW: usize = 32;

/// The least loaded of this many is, for all practical purposes, as good as the least of all.
const SAMPLE: usize = 8;
