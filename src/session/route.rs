//! What a session knows about its route: its name, and where its traffic is reported.

use http::StatusCode;
use std::sync::Arc;

use super::{AccessLogger, ListenerContext, Session, Tracer};
use crate::{
    config::{KeyPath, Label},
    observe::{ErrorLogger, Histogram, PerWorker, StatusCounters},
};

/// The settings of one route that still matter after its rules have run.
#[derive(Default)]
pub struct RouteContext {
    /// Where the route is in the config.
    pub path: KeyPath,
    /// The name of the route's site.
    pub site: Option<Arc<str>>,
    /// The route's label, or else what it matches. It is `None` for the rules of a listener or a
    /// site that has no label.
    pub name: Option<Arc<str>>,
    /// The route's own or inherited label, with the counters that all routes with that label share.
    pub label: Option<(Label, Arc<PerWorker<RouteCounters>>)>,
    pub access_logs: Arc<[AccessLogger]>,
    /// If this is empty, errors go to the main error log.
    pub error_logs: Arc<[ErrorLogger]>,
    pub logs_missing_files: bool,
    pub tracer: Option<Arc<Tracer>>,
}

/// One worker's counters for the routes with one label. They survive reloads.
#[derive(Default)]
pub struct RouteCounters {
    pub responses: StatusCounters,
    pub durations: Histogram,
}

/// A route, as an index into [`ListenerContext::routes`]. The listener's own rules have index 0.
#[derive(Clone, Copy)]
pub struct RouteId {
    index: u32,
    /// Whether anything is to be written or counted when a session ends in this route.
    pub is_reported: bool,
}

impl RouteContext {
    /// Returns whether `name` is the route's name or its label.
    pub fn has_name(&self, name: &str) -> bool {
        self.name.as_deref() == Some(name)
            || self.label.as_ref().is_some_and(|(label, _)| label.0.as_str() == name)
    }
}

impl RouteCounters {
    pub(super) fn count(&self, session: &Session) {
        if let Ok(status) = StatusCode::from_u16(session.status()) {
            self.responses.count(status);
        }
        self.durations.observe(session.began.elapsed());
    }
}

impl RouteId {
    pub fn new(index: usize, is_reported: bool) -> Self {
        // A config is far too small to have more routes.
        Self { index: index.try_into().unwrap_or(0), is_reported }
    }

    /// Returns the ID for a session that is not reported, such as a subrequest.
    #[must_use]
    pub fn unreported(self) -> Self {
        Self { is_reported: false, ..self }
    }
}

impl ListenerContext {
    pub fn route(&self, id: RouteId) -> &Arc<RouteContext> {
        self.routes.get(id.index as usize).unwrap_or(self.root_route())
    }

    pub(super) fn root_route(&self) -> &Arc<RouteContext> {
        &self.routes[0]
    }
}

impl Session {
    pub fn route_context(&self) -> &Arc<RouteContext> {
        self.listener_context.route(self.route)
    }

    /// Returns whether the session has to be kept until its traffic ends, to be reported then.
    pub fn is_reported(&self) -> bool {
        self.route.is_reported
    }

    /// Keeps the session out of the access logs. This is for one that only evaluates a template.
    pub fn disable_reporting(&mut self) {
        self.route.is_reported = false;
    }
}
