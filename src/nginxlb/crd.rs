//! Generates the `CustomResourceDefinition` of `NginxLB`.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{spec::Spec, status::Status};

pub const GROUP: &str = "fcloudy.com";
pub const VERSION: &str = "v1alpha1";
pub const KIND: &str = "NginxLB";
pub const PLURAL: &str = "nginxlbs";

/// Returns the manifest of the CRD.
pub fn generate() -> Value {
    // kubectl shows a column of priority 1 only with `-o wide`.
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
            // A CRD created through apiextensions v1beta1 has this set to true, and keeps it unless it is overwritten.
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
                    column("Address", "string", ".status.address", 0),
                    column("Size", "integer", ".spec.size", 0),
                    column("Pods", "integer", ".status.readyReplicas", 0),
                    column("Upstreams", "integer", ".status.upstreams", 0),
                    column("Healthy", "integer", ".status.healthyUpstreams", 0),
                    column("Unchecked", "integer", ".status.uncheckedUpstreams", 0),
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

/// Returns the schema of `T` in the form that a CRD needs.
fn schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::openapi3().with(|settings| {
        settings.inline_subschemas = true;
        settings.meta_schema = None;
    });
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    make_structural(&mut schema);
    if let Some(size) = schema.pointer_mut("/properties/size") {
        size["default"] = 1.into();
    }
    schema
}

/// Removes the keywords that a CRD does not need. That includes `default`, because the API server
/// would write each default into every stored resource.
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
