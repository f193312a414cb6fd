//! Collects the [`RouteContext`] of each route of a listener while the routes are compiled.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

use super::RouterInputs;
use crate::{
    config::{self, KeyPath, Rules},
    session::{RouteContext, RouteId},
};

/// Where a block of rules is in the config, and what logs call it.
#[derive(Clone)]
pub(super) struct Position {
    pub path: KeyPath,
    pub site: Option<Arc<str>>,
    pub name: Option<Arc<str>>,
}

#[derive(Default)]
pub(super) struct RouteContexts {
    all: RefCell<Vec<Arc<RouteContext>>>,
    pub has_reported_routes: Cell<bool>,
}

impl Position {
    /// Returns the position of the listener's site at `index`.
    pub fn of_site(&self, index: usize, site: &config::Site) -> Self {
        Self {
            path: self.path.key("site").index(index),
            site: Some(site.name().into()),
            name: None,
        }
    }

    /// Returns the position of the nested route at `index`.
    pub fn of_route(&self, index: usize, route: &config::Route) -> Self {
        let name = route.display_name().unwrap_or_else(|| format!("route[{index}]"));
        Self {
            path: self.path.key("route").index(index),
            site: self.site.clone(),
            name: Some(name.into()),
        }
    }
}

impl RouteContexts {
    /// Registers a block. `rules` must already include what the block inherits.
    pub fn add(&self, position: &Position, rules: &Rules, inputs: &RouterInputs<'_>) -> RouteId {
        let mut all = self.all.borrow_mut();
        // Neighbouring routes mostly have the same logs, and then share the list of them.
        let previous = all.last();
        let access_logs = previous
            .map(|previous| &previous.access_logs)
            .filter(|logs| logs.iter().map(|log| &log.config).eq(rules.logs()))
            .map_or_else(|| (inputs.access_logs)(rules), Arc::clone);
        let error_logs = previous
            .map(|previous| &previous.error_logs)
            .filter(|logs| logs.iter().map(|log| &log.config).eq(rules.error_logs()))
            .map_or_else(|| (inputs.error_logs)(rules), Arc::clone);
        let label = rules.label.as_ref().map(|label| label.0.as_str().into());
        let id = RouteId::new(all.len(), !access_logs.is_empty());
        self.has_reported_routes.update(|any| any || id.is_reported);
        all.push(Arc::new(RouteContext {
            path: position.path.clone(),
            site: position.site.clone(),
            name: position.name.clone().or(label),
            access_logs,
            error_logs,
            logs_missing_files: rules.log_not_found != Some(false),
        }));
        id
    }

    pub fn finish(self) -> Arc<[Arc<RouteContext>]> {
        self.all.into_inner().into()
    }
}
