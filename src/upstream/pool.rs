//! Builds one generation of a pool from its config, the resolved names and the previous generation.
//!
//! The other methods of [`Pool`] are in `pick/`, `passive.rs`, `drain.rs`, `dynamic.rs`,
//! `first_check.rs`, `down_signal.rs` and `sticky/`.

use std::{
    hash::Hash,
    net::SocketAddr,
    num::NonZeroUsize,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use arc_swap::ArcSwapOption;
use foldhash::{HashMap, HashSet};
use xxhash_rust::xxh3::Xxh3Default;

use super::{
    Dialler, DrainSource, Member, Resolver, Upstream,
    balance::{nginx, rendezvous::RendezvousNode},
    discovery::ResolvedAddress,
    dynamic::DynamicUpstreams,
    healthy_set::HealthySet,
    pool_state::PoolState,
    sticky::{SessionAffinity, SessionTables},
};
use crate::{
    config::{
        self, Balance, Bounded, Check, Endpoint, HostName, ListenSet, Name, Protocol, Retry,
        UpstreamAddress,
    },
    net::dial,
    observe::{Histogram, PerWorker},
    tls::Credentials,
};

/// A group of upstreams with a balancing method, like an `upstream` block in nginx or a `backend`
/// in HAProxy.
pub struct Pool {
    name: Name,
    /// The pool's config, with `upstreams` left empty because those have become `members`.
    pub config: config::Pool,
    /// The protocol of a listener that uses this pool, if any does.
    pub protocol: Option<Protocol>,
    /// The kind of active health check.
    pub check: Check,
    pub dialler: Dialler,
    pub check_dialler: Dialler,
    pub members: Vec<Member>,
    /// The entries of `upstreams` whose names have no usable address, each with the reason.
    pub unresolved: Vec<(config::Upstream, String)>,
    pub(super) sticky: Option<SessionAffinity>,
    pub(super) balance: Balance,
    /// Present if `balance` is one of the nginx-compatible hashes.
    pub(super) nginx_hash: Option<nginx::NginxHash>,
    /// Present if the config has `address` instead of `upstreams`.
    pub(super) dynamic: Option<DynamicUpstreams>,
    /// Whether picks depend on the upstreams' active counts, through the method or `max_conns`.
    pub(super) uses_active_counts: bool,
    pub(super) state: Arc<PoolState>,
    /// The cached healthy set, with the [`PoolState::revision`] that it was built for.
    pub(super) healthy_set: ArcSwapOption<(u64, HealthySet)>,
    /// The index of the first member with each address.
    by_address: HashMap<Endpoint, usize>,
}

/// Identifies a pool among those that currently exist. All generations of a pool have the same ID.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PoolId(usize);

/// The server-wide inputs that a pool is built from.
#[derive(Clone, Copy)]
pub struct PoolContext<'a> {
    pub resolver: &'a Resolver,
    pub credentials: &'a Credentials,
    pub session_tables: &'a SessionTables,
    pub workers: NonZeroUsize,
}

impl Pool {
    /// Builds a generation that inherits the state of the `previous` one. `listeners` are the
    /// addresses of the listeners that use the pool, which are needed to detect proxy loops.
    pub fn new(
        name: &Name,
        (config, protocol): (&config::Pool, Option<Protocol>),
        listeners: &ListenSet,
        previous: Option<&Self>,
        context: PoolContext<'_>,
    ) -> Self {
        let source = config.source_address.map(dial::Source::Local);
        let options =
            dial::Options { source, keepalive: config.tcp_keepalive, ..Default::default() };
        let dialler = |proxy_protocol, tls: Option<_>| Dialler {
            options,
            transparent: config.transparent,
            proxy_protocol,
            tls: tls.and_then(|tls| context.credentials.connector(&tls)),
        };
        let balance = config.balance(protocol);
        let ignores_load = balance == Balance::RoundRobin
            || balance.is_native_hash()
            || balance.is_nginx_compatible();
        let has_max_conns = config.upstreams.iter().any(|entry| entry.max_conns.is_some());

        let state = match previous {
            Some(previous) => previous.state.clone(),
            None => Arc::new(PoolState::new(name, context.workers)),
        };
        if **state.name.load() != *name {
            state.name.store(Arc::new(name.clone()));
        }
        state.tracks_latency.store(balance == Balance::LeastLatency, Relaxed);
        state.closes_on_down.store(config.close_on_down, Relaxed);

        let mut pool = Self {
            name: name.clone(),
            config: config::Pool { upstreams: Vec::new(), ..config.clone() },
            protocol,
            check: config.health.check(protocol),
            dialler: dialler(config.proxy_protocol, config.tls()),
            check_dialler: dialler(config.check_proxy_protocol(), config.check_tls()),
            members: Vec::new(),
            unresolved: Vec::new(),
            sticky: None,
            balance,
            nginx_hash: None,
            dynamic: None,
            uses_active_counts: !ignores_load || has_max_conns,
            state,
            healthy_set: ArcSwapOption::empty(),
            by_address: HashMap::default(),
        };
        pool.add_configured_members(config, listeners, previous, context);
        if let Some(previous) = previous
            && pool.has_same_layout(previous)
        {
            pool.healthy_set.store(previous.healthy_set.load_full());
        }
        if let Some(previous) = previous {
            previous.record_first_checks();
            if config.close_on_down {
                pool.signal_removed_upstreams(previous);
            }
        }
        pool.apply_drain_overrides();
        if balance.is_nginx_compatible() {
            pool.nginx_hash = Some(pool.build_nginx_hash());
        }
        if config.address.is_some() {
            pool.dynamic = Some(DynamicUpstreams::new(&pool, listeners, previous, context));
        }
        if let Some(sticky) = &config.sticky {
            pool.sticky =
                Some(SessionAffinity::new(sticky, name, &mut pool.members, context.session_tables));
        }
        pool
    }

