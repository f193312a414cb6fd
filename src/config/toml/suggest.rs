//! The hints that follow "unknown key" and "unknown keyword".
//!
//! A hint offers at most a few keys, and only ones that are valid where the unknown key stands: in
//! that table, and for that listener's protocol or that kind of health check. If the key is valid
//! in another table, the hint names that table. Keys are taken from the config's types, so a new
//! key needs no entry here.

#[cfg(test)]
mod tests;

use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use toml::de::DeValue;

use super::{
    Environment,
    decode::{decode, keys_of},
};
use crate::config::{
    AccessLog, AcmeIssuer, Admin, Check, Compression, Config, FastPath, Files, Health, Limit,
    Listener, ListenerTls, Map, Passive, Pool, Protocol, RateLimit, Resolver, Retry, Route, Rules,
    Shutdown, Site, Step, Sticky, Upstream, UpstreamTls,
    pool::KeepAlive,
    problem::{PathSegment, alternatives, closest_match, join_with_or},
    validate::key_scope::{HEALTH_KEYS, LISTENER_KEYS, ROUTE_KEYS, STEP_KEYS, scope_of},
};

/// Returns the message for the unknown key at `path` in the document `root`. `known` has all the
/// keys of its table, whatever the protocol.
pub fn unknown_key(
    root: &DeValue<'_>,
    path: &[PathSegment],
    known: &[&'static str],
    environment: Environment<'_>,
) -> String {
    let [table_path @ .., PathSegment::Key(written)] = path else {
        return "unknown key".to_owned();
    };
    let place = Place::new(root, table_path, environment);
    let written: String = written.chars().take(MAX_WORD_LENGTH).collect();
    let shown = written.escape_debug();
    let (valid, out_of_scope): (Vec<_>, Vec<_>) =
        known.iter().partition(|key| place.unmet_need(&place.table, key).is_none());

    if let Some(key) = synonyms_of(&written).find(|key| valid.contains(key)) {
        return format!("unknown key `{shown}`; did you mean `{key}`?");
    }
    let near = nearest(&written, &valid);
    if let Some(tables) = place.other_tables_with(&written) {
        if near.is_empty() {
            return format!("unknown key `{shown}` here; it belongs in {tables}");
        }
        let near = alternatives(near);
        return format!(
            "unknown key `{shown}` here; did you mean {near}? Otherwise it belongs in {tables}"
        );
    }
    if misspellings(&written, &valid).is_empty()
        && let Some(key) = misspellings(&written, &out_of_scope).first()
        && let Some(need) = place.unmet_need(&place.table, key)
    {
        return format!("unknown key `{shown}`; it resembles `{key}`, which needs {need}");
    }
    if !near.is_empty() {
        return format!("unknown key `{shown}`; did you mean {}?", alternatives(near));
    }
    let all_keys: Vec<_> = TABLES.iter().flat_map(|table| &table.keys).copied().collect();
    for key in synonyms_of(&written).chain(misspellings(&written, &all_keys)) {
        if let Some(tables) = place.other_tables_with(key) {
            return format!(
                "unknown key `{shown}`; did you mean `{key}`, which belongs in {tables}?"
            );
        }
    }
    if valid.len() <= MAX_LISTED_KEYS {
        format!("unknown key `{shown}`; expected {}", alternatives(valid))
    } else {
        format!("unknown key `{shown}`; docs/configuration.md lists the keys that are valid here")
    }
}

/// Returns the message for a value that is none of the keywords in `known`. It does not quote the
/// value, which may be a secret.
pub fn unknown_keyword(written: &str, known: &[&'static str]) -> String {
    let written: String = written.trim().chars().take(MAX_WORD_LENGTH).collect();
    let expected = alternatives(known);
    if known.len() <= MAX_LISTED_KEYWORDS {
        return match closest_match(&written, known.iter().copied()) {
            Some(keyword) => format!("expected {expected}; did you mean `{keyword}`?"),
            None => format!("expected {expected}"),
        };
    }
    let near = nearest(&written, known);
    if near.is_empty() {
        format!("expected {expected}")
    } else {
        format!("unknown keyword; did you mean {}?", alternatives(near))
    }
}

/// Where an unknown key stands.
struct Place<'a> {
    /// The keys that lead to its table, without list indices: `["listener", "route"]`.
    table: Vec<&'a str>,
    /// The protocol of the enclosing listener, if there is one and its `protocol` is valid.
    protocol: Option<Protocol>,
    /// The `check` beside the key, if the table has a valid one.
    check: Option<Check>,
}

impl<'a> Place<'a> {
    fn new(root: &DeValue<'_>, path: &'a [PathSegment], environment: Environment<'_>) -> Self {
        let mut table = Vec::new();
        for segment in path {
            if let PathSegment::Key(key) = segment {
                table.push(&**key);
            }
        }
        if let ["pool" | "variable" | "limit", name, ..] = &mut table[..] {
            *name = "NAME";
        }
        let protocol = match (&table[..], path.get(..2)) {
            (["listener", ..], Some(listener)) => setting(root, listener, "protocol", environment),
            _ => None,
        };
        Self { table, protocol, check: setting(root, path, "check", environment) }
    }

    /// Returns what `key` in `table` needs and this place lacks, such as "protocol `http`". Returns
    /// `None` if the key applies here, or if the protocol or the check is not known.
    fn unmet_need(&self, table: &[&str], key: &str) -> Option<String> {
        if let Some(protocol) = self.protocol
            && let Some(scope) = protocols_of(table, key)
            && !scope.contains(&protocol)
        {
            return Some(format!("protocol {}", alternatives(scope)));
        }
        if let ["pool", _, "health"] = table
            && let Some(check) = self.check
            && let Some(scope) = scope_of(HEALTH_KEYS, key)
            && !scope.contains(&check)
        {
            return Some(alternatives(scope.iter().map(|check| format!("check = \"{check}\""))));
        }
        None
    }

    /// Names the nearest other tables in which `key` is valid, or returns `None` if there are none.
    fn other_tables_with(&self, key: &str) -> Option<String> {
        let applies = |table: &Table| {
            let path = table.path;
            let is_reachable =
                (0..path.len()).all(|depth| self.unmet_need(&path[..depth], path[depth]).is_none());
            is_reachable && self.unmet_need(path, key).is_none()
        };
        let candidates: Vec<_> = TABLES
            .iter()
            .filter(|table| table.path != self.table && table.keys.contains(&key) && applies(table))
            .collect();
        // Prefer a table inside this one, then one in the same listener or pool, then any.
        let distance = |table: &Table| {
            if table.path.starts_with(&self.table) {
                0
            } else if table.path.first() == self.table.first() {
                1
            } else {
                2
            }
        };
        let least = candidates.iter().map(|table| distance(table)).min()?;
        let nearest = candidates.iter().filter(|table| distance(table) == least);
        let names: Vec<_> = nearest.take(MAX_SUGGESTIONS).map(|table| table.name).collect();
        Some(join_with_or(&names))
    }
}

/// Decodes `key` of the table at `path`. Returns `None` if it is missing or invalid.
fn setting<T: DeserializeOwned>(
    root: &DeValue<'_>,
    path: &[PathSegment],
    key: &str,
    environment: Environment<'_>,
) -> Option<T> {
    let mut table = root;
    for segment in path {
        table = match segment {
            PathSegment::Key(key) => table.get(&**key)?.get_ref(),
            PathSegment::Index(index) => table.get(*index)?.get_ref(),
        };
    }
    decode(table.get(key)?.get_ref(), environment).ok()
}

/// Returns the protocols that `key` in `table` applies to, or `None` if it is not restricted.
fn protocols_of(table: &[&str], key: &str) -> Option<&'static [Protocol]> {
    let shared =
        Rules::KEY_PROTOCOLS.iter().find(|(name, _)| *name == key).map(|(_, scope)| *scope);
    match table {
        // A listener has an `allow` and a `deny` of its own, which apply to every protocol.
        ["listener"] if matches!(key, "allow" | "deny") => None,
        ["listener"] => scope_of(LISTENER_KEYS, key).or(shared),
        ["listener", .., "route"] => scope_of(ROUTE_KEYS, key).or(shared),
        ["listener", .., "site" | "apply"] => shared,
        ["listener", .., "steps"] => scope_of(STEP_KEYS, key),
        _ => None,
    }
}

