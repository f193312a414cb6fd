//! Checks each `[[listener]]`: its name, where its traffic goes, and that its keys fit its
//! protocol.

use std::collections::HashMap;

use super::{
    Validator,
    key_scope::{LISTENER_KEYS, out_of_scope},
};
use crate::config::{ForwardingHeaders, KeyPath, Listener, Name, Protocol, Spread, Transport};

impl Validator<'_> {
    pub(super) fn listeners(&mut self) {
        if self.config.listeners.is_empty() {
            self.reject(KeyPath::default(), "there is no listener; add a `[[listener]]` table");
        }
        let local_upstreams = self.local_upstreams();
        let mut by_name = HashMap::new();
        for (index, (name, listener)) in self.config.named_listeners().enumerate() {
            let path = KeyPath::of("listener").index(index);
            // Two generated names are equal only if the addresses are, which has its own message.
            let other = by_name.insert(name.clone(), listener);
            if other.is_some_and(|other| other.name.is_some() || listener.name.is_some()) {
                let message =
                    format!("another listener is named `{name}`; give each its own `name`");
                self.reject(path.key("name"), message);
            }
            self.pool_or_upstreams(&path, &name, listener);
            for key in out_of_scope(LISTENER_KEYS, listener, listener.protocol) {
                self.reject_for_protocol(&path, key.name, key.scope, listener.protocol);
            }
            self.datagram_settings(&path, listener);
            self.stream_settings(&path, listener);
            self.tls_blocks(&path, listener);
            self.http3(&path, listener);
            self.rule_blocks(&path, listener);
            self.dns_routes(&path, listener);
            self.no_loop(&path, listener, &local_upstreams);
        }
    }

    /// Checks that the listener's traffic has somewhere to go, and that its `upstreams` are used.
    fn pool_or_upstreams(&mut self, path: &KeyPath, name: &Name, listener: &Listener) {
        let rules = &listener.rules;
        let Some(upstreams) = &listener.upstreams else {
            let has_destination = rules.has_action()
                || !listener.routes.is_empty()
                || (!listener.sites.is_empty() && listener.protocol == Protocol::Http)
                || !rules.steps().is_empty();
            if !has_destination {
                self.reject(path.clone(), "a listener needs `pool` or `upstreams`");
            }
            return;
        };
        if rules.pool.is_some() {
            self.reject(path.key("pool"), "a listener takes `pool` or `upstreams`, not both");
        } else if rules.has_action() && rules.pool_by.is_none() {
            self.reject(
                path.key("upstreams"),
                "these upstreams would get no traffic, because the listener also has `split`, \
                 `respond`, `redirect` or `files`; remove one of the two, or move it into a route",
            );
        } else {
            if self.config.pools.contains_key(name) {
                let message = format!(
                    "these upstreams form a pool with the listener's name, `{name}`, \
                     and another pool has that name; rename the listener or that pool"
                );
                self.reject(path.key("upstreams"), message);
            }
            self.upstreams(&path.key("upstreams"), upstreams, listener.transports());
        }
    }

    fn stream_settings(&mut self, path: &KeyPath, listener: &Listener) {
        if listener.listen.has_unix_socket() && listener.transports().contains(&Transport::Udp) {
            self.reject(
                path.key("listen"),
                "a listener on a Unix socket cannot receive datagrams; \
                 it needs protocol `tcp` or `http`, or `dns` with `tls`",
            );
        }
        if listener.forwarding_headers == Some(ForwardingHeaders::Pass)
            && listener.trusted_proxies.is_some()
        {
            self.reject(
                path.key("trusted_proxies"),
                "`trusted_proxies` has no effect with `forwarding_headers = \"pass\"`, \
                 which keeps every client's headers; remove one of the two",
            );
        }
        if listener.proxy_protocol_trusted.is_some() && listener.proxy_protocol_from.is_none() {
            self.reject(
                path.key("proxy_protocol_trusted"),
                "`proxy_protocol_trusted` needs `proxy_protocol_from`: \
                 the peers that send a PROXY header",
            );
        }
    }

    fn datagram_settings(&mut self, path: &KeyPath, listener: &Listener) {
        let expects_replies = listener.replies.is_some() && !listener.is_one_way();
        if listener.protocol == Protocol::Udp
            && listener.rules.response_timeout.is_some()
            && !expects_replies
        {
            self.reject(
                path.key("response_timeout"),
                "`response_timeout` needs `replies` of 1 or more",
            );
        }
        for (key, needs_flows) in [
            ("spread", listener.spread == Some(Spread::Flow)),
            ("requests", listener.requests.is_some()),
        ] {
            if needs_flows && listener.is_one_way() {
                let message = format!(
                    "one-way traffic has no flows, so remove `{key}` or `replies = 0`; \
                     to keep each client on one upstream, give the pool `balance = \"client-ip\"`"
                );
                self.reject(path.key(key), message);
            }
        }
    }
}
