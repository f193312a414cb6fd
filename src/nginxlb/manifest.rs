//! The metadata that every child object gets: its name, labels and owner reference.

use serde_json::{Value, json};

use super::{crd, kind::Kind, names, options::RenderOptions, resource::Resource, spec::StringMap};

/// One child object, as it should be applied.
#[derive(Clone)]
pub struct DesiredObject {
    pub kind: Kind,
    pub name: String,
    pub manifest: Value,
    /// For a Route or an Ingress, the name of the Service that it sends traffic to.
    pub backend_service: Option<String>,
}

impl Resource {
    /// Completes `manifest` with its type and metadata, and removes its null fields. Of the
    /// metadata that it already has, only the annotations are kept.
    pub(super) fn object(
        &self,
        options: &RenderOptions,
        kind: Kind,
        name: String,
        mut manifest: Value,
    ) -> DesiredObject {
        manifest["apiVersion"] = kind.api_version().into();
        manifest["kind"] = kind.to_string().into();
        // `blockOwnerDeletion` is not set, because it needs permission to update our finalizers.
        let owner_references = self.uid.as_ref().map(|uid| {
            json!([{
                "apiVersion": format!("{}/{}", crd::GROUP, crd::VERSION),
                "kind": crd::KIND,
                "name": self.name,
                "uid": uid,
                "controller": true,
            }])
        });
        let annotations = manifest["metadata"]["annotations"].take();
        manifest["metadata"] = json!({
            "name": name,
            "namespace": self.namespace,
            "labels": self.labels(options),
            "annotations": annotations,
            "ownerReferences": owner_references,
        });
        drop_nulls(&mut manifest);
        DesiredObject { kind, name, manifest, backend_service: None }
    }

    /// Returns the labels that select the resource's pods.
    pub(super) fn selector(&self) -> Value {
        json!({ names::SELECTOR_LABEL: names::label(&self.name) })
    }

    /// Returns the labels of the pods. They omit `app`, because the Service of an application with
    /// the same name as the resource would otherwise select our pods.
    pub(super) fn pod_labels(&self, options: &RenderOptions) -> StringMap {
        let mut labels = self.common_labels(options);
        labels.extend(self.spec.pod_labels.clone());
        labels
    }

    fn labels(&self, options: &RenderOptions) -> StringMap {
        let mut labels = self.common_labels(options);
        labels.entry("app".to_owned()).or_insert_with(|| names::label(&self.name));
        labels
    }

    fn common_labels(&self, options: &RenderOptions) -> StringMap {
        let mut labels = options.default_labels.clone();
        labels.extend(self.spec.common_labels.clone());
        let (key, value) = names::MANAGED_BY;
        labels.insert(key.to_owned(), value.to_owned());
        labels.insert(names::SELECTOR_LABEL.to_owned(), names::label(&self.name));
        labels
    }
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