/// Yields our keys for what other load balancers call `written`.
fn synonyms_of(written: &str) -> impl Iterator<Item = &'static str> {
    let written = written.to_lowercase();
    SYNONYMS.iter().filter(move |(_, words)| words.contains(&written.as_str())).map(|(key, _)| *key)
}

/// Returns the few of `known` that the author of `written` most likely meant, the best first.
fn nearest(written: &str, known: &[&'static str]) -> Vec<&'static str> {
    let misspelt = misspellings(written, known);
    if !misspelt.is_empty() {
        return misspelt;
    }
    let mut related: Vec<_> =
        known.iter().copied().filter(|word| is_related(written, word)).collect();
    related.sort_by_key(|word| edit_distance(written, word));
    related.truncate(MAX_SUGGESTIONS);
    related
}

/// Returns the words of `known` that are the fewest edits from `written`, if those are few enough
/// for a typo.
fn misspellings(written: &str, known: &[&'static str]) -> Vec<&'static str> {
    // Two edits turn most short words into another, such as `port` into `pool`.
    let tolerance = if written.len() < 8 { 1 } else { 2 };
    let least = known.iter().map(|word| edit_distance(written, word)).min();
    match least {
        Some(least) if least <= tolerance => {
            let closest =
                known.iter().copied().filter(|word| edit_distance(written, word) == least);
            closest.take(MAX_SUGGESTIONS).collect()
        }
        _ => Vec::new(),
    }
}

/// Counts the letters to insert, delete, replace or swap. Case and separators make no difference.
fn edit_distance(a: &str, b: &str) -> usize {
    let letters = |word: &str| word.to_lowercase().replace(SEPARATORS, "");
    strsim::osa_distance(&letters(a), &letters(b))
}

/// Returns whether one name has all the words of the other, as `proxy_read_timeout` has those of
/// `read_timeout`, or whether the two are much alike, as `max_conns` and `max_connections` are.
fn is_related(written: &str, known: &str) -> bool {
    let written = written.to_lowercase();
    let has_all_words = |long: &str, short: &str| {
        short.split(SEPARATORS).all(|word| long.split(SEPARATORS).any(|other| other == word))
    };
    has_all_words(known, &written)
        || has_all_words(&written, known)
        || strsim::jaro_winkler(&written, known) >= MIN_SIMILARITY
}

/// A table that a misplaced key may belong in.
struct Table {
    /// What messages call it.
    name: &'static str,
    /// The keys that lead to it, in the form of [`Place::table`].
    path: &'static [&'static str],
    keys: Vec<&'static str>,
}

impl Table {
    fn of<T: DeserializeOwned>(name: &'static str, path: &'static [&'static str]) -> Self {
        Self { name, path, keys: keys_of::<T>() }
    }
}

/// The main tables. If a key is valid in many, a hint names the first few.
static TABLES: LazyLock<Vec<Table>> = LazyLock::new(|| {
    vec![
        Table::of::<Config>("the top level, above the first table header", &[]),
        Table::of::<Listener>("`[[listener]]`", &["listener"]),
        Table::of::<Pool>("`[pool.NAME]`", &["pool", "NAME"]),
        Table::of::<Route>("`[[listener.route]]`", &["listener", "route"]),
        Table::of::<Site>("`[[listener.site]]`", &["listener", "site"]),
        Table::of::<ListenerTls>("`[listener.tls]`", &["listener", "tls"]),
        Table::of::<Upstream>(
            "an upstream's own table, beside its `address`",
            &["pool", "NAME", "upstreams"],
        ),
        Table::of::<Health>("`[pool.NAME.health]`", &["pool", "NAME", "health"]),
        Table::of::<Passive>("`[pool.NAME.passive]`", &["pool", "NAME", "passive"]),
        Table::of::<Retry>("`[pool.NAME.retry]`", &["pool", "NAME", "retry"]),
        Table::of::<UpstreamTls>("`[pool.NAME.tls]`", &["pool", "NAME", "tls"]),
        Table::of::<Sticky>("`[pool.NAME.sticky]`", &["pool", "NAME", "sticky"]),
        Table::of::<KeepAlive>("`[pool.NAME.keep_alive]`", &["pool", "NAME", "keep_alive"]),
        Table::of::<Step>("`[[listener.steps]]`", &["listener", "steps"]),
        Table::of::<Files>("`[listener.files]`", &["listener", "files"]),
        Table::of::<AccessLog>("`[listener.access_log]`", &["listener", "access_log"]),
        Table::of::<Compression>("`[listener.gzip]`", &["listener", "gzip"]),
        Table::of::<RateLimit>("`[listener.rate_limit]`", &["listener", "rate_limit"]),
        Table::of::<Limit>("`[limit.NAME]`", &["limit", "NAME"]),
        Table::of::<Map>("`[variable.NAME]`", &["variable", "NAME"]),
        Table::of::<AcmeIssuer>("`[acme.NAME]`", &["acme", "NAME"]),
        Table::of::<Admin>("`[admin]`", &["admin"]),
        Table::of::<FastPath>("`[fast_path]`", &["fast_path"]),
        Table::of::<Shutdown>("`[shutdown]`", &["shutdown"]),
        Table::of::<Resolver>("`[resolver]`", &["resolver"]),
    ]
});

/// Keys, each with the words that people who know nginx or HAProxy are likely to try for it. If a
/// word is listed twice, the first key that is valid in its table is suggested.
const SYNONYMS: &[(&str, &[&str])] = &[
    ("listener", &["frontend", "server"]),
    ("listen", &["address", "bind", "port"]),
    ("upstreams", &["backend", "backends", "server", "servers", "targets", "upstream"]),
    ("pool", &["backend", "default_backend", "proxy_pass", "upstream"]),
    ("protocol", &["mode"]),
    ("route", &["location"]),
    ("host", &["server_name"]),
    ("balance", &["algorithm", "method", "strategy"]),
    ("health", &["health_check", "healthcheck"]),
    ("path", &["uri", "url"]),
    ("failures", &["max_fails"]),
    ("retry", &["retries"]),
    ("tls", &["ssl"]),
    ("cert", &["certificate", "crt", "ssl_certificate"]),
    ("key", &["private_key", "ssl_certificate_key"]),
    ("contact", &["email"]),
    ("workers", &["nbthread", "threads", "worker_processes"]),
];

const SEPARATORS: [char; 3] = ['_', '-', ' '];

/// The most keys, keywords or tables in one hint. A longer list is no longer a suggestion.
const MAX_SUGGESTIONS: usize = 3;

/// If nothing resembles an unknown key, a table's keys are listed when they fit on about two lines.
const MAX_LISTED_KEYS: usize = 12;

/// Up to this many keywords are always listed, even if one of them resembles the value.
const MAX_LISTED_KEYWORDS: usize = 5;

/// The Jaro-Winkler similarity from which two names count as alike. It favours a common start, so a
/// lower value would relate all the keys that begin with `max_`.
const MIN_SIMILARITY: f64 = 0.88;

/// Characters of an unknown word that are compared and shown. No key is nearly as long, and the
/// bound keeps a huge key from making the comparisons slow or the message unreadable.
const MAX_WORD_LENGTH: usize = 64;
