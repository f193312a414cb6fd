//! Renders `/metrics` in Prometheus's text format.
//!
//! Each scrape walks the running config and sums the workers' counters. The series of a listener or
//! an upstream therefore disappear when it is removed.

mod catalogue;
mod families;
mod process;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::SystemTime,
};

use prometheus::{
    Registry, TextEncoder,
    core::{Collector, Desc},
    proto::MetricFamily,
};

use self::{
    catalogue as metric,
    families::{Dimension, Families, Labels},
};
use super::State;
use crate::{
    acme,
    cache::{Cache, Usage},
    config::{Check, Protocol, Transport},
    observe::{
        DROPPED_DIAGNOSTIC_LINES, DropReason, FailureReason, ListenerCounters, RcodeCounters,
        SpanResult, StatusCounters,
    },
    proxy::{Listener, dns::cache::AnswerCache},
    session::CacheStatus,
    upstream::{Pool, Upstream, UpstreamCounters},
};

/// Returns the text of one scrape. Each scrape has its own registry, so two servers in one process
/// do not share any metrics.
pub fn render(state: &Arc<State>) -> prometheus::Result<String> {
    let describe = |metric: &&metric::Metric| {
        Desc::new(metric.name.to_owned(), metric.help.to_owned(), Vec::new(), HashMap::new())
    };
    let descriptions = metric::ALL.iter().map(describe).collect::<Result<_, _>>()?;
    let registry = Registry::new();
    registry.register(Box::new(Scrape { state: state.clone(), descriptions }))?;
    TextEncoder::new().encode_to_string(&registry.gather())
}

struct Scrape {
    state: Arc<State>,
    descriptions: Vec<Desc>,
}

impl Collector for Scrape {
    fn desc(&self) -> Vec<&Desc> {
        self.descriptions.iter().collect()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let mut families = Families::default();
        process::add(&mut families);
        add_server(&mut families, &self.state);
        let snapshot = self.state.snapshot.load();
        snapshot.count_fast_path_traffic();
        for (file, &expires) in &snapshot.expiries {
            families.add(metric::EXPIRY, &[("file", file)], expires.try_into().unwrap_or(0));
        }
        for certificate in &snapshot.acme_certificates {
            add_acme_certificate(&mut families, certificate);
        }
        for listener in &snapshot.listeners {
            add_listener(&mut families, listener);
            add_routes(&mut families, listener);
        }
        for pool in snapshot.pools.values() {
            add_pool(&mut families, pool);
        }
        for (name, cache) in snapshot.caches.iter() {
            add_cache(&mut families, &[("cache", &String::from_utf8_lossy(name))], cache);
        }
        families.finish()
    }
}

fn add_server(families: &mut Families, state: &State) {
    let rejections = state.rejections.load(Relaxed);
    let config = state.config().clone();
    families.add(metric::BUILD, &[("version", env!("CARGO_PKG_VERSION"))], 1);
    families.add(
        metric::STARTED,
        &[],
        state.started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs(),
    );
    let event_loops = state.event_loops.get().into_iter().flatten();
    families.add(metric::TASKS, &[], event_loops.map(|each| each.num_alive_tasks() as u64).sum());
    families.add(metric::LOST_LINES, &[("log", "access")], state.dropped_lines.get());
    families.add(metric::LOST_LINES, &[("log", "diagnostic")], DROPPED_DIAGNOSTIC_LINES.get());
    let spans = state.spans.counts();
    families.add_each(metric::SPANS, &[], SPAN_RESULTS, |result| spans[result]);
    families.add(metric::GENERATION, &[], config.generation);
    families.add(metric::RELOADS, &[("result", "applied")], config.generation.saturating_sub(1));
    families.add(metric::RELOADS, &[("result", "rejected")], rejections);
    families.add(metric::RELOAD_OK, &[], config.error.is_none().into());
}

fn add_acme_certificate(families: &mut Families, certificate: &acme::Certificate) {
    let request = &certificate.request;
    let hosts = request.hosts.join(",");
    let key_type = request.key_type.to_string();
    let labels = [("issuer", request.issuer.as_str()), ("hosts", &hosts), ("key_type", &key_type)];
    let expires = certificate.expires().and_then(|expires| expires.try_into().ok());
    families.add(metric::ACME_EXPIRY, &labels, expires.unwrap_or(0));
    families.add(metric::ACME_FAILURES, &labels, certificate.progress().failures.into());
}

