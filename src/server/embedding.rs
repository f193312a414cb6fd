//! What only a program that embeds the library can give to a server, or ask of it.

use std::sync::Arc;

use super::{
    Server,
    admin::drain::{self, DrainAction, DrainError},
};
use crate::{
    config::{Config, Problem},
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

    pub fn drain_upstream(
        &self,
        action: DrainAction,
        pool: &str,
        upstream: &str,
    ) -> Result<(), DrainError> {
        drain::apply_to(&self.state.snapshot.load(), action, Some(pool), upstream).map(drop)
    }
}
