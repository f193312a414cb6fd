//! Translates the directives that set or hide headers: `add_header`, `add_trailer`,
//! `proxy_set_header` and `proxy_hide_header`.

use std::sync::Arc;

use http::header;

use super::{
    cgi::cgi_protocol,
    proxy_pass::{ProxyAction, effective_pass},
};
use crate::{
    config::{
        CasedHeaderName, Condition, HeaderMatch, HeaderRules, OneOrMany, OrFalse, OrderedMap,
        Predicate, Rules, Template, Templates, UpgradeName, UpstreamUpgrade,
    },
    nginx::{
        diagnostic::{Span, quote},
        origin::{Located, set},
        scope::Scope,
        syntax::Directive,
        template::TemplateContext,
        translator::Translator,
    },
};

impl Translator {
    /// Returns a block's `response_headers` rules: one for the `Server` header, and those for
    /// `add_header`.
    pub(super) fn response_headers(
        &self,
        context: TemplateContext<'_>,
    ) -> OneOrMany<Arc<HeaderRules>> {
        let scope = context.scope;
        let passes_server_header = effective_pass(scope).is_some_and(|pass| {
            names_header(scope.all(&format!("{}_header", pass.name)), "server")
        });
        let mut rules = Vec::new();
        if !passes_server_header {
            let mut rule = HeaderRules::default();
            let name = CasedHeaderName { name: header::SERVER, written: "Server".into() };
            add_line(&mut rule.set, name, Template::literal("evenkeel"));
            rules.push(rule);
        }
        rules.extend(self.added_fields("add_header", context));
        rules.into_iter().map(Arc::new).collect()
    }

    /// Returns the rules for the directives called `name`, which is `add_header` or `add_trailer`.
    pub(super) fn added_fields(
        &self,
        name: &str,
        context: TemplateContext<'_>,
    ) -> Vec<HeaderRules> {
        let directives = effective_additions(context.scope, name);
        // Consecutive directives share a rule if they agree on `always`.
        let groups = directives.chunk_by(|a, b| a.arg(2) == b.arg(2));
        groups.map(|group| self.add_header_rule(group, context)).collect()
    }

    fn add_header_rule(
        &self,
        directives: &[&Directive],
        context: TemplateContext<'_>,
    ) -> HeaderRules {
        let mut rule = HeaderRules::default();
        for directive in directives {
            let Some(name) = self.settable_name(directive) else { continue };
            let value = self.template(directive, directive.arg(1), context);
            // nginx replaces these two headers, and adds a line for any other.
            let is_validator = name.name == header::LAST_MODIFIED || name.name == header::ETAG;
            if is_validator && directive.name == "add_header" {
                rule.set.0.retain(|(earlier, _)| earlier.name != name.name);
                add_line(&mut rule.set, name, value);
            } else {
                add_line(&mut rule.add, name, value);
            }
        }
        rule.statuses = match directives[0].arg(2) {
            "always" => None,
            "" => Some(self.statuses(directives[0].span, &ADD_HEADER_STATUSES)),
            _ => {
                // The argument is not quoted, because it may be the rest of a value that lacks its
                // quotes.
                self.error(directives[0], "has an invalid parameter after the value, where only \"always\" is allowed; put a value with spaces in quotes");
                None
            }
        };
        rule
    }

    /// Returns the name of the header in `directive`, if a header rule may have it. This reports an
    /// invalid name, and warns of a framing header, which evenkeel writes itself.
    fn settable_name(&self, directive: &Directive) -> Option<CasedHeaderName> {
        let Ok(name) = CasedHeaderName::try_from(directive.arg(0).to_owned()) else {
            // The argument is not quoted, because it may be a whole `Name: value` line.
            self.error(
                directive,
                "needs a valid header name as its first argument, without a colon or spaces",
            );
            return None;
        };
        if !name.is_framing() {
            return Some(name);
        }
        // These two take effect through `upstream_upgrade`, `upstream_close_if` and the pool's
        // `keep_alive`.
        let is_translated_elsewhere = !directive.name.starts_with("add_")
            && (is_for_header(directive, "connection") || is_for_header(directive, "upgrade"));
        if !is_translated_elsewhere && !directive.arg(1).is_empty() {
            let name = quote(directive.arg(0));
            self.warn(
                directive,
                format!("has no effect: evenkeel writes the {name} header itself"),
            );
        }
        None
    }

