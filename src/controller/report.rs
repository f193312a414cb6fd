//! Puts together a resource's status from what one reconcile has found. No I/O.

use super::{
    cache::Children,
    conditions::{self, Addresses},
    endpoints::ListsByPort,
    object::{ObjectStatus, Rollout},
    owner::Owner,
    pods::PodReport,
    sync_error::SyncError,
};
use crate::nginxlb::{
    DesiredState, Kind, SourceCheck, Warning, crd, names,
    status::{ConditionStatus, Status},
};

pub struct Findings<'a> {
    pub owner: Owner<'a>,
    /// The generation of the spec.
    pub generation: i64,
    pub desired: Result<&'a DesiredState, &'a SyncError>,
    pub children: &'a Children,
    /// The errors of the children that were not applied.
    pub errors: &'a [SyncError],
    pub pods: &'a [PodReport],
    pub upstream_lists: &'a ListsByPort,
    pub source_checks: &'a [SourceCheck],
}

impl Findings<'_> {
    /// Returns the resource's status, and the status of its `Ready` condition.
    pub fn status(&self) -> (Status, ConditionStatus) {
        let rollout = self.rollout().cloned().unwrap_or_default();
        let readiness = match (self.desired, self.errors.first()) {
            (Err(error), _) | (_, Some(error)) => conditions::not_ready(error),
            (Ok(desired), None) => conditions::readiness(desired, &rollout, self.pods),
        };
        let ready = readiness.status;
        let (health, upstreams) = conditions::health(self.pods, &self.empty_services());
        let mut conditions = vec![readiness, health];
        if let Ok(desired) = self.desired {
            conditions.extend(conditions::exposure(desired, self.children, self.errors));
            conditions.extend(conditions::sources(self.source_checks));
        }
        conditions.extend(conditions::fast_path(self.pods));
        let addresses = Addresses::of(self.children);
        let status = Status {
            observed_generation: self.generation,
            replicas: rollout.replicas,
            ready_replicas: rollout.ready,
            selector: format!("{}={}", names::SELECTOR_LABEL, names::label(self.owner.name)),
            upstreams: upstreams.map(|counts| counts.total),
            healthy_upstreams: upstreams.map(|counts| counts.healthy),
            unchecked_upstreams: upstreams.map(|counts| counts.unchecked),
            address: addresses.summary(),
            addresses: addresses.into_list(),
            conditions,
        };
        (status, ready)
    }

    /// Returns a warning for each autoscaler that scales the resource's Deployment.
    pub fn autoscaler_warnings(&self) -> Vec<Warning> {
        let name = self.owner.name;
        if rollout(self.children, Kind::Deployment, name).is_none() {
            return Vec::new();
        }
        let autoscalers =
            self.children.keys().filter(|(kind, _)| *kind == Kind::HorizontalPodAutoscaler);
        let warning = |(_, autoscaler): &(Kind, String)| Warning {
            reason: "AutoscalerOnDeployment",
            message: format!(
                "the HorizontalPodAutoscaler {autoscaler} scales the Deployment, whose replicas the controller sets back to `size`; \
                 give it `scaleTargetRef: {{apiVersion: {}/{}, kind: {}, name: {name}}}`",
                crd::GROUP,
                crd::VERSION,
                crd::KIND
            ),
        };
        autoscalers.map(warning).collect()
    }

    /// Returns the status of the desired workload, or of the one that exists if none is desired.
    fn rollout(&self) -> Option<&Rollout> {
        let of_kind = |kind| rollout(self.children, kind, self.owner.name);
        match self.desired {
            Ok(desired) => of_kind(desired.workload_kind()),
            Err(_) => of_kind(Kind::Deployment).or_else(|| of_kind(Kind::DaemonSet)),
        }
    }

    /// Returns the reason for each Service in use that has no pods.
    fn empty_services(&self) -> Vec<String> {
        let is_in_use =
            |port| self.desired.ok().is_none_or(|desired| desired.service_ports.contains(port));
        let lists = self.upstream_lists.iter().filter(|(port, _)| is_in_use(*port));
        lists.filter_map(|(_, list)| list.problem.clone()).collect()
    }
}

/// Returns the status of the Deployment or `DaemonSet` with this name, if it is among `children`.
fn rollout<'a>(children: &'a Children, kind: Kind, name: &str) -> Option<&'a Rollout> {
    match &children.get(&(kind, name.to_owned()))?.status {
        ObjectStatus::Rollout(rollout) => Some(rollout),
        _ => None,
    }
}
