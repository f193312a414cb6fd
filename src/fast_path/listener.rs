//! What the fast path needs of a listener. Each reload compiles it anew.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use super::{
    Direction, Event, FastPath, Generation, Obstacle,
    layout::{self, Protocol},
    networks::NetworkList,
    obstacle,
    table::BalancingTable,
};
use crate::{
    config::{self, Networks},
    limits::RateTable,
    observe::{ListenerCounters, PerWorker, Traffic},
    upstream::Pool,
};

/// A listener whose traffic may be offloaded.
pub struct FastListener {
    pub path: Arc<FastPath>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) rate_limit: layout::RateLimit,
    /// `allow`, `deny` and `table` are set only for DNS and NTP. A flow is checked and balanced
    /// before it is offloaded.
    pub(super) allow: Option<Arc<NetworkList>>,
    pub(super) deny: Option<Arc<NetworkList>>,
    pub(super) table: Option<Arc<BalancingTable>>,
}

/// The parts of a compiled listener that a [`FastListener`] is made from.
pub struct ListenerInputs<'a> {
    pub config: &'a config::Listener,
    /// Whether anything but the listener's own pool has to see the traffic.
    pub has_rules: bool,
    pub is_tailed: bool,
    pub pool: &'a Arc<Pool>,
    pub rates: Option<&'a RateTable>,
    pub counters: &'a Arc<PerWorker<ListenerCounters>>,
    pub traffic: &'a Arc<PerWorker<Traffic>>,
    /// The listener as it was before this reload.
    pub previous: Option<&'a FastListener>,
}

/// Where a listener's packets are counted.
pub(super) struct Metrics {
    pub protocol: Protocol,
    pub pool: Arc<Pool>,
    counters: Arc<PerWorker<ListenerCounters>>,
    traffic: Arc<PerWorker<Traffic>>,
}

impl FastListener {
    pub(super) fn new(
        path: &Arc<FastPath>,
        protocol: Protocol,
        inputs: &ListenerInputs<'_>,
    ) -> Result<Self, Obstacle> {
        obstacle::check(protocol, inputs)?;
        let ListenerInputs { config, pool, previous, .. } = *inputs;
        let metrics = Metrics {
            protocol,
            pool: pool.clone(),
            counters: inputs.counters.clone(),
            traffic: inputs.traffic.clone(),
        };
        let mut listener = Self {
            path: path.clone(),
            metrics: Arc::new(metrics),
            rate_limit: rate_limit(inputs)?,
            allow: None,
            deny: None,
            table: None,
        };
        if protocol != Protocol::Udp {
            let list = |previous, networks: Option<&Networks>| {
                let list = networks.map(|list| NetworkList::reuse_or_new(path, previous, list));
                list.transpose().map_err(|_| Obstacle::MapFull("`allow` and `deny`"))
            };
            listener.allow =
                list(previous.and_then(|old| old.allow.as_ref()), config.allowed_networks())?;
            listener.deny = list(previous.and_then(|old| old.deny.as_ref()), config.deny.as_ref())?;
            let new_table = || Some(Arc::new(BalancingTable::new(path.free_tables.take()?)));
            let table = previous.and_then(|old| old.table.clone()).or_else(new_table);
            listener.table = Some(table.ok_or(Obstacle::MapFull("dns and ntp listeners"))?);
        }
        let path = Arc::downgrade(path);
        pool.watch(move || {
            if let Some(path) = path.upgrade() {
                path.invalidate();
            }
        });
        Ok(listener)
    }

    /// Brings the balancing table up to date with the pool.
    pub(super) fn update_table(&self, generation: Generation) {
        if let Some(table) = &self.table {
            table.update(&self.path, &self.metrics.pool, generation);
        }
    }
}

fn rate_limit(inputs: &ListenerInputs<'_>) -> Result<layout::RateLimit, Obstacle> {
    let Some((limit, table)) = inputs.config.rate_limit.zip(inputs.rates) else {
        return Ok(layout::RateLimit::default());
    };
    let cost = u64::try_from(limit.interval().as_micros()).unwrap_or(u64::MAX);
    Ok(layout::RateLimit {
        secret: table.secret(),
        cost,
        max_backlog: cost.saturating_mul(limit.burst().into()),
        table: table.shared_index().ok_or(Obstacle::MapFull("`rate_limit`"))?.into(),
    })
}

impl Metrics {
    /// Counts a packet as the proxies count one that passes through sockets.
    pub fn count(&self, event: &Event) {
        self.counters.local().fast_path_datagrams.add(1);
        match event.direction() {
            Direction::Request => self.count_request(event),
            Direction::Reply => self.count_reply(event),
        }
    }

    fn count_request(&self, event: &Event) {
        let is_query = self.protocol != Protocol::Udp;
        self.traffic.local().received.add(event.length.into());
        if is_query {
            self.counters.local().queries.add(1);
        }
        let Some(upstream) = self.pool.find(SocketAddr::from(event.upstream)) else { return };
        upstream.traffic.local().sent.add(event.length.into());
        if is_query {
            upstream.counters.local().picks.add(1);
        }
    }

    fn count_reply(&self, event: &Event) {
        let upstream = self.pool.find(SocketAddr::from(event.upstream));
        self.traffic.local().sent.add(event.length.into());
        if let Some(upstream) = upstream {
            upstream.traffic.local().received.add(event.length.into());
            upstream.report_success();
        }
        if self.protocol != Protocol::Udp {
            let latency = Duration::from_nanos(event.time);
            self.counters.local().durations.observe(latency);
            if let Some(upstream) = upstream {
                upstream.report_latency(latency);
            }
        }
        if self.protocol == Protocol::Dns {
            self.counters.local().answers.count(event.response_code);
            if let Some(upstream) = upstream {
                upstream.counters.local().answers.count(event.response_code);
            }
        }
    }
}
