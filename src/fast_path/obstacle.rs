//! Decides whether the program can keep every promise that a listener's settings make.

use std::sync::Arc;

use super::{
    host::{self, IpVersion, is_routable},
    layout::{MAX_UPSTREAMS, Protocol},
    listener::ListenerInputs,
};
use crate::{
    config::{self, Balance, Spread, enabled},
    upstream::Pool,
};

/// Why a listener stays on sockets. Each message follows "it stays on sockets, because".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("{0}")]
    NotStarted(Arc<str>),
    #[error("it has routes, rules or an access log, which run in user space")]
    Rules,
    #[error("`evenkeel tail` is watching its traffic")]
    Tailed,
    #[error("it has {0}, which works only in user space")]
    ListenerSetting(&'static str),
    #[error("its pool has {0}, which works only in user space")]
    PoolSetting(&'static str),
    #[error("its pool balances by a method other than `round-robin` and `client-ip`")]
    Balance,
    #[error("its pool has more than {MAX_UPSTREAMS} upstreams")]
    LargePool,
    #[error("its pool has both IPv4 and IPv6 upstreams")]
    MixedPool,
    #[error("its pool has an upstream on loopback, or on a link-local IPv6 address")]
    LocalUpstream,
    #[error("the kernel refuses to look up routes; set the sysctl {} to 1, and reload", .0.sysctl())]
    NoRouteLookups(IpVersion),
    #[error("the fast path's map for {0} is full")]
    MapFull(&'static str),
}

/// Fails with the first obstacle that the listener has.
pub fn check(protocol: Protocol, inputs: &ListenerInputs<'_>) -> Result<(), Obstacle> {
    if inputs.is_tailed {
        return Err(Obstacle::Tailed);
    }
    if inputs.has_rules {
        return Err(Obstacle::Rules);
    }
    if let Some(setting) = listener_setting(inputs.config) {
        return Err(Obstacle::ListenerSetting(setting));
    }
    if let Some(setting) = pool_setting(&inputs.pool.config) {
        return Err(Obstacle::PoolSetting(setting));
    }
    let members = inputs.pool.members.iter();
    let ips: Vec<_> =
        members.filter_map(|member| Some(member.upstream.address.ip()?.ip())).collect();
    let has_version = |&version: &IpVersion| ips.iter().any(|&ip| IpVersion::of(ip) == version);
    let versions: Vec<_> = [IpVersion::V4, IpVersion::V6].into_iter().filter(has_version).collect();
    // User space picks the upstream of a flow, so any pool will do for flows.
    if protocol != Protocol::Udp {
        check_balancing(inputs.pool)?;
        if versions.len() > 1 {
            return Err(Obstacle::MixedPool);
        }
    }
    if !ips.into_iter().all(is_routable) {
        return Err(Obstacle::LocalUpstream);
    }
    match versions.into_iter().find(|&version| !host::enable_route_lookups(version)) {
        Some(version) => Err(Obstacle::NoRouteLookups(version)),
        None => Ok(()),
    }
}

fn listener_setting(listener: &config::Listener) -> Option<&'static str> {
    first_set([
        (listener.proxy_protocol_from.is_some(), "`proxy_protocol_from`"),
        (listener.replies.is_some(), "`replies`"),
        (listener.requests.is_some(), "`requests`"),
        (listener.spread == Some(Spread::Packet), "`spread = \"packet\"`"),
        (listener.answer_cache().is_some(), "`answer_cache`"),
        (listener.track_busiest == Some(true), "`track_busiest`"),
    ])
}

fn pool_setting(pool: &config::Pool) -> Option<&'static str> {
    first_set([
        (pool.proxy_protocol.is_some(), "`proxy_protocol`"),
        (pool.transparent, "`transparent`"),
        (pool.same_port, "`same_port`"),
        (pool.address.is_some(), "`address`"),
        (pool.takes_dns_over_tcp_only(), "TCP or TLS as its transport"),
        (enabled(pool.client_subnet.as_ref()).is_some(), "`client_subnet`"),
    ])
}

/// Checks that the pool's picks can be computed in advance.
fn check_balancing(pool: &Pool) -> Result<(), Obstacle> {
    if !matches!(pool.config.balance(pool.protocol), Balance::RoundRobin | Balance::ClientIp) {
        return Err(Obstacle::Balance);
    }
    let has_max_conns = pool.members.iter().any(|member| member.config.max_conns.is_some());
    let settings =
        [(pool.config.slow_start.is_some(), "`slow_start`"), (has_max_conns, "`max_conns`")];
    if let Some(setting) = first_set(settings) {
        return Err(Obstacle::PoolSetting(setting));
    }
    if pool.members.len() > MAX_UPSTREAMS {
        return Err(Obstacle::LargePool);
    }
    Ok(())
}

fn first_set<const N: usize>(settings: [(bool, &'static str); N]) -> Option<&'static str> {
    settings.into_iter().find_map(|(is_set, name)| is_set.then_some(name))
}
