//! Picks an upstream: applies the pool's balancing method to the members that can take the work.
//!
//! The fast path asks the cached healthy set. If its choice has already been tried, is at its
//! `max_conns` or is held back by slow start, the slow path scans the whole pool.

#[cfg(test)]
mod tests;

use std::{
    borrow::Cow,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
};

use super::{
    ActiveGuard, HashKey, Member, Pool, Unreachable, Upstream,
    balance::{nginx, slow_start::SlowStart},
    healthy_set::{HealthySet, Tier},
};
use crate::config::{Balance, Endpoint, HashOn};

/// Whether a pick may return an upstream that is down, once all that are up have been tried.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fallback {
    /// The pick may return an upstream that is down, because the alternative is to fail.
    AllowDown,
    /// The pick returns an upstream that is down only if the whole pool is down. This is for a
    /// caller that would rather keep the upstream or the response that it already has.
    AvoidDown,
}

impl Pool {
    /// Returns the key for the pool's hash method. `extract` reads the `hash_on` value from the
    /// traffic. Traffic that lacks the value is spread over all upstreams.
    pub fn hash_key<'k>(
        &self,
        client: SocketAddr,
        extract: impl FnOnce(&HashOn) -> Option<Cow<'k, [u8]>>,
    ) -> HashKey {
        match (self.balance, &self.config.hash_on) {
            (Balance::ClientIp, _) => HashKey::of_ip(client.ip()),
            (Balance::NginxIpHash, _) => HashKey::for_nginx(nginx::Key::of_ip(client.ip())),
            (_, None) => HashKey::default(),
            (Balance::Hash, Some(HashOn::Client)) => HashKey::of_client(client),
            (Balance::Hash, Some(hash_on)) => match extract(hash_on) {
                Some(value) if !value.is_empty() => HashKey::of(&value),
                _ => HashKey::random(),
            },
            (_, Some(HashOn::Client)) => {
                HashKey::for_nginx(nginx::Key::of(client.to_string().as_bytes()))
            }
            (_, Some(hash_on)) => {
                HashKey::for_nginx(nginx::Key::of(&extract(hash_on).unwrap_or_default()))
            }
        }
    }

    /// Picks an upstream for the UDP proxies, which identify upstreams by socket address.
    pub fn pick_address(
        &self,
        hash_key: HashKey,
        fallback: Fallback,
        tried: &[SocketAddr],
    ) -> Result<SocketAddr, Unreachable> {
        let is_excluded = |member: &Member| {
            member.upstream.address.ip().is_none_or(|address| tried.contains(&address))
        };
        let member = self.pick_member(hash_key, fallback, is_excluded)?;
        member.upstream.address.ip().ok_or(Unreachable::NoneAvailable)
    }

    /// Picks a member for which `is_excluded` is false, and counts the pick.
    pub fn pick_member(
        &self,
        hash_key: HashKey,
        fallback: Fallback,
        is_excluded: impl Fn(&Member) -> bool,
    ) -> Result<&Member, Unreachable> {
        let member = self.pick(hash_key, fallback, is_excluded)?;
        member.upstream.counters.local().picks.add(1);
        Ok(member)
    }

    /// Counts a UDP flow as active on the upstream at `address`, if the pool has one.
    pub fn count_active(&self, address: SocketAddr) -> Option<ActiveGuard> {
        self.find(address).map(ActiveGuard::new)
    }

    /// Like [`Self::count_active`], for a DNS or NTP query. A query is too short to be worth the
    /// shared atomic, so this returns `None` unless picks depend on the count.
    pub fn count_active_query(&self, address: SocketAddr) -> Option<ActiveGuard> {
        if self.uses_active_counts { self.count_active(address) } else { None }
    }

    /// Like [`Self::count_active_query`], for a caller that has the upstream itself.
    pub fn count_active_query_on(&self, upstream: &Arc<Upstream>) -> Option<ActiveGuard> {
        self.uses_active_counts.then(|| ActiveGuard::new(upstream))
    }

    /// Whether a flow or query that already uses the upstream at `address` should stay there. It
    /// stays if the upstream is up, even while draining.
    pub fn keeps_affinity(&self, address: SocketAddr) -> bool {
        self.keeps_affinity_at(&Endpoint::Ip(address))
    }

    /// Like [`Self::keeps_affinity`], for an upstream that may be a Unix socket.
    pub fn keeps_affinity_at(&self, address: &Endpoint) -> bool {
        self.find_at(address)
            .is_some_and(|upstream| upstream.is_up() || self.keeps_affinity_while_down(upstream))
    }

    /// Whether a new request with session affinity to `member` should go there. It should if the
    /// member may get new traffic and a fresh pick would not find a healthier one.
    pub(super) fn accepts_sticky_request(&self, member: &Member) -> bool {
        Tier::of(member)
            .is_some_and(|tier| !tier.is_down() || self.keeps_affinity_while_down(&member.upstream))
    }

    /// Whether clients stay with `upstream`, which is down, because no other is up. Without
    /// `last_resort`, they never stay with one that fails its checks.
    fn keeps_affinity_while_down(&self, upstream: &Upstream) -> bool {
        let is_ruled_out = upstream.has_wrong_time() || upstream.is_unchecked();
        let is_allowed = self.config.last_resort() || upstream.is_ejected();
        !is_ruled_out && is_allowed && self.is_all_down()
    }

    pub fn is_all_down(&self) -> bool {
        self.with_healthy_set(|set| set.tier.is_down())
    }

    /// Picks a member for which `was_tried` is false.
    pub(super) fn pick(
        &self,
        hash_key: HashKey,
        fallback: Fallback,
        was_tried: impl Fn(&Member) -> bool,
    ) -> Result<&Member, Unreachable> {
        let members = &self.members[..];
        let may_use_down = self.config.last_resort();
        let is_available = |&index: &usize| {
            let member = &members[index];
            !was_tried(member)
                && member.is_below_max_conns()
                && (may_use_down || member.upstream.is_up())
        };

        // A member in slow start takes part in this pick only if its ramp is above the threshold.
        let slow_start = self.slow_start(hash_key);
        let ramp = |index: usize| match slow_start {
            Some((slow_start, _)) => slow_start.ramp(members[index].upstream.warming_since()),
            None => 1.0,
        };
        let is_warm = |index| slow_start.is_none_or(|(_, threshold)| threshold < ramp(index));
        let is_eligible = |index: &usize| is_available(index) && is_warm(*index);

        if let Some(nginx_hash) = &self.nginx_hash {
            let is_usable = |index| {
                is_available(&index)
                    && Tier::of(&members[index]).is_some_and(|tier| !tier.is_down())
            };
            if let Some(index) = nginx_hash.pick(hash_key.nginx, is_usable, || self.next_turn()) {
                return Ok(&members[index]);
            }
        }

        // The fast path.
        let (chosen, all_down) = self.with_healthy_set(|set| {
            let chosen = set.choose(members, self.balance, hash_key, ramp, || self.next_turn());
            let mut chosen = chosen.filter(is_eligible);
            if chosen.is_none() && set.is_large() && !self.balance.is_native_hash() {
                chosen = (0..RANDOM_RETRIES)
                    .find_map(|_| set.random_member(members).filter(is_eligible));
            }
            (chosen, set.tier.is_down())
        });
        if let Some(index) = chosen {
            return Ok(&members[index]);
        }

        // The slow path.
        let choose = |set: &HealthySet| set.choose(members, self.balance, hash_key, ramp, || 0);
        let available = HealthySet::for_one_pick(members, (0..members.len()).filter(is_available));
        let mut chosen = None;
        if slow_start.is_some() {
            let warm = HealthySet::for_one_pick(members, (0..members.len()).filter(is_eligible));
            // Slow start alone must not send traffic to a worse tier, such as the backups.
            if warm.tier == available.tier {
                chosen = choose(&warm);
            }
        }
        let chosen = chosen.or_else(|| choose(&available));

        // Traffic does not overflow from a healthy but full upstream to one that is down.
        let is_full = |member: &Member| {
            !was_tried(member)
                && !member.is_below_max_conns()
                && Tier::of(member).is_some_and(|tier| !tier.is_down() || all_down)
        };
        match chosen {
            Some(index) if !available.tier.is_down() || all_down => Ok(&members[index]),
            _ if members.iter().any(is_full) => Err(Unreachable::MaxConns),
            Some(index) if fallback == Fallback::AllowDown => Ok(&members[index]),
            _ => Err(Unreachable::NoneAvailable),
        }
    }

    /// Returns the state of slow start and a threshold between 0 and 1 for one pick, or `None` if
    /// the pool has no `slow_start`.
    fn slow_start(&self, hash_key: HashKey) -> Option<(SlowStart, f32)> {
        let period = self.config.slow_start?.get();
        let earliest_start = self.with_healthy_set(|set| set.earliest_start);
        // A hash derives the threshold from the key, so each key moves to the new member only once.
        let threshold =
            if self.balance.is_native_hash() { hash_key.fraction() } else { rand::random() };
        Some((SlowStart::new(period, self.state.created_at.elapsed(), earliest_start), threshold))
    }

    /// Advances the round-robin position and returns its previous value.
    #[expect(clippy::cast_possible_truncation, reason = "only the remainder matters")]
    fn next_turn(&self) -> usize {
        self.state.turn.fetch_add(1, Ordering::Relaxed) as usize
    }

    /// Calls `read` with the healthy set, which is rebuilt first if an upstream has changed state.
    ///
    /// No lock is needed. Workers that race build equal sets, and a set that is already out of date
    /// when it is stored has an old revision, so the next pick rebuilds it.
    fn with_healthy_set<R>(&self, read: impl FnOnce(&HealthySet) -> R) -> R {
        let revision = self.state.revision.load(Ordering::Acquire);
        let cached = self.healthy_set.load();
        if let Some((built_for, set)) = cached.as_deref()
            && *built_for == revision
        {
            return read(set);
        }
        let rebuilt = Arc::new((revision, HealthySet::for_many_picks(&self.members, self.balance)));
        self.healthy_set.store(Some(rebuilt.clone()));
        read(&rebuilt.1)
    }
}

/// How many random members of a large pool the fast path tries before it scans the whole pool. If
/// half of the members are eligible, all eight draws miss in only one pick of 256.
const RANDOM_RETRIES: usize = 8;
