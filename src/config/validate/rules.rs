//! Checks the keys that listeners, sites and routes share: that they fit the listener's protocol,
//! and that they do not contradict each other.
//!
//! A *block* is one table with such keys: a listener, a site, a route, or the `apply` of a step.

use std::collections::HashSet;

use http::header::{HOST, TE};

use super::{Validator, pools::has_http_only_keys};
use crate::config::{
    BlockKind, Files, HeaderRules, KeyPath, Listener, LogFormat, Name, Protocol, Redirect, Respond,
    Route, RuleBlock, Rules,
    access_log::JSON_FIELDS,
    enabled,
    rules::{Group, HeaderMatch},
};

impl Validator<'_> {
    /// Checks every block of a listener.
    pub(super) fn rule_blocks(&mut self, path: &KeyPath, listener: &Listener) {
        self.sites(path, listener);
        let listener_routes = route_names(&listener.routes);
        // The listener's own blocks come first, and may name a route of any site. Each site follows
        // with its blocks, which may name only that site's routes and the listener's.
        let mut site_routes: HashSet<_> =
            listener.sites.iter().flat_map(|site| route_names(&site.routes)).collect();
        for block in listener.rule_blocks(path) {
            match block.kind {
                BlockKind::Listener => self.routes(&block.path, &listener.routes, listener),
                BlockKind::Site(site) => {
                    site_routes = route_names(&site.routes);
                    self.routes(&block.path, &site.routes, listener);
                }
                BlockKind::Route(route) => self.routes(&block.path, &route.routes, listener),
                BlockKind::Step => {}
            }
            self.block(&block, listener);
            let has_route =
                |name: &Name| listener_routes.contains(name) || site_routes.contains(name);
            self.references(&block, listener.protocol, has_route);
        }
    }

    fn block(&mut self, block: &RuleBlock<'_>, listener: &Listener) {
        let RuleBlock { path, rules, kind } = block;
        let protocol = listener.protocol;
        self.block_protocol(block, protocol);
        self.action(block, protocol);
        self.replace_prefix(block);
        if rules.steps.is_some() && matches!(kind, BlockKind::Step) {
            self.reject(
                path.key("steps"),
                "`apply` cannot contain `steps`; write them in the step itself, beside `apply`",
            );
        }
        self.logs(path, rules);
        if matches!(kind, BlockKind::Listener) {
            self.request_id(path, listener);
        }
        self.internal_targets(path, rules);
        let respond = rules.respond.as_ref().map(|respond| &respond.0);
        self.fixed_responses(path, respond, rules.redirect.as_deref(), protocol);
        self.header_rules(path, rules);
        self.files(&path.key("files"), rules.files.as_deref().map(|files| &files.0));
        self.files(&path.key("try_files"), rules.try_files.as_deref());
        self.application_settings(path, rules);
        self.dns_actions(path, rules);
        self.steps(path, rules.steps(), protocol);
        self.access_control(path, rules, *kind, listener);
    }

    /// Checks that a block's keys apply to the listener's protocol.
    fn block_protocol(&mut self, block: &RuleBlock<'_>, protocol: Protocol) {
        let RuleBlock { path, rules, kind } = block;
        for key in rules.set_keys() {
            if !key.protocols.contains(&protocol) {
                self.reject_for_protocol(path, key.name, key.protocols, protocol);
            }
        }
        if protocol == Protocol::Udp
            && !matches!(kind, BlockKind::Listener)
            && rules.response_timeout.is_some()
        {
            self.reject(
                path.key("response_timeout"),
                "with protocol `udp`, `response_timeout` can only be set on the listener; \
                 move it there",
            );
        }
        if protocol != Protocol::Http && rules.retry.as_deref().is_some_and(has_http_only_keys) {
            self.reject(
                path.key("retry"),
                "`retry` needs protocol `http`; other protocols take only `retry.tries`",
            );
        }
    }

    /// Checks the keys that say where a block's traffic goes.
    fn action(&mut self, block: &RuleBlock<'_>, protocol: Protocol) {
        let RuleBlock { path, rules, kind } = block;
        let keys = rules.set_keys();
        let refinements = ["pool_by", "split_on", "php", "try_files"];
        let mut actions = keys
            .iter()
            .filter(|key| key.group == Group::Action && !refinements.contains(&key.name));
        if let Some(first) = actions.next()
            && let Some(second) = actions.next()
        {
            let message =
                format!("`{}` and `{}` are two actions; keep just one", first.name, second.name);
            self.reject(path.key(second.name), message);
        }
        if let BlockKind::Route(route) = kind
            && protocol != Protocol::Http
            && keys.is_empty()
            && route.routes.is_empty()
            && !route.internal
        {
            let or_answer = if protocol == Protocol::Dns { ", or set `answer`" } else { "" };
            let message = format!(
                "the key `pool` is missing; set it to the pool that gets this route's traffic{or_answer}"
            );
            self.reject(path.clone(), message);
        }
        if rules.split_on.is_some() && rules.split.is_none() {
            self.reject(
                path.key("split_on"),
                "`split_on` needs `split`: the pools and their weights",
            );
        }
        if let Some(split) = &rules.split
            && split.iter().all(|(_, weight)| weight.get() == 0)
        {
            self.reject(path.key("split"), "expected at least one pool with a weight above 0");
        }
        if rules.pool_by.is_some() && answers_locally(rules) {
            self.reject(
                path.key("pool_by"),
                "`pool_by` cannot be combined with `respond`, `redirect` or `files`; \
                 use `pool` or `split` for the traffic that it has no pool for",
            );
        }
    }

    fn replace_prefix(&mut self, block: &RuleBlock<'_>) {
        let RuleBlock { path, rules, kind } = block;
        if rules.replace_prefix.is_none() {
            return;
        }
        let has_prefix = match kind {
            BlockKind::Route(route) => route.path.is_some() || route.prefix.is_some(),
            // An `apply` uses the prefix of the route that its step is in.
            BlockKind::Step => true,
            BlockKind::Listener | BlockKind::Site(_) => false,
        };
        if !has_prefix {
            self.reject(
                path.key("replace_prefix"),
                "`replace_prefix` needs a route with `path` or `prefix`",
            );
        }
        if rules.upstream_target.is_some() {
            self.reject(
                path.key("upstream_target"),
                "set `replace_prefix` or `upstream_target`, not both",
            );
        }
        if answers_locally(rules) {
            self.reject(
                path.key("replace_prefix"),
                "`replace_prefix` applies only to requests that go to a pool; \
                 remove it, and for `files` use `alias`",
            );
        }
    }

    fn request_id(&mut self, path: &KeyPath, listener: &Listener) {
        let header = listener.request_id().and_then(|settings| settings.header.as_ref());
        if header.is_some_and(|header| header.is_framing() || header.name == http::header::HOST) {
            let message = "HTTP itself needs this header; choose one such as `X-Request-Id`";
            self.reject(path.key("request_id"), message);
        }
    }

    fn logs(&mut self, path: &KeyPath, rules: &Rules) {
        if rules.logs().any(|log| log.format.is_some() && log.template.is_some()) {
            self.reject(
                path.key("access_log"),
                "an access log takes `format` or `template`, not both",
            );
        }
        if rules.logs().any(|log| log.escape.is_some() && log.template.is_none()) {
            self.reject(path.key("access_log"), "an access log's `escape` needs `template`");
        }
        if rules.logs().any(|log| !log.fields.is_empty() && log.format != Some(LogFormat::Json)) {
            self.reject(
                path.key("access_log"),
                "an access log's `fields` needs `format = \"json\"`",
            );
        }
        for (name, _) in rules.logs().flat_map(|log| log.fields.iter()) {
            if JSON_FIELDS.contains(&name.as_str()) {
                let message =
                    format!("the JSON format has a field `{name}` already; choose another name");
                self.reject(path.key("access_log").key("fields").key(name), message);
            }
        }
        if rules.logs().any(|log| log.path.is_some() && log.syslog.is_some()) {
            self.reject(path.key("access_log"), "a log takes `path` or `syslog`, not both");
        }
        if rules.error_logs().any(|log| log.path.is_some() && log.syslog.is_some()) {
            self.reject(path.key("error_log"), "a log takes `path` or `syslog`, not both");
        }
    }

    /// Checks the form of the targets of `auth_request` and `error_pages`.
    fn internal_targets(&mut self, path: &KeyPath, rules: &Rules) {
        if enabled(rules.auth_request.as_ref()).is_some_and(|auth| !auth.to.starts_with(&["/"])) {
            self.reject(
                path.key("auth_request"),
                "expected a path that begins with `/`, or `@` and the name of a route; \
                 to ask another server, give that route a `pool`",
            );
        }
        let mut pages = rules.error_pages.iter().flat_map(|pages| pages.iter());
        if pages.any(|page| !page.to.starts_with(&["/", "./", "../", "http://", "https://"])) {
            self.reject(
                path.key("error_pages"),
                "`to` takes a path that begins with `/`, a URL, or `@` and the name of a route",
            );
        }
    }

    /// Checks the `respond` and `redirect` of a block or of a step.
    pub(super) fn fixed_responses(
        &mut self,
        path: &KeyPath,
        respond: Option<&Respond>,
        redirect: Option<&Redirect>,
        protocol: Protocol,
    ) {
        if let Some(respond) = respond
            && protocol != Protocol::Http
            && (respond.status.is_some() || respond.content_type.is_some())
        {
            self.reject(
                path.key("respond"),
                "a status or a content type needs protocol `http`; \
                 otherwise `respond` takes only a `body`, or \"close\"",
            );
        }
        if let Some(redirect) = redirect
            && !matches!(redirect.status().as_u16(), 301..=303 | 307 | 308)
        {
            self.reject(
                path.key("redirect"),
                "expected a redirect status of 301, 302, 303, 307 or 308",
            );
        }
    }

    fn header_rules(&mut self, path: &KeyPath, rules: &Rules) {
        for edits in rules.request_headers.iter().flat_map(|tables| tables.iter()) {
            let path = path.key("request_headers");
            self.no_framing_headers(&path, edits);
            if edits.statuses.is_some() {
                self.reject(
                    path.clone(),
                    "`statuses` applies only to `response_headers`; remove it here",
                );
            }
            if edits.add.iter().any(|(header, _)| header.name == HOST) {
                self.reject(path, "a request has just one Host header; use `set` instead of `add`");
            }
        }
        for edits in rules.response_headers.iter().flat_map(|tables| tables.iter()) {
            self.no_framing_headers(&path.key("response_headers"), edits);
        }
        for edits in rules.response_trailers.iter().flat_map(|tables| tables.iter()) {
            let path = path.key("response_trailers");
            self.no_framing_headers(&path, edits);
            if !edits.remove.is_empty() || !edits.set.is_empty() || edits.inherit.is_some() {
                self.reject(path, "`response_trailers` takes only `add` and `statuses`");
            }
        }
    }

    /// Rejects an edit of a header that frames the message or manages the connection.
    fn no_framing_headers(&mut self, path: &KeyPath, edits: &HeaderRules) {
        let written = edits.set.iter().chain(edits.add.iter()).map(|(header, _)| header);
        let removed = edits.remove.iter().filter_map(|pattern| match pattern {
            // Removing `TE` is allowed: it only says what the client accepts.
            HeaderMatch::Exact(header) if header.name != TE => Some(header),
            _ => None,
        });
        if let Some(header) = written.chain(removed).find(|header| header.is_framing()) {
            let message = format!(
                "`{}` is a hop-by-hop or framing header, which evenkeel sets; \
                 remove this rule (WebSockets work without one)",
                header.written
            );
            self.reject(path.clone(), message);
        }
    }

    fn files(&mut self, path: &KeyPath, files: Option<&Files>) {
        let Some(files) = files else { return };
        let directory = files.root.as_ref().xor(files.alias.as_ref());
        if directory.is_none_or(|directory| directory.as_literal() == Some("")) {
            self.reject(path.clone(), "`files` needs a directory, in either `root` or `alias`");
        }
        if files.prefix.is_some() && files.alias.is_none() {
            self.reject(path.key("prefix"), "`files.prefix` needs `files.alias`");
        }
    }
}

/// Returns whether these rules answer by themselves, without an upstream.
fn answers_locally(rules: &Rules) -> bool {
    rules.respond.is_some()
        || rules.redirect.is_some()
        || rules.files.is_some()
        || rules.dns.is_some()
}

fn route_names(routes: &[Route]) -> HashSet<&Name> {
    routes.iter().filter_map(|route| route.name.as_ref()).collect()
}
