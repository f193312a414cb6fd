//! Checks the fields that decide a resource's objects. Those that decide its config are checked as
//! the config is rendered.

use std::{collections::BTreeSet, net::IpAddr};

use super::{
    hostname, names,
    options::{Permission, RenderOptions},
    resource::{InvalidSpec, Resource},
    spec::{LoadBalancerEntry, ServiceType, SharedService, Spec, TrafficPolicy},
};

pub fn check(resource: &Resource, options: &RenderOptions) -> Result<(), InvalidSpec> {
    let spec = &resource.spec;
    let mut errors = Vec::new();
    check_permissions(spec, options, &mut errors);
    if spec.fast_path.is_some() && !spec.host_network {
        errors.push("spec.fastPath: the fast path needs `hostNetwork: true`".to_owned());
    }
    check_pod_metadata(spec, &mut errors);
    if let Some(service) = &spec.service {
        check_shared_service(service, &spec.loadbalancers, &mut errors);
    }
    for (index, entry) in spec.loadbalancers.iter().enumerate() {
        if let Some(key) = hostname::conflicting_allow_list(entry) {
            errors.push(format!(
                "spec.loadbalancers[{index}] ({entry}): the annotation {key} would conflict with allowedSources; remove one of them"
            ));
        }
    }
    let mut regexes = BTreeSet::new();
    for fragment in spec.loadbalancers.iter().flat_map(|entry| &entry.config) {
        fragment.collect_regexes(&mut regexes);
    }
    if regexes.len() > MAX_REGEXES {
        errors.push(format!("spec.loadbalancers: the entries' `config` fields have more than {MAX_REGEXES} regexes in all"));
    }
    if errors.is_empty() { Ok(()) } else { Err(InvalidSpec(errors)) }
}

fn check_permissions(spec: &Spec, options: &RenderOptions, errors: &mut Vec<String>) {
    for permission in Permission::ALL {
        let (is_used, field, what, flag) = match permission {
            Permission::CustomImage => {
                (spec.image.is_some(), "image", "custom images are", "custom-image")
            }
            Permission::HostNetwork => {
                (spec.host_network, "hostNetwork", "the host's network is", "host-network")
            }
            Permission::DaemonSet => (spec.daemon_set, "daemonSet", "DaemonSets are", "daemon-set"),
            Permission::FastPath => {
                (spec.fast_path.is_some(), "fastPath", "the fast path is", "fast-path")
            }
        };
        if is_used && !options.permissions.contains(&permission) {
            errors.push(format!(
                "spec.{field}: {what} not allowed; remove the field, or run the controller with --allow-{flag}"
            ));
        }
    }
}

fn check_pod_metadata(spec: &Spec, errors: &mut Vec<String>) {
    for (field, labels) in [("commonLabels", &spec.common_labels), ("podLabels", &spec.pod_labels)]
    {
        for key in labels.keys().filter(|key| names::is_reserved_label(key)) {
            errors.push(format!(
                "spec.{field}: the controller finds its objects by the label {key}, so it cannot be set; remove it"
            ));
        }
        for (key, value) in labels.iter().filter(|(key, value)| !names::is_valid_label(key, value))
        {
            errors.push(format!(
                "spec.{field}: {key:?}: {value:?} is not a valid label; use up to 63 letters, digits, `-`, `_` and `.`"
            ));
        }
    }
    for key in spec.pod_annotations.keys().filter(|key| key.starts_with("fcloudy.com/")) {
        errors.push(format!("spec.podAnnotations: only the controller may set {key:?}; remove it"));
    }
}

fn check_shared_service(
    service: &SharedService,
    entries: &[LoadBalancerEntry],
    errors: &mut Vec<String>,
) {
    let cluster_ips =
        service.cluster_ip.iter().filter(|ip| *ip != "None").map(|ip| ("clusterIP", ip));
    let addresses = cluster_ips
        .chain(service.load_balancer_ip.iter().map(|ip| ("loadBalancerIP", ip)))
        .chain(service.external_ips.iter().map(|ip| ("externalIPs", ip)));
    for (field, text) in addresses.filter(|(_, text)| text.parse::<IpAddr>().is_err()) {
        errors.push(format!("spec.service.{field}: expected an IP address, but found {text:?}"));
    }
    let asks_for =
        |policy| entries.iter().any(|entry| entry.external_traffic_policy == Some(policy));
    if service.external_traffic_policy.is_none()
        && asks_for(TrafficPolicy::Local)
        && asks_for(TrafficPolicy::Cluster)
    {
        errors.push(
            "spec.service: the entries differ in their externalTrafficPolicy; set it here instead"
                .to_owned(),
        );
    }
    let Some(service_type) = service.requested_type() else { return };
    if service.needs_load_balancer() && service_type != ServiceType::LoadBalancer {
        errors.push(
            "spec.service: loadBalancerIP and loadBalancerClass need type LoadBalancer".to_owned(),
        );
    }
    for (index, entry) in entries.iter().enumerate() {
        if entry.service_type() > service_type {
            errors.push(format!(
                "spec.loadbalancers[{index}] ({entry}): this entry needs a Service of type {}, but spec.service.type is {service_type}; change one of them", entry.service_type()
            ));
        }
    }
}

/// A short regex can take tens of milliseconds to compile, and the controller does that for all its
/// tenants. This bounds one resource to a few seconds.
const MAX_REGEXES: usize = 100;
