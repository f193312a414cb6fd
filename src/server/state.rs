//! What the admin listener reports.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

use arc_swap::ArcSwap;
use serde::Serialize;

use super::snapshot::Snapshot;

pub struct State {
    pub snapshot: Arc<ArcSwap<Snapshot>>,
    pub config: RefCell<ConfigStatus>,
    pub draining: Cell<bool>,
}

#[derive(Clone, Default, Serialize)]
pub struct ConfigStatus {
    /// Counts the configs applied. It moves once every worker serves the new one.
    pub generation: u64,
    pub sha256: Option<String>,
    /// Why the source is not what is running.
    pub error: Option<String>,
    /// Keys whose new values wait for a restart.
    pub needs_restart: Vec<&'static str>,
    #[serde(skip)]
    pub rejections: u64,
}

impl State {
    pub fn new(snapshot: Arc<ArcSwap<Snapshot>>) -> Self {
        Self { snapshot, config: RefCell::default(), draining: Cell::new(false) }
    }

    pub fn applied(&self, sha256: Option<String>, needs_restart: Vec<&'static str>) {
        let mut config = self.config.borrow_mut();
        *config = ConfigStatus {
            generation: config.generation + 1,
            sha256,
            error: None,
            needs_restart,
            rejections: config.rejections,
        };
        tracing::info!(generation = config.generation, "config applied");
    }

    pub fn rejected(&self, error: String) {
        let mut config = self.config.borrow_mut();
        config.rejections += 1;
        config.error = Some(error);
    }

    pub fn reconciled(&self) {
        self.config.borrow_mut().error = None;
    }
}
