//! Checks what each site and route matches, and that no two of them match the same traffic.

use std::collections::HashSet;

use super::{
    Validator,
    key_scope::{ROUTE_KEYS, out_of_scope},
};
use crate::config::{AlpnName, KeyPath, Listener, PathMatch, Protocol, Route, RoutePath};

impl Validator<'_> {
    pub(super) fn sites(&mut self, path: &KeyPath, listener: &Listener) {
        // Holds pairs of a local address and a host. The default site has `None` for its host.
        let mut seen = HashSet::new();
        for (index, site) in listener.sites.iter().enumerate() {
            let path = path.key("site").index(index);
            if listener.protocol != Protocol::Http && (site.has_http_keys() || site.tls.is_none()) {
                let message = format!(
                    "a site of a `{}` listener only chooses TLS settings, so it needs `tls`, \
                     and takes only `host`, `default` and `address` beside it; for rules, use a route",
                    listener.protocol
                );
                self.reject(path.clone(), message);
            }
            for host in site.host.iter() {
                if !seen.insert((site.address, Some(host.to_string()))) {
                    let message = format!(
                        "another site of this listener is for `{host}`; \
                         remove that host from one of them"
                    );
                    self.reject(path.key("host"), message);
                    break;
                }
            }
            if site.is_default() && !seen.insert((site.address, None)) {
                self.reject(
                    path,
                    "another site of this listener is the default; \
                     give this one a `host`, and no `default = true`",
                );
            }
        }
    }

    /// Checks the routes that are directly inside the listener, site or route at `path`.
    #[expect(clippy::mutable_key_type, reason = "a pattern is hashed and compared by its text")]
    pub(super) fn routes(&mut self, path: &KeyPath, routes: &[Route], listener: &Listener) {
        let mut matches = HashSet::new();
        let mut names = HashSet::new();
        for (index, route) in routes.iter().enumerate() {
            let path = path.key("route").index(index);
            self.route_protocol(&path, route, listener);
            self.route_match(&path, route, listener.protocol);
            if let Some(stray) = route.routes.iter().position(|inner| !can_nest(route, inner)) {
                self.reject(
                    path.key("route").index(stray),
                    "no request can match both this route and the one that contains it; \
                     a nested route's path is not relative, so write its whole path",
                );
            }
            if let Some(name) = &route.name {
                if !names.insert(name) {
                    let message =
                        format!("another route is named `{name}`; give each its own `name`");
                    self.reject(path, message);
                }
            } else if !route.has_conditions() && listener.protocol != Protocol::Dns {
                let is_unique = route
                    .hosts()
                    .all(|host| matches.insert((host, route.path_match(), &route.alpn)));
                if !is_unique {
                    self.reject(
                        path,
                        "another route of this listener matches exactly the same traffic; \
                         merge the two, or change what one of them matches",
                    );
                }
            }
        }
    }

    /// Checks that a route's keys fit its listener.
    fn route_protocol(&mut self, path: &KeyPath, route: &Route, listener: &Listener) {
        let protocol = listener.protocol;
        for key in out_of_scope(ROUTE_KEYS, route, protocol) {
            if key.name == "proxy_protocol_trusted" && protocol == Protocol::Http {
                self.reject(
                    path.key(key.name),
                    "in a route, `proxy_protocol_trusted` needs protocol `tcp`; \
                     for http, use `real_ip`",
                );
            } else {
                self.reject_for_protocol(path, key.name, key.scope, protocol);
            }
        }
        if protocol == Protocol::Tcp
            && let Some(name) = &route.alpn
            && listener.tls.is_some()
            && !offers_alpn(listener, name)
        {
            self.reject(
                path.key("alpn"),
                "the listener terminates TLS and does not offer this protocol; \
                 add it to the listener's `tls.alpn`",
            );
        }
    }

    /// Checks that the keys which say what a route matches agree with each other.
    fn route_match(&mut self, path: &KeyPath, route: &Route, protocol: Protocol) {
        if route.hosts().next().is_none() {
            self.reject(
                path.key("host"),
                "expected at least one host; to match any host, remove `host`",
            );
        }
        let path_keys = [route.path.is_some(), route.prefix.is_some(), route.regex.is_some()];
        let path_key_count = path_keys.into_iter().filter(|&is_set| is_set).count();
        if path_key_count > 1 {
            let key = if route.regex.is_some() { "regex" } else { "prefix" };
            self.reject(path.key(key), "a route takes just one of `path`, `prefix` and `regex`");
        }
        if route.path.as_ref().is_some_and(RoutePath::ends_in_dots) {
            self.reject(path.key("path"), RoutePath::EXPECTED);
        }
        // On another protocol, `exact` and `final` have been refused already.
        if protocol == Protocol::Http && route.path.is_none() && route.prefix.is_none() {
            if route.exact {
                self.reject(path.key("exact"), "`exact` needs `path`");
            }
            if route.r#final {
                self.reject(path.key("final"), "`final` needs `path` or `prefix`");
            }
        }
        if route.methods.as_ref().is_some_and(|methods| methods.is_empty()) {
            self.reject(
                path.key("methods"),
                "expected at least one method; to match any method, remove `methods`",
            );
        }
        let matches_something = path_key_count > 0
            || route.host.is_some()
            || route.has_conditions()
            || !route.routes.is_empty();
        if route.name.is_some() && matches_something {
            self.reject(
                path.key("name"),
                "a route with a `name` is reached only by that name, so it takes no host, path, \
                 condition or nested route; remove those, or remove `name`",
            );
        }
    }
}

/// Returns whether some path could match both routes. A regex is assumed to match anything.
fn can_nest(outer: &Route, inner: &Route) -> bool {
    let literal_path = |route: &Route| match route.path_match() {
        PathMatch::Exact(path) | PathMatch::SegmentPrefix(path) | PathMatch::Prefix(path) => path,
        PathMatch::Regex(_) => Vec::new(),
    };
    let outer = literal_path(outer);
    let inner = literal_path(inner);
    inner.starts_with(&outer) || outer.starts_with(&inner)
}

/// Returns whether the `tls` of the listener, or of one of its sites, has this ALPN protocol.
fn offers_alpn(listener: &Listener, name: &AlpnName) -> bool {
    let of_sites = listener.sites.iter().filter_map(|site| site.tls.as_deref());
    listener.tls.iter().chain(of_sites).any(|tls| tls.alpn.iter().flatten().any(|own| own == name))
}
