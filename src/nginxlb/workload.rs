//! Renders the object that runs the pods: a Deployment with its `PodDisruptionBudget`, or a
//! `DaemonSet`.

use serde_json::{Value, json};

use super::{kind::Kind, manifest::DesiredObject, pod::PodTemplate, resource::Resource};

/// Whether a rolling update starts each new pod before it stops an old one.
#[derive(Clone, Copy)]
pub enum UpdateOrder {
    StartFirst,
    StopFirst,
}

pub fn objects(template: &PodTemplate<'_>) -> Vec<DesiredObject> {
    let resource = template.resource;
    let object =
        |kind, manifest| resource.object(template.options, kind, resource.name.clone(), manifest);
    let mut spec = json!({
        "selector": { "matchLabels": resource.selector() },
        "template": template.render(),
    });
    let kind = if resource.spec.daemon_set { Kind::DaemonSet } else { Kind::Deployment };
    // On the host's network, the old pod has to free the node's ports first.
    let order =
        if resource.spec.host_network { UpdateOrder::StopFirst } else { UpdateOrder::StartFirst };
    set_update_order(kind, &mut spec, order);
    if kind == Kind::DaemonSet {
        // A drain leaves the pods of a DaemonSet alone, so they need no budget.
        return vec![object(kind, json!({ "spec": spec }))];
    }
    spec["replicas"] = resource.spec.size.into();
    vec![
        object(kind, json!({ "spec": spec })),
        object(Kind::PodDisruptionBudget, disruption_budget(resource)),
    ]
}

/// Sets the strategy in the `spec` of a Deployment or of a `DaemonSet`.
pub fn set_update_order(kind: Kind, spec: &mut Value, order: UpdateOrder) {
    let key = if kind == Kind::DaemonSet { "updateStrategy" } else { "strategy" };
    let limits = match order {
        UpdateOrder::StartFirst => json!({ "maxUnavailable": 0, "maxSurge": "25%" }),
        UpdateOrder::StopFirst => json!({ "maxUnavailable": 1, "maxSurge": 0 }),
    };
    spec[key] = json!({ "type": "RollingUpdate", "rollingUpdate": limits });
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
