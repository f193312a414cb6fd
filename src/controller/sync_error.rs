//! The reasons for which a reconcile cannot bring a resource's children to the desired state.

use super::{cluster, object::node_ports};
use crate::nginxlb::{DesiredObject, InvalidSpec, Kind};

/// Why a resource's children could not be brought to the desired state.
#[derive(Clone)]
pub struct SyncError {
    /// The kind of the child that failed, or `None` if no child could be applied.
    pub kind: Option<Kind>,
    pub reason: &'static str,
    pub message: String,
}

impl SyncError {
    /// An object with the child's name exists, and the resource does not own it.
    pub fn name_taken(DesiredObject { kind, name, .. }: &DesiredObject) -> Self {
        let message = format!(
            "the {kind} {name} is not owned by this NginxLB, so nothing was created or deleted; delete the {kind}, or rename the resource"
        );
        Self { kind: Some(*kind), reason: "NameTaken", message }
    }

    /// A Route or an Ingress cannot be created, because its Service does not exist yet.
    pub fn waiting_for_service(
        DesiredObject { kind, name, .. }: &DesiredObject,
        service: &str,
    ) -> Self {
        let message = format!("the {kind} {name} is waiting for the Service {service}");
        Self { kind: Some(*kind), reason: "Waiting", message }
    }

    /// The pods behind the resource's `upstreamService` fields are not known.
    pub fn endpoints_unknown(cause: &str) -> Self {
        let message = format!(
            "cannot list the namespace's Services and EndpointSlices: {cause}; the existing objects were not changed"
        );
        Self { kind: None, reason: "EndpointsUnknown", message }
    }

    /// A request for the child failed. A node port that is in use gets a reason of its own.
    pub fn apply_failed(
        DesiredObject { kind, name, manifest, .. }: &DesiredObject,
        error: &kube::Error,
    ) -> Self {
        let cause = cluster::error_message(error);
        let taken_port = node_ports(&manifest["spec"])
            .find(|port| cause.contains(&format!("{port}: provided port is already allocated")));
        if let Some(port) = taken_port {
            let message = format!(
                "node port {port} is taken by another Service, so {name} cannot use it; free the port, or change `nodeport`"
            );
            return Self { kind: Some(*kind), reason: "NodePortTaken", message };
        }
        let message = format!("cannot apply the {kind} {name}: {cause}");
        Self { kind: Some(*kind), reason: "ApplyFailed", message }
    }
}

impl From<InvalidSpec> for SyncError {
    fn from(invalid: InvalidSpec) -> Self {
        let message = format!("{invalid}; the existing objects were not changed");
        Self { kind: None, reason: "InvalidSpec", message }
    }
}
