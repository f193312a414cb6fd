//! Compiles a config for the data path.
//!
//! A [`Snapshot`] is immutable. State that must survive a reload, such as counters, upstream health
//! and limit zones, is shared with the previous snapshot through `Arc`s.

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroUsize,
    sync::Arc,
    time::Instant,
};

use rustix::process::{Resource, getrlimit};

use super::{Embedding, logs::Logs};
use crate::{
    acme,
    cache::{Cache, Caches},
    config::{self, Config, Name, Protocol, SocketKey, Transport},
    fast_path::{ListenerInputs, Obstacle, Runner},
    limits::{BufferQuotas, LimitZone, RateTable},
    loader::LoadedConfig,
    observe::{Busiest, PerWorker, SpanQueue, warn_throttled},
    proxy::{Listener, dns::cache::AnswerCache},
    router::{ListenerState, Router, RouterInputs},
    session::{ListenerContext, Maps, Tail},
    upstream::{Pool, PoolContext},
};

/// One generation of the config, compiled.
#[derive(Default)]
pub struct Snapshot {
    /// The listeners, in the order of the config.
    pub listeners: Vec<Arc<Listener>>,
    pub pools: BTreeMap<Name, Arc<Pool>>,
    /// When the certificate in each file expires, as a Unix time.
    pub expiries: BTreeMap<String, i64>,
    pub acme_certificates: Vec<Arc<acme::Certificate>>,
    pub caches: Caches,
    limit_zones: HashMap<Name, Arc<LimitZone>>,
    buffer_quotas: BufferQuotas,
    by_name: HashMap<Name, Arc<Listener>>,
    by_socket: HashMap<SocketKey, Arc<Listener>>,
}

/// The number of workers and the limit on open files, as they were at startup.
#[derive(Clone, Copy)]
pub struct ProcessLimits {
    pub workers: NonZeroUsize,
    descriptors: usize,
}

/// The parts of the server that run beside the workers, and that a snapshot refers to.
pub struct Services<'a> {
    pub fast_path: &'a Runner,
    pub acme: acme::View,
    pub tails: Vec<Arc<Tail>>,
    pub spans: &'a Arc<SpanQueue>,
    pub embedding: &'a Embedding,
}

impl ProcessLimits {
    pub fn new(workers: NonZeroUsize) -> Self {
        let descriptors =
            getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok());
        Self { workers, descriptors: descriptors.unwrap_or(usize::MAX) }
    }
}

