//! Collects the [`RouteContext`] of each route of a listener while the routes are compiled.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    num::NonZeroUsize,
    sync::Arc,
};

use super::RouterInputs;
use crate::{
    config::{self, KeyPath, Label, Name, Rules, Trace},
    observe::PerWorker,
    session::{Needs, RouteContext, RouteCounters, RouteId, Tracer},
};

/// Where a block of rules is in the config, and what logs call it.
#[derive(Clone)]
pub(super) struct Position {
    pub path: KeyPath,
    pub site: Option<Arc<str>>,
    pub name: Option<Arc<str>>,
}

pub(super) struct RouteContexts<'a> {
    listener: &'a ListenerState<'a>,
    needs: Needs,
    all: RefCell<Vec<Arc<RouteContext>>>,
    pub counters: RefCell<CountersByLabel>,
    pub has_reported_routes: Cell<bool>,
}

pub type CountersByLabel = BTreeMap<Label, Arc<PerWorker<RouteCounters>>>;

/// What the router has to know about a listener, besides its config.
pub struct ListenerState<'a> {
    /// The listener's position in the config.
    pub index: usize,
    /// The listener's name, which is also that of its inline pool.
    pub name: &'a Name,
    /// The route counters of its previous generation.
    pub previous_counters: Option<&'a CountersByLabel>,
    pub is_tailed: bool,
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

impl<'a> RouteContexts<'a> {
    pub fn new(listener: &'a ListenerState<'a>, needs: Needs) -> Self {
        Self {
            listener,
            needs,
            all: RefCell::default(),
            counters: RefCell::default(),
            has_reported_routes: Cell::new(false),
        }
    }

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
        let label = rules.label.as_ref();
        let is_reported = !access_logs.is_empty()
            || label.is_some()
            || self.listener.is_tailed
            || self.needs.traces;
        let id = RouteId::new(all.len(), is_reported);
        self.has_reported_routes.update(|any| any || id.is_reported);
        all.push(Arc::new(RouteContext {
            path: position.path.clone(),
            site: position.site.clone(),
            name: position.name.clone().or(label.map(|label| label.0.as_str().into())),
            label: label.map(|label| (label.clone(), self.counters_for(label, inputs.workers))),
            access_logs,
            error_logs,
            logs_missing_files: rules.log_not_found != Some(false),
            tracer: self.tracer(rules, inputs),
        }));
        id
    }

    pub fn finish(self) -> Arc<[Arc<RouteContext>]> {
        self.all.into_inner().into()
    }

    fn tracer(&self, rules: &Rules, inputs: &RouterInputs<'_>) -> Option<Arc<Tracer>> {
        let tracing = inputs.config.tracing.as_ref().filter(|_| self.needs.traces)?;
        let settings = match &rules.trace {
            Some(setting) => setting.0.as_ref()?.0.clone(),
            None => Trace::default(),
        };
        Some(Arc::new(Tracer {
            settings,
            attribute_names: tracing.attribute_names.unwrap_or_default(),
            queue: inputs.spans.clone(),
        }))
    }

    fn counters_for(&self, label: &Label, workers: NonZeroUsize) -> Arc<PerWorker<RouteCounters>> {
        let previous = self.listener.previous_counters.and_then(|counters| counters.get(label));
        let mut counters = self.counters.borrow_mut();
        let entry = counters.entry(label.clone());
        entry
            .or_insert_with(|| {
                previous.map_or_else(|| Arc::new(PerWorker::new(workers)), Arc::clone)
            })
            .clone()
    }
}
