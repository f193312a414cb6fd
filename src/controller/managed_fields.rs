//! Takes sole ownership of the fields that must be exactly as we render them. No I/O.
//!
//! A server-side apply removes only the fields that its own manager has set before. It would keep a
//! container or a Service port that another manager added, whether that was a user or the earlier
//! operator. So those fields are first moved to our entry in `metadata.managedFields`. All other
//! fields keep their managers, so an annotation or a Route's certificate added by hand survives.

use serde_json::{Value, json};

use super::{cluster::FIELD_MANAGER, object::items};
use crate::nginxlb::Kind;

/// Returns `managed_fields` with the exclusive fields of `kind` moved to our entry. Returns `None`
/// if no other manager owns any of them.
pub fn claim(kind: Kind, managed_fields: &Value) -> Option<Value> {
    let (ours, mut others): (Vec<_>, Vec<_>) = items(managed_fields).cloned().partition(is_ours);
    let mut ours = ours.into_iter().next().unwrap_or_else(|| {
        json!({
            "manager": FIELD_MANAGER,
            "operation": "Apply",
            "apiVersion": kind.api_version(),
            "fieldsType": "FieldsV1",
        })
    });
    let mut has_moved = false;
    for their_fields in others.iter_mut().filter_map(|entry| entry.get_mut("fieldsV1")) {
        for pointer in exclusive_fields(kind) {
            let Some(fields) = remove(their_fields, pointer) else { continue };
            let mut destination = &mut ours["fieldsV1"];
            for key in pointer.split('/').skip(1) {
                destination = &mut destination[key];
            }
            merge(destination, fields);
            has_moved = true;
        }
    }
    if !has_moved {
        return None;
    }
    others.push(ours);
    Some(others.into())
}

/// Returns the fields that no other manager may own, as JSON pointers into `fieldsV1`.
fn exclusive_fields(kind: Kind) -> &'static [&'static str] {
    match kind {
        Kind::ConfigMap => &["/f:data"],
        Kind::Deployment | Kind::DaemonSet => {
            &["/f:spec/f:template/f:spec/f:containers", "/f:spec/f:template/f:spec/f:volumes"]
        }
        Kind::Service => &["/f:spec/f:ports"],
        Kind::PodDisruptionBudget => &["/f:spec/f:minAvailable"],
        Kind::Route | Kind::Ingress | Kind::Pod | Kind::HorizontalPodAutoscaler => &[],
    }
}

fn is_ours(entry: &Value) -> bool {
    entry["manager"] == FIELD_MANAGER
        && entry["operation"] == "Apply"
        && entry["subresource"].is_null()
}

/// Removes and returns the value at `pointer`.
fn remove(fields: &mut Value, pointer: &str) -> Option<Value> {
    let (parent, key) = pointer.rsplit_once('/')?;
    fields.pointer_mut(parent)?.as_object_mut()?.remove(key)
}

/// Adds `fields` to the field set `into`, recursively.
fn merge(into: &mut Value, fields: Value) {
    match (into, fields) {
        (Value::Object(existing), Value::Object(fields)) => {
            for (key, inner) in fields {
                merge(existing.entry(key).or_insert(Value::Null), inner);
            }
        }
        (into, fields) => *into = fields,
    }
}
