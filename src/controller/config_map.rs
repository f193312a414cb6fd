//! Reads a resource's `ConfigMap` from the cache, and keeps the lists of upstreams in it up to date.

use std::collections::BTreeSet;

use kube::api::Patch;
use serde_json::{Map, json};

use super::{
    cache::Children,
    cluster,
    endpoints::ListsByPort,
    object::{CachedObject, ConfigFiles, ObjectStatus},
    owner::Owner,
};
use crate::{
    config::file_hash,
    nginxlb::{Kind, ServicePort, names},
};

/// Returns the files in the resource's own `ConfigMap`, if it has one.
pub fn files<'a>(owner: Owner<'_>, children: &'a Children) -> Option<&'a ConfigFiles> {
    let config_map = children.get(&key(owner))?;
    match &config_map.status {
        ObjectStatus::ConfigFiles(files) if config_map.owner_uid == owner.uid => Some(files),
        _ => None,
    }
}

/// Returns the ports that have a list of upstreams in the `ConfigMap`.
pub fn listed_ports(owner: Owner<'_>, children: &Children) -> BTreeSet<ServicePort> {
    files(owner, children).into_iter().flat_map(stored_lists).map(|(port, _)| port).collect()
}

/// Replaces each list in the `ConfigMap` that differs from its counterpart in `current`.
pub async fn update_lists(
    owner: Owner<'_>,
    children: &mut Children,
    current: &ListsByPort,
) -> kube::Result<()> {
    let mut data = Map::new();
    for (port, stored_hash) in files(owner, children).into_iter().flat_map(stored_lists) {
        if let Some(list) = current.get(&port)
            && file_hash(&list.text) != *stored_hash
        {
            data.insert(port.list_key(), list.text.as_str().into());
        }
    }
    if data.is_empty() {
        return Ok(());
    }
    let (kind, name) = key(owner);
    let Some(stored) = children.get(&(kind, name.clone())) else { return Ok(()) };
    let patch = Patch::Merge(json!({ "metadata": { "uid": stored.uid }, "data": data }));
    let api = owner.api(kind);
    let patched = owner.cluster.write(api.patch(&name, &cluster::patch_params(), &patch)).await?;
    children.insert((kind, name), CachedObject::new(kind, &cluster::to_json(&patched)));
    Ok(())
}

/// Returns the port and the hash of each list in `files`.
fn stored_lists(files: &ConfigFiles) -> impl Iterator<Item = (ServicePort, &String)> {
    let lists = files.upstream_lists.iter();
    lists.filter_map(|(key, hash)| Some((ServicePort::from_list_key(key)?, hash)))
}

fn key(owner: Owner<'_>) -> (Kind, String) {
    (Kind::ConfigMap, names::config_map(owner.name))
}
