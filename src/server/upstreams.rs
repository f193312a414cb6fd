//! Changes the upstreams of the running pools. That does not count as a reload: the config is not compiled
//! again, and its generation stays the same.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use super::{Server, sockets::SocketChanges};
use crate::{
    config::{Name, Pool},
    loader::{LoadedConfig, UpstreamLists},
    upstream::WatchedName,
};

impl Server {
    /// Swaps in `pools`, which must be valid, and may differ from the running ones only in their
    /// upstreams.
    pub async fn replace_pools(&mut self, pools: BTreeMap<Name, Pool>) {
        self.loaded.config.pools = pools;
        self.resolve_and_commit_upstreams().await;
    }

    /// Swaps in new contents for some of the files that the pools' `upstreams_from` name.
    pub async fn replace_upstream_lists(&mut self, lists: UpstreamLists) {
        let mut has_changed = false;
        for (file, list) in lists {
            if let Some(running) = self.loaded.upstream_lists.get_mut(&file)
                && running.sha256 != list.sha256
            {
                tracing::info!(%file, upstreams = list.upstreams.len(), "a list of upstreams has changed");
                *running = list;
                has_changed = true;
            }
        }
        if has_changed {
            self.resolve_and_commit_upstreams().await;
            self.state.record_upstream_lists(&self.loaded);
        }
    }

    async fn resolve_and_commit_upstreams(&mut self) {
        let names = host_names(&self.loaded);
        self.resolver.watch(&self.loaded.config.resolver, &names).await;
        self.commit_upstreams().await;
        self.resolver.retain(&self.loaded.config.resolver, &names);
    }

    /// Switches the workers to pools that have the current upstreams and their current addresses.
    pub(super) async fn commit_upstreams(&mut self) {
        let running = self.state.snapshot.load_full();
        let next =
            running.with_current_upstreams(&self.loaded, self.pool_context(), &self.fast_path);
        self.switch_to(&Arc::new(next), &mut SocketChanges::default()).await;
    }
}

/// Returns the upstream names in `loaded` that have to be resolved by DNS.
pub(super) fn host_names(loaded: &LoadedConfig) -> HashSet<WatchedName> {
    let mut names = HashSet::new();
    for (pool, _) in loaded.pools().values() {
        names.extend(
            pool.upstreams.iter().filter_map(|entry| WatchedName::of(&entry.address, pool)),
        );
    }
    names
}
