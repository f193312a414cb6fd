//! The status document. `/status`, the library and `evenkeel status` all return it.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::{State, distribution::Distribution, events::in_largest_unit};
pub use super::{
    certificates::{CertificateState, CertificateStatus},
    events::{Reload, StateChange, UpstreamError},
};
use crate::{
    config::{self, Check, HostName, Protocol, UpstreamAddress},
    observe::DropReason,
    proxy::Listener,
    upstream::{Member, Pool},
};

/// The state of a server at one moment. The admin listener serves it as JSON at `/status`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The version of evenkeel.
    pub version: String,
    /// Whether the server is shutting down.
    pub draining: bool,
    /// The config in use.
    pub config: ConfigStatus,
    /// The listeners, in the order of the config.
    pub listeners: Vec<ListenerStatus>,
    /// The pools, sorted by name.
    pub pools: Vec<PoolStatus>,
    /// The certificates that are obtained by ACME.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub certificates: Vec<CertificateStatus>,
    /// The last ten reloads, oldest first.
    #[serde(default)]
    pub reloads: Vec<Reload>,
}

/// Which config is in use, and the error if a newer one was rejected.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ConfigStatus {
    /// How many configs have been applied. It increases once every worker serves the new one.
    pub generation: u64,
    /// The SHA-256 hash of the config's text, in hex.
    pub sha256: Option<String>,
    /// The SHA-256 hash of each file of an `upstreams_from`, by its path as the config gives it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub upstream_lists: BTreeMap<String, String>,
    /// Why the latest config was rejected. It is cleared when a config is applied, or when the
    /// source returns to the running one.
    pub error: Option<String>,
    /// The keys whose new values take effect only after a restart.
    pub needs_restart: Vec<String>,
}

/// The status of one listener. Its counts are kept across reloads.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ListenerStatus {
    /// The configured name, or a generated one if the config gives none.
    pub name: String,
    /// The protocol, spelled as in the config.
    pub protocol: String,
    /// The addresses that it listens on, separated by a comma and a space. Port 0 is replaced by
    /// the port that the kernel chose.
    pub listen: String,
    /// The pool for traffic that matches no route, or `None` if only its routes have pools.
    pub pool: Option<String>,
    /// The connections and UDP flows that are open now.
    pub active: u64,
    /// The total of requests, queries, flows or connections, depending on the protocol.
    pub total: u64,
    /// The total of dropped connections and datagrams, 5xx responses and SERVFAIL responses.
    pub errors: u64,
    /// Whether it forwards in the kernel. `None` if the config has no `fast_path`, or the listener
    /// has no UDP socket.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fast_path: Option<FastPathStatus>,
    #[serde(skip)]
    pub(crate) distribution: Distribution,
}

/// Whether a listener uses the fast path.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FastPathStatus {
    /// Whether its traffic may be forwarded in the kernel.
    pub active: bool,
    /// Why it stays on sockets, if it does.
    pub reason: Option<String>,
    /// The total of requests and replies that were forwarded in the kernel.
    pub datagrams: u64,
}

/// The status of one pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolStatus {
    /// The pool's name. A listener's inline `upstreams` form a pool with the listener's name.
    pub name: String,
    /// One entry for each address, and one for each host name that does not resolve.
    pub upstreams: Vec<UpstreamStatus>,
    #[serde(skip)]
    pub(crate) distribution: Distribution,
}

