//! One generation of a pool, and the choice among its upstreams.

use std::{
    fmt,
    net::SocketAddr,
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use arc_swap::ArcSwapOption;
use foldhash::HashMap;

use super::{Resolver, Upstream, balance::round_robin, state::PoolState};
use crate::config::{self, Name, Protocol};

pub struct Pool {
    pub health: config::Health,
    /// The protocol of the listeners in front, which the defaults come from.
    pub protocol: Option<Protocol>,
    pub members: Vec<Member>,
    /// Names that have no address, each with the reason.
    pub unresolved: Vec<(config::Upstream, String)>,
    passive: config::Passive,
    by_address: HashMap<SocketAddr, usize>,
    state: Arc<PoolState>,
    rotation: ArcSwapOption<Rotation>,
}

/// An upstream, and what this generation of the config says about it.
pub struct Member {
    pub upstream: Arc<Upstream>,
    pub config: config::Upstream,
}

/// Work goes to the first tier that has a member.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Tier {
    Primary,
    Backup,
    Down,
}

/// The order of picks for one revision of the pool's health.
struct Rotation {
    revision: u64,
    tier: Tier,
    cycle: Box<[usize]>,
}

impl Pool {
    /// Builds a generation that carries on the state of the `previous` one.
    pub fn new(
        name: &Name,
        (config, protocol): (&config::Pool, Option<Protocol>),
        previous: Option<&Self>,
        resolver: &Resolver,
        workers: NonZeroUsize,
    ) -> Self {
        let fresh = || PoolState {
            name: name.clone(),
            turn: AtomicU64::new(0),
            revision: AtomicU64::new(0),
        };
        let mut pool = Self {
            health: config.health.clone(),
            protocol,
            members: Vec::new(),
            unresolved: Vec::new(),
            passive: config.passive,
            by_address: HashMap::default(),
            state: previous.map_or_else(|| Arc::new(fresh()), |previous| previous.state.clone()),
            rotation: ArcSwapOption::empty(),
        };
        for entry in &config.upstreams {
            match resolver.addresses(&entry.address) {
                Ok(addresses) => addresses
                    .into_iter()
                    .for_each(|address| pool.add(address, entry, previous, workers)),
                Err(reason) => pool.unresolved.push((entry.clone(), reason)),
            }
        }
        pool
    }

    /// If two entries lead to one address, the first speaks for it.
    fn add(
        &mut self,
        address: SocketAddr,
        entry: &config::Upstream,
        previous: Option<&Self>,
        workers: NonZeroUsize,
    ) {
        if self.by_address.contains_key(&address) {
            return;
        }
        let upstream = match previous.and_then(|previous| previous.find(address)) {
            Some(known) => known.clone(),
            None => Arc::new(Upstream::new(address, self.state.clone(), workers)),
        };
        self.by_address.insert(address, self.members.len());
        self.members.push(Member { upstream, config: entry.clone() });
    }

    pub fn name(&self) -> &Name {
        &self.state.name
    }

    pub fn find(&self, address: SocketAddr) -> Option<&Arc<Upstream>> {
        self.by_address.get(&address).map(|&index| &self.members[index].upstream)
    }

    /// Chooses an upstream that is not among those already `tried`.
    pub fn pick(&self, tried: &[SocketAddr]) -> Option<&Arc<Upstream>> {
        #[expect(clippy::cast_possible_truncation, reason = "only the remainder matters")]
        let turn = self.state.turn.fetch_add(1, Ordering::Relaxed) as usize;
        let untried = |member: &&Member| !tried.contains(&member.upstream.address);
        let due = self.with_rotation(|rotation| {
            rotation.cycle.get(turn.checked_rem(rotation.cycle.len())?).copied()
        })?;
        let member = Some(&self.members[due]).filter(untried).or_else(|| {
            let left: Vec<_> =
                self.members.iter().filter(untried).map(|member| (member.tier(), member)).collect();
            let best = left.iter().map(|&(tier, _)| tier).min()?;
            let mut peers = left.iter().filter(|&&(tier, _)| tier == best);
            peers.nth(turn % peers.clone().count()).map(|&(_, member)| member)
        })?;
        member.upstream.counters.local().picks.add(1);
        Some(&member.upstream)
    }

