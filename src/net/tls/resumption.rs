//! Session tickets and session IDs that hold on every worker and through every reload.
//!
//! A resumed session skips the check of the client's certificate. So each is bound to its listener's
//! address and rules for clients, and is worthless under any others.

use std::sync::{Arc, LazyLock};

use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::Ticketer,
    server::{ProducesTickets, ServerSessionMemoryCache, StoresServerSessions},
};

/// A digest of where, and under what rules, a session was made.
pub type Scope = [u8; 32];

pub fn enable(config: &mut ServerConfig, scope: Scope) -> Result<(), rustls::Error> {
    config.ticketer = Arc::new(Scoped(scope, TICKETS.clone()?));
    config.session_storage = Arc::new(Scoped(scope, SESSIONS.clone()));
    Ok(())
}

/// It changes its key every six hours.
static TICKETS: LazyLock<Result<Arc<dyn ProducesTickets>, rustls::Error>> =
    LazyLock::new(Ticketer::new);

/// Only for TLS 1.2 clients that take no tickets.
static SESSIONS: LazyLock<Arc<ServerSessionMemoryCache>> =
    LazyLock::new(|| ServerSessionMemoryCache::new(4096));

#[derive(Debug)]
struct Scoped<T>(Scope, T);

impl<T> Scoped<T> {
    fn mark(&self, bytes: &[u8]) -> Vec<u8> {
        [&self.0, bytes].concat()
    }
}

impl ProducesTickets for Scoped<Arc<dyn ProducesTickets>> {
    fn enabled(&self) -> bool {
        self.1.enabled()
    }

    fn lifetime(&self) -> u32 {
        self.1.lifetime()
    }

    fn encrypt(&self, plain: &[u8]) -> Option<Vec<u8>> {
        self.1.encrypt(&self.mark(plain))
    }

    fn decrypt(&self, cipher: &[u8]) -> Option<Vec<u8>> {
        self.1.decrypt(cipher)?.strip_prefix(&self.0).map(<[u8]>::to_vec)
    }
}

impl StoresServerSessions for Scoped<Arc<ServerSessionMemoryCache>> {
    fn put(&self, key: Vec<u8>, value: Vec<u8>) -> bool {
        self.1.put(self.mark(&key), value)
    }

    fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.1.get(&self.mark(key))
    }

    fn take(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.1.take(&self.mark(key))
    }

    fn can_cache(&self) -> bool {
        true
    }
}
