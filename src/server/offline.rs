//! Compiles a config without serving it, for `evenkeel explain`.

use std::{num::NonZeroUsize, sync::Arc};

use super::{
    logs::Logs,
    snapshot::{ProcessLimits, Services, Snapshot},
};
use crate::{
    acme,
    config::Config,
    fast_path::Runner,
    loader::LoadedConfig,
    proxy::Listener,
    session::Maps,
    upstream::{PoolContext, Resolver, SessionTables},
};

/// Returns the listeners of `loaded`, in the order of the config. This binds no socket, opens no
/// log, touches no cache and resolves no name.
pub fn compile_offline(mut loaded: LoadedConfig) -> Vec<Arc<Listener>> {
    for cache in loaded.config.caches.values_mut() {
        cache.directory = None;
    }
    let workers = NonZeroUsize::MIN;
    let maps = Arc::new(Maps::default().reloaded(&Config::default(), &loaded.config));
    let pool_context = PoolContext {
        resolver: &Resolver::default(),
        credentials: &loaded.credentials,
        session_tables: &SessionTables::default(),
        workers,
    };
    let services = Services {
        fast_path: &Runner::Off,
        acme: acme::Manager::default().view(),
        tails: Vec::new(),
        spans: &Arc::default(),
        embedding: &super::Embedding::default(),
    };
    let logs = Logs::new(workers, Arc::default());
    let limits = ProcessLimits::new(workers);
    Snapshot::new(&loaded, &Snapshot::default(), &maps, pool_context, &logs, limits, services)
        .listeners
}
