//! Compiles a block of rules into a [`Route`].

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroUsize,
    sync::Arc,
};

use super::{
    contexts::{Position, RouteContexts},
    header_plan::HeaderPlan,
    pools::Pools,
    proxy::Proxy,
    route::{Access, Filter, Handler, MediaTypes, Route},
    steps::CompiledStep,
    table::RouteTable,
};
use crate::{
    config::{
        self, Config, ErrorPage, FilePath, Interner, Name, Networks, PathMatch, Rules, Zone,
        enabled,
    },
    limits::{LimitZone, Limiter},
    loader::Passwords,
    observe::{ErrorLogger, SpanQueue},
    session::AccessLogger,
    upstream::Pool,
};

/// Everything that rules can refer to by name.
pub struct RouterInputs<'a> {
    pub config: &'a Config,
    pub workers: NonZeroUsize,
    pub pools: &'a BTreeMap<Name, Arc<Pool>>,
    pub limit_zones: &'a HashMap<Name, Arc<LimitZone>>,
    pub passwords: &'a HashMap<FilePath, Arc<Passwords>>,
    pub zone_lists: &'a HashMap<FilePath, Arc<[Zone]>>,
    pub spans: &'a Arc<SpanQueue>,
    /// These return the open logs for a block of rules.
    pub access_logs: &'a dyn Fn(&Rules) -> Arc<[AccessLogger]>,
    pub error_logs: &'a dyn Fn(&Rules) -> Arc<[ErrorLogger]>,
}

/// The compiled settings that many routes of a listener have in common, because they inherit them.
#[derive(Default)]
pub(super) struct SharedParts {
    filters: Interner<[Filter]>,
    error_pages: Interner<[ErrorPage]>,
    request_headers: Interner<HeaderPlan>,
}

/// Compiles a block of rules, and carries down what nested routes inherit besides their `Rules`.
#[derive(Clone, Copy)]
pub(super) struct Compiler<'a> {
    pub listener: &'a config::Listener,
    pub inputs: &'a RouterInputs<'a>,
    pub pools: &'a Pools,
    pub contexts: &'a RouteContexts<'a>,
    pub shared: &'a SharedParts,
    /// Whether the block is an `internal` route, or is nested in one.
    pub is_internal: bool,
    /// The setting of the innermost enclosing route that has one.
    pub proxy_protocol_trusted: Option<&'a Networks>,
}

