//! Computes a resource's status conditions from what a reconcile has found. No I/O.
//!
//! A message never contains a time or a count that changes by itself, because every change of a
//! message causes a write to the API server.

mod exposure;
mod health;

pub use self::{
    exposure::{Addresses, exposure},
    health::health,
};
use super::{object::Rollout, pods::PodReport, sync_error::SyncError};
use crate::nginxlb::{
    DesiredState, SourceCheck,
    status::{
        Condition,
        ConditionStatus::{self, False, True, Unknown},
    },
};

/// The reasons that get no Event, because they clear by themselves or follow from another failure.
pub const TRANSIENT_REASONS: [&str; 4] = ["RollingOut", "ConfigPending", "Waiting", "NoAddress"];

/// Returns the `Ready` condition of a resource whose children could not all be applied.
pub fn not_ready(error: &SyncError) -> Condition {
    condition(READY, False, error.reason, &error.message)
}

/// Returns the `Ready` condition of a resource whose children have all been applied. It is true
/// once the rollout is complete and every pod reports the current config.
pub fn readiness(desired: &DesiredState, rollout: &Rollout, pods: &[PodReport]) -> Condition {
    if let Some(failure) = pods.iter().find_map(|report| report.pod.failure.as_ref()) {
        return condition(READY, False, failure.reason, &failure.message);
    }
    if let Some(failure) = &rollout.failure {
        return condition(READY, False, "PodsRefused", failure);
    }
    let is_daemon_set = desired.size.is_none();
    if is_daemon_set && rollout.is_current && rollout.replicas == 0 {
        let message =
            "no node matches the DaemonSet; check `nodeSelector`, `affinity` and `tolerations`";
        return condition(READY, False, "NoNodes", message);
    }
    if is_daemon_set && pods.is_empty() {
        // Unlike a Deployment, a DaemonSet gives the reason for a refused pod only in an Event.
        let message =
            "the DaemonSet has no pod yet; if that lasts, `kubectl describe daemonset` says why";
        return condition(READY, False, "RollingOut", message);
    }
    if !is_rolled_out(desired, rollout, pods) {
        return condition(READY, False, "RollingOut", "pods are being started or replaced");
    }

    let stale: Vec<_> = pods.iter().filter(|report| !report.serves(&desired.sha256)).collect();
    if let Some(error) =
        stale.iter().find_map(|report| report.admin_status()?.config.error.as_ref())
    {
        let message =
            format!("a pod rejected the new config, and still serves its old one: {error}");
        return condition(READY, False, "ConfigRejected", &message);
    }
    // An unreachable pod is reported only if no other pod is known to be behind.
    if stale.iter().any(|report| !matches!(report.response, Some(Err(_)))) {
        let message = "not every pod has loaded the current config yet";
        return condition(READY, False, "ConfigPending", message);
    }
    if let Some(PodReport { name, response: Some(Err(cause)), .. }) = stale.last() {
        let message = format!(
            "cannot ask the pod {name} which config it serves ({cause}); check that NetworkPolicies let the controller reach its admin port"
        );
        return condition(READY, Unknown, "PodsUnreachable", &message);
    }
    if desired.size == Some(0) {
        return condition(READY, True, "ScaledToZero", "`size` is 0, so there are no pods");
    }
    condition(READY, True, "Serving", "every pod serves the current config")
}

/// Returns whether the workload is complete, and its pods are the only ones that are ready.
fn is_rolled_out(desired: &DesiredState, rollout: &Rollout, pods: &[PodReport]) -> bool {
    let ready_pods = pods.iter().filter(|report| report.pod.is_ready).count();
    rollout.is_complete(desired.size) && usize::try_from(rollout.ready) == Ok(ready_pods)
}

/// Returns the `SourcesEnforced` condition, or `None` if no entry limits its sources. It reports
/// the first check that is False, or else the first that is Unknown, or else the first of all.
pub fn sources(checks: &[SourceCheck]) -> Option<Condition> {
    let first = |status| checks.iter().find(|check| check.enforced == status);
    let worst = first(False).or(first(Unknown)).or(checks.first())?;
    Some(condition(SOURCES_ENFORCED, worst.enforced, worst.reason, &worst.message))
}

/// Returns the `FastPathActive` condition, or `None` if no pod has a listener for the fast path.
pub fn fast_path(pods: &[PodReport]) -> Option<Condition> {
    let listeners =
        pods.iter().filter_map(PodReport::admin_status).flat_map(|status| &status.listeners);
    let mut paths =
        listeners.filter_map(|own| Some((&own.name, own.fast_path.as_ref()?))).peekable();
    paths.peek()?;
    Some(match paths.find_map(|(name, path)| Some((name, path.reason.as_ref()?))) {
        Some((name, reason)) => {
            let message = format!("the listener {name} stays on sockets, because {reason}");
            condition(FAST_PATH_ACTIVE, False, "StaysOnSockets", &message)
        }
        None => condition(FAST_PATH_ACTIVE, True, "InKernel", "every pod forwards in the kernel"),
    })
}

fn condition(r#type: &str, status: ConditionStatus, reason: &str, message: &str) -> Condition {
    Condition {
        r#type: r#type.to_owned(),
        status,
        reason: reason.to_owned(),
        message: message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned(),
        ..Condition::default()
    }
}

const READY: &str = "Ready";
const SOURCES_ENFORCED: &str = "SourcesEnforced";
const FAST_PATH_ACTIVE: &str = "FastPathActive";

/// A condition's message may also become an Event's, which can have 1,024 bytes.
const MAX_MESSAGE_BYTES: usize = 1000;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controller::{
        object::PodStatus,
        pods::{AdminStatus, Config},
    };

    pub(super) fn ready_pod(response: Result<AdminStatus, String>) -> PodReport {
        let pod = PodStatus {
            admin: None,
            is_ready: true,
            uses_host_network: false,
            failure: None,
            last_refresh: String::new(),
        };
        PodReport { name: "p".into(), pod, response: Some(response) }
    }

    fn serving(sha256: &str, error: Option<&str>) -> PodReport {
        let config = Config {
            sha256: Some(sha256.into()),
            error: error.map(Into::into),
            ..Config::default()
        };
        ready_pod(Ok(AdminStatus { config, ..AdminStatus::default() }))
    }

    #[test]
    fn ready_requires_a_complete_rollout_and_the_current_config_on_every_pod() {
        let desired =
            DesiredState { sha256: "new".into(), size: Some(2), ..DesiredState::default() };
        let done =
            Rollout { is_current: true, replicas: 2, updated: 2, ready: 2, ..Rollout::default() };
        let ready = |rollout: &Rollout, second_pod| {
            let Condition { status, reason, .. } =
                readiness(&desired, rollout, &[serving("new", None), second_pod]);
            format!("{status:?} {reason}")
        };
        assert_eq!(ready(&done, serving("new", None)), "True Serving");
        assert_eq!(ready(&done, serving("old", None)), "False ConfigPending");
        assert_eq!(ready(&done, serving("old", Some("bad"))), "False ConfigRejected");
        assert_eq!(ready(&done, ready_pod(Err("refused".into()))), "Unknown PodsUnreachable");
        for rollout in [
            Rollout { is_current: false, ..done.clone() },
            Rollout { replicas: 3, ..done.clone() },
            Rollout { updated: 1, ..done.clone() },
        ] {
            assert_eq!(ready(&rollout, serving("new", None)), "False RollingOut");
        }
    }
}
