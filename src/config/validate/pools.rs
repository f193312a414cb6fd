//! Checks each `[pool.NAME]`, by itself and against the listeners that use it.

use std::collections::{HashMap, HashSet};

use super::Validator;
use crate::config::{
    HashOn, Health, KeyPath, Listener, Name, Pool, Protocol, ProxyProtocol, Retry, SourceAddress,
    Transport, Upstream, UpstreamAddress, UpstreamProtocol, enabled, problem::alternatives,
};

/// The protocols and transports of the listeners that use one pool, each listed once.
#[derive(Default)]
struct PoolUsers {
    protocols: Vec<Protocol>,
    transports: Vec<Transport>,
}

impl<'a> Validator<'a> {
    pub(super) fn pools(&mut self) {
        self.sticky_zones();
        let mut users = self.pool_users();
        for (name, pool) in &self.config.pools {
            let path = KeyPath::of("pool").key(name.as_str());
            let PoolUsers { protocols, transports } = users.remove(name).unwrap_or_default();
            if pool.address.is_some() {
                self.dynamic_pool(&path, pool, &transports);
            } else {
                self.static_pool(&path, pool, &transports);
            }
            for (key, template) in pool.templates() {
                self.template(&path.key(key), template, &protocols);
            }
            self.balancing(&path, pool, &protocols);
            self.close_on_down(&path, pool, &protocols);
            self.connection_settings(&path, pool, &transports);
            self.http_settings(&path, pool, &protocols);
            self.sticky(&path, pool);
            self.gateway_settings(&path, pool);
            self.dns_pool(&path, pool, &protocols);
            self.passive_health(&path.key("passive"), &pool.passive);
            let check_for = |protocol| pool.health.check(protocol);
            if let Some(check) =
                self.common_value(path.key("health"), "health.check", &protocols, check_for)
            {
                self.active_health(&path.key("health"), pool, check);
            }
        }
    }

