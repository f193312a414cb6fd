//! The summary that the cache keeps of each child object. Whole objects are not kept, which saves
//! memory, and a change that leaves the summary as it is causes no reconcile.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::{
    config::file_hash,
    nginxlb::{Kind, crd, names},
};

/// The pod annotation that the controller changes to make the kubelet refresh the pod's config. It
/// records which config was asked for, and how many times.
pub const REFRESH_ANNOTATION: &str = "fcloudy.com/config";

#[derive(Clone, PartialEq)]
pub struct CachedObject {
    pub uid: String,
    /// The name of the `NginxLB` that the object belongs to, or empty if there is none. For an
    /// autoscaler, it is the name of the Deployment that it scales.
    pub owner: String,
    /// The uid of the `NginxLB` in the object's owner references. It is empty for a pod, which a
    /// `ReplicaSet` owns.
    pub owner_uid: String,
    /// A hash of the object's uid, labels, annotations, owner, spec and data. If it is the same as
    /// after the last apply, the object has not drifted.
    pub fingerprint: u64,
    /// Whether the object is being deleted, or is a pod that has finished.
    pub is_terminating: bool,
    pub status: ObjectStatus,
}

/// The part of an object's status that the conditions depend on.
#[derive(Clone, PartialEq)]
pub enum ObjectStatus {
    None,
    Rollout(Rollout),
    Pod(PodStatus),
    ConfigFiles(ConfigFiles),
    Addresses(ObjectAddresses),
    Route(Admission),
}

/// The SHA-256 of each file in a resource's `ConfigMap`, as a pod reports it on `/status`.
#[derive(Clone, Default, PartialEq)]
pub struct ConfigFiles {
    pub config: String,
    /// The lists of upstreams, by their keys.
    pub upstream_lists: BTreeMap<String, String>,
}

/// The addresses of a Service or of an Ingress.
#[derive(Clone, PartialEq)]
pub struct ObjectAddresses {
    pub external: Vec<String>,
    pub cluster_ips: Vec<String>,
    pub node_ports: Vec<u64>,
    pub is_load_balancer: bool,
}

/// What the routers have said of a Route's current host.
#[derive(Clone, PartialEq)]
pub enum Admission {
    Pending,
    Admitted {
        host: String,
    },
    /// A router has refused the Route for this reason, and none has admitted it.
    Rejected(String),
}

/// The status of a Deployment or of a `DaemonSet`.
#[derive(Clone, Default, PartialEq)]
pub struct Rollout {
    /// Whether the counts describe the object's current generation.
    pub is_current: bool,
    pub uses_host_network: bool,
    /// For a `DaemonSet`, the number of nodes that should have a pod.
    pub replicas: i32,
    pub updated: i32,
    pub ready: i32,
    /// Why pods cannot be created, for example because a quota is exceeded.
    pub failure: Option<String>,
}

#[derive(Clone, PartialEq)]
pub struct PodStatus {
    /// The address of the pod's admin listener, or `None` if its container is not running.
    pub admin: Option<SocketAddr>,
    pub is_ready: bool,
    pub uses_host_network: bool,
    pub failure: Option<PodFailure>,
    /// The value of [`REFRESH_ANNOTATION`], or empty if the pod does not have it.
    pub last_refresh: String,
}

/// Why a pod cannot run. It stays the same while the kubelet alternates between retrying and
/// backing off, so that the resource's status does not flap.
#[derive(Clone, PartialEq)]
pub struct PodFailure {
    pub reason: &'static str,
    pub message: String,
}

