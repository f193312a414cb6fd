//! Applies a listener's rules to a TCP connection or a UDP flow.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Handler, Pools, Proxy, Route, RouteKey, Router};
use crate::{
    config::Respond,
    limits::LimitGrants,
    observe::DropReason,
    session::{Connection, ErrorEntry, ErrorKind, Escape, Session},
    upstream::Pool,
};

/// What to do with a connection or a flow.
pub enum Decision<'a> {
    /// Forward it to the pool, after the delay that a rate limit imposes.
    Forward(&'a Proxy, &'a Arc<Pool>, Duration),
    /// Send these bytes to the client, and close.
    Respond(Vec<u8>),
    Drop(DropReason),
}

impl Router {
    /// Runs the listener's steps, finds the route, runs its steps, and applies limits and access
    /// lists. `grants` receives what the limits have granted.
    pub fn decide(
        &self,
        session: &mut Session,
        grants: &mut LimitGrants,
        now: Instant,
    ) -> Decision<'_> {
        let mut route = &*self.root;
        let mut respond = run_steps(&mut route, session);
        if respond.is_none()
            && let Some(routes) = &self.root.routes
        {
            let tls = session.connection.tls.as_deref();
            let host = tls.and_then(|tls| tls.server_name.as_deref()).unwrap_or_default();
            let route_key = RouteKey {
                host,
                path: &[],
                alpn: tls.map_or(&[], |tls| &tls.alpn),
                session: Some(session),
            };
            if let Some(found) = routes.find(route_key) {
                route = found;
                session.route = route.id;
                route.apply_trusted_proxy_header(&mut session.connection);
                respond = run_steps(&mut route, session);
            }
        }
        session.route = route.id;
        let decision = match respond {
            Some(respond) => Ok(render_response(respond, session)),
            None => route.serve(&self.pools, session, grants, now),
        };
        if let Some(error) = session.evaluation_error() {
            session
                .log_error(ErrorEntry::new(ErrorKind::Internal, &format_args!("dropped: {error}")));
            return Decision::Drop(DropReason::LocalLimit);
        }
        if let Err(DropReason::NoRoute) = decision {
            let message = "dropped: no route matches, and the listener has no pool; add a route for it, or set the listener's `pool`";
            session.log_error(ErrorEntry::new(ErrorKind::NoRoute, &message));
        }
        decision.unwrap_or_else(Decision::Drop)
    }
}

impl Route {
    /// Takes the client's address from the PROXY header, if this route trusts the peer that sent
    /// it.
    fn apply_trusted_proxy_header(&self, connection: &mut Connection) {
        if let Some(trusted) = &self.proxy_protocol_trusted
            && trusted.contains(connection.peer.ip())
            && let Some(header) = &connection.proxy_header
        {
            connection.client = header.addresses.client;
        }
    }

    /// Applies the route's limits and access lists, and then its action.
    fn serve<'a>(
        &'a self,
        pools: &'a Pools,
        session: &Session,
        grants: &mut LimitGrants,
        now: Instant,
    ) -> Result<Decision<'a>, DropReason> {
        session.explain(|explanation| self.explain_guards(session, explanation));
        let delay = grants.apply(&self.limiters, session, now).map_err(|excess| excess.reason)?;
        if !self.access.admits(session.connection.client.ip()) {
            self.access.log_refusal(session);
            return Err(DropReason::Denied);
        }
        match &self.handler {
            Handler::Proxy(proxy) => {
                let pool = proxy.pool_selector.pick(pools, session).ok_or(DropReason::NoRoute)?;
                Ok(Decision::Forward(proxy, pool, delay))
            }
            Handler::Respond(respond) => Ok(render_response(respond, session)),
            // Validation allows these only for HTTP.
            Handler::Redirect(_)
            | Handler::Dns(..)
            | Handler::Files(_)
            | Handler::Php(..)
            | Handler::TryFiles(..) => Err(DropReason::NoRoute),
        }
    }
}

/// Runs the steps of `route`, and returns the `respond` of the first step that is taken and has
/// one. A step with `apply` replaces `route`.
fn run_steps<'a>(route: &mut &'a Route, session: &Session) -> Option<&'a Respond> {
    let steps = &route.steps;
    let mut index = 0;
    while let Some(compiled) = steps.get(index) {
        if !compiled.try_take(session) {
            index = compiled.end;
            continue;
        }
        if let Some(applied) = &compiled.applied {
            *route = applied;
        }
        if let Some(respond) = &compiled.step.respond {
            return Some(respond);
        }
        index += 1;
    }
    None
}

fn render_response(respond: &Respond, session: &Session) -> Decision<'static> {
    let mut text = Vec::new();
    if let Some(body) = &respond.body {
        session.render(body, respond.escape.map_or(Escape::None, Into::into), &mut text);
    }
    Decision::Respond(text)
}
