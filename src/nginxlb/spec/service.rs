//! The fields of the spec that set up the Services in front of the pods.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{StringMap, values::or_default};

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SharedService {
    /// The type of the Service. The default is LoadBalancer if loadBalancerIP or loadBalancerClass is set, and otherwise the most exposed type of the entries.
    pub r#type: Option<ServiceType>,
    /// Annotations for the Service. They are added to the entries' serviceAnnotations.
    #[serde(default, deserialize_with = "or_default")]
    pub annotations: StringMap,
    /// A static cluster IP. It cannot be changed later.
    #[serde(rename = "clusterIP")]
    pub cluster_ip: Option<String>,
    /// The static IP address to ask the load balancer for.
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: Option<String>,
    /// The class of the load balancer. It cannot be changed later.
    pub load_balancer_class: Option<String>,
    /// More IP addresses for which the nodes accept the Service's traffic.
    #[serde(rename = "externalIPs", default, deserialize_with = "or_default")]
    #[schemars(length(max = 64))]
    pub external_ips: Vec<String>,
    /// The IP versions of the Service, with the primary one first.
    #[schemars(length(max = 2))]
    pub ip_families: Option<Vec<IpFamily>>,
    /// Whether the Service has addresses of one IP version or of both.
    pub ip_family_policy: Option<IpFamilyPolicy>,
    /// The Service's external traffic policy. It overrides those of the entries.
    pub external_traffic_policy: Option<TrafficPolicy>,
}

/// The variants are ordered from the least exposed to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema)]
pub enum ServiceType {
    #[serde(rename = "ClusterIP")]
    ClusterIp,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum TrafficPolicy {
    Cluster,
    Local,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
pub enum IpFamily {
    IPv4,
    IPv6,
}

#[derive(Clone, Copy, Deserialize, Serialize, JsonSchema)]
#[expect(clippy::enum_variant_names, reason = "these are Kubernetes' words")]
pub enum IpFamilyPolicy {
    SingleStack,
    PreferDualStack,
    RequireDualStack,
}

impl SharedService {
    /// Returns the type that these settings ask for, or `None` if they leave it to the entries.
    pub fn requested_type(&self) -> Option<ServiceType> {
        self.r#type.or(self.needs_load_balancer().then_some(ServiceType::LoadBalancer))
    }

    pub fn needs_load_balancer(&self) -> bool {
        self.load_balancer_ip.is_some() || self.load_balancer_class.is_some()
    }
}

impl fmt::Display for ServiceType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
