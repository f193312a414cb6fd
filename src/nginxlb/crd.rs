//! The `CustomResourceDefinition`.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{spec::Spec, status::Status};

pub const GROUP: &str = "fcloudy.com";
pub const VERSION: &str = "v1alpha1";
pub const KIND: &str = "NginxLB";
pub const PLURAL: &str = "nginxlbs";

pub(super) const DURATION: &str = "^([0-9]+(ms|s|m|h|d) ?)+$";

pub(super) const HOST: &str = "^[A-Za-z0-9._-]+(:[0-9]+)?$";

pub(super) const OBJECT_NAME: &str = "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$";

/// A host, a port from 1 to 65535 or none, and parameters.
pub(super) const UPSTREAM: &str = concat!(
    r"^\s*(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+)",
    "(:([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?",
    r"(\s+(backup|down|resolve|(weight|max_conns|max_fails)=[0-9]+|fail_timeout=[0-9a-z]+))*\s*$"
);

pub fn generate() -> Value {
    let column = |name, kind, path: &str, priority| json!({ "name": name, "type": kind, "jsonPath": path, "priority": priority });
    let ready = |field| format!(r#".status.conditions[?(@.type=="Ready")].{field}"#);
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{PLURAL}.{GROUP}") },
        "spec": {
            "group": GROUP,
            "names": { "kind": KIND, "listKind": format!("{KIND}List"), "plural": PLURAL, "singular": KIND.to_lowercase() },
            "scope": "Namespaced",
            // A CRD from before apiextensions v1 has it true, and keeps that unless told.
            "preserveUnknownFields": false,
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {
                    "status": {},
                    "scale": { "specReplicasPath": ".spec.size", "statusReplicasPath": ".status.replicas", "labelSelectorPath": ".status.selector" },
                },
                "additionalPrinterColumns": [
                    column("Ready", "string", &ready("status"), 0),
                    column("Reason", "string", &ready("reason"), 0),
                    column("Size", "integer", ".spec.size", 0),
                    column("Pods", "integer", ".status.readyReplicas", 0),
                    column("Upstreams", "integer", ".status.upstreams", 0),
                    column("Healthy", "integer", ".status.healthyUpstreams", 0),
                    column("Age", "date", ".metadata.creationTimestamp", 0),
                    column("Message", "string", &ready("message"), 1),
                ],
                "schema": { "openAPIV3Schema": {
                    "description": "A load balancer for TCP, UDP, HTTP, DNS and NTP, run by evenkeel.",
                    "type": "object",
                    "required": ["spec"],
                    "properties": { "spec": schema::<Spec>(), "status": schema::<Status>() },
                } },
            }],
        },
    })
}

pub(super) fn list_rules() -> Value {
    let overlap = "(a.protocol in ['UDP', 'NTP']) == (b.protocol in ['UDP', 'NTP']) || (a.protocol == 'DNS' && !has(a.tls)) || (b.protocol == 'DNS' && !has(b.tls))";
    rules(&[
        (
            &format!("self.all(a, self.exists_one(b, a.port == b.port && ({overlap})))"),
            "two entries use the same port, both over TCP or both over UDP",
        ),
        (
            "self.all(a, !has(a.nodeport) || self.all(b, !has(b.nodeport) || a.nodeport != b.nodeport || a.port == b.port))",
            "two ports have the same nodeport",
        ),
    ])
}

pub(super) fn entry_rules() -> Value {
    rules(&[
        (
            "!(self.protocol in ['TCP', 'UDP']) || self.upstreams.all(upstream, upstream.contains(':'))",
            "a TCP or UDP upstream needs a port",
        ),
        (
            "!has(self.tls) || !(self.protocol in ['UDP', 'NTP'])",
            "tls needs protocol HTTP, TCP or DNS",
        ),
        ("!has(self.upstreamHost) || self.protocol == 'HTTP'", "upstreamHost needs protocol HTTP"),
        (
            "!has(self.nodeport) || !has(self.serviceType) || self.serviceType != 'ClusterIP'",
            "a ClusterIP Service has no nodeport",
        ),
    ])
}

fn rules(rules: &[(&str, &str)]) -> Value {
    rules.iter().map(|(rule, message)| json!({ "rule": rule, "message": message })).collect()
}

fn schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::openapi3()
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None));
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    make_structural(&mut schema);
    if let Some(size) = schema.pointer_mut("/properties/size") {
        size["default"] = 1.into();
    }
    schema
}

/// Takes out what Kubernetes has no use for. A default would be written into every stored resource.
fn make_structural(schema: &mut Value) {
    let Some(keys) = schema.as_object_mut() else { return };
    keys.retain(|key, _| !["title", "nullable", "default", "format"].contains(&key.as_str()));
    for (key, value) in keys {
        match (key.as_str(), value) {
            ("properties", Value::Object(fields)) => fields.values_mut().for_each(make_structural),
            ("items" | "additionalProperties", inner) => make_structural(inner),
            ("enum", Value::Array(words)) => words.retain(|word| !word.is_null()),
            ("description", Value::String(text)) => *text = text.replace('\n', " "),
            _ => {}
        }
    }
}
