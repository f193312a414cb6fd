//! Checks that each pool with `transparent` can give every client's traffic that client's address.

use std::collections::HashSet;

use super::{Validator, pools::has_unix_upstream};
use crate::config::{KeyPath, Listener, Name, Protocol};

impl Validator<'_> {
    pub(super) fn transparent_pools(&mut self) {
        let config = self.config;
        if config.transparent_pool().is_none() {
            return;
        }
        for (name, pool) in config.pools.iter().filter(|(_, pool)| pool.transparent) {
            if pool.source_address.is_some() {
                self.reject(
                    path_of(name),
                    "a pool takes `source_address` or `transparent`, not both",
                );
            }
            if has_unix_upstream(pool) {
                self.reject(
                    path_of(name),
                    "`transparent` cannot give a source address to an upstream that is a Unix \
                     socket; use the PROXY protocol instead",
                );
            }
        }
        for (listener_name, listener) in config.named_listeners() {
            let Some(obstacle) = obstacle(listener) else { continue };
            let mut seen = HashSet::new();
            for name in listener.named_pools().filter(|&name| seen.insert(name)) {
                if config.pools.get(name).is_some_and(|pool| pool.transparent) {
                    let message = format!(
                        "`transparent` cannot work for the listener `{listener_name}`: {obstacle}"
                    );
                    self.reject(path_of(name), message);
                }
            }
        }
    }
}

/// Returns why the traffic of `listener` cannot leave from its clients' addresses, and what to do.
fn obstacle(listener: &Listener) -> Option<&'static str> {
    match listener.protocol {
        Protocol::Http => Some(
            "HTTP clients share kept upstream connections; use X-Forwarded-For, the PROXY protocol \
             or a tcp listener",
        ),
        Protocol::Dns | Protocol::Ntp => Some(
            "DNS and NTP clients share upstream sockets; use the PROXY protocol, or a udp or tcp \
             listener",
        ),
        Protocol::Udp if listener.is_one_way() => Some(
            "one-way clients share upstream sockets; remove `replies = 0` (in an nginx.conf, \
             `proxy_responses 0`), so that each client gets a flow",
        ),
        Protocol::Tcp if listener.listen.has_unix_socket() => {
            Some("the clients of a Unix socket have no IP address; give that socket another pool")
        }
        Protocol::Tcp | Protocol::Udp => None,
    }
}

fn path_of(pool: &Name) -> KeyPath {
    KeyPath::of("pool").key(pool.as_str()).key("transparent")
}
