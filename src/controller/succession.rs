//! Decides how long a child that is no longer desired stays, so that it serves until its successor
//! does. No I/O.

use super::{
    cache::Children,
    object::{self, CachedObject, ObjectAddresses, ObjectStatus},
};
use crate::nginxlb::{DesiredObject, DesiredState, Kind};

/// Returns whether `child`, which is of `kind` and not in `desired`, has to stay for now.
pub fn awaits_successor(
    kind: Kind,
    child: &CachedObject,
    desired: &DesiredState,
    children: &Children,
) -> bool {
    let desired_of = |kind| desired.objects.iter().filter(move |object| object.kind == kind);
    let existing = |object: &DesiredObject| children.get(&(object.kind, object.name.clone()));
    let lacks_any = |kind| desired_of(kind).any(|object| existing(object).is_none());
    match (kind, &child.status) {
        // The Route API has appeared.
        (Kind::Ingress, _) => lacks_any(Kind::Route),
        (Kind::Service, ObjectStatus::Addresses(addresses)) => {
            lacks_any(Kind::Service)
                && !desired_of(Kind::Service).any(|next| wants_any(next, addresses))
        }
        (_, ObjectStatus::Rollout(old)) => {
            let successor = desired_of(desired.workload_kind()).find_map(existing);
            let Some(ObjectStatus::Rollout(new)) = successor.map(|child| &child.status) else {
                return true;
            };
            // The new pods cannot start while the old ones hold the ports of their nodes.
            let holds_ports = old.uses_host_network && desired.uses_host_network;
            !holds_ports && !new.is_complete(desired.size)
        }
        _ => false,
    }
}

/// Returns whether `service` asks for a node port or a cluster IP that another Service has.
fn wants_any(service: &DesiredObject, held: &ObjectAddresses) -> bool {
    let spec = &service.manifest["spec"];
    object::node_ports(spec).any(|port| held.node_ports.contains(&port))
        || held.cluster_ips.iter().any(|ip| spec["clusterIP"] == *ip)
}
