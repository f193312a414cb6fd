//! Renders the Services in front of the pods: one for each port, or one for all ports.

use std::collections::BTreeMap;

use serde_json::json;

use super::{
    kind::Kind,
    manifest::DesiredObject,
    names,
    options::RenderOptions,
    resource::Resource,
    spec::{LoadBalancerEntry, Protocol, ServiceType, SharedService, TrafficPolicy, Transport},
};

/// The entries that share one Service.
pub struct ServiceGroup<'a> {
    /// The name of the Service.
    pub name: String,
    pub entries: Vec<&'a LoadBalancerEntry>,
    resource: &'a Resource,
}

/// Returns a group for each of the resource's Services.
pub fn groups(resource: &Resource) -> Vec<ServiceGroup<'_>> {
    let mut by_port = BTreeMap::<_, ServiceGroup<'_>>::new();
    for entry in &resource.spec.loadbalancers {
        let port = if resource.spec.service.is_some() { None } else { Some(entry.port) };
        let new_group =
            || ServiceGroup { name: name_for(resource, entry), entries: Vec::new(), resource };
        by_port.entry(port).or_insert_with(new_group).entries.push(entry);
    }
    by_port.into_values().collect()
}

/// Returns the name of the Service that has the port of `entry`.
pub fn name_for(resource: &Resource, entry: &LoadBalancerEntry) -> String {
    match resource.spec.service {
        Some(_) => names::shared_service(&resource.name),
        None => names::service(&resource.name, entry.port.get()),
    }
}

impl ServiceGroup<'_> {
    pub fn service(&self, options: &RenderOptions) -> DesiredObject {
        let mut ports = Vec::new();
        for entry in &self.entries {
            let is_https = entry.protocol == Protocol::Http && entry.tls.is_some();
            for &transport in entry.transports() {
                ports.push(json!({
                    "name": port_name(entry, transport),
                    "protocol": transport,
                    "port": entry.port,
                    // A named port would have to be in the pod template, so adding one would restart the pods.
                    "targetPort": entry.port,
                    "nodePort": entry.nodeport,
                    "appProtocol": is_https.then_some("https"),
                }));
            }
        }
        let mut annotations: BTreeMap<_, _> =
            self.entries.iter().flat_map(|entry| &entry.service_annotations).collect();
        let mut spec = json!({
            "type": self.service_type(),
            "selector": self.resource.selector(),
            "ports": ports,
            "externalTrafficPolicy": self.traffic_policy(),
        });
        if let Some(shared) = self.shared() {
            annotations.extend(&shared.annotations);
            spec["clusterIP"] = json!(shared.cluster_ip);
            spec["loadBalancerIP"] = json!(shared.load_balancer_ip);
            spec["loadBalancerClass"] = json!(shared.load_balancer_class);
            spec["externalIPs"] = json!(self.has_external_ips().then_some(&shared.external_ips));
            spec["ipFamilies"] = json!(shared.ip_families);
            spec["ipFamilyPolicy"] = json!(shared.ip_family_policy);
        }
        let manifest = json!({
            "metadata": { "annotations": (!annotations.is_empty()).then_some(annotations) },
            "spec": spec,
        });
        self.resource.object(options, Kind::Service, self.name.clone(), manifest)
    }

    /// Returns the type that `spec.service` asks for, or else the most exposed type of the entries.
    pub fn service_type(&self) -> ServiceType {
        let of_entries = self.entries.iter().map(|entry| entry.service_type()).max();
        self.requested_type().or(of_entries).unwrap_or(ServiceType::ClusterIp)
    }

    /// Returns the `externalTrafficPolicy`, or `None` to leave it unset. It defaults to `Local` if
    /// an entry needs the client's address.
    pub fn traffic_policy(&self) -> Option<TrafficPolicy> {
        if !self.is_exposed() {
            return None;
        }
        let of_entries = self.entries.iter().find_map(|entry| entry.external_traffic_policy);
        let explicit =
            self.shared().and_then(|shared| shared.external_traffic_policy).or(of_entries);
        let needs_client_address = self
            .entries
            .iter()
            .any(|entry| entry.protocol == Protocol::Ntp || entry.limits_sources());
        explicit.or(needs_client_address.then_some(TrafficPolicy::Local))
    }

    /// Returns whether the Service exposes `entry` outside the cluster, although nothing in the
    /// spec asks for that for this entry.
    pub fn exposes_unasked(&self, entry: &LoadBalancerEntry) -> bool {
        let is_asked_for_all = self.requested_type().is_some() || self.has_external_ips();
        let is_asked = entry.service_type() != ServiceType::ClusterIp
            || (is_asked_for_all && entry.service_type.is_none());
        self.is_exposed() && !is_asked
    }

    /// Returns whether the Service can be reached from outside the cluster.
    fn is_exposed(&self) -> bool {
        self.service_type() != ServiceType::ClusterIp || self.has_external_ips()
    }

    fn has_external_ips(&self) -> bool {
        self.shared().is_some_and(|shared| !shared.external_ips.is_empty())
    }

    fn requested_type(&self) -> Option<ServiceType> {
        self.shared()?.requested_type()
    }

    fn shared(&self) -> Option<&SharedService> {
        self.resource.spec.service.as_ref()
    }
}

/// Returns the name of a Service port. These are the earlier operator's names, because Kubernetes
/// keeps an allocated node port only while the port's name stays the same.
pub fn port_name(entry: &LoadBalancerEntry, transport: Transport) -> String {
    let prefix = if entry.protocol == Protocol::Http { "http" } else { transport.lower_case() };
    format!("{prefix}-{}", entry.port.get())
}
