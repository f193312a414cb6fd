//! Builds the tree of routes for a server from its nested `location` blocks.

use std::collections::HashSet;

use http::StatusCode;

use super::{
    block::{ActionUse, BlockSettings},
    inherit::{ConfigNode, Table},
    proxy_pass::PASS_DIRECTIVES,
};
use crate::{
    config::{Redirect, Route, RoutePath, Rules, Shorthand, Status, Step, Template},
    nginx::{
        diagnostic::quote,
        listen::Port,
        location_match::{LocationMatch, encode_path},
        origin::{Located, set},
        scope::{Scope, Subsystem},
        syntax::Directive,
        translator::Translator,
    },
};

impl Translator {
    /// Translates a server or a location, with all the locations inside it. `table` says what it
    /// matches.
    pub(super) fn block_node<T: Table>(
        &self,
        table: Located<T>,
        scope: &Scope<'_>,
        port: &Port<'_>,
    ) -> ConfigNode<T> {
        let matches_everything = |location: &&Directive| {
            matches!(
                LocationMatch::of(location),
                Some(LocationMatch::Prefix { path: "/" | "", .. })
            )
        };
        // A server with `location /` never serves a request itself.
        let is_covered =
            scope.block.name == "server" && scope.own("location").iter().any(matches_everything);
        let action_use = if is_covered { ActionUse::NoAction } else { ActionUse::of(scope.block) };
        let block = self.block_settings(scope, port, action_use);
        let steps = self.steps(scope, port, &block);
        let BlockSettings { action: mut rules, inheritable } = block;
        self.label_setting(scope, &mut rules);
        if !steps.is_empty() {
            let steps = rules.origin.nest_steps(steps);
            set!(rules.steps = Some(steps), scope.span());
        }
        let inheritable = self.shared_settings.share(inheritable, scope.span());
        ConfigNode::new(table, rules, inheritable, self.nested_routes(scope, port))
    }

    /// Translates the locations directly inside `parent`.
    fn nested_routes(&self, parent: &Scope<'_>, port: &Port<'_>) -> Vec<ConfigNode<Route>> {
        let locations = parent.own("location");
        let mut routed_paths: HashSet<_> =
            locations.iter().filter_map(|location| path_of(location)).collect();
        let redirects = locations.iter().filter_map(|location| path_without_slash(location));
        let mut routes = Vec::with_capacity(locations.len() + redirects.count());
        for location in locations {
            self.check_nesting(location, parent.block);
            if let Some(path) = path_of(location)
                && matches!(LocationMatch::of(parent.block), Some(LocationMatch::Regex(..)))
            {
                self.report_unreachable(location, path, INSIDE_REGEX);
                continue;
            }
            let Some(value) = self.matching_route(location) else { continue };
            let scope = Scope::new(location, Some(parent));
            let mut route = Located { value, origin: location.span.into() };
            if let Some(internal) = scope.get("internal") {
                set!(route.internal = true, internal.span);
            }
            if let Some(path) = path_without_slash(location)
                && routed_paths.insert(path)
            {
                routes.push(self.slash_redirect(path, &scope, port));
            }
            routes.push(self.block_node(route, &scope, port));
        }
        routes
    }

    /// Returns the route that redirects `/app` to `/app/`, as nginx does if `location /app/`
    /// proxies.
    fn slash_redirect(&self, path: &str, scope: &Scope<'_>, port: &Port<'_>) -> ConfigNode<Route> {
        let span = scope.span();
        let encoded = encode_path(path);
        let route = Route {
            prefix: self.parse(span, &encoded),
            exact: true,
            internal: scope.get("internal").is_some(),
            ..Route::default()
        };
        let redirect = Redirect {
            to: Template::literal(&format!("{encoded}/")),
            status: Some(Status(StatusCode::MOVED_PERMANENTLY)),
            keep_query: true,
        };
        let mut rules = Located::<Rules>::default();
        set!(
            rules.steps =
                Some(vec![Step { redirect: Some(Shorthand(redirect)), ..Step::default() }]),
            span
        );
        let inheritable = self.block_settings(scope, port, ActionUse::NoAction).inheritable;
        let inheritable = self.shared_settings.share(inheritable, span);
        ConfigNode::new(Located::at(span, route), rules, inheritable, Vec::new())
    }