impl Snapshot {
    /// Compiles a validated config, and takes over the state of `previous` where it still applies.
    pub fn new(
        loaded: &LoadedConfig,
        previous: &Self,
        maps: &Arc<Maps>,
        pool_context: PoolContext<'_>,
        logs: &Logs,
        limits: ProcessLimits,
        Services { fast_path, acme, tails, spans, embedding }: Services<'_>,
    ) -> Self {
        let LoadedConfig { config, passwords, zone_lists, .. } = loaded;
        let mut snapshot = Self {
            expiries: pool_context.credentials.expiries.clone(),
            acme_certificates: acme.certificates,
            ..Self::default()
        };
        let renamed = previous.renamed_by(config);
        snapshot.pools = previous.next_pools(loaded, &renamed, pool_context);
        let limit_zones = config.limits.iter().map(|(name, limit)| {
            (name.clone(), LimitZone::reuse_or_new(previous.limit_zones.get(name), limit))
        });
        snapshot.limit_zones = limit_zones.collect();
        snapshot.buffer_quotas = previous.buffer_quotas.reloaded(config.response_buffers);
        snapshot.caches = previous.next_caches(config, limits.workers);

        let inputs = RouterInputs {
            config,
            workers: limits.workers,
            pools: &snapshot.pools,
            limit_zones: &snapshot.limit_zones,
            passwords,
            zone_lists,
            spans,
            access_logs: &|rules| logs.access_loggers(rules, config),
            error_logs: &|rules| logs.error_loggers(rules, config),
        };
        let old = |name: &Name| previous.listener_named(name).or(renamed.get(name).copied());
        // The counters are created first, because every listener refers to those of all HTTP
        // listeners.
        let counters_for = |(name, _)| {
            old(&name).map_or_else(
                || Arc::new(PerWorker::new(limits.workers)),
                |old| old.counters.clone(),
            )
        };
        let counters: Vec<_> = config.named_listeners().map(counters_for).collect();
        let http_listeners = counters
            .iter()
            .zip(&config.listeners)
            .filter(|(_, listener)| listener.protocol == Protocol::Http);
        let http_counters: Arc<_> = http_listeners.map(|(counters, _)| counters.clone()).collect();
        let flow_budget = FlowBudget::new(config, limits);

        let mut listeners = Vec::new();
        for (index, ((name, config), counters)) in
            config.named_listeners().zip(counters).enumerate()
        {
            let old = old(&name);
            let tails: Arc<[_]> =
                tails.iter().filter(|tail| tail.filter.includes(&name)).cloned().collect();
            let state = ListenerState {
                index,
                name: &name,
                previous_counters: old.map(|old| &old.router.route_counters),
                is_tailed: !tails.is_empty(),
            };
            let router = Router::new(config, &state, &inputs);
            let mut listener = Listener {
                name: name.clone(),
                config: Arc::new(config.clone()),
                needs_local_address: needs_local_address(config, &router),
                pool: router
                    .default_pool
                    .clone()
                    .unwrap_or_else(|| empty_pool(&name, pool_context)),
                context: ListenerContext {
                    listener: name.clone(),
                    protocol: config.protocol,
                    maps: maps.clone(),
                    query_values: config.query_values.unwrap_or_default(),
                    needs: router.needs,
                    sites: router.sites.iter().map(|site| site.name.clone()).collect(),
                    tails,
                    recorder: None,
                    routes: router.contexts.clone(),
                    counters: counters.clone(),
                    http_counters: http_counters.clone(),
                },
                router,
                directory: inputs.config.directory.clone(),
                tls: pool_context.credentials.terminator(index, embedding.certificates.clone()),
                hook: embedding.hook.clone(),
                acme_challenges: acme.http_challenges.clone(),
                traffic: old.map_or_else(
                    || Arc::new(PerWorker::new(limits.workers)),
                    |old| old.traffic.clone(),
                ),
                connection_counter: old
                    .map(|listener| listener.connection_counter.clone())
                    .unwrap_or_default(),
                counters,
                rates: next_rates(old, config, fast_path),
                max_flows: flow_budget.max_flows(&name, config).max(1),
                buffer_quotas: snapshot.buffer_quotas.clone(),
                caches: snapshot.caches.clone(),
                answer_cache: next_answer_cache(old, config, limits.workers),
                busiest: next_busiest(old, config, limits.workers),
                fast_path: None,
            };
            set_fast_path(&mut listener, old, fast_path);
            listeners.push(listener);
        }
        snapshot.with_listeners(listeners)
    }

    /// Returns a copy whose pools have the current upstreams of `loaded`. Nothing is compiled, so
    /// the rest of `loaded` must be as it was for this snapshot.
    pub fn with_current_upstreams(
        &self,
        loaded: &LoadedConfig,
        pool_context: PoolContext<'_>,
        fast_path: &Runner,
    ) -> Self {
        let snapshot = Self {
            pools: self.next_pools(loaded, &HashMap::new(), pool_context),
            expiries: self.expiries.clone(),
            acme_certificates: self.acme_certificates.clone(),
            caches: self.caches.clone(),
            limit_zones: self.limit_zones.clone(),
            buffer_quotas: self.buffer_quotas.clone(),
            ..Self::default()
        };
        let mut listeners = Vec::new();
        for old in &self.listeners {
            let mut listener = Listener::clone(old);
            listener.router.update_pools(&snapshot.pools);
            if let Some(pool) = &listener.router.default_pool {
                listener.pool = pool.clone();
            }
            set_fast_path(&mut listener, Some(old), fast_path);
            listeners.push(listener);
        }
        snapshot.with_listeners(listeners)
    }

    fn with_listeners(mut self, listeners: Vec<Listener>) -> Self {
        for listener in listeners.into_iter().map(Arc::new) {
            let sockets = listener.config.sockets();
            self.by_socket.extend(sockets.map(|socket| (socket, listener.clone())));
            self.by_name.insert(listener.name.clone(), listener.clone());
            self.listeners.push(listener);
        }
        self
    }