impl CachedObject {
    pub fn new(kind: Kind, object: &Value) -> Self {
        let metadata = &object["metadata"];
        let is_nginxlb = |owner: &&Value| {
            owner["kind"] == crd::KIND && text(&owner["apiVersion"]).starts_with(crd::GROUP)
        };
        let owner = items(&metadata["ownerReferences"]).find(is_nginxlb).unwrap_or(&Value::Null);
        let owner_name = match kind {
            Kind::Pod => &metadata["annotations"][names::OWNER_ANNOTATION],
            Kind::HorizontalPodAutoscaler => scaled_deployment(object),
            _ => &owner["name"],
        };
        let fingerprint = hash(&[
            &metadata["uid"],
            &metadata["labels"],
            &metadata["annotations"],
            owner,
            &object["spec"],
            &object["data"],
        ]);
        let has_finished =
            matches!(object["status"]["phase"].as_str(), Some("Failed" | "Succeeded"));
        let status = match kind {
            Kind::ConfigMap => ObjectStatus::ConfigFiles(ConfigFiles::new(object)),
            Kind::Deployment | Kind::DaemonSet => ObjectStatus::Rollout(Rollout::new(kind, object)),
            Kind::Service | Kind::Ingress => ObjectStatus::Addresses(ObjectAddresses::new(object)),
            Kind::Pod => ObjectStatus::Pod(PodStatus::new(object)),
            Kind::Route => ObjectStatus::Route(Admission::new(object)),
            Kind::PodDisruptionBudget | Kind::HorizontalPodAutoscaler => ObjectStatus::None,
        };
        Self {
            uid: text(&metadata["uid"]),
            owner: text(owner_name),
            owner_uid: text(&owner["uid"]),
            fingerprint,
            is_terminating: !metadata["deletionTimestamp"].is_null() || has_finished,
            status,
        }
    }
}

impl ConfigFiles {
    fn new(config_map: &Value) -> Self {
        let mut files = Self::default();
        for (key, content) in config_map["data"].as_object().into_iter().flatten() {
            let hash = file_hash(content.as_str().unwrap_or_default());
            if key == names::CONFIG_KEY {
                files.config = hash;
            } else {
                files.upstream_lists.insert(key.clone(), hash);
            }
        }
        files
    }

    /// Returns a short text that differs whenever one of the files does.
    pub fn version(&self) -> String {
        format!("{:016x}", hash(&(&self.config, &self.upstream_lists)))
    }
}

impl ObjectAddresses {
    fn new(object: &Value) -> Self {
        let spec = &object["spec"];
        let assigned = items(&object["status"]["loadBalancer"]["ingress"])
            .filter_map(|ingress| ingress.get("ip").or(ingress.get("hostname")));
        Self {
            external: assigned.chain(items(&spec["externalIPs"])).map(text).collect(),
            cluster_ips: items(&spec["clusterIPs"]).map(text).filter(|ip| ip != "None").collect(),
            node_ports: node_ports(spec).collect(),
            is_load_balancer: spec["type"] == "LoadBalancer",
        }
    }
}

impl Rollout {
    /// Returns whether there are exactly `size` pods, all of them up to date and ready. Without a
    /// `size`, there has to be one on each node that should have one, and at least one in all.
    pub fn is_complete(&self, size: Option<u32>) -> bool {
        let size = size.map_or(i64::from(self.replicas.max(1)), i64::from);
        let counts = [self.replicas, self.updated, self.ready];
        self.is_current && counts.into_iter().all(|count| i64::from(count) == size)
    }

    fn new(kind: Kind, workload: &Value) -> Self {
        let status = &workload["status"];
        let [replicas, updated, ready] = if kind == Kind::DaemonSet {
            ["desiredNumberScheduled", "updatedNumberScheduled", "numberReady"]
        } else {
            ["replicas", "updatedReplicas", "readyReplicas"]
        };
        let count = |key| status[key].as_i64().and_then(|count| count.try_into().ok()).unwrap_or(0);
        let failure = items(&status["conditions"]).find(|condition| {
            condition["type"] == "ReplicaFailure" && condition["status"] == "True"
        });
        Self {
            is_current: status["observedGeneration"] == workload["metadata"]["generation"],
            uses_host_network: workload["spec"]["template"]["spec"]["hostNetwork"] == true,
            replicas: count(replicas),
            updated: count(updated),
            ready: count(ready),
            failure: failure.map(|failure| text(&failure["message"])),
        }
    }
}

