//! The resource's `status`. The doc comments of these types go into the CRD.

#![allow(clippy::doc_markdown, reason = "the comments are read in a terminal")]

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The state of the load balancer, as the controller last observed it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// The generation of the spec that this status describes.
    pub observed_generation: i64,
    /// The number of pods.
    pub replicas: i32,
    /// The number of pods that are ready for traffic.
    pub ready_replicas: i32,
    /// The label selector of the pods, for use by an autoscaler.
    pub selector: String,
    /// The number of upstreams in all entries. A host name counts once for each of its addresses.
    pub upstreams: Option<u32>,
    /// The number of upstreams that have passed a health check, and that no pod reports as down or draining.
    pub healthy_upstreams: Option<u32>,
    /// The number of upstreams that get traffic without having passed a health check.
    pub unchecked_upstreams: Option<u32>,
    /// The IP addresses and host names at which clients reach the load balancer. Those for clients outside the cluster come first.
    pub addresses: Vec<String>,
    /// The first two addresses, separated by a comma. They are cluster IPs only if there are no others.
    pub address: Option<String>,
    /// Ready is true if every pod serves the current config. UpstreamsHealthy is true if every upstream is checked and none is down. Exposed is true if
    /// every Route is admitted, and every Ingress and LoadBalancer has an address. SourcesEnforced is true if allowedSources is checked against the real client's address.
    /// FastPathActive is true if every pod forwards its UDP, DNS and NTP in the kernel.
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    /// The type of the condition, such as Ready.
    pub r#type: String,
    /// Whether the condition holds: True, False or Unknown.
    pub status: ConditionStatus,
    /// The reason for the status, as one CamelCase word.
    pub reason: String,
    /// A human-readable explanation of the status.
    pub message: String,
    /// When the status last changed.
    pub last_transition_time: String,
    /// The generation of the spec that this condition describes.
    pub observed_generation: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
    #[default]
    Unknown,
}