    /// Returns the caches of `config`. One with a directory keeps its content even if it is
    /// renamed.
    fn next_caches(&self, config: &Config, workers: NonZeroUsize) -> Caches {
        let by_directory: HashMap<_, _> =
            self.caches.values().filter_map(|cache| Some((cache.directory()?, cache))).collect();
        let caches = config.caches.iter().map(|(name, zone)| {
            let name = name.as_str().as_bytes().to_vec();
            let previous = match Cache::directory_of(zone, &config.directory) {
                Some(path) => by_directory.get(path.as_path()).copied(),
                None => self.caches.get(&name),
            };
            (name, Cache::reuse_or_new(previous, zone, &config.directory, workers))
        });
        Arc::new(caches.collect())
    }

    /// Builds the pools of `loaded`. Each takes over the state of its predecessor in this snapshot.
    fn next_pools(
        &self,
        loaded: &LoadedConfig,
        renamed: &HashMap<Name, &Arc<Listener>>,
        pool_context: PoolContext<'_>,
    ) -> BTreeMap<Name, Arc<Pool>> {
        let pools = loaded.pools();
        let mut next = BTreeMap::new();
        let mut listen_addresses = HashMap::<_, Vec<_>>::new();
        for (name, listener) in loaded.config.named_listeners() {
            for pool in listener.pool_names(&name).cloned() {
                listen_addresses.entry(pool).or_default().extend(listener.listen.entries());
            }
        }
        for (name, (pool, protocol)) in &pools {
            // An inline pool has its listener's name, so it is renamed together with the listener.
            let inherited = renamed
                .get(name)
                .filter(|old| old.config.upstreams.is_some() && !pools.contains_key(&old.name));
            let previous = self.pools.get(name).or(inherited.map(|old| &old.pool)).map(Arc::as_ref);
            let listen_addresses = listen_addresses.remove(name).into_iter().flatten().collect();
            let pool =
                Pool::new(name, (pool, *protocol), &listen_addresses, previous, pool_context);
            next.insert(name.clone(), Arc::new(pool));
        }
        next
    }

    /// Returns the listeners of this snapshot that `config` has under another name, keyed by the
    /// new name. This happens because a generated name changes when another listener takes the same
    /// port.
    fn renamed_by(&self, config: &Config) -> HashMap<Name, &Arc<Listener>> {
        let new: HashMap<_, _> = config.named_listeners().collect();
        let predecessor = |listener: &config::Listener| {
            let old = self.listener_for(&listener.sockets().next()?)?;
            let is_same_listener =
                old.config.listen == listener.listen && old.config.protocol == listener.protocol;
            if is_same_listener && !new.contains_key(&old.name) { Some(old) } else { None }
        };
        new.iter()
            .filter_map(|(name, listener)| Some((name.clone(), predecessor(listener)?)))
            .collect()
    }

    /// Brings the counters up to date with what the fast path has forwarded.
    pub fn count_fast_path_traffic(&self) {
        if let Some(listener) = self.listeners.iter().find_map(|listener| listener.fast_listener())
        {
            listener.path.read_events();
        }
    }

    pub fn listener_named(&self, name: &Name) -> Option<&Arc<Listener>> {
        self.by_name.get(name)
    }

    /// Returns the listener whose address covers all traffic on `socket`.
    pub fn listener_for(&self, socket: &SocketKey) -> Option<&Arc<Listener>> {
        socket.covering().find_map(|key| self.by_socket.get(&key))
    }

    /// Logs each listener that was added, moved or removed.
    pub fn log_changes_since(&self, previous: &Self) {
        for listener in self.listeners_not_in(previous) {
            let protocol = listener.config.protocol;
            let listen = &listener.config.listen;
            tracing::info!(listener = %listener.name, %protocol, %listen, "listening");
        }
        for listener in previous.listeners_not_in(self) {
            tracing::info!(listener = %listener.name, listen = %listener.config.listen, "no longer listening");
        }
    }

    /// Returns the listeners that `other` lacks, or has with another protocol or address.
    fn listeners_not_in<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a Arc<Listener>> {
        let binding =
            |listener: &'a Arc<Listener>| (listener.config.protocol, &listener.config.listen);
        self.listeners.iter().filter(move |listener| {
            other.listener_named(&listener.name).map(binding) != Some(binding(listener))
        })
    }
}

fn next_rates(
    old: Option<&Arc<Listener>>,
    config: &config::Listener,
    fast_path: &Runner,
) -> Option<Arc<RateTable>> {
    config.rate_limit?;
    // GCRA stores a time that depends on the rate, so a new rate resets the table.
    if let Some(old) = old.filter(|old| old.config.rate_limit == config.rate_limit) {
        return old.rates.clone();
    }
    let shared = fast_path.path().and_then(|path| path.rate_table());
    Some(Arc::new(shared.unwrap_or_else(|| RateTable::new(Instant::now()))))
}

