//! Renders one entry as a config of its own: its listener, its routes and their pools.

use std::sync::Arc;

use super::{
    context::{References, RunLocation},
    listener, upstream_host,
};
use crate::{
    config::{self, Check, Config, Health, Listener, Name, Pool},
    nginxlb::{
        field,
        resource::Resource,
        service_port::is_dns_label,
        spec::{LoadBalancerEntry, Protocol, Route, ServiceType},
    },
};

pub struct EntryRenderer<'a> {
    pub resource: &'a Resource,
    pub entry: &'a LoadBalancerEntry,
    pub location: RunLocation,
    pub references: &'a mut References,
}

impl EntryRenderer<'_> {
    /// Renders the entry. The names of its listener and its pools begin with `prefix`, if there is
    /// one.
    pub fn render(mut self, prefix: Option<&str>) -> Result<Config, String> {
        let entry = self.entry;
        check_fields(entry)?;
        let default_name =
            format!("{}-{}", config::Protocol::from(entry.protocol), entry.port.get());
        let mut listener = listener::from_fields(entry, &mut self.references.mounts)?;
        if let Some(prefix) = prefix {
            listener.name =
                Some(field::convert("metadata.name", format!("{prefix}-{default_name}"))?);
        }
        // A fragment refers to the entry's pools by name, so then they never have a prefix.
        let pool_name = match (&listener.name, &entry.config) {
            (Some(name), None) => name.clone(),
            _ => Name::generated(&default_name),
        };

        let mut config = Config::default();
        if entry.backend().has_upstreams() {
            config.pools.insert(pool_name.clone(), self.pool(entry.backend())?);
            listener.rules.pool = Some(pool_name.clone());
        }
        let mut unchecked_pools = Vec::new();
        if entry.health_check.is_none() {
            unchecked_pools.push(pool_name.clone());
        }
        for (index, route) in entry.routes.iter().enumerate() {
            let added = self.add_route(&mut config, &mut listener, &pool_name, index, route);
            let name = added.map_err(|error| format!("routes[{index}]: {error}"))?;
            if route.health_check.is_none() {
                unchecked_pools.push(name);
            }
        }
        config.listeners.push(listener);

        if let Some(fragment) = &entry.config {
            config = fragment.merge_into(&config).map_err(|error| format!("config: {error}"))?;
        }
        if entry.protocol == Protocol::Tcp {
            turn_off_default_checks(&mut config, &unchecked_pools);
        }
        for listener in &mut config.listeners {
            upstream_host::add(listener, entry)?;
            listener::add_defaults(listener, &self.resource.spec.log);
        }
        if entry.config.is_none() {
            inline_plain_pool(&mut config, &pool_name);
        }
        Ok(config)
    }

    /// Adds a route and its pool, and returns the name of that pool.
    fn add_route(
        &mut self,
        config: &mut Config,
        listener: &mut Listener,
        entry_name: &Name,
        index: usize,
        route: &Route,
    ) -> Result<Name, String> {
        check_route(route, self.entry.protocol)?;
        let name = match &route.name {
            Some(name) => field::convert("name", format!("{entry_name}-{name}"))?,
            None => Name::generated(&format!("{entry_name}-route-{index}")),
        };
        if config.pools.insert(name.clone(), self.pool(route.backend())?).is_some() {
            return Err("name: another route has the same name".to_owned());
        }
        let mut rendered = config::Route {
            host: field::text("host", route.host.as_ref())?
                .map(|host| config::OneOrMany(vec![host])),
            path: field::text("path", route.path.as_ref())?,
            zone: field::text("zone", route.zone.as_ref())?
                .map(|zone| config::OneOrMany(vec![zone])),
            ..config::Route::default()
        };
        rendered.rules.pool = Some(name.clone());
        Arc::make_mut(&mut listener.routes).push(rendered);
        Ok(name)
    }
}

/// Checks the combinations of an entry's fields, in the words of those fields.
fn check_fields(entry: &LoadBalancerEntry) -> Result<(), &'static str> {
    let backend = entry.backend();
    let has_backend_settings = backend.host.is_some()
        || backend.tls.is_some()
        || backend.balance.is_some()
        || backend.health_check.is_some();
    let is_datagram = matches!(entry.protocol, Protocol::Udp | Protocol::Ntp);

    if entry.nodeport.is_some() && entry.service_type == Some(ServiceType::ClusterIp) {
        Err("nodeport needs serviceType NodePort or LoadBalancer")
    } else if !backend.has_upstreams() && entry.routes.is_empty() && entry.config.is_none() {
        Err("an entry needs upstreams, upstreamService, routes or config")
    } else if !backend.has_upstreams() && has_backend_settings {
        Err(
            "upstreamHost, upstreamTls, balance and healthCheck apply to the entry's own upstreams, \
             and it has none; set them in each route",
        )
    } else if is_datagram && !entry.routes.is_empty() {
        Err("routes needs protocol HTTP, TCP or DNS")
    } else if is_datagram && backend.tls.is_some() {
        Err("upstreamTls needs protocol HTTP, TCP or DNS")
    } else if entry.protocol != Protocol::Http && entry.has_forwarding_fields() {
        Err("forwardingHeaders and trustedProxies need protocol HTTP")
    } else {
        Ok(())
    }
}

fn check_route(route: &Route, protocol: Protocol) -> Result<(), &'static str> {
    if !route.backend().has_upstreams() {
        Err("a route needs upstreams or upstreamService")
    } else if route.host.is_none() && route.path.is_none() && route.zone.is_none() {
        Err("a route needs a host, a path or a zone to match")
    } else if route.name.as_ref().is_some_and(|name| !is_dns_label(name)) {
        Err("name: expected up to 63 lower-case letters, digits and hyphens")
    } else if route.host.as_ref().is_some_and(|host| host.trim_start().starts_with('~')) {
        Err("host: expected a name or a wildcard; for a regex, write the route in config")
    } else if route.upstream_host.is_some() && protocol != Protocol::Http {
        Err("upstreamHost needs protocol HTTP")
    } else {
        Ok(())
    }
}

/// TCP is checked only on request, because a database may block a host that keeps connecting
/// without sending anything.
fn turn_off_default_checks(config: &mut Config, pools: &[Name]) {
    for name in pools {
        if let Some(pool) = config.pools.get_mut(name)
            && pool.health == Health::default()
        {
            pool.health.check = Some(Check::None);
        }
    }
}

/// Moves the entry's own pool into the listener, if it has nothing but `upstreams`.
fn inline_plain_pool(config: &mut Config, name: &Name) {
    let is_plain =
        |pool: &Pool| *pool == Pool { upstreams: pool.upstreams.clone(), ..Pool::default() };
    if config.pools.get(name).is_some_and(is_plain)
        && let Some(listener) = config.listeners.first_mut()
    {
        listener.rules.pool = None;
        listener.upstreams = config.pools.remove(name).map(|pool| pool.upstreams);
    }
}
