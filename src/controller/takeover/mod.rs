//! Takes a resource over from the earlier, nginx-based operator, without dropping traffic.
//!
//! That operator's Deployment, Services and Routes have the same names as ours, so the ordinary
//! reconcile adopts them in place. This module adds three steps around that reconcile:
//!
//! 1. Before it, while old pods still run, it changes the desired state so that traffic moves to
//!    our pods before the old ones stop (`handover.rs`).
//! 2. After pruning, it deletes obsolete Services and Routes, which lack our label and so are not
//!    in the cache (`leftovers.rs`).
//! 3. After the status is written, it deletes the old shared `ConfigMap` (`leftovers.rs`).
//!
//! Nothing marks a resource as the earlier operator's, so a new leader tries each step on every
//! resource. A step that has finished makes no more requests.

mod handover;
mod leftovers;

use std::collections::HashSet;

use super::sync::{Progress, ResourceSync};
use crate::nginxlb::{Exposure, Kind, status::ConditionStatus};

/// The progress of one resource's takeover.
#[derive(Default)]
pub struct Takeover {
    are_old_pods_gone: bool,
    /// The kinds whose obsolete objects have been deleted.
    pruned_kinds: HashSet<Kind>,
    is_shared_config_gone: bool,
}

impl Takeover {
    /// Runs `sync` together with the takeover steps that have not finished.
    pub async fn run(&mut self, mut sync: ResourceSync<'_>) -> kube::Result<Progress> {
        if self.is_finished(sync.exposure) {
            return sync.run().await;
        }
        self.hand_over(&mut sync).await?;
        let pruned = self.prune(&mut sync).await;
        let outcome = sync.apply_and_report().await?;
        if outcome.ready != ConditionStatus::False && !self.is_shared_config_gone {
            self.is_shared_config_gone = leftovers::delete_shared_config(sync.owner).await?;
        }
        pruned?;
        outcome.progress
    }

    fn is_finished(&self, exposure: Exposure) -> bool {
        self.are_old_pods_gone
            && self.is_shared_config_gone
            && kinds_to_prune(exposure).iter().all(|kind| self.pruned_kinds.contains(kind))
    }

    /// Adapts the desired state for as long as old pods run.
    async fn hand_over(&mut self, sync: &mut ResourceSync<'_>) -> kube::Result<()> {
        if self.are_old_pods_gone {
            return Ok(());
        }
        let Ok(desired) = &mut sync.desired else { return Ok(()) };
        if handover::has_old_pods(sync.owner).await? {
            handover::adapt(desired, &sync.children);
        } else {
            self.are_old_pods_gone = true;
        }
        Ok(())
    }

    /// Prunes our own children, and then the earlier operator's obsolete objects.
    async fn prune(&mut self, sync: &mut ResourceSync<'_>) -> kube::Result<()> {
        sync.prune().await?;
        let Some(desired) = sync.desired_for_pruning() else { return Ok(()) };
        for &kind in kinds_to_prune(sync.exposure) {
            if !self.pruned_kinds.contains(&kind) {
                leftovers::prune(sync.owner, kind, desired).await?;
                self.pruned_kinds.insert(kind);
            }
        }
        Ok(())
    }
}

/// Returns the kinds that the earlier operator created for each entry, and that the cluster serves.
fn kinds_to_prune(exposure: Exposure) -> &'static [Kind] {
    match exposure {
        Exposure::Route => &[Kind::Service, Kind::Route],
        Exposure::Ingress => &[Kind::Service],
    }
}
