//! Checks the routes of dns listeners, fixed answers, DNS over HTTPS, and the DNS keys of pools.

use std::collections::HashSet;

use super::Validator;
use crate::config::{
    DnsTransport, DomainName, FixedAnswer, KeyPath, Listener, ListenerName, Name, Pool, Protocol,
    Route, Rules, Transport, Zone,
};

impl Validator<'_> {
    pub(super) fn dns_routes(&mut self, path: &KeyPath, listener: &Listener) {
        if listener.protocol != Protocol::Dns {
            return;
        }
        let root = [Zone(DomainName::default())];
        let mut taken = HashSet::new();
        for (index, route) in listener.routes.iter().enumerate() {
            let path = path.key("route").index(index);
            self.dns_route(&path, route);
            self.dns_pool_reference(&path, &route.rules, listener);
            if route.has_conditions() {
                continue;
            }
            let zones = match (&route.zone, &route.zones_from) {
                (Some(zones), _) => &zones[..],
                (None, Some(_)) => &[],
                (None, None) => &root,
            };
            if let Some(Zone(zone)) = zones.iter().find(|&zone| taken.contains(zone)) {
                let message = format!(
                    "an earlier route takes every query for the zone `{zone}`; \
                     remove the zone from one of the two"
                );
                self.reject(path.key("zone"), message);
            }
            taken.extend(zones);
        }
        self.dns_pool_reference(path, &listener.rules, listener);
    }

    fn dns_route(&mut self, path: &KeyPath, route: &Route) {
        if route.zone.as_ref().is_some_and(|zones| zones.is_empty()) {
            let message = "expected at least one zone; to match any name, remove `zone`";
            self.reject(path.key("zone"), message);
        }
        if route.query_type.as_ref().is_some_and(|types| types.is_empty()) {
            let message = "expected at least one type; to match any type, remove `query_type`";
            self.reject(path.key("query_type"), message);
        }
        for (key, is_set) in [
            ("connect_timeout", route.rules.connect_timeout.is_some()),
            ("response_timeout", route.rules.response_timeout.is_some()),
        ] {
            if is_set {
                let message = format!(
                    "with protocol `dns`, `{key}` can only be set on the listener; move it there"
                );
                self.reject(path.key(key), message);
            }
        }
        if self.pool_of(&route.rules).is_some_and(|pool| pool.address.is_some()) {
            self.reject(
                path.key("pool"),
                "a route of a dns listener needs a pool with `upstreams`, and this one has `address`",
            );
        }
    }

    /// Checks that the pool of `rules` can take the listener's UDP clients.
    fn dns_pool_reference(&mut self, path: &KeyPath, rules: &Rules, listener: &Listener) {
        let Some(pool) = self.pool_of(rules) else { return };
        if listener.transports().contains(&Transport::Udp)
            && pool.takes_dns_over_tcp_only()
            && pool.proxy_protocol.is_some()
        {
            self.reject(
                path.key("pool"),
                "this pool takes the queries of all UDP clients on shared connections, which \
                 cannot carry each client's PROXY header; use `client_subnet` instead of \
                 `proxy_protocol`",
            );
        }
    }

    /// Checks `answer` and `dns`.
    pub(super) fn dns_actions(&mut self, path: &KeyPath, rules: &Rules) {
        if let Some(answers) = &rules.answer {
            let is_code = matches!(answers[..], [FixedAnswer::Code(_)]);
            let are_addresses = answers.iter().all(|answer| answer.address().is_some());
            let max = FixedAnswer::MAX_ADDRESSES;
            if !(is_code || are_addresses && (1..=max).contains(&answers.len())) {
                let message = format!("expected one response code, or 1 to {max} IP addresses");
                self.reject(path.key("answer"), message);
            }
        }
        let Some(ListenerName(name)) = &rules.dns else { return };
        if !self.has_dns_listener(name) {
            let message = format!(
                "no listener with protocol `dns` is named `{name}`; set that `name` on a dns listener"
            );
            self.reject(path.key("dns"), message);
        }
        if rules.php.is_some() || rules.try_files.is_some() {
            let message = "`dns` answers every request itself; remove `php` and `try_files`";
            self.reject(path.key("dns"), message);
        }
    }

    /// `protocols` are those of the listeners that use the pool.
    pub(super) fn dns_pool(&mut self, path: &KeyPath, pool: &Pool, protocols: &[Protocol]) {
        let is_unused_by_dns = !protocols.is_empty() && !protocols.contains(&Protocol::Dns);
        for (key, is_set) in [
            ("transport", pool.transport.is_some()),
            ("client_subnet", pool.client_subnet.is_some()),
        ] {
            if is_set && is_unused_by_dns {
                let message =
                    format!("`{key}` needs a dns listener, and none uses this pool; remove it");
                self.reject(path.key(key), message);
            }
        }
        if pool.transport == Some(DnsTransport::Same) && pool.tls().is_some() {
            self.reject(
                path.key("transport"),
                "with `tls`, every query goes over TLS; remove `transport`",
            );
        }
    }

    fn has_dns_listener(&self, name: &Name) -> bool {
        let mut listeners = self.config.named_listeners();
        listeners.any(|(other, listener)| other == *name && listener.protocol == Protocol::Dns)
    }

    fn pool_of(&self, rules: &Rules) -> Option<&Pool> {
        self.config.pools.get(rules.pool.as_ref()?)
    }
}
