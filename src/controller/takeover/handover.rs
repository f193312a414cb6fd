//! Moves traffic off the earlier operator's pods before they are stopped.
//!
//! nginx closes its ports as soon as it is told to stop, while nodes still send traffic to it. So
//! all our pods start beside the old ones, the Services switch to select only our pods, and only
//! then does the rollout stop the old pods.

use kube::api::ListParams;

use crate::{
    controller::{cache::Children, cluster, object::ObjectStatus, owner::Owner},
    nginxlb::{DesiredState, Kind, names},
};

/// Returns whether the resource's selector matches a running pod of the earlier operator. Those
/// pods lack our label, so they are not in the cache.
pub async fn has_old_pods(owner: Owner<'_>) -> kube::Result<bool> {
    let labels =
        format!("{}={},!{}", names::SELECTOR_LABEL, names::label(owner.name), names::MANAGED_BY.0);
    let running = ListParams::default().labels(&labels).fields("status.phase=Running");
    let pods = cluster::with_timeout(owner.api(Kind::Pod).list_metadata(&running)).await?;
    Ok(pods.iter().any(|pod| pod.metadata.deletion_timestamp.is_none()))
}

/// Changes the desired state for the time in which old pods still run. The pod template is not
/// changed, so no pod is replaced when the handover ends.
pub fn adapt(desired: &mut DesiredState, children: &Children) {
    let ready_pods = children.values().filter(|child| {
        !child.is_terminating && matches!(&child.status, ObjectStatus::Pod(pod) if pod.is_ready)
    });
    let size = desired.size.unwrap_or(1);
    let are_all_ready = u32::try_from(ready_pods.count()).is_ok_and(|ready| ready >= size);
    for object in &mut desired.objects {
        match object.kind {
            Kind::Deployment => {
                let spec = &mut object.manifest["spec"];
                spec["strategy"]["rollingUpdate"]["maxSurge"] = "100%".into();
                spec["minReadySeconds"] = OVERLAP_SECONDS.into();
            }
            Kind::Service if are_all_ready => {
                let (key, value) = names::MANAGED_BY;
                object.manifest["spec"]["selector"][key] = value.into();
            }
            _ => {}
        }
    }
}

/// The time from when our first pod is ready until the first old pod is stopped. In that time the
/// rest of our pods must start, and the nodes must learn the Services' new endpoints.
const OVERLAP_SECONDS: u32 = 20;
