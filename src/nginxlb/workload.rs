//! Renders the object that runs the pods: a Deployment with its `PodDisruptionBudget`, or a
//! `DaemonSet`.

use serde_json::{Value, json};

use super::{kind::Kind, manifest::DesiredObject, pod::PodTemplate, resource::Resource};

pub fn objects(template: &PodTemplate<'_>) -> Vec<DesiredObject> {
    let resource = template.resource;
    let object =
        |kind, manifest| resource.object(template.options, kind, resource.name.clone(), manifest);
    let mut spec = json!({
        "selector": { "matchLabels": resource.selector() },
        "template": template.render(),
    });
    if resource.spec.daemon_set {
        spec["updateStrategy"] = rolling_update(resource);
        // A drain leaves the pods of a DaemonSet alone, so they need no budget.
        return vec![object(Kind::DaemonSet, json!({ "spec": spec }))];
    }
    spec["replicas"] = resource.spec.size.into();
    spec["strategy"] = rolling_update(resource);
    vec![
        object(Kind::Deployment, json!({ "spec": spec })),
        object(Kind::PodDisruptionBudget, disruption_budget(resource)),
    ]
}

/// Returns a strategy that starts each new pod before an old one stops. That is impossible on the
/// host's network, where the old pod has to free the node's ports first.
fn rolling_update(resource: &Resource) -> Value {
    let limits = if resource.spec.host_network {
        json!({ "maxUnavailable": 1, "maxSurge": 0 })
    } else {
        json!({ "maxUnavailable": 0, "maxSurge": "25%" })
    };
    json!({ "type": "RollingUpdate", "rollingUpdate": limits })
}

/// Returns a budget that always lets one pod be evicted, so that a resource with a single pod does
/// not block the drain of its node.
fn disruption_budget(resource: &Resource) -> Value {
    json!({ "spec": {
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
        "selector": { "matchLabels": resource.selector() },
    } })
}
