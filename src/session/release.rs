//! Lets a long-lived session release the config that it started under. Otherwise every open
//! connection, flow or download would keep its maps in memory, and its log files open, across
//! reloads.

use std::{collections::HashSet, rc::Rc, sync::Arc};

use super::{ListenerContext, Maps, RouteContext, RouteId, Session};
use crate::config::HasReferences;

impl Session {
    /// Drops the session's references to the maps, and to the logs of other routes. Call this after
    /// the last rule has run, because only the access logs and spans read map variables afterwards.
    ///
    /// The maps that the logs read are evaluated now. A map is kept only if its value can still
    /// change, for example because it reads `$status`.
    pub fn release_config(&mut self) {
        let context = &self.listener_context;
        let maps = &context.maps;
        if maps.is_empty() && !context.has_much_to_release() {
            return;
        }
        let route = self.route_context().clone();
        let mut kept = Maps::default();
        let mut seen = HashSet::new();
        let mut pending: Vec<_> =
            route.access_logs.iter().flat_map(|log| log.config.variables()).collect();
        pending.extend(route.tracer.iter().flat_map(|tracer| tracer.settings.variables()));
        while let Some(name) = pending.pop() {
            if self.stored_variable(name).is_some() || !seen.insert(name) {
                continue;
            }
            if maps.may_change(name) {
                kept.share(maps, name);
                pending.extend(maps.inputs(name));
            } else if let Some(value) = self.look_up(name) {
                self.set_variable(name, Rc::unwrap_or_clone(value));
            }
        }
        self.route = RouteId::new(0, self.route.is_reported);
        self.listener_context = Rc::new(ListenerContext {
            maps: Arc::new(kept),
            routes: [route.clone()].into(),
            ..ListenerContext::clone(&self.listener_context)
        });
    }
}

impl ListenerContext {
    /// Returns whether the routes are many, or keep different logs open.
    fn has_much_to_release(&self) -> bool {
        let root = self.root_route();
        let has_other_logs = |route: &Arc<RouteContext>| {
            !Arc::ptr_eq(&route.access_logs, &root.access_logs)
                || !Arc::ptr_eq(&route.error_logs, &root.error_logs)
        };
        self.routes.len() > FEW_ROUTES || self.routes.iter().any(has_other_logs)
    }
}

/// The contexts of this many routes take a few KiB, which is not worth a copy for each session.
const FEW_ROUTES: usize = 16;