    /// Whether work that is tied to `address` should stay there.
    pub fn keeps(&self, address: SocketAddr) -> bool {
        self.find(address).is_some_and(|upstream| {
            upstream.is_up() || self.with_rotation(|rotation| rotation.tier == Tier::Down)
        })
    }

    pub fn report_failure(&self, upstream: &Upstream, cause: &dyn fmt::Display) {
        upstream.report_failure(cause, self.passive);
    }

    /// The first pick after a change of health rebuilds the rotation. Workers that race to do so
    /// build the same thing, and one that is outdated by the time it is stored is built again.
    fn with_rotation<R>(&self, read: impl FnOnce(&Rotation) -> R) -> R {
        let revision = self.state.revision.load(Ordering::Acquire);
        let current = self.rotation.load();
        if let Some(rotation) = current.as_deref().filter(|rotation| rotation.revision == revision)
        {
            return read(rotation);
        }
        let tiers: Vec<_> = self.members.iter().map(Member::tier).collect();
        let tier = tiers.iter().copied().min().unwrap_or(Tier::Down);
        let weights = self.members.iter().map(|member| member.config.weight.get());
        let candidates: Vec<_> =
            weights.enumerate().filter(|&(index, _)| tiers[index] == tier).collect();
        let rotation =
            Arc::new(Rotation { revision, tier, cycle: round_robin::cycle(&candidates) });
        self.rotation.store(Some(rotation.clone()));
        read(&rotation)
    }
}

impl Member {
    fn tier(&self) -> Tier {
        match (self.upstream.is_up(), self.config.backup) {
            (true, false) => Tier::Primary,
            (true, true) => Tier::Backup,
            (false, _) => Tier::Down,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::Thresholds;

    /// Upstreams on ports 1 to 3, of which the last is a backup.
    fn pool(first_weight: u32, previous: Option<&Pool>) -> Pool {
        let text = format!(
            "[[listener]]\nprotocol = 'tcp'\nlisten = 80\nupstreams = [\
             {{ address = '127.0.0.1:1', weight = {first_weight} }}, '127.0.0.1:2', \
             {{ address = '127.0.0.1:3', backup = true }}]"
        );
        let config = config::toml::parse("test", &text, &|_| None).unwrap();
        let (name, (pool, protocol)) = config.all_pools().pop_first().unwrap();
        Pool::new(&name, (&pool, protocol), previous, &Resolver::default(), NonZeroUsize::MIN)
    }

    fn address(port: u16) -> SocketAddr {
        ([127, 0, 0, 1], port).into()
    }

    fn check(pool: &Pool, port: u16, result: Result<(), String>) {
        pool.find(address(port)).unwrap().report_check(result, Thresholds { fall: 1, rise: 1 });
    }

    fn four_picks(pool: &Pool) -> [u16; 4] {
        let mut ports = [(); 4].map(|()| pool.pick(&[]).unwrap().address.port());
        ports.sort_unstable();
        ports
    }

    #[test]
    fn backups_serve_only_when_no_primary_does_and_all_serve_when_none_is_up() {
        let pool = pool(2, None);
        check(&pool, 1, Err("down".into()));
        assert_eq!(four_picks(&pool), [2; 4]);
        assert!(!pool.keeps(address(1)));
        check(&pool, 2, Err("down".into()));
        assert_eq!(four_picks(&pool), [3; 4]);
        check(&pool, 3, Err("down".into()));
        assert_eq!(four_picks(&pool), [1, 1, 2, 3]);
        assert!(pool.keeps(address(1)) && !pool.keeps(address(4)));
        check(&pool, 1, Ok(()));
        assert_eq!(four_picks(&pool), [1; 4]);
    }

    #[test]
    fn retries_go_to_primaries_then_backups_then_those_that_are_down() {
        let pool = pool(1, None);
        check(&pool, 1, Err("down".into()));
        let mut tried = Vec::new();
        while let Some(upstream) = pool.pick(&tried) {
            tried.push(upstream.address);
        }
        assert_eq!(tried, [2, 3, 1].map(address));
    }

    #[test]
    fn a_new_weight_keeps_health_and_the_turn() {
        let first = pool(1, None);
        assert_eq!(first.pick(&[]).unwrap().address, address(1));
        assert_eq!(pool(1, Some(&first)).pick(&[]).unwrap().address, address(2));
        check(&first, 1, Err("down".into()));
        assert_eq!(four_picks(&pool(5, Some(&first))), [2; 4]);
    }
}
