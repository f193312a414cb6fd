//! The upstreams that get work while a pool's health stays as it is, laid out for a quick pick.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{
    Member,
    balance::{
        rendezvous::{self, Slot},
        round_robin,
    },
};
use crate::config::Balance;

/// Work goes to the first tier that has a member.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Primary,
    Backup,
    Down,
}

/// What one pick goes by.
#[derive(Clone, Copy)]
pub enum Ticket {
    Turn(usize),
    Slot(Slot),
}

impl Ticket {
    /// Chooses with nothing worked out ahead. Turns then ignore weights.
    pub fn choose<'a, T>(
        self,
        mut candidates: impl ExactSizeIterator<Item = (T, &'a Member)>,
    ) -> Option<T> {
        match self {
            Self::Turn(turn) => {
                candidates.nth(turn.checked_rem(candidates.len())?).map(|(chosen, _)| chosen)
            }
            Self::Slot(slot) => {
                let bidders = candidates.map(|(chosen, member)| {
                    (chosen, member.upstream.address, member.config.weight.get())
                });
                rendezvous::winner(slot, bidders)
            }
        }
    }
}

pub struct Rotation {
    /// The revision of the pool's health that this was built for.
    pub revision: u64,
    pub tier: Tier,
    /// Indices of members: one cycle of turns, or for a hash each of them once.
    order: Box<[usize]>,
    /// For a hash over many members: one more than the index of each slot's winner, once it is known.
    winners: Box<[AtomicUsize]>,
}

impl Rotation {
    pub fn new(revision: u64, members: &[Member], balance: Balance) -> Self {
        let (tier, indices) =
            best_tier(members.iter().enumerate()).unwrap_or((Tier::Down, Vec::new()));
        let (order, slots) = match balance {
            Balance::RoundRobin => {
                let weighted: Vec<_> = indices
                    .into_iter()
                    .map(|index| (index, members[index].config.weight.get()))
                    .collect();
                (round_robin::cycle(&weighted), 0)
            }
            Balance::ClientIp if indices.len() > FEW => (indices.into(), Slot::COUNT),
            Balance::ClientIp => (indices.into(), 0),
        };
        Self { revision, tier, order, winners: (0..slots).map(|_| AtomicUsize::new(0)).collect() }
    }

    pub fn choose<'a>(&self, members: &'a [Member], ticket: Ticket) -> Option<&'a Member> {
        let index = match ticket {
            Ticket::Turn(turn) => self.order[turn.checked_rem(self.order.len())?],
            Ticket::Slot(slot) => {
                let memo = self.winners.get(slot.index());
                let known = memo.and_then(|memo| memo.load(Relaxed).checked_sub(1));
                known.or_else(|| {
                    let index =
                        ticket.choose(self.order.iter().map(|&index| (index, &members[index])))?;
                    memo.inspect(|memo| memo.store(index + 1, Relaxed));
                    Some(index)
                })?
            }
        };
        Some(&members[index])
    }
}

/// The candidates in the best tier that any of them is in. One with the wrong time is in none.
pub fn best_tier<'a, T>(
    candidates: impl Iterator<Item = (T, &'a Member)>,
) -> Option<(Tier, Vec<T>)> {
    let tier = |Member { upstream, config }: &Member| match (upstream.is_up(), config.backup) {
        (true, false) => Some(Tier::Primary),
        (true, true) => Some(Tier::Backup),
        (false, _) => (!upstream.has_wrong_time()).then_some(Tier::Down),
    };
    // Health can change meanwhile, so each tier is read only once.
    let ranked: Vec<_> =
        candidates.filter_map(|(candidate, member)| Some((tier(member)?, candidate))).collect();
    let best = ranked.iter().map(|&(tier, _)| tier).min()?;
    Some((
        best,
        ranked
            .into_iter()
            .filter(|&(tier, _)| tier == best)
            .map(|(_, candidate)| candidate)
            .collect(),
    ))
}

/// Up to here, asking every member for its bid is too cheap to be worth the memory of a memo.
const FEW: usize = 32;
