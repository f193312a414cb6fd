//! One generation of a pool, and the choice among its upstreams.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use arc_swap::{ArcSwap, ArcSwapOption};
use foldhash::HashMap;

use super::{
    Resolver, Upstream,
    balance::rendezvous::Slot,
    rotation::{Rotation, Ticket, Tier, best_tier},
    state::PoolState,
};
use crate::{
    config::{self, Balance, Check, Name, Protocol, ProxyProtocol},
    net::dial::DialError,
};

pub struct Pool {
    name: Name,
    pub check: Check,
    pub health: Arc<config::Health>,
    pub proxy_protocol: Option<ProxyProtocol>,
    pub members: Vec<Member>,
    /// Names that have no address, each with the reason.
    pub unresolved: Vec<(config::Upstream, String)>,
    balance: Balance,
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
            name: ArcSwap::from_pointee(name.clone()),
            turn: AtomicU64::new(0),
            revision: AtomicU64::new(0),
        };
        let mut pool = Self {
            name: name.clone(),
            check: config.health.check(protocol),
            health: Arc::new(config.health.clone()),
            proxy_protocol: config.proxy_protocol,
            balance: config.balance(protocol),
            members: Vec::new(),
            unresolved: Vec::new(),
            passive: config.passive,
            by_address: HashMap::default(),
            state: previous.map_or_else(|| Arc::new(fresh()), |previous| previous.state.clone()),
            rotation: ArcSwapOption::empty(),
        };
        if **pool.state.name.load() != *name {
            pool.state.name.store(Arc::new(name.clone()));
        }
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
        &self.name
    }

    pub fn find(&self, address: SocketAddr) -> Option<&Arc<Upstream>> {
        self.by_address.get(&address).map(|&index| &self.members[index].upstream)
    }

    /// Chooses an upstream for `client` that is not among those already `tried`.
    pub fn pick(&self, client: IpAddr, tried: &[SocketAddr]) -> Option<&Arc<Upstream>> {
        self.pick_down_to(|_| Tier::Down, client, tried)
    }

    /// The same, for when staying with a tried upstream is better than going to one that is down.
    pub fn pick_no_worse(&self, client: IpAddr, tried: &[SocketAddr]) -> Option<&Arc<Upstream>> {
        self.pick_down_to(|best| best.max(Tier::Backup), client, tried)
    }

    /// `worst` gives the last tier to try, from the best that the pool has.
    fn pick_down_to(
        &self,
        worst: fn(Tier) -> Tier,
        client: IpAddr,
        tried: &[SocketAddr],
    ) -> Option<&Arc<Upstream>> {
        let ticket = match self.balance {
            #[expect(clippy::cast_possible_truncation, reason = "only the remainder matters")]
            Balance::RoundRobin => {
                Ticket::Turn(self.state.turn.fetch_add(1, Ordering::Relaxed) as usize)
            }
            Balance::ClientIp => Ticket::Slot(Slot::of(client)),
        };
        let untried = |member: &&Member| !tried.contains(&member.upstream.address);
        let (due, best) = self.with_rotation(|rotation| {
            Some((rotation.choose(&self.members, ticket)?, rotation.tier))
        })?;
        let member = Some(due).filter(untried).or_else(|| {
            let (tier, peers) =
                best_tier(self.members.iter().filter(untried).map(|member| (member, member)))?;
            ticket
                .choose(peers.into_iter().map(|member| (member, member)))
                .filter(|_| tier <= worst(best))
        })?;
        member.upstream.counters.local().picks.add(1);
        Some(&member.upstream)
    }

    /// Whether work that is tied to `address` should stay there.
    pub fn keeps(&self, address: SocketAddr) -> bool {
        let last_resort = |upstream: &Upstream| {
            !upstream.has_wrong_time() && self.with_rotation(|rotation| rotation.tier == Tier::Down)
        };
        self.find(address).is_some_and(|upstream| upstream.is_up() || last_resort(upstream))
    }

    /// Holds an error against `upstream`, unless it is our own.
    pub fn report_dial_error(&self, upstream: &Upstream, error: &DialError) {
        if !matches!(error, DialError::Local(_)) {
            self.report_failure(upstream, error);
        }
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
        let rotation = Arc::new(Rotation::new(revision, &self.members, self.balance));
        self.rotation.store(Some(rotation.clone()));
        read(&rotation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::{Thresholds, Verdict};

    const CLIENT: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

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

    fn check(pool: &Pool, port: u16, verdict: Verdict) {
        pool.find(address(port)).unwrap().report_check(verdict, Thresholds { fall: 1, rise: 1 });
    }

    fn four_picks(pool: &Pool) -> [u16; 4] {
        let mut ports = [(); 4].map(|()| pool.pick(CLIENT, &[]).unwrap().address.port());
        ports.sort_unstable();
        ports
    }

    #[test]
    fn backups_serve_only_when_no_primary_does_and_all_serve_when_none_is_up() {
        let pool = pool(2, None);
        check(&pool, 1, Verdict::Failed("down".into()));
        assert_eq!(four_picks(&pool), [2; 4]);
        assert!(!pool.keeps(address(1)));
        check(&pool, 2, Verdict::Failed("down".into()));
        assert_eq!(four_picks(&pool), [3; 4]);
        check(&pool, 3, Verdict::Failed("down".into()));
        assert_eq!(four_picks(&pool), [1, 1, 2, 3]);
        assert!(pool.keeps(address(1)) && !pool.keeps(address(4)));
        check(&pool, 1, Verdict::Passed);
        assert_eq!(four_picks(&pool), [1; 4]);
    }

    #[test]
    fn retries_go_to_primaries_then_backups_then_those_that_are_down() {
        let pool = pool(1, None);
        check(&pool, 1, Verdict::Failed("down".into()));
        let mut tried = Vec::new();
        while let Some(upstream) = pool.pick(CLIENT, &tried) {
            tried.push(upstream.address);
        }
        assert_eq!(tried, [2, 3, 1].map(address));
    }

    #[test]
    fn an_upstream_with_the_wrong_time_is_not_even_a_last_resort() {
        let pool = pool(1, None);
        check(&pool, 1, Verdict::WrongTime("wrong".into()));
        check(&pool, 2, Verdict::Failed("down".into()));
        assert!(pool.pick_no_worse(CLIENT, &[address(3)]).is_none());
        check(&pool, 3, Verdict::WrongTime("wrong".into()));
        assert_eq!(four_picks(&pool), [2; 4]);
        assert!(pool.pick(CLIENT, &[address(2)]).is_none() && !pool.keeps(address(1)));
        check(&pool, 2, Verdict::WrongTime("wrong".into()));
        assert!(pool.pick(CLIENT, &[]).is_none());
    }

    #[test]
    fn a_large_hashed_pool_gives_a_client_the_same_upstream_first_and_again_and_as_a_retry() {
        let upstreams =
            (1..=100).map(|port| config::UpstreamAddress::Ip(address(port)).into()).collect();
        let config = config::Pool { upstreams, ..config::Pool::default() };
        let name = Name::try_from("large".to_owned()).unwrap();
        let pool = Pool::new(
            &name,
            (&config, Some(Protocol::Ntp)),
            None,
            &Resolver::default(),
            NonZeroUsize::MIN,
        );
        let pick = |tried: &[SocketAddr]| pool.pick(CLIENT, tried).unwrap().address;
        let first = pick(&[]);
        let second = pick(&[first]);
        assert_eq!(pick(&[]), first);
        check(&pool, first.port(), Verdict::Failed("down".into()));
        assert_eq!([pick(&[]), pick(&[])], [second; 2]);
    }

    #[test]
    fn a_new_weight_keeps_health_and_the_turn() {
        let first = pool(1, None);
        assert_eq!(first.pick(CLIENT, &[]).unwrap().address, address(1));
        assert_eq!(pool(1, Some(&first)).pick(CLIENT, &[]).unwrap().address, address(2));
        check(&first, 1, Verdict::Failed("down".into()));
        assert_eq!(four_picks(&pool(5, Some(&first))), [2; 4]);
    }
}
