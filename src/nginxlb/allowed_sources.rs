//! Works out whether the pods see their clients' addresses, which `allowedSources` depends on.

use super::{
    fragment::Fragment,
    resource::Resource,
    services::{self, ServiceGroup},
    spec::{LoadBalancerEntry, Protocol, ServiceType, TrafficPolicy},
    status::ConditionStatus,
};

/// The reason of a check whose result depends on a fragment's `real_ip`.
pub const REAL_IP_REASON: &str = "RealIp";

/// Whether an entry's allowed sources are checked against the real client's address, and why.
pub struct SourceCheck {
    pub enforced: ConditionStatus,
    pub reason: &'static str,
    pub message: String,
}

impl Resource {
    /// Returns a check for each entry that limits its sources.
    pub fn source_checks(&self) -> Vec<SourceCheck> {
        let mut checks = Vec::new();
        for group in services::groups(self) {
            let limited = group.entries.iter().filter(|entry| entry.limits_sources());
            checks.extend(limited.map(|entry| check(entry, &group)));
        }
        checks
    }
}

/// Checks `entry`, which is in `group`.
fn check(entry: &LoadBalancerEntry, group: &ServiceGroup<'_>) -> SourceCheck {
    let limit = if entry.allowed_sources.is_some() {
        "`allowedSources`"
    } else if entry.protocol == Protocol::Dns {
        "the limit to private addresses"
    } else {
        "the limit on client addresses in `config`"
    };
    let found = |enforced, reason, cause: &str| SourceCheck {
        enforced,
        reason,
        message: format!("{entry}: {limit} {cause}"),
    };
    let accepted_proxies =
        entry.proxy_protocol.as_ref().and_then(|proxy| proxy.accept_from.as_ref());
    let has_proxy_header = accepted_proxies.is_some_and(|networks| !networks.is_empty());
    let is_masqueraded = group.traffic_policy() == Some(TrafficPolicy::Cluster);
    let is_load_balancer = group.service_type() == ServiceType::LoadBalancer;

    if entry.host().is_some() {
        found(
            ConditionStatus::False,
            "BehindRouter",
            "cannot be enforced by the pods for `hostname`: they see the router's address, and so admit all of its \
             clients or none. Only OpenShift's router and ingress-nginx apply the list themselves. To have the pods \
             enforce it, use `nodeport` or `serviceType` in place of `hostname`",
        )
    } else if is_masqueraded && has_proxy_header {
        found(
            ConditionStatus::Unknown,
            "ProxyProtocol",
            "holds only if nothing but the proxy can reach the node port: with `externalTrafficPolicy: Cluster`, the \
             pods cannot tell the proxy from any other sender",
        )
    } else if is_masqueraded {
        found(
            ConditionStatus::False,
            "SourceNat",
            "cannot be enforced: with `externalTrafficPolicy: Cluster` the pods see a node's address, and so admit \
             every outside client or none; set `Local` wherever this Service's policy is set",
        )
    } else if entry.config.as_ref().is_some_and(Fragment::uses_real_ip) {
        found(
            ConditionStatus::Unknown,
            REAL_IP_REASON,
            "is applied to the address that `real_ip` takes from a header, and so holds only if `real_ip.from` has \
             nothing but your own proxies",
        )
    } else if is_load_balancer && !has_proxy_header {
        found(
            ConditionStatus::Unknown,
            "LoadBalancer",
            "holds only if the load balancer in front keeps the client's address; if it does not, have it send the \
             PROXY protocol, and set `proxyProtocol.acceptFrom`",
        )
    } else {
        found(ConditionStatus::True, "ClientAddressKept", "is applied to each client's own address")
    }
}
