//! Renders the `upstreamHost` of an entry and of its routes.

use std::sync::Arc;

use http::{header, uri::Authority};

use crate::{
    config::{CasedHeaderName, HeaderRules, Listener, OrderedMap, Replacement, Rules, Template},
    nginxlb::spec::{Backend, LoadBalancerEntry},
};

/// Adds the rules to `listener`, whose last routes must be those of `entry`. They follow any rules
/// that it has from a fragment.
pub fn add(listener: &mut Listener, entry: &LoadBalancerEntry) -> Result<(), String> {
    let first = listener.routes.len().saturating_sub(entry.routes.len());
    let rendered_routes = &mut Arc::make_mut(&mut listener.routes)[first..];
    for (index, (rendered, route)) in rendered_routes.iter_mut().zip(&entry.routes).enumerate() {
        if entry.upstream_host.is_some() {
            stop_inheriting_headers(&mut rendered.rules, &listener.rules);
        }
        set_host(&mut rendered.rules, route.backend())
            .map_err(|error| format!("routes[{index}]: {error}"))?;
    }
    set_host(&mut listener.rules, entry.backend())
}

/// Gives a route a copy of the listener's present header rules in place of inheriting them, so that
/// it does not get the `Host` that is added to the listener next.
fn stop_inheriting_headers(route: &mut Rules, listener: &Rules) {
    let mut headers = route.inheriting_from(listener).request_headers.unwrap_or_default();
    headers.0.insert(0, Arc::new(HeaderRules { inherit: Some(false), ..HeaderRules::default() }));
    route.request_headers = Some(headers);
}

/// Sends the backend's `upstreamHost`, if it has one, and keeps that name out of the redirects that
/// clients get.
fn set_host(rules: &mut Rules, backend: Backend<'_>) -> Result<(), String> {
    let Some(host) = backend.host else { return Ok(()) };
    if host.contains('$') || host.parse::<Authority>().is_err() {
        return Err(format!(
            "upstreamHost: expected a host with an optional port, but found {host:?}"
        ));
    }
    let name = CasedHeaderName { name: header::HOST, written: "Host".into() };
    let set = OrderedMap(vec![(name, Template::literal(host).into())]);
    let headers = Arc::new(HeaderRules { set, ..HeaderRules::default() });
    rules.request_headers.get_or_insert_default().0.push(headers);

    let scheme = if backend.tls.is_some() { "https" } else { "http" };
    let from = Some(Template::literal(&format!("{scheme}://{host}/")));
    let replacement = Replacement { from, regex: None, to: Template::literal("/") };
    rules.rewrite_location.get_or_insert_default().0.push(replacement);
    Ok(())
}
