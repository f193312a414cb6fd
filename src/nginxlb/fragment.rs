//! An entry's `config`: a fragment of TOML that is merged into what the entry's fields render to.
//!
//! Its author may be a tenant who cannot read the namespace's Secrets, which the pods mount. So a
//! fragment may name no file and no environment variable.

use std::{collections::BTreeSet, ops::Range};

use serde::Deserialize;
use toml::{Table, Value};

use super::validation::MAX_FRAGMENT_LENGTH;
use crate::config::{self, Config, KeyPath, Problem};

/// The tables of a fragment. Its `listener` is a single table.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Fragment(Table);

impl TryFrom<String> for Fragment {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.chars().count() > MAX_FRAGMENT_LENGTH {
            return Err(format!("expected at most {MAX_FRAGMENT_LENGTH} characters"));
        }
        let invalid = |span: Option<Range<usize>>, cause: &str| {
            let before = span.and_then(|span| text.get(..span.start)).unwrap_or_default();
            format!("invalid TOML at line {}: {cause}", before.split('\n').count())
        };
        if let Some(span) = config::toml::find_too_deep(&text, MAX_DEPTH) {
            return Err(invalid(Some(span), "keys and brackets are nested too deeply"));
        }
        let mut tables: Table = text
            .parse()
            .map_err(|error: toml::de::Error| invalid(error.span(), error.message()))?;
        if let Some(key) = tables.keys().find(|key| !TABLES.contains(&key.as_str())) {
            return Err(format!(
                "expected only the tables `listener`, `pool`, `limit`, `variable` and `cache`, but found {key:?}; \
                 the listener's keys go below a line `[listener]`"
            ));
        }
        let listener = match tables.remove("listener") {
            None => Table::new(),
            Some(Value::Table(listener)) => listener,
            Some(Value::Array(mut list)) => match (list.pop(), list.is_empty()) {
                (Some(Value::Table(listener)), true) => listener,
                _ => return Err(ONE_LISTENER.to_owned()),
            },
            Some(_) => return Err(ONE_LISTENER.to_owned()),
        };
        if let Some((key, advice)) = RESERVED.iter().find(|(key, _)| listener.contains_key(*key)) {
            return Err(format!("listener.{key}: this key cannot be set here; {advice}"));
        }
        tables.insert("listener".to_owned(), listener.into());
        if tables.values().any(refers_to_environment) {
            return Err("a value has `${`, but environment variables cannot be used here; \
                        write one of evenkeel's variables as `$(name)`"
                .to_owned());
        }
        Ok(Self(tables))
    }
}

impl Fragment {
    /// Returns `generated` with this fragment merged into it. `generated` must have one listener.
    pub fn merge_into(&self, generated: &Config) -> Result<Config, String> {
        let mut base = config::toml::to_table(generated).map_err(|error| error.to_string())?;
        let listener = base.get("listener").and_then(|list| list.get(0)).cloned();
        let listener = listener.unwrap_or_else(|| Table::new().into());
        self.reject_forbidden_keys(&listener)?;
        base.insert("listener".to_owned(), listener);

        let mut merged = self.0.clone();
        merge(&mut merged, base, &KeyPath::default()).map_err(|problem| describe(&problem))?;
        decode(merged)
    }

    /// Returns whether the fragment has keys that depend on the client's address to guard access.
    pub fn limits_sources(&self) -> bool {
        self.has_any("listener", &["allow", "deny", "allow_zone_operations", "client", "in"])
            || self.has_any("variable", &["networks", "in"])
    }

    /// Returns whether a header may replace the client's address.
    pub fn uses_real_ip(&self) -> bool {
        self.has_any("listener", &["real_ip"])
    }

    /// Adds the text of each regex to `found`. It may add a few values that are not regexes.
    pub fn collect_regexes<'a>(&'a self, found: &mut BTreeSet<&'a str>) {
        for (key, value) in &self.0 {
            collect_regexes(key, value, found);
        }
    }

    pub fn uses_temporary_files(&self) -> bool {
        self.has_any("listener", &["buffer_body", "buffer_response"])
    }

    /// Returns whether one of `keys` occurs at any depth in the top-level `table`.
    fn has_any(&self, table: &str, keys: &[&str]) -> bool {
        self.0.get(table).is_some_and(|table| has_any_key(table, keys))
    }

    /// Refuses what a tenant may not set. `listener` is the table that the entry's fields give.
    fn reject_forbidden_keys(&self, listener: &Value) -> Result<(), String> {
        let mut tables = self.0.clone();
        if let Some(Value::Table(own)) = tables.get_mut("listener") {
            if own.contains_key("tls") && listener.get("tls").is_none() {
                return Err("listener.tls: this table needs the entry's field `tls`".to_owned());
            }
            for key in ["protocol", "listen"] {
                own.extend(listener.get(key).map(|value| (key.to_owned(), value.clone())));
            }
        }
        let config = decode(tables)?;
        if let Some(key) = config.keys_with_local_paths().into_iter().next() {
            return Err(describe(&key.problem(
                "files, directories and Unix sockets cannot be used here; \
                 for certificates, use the fields `tls` and `upstreamTls`",
            )));
        }
        match config.transparent_pool() {
            Some(name) => {
                Err(format!("pool.{name}.transparent: the pods lack the capability for this"))
            }
            None => Ok(()),
        }
    }
}