impl Compiler<'_> {
    /// Compiles a block and the `routes` nested in it. `rules` must already include what the block
    /// inherits.
    pub fn compile(
        self,
        position: &Position,
        rules: &Rules,
        path_match: PathMatch,
        routes: &[config::Route],
    ) -> Route {
        let id = self.contexts.add(position, rules, self.inputs);
        let compile_nested = |index, route: &config::Route| {
            let trusted = route.proxy_protocol_trusted.as_ref();
            let nested = Compiler {
                is_internal: self.is_internal || route.internal,
                proxy_protocol_trusted: trusted.or(self.proxy_protocol_trusted),
                ..self
            };
            let rules = route.rules.inheriting_from(rules);
            nested.compile(
                &position.of_route(index, route),
                &rules,
                route.path_match(),
                &route.routes,
            )
        };
        let unnamed: Vec<_> =
            routes.iter().enumerate().filter(|(_, route)| route.name.is_none()).collect();
        let table = (!unnamed.is_empty()).then(|| {
            Box::new(RouteTable::new(
                unnamed.into_iter().map(|(index, route)| (route, compile_nested(index, route))),
            ))
        });
        let named = routes
            .iter()
            .enumerate()
            .filter_map(|(index, route)| Some((route.name.clone()?, compile_nested(index, route))));
        Route {
            id,
            is_internal: self.is_internal,
            routes: table,
            named: named.collect(),
            proxy_protocol_trusted: self.proxy_protocol_trusted.cloned(),
            steps: CompiledStep::flatten(&position.path, rules.steps(), &|path, overrides| {
                let position = Position { path, ..position.clone() };
                self.compile(&position, &overrides.applied_to(rules), path_match.clone(), &[])
            }),
            real_ip: enabled(rules.real_ip.as_ref()).cloned(),
            limiters: self.limiters(rules),
            access: self.access(rules),
            cors: enabled(rules.cors.as_ref()).cloned(),
            mirrors: rules.mirror.as_deref().unwrap_or_default().into(),
            handler: self.handler(rules),
            filters: self.shared.filters.intern(filters(rules)),
            limit_rate: enabled(rules.limit_rate.as_ref()).cloned(),
            max_body_size: rules.max_body_size(),
            max_ranges: rules.max_ranges(),
            error_pages: self
                .shared
                .error_pages
                .intern(rules.error_pages.as_deref().unwrap_or_default()),
            error_format: rules.error_format.unwrap_or_default(),
            redirect_base: enabled(rules.redirect_base.as_ref()).cloned(),
            media_types: MediaTypes {
                by_extension: rules.mime_types.clone(),
                uses_builtin: rules.builtin_mime_types != Some(false),
                default: rules.default_type.clone(),
            },
            path_match,
        }
    }

    fn limiters(self, rules: &Rules) -> Vec<Limiter> {
        let limiters = rules.limits.as_deref().unwrap_or_default().iter().filter_map(|used| {
            let limit = self.inputs.config.limits.get(&used.name)?;
            Some(Limiter {
                name: used.name.clone(),
                key: limit.key.clone(),
                params: used.params(limit),
                zone: self.inputs.limit_zones.get(&used.name)?.clone(),
            })
        });
        limiters.collect()
    }

    fn access(self, rules: &Rules) -> Access {
        let basic_auth = enabled(rules.basic_auth.as_ref()).and_then(|auth| {
            Some(Box::new((auth.0.clone(), self.inputs.passwords.get(&auth.file)?.clone())))
        });
        Access {
            allow: rules.allow.clone(),
            deny: rules.deny.clone(),
            basic_auth,
            auth_request: enabled(rules.auth_request.as_ref()).map(|auth| Box::new(auth.0.clone())),
            require: rules.require.unwrap_or_default(),
            auth_delay: rules.auth_delay.map(|delay| delay.0),
        }
    }

    fn handler(self, rules: &Rules) -> Handler {
        if let Some(listener) = &rules.dns {
            return Handler::Dns(listener.0.clone(), self.listener.body_timeout(rules));
        }
        match (&rules.respond, &rules.redirect, &rules.files) {
            (Some(respond), ..) => Handler::Respond(Box::new(respond.0.clone())),
            (_, Some(redirect), _) => Handler::Redirect(redirect.0.clone()),
            (.., Some(files)) => Handler::Files(files.clone()),
            _ => {
                let header_plans = &self.shared.request_headers;
                let proxy = Arc::new(Proxy::new(rules, self.listener, self.pools, header_plans));
                match (&rules.php, &rules.try_files) {
                    (Some(php), _) => Handler::Php(php.clone(), proxy),
                    (_, Some(files)) => Handler::TryFiles(files.clone(), proxy),
                    _ => Handler::Proxy(proxy),
                }
            }
        }
    }
}

/// Returns the filters in the order in which they run. The buffer is next to the upstream, and
/// compression comes after the headers, so that it sees the final `Content-Type`.
fn filters(rules: &Rules) -> Vec<Filter> {
    let mut filters = Vec::from_iter(rules.buffer_response().map(Filter::Buffer));
    filters.extend((rules.gunzip == Some(true)).then_some(Filter::Gunzip));
    filters.extend(enabled(rules.ssi.as_ref()).cloned().map(Filter::Ssi));
    filters.extend(enabled(rules.sub_filter.as_ref()).cloned().map(Filter::Replace));
    filters.extend(enabled(rules.charset.as_ref()).map(|name| Filter::Charset(name.0.clone())));
    filters.extend(enabled(rules.cors.as_ref()).cloned().map(Filter::Cors));
    filters.extend(rules.expires.clone().map(Filter::Expires));
    for table in rules.response_headers.as_deref().unwrap_or_default() {
        filters.push(Filter::Headers(HeaderPlan::new(table), table.statuses.clone()));
    }
    let codings: Box<[_]> =
        rules.compression().map(|(coding, settings)| (coding, settings.clone())).collect();
    if !codings.is_empty() {
        filters.push(Filter::Compress(codings));
    }
    if let Some(tables @ [_, ..]) = rules.response_trailers.as_deref() {
        let plans = tables.iter().map(|table| (HeaderPlan::new(table), table.statuses.clone()));
        filters.push(Filter::Trailers(plans.collect()));
    }
    filters
}
