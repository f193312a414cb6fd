//! The rules for a listener's routes.

use std::collections::HashSet;

use super::Validator;
use crate::config::{KeyPath, Listener, Protocol, Route};

impl Validator<'_> {
    pub(super) fn routes(&mut self, path: &KeyPath, listener: &Listener) {
        let mut seen = HashSet::new();
        for (index, route) in listener.routes.iter().enumerate() {
            let path = path.index(index);
            self.pool_exists(path.key("pool"), &route.pool);
            self.route_keys(&path, route, listener);
            if !route
                .hosts()
                .all(|host| seen.insert((host, route.segments(), route.exact, &route.alpn)))
            {
                self.refuse(path, "another route of this listener matches just the same");
            }
        }
    }

    fn route_keys(&mut self, path: &KeyPath, route: &Route, listener: &Listener) {
        let is_http = listener.protocol == Protocol::Http;
        let never_agreed =
            route.alpn.as_ref().zip(listener.tls.as_ref()).is_some_and(|(name, tls)| {
                !tls.alpn.as_ref().is_some_and(|offered| offered.contains(name))
            });
        self.refuse_keys(
            path,
            [
                (route.hosts().next().is_none(), "host", "expected at least one host"),
                (route.path.is_some() && !is_http, "path", "`path` needs protocol `http`"),
                (route.exact && route.path.is_none(), "exact", "`exact` needs `path`"),
                (route.alpn.is_some() && is_http, "alpn", "`alpn` needs protocol `tcp`"),
                (
                    never_agreed && !is_http,
                    "alpn",
                    "the listener ends TLS, so this has to be in its `tls.alpn` too",
                ),
            ],
        );
    }
}
