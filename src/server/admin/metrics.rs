//! The text at `/metrics`. Series are made from the running config at each scrape, so those of a
//! removed listener or upstream go away with it.

use std::collections::BTreeMap;

use prometheus::{
    TextEncoder,
    proto::{self, MetricFamily, MetricType},
};

use crate::{
    config::{Check, Protocol, Transport},
    observe::DropReason,
    proxy::Listener,
    server::state::{ConfigStatus, State},
    upstream::Pool,
};

pub fn render(state: &State) -> prometheus::Result<String> {
    let mut families = Families::default();
    let snapshot = state.snapshot.load();
    families.config(&state.config.borrow());
    snapshot.listeners.iter().for_each(|listener| families.listener(listener));
    snapshot.pools.values().for_each(|pool| families.pool(pool));
    for (file, &expires) in &snapshot.expiries {
        families.add(EXPIRY, &[("file", file)], expires.try_into().unwrap_or(0));
    }
    TextEncoder::new().encode_to_string(&families.0.into_values().collect::<Vec<_>>())
}

/// A metric's name without the prefix, and its help. A name that ends in `_total` is a counter's.
type Metric = (&'static str, &'static str);

const GENERATION: Metric =
    ("config_generation", "Configs applied since the start, the first included.");
const RELOADS: Metric =
    ("config_reloads_total", "Reloads, by whether the new config was applied or rejected.");
const RELOAD_OK: Metric =
    ("config_last_reload_successful", "1 unless the config's source is being rejected.");
const CONNECTIONS: Metric = ("listener_connections_total", "Client connections accepted.");
const OPEN_CONNECTIONS: Metric = ("listener_open_connections", "Client connections open now.");
const FLOWS: Metric = ("listener_flows_total", "UDP flows started.");
const OPEN_FLOWS: Metric = ("listener_open_flows", "UDP flows open now.");
const EVICTED_FLOWS: Metric = (
    "listener_evicted_flows_total",
    "UDP sockets to upstreams closed early to make room for new ones.",
);
const REQUESTS: Metric = ("listener_requests_total", "HTTP requests answered, by status class.");
const QUERIES: Metric = ("listener_queries_total", "DNS queries and NTP requests accepted.");
const RESENDS: Metric = ("listener_resends_total", "DNS queries sent again, to another upstream.");
const RETRIES: Metric = (
    "listener_retries_total",
    "HTTP requests sent to another upstream after one may have seen them.",
);
const EXPIRY: Metric =
    ("tls_certificate_expiry_timestamp_seconds", "When the certificate in the file runs out.");
const ACTIVE: Metric =
    ("upstream_active", "Connections, requests and flows that the upstream is busy with.");
const DROPS: Metric =
    ("listener_drops_total", "Connections and datagrams that were not passed on, by reason.");
const UP: Metric = ("upstream_up", "1 if the upstream is up, 0 if it is down.");
const PICKS: Metric =
    ("upstream_picks_total", "Connections, requests, queries and flows given to the upstream.");
const DIALS: Metric =
    ("upstream_connections_total", "TCP connections opened to the upstream for traffic.");
const FAILURES: Metric =
    ("upstream_failures_total", "Failures of the upstream that real traffic met.");
const KISSES: Metric =
    ("upstream_ntp_kisses_total", "Kiss codes that the upstream has sent to clients.");
const STRATUM: Metric = ("upstream_ntp_stratum", "The upstream's stratum at its last check.");
const OFFSET: Metric = (
    "upstream_ntp_offset_seconds",
    "How far the upstream's clock was ahead of this host's at its last check.",
);

