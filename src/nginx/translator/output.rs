//! The config that a translation has built so far.

use crate::{
    config::{
        AcmeIssuer, CacheZone, Config, KeyPath, Limit, Listener, Map, Name, Pool, VariableName,
    },
    nginx::{
        diagnostic::Span,
        origin::{Located, Origins},
    },
};

#[derive(Default)]
pub struct Output {
    pub config: Config,
    pub origins: Origins,
}

impl Output {
    /// Returns the path that the next listener will have.
    pub fn next_listener_path(&self) -> KeyPath {
        KeyPath::of("listener").index(self.config.listeners.len())
    }

    pub fn add_listener(&mut self, listener: Located<Listener>) {
        self.origins.insert(self.next_listener_path(), listener.origin);
        self.config.listeners.push(listener.value);
    }

    pub fn add_pool(&mut self, name: Name, pool: Located<Pool>) {
        self.origins.insert(KeyPath::of("pool").key(name.as_str()), pool.origin);
        self.config.pools.insert(name, pool.value);
    }

    pub fn add_variable(&mut self, name: VariableName, map: Map, span: Span) {
        self.origins.insert(KeyPath::of("variable").key(name.as_str()), span.into());
        self.config.variables.insert(name, map.into());
    }

    /// Adds an issuer, and returns whether its name is new.
    pub fn add_acme_issuer(&mut self, name: Name, issuer: AcmeIssuer, span: Span) -> bool {
        self.origins.insert(KeyPath::of("acme").key(name.as_str()), span.into());
        self.config.acme_issuers.insert(name, issuer).is_none()
    }

    /// Adds a cache. If one of that name exists already, it is kept.
    pub fn add_cache(&mut self, name: Name, zone: CacheZone, span: Span) {
        if !self.config.caches.contains_key(&name) {
            self.origins.insert(KeyPath::of("cache").key(name.as_str()), span.into());
            self.config.caches.insert(name, zone);
        }
    }

    /// Adds a limit. If one of that name exists already, it is kept.
    pub fn add_limit(&mut self, name: Name, limit: Limit, span: Span) {
        if !self.config.limits.contains_key(&name) {
            self.origins.insert(KeyPath::of("limit").key(name.as_str()), span.into());
            self.config.limits.insert(name, limit);
        }
    }
}