/// The status of one upstream (backend server) in one pool.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct UpstreamStatus {
    /// The address that is connected to. For a host name that does not resolve, the address as
    /// configured.
    pub address: String,
    /// The host name that resolved to the address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// Whether the upstream receives new traffic.
    pub state: UpstreamState,
    /// Why it is down or draining.
    pub reason: Option<String>,
    /// Whether its pool has active health checks, and it has passed at least one. An upstream that
    /// is up without that is only assumed to be healthy.
    #[serde(default)]
    pub has_passed_check: bool,
    /// How long it has been in that state. `None` for a name that does not resolve.
    pub seconds_in_state: Option<u64>,
    /// Its weight in load balancing.
    pub weight: u32,
    /// Whether it is a backup, which gets traffic only when no other upstream can.
    pub backup: bool,
    /// The priority from its SRV record. `None` if it has no such record, or the priority is zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u16>,
    /// The connections, requests and flows that it is handling now.
    pub active: u64,
    /// The total of connections, requests, queries and flows that were sent to it.
    pub total: u64,
    /// The failures seen by client traffic. Failed health checks are not included.
    pub failures: u64,
    /// Its NTP stratum, if its last health check was an NTP check that got a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stratum: Option<u8>,
    /// How far its clock was ahead of this host's at that check.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset_seconds: Option<f64>,
    /// Its last failure, which is kept after it has recovered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<UpstreamError>,
    /// Its last ten changes of state, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<StateChange>,
}

/// Whether an upstream receives new traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum UpstreamState {
    /// It is healthy, and receives traffic.
    Up,
    /// It is unhealthy, or waits for a mandatory first check. It receives traffic only as the
    /// pool's `last_resort`.
    Down,
    /// It finishes the traffic that it has, and receives no more.
    Draining,
}

impl Status {
    pub(super) fn of(state: &State) -> Self {
        // Read the generation first, so that the snapshot is at least as new as the generation
        // says.
        let config = state.config().clone();
        let reloads = state.reloads().0.iter().cloned().collect();
        let snapshot = state.snapshot.load();
        snapshot.count_fast_path_traffic();
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            draining: state.is_draining(),
            reloads,
            config,
            listeners: snapshot
                .listeners
                .iter()
                .map(|listener| ListenerStatus::of(listener))
                .collect(),
            pools: snapshot.pools.values().map(|pool| PoolStatus::of(pool)).collect(),
            certificates: snapshot
                .acme_certificates
                .iter()
                .map(|own| CertificateStatus::of(own))
                .collect(),
        }
    }

    /// Returns a summary such as "1 of 3 upstreams is down", and whether any upstream is down.
    pub(crate) fn headline(&self) -> (String, bool) {
        let upstreams = || self.pools.iter().flat_map(|pool| &pool.upstreams);
        let count = |state| upstreams().filter(|upstream| upstream.state == state).count();
        let all = upstreams().count();
        let down = count(UpstreamState::Down);
        let draining = count(UpstreamState::Draining);
        let (number, state) = if down > 0 {
            (down, UpstreamState::Down)
        } else if draining > 0 {
            (draining, UpstreamState::Draining)
        } else {
            (all, UpstreamState::Up)
        };
        let noun = if all == 1 { "upstream" } else { "upstreams" };
        let verb = if number == 1 { "is" } else { "are" };
        (format!("{number} of {all} {noun} {verb} {state}"), down > 0)
    }
}

impl ListenerStatus {
    fn of(listener: &Listener) -> Self {
        let Listener { name, config, counters, .. } = listener;
        Self {
            name: name.to_string(),
            protocol: config.protocol.to_string(),
            listen: config.listen.to_explicit_string(),
            pool: listener.router.default_pool.as_ref().map(|pool| pool.name().to_string()),
            active: counters
                .sum(|counters| counters.open_connections.get() + counters.open_flows.get()),
            total: counters.sum(|counters| match config.protocol {
                Protocol::Tcp => counters.connections.get(),
                Protocol::Udp => counters.flows.get(),
                Protocol::Dns | Protocol::Ntp => counters.queries.get(),
                Protocol::Http => counters.responses.total() + counters.abandoned.get(),
            }),
            errors: counters.sum(|counters| {
                // An unmatched reply is no error: when a resent query is answered twice, the later
                // answer is dropped.
                let reasons = DropReason::ALL
                    .into_iter()
                    .filter(|&(reason, ..)| reason != DropReason::UnmatchedReply);
                reasons.map(|(reason, ..)| counters.drops(reason).get()).sum::<u64>()
                    + counters.responses.errors()
                    + counters.answers.errors()
            }),
            distribution: Distribution::of_listener(listener),
            fast_path: listener.fast_path.as_ref().map(|outcome| FastPathStatus {
                active: outcome.is_ok(),
                reason: outcome.as_ref().err().map(ToString::to_string),
                datagrams: counters.sum(|counters| counters.fast_path_datagrams.get()),
            }),
        }
    }
}