/// Adds the series that apply to the listener's protocol.
fn add_listener(families: &mut Families, listener: &Listener) {
    use Protocol::{Dns, Http, Ntp, Udp};
    type Read = fn(&ListenerCounters) -> u64;

    let Listener { name, config, counters, traffic, .. } = listener;
    let labels = &[("listener", name.as_str())];
    let protocol = config.protocol;
    let over_tcp = config.transports().contains(&Transport::Tcp);
    let over_udp = config.transports().contains(&Transport::Udp);
    let has_quic = config.http3().is_some();
    let scalars: [(_, _, Read); _] = [
        (metric::CONNECTIONS, over_tcp, |counters| counters.connections.get()),
        (metric::OPEN_CONNECTIONS, over_tcp, |counters| counters.open_connections.get()),
        (metric::HTTP3_CONNECTIONS, has_quic, |counters| counters.http3_connections.get()),
        (metric::QUIC_RETRIES, has_quic, |counters| counters.quic_retries.get()),
        (metric::EVICTED_FLOWS, over_udp, |counters| counters.evicted_flows.get()),
        (metric::FAST_PATH_DATAGRAMS, listener.fast_path.is_some(), |counters| {
            counters.fast_path_datagrams.get()
        }),
        (metric::FLOWS, protocol == Udp, |counters| counters.flows.get()),
        (metric::OPEN_FLOWS, protocol == Udp, |counters| counters.open_flows.get()),
        (metric::QUERIES, matches!(protocol, Dns | Ntp), |counters| counters.queries.get()),
        (metric::RESENDS, protocol == Dns, |counters| counters.resends.get()),
        (metric::ABANDONED, protocol == Http, |counters| counters.abandoned.get()),
        (metric::RETRIES, protocol == Http, |counters| counters.retries.get()),
    ];
    for (metric, applies, read) in scalars {
        if applies {
            families.add(metric, labels, counters.sum(read));
        }
    }
    if protocol == Http {
        families.add_each(metric::REQUESTS, labels, CLASSES, |class| {
            counters.sum(|counters| counters.responses.0[class].get())
        });
    }
    if protocol == Dns {
        families.add_each(metric::ANSWERS, labels, CODES, |code| {
            counters.sum(|counters| counters.answers.0[code].get())
        });
    }
    if let Some(cache) = &listener.answer_cache {
        add_answer_cache(families, labels, cache);
    }
    if matches!(protocol, Http | Dns | Ntp) {
        families.add_histogram(
            metric::DURATION,
            labels,
            counters.shards().map(|counters| &counters.durations),
        );
    }
    families.add_traffic(metric::CLIENT_BYTES, labels, traffic);
    for (reason, label, protocols) in DropReason::ALL {
        let is_of_quic = has_quic && matches!(reason, DropReason::Kernel | DropReason::SendFailed);
        if !protocols.contains(&protocol) && !is_of_quic {
            continue;
        }
        families.add(
            metric::DROPS,
            &[labels[0], ("reason", label)],
            counters.sum(|counters| counters.drops(reason).get()),
        );
    }
}

fn add_routes(families: &mut Families, listener: &Listener) {
    for (label, counters) in &listener.router.route_counters {
        let labels = &[("listener", listener.name.as_str()), ("route", label.0.as_str())];
        families.add_each(metric::ROUTE_REQUESTS, labels, CLASSES, |class| {
            counters.sum(|counters| counters.responses.0[class].get())
        });
        let durations = counters.shards().map(|counters| &counters.durations);
        families.add_histogram(metric::ROUTE_DURATION, labels, durations);
    }
}

fn add_answer_cache(families: &mut Families, labels: Labels<'_>, cache: &AnswerCache) {
    let lookups = |result: usize| cache.lookups.sum(|counters| counters[result].get());
    families.add_each(metric::DNS_CACHE_LOOKUPS, labels, LOOKUP_RESULTS, lookups);
    families.add(metric::DNS_CACHE_ENTRIES, labels, cache.entries() as u64);
    families.add(metric::DNS_CACHE_BYTES, labels, cache.bytes() as u64);
}

fn add_cache(families: &mut Families, labels: Labels<'_>, cache: &Cache) {
    let requests = |status: usize| cache.requests.sum(|counters| counters[status].get());
    families.add_each(metric::CACHE_REQUESTS, labels, CACHE_STATUSES, requests);
    let Usage { entries, bytes } = cache.usage();
    families.add_each(metric::CACHE_ENTRIES, labels, TIERS, |tier| entries[tier]);
    families.add_each(metric::CACHE_BYTES, labels, TIERS, |tier| bytes[tier]);
}

