//! The document at `/status`.

use serde::Serialize;

use crate::{
    config::{self, HostName, UpstreamAddress},
    server::state::{ConfigStatus, State},
    upstream::{Member, Pool, Upstream},
};

#[derive(Serialize)]
pub struct Status {
    pub version: &'static str,
    pub draining: bool,
    pub config: ConfigStatus,
    pub listeners: Vec<ListenerStatus>,
    pub pools: Vec<PoolStatus>,
}

#[derive(Serialize)]
pub struct ListenerStatus {
    pub name: String,
    pub protocol: String,
    pub listen: String,
    /// `None` for a listener that has only routes.
    pub pool: Option<String>,
}

#[derive(Serialize)]
pub struct PoolStatus {
    pub name: String,
    pub upstreams: Vec<UpstreamStatus>,
}

#[derive(Serialize)]
pub struct UpstreamStatus {
    pub address: String,
    /// The host name that the address was found under.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    pub state: Condition,
    pub reason: Option<String>,
    pub weight: u32,
    pub backup: bool,
    /// From an SRV record, unless it is zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<u16>,
    pub active: u32,
    /// These two are there if its last check was an NTP check that read a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stratum: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset_seconds: Option<f64>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    Up,
    Down,
    Draining,
}

impl Status {
    pub fn of(state: &State) -> Self {
        let snapshot = state.snapshot.load();
        let listeners = snapshot.listeners.iter().map(|listener| ListenerStatus {
            name: listener.name.to_string(),
            protocol: listener.config.protocol.to_string(),
            listen: listener.config.listen.in_full(),
            pool: listener.own_pool().map(|pool| pool.name().to_string()),
        });
        Self {
            version: env!("CARGO_PKG_VERSION"),
            draining: state.draining.get(),
            config: state.config.borrow().clone(),
            listeners: listeners.collect(),
            pools: snapshot.pools.values().map(|pool| PoolStatus::of(pool)).collect(),
        }
    }
}

impl PoolStatus {
    fn of(pool: &Pool) -> Self {
        let unresolved = pool
            .unresolved
            .iter()
            .map(|(config, reason)| UpstreamStatus::unresolved(config, reason));
        let upstreams = pool.members.iter().map(UpstreamStatus::of).chain(unresolved);
        Self { name: pool.name().to_string(), upstreams: upstreams.collect() }
    }
}

impl UpstreamStatus {
    fn of(Member { upstream, config, host, weight, priority, .. }: &Member) -> Self {
        let (state, reason) = match upstream.reason() {
            _ if upstream.is_draining() => {
                (Condition::Draining, Some(Upstream::DRAIN_REASON.to_owned()))
            }
            Some(reason) => (Condition::Down, Some(reason)),
            None => (Condition::Up, None),
        };
        let reading = upstream.clock().reading;
        Self {
            address: upstream.address.to_string(),
            host: host.as_ref().map(HostName::as_str).map(str::to_owned),
            state,
            reason,
            weight: *weight,
            backup: config.backup,
            priority: Some(*priority).filter(|&priority| priority > 0),
            active: upstream.active(),
            stratum: reading.map(|reading| reading.stratum),
            offset_seconds: reading.map(|reading| (reading.offset * 1e6).round() / 1e6),
        }
    }

    fn unresolved(config: &config::Upstream, reason: &str) -> Self {
        Self {
            address: config.address.to_string(),
            host: match &config.address {
                UpstreamAddress::Host(name, _) | UpstreamAddress::Srv(name) => {
                    Some(name.as_str().to_owned())
                }
                UpstreamAddress::Ip(_) | UpstreamAddress::Unix(_) => None,
            },
            state: Condition::Down,
            reason: Some(reason.to_owned()),
            weight: config.weight.get(),
            backup: config.backup,
            priority: None,
            active: 0,
            stratum: None,
            offset_seconds: None,
        }
    }
}