#[derive(Default)]
struct Families(BTreeMap<&'static str, MetricFamily>);

impl Families {
    fn config(&mut self, config: &ConfigStatus) {
        self.add(GENERATION, &[], config.generation);
        self.add(RELOADS, &[("result", "applied")], config.generation.saturating_sub(1));
        self.add(RELOADS, &[("result", "rejected")], config.rejections);
        self.add(RELOAD_OK, &[], config.error.is_none().into());
    }

    fn listener(&mut self, Listener { name, config, counters, .. }: &Listener) {
        let name = ("listener", name.as_str());
        if config.transports().contains(&Transport::Tcp) {
            self.add(CONNECTIONS, &[name], counters.sum(|counters| counters.connections.get()));
            self.add(
                OPEN_CONNECTIONS,
                &[name],
                counters.sum(|counters| counters.open_connections.get()),
            );
        }
        if config.transports().contains(&Transport::Udp) {
            self.add(EVICTED_FLOWS, &[name], counters.sum(|counters| counters.evicted_flows.get()));
        }
        match config.protocol {
            Protocol::Tcp => {}
            Protocol::Udp => {
                self.add(FLOWS, &[name], counters.sum(|counters| counters.flows.get()));
                self.add(OPEN_FLOWS, &[name], counters.sum(|counters| counters.open_flows.get()));
            }
            Protocol::Dns | Protocol::Ntp => {
                self.add(QUERIES, &[name], counters.sum(|counters| counters.queries.get()));
                if config.protocol == Protocol::Dns {
                    self.add(RESENDS, &[name], counters.sum(|counters| counters.resends.get()));
                }
            }
            Protocol::Http => {
                self.add(RETRIES, &[name], counters.sum(|counters| counters.retries.get()));
                for (index, class) in ["1xx", "2xx", "3xx", "4xx", "5xx"].into_iter().enumerate() {
                    self.add(
                        REQUESTS,
                        &[name, ("class", class)],
                        counters.sum(|counters| counters.responses[index].get()),
                    );
                }
            }
        }
        for (reason, label, protocols) in DropReason::ALL {
            if protocols.contains(&config.protocol) {
                self.add(
                    DROPS,
                    &[name, ("reason", label)],
                    counters.sum(|counters| counters.drops(reason).get()),
                );
            }
        }
    }

    fn pool(&mut self, pool: &Pool) {
        let name = ("pool", pool.name().as_str());
        for upstream in pool.members.iter().map(|member| &member.upstream) {
            let address = upstream.address.to_string();
            let labels = &[name, ("upstream", &address)];
            self.add(UP, labels, upstream.is_up().into());
            self.add(ACTIVE, labels, upstream.active().into());
            self.add(PICKS, labels, upstream.counters.sum(|counters| counters.picks.get()));
            self.add(DIALS, labels, upstream.counters.sum(|counters| counters.connections.get()));
            self.add(FAILURES, labels, upstream.counters.sum(|counters| counters.failures.get()));
            let kisses = upstream.counters.sum(|counters| counters.kisses.get());
            if pool.check == Check::Ntp || kisses > 0 {
                self.add(KISSES, labels, kisses);
            }
            if let Some(reading) = upstream.clock().reading {
                self.add(STRATUM, labels, reading.stratum.into());
                self.add_float(OFFSET, labels, reading.offset);
            }
        }
        for (entry, _) in &pool.unresolved {
            self.add(UP, &[name, ("upstream", &entry.address.to_string())], 0);
        }
    }

    #[expect(clippy::cast_precision_loss, reason = "Prometheus has only floats")]
    fn add(&mut self, metric: Metric, labels: &[(&str, &str)], value: u64) {
        self.add_float(metric, labels, value as f64);
    }

    fn add_float(&mut self, (name, help): Metric, labels: &[(&str, &str)], value: f64) {
        let pairs = labels.iter().map(|&(name, value)| {
            let mut pair = proto::LabelPair::default();
            pair.set_name(name.to_owned());
            pair.set_value(value.to_owned());
            pair
        });
        let mut series = proto::Metric::from_label(pairs.collect());
        let kind = if name.ends_with("_total") {
            let mut counter = proto::Counter::default();
            counter.set_value(value);
            series.set_counter(counter);
            MetricType::COUNTER
        } else {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(value);
            series.set_gauge(gauge);
            MetricType::GAUGE
        };
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("evenkeel_{name}"));
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(series);
    }
}