    fn pool_users(&self) -> HashMap<&'a Name, PoolUsers> {
        let mut by_pool = HashMap::<_, PoolUsers>::new();
        for listener in &self.config.listeners {
            for pool in listener.named_pools() {
                let users = by_pool.entry(pool).or_default();
                if !users.protocols.contains(&listener.protocol) {
                    users.protocols.push(listener.protocol);
                }
                let settings = self.config.pools.get(pool);
                for transport in upstream_transports(listener, settings) {
                    if !users.transports.contains(transport) {
                        users.transports.push(*transport);
                    }
                }
            }
        }
        by_pool
    }

    /// Checks the `upstreams` of a pool or of a listener.
    pub(super) fn upstreams(
        &mut self,
        path: &KeyPath,
        upstreams: &[Upstream],
        transports: &[Transport],
    ) {
        if upstreams.is_empty() {
            self.reject(path.clone(), "expected at least one address in `upstreams`");
        }
        let mut seen = HashSet::new();
        for (index, Upstream { address, repeat, .. }) in upstreams.iter().enumerate() {
            if !seen.insert(address) && !repeat {
                let message = format!("{address} is listed twice; give it a `weight` instead");
                self.reject(path.index(index), message);
            }
            if address.is_unix() && transports.contains(&Transport::Udp) {
                self.reject(
                    path.index(index),
                    "a listener sends this pool datagrams, which cannot go to a Unix socket; \
                     use a host and a port",
                );
            }
        }
    }

    /// Checks a pool with `address`, whose upstream is computed for each request or connection.
    fn dynamic_pool(&mut self, path: &KeyPath, pool: &Pool, transports: &[Transport]) {
        if pool.allow.is_none() {
            self.reject(
                path.key("address"),
                "`address` needs `allow`: the networks that this pool may connect to",
            );
        }
        if !pool.upstreams.is_empty() {
            self.reject(path.key("address"), "a pool takes `upstreams` or `address`, not both");
        }
        if pool.upstreams_from.is_some() {
            self.reject(
                path.key("address"),
                "a pool takes `upstreams_from` or `address`, not both",
            );
        }
        if transports.contains(&Transport::Udp) {
            self.reject(
                path.key("address"),
                "a listener sends this pool datagrams, which cannot wait for a DNS lookup; \
                 use `upstreams` instead of `address`",
            );
        }
        if pool.health != Health::default() {
            self.reject(
                path.key("health"),
                "a pool with `address` has no fixed upstreams to check; remove `health`",
            );
        }
        if pool.sticky.is_some() {
            self.reject(
                path.key("sticky"),
                "session affinity needs fixed `upstreams`, not an `address`; remove `sticky`",
            );
        }
        if pool.same_port {
            self.reject(
                path.key("same_port"),
                "`same_port` does not apply to `address`; write `$listener_port` in the address",
            );
        }
    }

    /// Checks a pool with `upstreams`.
    fn static_pool(&mut self, path: &KeyPath, pool: &Pool, transports: &[Transport]) {
        let may_be_empty = pool.may_be_empty || pool.upstreams_from.is_some();
        if !(may_be_empty && pool.upstreams.is_empty()) {
            self.upstreams(&path.key("upstreams"), &pool.upstreams, transports);
        }
        if pool.allow.is_some() {
            self.reject(
                path.key("allow"),
                "a pool's `allow` needs `address`; to restrict clients, set `allow` on the listener",
            );
        }
        if pool.allow_ports.is_some() {
            self.reject(
                path.key("allow_ports"),
                "`allow_ports` needs `address`; remove it from a pool with `upstreams`",
            );
        }
        if pool.lookup_timeout.is_some() {
            self.reject(
                path.key("lookup_timeout"),
                "`lookup_timeout` needs `address`; remove it, since traffic never waits \
                 for the names in `upstreams`",
            );
        }
        if pool.may_loop && pool.health.check.is_none() {
            self.reject(
                path.key("may_loop"),
                "`may_loop` needs an explicit `health.check`, such as \"none\", \
                 because the default check could loop for ever",
            );
        }
    }

    fn balancing(&mut self, path: &KeyPath, pool: &Pool, protocols: &[Protocol]) {
        self.common_value(path.key("balance"), "balance", protocols, |protocol| {
            pool.balance(protocol)
        });
        let takes_key = pool.balance(None).takes_key();
        if takes_key && pool.hash_on.is_none() {
            self.reject(
                path.key("balance"),
                "balancing by hash needs `hash_on`, such as \"path\" or \"header:X-User\"",
            );
        }
        if !takes_key && pool.hash_on.is_some() {
            self.reject(path.key("hash_on"), "`hash_on` needs `balance = \"hash\"`");
        }
        if let Some(scope) = pool.hash_on.as_ref().map(HashOn::protocols)
            && let Some(other) = protocols.iter().find(|protocol| !scope.contains(protocol))
        {
            let message = format!(
                "this `hash_on` needs protocol {}, but a listener with protocol `{other}` uses \
                 this pool; hash on something else, or give that listener its own pool",
                alternatives(scope)
            );
            self.reject(path.key("hash_on"), message);
        }
    }

    fn connection_settings(&mut self, path: &KeyPath, pool: &Pool, transports: &[Transport]) {
        let gets_datagrams = transports.contains(&Transport::Udp);
        if gets_datagrams && pool.tls().is_some() {
            self.reject(
                path.key("tls"),
                "a listener sends this pool datagrams, which TLS cannot carry; \
                 remove `tls`, or give that listener its own pool",
            );
        }
        if gets_datagrams && pool.proxy_protocol == Some(ProxyProtocol::V1) {
            self.reject(
                path.key("proxy_protocol"),
                "a listener sends this pool datagrams, which need `proxy_protocol = \"v2\"`",
            );
        }
        if let Some(SourceAddress(source)) = pool.source_address {
            let is_other_family = |upstream: &Upstream| match upstream.address {
                UpstreamAddress::Ip(address) => address.is_ipv4() != source.is_ipv4(),
                _ => false,
            };
            if pool.upstreams.iter().any(is_other_family) {
                self.reject(
                    path.key("source_address"),
                    "`source_address` and an upstream are of different IP versions; \
                     make them all IPv4 or all IPv6",
                );
            }
        }
        self.upstream_tls(&path.key("tls"), pool.tls.as_ref(), pool);
    }

    fn gateway_settings(&mut self, path: &KeyPath, pool: &Pool) {
        if matches!(pool.protocol, Some(UpstreamProtocol::Uwsgi | UpstreamProtocol::Scgi))
            && enabled(pool.keep_alive.as_ref()).is_some()
        {
            self.reject(
                path.key("keep_alive"),
                "uwsgi and SCGI carry one request on each connection; remove `keep_alive`",
            );
        }
    }

    /// Rejects the keys that only HTTP uses, if listeners use the pool and none of them is `http`.
    fn http_settings(&mut self, path: &KeyPath, pool: &Pool, protocols: &[Protocol]) {
        if protocols.is_empty() || protocols.contains(&Protocol::Http) {
            return;
        }
        if pool.sticky.is_some() {
            self.reject(
                path.key("sticky"),
                "`sticky` needs an http listener; for other protocols, use `balance = \"client-ip\"`",
            );
        }
        if has_http_only_keys(&pool.retry) {
            self.reject(
                path.key("retry"),
                "`retry` needs an http listener; other protocols take only `retry.tries`",
            );
        }
        if pool.keep_alive.is_some() {
            self.reject(
                path.key("keep_alive"),
                "`keep_alive` needs an http listener; for TCP keepalive probes, use `tcp_keepalive`",
            );
        }
        if pool.passive.statuses.is_some() {
            self.reject(
                path.key("passive"),
                "`passive.statuses` needs an http listener, and none uses this pool; remove it",
            );
        }
    }

    /// Returns the value of a pool's `key`, whose default depends on the listener's protocol.
    ///
    /// Rejects the key and returns `None` if two of the pool's `protocols` give different values.
    fn common_value<T: PartialEq>(
        &mut self,
        path: KeyPath,
        key: &str,
        protocols: &[Protocol],
        value_for: impl Fn(Option<Protocol>) -> T,
    ) -> Option<T> {
        let first = value_for(protocols.first().copied());
        let Some(other) = protocols.iter().find(|&&other| value_for(Some(other)) != first) else {
            return Some(first);
        };
        let message = format!(
            "{} and {other} listeners share this pool but have different defaults; set `{key}`",
            protocols[0]
        );
        self.reject(path, message);
        None
    }
}

/// Returns the transports over which `listener` reaches the upstreams of `pool`.
fn upstream_transports(listener: &Listener, pool: Option<&Pool>) -> &'static [Transport] {
    // A pool with `address` needs a client's connection to resolve it for.
    let is_tcp_only = |pool: &Pool| pool.takes_dns_over_tcp_only() && pool.address.is_none();
    if listener.protocol == Protocol::Dns && pool.is_some_and(is_tcp_only) {
        &[Transport::Tcp]
    } else {
        listener.transports()
    }
}

/// Returns whether `retry` sets anything but `tries`, the one key that applies without HTTP.
pub(super) fn has_http_only_keys(retry: &Retry) -> bool {
    *retry != Retry { tries: retry.tries, ..Retry::default() }
}

pub(super) fn has_unix_upstream(pool: &Pool) -> bool {
    pool.upstreams.iter().any(|upstream| upstream.address.is_unix())
}
