//! Computes the `UpstreamsHealthy` condition and the counts of upstreams from the pods' reports.

use std::collections::BTreeMap;

use super::condition;
use crate::{
    controller::pods::{PodReport, Upstream},
    nginxlb::status::{
        Condition,
        ConditionStatus::{False, True, Unknown},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UpstreamCounts {
    pub total: u32,
    pub healthy: u32,
    pub unchecked: u32,
}

/// What a pod reports of an upstream. If pods disagree, the greatest value wins: one pod is enough
/// to confirm that an upstream is healthy, and one is enough to say that it is down.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Unchecked,
    Healthy,
    Down,
    Draining,
}

/// The health of each upstream, by its pool and its address.
struct Upstreams<'a>(BTreeMap<(&'a str, &'a str), Health>);

/// Returns the `UpstreamsHealthy` condition, and the upstream counts if any pod has responded.
/// `empty_services` says for each `upstreamService` without pods why it has none.
pub fn health(
    pods: &[PodReport],
    empty_services: &[String],
) -> (Condition, Option<UpstreamCounts>) {
    let upstreams = Upstreams::reported_by(pods);
    let (status, reason, message) = if let Some(cause) = empty_services.first() {
        (False, "NoEndpoints", cause.clone())
    } else if let Some(upstreams) = &upstreams {
        if let Some(down) = upstreams.names(Health::Down) {
            (False, "UpstreamsDown", format!("down: {down}"))
        } else if let Some(unchecked) = upstreams.names(Health::Unchecked) {
            let message = format!(
                "no health check has passed for {unchecked}; if that lasts, see whether the entry has a `healthCheck`"
            );
            (Unknown, "Unchecked", message)
        } else {
            (True, "NoneDown", "no upstream is down".to_owned())
        }
    } else {
        (Unknown, "NoPodAnswers", "no pod has reported the health of its upstreams".to_owned())
    };
    let counts = upstreams.map(|upstreams| upstreams.counts());
    (condition("UpstreamsHealthy", status, reason, &message), counts)
}

impl Health {
    fn of(upstream: &Upstream) -> Self {
        match upstream.state.as_str() {
            "down" => Self::Down,
            "draining" => Self::Draining,
            _ if upstream.has_passed_check => Self::Healthy,
            _ => Self::Unchecked,
        }
    }
}

impl<'a> Upstreams<'a> {
    /// Returns `None` if no pod has responded.
    fn reported_by(pods: &'a [PodReport]) -> Option<Self> {
        let mut statuses = pods.iter().filter_map(PodReport::admin_status).peekable();
        statuses.peek()?;
        let mut all = BTreeMap::new();
        for pool in statuses.flat_map(|status| &status.pools) {
            for upstream in &pool.upstreams {
                let key = (pool.name.as_str(), upstream.address.as_str());
                let health = all.entry(key).or_insert(Health::Unchecked);
                *health = Health::of(upstream).max(*health);
            }
        }
        Some(Self(all))
    }

    fn counts(&self) -> UpstreamCounts {
        let count = |wanted| {
            let count = self.0.values().filter(|&&health| health == wanted).count();
            count.try_into().unwrap_or(u32::MAX)
        };
        UpstreamCounts {
            total: self.0.len().try_into().unwrap_or(u32::MAX),
            healthy: count(Health::Healthy),
            unchecked: count(Health::Unchecked),
        }
    }

    /// Lists the first upstreams that have this `health`, or returns `None` if there are none.
    fn names(&self, health: Health) -> Option<String> {
        let mut matching = self.0.iter().filter(|(_, reported)| **reported == health);
        let named = matching.by_ref().take(MAX_NAMED_UPSTREAMS);
        let named: Vec<_> =
            named.map(|((pool, address), _)| format!("{address} of {pool}")).collect();
        let more = if matching.next().is_some() { ", and more" } else { "" };
        if named.is_empty() { None } else { Some(named.join(", ") + more) }
    }
}

/// The number of upstreams that a message lists. More would be hard to read in `kubectl`.
const MAX_NAMED_UPSTREAMS: usize = 5;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::tests::ready_pod, *};

    /// Returns the reason and the counts for pods that each report one state for each upstream.
    fn summary(pods: &[&[&str]]) -> (String, [u32; 3]) {
        let pod = |states: &&[&str]| {
            let upstreams = states.iter().enumerate().map(|(index, state)| match *state {
                "passed" => {
                    json!({ "address": index.to_string(), "state": "up", "has_passed_check": true })
                }
                state => json!({ "address": index.to_string(), "state": state }),
            });
            let pool = json!({ "name": "p", "upstreams": upstreams.collect::<Vec<_>>() });
            ready_pod(Ok(serde_json::from_value(json!({ "config": {}, "pools": [pool] })).unwrap()))
        };
        let (condition, counts) = health(&pods.iter().map(pod).collect::<Vec<_>>(), &[]);
        let counts = counts.unwrap();
        (condition.reason, [counts.total, counts.healthy, counts.unchecked])
    }

    #[test]
    fn only_an_upstream_that_has_passed_a_check_and_takes_traffic_is_healthy() {
        assert_eq!(summary(&[&["passed", "up"]]), ("Unchecked".into(), [2, 1, 1]));
        assert_eq!(summary(&[&["passed", "draining"]]), ("NoneDown".into(), [2, 1, 0]));
        assert_eq!(summary(&[&["passed"], &["up"]]), ("NoneDown".into(), [1, 1, 0]));
        assert_eq!(
            summary(&[&["passed", "up"], &["down", "up"]]),
            ("UpstreamsDown".into(), [2, 0, 1])
        );
    }
}