/// Returns the path of a key as the fragment's author wrote it, which is without the listener's
/// index.
pub fn written_path(path: &KeyPath) -> String {
    let text = path.to_string();
    match text.strip_prefix("listener[").and_then(|rest| rest.split_once(']')) {
        Some((_, rest)) => format!("listener{rest}"),
        None => text,
    }
}

fn describe(problem: &Problem) -> String {
    format!("{}: {}", written_path(&problem.path), problem.message)
}

/// Decodes tables whose `listener` is a single table.
fn decode(mut tables: Table) -> Result<Config, String> {
    if let Some(listener) = tables.remove("listener") {
        tables.insert("listener".to_owned(), Value::Array(vec![listener]));
    }
    config::toml::decode_table(tables).map_err(|problem| describe(&problem))
}

/// Adds the `generated` keys to those of the `fragment`. No key may have a value in both.
fn merge(fragment: &mut Table, generated: Table, path: &KeyPath) -> Result<(), Problem> {
    for (key, value) in generated {
        match (fragment.get_mut(&key), value) {
            (None, value) => {
                fragment.insert(key, value);
            }
            (Some(Value::Table(own)), Value::Table(table)) => merge(own, table, &path.key(&key))?,
            (Some(Value::Array(own)), Value::Array(routes)) if key == "route" => {
                merge_routes(own, routes, &path.key(&key))?
            }
            _ => {
                let message = "a field of the entry sets this key too; set it in one place";
                return Err(path.key(&key).problem(message));
            }
        }
    }
    Ok(())
}

/// Puts the `generated` routes after the fragment's. A route of the fragment that matches the same
/// traffic as a generated one is merged into that.
fn merge_routes(
    routes: &mut Vec<Value>,
    generated: Vec<Value>,
    path: &KeyPath,
) -> Result<(), Problem> {
    let mut merged = Vec::new();
    for route in generated {
        let twin = routes
            .iter()
            .position(|own| MATCH_KEYS.iter().all(|key| own.get(key) == route.get(key)));
        match (twin.map(|index| routes.remove(index)), route) {
            (Some(Value::Table(mut own)), Value::Table(route)) => {
                own.retain(|key, _| !MATCH_KEYS.contains(&key));
                merge(&mut own, route, path)?;
                merged.push(own.into());
            }
            (_, route) => merged.push(route),
        }
    }
    routes.extend(merged);
    Ok(())
}

/// Adds the regexes in `value`, which belongs to `key`.
fn collect_regexes<'a>(key: &str, value: &'a Value, found: &mut BTreeSet<&'a str>) {
    // In a list of hosts or of referers, a `~` marks a regex.
    let is_marked = |text: &str| text.contains('~');
    match value {
        Value::String(text) if ["regex", "matches"].contains(&key) || is_marked(text) => {
            found.insert(text);
        }
        Value::Array(items) => items.iter().for_each(|item| collect_regexes(key, item, found)),
        Value::Table(table) => {
            for (inner_key, inner) in table {
                if key == "patterns" || is_marked(inner_key) {
                    found.insert(inner_key);
                }
                collect_regexes(inner_key, inner, found);
            }
        }
        _ => {}
    }
}

fn refers_to_environment(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains("${"),
        Value::Array(items) => items.iter().any(refers_to_environment),
        Value::Table(table) => table.values().any(refers_to_environment),
        _ => false,
    }
}

fn has_any_key(value: &Value, keys: &[&str]) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| has_any_key(item, keys)),
        Value::Table(table) => table
            .iter()
            .any(|(key, value)| keys.contains(&key.as_str()) || has_any_key(value, keys)),
        _ => false,
    }
}

/// This is deep enough for any condition that a person would write, and it keeps the recursion over
/// a fragment far from the end of a thread's stack.
const MAX_DEPTH: usize = 16;

/// The keys that decide which traffic a route matches.
const MATCH_KEYS: [&str; 13] = [
    "host",
    "path",
    "zone",
    "prefix",
    "exact",
    "regex",
    "methods",
    "headers",
    "alpn",
    "query_type",
    "client",
    "when",
    "name",
];

/// The tables that a fragment may have.
const TABLES: [&str; 5] = ["listener", "pool", "limit", "variable", "cache"];

const ONE_LISTENER: &str =
    "expected one `[listener]` table; another port needs an entry of its own";

/// The listener's keys that the other objects or the status depend on, each with what to do instead.
const RESERVED: [(&str, &str); 11] = [
    ("protocol", "use the entry's field `protocol`"),
    ("listen", "use the entry's field `port`"),
    ("upstreams", "use the entry's field `upstreams`"),
    ("allow", "use the entry's field `allowedSources`"),
    ("proxy_protocol_from", "use the entry's field `proxyProtocol.acceptFrom`"),
    ("forwarding_headers", "use the entry's field `forwardingHeaders`"),
    ("trusted_proxies", "use the entry's field `trustedProxies`"),
    ("name", "a listener is named after its protocol and port"),
    ("freebind", "a listener listens on all the addresses of its pod"),
    ("defaults", "set each key that you need"),
    ("http3", "the Service has no UDP port for it"),
];