    /// Records an error if nginx does not allow `location` inside `parent`.
    fn check_nesting(&self, location: &Directive, parent: &Directive) {
        let Some(inner) = LocationMatch::of(location) else { return };
        let Some(outer) = LocationMatch::of(parent) else { return };
        let name = || quote(&location.args.join(" "));
        let message = match (outer, inner) {
            (LocationMatch::Exact(_) | LocationMatch::Named(_), _) => {
                format!(
                    "location {} cannot be inside an exact or a named location; move it out",
                    name()
                )
            }
            (_, LocationMatch::Named(_)) => {
                format!("named location {} can be on the server level only; move it there", name())
            }
            (LocationMatch::Prefix { path: prefix, .. }, _)
                if inner.path().is_some_and(|path| !path.starts_with(prefix)) =>
            {
                format!(
                    "location {} is outside location {}: its path does not begin with that prefix; move it out",
                    name(),
                    quote(prefix)
                )
            }
            _ => return,
        };
        self.error_in(location, message);
    }

    /// Reports a location that no request can match. That is an error if it has access control, and
    /// otherwise a warning.
    fn report_unreachable(&self, location: &Directive, path: &str, reason: &str) {
        let problem = format!("location {} matches no request: {reason}", quote(path));
        if has_access_control(location) {
            let message = format!(
                "{problem}; correct it, or the access control in this block protects nothing"
            );
            self.error_in(location, message);
        } else {
            self.warn_at(location.span, format!("{problem}; the block is left out"));
        }
    }

    /// Returns a route that matches what `location` does, or `None` if it can match nothing.
    fn matching_route(&self, location: &Directive) -> Option<Route> {
        let Some(location_match) = LocationMatch::of(location) else {
            let message = format!(
                "invalid location modifier {}, it must be \"=\", \"^~\", \"~\" or \"~*\"",
                quote(location.arg(0))
            );
            self.error_in(location, message);
            return None;
        };
        let mut route = Route::default();
        match location_match {
            LocationMatch::Regex(case, pcre) => {
                route.regex = self.regex(location, Subsystem::Http, case, pcre)
            }
            LocationMatch::Named(name) => route.name = self.parse(location.span, name),
            LocationMatch::Exact(path) => {
                route.prefix = Some(self.route_path(location, path)?);
                route.exact = true;
            }
            LocationMatch::Prefix { path, skips_regexes } => {
                // Every path begins with the empty prefix, as it does with `/`.
                let path = if path.is_empty() { "/" } else { path };
                route.prefix = Some(self.route_path(location, path)?);
                route.r#final = skips_regexes;
            }
        }
        Some(route)
    }

    /// Converts the path of `location` for a route. If no route can have it, this reports that and
    /// returns `None`.
    fn route_path(&self, location: &Directive, path: &str) -> Option<RoutePath> {
        let limit = RoutePath::MAX_LENGTH;
        if path.len() > limit {
            self.error(location, format!("has a path of more than {limit} bytes; shorten it"));
            return None;
        }
        match RoutePath::try_from(encode_path(path)) {
            Ok(route_path) if !path.contains("//") => Some(route_path),
            _ => {
                self.report_unreachable(location, path, NOT_NORMALISED);
                None
            }
        }
    }
}

/// Returns the path of an exact or a prefix location.
fn path_of(location: &Directive) -> Option<&str> {
    LocationMatch::of(location)?.path()
}

/// Returns `/app` for a `location /app/` that proxies. nginx redirects that path to the location.
fn path_without_slash(location: &Directive) -> Option<&str> {
    let is_pass = |directive: &Directive| PASS_DIRECTIVES.contains(&directive.name.as_str());
    let path = path_of(location)?.strip_suffix('/')?;
    (!path.is_empty() && location.children().iter().any(is_pass)).then_some(path)
}

/// Returns whether `block`, or a block inside it, has a directive that can reject a request.
fn has_access_control(block: &Directive) -> bool {
    let mut is_found = false;
    block.walk(&mut |directive| {
        is_found |= match directive.name.as_str() {
            "deny" | "internal" | "limit_except" | "limit_req" | "limit_conn" => true,
            "auth_basic" | "auth_request" => directive.arg(0) != "off",
            "return" => directive.arg(0).parse::<u16>().is_ok_and(|status| status >= 400),
            _ => false,
        };
    });
    is_found
}

// The reasons why a location can match no request.
const INSIDE_REGEX: &str = "inside a regex location only another regex can match, as in nginx";
const NOT_NORMALISED: &str = "a normalised path begins with `/`, and has no `//`, `/./` or `/../`";