    /// Builds the pool for one value of a dynamic `address`. It has this pool's settings, and the
    /// `addresses` that the value resolved to as its members.
    pub(super) fn with_members(
        &self,
        entry: &config::Upstream,
        addresses: Vec<ResolvedAddress>,
        previous: Option<&Self>,
        workers: NonZeroUsize,
    ) -> Self {
        // Ejection is turned off, because these upstreams have no task to run their ejection timer.
        let passive =
            config::Passive { failures: Some(Bounded::of::<0>()), ..self.config.passive.clone() };
        let mut pool = Self {
            name: self.name.clone(),
            config: config::Pool { address: None, passive, ..self.config.clone() },
            dialler: self.dialler.clone(),
            check_dialler: Dialler::default(),
            members: Vec::new(),
            unresolved: Vec::new(),
            sticky: None,
            nginx_hash: None,
            dynamic: None,
            state: self.state.clone(),
            healthy_set: ArcSwapOption::empty(),
            by_address: HashMap::default(),
            ..*self
        };
        for resolved in addresses {
            pool.add_member(resolved, entry, previous, workers);
        }
        pool
    }

    pub fn id(&self) -> PoolId {
        PoolId(Arc::as_ptr(&self.state).addr())
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    /// Returns the histogram of how long the pool's upstreams took to connect or to respond.
    pub fn latencies(&self) -> &PerWorker<Histogram> {
        &self.state.latencies
    }

    /// Returns the first member for each address, skipping the duplicates that `repeat` allows.
    pub fn distinct_members(&self) -> impl Iterator<Item = &Member> + Clone {
        self.members
            .iter()
            .enumerate()
            .filter(|(index, member)| self.by_address.get(&member.upstream.address) == Some(index))
            .map(|(_, member)| member)
    }

    pub fn find(&self, address: SocketAddr) -> Option<&Arc<Upstream>> {
        self.find_at(&Endpoint::Ip(address))
    }

    pub(super) fn find_at(&self, address: &Endpoint) -> Option<&Arc<Upstream>> {
        self.by_address.get(address).map(|&index| &self.members[index].upstream)
    }

    /// Returns the port to dial for a client that connected to `listener_port`, if `same_port`
    /// replaces the upstream's own port.
    pub fn port_for(&self, listener_port: u16) -> Option<u16> {
        (self.config.same_port && listener_port != 0).then_some(listener_port)
    }

    /// Credits this worker's retry budget for one request.
    pub fn count_request(&self, retry: &Retry) {
        self.state.retries.local().handle_request(retry.budget());
    }

    /// Charges this worker's retry budget for one retry.
    pub fn count_retry(&self) {
        self.state.retries.local().handle_retry();
    }

    pub fn can_afford_retry(&self, retry: &Retry) -> bool {
        self.state.retries.local().allows_retry(retry.budget())
    }

    /// Adds a member for each address that the entries of `upstreams` currently resolve to.
    fn add_configured_members(
        &mut self,
        config: &config::Pool,
        listeners: &ListenSet,
        previous: Option<&Self>,
        context: PoolContext<'_>,
    ) {
        let literal_addresses: HashSet<_> = config
            .upstreams
            .iter()
            .filter_map(|entry| match entry.address {
                UpstreamAddress::Ip(address) => Some(Endpoint::Ip(address)),
                _ => None,
            })
            .collect();
        for entry in &config.upstreams {
            let addresses = context.resolver.addresses(&entry.address, config);
            let addresses = match addresses.and_then(|all| keep_usable(all, config, listeners)) {
                Ok(addresses) => addresses,
                Err(reason) => {
                    self.unresolved.push((entry.clone(), reason));
                    continue;
                }
            };
            for resolved in addresses {
                // An entry with a literal address takes precedence over a name that resolves to it.
                let is_overridden =
                    resolved.host.is_some() && literal_addresses.contains(&resolved.address);
                if entry.repeat || !is_overridden {
                    self.add_member(resolved, entry, previous, context.workers);
                }
            }
        }
    }

    /// Adds one member. If an earlier entry has the same address, that entry's settings apply and
    /// nothing is added, unless `entry` has `repeat`.
    fn add_member(
        &mut self,
        resolved: ResolvedAddress,
        entry: &config::Upstream,
        previous: Option<&Self>,
        workers: NonZeroUsize,
    ) {
        let ResolvedAddress { address, host, priority, weight } = resolved;
        if !entry.repeat && self.by_address.contains_key(&address) {
            return;
        }
        // The nth member with an address inherits the state of the nth in the previous generation.
        let occurrence = self.members_at(&address).count();
        let inherited = previous.and_then(|previous| previous.members_at(&address).nth(occurrence));
        let upstream = if let Some(member) = inherited {
            member.upstream.clone()
        } else {
            let mut upstream = Upstream::new(address.clone(), self.state.clone(), workers);
            if self.config.health.mandatory {
                upstream.wait_for_first_check();
            }
            if previous.is_some_and(|previous| !previous.members.is_empty()) {
                upstream.start_warming();
            }
            Arc::new(upstream)
        };
        upstream.set_draining(DrainSource::Config, entry.drain);
        let fingerprint = self.fingerprint(&upstream, host.as_ref());
        let weight = entry.weight.get() * u32::from(weight);
        self.members.push(Member {
            upstream,
            config: entry.clone(),
            host,
            weight,
            priority,
            fingerprint,
            sticky_id: None,
            rendezvous_node: RendezvousNode::new(&address, weight),
        });
        self.by_address.entry(address).or_insert(self.members.len() - 1);
    }

    /// Returns the members that have `address`, in order.
    pub(super) fn members_at(&self, address: &Endpoint) -> impl Iterator<Item = &Member> {
        let first = self.by_address.get(address).copied().unwrap_or(self.members.len());
        self.members[first..].iter().filter(move |member| member.upstream.address == *address)
    }

    /// Computes [`Member::fingerprint`].
    fn fingerprint(&self, upstream: &Arc<Upstream>, host: Option<&HostName>) -> u128 {
        // The host name affects a connection only as the TLS server name.
        let server_name = if self.dialler.tls.is_some() { host } else { None };
        let mut hasher = Xxh3Default::new();
        (Arc::as_ptr(upstream), &upstream.address, server_name, &self.dialler).hash(&mut hasher);
        hasher.digest128()
    }

    fn build_nginx_hash(&self) -> nginx::NginxHash {
        let mut peers = Vec::new();
        for (index, member) in self.members.iter().enumerate() {
            if member.config.backup {
                continue;
            }
            let server = match &member.config.hash_as {
                Some(name) => name.to_string(),
                None => member.config.address.to_string(),
            };
            peers.push(nginx::Peer { index, weight: member.weight, server });
        }
        nginx::NginxHash::new(self.balance, peers)
    }

    /// Whether a healthy set that was built for `other` is also valid for this pool.
    fn has_same_layout(&self, other: &Self) -> bool {
        let layout = |member: &Member| {
            (Arc::as_ptr(&member.upstream), member.weight, member.priority, member.config.backup)
        };
        self.balance == other.balance
            && self.members.iter().map(layout).eq(other.members.iter().map(layout))
    }
}

/// Removes the addresses that cannot be dialled from `source_address`, and those that would loop
/// back to one of `listeners`. Returns the reason if no address is left.
pub(super) fn keep_usable(
    mut addresses: Vec<ResolvedAddress>,
    config: &config::Pool,
    listeners: &ListenSet,
) -> Result<Vec<ResolvedAddress>, String> {
    let matches_source = |address: SocketAddr| {
        config.source_address.is_none_or(|source| address.is_ipv4() == source.0.is_ipv4())
    };
    addresses.retain(|resolved| resolved.address.ip().is_none_or(matches_source));
    if addresses.is_empty() {
        return Err("the name has no address of the same IP version as `source_address`".to_owned());
    }

    let is_loop = |address| config.loops_back_to(listeners, &UpstreamAddress::Ip(address));
    addresses.retain(|resolved| !resolved.address.ip().is_some_and(is_loop));
    if addresses.is_empty() {
        return Err("the name resolves to the listener's own address, which would loop; \
                    set `may_loop` if that is intended"
            .to_owned());
    }
    Ok(addresses)
}
