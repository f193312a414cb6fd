//! Translates TLS session resumption: `ssl_session_tickets`, `ssl_session_ticket_key`,
//! `ssl_session_cache` and `ssl_session_timeout`.

use crate::{
    config::{Bounded, ConfigDuration, ListenerTls},
    nginx::{scope::Scope, translator::Translator, values::parse_size},
};

impl Translator {
    /// Adds the resumption settings of `server`. As in nginx, it only decides whether there are
    /// tickets. The cache, the keys and the timeout are those of the `default` server.
    pub(super) fn session_resumption(
        &self,
        server: &Scope<'_>,
        default: &Scope<'_>,
        tls: &mut ListenerTls,
    ) {
        if server.is_off("ssl_session_tickets") {
            tls.session_tickets = Some(false);
        }
        let keys = default.all("ssl_session_ticket_key");
        if !keys.is_empty() {
            tls.session_ticket_keys = keys.iter().map(|key| self.pem_file(key)).collect();
        }
        let timeout = self.time(default, "ssl_session_timeout", DEFAULT_TIMEOUT_SECONDS);
        tls.session_cache = Some(Bounded::clamped(self.session_cache_size(default)));
        tls.session_timeout = Some(ConfigDuration::clamped(timeout));
    }

    /// Returns the number of sessions that the `ssl_session_cache` of `server` holds. nginx's
    /// default is no cache.
    fn session_cache_size(&self, server: &Scope<'_>) -> u32 {
        let mut builtin = 0;
        let mut shared = 0;
        let mut is_off = false;
        for directive in server.all("ssl_session_cache") {
            for arg in &directive.args {
                let parts: Vec<_> = arg.split(':').collect();
                match parts[..] {
                    ["off" | "none"] => is_off = true,
                    ["builtin"] => builtin = BUILTIN_SESSIONS,
                    ["builtin", count] => match count.parse() {
                        // OpenSSL takes 0 to mean no limit.
                        Ok(0) => builtin = MAX_SESSIONS,
                        Ok(count) => builtin = count,
                        Err(_) => self.invalid_parameter(directive, arg),
                    },
                    ["shared", name, size] if !name.is_empty() => match parse_size(size) {
                        Some(bytes) => shared = bytes / BYTES_PER_SESSION,
                        None => self.invalid_parameter(directive, arg),
                    },
                    _ => self.invalid_parameter(directive, arg),
                }
            }
        }
        if is_off {
            return 0;
        }
        let sessions = builtin.max(shared).min(MAX_SESSIONS);
        u32::try_from(sessions).unwrap_or(u32::MAX)
    }
}

/// nginx's default for `ssl_session_timeout`.
const DEFAULT_TIMEOUT_SECONDS: u64 = 300;

/// The default size of OpenSSL's built-in cache.
const BUILTIN_SESSIONS: u64 = 20_480;

/// nginx's manual says that a megabyte holds about 4,000 sessions.
const BYTES_PER_SESSION: u64 = 256;

/// The largest value that `session_cache` accepts.
const MAX_SESSIONS: u64 = 1_000_000;
