//! Server-side apply of one child object. An object is written only if its manifest has changed or
//! the live object has drifted, so an idle controller makes no writes.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};

use super::{
    cluster, managed_fields,
    object::{self, CachedObject},
    owner::Owner,
    sync_error::SyncError,
};
use crate::nginxlb::{DesiredObject, DesiredState, Kind};

/// The result of the last apply of each of a resource's children, by kind and name. It is lost at
/// a restart, which costs one redundant apply for each child.
#[derive(Default)]
pub struct ApplyHistory(HashMap<(Kind, String), LastApply>);

struct LastApply {
    manifest_hash: u64,
    outcome: Outcome,
}

enum Outcome {
    /// The apply succeeded, and left the object with this fingerprint.
    Applied { fingerprint: u64 },
    /// The apply failed. The same manifest is not sent again before `retry_at`.
    Failed { error: SyncError, retry_at: Instant, backoff: Duration },
}

impl ApplyHistory {
    /// Forgets the objects that are no longer desired.
    pub fn retain(&mut self, desired: &DesiredState) {
        self.0.retain(|(kind, name), _| desired.contains(*kind, name));
    }

    /// Applies `object` unless it is up to date, and returns its current state. An existing object
    /// that `owner` does not own is never written.
    pub async fn ensure(
        &mut self,
        owner: Owner<'_>,
        object: &DesiredObject,
        cached: Option<&CachedObject>,
    ) -> Result<CachedObject, SyncError> {
        let key = (object.kind, object.name.clone());
        let manifest_hash = object::hash(&object.manifest);
        let last_apply = self.0.get(&key).filter(|last| last.manifest_hash == manifest_hash);
        let mut applied_fingerprint = None;
        let mut backoff = INITIAL_BACKOFF;
        match last_apply.map(|last| &last.outcome) {
            Some(Outcome::Applied { fingerprint }) => applied_fingerprint = Some(*fingerprint),
            Some(Outcome::Failed { error, retry_at, .. }) if Instant::now() < *retry_at => {
                return Err(error.clone());
            }
            Some(Outcome::Failed { backoff: last, .. }) => backoff = MAX_BACKOFF.min(2 * *last),
            None => {}
        }
        if let Some(cached) = cached
            && Some(cached.fingerprint) == applied_fingerprint
        {
            return Ok(cached.clone());
        }

        // Read the live object, because the cache may be stale and holds only objects with our
        // label.
        let live = owner.get(object.kind, &object.name).await;
        let live = live.map_err(|error| SyncError::apply_failed(object, &error))?;
        if let Some(live) = &live {
            let current = CachedObject::new(object.kind, live);
            if current.owner_uid != owner.uid {
                return Err(SyncError::name_taken(object));
            }
            if Some(current.fingerprint) == applied_fingerprint {
                return Ok(current);
            }
        }

        let result = match apply(owner, object, live).await {
            Ok(applied) => Ok(CachedObject::new(object.kind, &applied)),
            Err(error) => Err(SyncError::apply_failed(object, &error)),
        };
        let outcome = match &result {
            Ok(applied) => Outcome::Applied { fingerprint: applied.fingerprint },
            Err(error) => Outcome::Failed {
                error: error.clone(),
                retry_at: Instant::now() + backoff,
                backoff,
            },
        };
        self.0.insert(key, LastApply { manifest_hash, outcome });
        result
    }
}

/// Force-applies `object` over `live`, and returns the object as the API server stored it.
async fn apply(
    owner: Owner<'_>,
    object: &DesiredObject,
    live: Option<Value>,
) -> kube::Result<Value> {
    let api = owner.api(object.kind);
    let mut manifest = object.manifest.clone();
    if let Some(live) = &live {
        // With the uid, the apply fails if the object has been replaced since its owner was
        // checked.
        manifest["metadata"]["uid"] = live["metadata"]["uid"].clone();
        claim_fields(owner, object, live).await?;
    }
    let params = PatchParams::apply(cluster::FIELD_MANAGER).force();
    let patch = Patch::Apply(&manifest);
    let mut applied =
        cluster::to_json(&owner.cluster.write(api.patch(&object.name, &params, &patch)).await?);
    // An object that predates managed fields gets them at its first apply. Only now can its fields
    // be claimed, and a second apply then removes the unwanted ones.
    if claim_fields(owner, object, &applied).await? {
        applied =
            cluster::to_json(&owner.cluster.write(api.patch(&object.name, &params, &patch)).await?);
    }
    let has_changed = live.is_none_or(|live| {
        live["metadata"]["resourceVersion"] != applied["metadata"]["resourceVersion"]
    });
    if has_changed {
        tracing::info!(namespace = owner.namespace, kind = %object.kind, name = object.name, "applied");
    }
    Ok(applied)
}

/// Takes over the fields of `live` that only we may own. Returns whether another manager had any.
async fn claim_fields(
    owner: Owner<'_>,
    object: &DesiredObject,
    live: &Value,
) -> kube::Result<bool> {
    let metadata = &live["metadata"];
    let Some(managed_fields) = managed_fields::claim(object.kind, &metadata["managedFields"])
    else {
        return Ok(false);
    };
    let patch = Patch::Merge(json!({
        "metadata": { "managedFields": managed_fields, "resourceVersion": metadata["resourceVersion"] },
    }));
    let api = owner.api(object.kind);
    owner.cluster.write(api.patch(&object.name, &cluster::patch_params(), &patch)).await?;
    Ok(true)
}

/// The delay before a failed apply is retried. It is short so that a transient conflict costs
/// little, and it doubles with each failure.
const INITIAL_BACKOFF: Duration = Duration::from_secs(1);

/// The longest delay between retries. It bounds the load from an apply that always fails, and the
/// wait after the cause, such as a node port in use, has been removed.
const MAX_BACKOFF: Duration = Duration::from_mins(5);
