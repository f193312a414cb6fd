//! The resource's `spec`. The CRD is generated from these types, so their doc comments are what
//! `kubectl explain` shows.

#![allow(clippy::doc_markdown, reason = "the comments are read in a terminal")]

mod backend;
mod entry;
mod pod;
mod service;
mod values;

use schemars::JsonSchema;
use serde::Deserialize;

use self::values::{number, or_default};
pub use self::{
    backend::{Backend, Balance, CaSource, HealthCheck, UpstreamService, UpstreamTls},
    entry::{ForwardingHeaders, LoadBalancerEntry, Protocol, Route, Tls, Transport},
    pod::{FastPath, LocalObjectReference, Log, PullPolicy, Quantities, Resources},
    service::{ServiceType, SharedService, TrafficPolicy},
    values::{IntOrString, Port, RawObject, StringMap},
};
use super::validation::list_rules;

/// The ports to load-balance, and the settings of the pods that serve them.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    /// The number of balancer pods. It has no effect with daemonSet.
    #[serde(default = "one", deserialize_with = "number")]
    #[schemars(range(max = 10_000))]
    pub size: u32,
    /// The ports to serve, with one entry for each port and protocol.
    #[serde(default, deserialize_with = "or_default")]
    #[schemars(length(max = 128), extend("x-kubernetes-validations" = list_rules()))]
    pub loadbalancers: Vec<LoadBalancerEntry>,
    /// Ignored. It is accepted so that resources written for the nginx-based operator apply unchanged.
    #[serde(rename = "nginx_image")]
    pub nginx_image: Option<String>,
    /// The evenkeel image to run instead of the controller's default. The controller must run with --allow-custom-image.
    #[schemars(length(min = 1))]
    pub image: Option<String>,
    /// The pull policy for the image, as in a container's spec.
    pub image_pull_policy: Option<PullPolicy>,
    /// Secrets in this namespace with credentials for pulling the image.
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
    /// The resource requests and limits of each pod. A CPU limit also sets the number of worker threads.
    pub resources: Option<Resources>,
    /// Labels that a node must have to run the pods.
    pub node_selector: Option<StringMap>,
    /// The pods' tolerations, as in a pod's spec.
    pub tolerations: Option<Vec<RawObject>>,
    /// The pods' affinity, as in a pod's spec.
    pub affinity: Option<RawObject>,
    /// The pods' spread constraints, as in a pod's spec. By default, the pods are spread over nodes and zones where possible.
    pub topology_spread_constraints: Option<Vec<RawObject>>,
    /// The pods' priority class.
    pub priority_class_name: Option<String>,
    /// The class of the Ingress that is created for a hostname on a cluster without the Route API.
    pub ingress_class_name: Option<String>,
    /// Creates one Service for all ports, so that they share an address. Without it, each port has a Service of its own.
    pub service: Option<SharedService>,
    /// Labels for every object of this resource, and for its pods.
    #[serde(default, deserialize_with = "or_default")]
    pub common_labels: StringMap,
    /// Labels for the pods.
    #[serde(default, deserialize_with = "or_default")]
    pub pod_labels: StringMap,
    /// Annotations for the pods.
    #[serde(default, deserialize_with = "or_default")]
    pub pod_annotations: StringMap,
    /// The pods' service account. Its token is never mounted.
    pub service_account_name: Option<String>,
    /// The settings of the pods' logs.
    #[serde(default, deserialize_with = "or_default")]
    pub log: Log,
    /// Whether the pods listen on their nodes' own addresses. The controller must run with --allow-host-network.
    #[serde(default, deserialize_with = "or_default")]
    pub host_network: bool,
    /// Whether one pod runs on each node that matches, regardless of size. The controller must run with --allow-daemon-set.
    #[serde(default, deserialize_with = "or_default")]
    pub daemon_set: bool,
    /// Forwards UDP, DNS and NTP in the kernel. This needs hostNetwork, and the controller must run with --allow-fast-path.
    pub fast_path: Option<FastPath>,
    /// The port for the pods' probes, status and metrics. The default is 9900, or with hostNetwork a port from 20000 to 29999 that follows from the resource's namespace and name.
    pub admin_port: Option<Port>,
}

fn one() -> u32 {
    1
}
