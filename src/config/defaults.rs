//! `defaults = "nginx"`: one key that stands for the many in which nginx's defaults differ from
//! evenkeel's. It keeps an imported config short.

use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Config, Listener, Protocol, Rules, toml::decode_constant};

/// Whose defaults a listener has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Defaults {
    Nginx,
}

/// Stored configs rely on these values, so they never change.
const NGINX_KEYS: &str = include_str!("nginx_defaults.toml");

/// A listener that has just the keys of [`NGINX_KEYS`].
#[allow(clippy::expect_used, reason = "the text is a constant, which a test parses")]
static NGINX: LazyLock<Listener> = LazyLock::new(|| {
    let text = format!("[[listener]]\nprotocol = 'http'\nlisten = ':80'\n{NGINX_KEYS}");
    decode_constant(&text).expect("the defaults are valid").listeners.remove(0)
});

/// Returns the rules among nginx's defaults.
pub fn nginx_default_rules() -> &'static Rules {
    &NGINX.rules
}

/// Defines the methods that go through the listener's own keys in [`NGINX_KEYS`].
macro_rules! own_keys {
    ($($key:ident)*) => {
        impl Listener {
            fn fill_own_keys(&mut self) {
                $(self.$key = self.$key.or(NGINX.$key);)*
            }

            fn has_all_own_keys(&self) -> bool {
                $(self.$key.is_some())&&*
            }

            fn remove_default_own_keys(&mut self) {
                $(self.$key.take_if(|value| Some(*value) == NGINX.$key);)*
            }
        }
    };
}

own_keys! {
    idle_timeout keep_alive_timeout header_timeout write_timeout max_connection_age lingering_time
    lingering_timeout max_header_size max_header_line_size max_requests strict_requests
    refuse_bad_escapes preserve_header_case dot_segments query_values forwarding_headers
}

impl Config {
    /// Replaces each listener's `defaults` with the keys that it stands for. On a listener that is
    /// not for HTTP the key stays, so that validation reports it.
    pub(super) fn expand_defaults(&mut self) {
        for listener in &mut self.listeners {
            if listener.protocol != Protocol::Http || listener.defaults.take().is_none() {
                continue;
            }
            listener.fill_own_keys();
            for key in Rules::KEYS {
                if !(key.is_set)(&listener.rules) {
                    (key.copy)(&NGINX.rules, &mut listener.rules);
                }
            }
        }
    }

    /// Returns the same config, with `defaults` on each listener where that does not change its
    /// behaviour. The result is only for printing.
    pub fn abbreviated(mut self) -> Self {
        let rule_keys = || Rules::KEYS.iter().filter(|key| (key.is_set)(&NGINX.rules));
        for listener in &mut self.listeners {
            if !listener.has_all_own_keys() || !rule_keys().all(|key| (key.is_set)(&listener.rules))
            {
                continue;
            }
            listener.defaults = Some(Defaults::Nginx);
            listener.remove_default_own_keys();
            for key in rule_keys() {
                if (key.is_equal)(&listener.rules, &NGINX.rules) {
                    (key.copy)(&Rules::default(), &mut listener.rules);
                }
            }
        }
        self
    }
}
