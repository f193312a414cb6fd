//! Compiles a listener's sites and routes for the data path, and finds the route for a request or a
//! connection.
//!
//! Inheritance is resolved at compile time, and so are the names of pools, limits, password files
//! and logs. A [`Route`] therefore holds everything that applies to its traffic.

mod compile;
mod contexts;
mod decision;
mod dns;
mod explain;
mod header_plan;
pub mod path;
mod pool_selector;
mod pools;
mod proxy;
mod route;
mod steps;
mod table;

use std::{collections::BTreeMap, sync::Arc};

pub use compile::RouterInputs;
use compile::{Compiler, SharedParts};
pub use contexts::ListenerState;
use contexts::{CountersByLabel, Position, RouteContexts};
pub use decision::Decision;
pub use dns::{DnsAction, DnsRoute, DnsRouter};
pub use explain::{POOL_KEYS, explain_pool};
pub use header_plan::{HeaderPlan, HeaderValue};
pub use pools::Pools;
pub use proxy::{Proxy, RequestPlan, ResponsePlan};
pub use route::{Filter, Handler, Route};
pub use table::RouteKey;
#[cfg(feature = "unstable")]
pub use table::{RouteTable, RouteTarget};

use crate::{
    config::{
        self, BlockKind, Builtin, DropOddHeaders, HashOn, KeyPath, Name, PathMatch, Protocol,
        Rules, SiteTable,
    },
    session::{Needs, RouteContext, Session},
    upstream::{Pool, PoolId},
};

/// The compiled sites and routes of one listener. Its clones share them.
#[derive(Clone)]
pub struct Router {
    /// The listener's own rules, with its routes.
    pub root: Arc<Route>,
    /// The routes of a dns listener, which `root` does not have.
    pub dns: Arc<DnsRouter>,
    /// The sites (virtual hosts), in the order of the config.
    pub sites: Arc<[Site]>,
    site_table: Arc<SiteTable>,
    /// Every pool that the listener can forward to.
    pub pools: Pools,
    /// The pool for traffic that matches no route.
    pub default_pool: Option<Arc<Pool>>,
    /// The context of each route, by its `RouteId`.
    pub contexts: Arc<[Arc<RouteContext>]>,
    /// Whether the traffic of any route is reported, for example in an access log.
    pub has_reported_routes: bool,
    pub route_counters: CountersByLabel,
    /// The facts that the listener's templates and logs read.
    pub needs: Needs,
    /// Whether a TCP listener waits for the TLS `ClientHello` before it routes a connection.
    pub reads_client_hello: bool,
    /// Whether the listener or any of its sites and routes uses `limits`.
    pub has_limits: bool,
}

pub struct Site {
    pub name: Box<str>,
    /// Set only if the site overrides the listener's setting.
    pub drop_odd_headers: Option<DropOddHeaders>,
    /// The site's own rules, with its routes.
    pub route: Route,
}

impl Router {
    /// Compiles `listener`, which must have been validated.
    pub fn new(
        listener: &config::Listener,
        state: &ListenerState<'_>,
        inputs: &RouterInputs<'_>,
    ) -> Self {
        let ListenerState { index, name, .. } = *state;
        let variables = inputs.config.variables_for(listener);
        let needs = Needs::of(inputs.config, listener, &variables);
        let contexts = RouteContexts::new(state, needs);
        let pools = Pools::new(listener.pool_names(name), inputs.pools);
        let compiler = Compiler {
            listener,
            inputs,
            pools: &pools,
            contexts: &contexts,
            shared: &SharedParts::default(),
            is_internal: false,
            proxy_protocol_trusted: None,
        };
        let rules = Rules {
            pool: listener.rules.pool.as_ref().or(listener.inline_pool(name)).cloned(),
            ..listener.rules.clone()
        };
        let every_path = || PathMatch::SegmentPrefix(Vec::new());
        let routes = if listener.protocol == Protocol::Dns { &[] } else { &listener.routes[..] };
        let position =
            Position { path: KeyPath::of("listener").index(index), site: None, name: None };
        let root = compiler.compile(&position, &rules, every_path(), routes);
        let dns = DnsRouter::new(compiler, &position, &rules, root.id);
        let sites = listener.sites.iter().enumerate().map(|(index, site)| Site {
            name: site.name().into(),
            drop_odd_headers: site.drop_odd_headers,
            route: compiler.compile(
                &position.of_site(index, site),
                &site.rules.inheriting_from(&rules),
                every_path(),
                &site.routes,
            ),
        });
        let sites = sites.collect();

        let blocks = listener.rule_blocks(&KeyPath::default());
        let needs_client_hello = || {
            let routes_by_tls = blocks.iter().any(|block| {
                matches!(block.kind, BlockKind::Route(route) if route.host.is_some() || route.alpn.is_some())
            });
            routes_by_tls
                || pools.iter().any(|pool| pool.config.hash_on == Some(HashOn::Host))
                || [Builtin::TlsServerName, Builtin::TlsAlpn, Builtin::TlsVersion]
                    .iter()
                    .any(|builtin| variables.builtins.contains(builtin))
        };
        Self {
            root: Arc::new(root),
            dns: Arc::new(dns),
            sites,
            site_table: Arc::new(SiteTable::new(&listener.sites)),
            default_pool: rules.pool.as_ref().and_then(|name| pools.named(name)).cloned(),
            has_reported_routes: contexts.has_reported_routes.get(),
            route_counters: contexts.counters.take(),
            contexts: contexts.finish(),
            needs: Needs { attempts: needs.attempts || state.is_tailed, ..needs },
            reads_client_hello: listener.protocol == Protocol::Tcp
                && listener.read_tls_hello.unwrap_or_else(needs_client_hello),
            has_limits: blocks
                .iter()
                .any(|block| block.rules.limits.as_ref().is_some_and(|limits| !limits.is_empty())),
            pools,
        }
    }

    /// Replaces each pool with its generation in `pools`, which may differ only in its upstreams.
    pub fn update_pools(&mut self, pools: &BTreeMap<Name, Arc<Pool>>) {
        self.pools.update(pools);
        self.default_pool =
            self.default_pool.as_ref().and_then(|pool| self.pools.named(pool.name())).cloned();
    }

    /// Returns this generation of a pool, if the listener still uses it.
    pub fn pool_with_id(&self, id: PoolId) -> Option<&Arc<Pool>> {
        match &self.default_pool {
            Some(pool) if pool.id() == id => Some(pool),
            _ => self.pools.with_id(id),
        }
    }

    /// Returns the index of the site for `host` on the session's local address, or else that of the
    /// default site for that address.
    pub fn find_site(&self, host: &[u8], session: &Session) -> Option<usize> {
        let matches = |regex: &_, host: &[u8]| session.text_matches(regex, host);
        self.site_table.find(host, session.connection.local.ip(), matches)
    }

    /// Returns whether all traffic goes to the default pool, unchecked, uncounted and unlogged. A
    /// flow then has nothing to remember from its route.
    pub fn has_only_default_pool(&self) -> bool {
        let Route { routes, steps, access, handler, .. } = &*self.root;
        routes.is_none()
            && steps.is_empty()
            && access.allow.is_none()
            && access.deny.is_none()
            && !self.has_limits
            && !self.has_reported_routes
            && matches!(handler, Handler::Proxy(proxy) if proxy.pool_selector.fixed_pool().is_some())
    }

    /// Returns the site that `session` has matched.
    pub fn site_of(&self, session: &Session) -> Option<&Site> {
        self.sites.get(session.site?)
    }
}
