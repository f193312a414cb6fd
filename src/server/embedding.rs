//! What only a program that embeds the library can give to a server, or ask of it.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Server,
    admin::drain::{self, DrainAction, DrainError},
    host_names,
};
use crate::{
    config::{Config, Name, Pool, Problem},
    proxy::http::hook::AnyHook,
    tls::CertificateSupplier,
};

/// The program's own code that the workers call.
#[derive(Default)]
pub struct Embedding {
    pub hook: Option<Arc<dyn AnyHook>>,
    pub certificates: Option<CertificateSupplier>,
}

impl Embedding {
    pub(super) fn check(&self, config: &Config) -> Result<(), Problem> {
        match config.supplied_certificate_key() {
            Some(key) if self.certificates.is_none() => Err(key.problem(
                "`supplied` needs a server that was started with `ServerBuilder::certificates`",
            )),
            _ => Ok(()),
        }
    }
}

impl Server {
    pub fn config(&self) -> &Config {
        &self.loaded.config
    }

    /// Swaps in `pools`, which must be valid, and may differ from the running ones only in their
    /// upstreams. This does not count as a reload.
    pub async fn replace_pools(&mut self, pools: BTreeMap<Name, Pool>) {
        self.loaded.config.pools = pools;
        let names = host_names(&self.loaded.config);
        self.resolver.watch(&self.loaded.config.resolver, &names).await;
        self.refresh().await;
        self.resolver.retain(&self.loaded.config.resolver, &names);
    }

    pub fn drain_upstream(
        &self,
        action: DrainAction,
        pool: &str,
        upstream: &str,
    ) -> Result<(), DrainError> {
        drain::apply_to(&self.state.snapshot.load(), action, Some(pool), upstream).map(drop)
    }
}
