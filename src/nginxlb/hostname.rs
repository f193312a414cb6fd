//! Renders the Route or the Ingress that exposes an entry's `hostname`.

use serde_json::{Value, json};

use super::{
    kind::Kind,
    manifest::DesiredObject,
    names,
    options::{Exposure, RenderOptions},
    resource::Resource,
    services,
    spec::{LoadBalancerEntry, StringMap, Transport},
};

/// Returns the Route or Ingress for the hostname of `entry`, or `None` if it has no hostname.
pub fn route_or_ingress(
    resource: &Resource,
    entry: &LoadBalancerEntry,
    options: &RenderOptions,
) -> Option<DesiredObject> {
    let host = entry.host()?;
    let port = entry.port.get();
    let port_name = services::port_name(entry, Transport::Tcp);
    let service = services::name_for(resource, entry);
    let object = match options.exposure {
        Exposure::Route => {
            let annotations = annotations(entry, &entry.route_annotations, ROUTE_ALLOW_LIST, " ");
            let manifest = json!({
                "metadata": { "annotations": annotations },
                "spec": {
                    "host": host,
                    "port": { "targetPort": port_name },
                    "to": { "kind": "Service", "name": service },
                    "tls": entry.tls.is_some().then(|| json!({ "termination": "passthrough" })),
                },
            });
            resource.object(options, Kind::Route, names::route(&resource.name, port), manifest)
        }
        Exposure::Ingress => {
            let annotations =
                annotations(entry, &entry.ingress_annotations, INGRESS_ALLOW_LIST, ",");
            let backend = json!({ "service": { "name": service, "port": { "name": port_name } } });
            let path = json!({ "path": "/", "pathType": "Prefix", "backend": backend });
            let secret = entry.tls.as_ref().map(|tls| &tls.secret_name);
            let manifest = json!({
                "metadata": { "annotations": annotations },
                "spec": {
                    "ingressClassName": resource.spec.ingress_class_name,
                    "rules": [{ "host": host, "http": { "paths": [path] } }],
                    "tls": secret.map(|secret| json!([{ "hosts": [host], "secretName": secret }])),
                },
            });
            resource.object(options, Kind::Ingress, names::ingress(&resource.name, port), manifest)
        }
    };
    Some(DesiredObject { backend_service: Some(service), ..object })
}

/// Returns an annotation of `entry` that would replace the list which `allowedSources` gives to the
/// router.
pub fn conflicting_allow_list(entry: &LoadBalancerEntry) -> Option<&String> {
    entry.allowed_sources.as_ref()?;
    let mut keys = entry.route_annotations.keys().chain(entry.ingress_annotations.keys());
    keys.find(|key| ALLOW_LISTS.contains(&key.as_str()))
}

/// Returns the `own` annotations of the Route or Ingress, or null if it has none. Only the router
/// sees the client's address, so it also gets `allowedSources`, in the annotation `allow_list`.
fn annotations(
    entry: &LoadBalancerEntry,
    own: &StringMap,
    allow_list: &str,
    separator: &str,
) -> Value {
    let mut annotations = own.clone();
    if let Some(sources) = &entry.allowed_sources {
        annotations.insert(allow_list.to_owned(), sources.join(separator));
    }
    if annotations.is_empty() { Value::Null } else { json!(annotations) }
}

const ROUTE_ALLOW_LIST: &str = "haproxy.router.openshift.io/ip_whitelist";

const INGRESS_ALLOW_LIST: &str = "nginx.ingress.kubernetes.io/whitelist-source-range";

/// The two annotations above, and their newer names.
const ALLOW_LISTS: [&str; 4] = [
    ROUTE_ALLOW_LIST,
    INGRESS_ALLOW_LIST,
    "haproxy.router.openshift.io/ip_allowlist",
    "nginx.ingress.kubernetes.io/allowlist-source-range",
];
