//! Deletes the earlier operator's objects that are no longer needed. They lack our label, so they
//! are read from the API server and not from the cache.

use kube::{ResourceExt, api::ListParams};
use serde_json::Value;

use crate::{
    controller::{
        cluster,
        object::{CachedObject, items},
        owner::Owner,
    },
    nginxlb::{DesiredState, Kind, names},
};

/// Deletes the Services or Routes of entries that were removed from the spec while the earlier
/// operator ran. That operator left them behind.
pub async fn prune(owner: Owner<'_>, kind: Kind, desired: &DesiredState) -> kube::Result<()> {
    let unlabelled = ListParams::default().labels(&format!("!{}", names::MANAGED_BY.0));
    for object in cluster::with_timeout(owner.api(kind).list_metadata(&unlabelled)).await? {
        let name = object.name_any();
        let has_operator_name = name.ends_with("-nginx-service") || name.ends_with("-nginx-route");
        let is_owned = object.owner_references().iter().any(|reference| reference.uid == owner.uid);
        if has_operator_name && is_owned && !desired.contains(kind, &name) {
            owner.delete(kind, &name, &object.uid().unwrap_or_default()).await?;
        }
    }
    Ok(())
}

/// Deletes the shared `ConfigMap` if this resource owns it and no pod mounts it. Returns `false`
/// if a pod still mounts it, in which case the caller should try again later.
pub async fn delete_shared_config(owner: Owner<'_>) -> kube::Result<bool> {
    let Some(shared) = owner.get(Kind::ConfigMap, SHARED_CONFIG_MAP).await? else {
        return Ok(true);
    };
    let shared = CachedObject::new(Kind::ConfigMap, &shared);
    if shared.owner_uid != owner.uid {
        return Ok(true);
    }
    if is_shared_config_mounted(owner).await? {
        return Ok(false);
    }
    owner.delete(Kind::ConfigMap, SHARED_CONFIG_MAP, &shared.uid).await?;
    Ok(true)
}

/// Returns whether any pod in the owner's namespace mounts the shared `ConfigMap`.
async fn is_shared_config_mounted(owner: Owner<'_>) -> kube::Result<bool> {
    let mut page = ListParams::default().limit(cluster::PAGE_SIZE);
    loop {
        let pods = cluster::with_timeout(owner.api(Kind::Pod).list(&page)).await?;
        if pods.iter().any(|pod| items(&pod.data["spec"]["volumes"]).any(has_shared_config)) {
            return Ok(true);
        }
        match pods.metadata.continue_.as_deref() {
            None | Some("") => return Ok(false),
            Some(token) => page = page.continue_token(token),
        }
    }
}

fn has_shared_config(volume: &Value) -> bool {
    let is_shared = |source: &Value| source["configMap"]["name"] == SHARED_CONFIG_MAP;
    is_shared(volume) || items(&volume["projected"]["sources"]).any(is_shared)
}

/// The one `ConfigMap` that the earlier operator used for all resources of a namespace.
const SHARED_CONFIG_MAP: &str = "nginx";
