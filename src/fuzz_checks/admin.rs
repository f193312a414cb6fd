//! Checks for the queries of the admin listener. hyper parses its requests, and their paths are only
//! compared with fixed ones.

use std::time::Duration;

use http::Uri;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

use crate::{
    cache::Purge,
    config::{ConfigDuration, Network},
    server::{DrainQuery, parse_log_level_query, parse_purge_query, parse_tail_query},
    session::StatusFilter,
};

/// Reads the input as the target of a request, and gives its query to each parser, whatever its
/// path is.
///
/// Checks that a query means the same when it is encoded again, that any text survives as a value,
/// and that no parameter is ignored, which could widen a drain, a purge or a tail.
pub fn admin(bytes: &[u8]) {
    any_value(bytes);
    let Ok(target) = Uri::try_from(bytes) else { return };
    let query = target.query().unwrap_or_default();
    check(query, drain);
    check(query, purge);
    check(query, tail);
    check(query, log_level);
}

/// The names and the decoded values that a parser has found.
type Parameters = Vec<(&'static str, Vec<u8>)>;

fn check(query: &str, parse: fn(&str) -> Option<Parameters>) {
    let Some(parameters) = parse(query) else { return };
    let sent = query.split('&').filter(|pair| !pair.is_empty() && !pair.starts_with('='));
    assert_eq!(parameters.len(), sent.clone().count());
    for added in sent.chain(["unknown=1"]) {
        assert_eq!(parse(&format!("{query}&{added}")), None);
    }
    assert_eq!(parse(&encode(&parameters)), Some(parameters));
}

fn any_value(bytes: &[u8]) {
    if bytes.is_empty() {
        return;
    }
    let key = vec![("cache", b"a".to_vec()), ("key", bytes.to_vec())];
    assert_eq!(purge(&encode(&key)), Some(key));
    let text = String::from_utf8_lossy(bytes).into_owned().into_bytes();
    let upstream = vec![("upstream", text.clone()), ("pool", text.clone())];
    assert_eq!(drain(&encode(&upstream)), Some(upstream));
    let route = vec![("route", text)];
    assert_eq!(tail(&encode(&route)), Some(route));
}

/// Writes a query as the commands of `evenkeel` do.
fn encode(parameters: &Parameters) -> String {
    let pairs = parameters
        .iter()
        .map(|(name, value)| format!("{name}={}", percent_encode(value, NON_ALPHANUMERIC)));
    pairs.collect::<Vec<_>>().join("&")
}

fn drain(query: &str) -> Option<Parameters> {
    let DrainQuery { pool, upstream } = DrainQuery::parse(query).ok()?;
    Some(present([("upstream", Some(upstream)), ("pool", pool)]))
}

fn purge(query: &str) -> Option<Parameters> {
    let (cache, purge) = parse_purge_query(query).ok()?;
    let selection = match purge {
        Purge::All => ("all", Vec::new()),
        Purge::Key(key) => ("key", key),
        Purge::Prefix(prefix) => {
            // An empty prefix would select everything.
            assert!(!prefix.is_empty());
            ("prefix", prefix)
        }
    };
    Some(vec![("cache", cache), selection])
}

fn tail(query: &str) -> Option<Parameters> {
    let filter = parse_tail_query(query).ok()?;
    let statuses: Vec<_> = filter.statuses.iter().map(status_text).collect();
    let clients = filter.clients.map(|networks| {
        let ranges: Vec<_> = networks.ranges().map(|range| Network(range).to_string()).collect();
        ranges.join(",")
    });
    let duration_text = |time: Duration| ConfigDuration(time).to_string();
    Some(present([
        ("listener", filter.listener),
        ("route", filter.route),
        ("status", (!statuses.is_empty()).then(|| statuses.join(","))),
        ("client", clients),
        ("slower_than", filter.slower_than.map(duration_text)),
    ]))
}

fn status_text(filter: &StatusFilter) -> String {
    match filter {
        StatusFilter::Outcome(outcome) => outcome.clone(),
        StatusFilter::Status(range) => {
            let first = (200..600).find(|&status| range.contains(status)).unwrap();
            let last = (first..600).take_while(|&status| range.contains(status)).last().unwrap();
            format!("{first}-{last}")
        }
    }
}

fn log_level(query: &str) -> Option<Parameters> {
    let level = parse_log_level_query(query).ok()?;
    let name = level.map_or("configured".to_owned(), |level| level.to_string());
    Some(vec![("level", name.into())])
}

fn present<const N: usize>(parameters: [(&'static str, Option<String>); N]) -> Parameters {
    parameters.into_iter().filter_map(|(name, value)| Some((name, value?.into()))).collect()
}