fn add_pool(families: &mut Families, pool: &Pool) {
    let name = ("pool", pool.name().as_str());
    let mut up = 0;
    let mut down = pool.unresolved.len() as u64;
    let mut draining = 0;
    for upstream in pool.distinct_members().map(|member| &member.upstream) {
        if upstream.is_draining() {
            draining += 1;
        } else if upstream.is_up() {
            up += 1;
        } else {
            down += 1;
        }
        add_upstream(
            families,
            &[name, ("upstream", &upstream.address.to_string())],
            pool,
            upstream,
        );
    }
    for (entry, _) in &pool.unresolved {
        families.add(metric::UP, &[name, ("upstream", &entry.address.to_string())], 0);
    }
    families.add_each(metric::MEMBERS, &[name], STATES, |state| [up, down, draining][state]);
    if let Some(expected) = pool.config.health.expected_up {
        families.add(metric::EXPECTED_UP, &[name], expected.get().into());
    }
    families.add_histogram(metric::POOL_LATENCY, &[name], pool.latencies().shards());
}

fn add_upstream(families: &mut Families, labels: Labels<'_>, pool: &Pool, upstream: &Upstream) {
    let sum = |read: &dyn Fn(&UpstreamCounters) -> u64| upstream.counters.sum(read);
    families.add(metric::UP, labels, upstream.is_up().into());
    families.add(metric::DRAINING, labels, upstream.is_draining().into());
    families.add(metric::ACTIVE, labels, upstream.active().into());
    families.add(metric::PICKS, labels, sum(&|counters| counters.picks.get()));
    families.add(metric::DIALS, labels, sum(&|counters| counters.connections.get()));
    families.add(metric::FAILURES, labels, sum(&|counters| counters.failures.get()));
    families.add(metric::DOWNS, labels, upstream.history.downs.get());
    // Ten more series for every upstream would be too many, so each appears with its first failure.
    for (reason, label) in FailureReason::ALL {
        let count = upstream.history.failures(reason).get();
        if count > 0 {
            families.add(metric::ERRORS, &[labels, &[("reason", label)]].concat(), count);
        }
    }
    families.add_summary(
        metric::LATENCY,
        labels,
        sum(&|counters| counters.latency_samples.get()),
        sum(&|counters| counters.latency_microseconds.get()),
    );
    families.add_traffic(metric::UPSTREAM_BYTES, labels, &upstream.traffic);
    if pool.check != Check::None {
        let read = |result: usize| {
            sum(&|counters| [&counters.checks_passed, &counters.checks_failed][result].get())
        };
        families.add_each(metric::CHECKS, labels, CHECK_RESULTS, read);
    }
    // Listeners of several protocols may share a pool, but `pool.protocol` names only one. So these
    // series also appear once they have counted something.
    if pool.protocol == Some(Protocol::Http) || sum(&|counters| counters.responses.total()) > 0 {
        families.add_each(metric::RESPONSES, labels, CLASSES, |class| {
            sum(&|counters| counters.responses.0[class].get())
        });
    }
    let answers = |code: usize| sum(&|counters| counters.answers.0[code].get());
    if pool.protocol == Some(Protocol::Dns)
        || (0..RcodeCounters::LABELS.len()).any(|code| answers(code) > 0)
    {
        families.add_each(metric::UPSTREAM_ANSWERS, labels, CODES, answers);
    }
    let kiss_codes = sum(&|counters| counters.kiss_codes.get());
    if pool.check == Check::Ntp || kiss_codes > 0 {
        families.add(metric::KISSES, labels, kiss_codes);
    }
    if let Some(sample) = upstream.clock().sample {
        families.add(metric::STRATUM, labels, sample.stratum.into());
        families.add_float(metric::OFFSET, labels, sample.offset);
    }
}

const CLASSES: Dimension = Dimension { label: "class", values: &StatusCounters::LABELS };

const CACHE_STATUSES: Dimension = Dimension { label: "status", values: &CacheStatus::ALL };

const LOOKUP_RESULTS: Dimension = Dimension { label: "result", values: &AnswerCache::RESULTS };

const SPAN_RESULTS: Dimension = Dimension { label: "result", values: &SpanResult::LABELS };
const TIERS: Dimension = Dimension { label: "tier", values: &["memory", "disk"] };

const CODES: Dimension = Dimension { label: "code", values: &RcodeCounters::LABELS };

const STATES: Dimension = Dimension { label: "state", values: &["up", "down", "draining"] };

const CHECK_RESULTS: Dimension = Dimension { label: "result", values: &["passed", "failed"] };
