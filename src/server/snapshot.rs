//! A config compiled for the data path. It is immutable, and points at state that outlives it.

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroUsize,
    sync::Arc,
    time::Instant,
};

use rustix::process::{Resource, getrlimit};

use super::logs::Logs;
use crate::{
    config::{self, Config, Name, Protocol, SocketKey, Transport},
    observe::{PerWorker, warn_rarely},
    proxy::Listener,
    rules::{RateTable, Routes},
    upstream::{Pool, Surroundings},
};

#[derive(Default)]
pub struct Snapshot {
    /// In the order of the config.
    pub listeners: Vec<Arc<Listener>>,
    pub pools: BTreeMap<Name, Arc<Pool>>,
    /// When the certificate in each file runs out, in seconds since 1970.
    pub expiries: BTreeMap<String, i64>,
    by_name: HashMap<Name, Arc<Listener>>,
    by_port: HashMap<u16, Vec<(SocketKey, Arc<Listener>)>>,
}

/// What the process has to work with.
#[derive(Clone, Copy)]
pub struct Limits {
    pub workers: NonZeroUsize,
    descriptors: usize,
}

impl Limits {
    pub fn new(workers: NonZeroUsize) -> Self {
        let descriptors =
            getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok());
        Self { workers, descriptors: descriptors.unwrap_or(usize::MAX) }
    }
}

impl Snapshot {
    /// Compiles a valid config, carrying on the state of `previous`.
    pub fn new(
        config: &Config,
        previous: &Self,
        surroundings: Surroundings<'_>,
        logs: &Logs,
        limits: Limits,
    ) -> Self {
        let mut snapshot =
            Self { expiries: surroundings.credentials.expiries.clone(), ..Self::default() };
        let renamed = previous.renamed_by(config);
        let pools = config.all_pools();
        let mut fronts = HashMap::<_, Vec<_>>::new();
        for (name, listener) in config.named_listeners() {
            let unnamed = listener.upstreams.as_ref().map(|_| name);
            for pool in listener.named_pools().cloned().chain(unnamed) {
                fronts.entry(pool).or_default().push(&listener.listen);
            }
        }
        for (name, (pool, protocol)) in &pools {
            // An unnamed pool is renamed with its listener.
            let inherited = renamed
                .get(name)
                .filter(|old| old.config.pool.is_none() && !pools.contains_key(&old.name));
            let previous =
                previous.pools.get(name).or(inherited.map(|old| &old.pool)).map(Arc::as_ref);
            let fronts = fronts.remove(name).unwrap_or_default();
            let pool = Pool::new(name, (pool, *protocol), &fronts, previous, surroundings);
            snapshot.pools.insert(name.clone(), Arc::new(pool));
        }

        // UDP gets a share of the descriptors, so that it cannot starve the other listeners.
        let over_udp = config
            .listeners
            .iter()
            .flat_map(config::Listener::sockets)
            .filter(|socket| socket.transport == Transport::Udp);
        let share = limits.descriptors / over_udp.count().max(1);
        let (default_flows, most_flows) = ((share / 2).min(MAX_DEFAULT_FLOWS), share / 4 * 3);

        for (index, (name, config)) in config.named_listeners().enumerate() {
            let own = config.pool.as_ref().or(config.upstreams.as_ref().map(|_| &name));
            let pool = own.and_then(|own| snapshot.pools.get(own).cloned()).unwrap_or_else(|| {
                Arc::new(Pool::new(
                    &name,
                    (&config::Pool::default(), None),
                    &[],
                    None,
                    surroundings,
                ))
            });
            let routes = || {
                config
                    .routes
                    .iter()
                    .filter_map(|route| Some((route, snapshot.pools.get(&route.pool)?.clone())))
            };
            let tells_address =
                |pool: &Pool| pool.config.proxy_protocol.is_some() || pool.config.same_port;
            let old = previous.named(&name).or(renamed.get(&name).copied());
            let counters = old.map(|listener| listener.counters.clone());
            // Debts are kept as time at one rate, and mean nothing at another.
            let rates = old
                .filter(|old| old.config.rate_limit == config.rate_limit)
                .and_then(|old| old.rates.clone());
            let flows = config.max_flows.map_or(default_flows, |flows| flows.get() as usize);
            if flows > most_flows {
                warn_rarely!(listener = %name, "`max_flows` is held to {most_flows}; raise the limit on open files");
            }
            let listener = Arc::new(Listener {
                name: name.clone(),
                config: config.clone(),
                // An HTTP connection lives on through a reload that may bring the need.
                needs_local_address: config.protocol == Protocol::Http
                    || tells_address(&pool)
                    || routes().any(|(_, pool)| tells_address(&pool)),
                pool,
                routes: Routes::new(routes()),
                tls: surroundings.credentials.terminator(index),
                access_log: logs.of(&name, config),
                traffic: old.map_or_else(
                    || Arc::new(PerWorker::new(limits.workers)),
                    |old| old.traffic.clone(),
                ),
                seats: old.map(|listener| listener.seats.clone()).unwrap_or_default(),
                counters: counters.unwrap_or_else(|| Arc::new(PerWorker::new(limits.workers))),
                rates: config
                    .rate_limit
                    .map(|_| rates.unwrap_or_else(|| Arc::new(RateTable::new(Instant::now())))),
                sockets_per_worker: (flows.min(most_flows) / limits.workers).max(1),
            });
            snapshot.by_name.insert(name, listener.clone());
            for socket in config.sockets() {
                snapshot
                    .by_port
                    .entry(socket.address.port())
                    .or_default()
                    .push((socket, listener.clone()));
            }
            snapshot.listeners.push(listener);
        }
        snapshot
    }

    /// Our listeners that `config` has under another name, by that name. A generated name changes
    /// when another listener takes the same port.
    fn renamed_by(&self, config: &Config) -> HashMap<Name, &Arc<Listener>> {
        let new: HashMap<_, _> = config.named_listeners().collect();
        let former = |listener: &config::Listener| {
            let old = self.behind(&listener.sockets().next()?)?;
            (old.config.listen == listener.listen
                && old.config.protocol == listener.protocol
                && !new.contains_key(&old.name))
            .then_some(old)
        };
        new.iter().filter_map(|(name, listener)| Some((name.clone(), former(listener)?))).collect()
    }

    pub fn named(&self, name: &Name) -> Option<&Arc<Listener>> {
        self.by_name.get(name)
    }

    /// The listener that all traffic on `socket` is for.
    pub fn behind(&self, socket: &SocketKey) -> Option<&Arc<Listener>> {
        let on_port = self.by_port.get(&socket.address.port())?;
        on_port.iter().find(|(own, _)| own.covers(socket)).map(|(_, listener)| listener)
    }

    pub fn log_changes_since(&self, previous: &Self) {
        for listener in self.listeners_not_in(previous) {
            let (protocol, listen) = (listener.config.protocol, &listener.config.listen);
            tracing::info!(listener = %listener.name, %protocol, %listen, "listening");
        }
        for listener in previous.listeners_not_in(self) {
            tracing::info!(listener = %listener.name, listen = %listener.config.listen, "no longer listening");
        }
    }

    fn listeners_not_in<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a Arc<Listener>> {
        let place =
            |listener: &'a Arc<Listener>| (listener.config.protocol, &listener.config.listen);
        self.listeners
            .iter()
            .filter(move |listener| other.named(&listener.name).map(place) != Some(place(listener)))
    }
}

/// Each flow takes a source port, of which Linux has about 28,000.
const MAX_DEFAULT_FLOWS: usize = 16_384;