impl PoolStatus {
    fn of(pool: &Pool) -> Self {
        let unresolved = pool
            .unresolved
            .iter()
            .map(|(config, reason)| UpstreamStatus::unresolved(config, reason));
        let upstreams = pool
            .distinct_members()
            .map(|member| UpstreamStatus::of(pool, member))
            .chain(unresolved);
        Self {
            name: pool.name().to_string(),
            upstreams: upstreams.collect(),
            distribution: Distribution::of_pool(pool),
        }
    }
}

impl UpstreamStatus {
    pub(super) fn of(pool: &Pool, member: &Member) -> Self {
        let Member { upstream, config, host, weight, priority, .. } = member;
        let (state, reason) = match (upstream.drain_source(), upstream.reason()) {
            (Some(source), None) => (UpstreamState::Draining, Some(source.reason().to_owned())),
            (Some(source), Some(fault)) => {
                (UpstreamState::Draining, Some(format!("{}; {fault}", source.reason())))
            }
            (None, Some(fault)) => (UpstreamState::Down, Some(fault)),
            (None, None) => (UpstreamState::Up, None),
        };
        let sample = upstream.clock().sample;
        let recent = upstream.history.recent();
        Self {
            address: upstream.address.to_string(),
            host: host.as_ref().map(HostName::as_str).map(str::to_owned),
            state,
            reason,
            has_passed_check: pool.check != Check::None
                && upstream.counters.sum(|counters| counters.checks_passed.get()) > 0,
            seconds_in_state: Some(upstream.time_in_state().as_secs()),
            weight: *weight,
            backup: config.backup,
            priority: Some(*priority).filter(|&priority| priority > 0),
            active: upstream.active().into(),
            total: upstream.counters.sum(|counters| counters.picks.get()),
            failures: upstream.counters.sum(|counters| counters.failures.get()),
            stratum: sample.map(|sample| sample.stratum),
            offset_seconds: sample.map(|sample| (sample.offset * 1e6).round() / 1e6),
            last_error: recent.last_error.map(UpstreamError::new),
            changes: recent.changes.into_iter().map(StateChange::new).collect(),
        }
    }

    /// Returns the status of an upstream whose host name does not resolve.
    pub(super) fn unresolved(config: &config::Upstream, reason: &str) -> Self {
        Self {
            address: config.address.to_string(),
            host: match &config.address {
                UpstreamAddress::Host(name, _) | UpstreamAddress::Srv(name) => {
                    Some(name.as_str().to_owned())
                }
                UpstreamAddress::Ip(_) | UpstreamAddress::Unix(_) => None,
            },
            state: UpstreamState::Down,
            reason: Some(reason.to_owned()),
            has_passed_check: false,
            seconds_in_state: None,
            weight: config.weight.get(),
            backup: config.backup,
            priority: None,
            active: 0,
            total: 0,
            failures: 0,
            stratum: None,
            offset_seconds: None,
            last_error: None,
            changes: Vec::new(),
        }
    }

    /// Returns the last error, unless `reason` says the same.
    pub(crate) fn distinct_error(&self) -> Option<&UpstreamError> {
        let error = self.last_error.as_ref()?;
        let is_repeated =
            self.reason.as_ref().is_some_and(|reason| reason.ends_with(&error.message));
        if is_repeated { None } else { Some(error) }
    }

    /// Returns `seconds_in_state` in the largest unit that fits, such as `3h`, or an empty string
    /// if it is `None`.
    pub(crate) fn age(&self) -> String {
        self.seconds_in_state.map(in_largest_unit).unwrap_or_default()
    }
}

impl fmt::Display for UpstreamState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Up => "up",
            Self::Down => "down",
            Self::Draining => "draining",
        })
    }
}