/// Returns whether the listener has to know the address that each client has connected to.
fn needs_local_address(config: &config::Listener, router: &Router) -> bool {
    let uses_local_address = |pool: &Arc<Pool>| {
        let config::Pool { proxy_protocol, same_port, address, .. } = &pool.config;
        proxy_protocol.is_some() || *same_port || address.is_some()
    };
    // HTTP always needs it, because a keep-alive connection can outlive a reload that adds such a
    // setting.
    config.protocol == Protocol::Http
        || router.needs.local_address
        || config.sites.iter().any(|site| site.address.is_some())
        || router.pools.iter().any(uses_local_address)
}

/// Returns the pool for a listener that has none.
fn empty_pool(name: &Name, context: PoolContext<'_>) -> Arc<Pool> {
    let (config, listeners) = (config::Pool::default(), config::ListenSet::default());
    Arc::new(Pool::new(name, (&config, None), &listeners, None, context))
}

/// Sets [`Listener::fast_path`], and logs a new reason for which the listener stays on sockets.
fn set_fast_path(listener: &mut Listener, old: Option<&Arc<Listener>>, fast_path: &Runner) {
    listener.fast_path = fast_path.compile(&ListenerInputs {
        config: &listener.config,
        is_tailed: !listener.context.tails.is_empty(),
        has_rules: !listener.router.has_only_default_pool() || !listener.config.routes.is_empty(),
        pool: &listener.pool,
        rates: listener.rates.as_deref(),
        counters: &listener.counters,
        traffic: &listener.traffic,
        previous: old.and_then(|old| old.fast_listener()).map(Arc::as_ref),
    });
    let Some(Err(obstacle)) = &listener.fast_path else { return };
    let old_obstacle = old.and_then(|old| old.fast_path.as_ref()?.as_ref().err());
    if old_obstacle != Some(obstacle) && !matches!(obstacle, Obstacle::NotStarted(_)) {
        tracing::warn!(listener = %listener.name, "the listener stays on sockets, because {obstacle}");
    }
}

fn next_answer_cache(
    old: Option<&Arc<Listener>>,
    config: &config::Listener,
    workers: NonZeroUsize,
) -> Option<Arc<AnswerCache>> {
    let settings = config.answer_cache()?;
    match old.and_then(|old| old.answer_cache.as_ref()) {
        Some(cache) if cache.settings == settings => Some(cache.clone()),
        _ => Some(Arc::new(AnswerCache::new(settings, workers))),
    }
}

fn next_busiest(
    old: Option<&Arc<Listener>>,
    config: &config::Listener,
    workers: NonZeroUsize,
) -> Option<Arc<Busiest>> {
    if config.track_busiest != Some(true) {
        return None;
    }
    let kept = old.and_then(|old| old.busiest.clone());
    Some(kept.unwrap_or_else(|| Arc::new(Busiest::new(workers))))
}

/// One UDP port's equal share of the limit on open files. Each flow takes a descriptor, so without
/// a cap one port could starve the other listeners.
struct FlowBudget(usize);

impl FlowBudget {
    fn new(config: &Config, limits: ProcessLimits) -> Self {
        let udp_sockets = config
            .listeners
            .iter()
            .filter(|listener| listener.protocol != Protocol::Http)
            .flat_map(config::Listener::sockets)
            .filter(|socket| socket.transport == Transport::Udp);
        Self(limits.descriptors / udp_sockets.count().max(1))
    }

    /// Returns how many flows `listener` may keep on each port. The default is half of the share. A
    /// `max_flows` setting may use three quarters, which leaves descriptors for everything else.
    fn max_flows(&self, name: &Name, listener: &config::Listener) -> usize {
        let cap = self.0 / 4 * 3;
        let default = (self.0 / 2).min(MAX_DEFAULT_FLOWS);
        let wanted = listener.max_flows.map_or(default, |flows| flows.get() as usize);
        if wanted > cap {
            warn_throttled!(listener = %name, "`max_flows` is held to {cap}; raise the limit on open files");
        }
        wanted.min(cap)
    }
}

/// The cap on the default of `max_flows`. Each flow takes an ephemeral port, and Linux has about
/// 28,000 of those by default.
const MAX_DEFAULT_FLOWS: usize = 16_384;