    /// Adds the settings for the headers of a proxied request.
    pub(super) fn request_headers(
        &self,
        proxy: &ProxyAction<'_>,
        context: TemplateContext<'_>,
        settings: &mut Located<Rules>,
    ) {
        let scope = context.scope;
        let directive_name = format!("{}_set_header", proxy.module);
        let directives = scope.all(&directive_name);
        let span = scope.span_of(&directive_name);
        let sends = |header| directives.iter().any(|directive| sends_header(directive, header));

        let mut rule = HeaderRules::default();
        let is_cgi = cgi_protocol(proxy.module).is_some();
        if !is_cgi && !names_header(directives, "host") {
            let name = CasedHeaderName { name: header::HOST, written: "Host".into() };
            add_line(&mut rule.set, name, self.parse_template(span, &proxy.host));
        }
        for directive in directives {
            if let Some(name) = self.settable_name(directive) {
                add_line(&mut rule.set, name, self.template(directive, directive.arg(1), context));
            }
        }
        if scope.is_off(&format!("{}_pass_request_headers", proxy.module)) {
            rule.remove.0.push(HeaderMatch::Prefix(String::new()));
        }
        if proxy.module == "proxy" && !sends("te") {
            let name = CasedHeaderName { name: header::TE, written: "TE".into() };
            rule.remove.0.push(HeaderMatch::Exact(name));
        }
        set!(settings.request_headers = Some(Arc::new(rule).into()), span);

        // nginx passes an upgrade on only if the config sets the `Upgrade` header.
        set!(settings.websocket = Some(sends("upgrade")), span);
        set!(
            settings.upgrades = Some(Vec::from_iter(sends("upgrade").then(UpgradeName::any))),
            span
        );
        let upgrade = self.upstream_upgrade(directives, span, context);
        set!(settings.upstream_upgrade = Some(OrFalse(upgrade.map(Arc::new))), span);
        let close_if = self.upstream_close_if(directives, span, context);
        set!(settings.upstream_close_if = Some(OrFalse(close_if.map(Arc::new))), span);
        set!(settings.pass_proxy_auth = Some(true), span);
    }

    /// Returns the names of the headers that are removed from an upstream's response.
    pub(super) fn hidden_headers(
        &self,
        module: &str,
        scope: &Scope<'_>,
    ) -> OneOrMany<CasedHeaderName> {
        let mut hidden = HIDDEN_BY_DEFAULT.to_vec();
        if module == "grpc" {
            hidden.retain(|&name| name != "X-Pad");
        } else if cgi_protocol(module).is_some() {
            hidden.retain(|name| name.starts_with("X-Accel-"));
        }
        for directive in scope.all(&format!("{module}_hide_header")) {
            if self.settable_name(directive).is_some() {
                hidden.push(directive.arg(0));
            }
        }
        let passed = scope.all(&format!("{module}_pass_header"));
        hidden.retain(|name| !names_header(passed, name));
        hidden.into_iter().filter_map(|name| self.parse(scope.span(), name)).collect()
    }

