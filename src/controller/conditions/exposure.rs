//! Computes the `Exposed` condition and the resource's addresses from its Services, Routes and
//! Ingresses.

use super::condition;
use crate::{
    controller::{
        cache::Children,
        object::{Admission, ObjectStatus},
        sync_error::SyncError,
    },
    nginxlb::{
        DesiredObject, DesiredState, Kind,
        status::{
            Condition,
            ConditionStatus::{False, True, Unknown},
        },
    },
};

/// The addresses at which clients reach a resource.
#[derive(Default)]
pub struct Addresses {
    external: Vec<String>,
    cluster_ips: Vec<String>,
}

/// Returns the `Exposed` condition, or `None` if the resource has no Route, Ingress or
/// `LoadBalancer`.
pub fn exposure(
    desired: &DesiredState,
    children: &Children,
    errors: &[SyncError],
) -> Option<Condition> {
    let is_exposing = |object: &&DesiredObject| {
        object.backend_service.is_some() || object.manifest["spec"]["type"] == "LoadBalancer"
    };
    let objects: Vec<_> = desired.objects.iter().filter(is_exposing).collect();
    let last_kind = objects.last()?.kind;
    let is_about_exposure =
        |error: &&SyncError| objects.iter().any(|object| error.kind == Some(object.kind));
    if let Some(error) = errors.iter().find(is_about_exposure) {
        return Some(condition(EXPOSED, False, error.reason, &error.message));
    }
    if let Some(problem) = objects.iter().find_map(|object| problem_of(object, children)) {
        return Some(problem);
    }
    let (reason, message) = match last_kind {
        Kind::Route => ("Route", "each hostname has a Route that a router has admitted"),
        Kind::Ingress => (
            "Ingress",
            "the cluster has no Route API, so each hostname has an Ingress, with an address",
        ),
        _ => ("LoadBalancer", "each LoadBalancer has an address"),
    };
    Some(condition(EXPOSED, True, reason, message))
}

/// Returns the condition that says why `object` exposes nothing, if that is so.
fn problem_of(
    DesiredObject { kind, name, .. }: &DesiredObject,
    children: &Children,
) -> Option<Condition> {
    let child = children.get(&(*kind, name.clone()));
    let (status, reason, message) = match child.map(|child| &child.status) {
        None => (
            False,
            "Waiting",
            format!("the {kind} {name} is waiting for the resource's other objects"),
        ),
        Some(ObjectStatus::Route(Admission::Rejected(cause))) => {
            (False, "RouteRejected", format!("no router has admitted the Route {name}: {cause}"))
        }
        Some(ObjectStatus::Route(Admission::Pending)) => {
            (Unknown, "NotAdmitted", format!("no router has looked at the Route {name} yet"))
        }
        Some(ObjectStatus::Addresses(addresses)) if addresses.external.is_empty() => {
            let advice = if *kind == Kind::Ingress {
                "check that an ingress controller serves its class, which `ingressClassName` sets"
            } else {
                "check that the cluster has a load balancer for its class"
            };
            (
                False,
                "NoAddress",
                format!("the {kind} {name} has no external address; if that lasts, {advice}"),
            )
        }
        Some(_) => return None,
    };
    Some(condition(EXPOSED, status, reason, &message))
}

impl Addresses {
    pub fn of(children: &Children) -> Self {
        let mut all = Self::default();
        for child in children.values().filter(|child| !child.is_terminating) {
            match &child.status {
                ObjectStatus::Addresses(addresses) => {
                    add_new(&mut all.external, addresses.external.iter().cloned());
                    // The cluster IP of a LoadBalancer would pass for the address that it waits for.
                    if !addresses.is_load_balancer {
                        add_new(&mut all.cluster_ips, addresses.cluster_ips.iter().cloned());
                    }
                }
                ObjectStatus::Route(Admission::Admitted { host }) => {
                    add_new(&mut all.external, [host.clone()])
                }
                ObjectStatus::Pod(pod) if pod.uses_host_network && pod.is_ready => {
                    add_new(&mut all.external, pod.admin.map(|admin| admin.ip().to_string()));
                }
                _ => {}
            }
        }
        all
    }

    /// Returns the text for the column of `kubectl get`. It has cluster IPs only if there is no
    /// other address.
    pub fn summary(&self) -> Option<String> {
        let list = if self.external.is_empty() { &self.cluster_ips } else { &self.external };
        let shown = list[..list.len().min(MAX_SHOWN)].join(",");
        let more = if list.len() > MAX_SHOWN { ",..." } else { "" };
        if list.is_empty() { None } else { Some(shown + more) }
    }

    pub fn into_list(self) -> Vec<String> {
        [self.external, self.cluster_ips].concat()
    }
}

fn add_new(list: &mut Vec<String>, addresses: impl IntoIterator<Item = String>) {
    for address in addresses {
        if list.len() < MAX_ADDRESSES && !list.contains(&address) {
            list.push(address);
        }
    }
}

const EXPOSED: &str = "Exposed";

/// Bounds the external addresses in the status, and the cluster IPs too. A `DaemonSet` can have an
/// address on each of thousands of nodes.
const MAX_ADDRESSES: usize = 32;

/// More addresses would push the other columns of `kubectl get` off the screen.
const MAX_SHOWN: usize = 2;
