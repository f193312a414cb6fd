//! The patterns and CEL rules in the CRD, with which the API server rejects an invalid resource.

use serde_json::{Value, json};

pub const DURATION: &str = "^([0-9]+(ms|s|m|h|d) ?)+$";

pub const HOST: &str = "^[A-Za-z0-9._-]+(:[0-9]+)?$";

pub const OBJECT_NAME: &str = "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$";

/// The most characters in an entry's `config`. Longer TOML belongs in a config of its own.
pub const MAX_FRAGMENT_LENGTH: usize = 16 << 10;

/// Matches a host, an optional port from 1 to 65535, and optional parameters.
const UPSTREAM: &str = concat!(
    r"^\s*(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+)",
    "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?",
    r"(\s+(backup|down|resolve|(weight|max_conns|max_fails)=[0-9]+|fail_timeout=[0-9a-z]+))*\s*$"
);

/// Returns the rules that compare the entries of `spec.loadbalancers` with each other.
pub fn list_rules() -> Value {
    // Two entries overlap if they have a transport in common. DNS without TLS uses both.
    let overlap = "(a.protocol in ['UDP', 'NTP']) == (b.protocol in ['UDP', 'NTP']) || (a.protocol == 'DNS' && !has(a.tls)) || (b.protocol == 'DNS' && !has(b.tls))";
    rules(&[
        (
            &format!("self.all(a, self.exists_one(b, a.port == b.port && ({overlap})))"),
            "two entries use the same port, both over TCP or both over UDP",
        ),
        (
            "self.all(a, !has(a.nodeport) || self.all(b, !has(b.nodeport) || a.nodeport != b.nodeport || a.port == b.port))",
            "two ports have the same nodeport",
        ),
    ])
}

/// Returns the rules for a single entry.
pub fn entry_rules() -> Value {
    let upstream_rules = upstream_rules();
    let mut all = vec![
        (
            "has(self.upstreams) || has(self.upstreamService) || has(self.routes) || has(self.config)",
            "an entry needs upstreams, upstreamService, routes or config",
        ),
        (
            "!has(self.upstreams) || !(self.protocol in ['TCP', 'UDP']) || self.upstreams.all(upstream, upstream.contains(':'))",
            "a TCP or UDP upstream needs a port",
        ),
        (
            "!has(self.tls) || !(self.protocol in ['UDP', 'NTP'])",
            "tls needs protocol HTTP, TCP or DNS",
        ),
        ("!has(self.upstreamHost) || self.protocol == 'HTTP'", "upstreamHost needs protocol HTTP"),
        (
            "!has(self.nodeport) || !has(self.serviceType) || self.serviceType != 'ClusterIP'",
            "nodeport needs serviceType NodePort or LoadBalancer",
        ),
    ];
    all.extend(upstream_rules.iter().map(|rule| (rule.as_str(), UPSTREAM_MESSAGE)));
    rules(&all)
}

/// Returns the rules that match the first upstreams of an entry against [`UPSTREAM`].
///
/// The API server would quote a `pattern` in its error, and so a rule with a message takes its
/// place. A rule for all 256 upstreams of 128 entries would be far over the API server's limit on
/// cost. The controller checks the remaining upstreams.
fn upstream_rules() -> Vec<String> {
    let indices: Vec<_> = (0..UPSTREAMS_CHECKED_AT_APPLY).collect();
    let rule = |indices: &[usize]| {
        format!(
            "!has(self.upstreams) || {indices:?}.all(i, i >= size(self.upstreams) || self.upstreams[i].matches(r'{UPSTREAM}'))"
        )
    };
    indices.chunks(UPSTREAMS_PER_RULE).map(rule).collect()
}

/// Builds the value of `x-kubernetes-validations` from pairs of a CEL expression and its message.
fn rules(rules: &[(&str, &str)]) -> Value {
    rules.iter().map(|(rule, message)| json!({ "rule": rule, "message": message })).collect()
}

const UPSTREAM_MESSAGE: &str = "an upstream must be host:port, such as 192.0.2.1:8080, with no scheme and a port from 1 to 65535; \
    only weight=N, backup, down, max_conns=N, max_fails=N and fail_timeout=TIME may follow it";

/// Each upstream costs about a tenth of what one rule may cost, and a hundredth of what all the
/// rules of a CRD may.
const UPSTREAMS_CHECKED_AT_APPLY: usize = 32;
const UPSTREAMS_PER_RULE: usize = 8;