    /// Translates the values that `directives` give to `Upgrade` and `Connection`.
    ///
    /// Returns `None` if the client's upgrade is passed on unchanged, or if no upgrade is passed
    /// on.
    fn upstream_upgrade(
        &self,
        directives: &[&Directive],
        span: Span,
        context: TemplateContext<'_>,
    ) -> Option<UpstreamUpgrade> {
        let protocols = self.header_value("upgrade", directives, context)?;
        // An upstream ignores `Upgrade` unless `Connection` lists it.
        let condition = match self.header_value("connection", directives, context) {
            Some(options) if !options.eq_ignore_ascii_case("upgrade") => {
                self.lists_option(span, &options, "upgrade")
            }
            _ => None,
        };
        if protocols == "$header_upgrade" && condition.is_none() {
            return None;
        }
        Some(UpstreamUpgrade { to: self.parse_template(span, &protocols), r#if: condition })
    }

    /// Returns the condition that `Connection` lists `close`, if its value has variables or several
    /// options.
    ///
    /// A value that is just `close` turns off the pool's `keep_alive` instead.
    fn upstream_close_if(
        &self,
        directives: &[&Directive],
        span: Span,
        context: TemplateContext<'_>,
    ) -> Option<Condition> {
        let options = self.header_value("connection", directives, context)?;
        if options.contains(['$', ',']) { self.lists_option(span, &options, "close") } else { None }
    }

    /// Returns the condition that the template `options`, as the value of `Connection`, lists
    /// `option`.
    fn lists_option(&self, span: Span, options: &str, option: &str) -> Option<Condition> {
        let regex = self.parse(span, &format!(r"(?i)(?:^|,)\s*{option}\s*(?:,|$)"))?;
        Some(Condition::Value(self.parse_template(span, options), Predicate::Matches(regex)))
    }

    /// Returns one template for all the values that `directives` give to `header`, or `None` if
    /// they give it none.
    fn header_value(
        &self,
        header: &str,
        directives: &[&Directive],
        context: TemplateContext<'_>,
    ) -> Option<String> {
        let values: Vec<_> = directives
            .iter()
            .filter(|directive| sends_header(directive, header))
            .map(|directive| self.template_text(directive, directive.arg(1), context))
            .collect();
        if values.is_empty() { None } else { Some(values.join(", ")) }
    }
}

/// Adds a line for the header `name`. The names keep the order in which they first appear.
fn add_line(
    lines: &mut OrderedMap<CasedHeaderName, Templates>,
    name: CasedHeaderName,
    value: Template,
) {
    match lines.0.iter_mut().find(|(existing, _)| existing.name == name.name) {
        Some((_, Templates(values))) => values.0.push(value),
        None => lines.0.push((name, value.into())),
    }
}

/// Returns the `add_header` or `add_trailer` directives that apply in `scope`, innermost block
/// first, following `add_header_inherit` or `add_trailer_inherit`.
fn effective_additions<'a>(scope: &Scope<'a>, name: &str) -> Vec<&'a Directive> {
    let inherit = format!("{name}_inherit");
    let mut directives = Vec::new();
    for level in scope.ancestors() {
        directives.extend(level.own(name));
        match level.value(&inherit) {
            Some("merge") => {}
            Some("off") => break,
            _ if level.has_own(name) => break,
            _ => {}
        }
    }
    directives
}

/// Returns whether `proxy_ignore_headers` or `grpc_ignore_headers` lists `header`.
pub fn ignores_header(scope: &Scope<'_>, module: &str, header: &str) -> bool {
    let directives = scope.all(&format!("{module}_ignore_headers"));
    let mut ignored = directives.iter().flat_map(|directive| &directive.args);
    ignored.any(|name| name.eq_ignore_ascii_case(header))
}

fn is_for_header(directive: &Directive, header: &str) -> bool {
    directive.arg(0).eq_ignore_ascii_case(header)
}

fn names_header(directives: &[&Directive], header: &str) -> bool {
    directives.iter().any(|directive| is_for_header(directive, header))
}

/// Returns whether a `proxy_set_header` gives `header` a value. An empty value removes the header.
fn sends_header(directive: &Directive, header: &str) -> bool {
    is_for_header(directive, header) && !directive.arg(1).is_empty()
}

/// Without `always`, nginx adds a header only for these statuses.
const ADD_HEADER_STATUSES: [&str; 5] = ["200-201", "204", "206", "301-304", "307-308"];

/// The headers that nginx removes from an upstream's response, unless `proxy_pass_header` names
/// them.
const HIDDEN_BY_DEFAULT: [&str; 8] = [
    "Date",
    "Server",
    "X-Pad",
    "X-Accel-Expires",
    "X-Accel-Limit-Rate",
    "X-Accel-Buffering",
    "X-Accel-Charset",
    "X-Accel-Redirect",
];