impl Admission {
    fn new(route: &Value) -> Self {
        let host = &route["spec"]["host"];
        let admissions: Vec<_> = items(&route["status"]["ingress"])
            .filter(|router| router["host"] == *host)
            .flat_map(|router| items(&router["conditions"]))
            .filter(|condition| condition["type"] == "Admitted")
            .collect();
        if admissions.iter().any(|admission| admission["status"] == "True") {
            return Self::Admitted { host: text(host) };
        }
        match admissions.iter().find(|admission| admission["status"] == "False") {
            Some(refusal) => Self::Rejected(format!(
                "{} ({})",
                text(&refusal["message"]),
                text(&refusal["reason"])
            )),
            None => Self::Pending,
        }
    }
}

impl PodStatus {
    fn new(pod: &Value) -> Self {
        let is_ready = items(&pod["status"]["conditions"])
            .any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
        Self {
            admin: admin_address(pod),
            is_ready,
            uses_host_network: pod["spec"]["hostNetwork"] == true,
            failure: if is_ready { None } else { PodFailure::find(pod) },
            last_refresh: text(&pod["metadata"]["annotations"][REFRESH_ANNOTATION]),
        }
    }
}

impl PodFailure {
    /// Returns why `pod` is not ready, or `None` if it may just be starting.
    fn find(pod: &Value) -> Option<Self> {
        let container = our_container(&pod["status"]["containerStatuses"]);
        let waiting = &container["state"]["waiting"];
        match waiting["reason"].as_str() {
            Some(
                "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" | "InvalidImageName",
            ) => {
                let image = text(&our_container(&pod["spec"]["containers"])["image"]);
                let message = format!(
                    "the image {image} cannot be pulled; check its name, the registry and the pull secrets"
                );
                return Some(Self { reason: "ImagePullBackOff", message });
            }
            Some("CreateContainerConfigError" | "CreateContainerError") => {
                return Some(Self {
                    reason: "ContainerRefused",
                    message: text(&waiting["message"]),
                });
            }
            _ => {}
        }
        let terminated =
            container["state"].get("terminated").or(container["lastState"].get("terminated"));
        if let Some(terminated) = terminated {
            // The termination message is the end of the container's log.
            let log = text(&terminated["message"]);
            let reason = text(&terminated["reason"]);
            let cause = log.lines().find(|line| line.starts_with("error")).unwrap_or(&reason);
            let message = format!("a pod keeps exiting: {cause}");
            return Some(Self { reason: "CrashLoopBackOff", message });
        }
        let unschedulable = items(&pod["status"]["conditions"])
            .find(|condition| condition["reason"] == "Unschedulable")?;
        let message = format!("a pod cannot be scheduled: {}", text(&unschedulable["message"]));
        Some(Self { reason: "Unschedulable", message })
    }
}

fn admin_address(pod: &Value) -> Option<SocketAddr> {
    if !our_container(&pod["status"]["containerStatuses"])["state"]["running"].is_object() {
        return None;
    }
    let ip: IpAddr = pod["status"]["podIP"].as_str()?.parse().ok()?;
    let port = our_container(&pod["spec"]["containers"])["ports"][0]["containerPort"].as_u64()?;
    Some(SocketAddr::new(ip, port.try_into().ok()?))
}

/// Returns evenkeel's entry in a list of containers or container statuses, or null if it has none.
fn our_container(list: &Value) -> &Value {
    items(list).find(|container| container["name"] == names::CONTAINER).unwrap_or(&Value::Null)
}

/// Returns the name of the Deployment that an autoscaler scales, or null if it scales something else.
fn scaled_deployment(autoscaler: &Value) -> &Value {
    let target = &autoscaler["spec"]["scaleTargetRef"];
    if target["kind"] == "Deployment" { &target["name"] } else { &Value::Null }
}

/// Returns the node ports in the `spec` of a Service.
pub fn node_ports(spec: &Value) -> impl Iterator<Item = u64> {
    items(&spec["ports"]).filter_map(|port| port["nodePort"].as_u64())
}

/// Returns a hash of the JSON form of `value`.
pub fn hash(value: &impl serde::Serialize) -> u64 {
    xxh3_64(&serde_json::to_vec(value).unwrap_or_default())
}

/// Returns the items of a JSON array, or no items if `list` is anything else.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Returns a JSON string, or an empty string if `value` is anything else.
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
