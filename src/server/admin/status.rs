//! The document at `/status`.

use serde::Serialize;

use crate::{
    config::{self, UpstreamAddress},
    server::state::{ConfigStatus, State},
    upstream::{Member, Pool},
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
    pub pool: String,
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
}

impl Status {
    pub fn of(state: &State) -> Self {
        let snapshot = state.snapshot.load();
        let listeners = snapshot.listeners.iter().map(|listener| ListenerStatus {
            name: listener.name.to_string(),
            protocol: listener.config.protocol.to_string(),
            listen: listener.config.listen.socket_address().to_string(),
            pool: listener.pool.name().to_string(),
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
        let members = pool.members.iter().map(|Member { upstream, config }| {
            let reading = upstream.clock().reading;
            UpstreamStatus {
                stratum: reading.map(|reading| reading.stratum),
                offset_seconds: reading.map(|reading| (reading.offset * 1e6).round() / 1e6),
                ..UpstreamStatus::new(upstream.address.to_string(), config, upstream.reason())
            }
        });
        let unresolved = pool.unresolved.iter().map(|(config, reason)| {
            UpstreamStatus::new(config.address.to_string(), config, Some(reason.clone()))
        });
        let upstreams = members.chain(unresolved);
        Self { name: pool.name().to_string(), upstreams: upstreams.collect() }
    }
}

impl UpstreamStatus {
    fn new(address: String, config: &config::Upstream, reason: Option<String>) -> Self {
        Self {
            address,
            host: match &config.address {
                UpstreamAddress::Host(name, _) => Some(name.as_str().to_owned()),
                UpstreamAddress::Ip(_) => None,
            },
            state: if reason.is_some() { Condition::Down } else { Condition::Up },
            reason,
            weight: config.weight.get(),
            backup: config.backup,
            stratum: None,
            offset_seconds: None,
        }
    }
}
