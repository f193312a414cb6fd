//! Works out the action of one block, and collects every setting that is in effect in it.
//!
//! A block is a `server`, a `location`, an `if` or a `limit_except`. Its action is what nginx calls
//! its content handler.

use std::sync::Arc;

use super::proxy_pass::effective_pass;
use crate::{
    config::{Mirror, OneOrMany, OrFalse, Respond, Rules, Shorthand, Size},
    nginx::{
        diagnostic::Span,
        listen::Port,
        origin::{Located, Origin, set},
        scope::{Scope, Subsystem},
        syntax::Directive,
        template::{TemplateContext, escape_dollars},
        translator::Translator,
    },
};

pub struct BlockSettings {
    /// The keys that say how a request is served: by a pool, from files, or with a fixed response.
    pub action: Located<Rules>,
    /// The settings that the block depends on, whether it sets or inherits them.
    pub inheritable: Located<Rules>,
}

/// Whether any request gets as far as a block's action.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ActionUse {
    RunsAction,
    /// Every request is answered or sent elsewhere first, so the block needs no action.
    NoAction,
}

impl ActionUse {
    /// Returns `NoAction` if `block` has a `return` that no earlier `break` or `rewrite` can skip.
    pub fn of(block: &Directive) -> Self {
        let Some(position) = block.children().iter().position(|child| child.name == "return")
        else {
            return Self::RunsAction;
        };
        let mut may_skip = false;
        for earlier in block.children()[..position].iter().filter(|child| child.name != "location")
        {
            earlier.walk(&mut |directive| {
                let is_rewrite_with_flag = directive.name == "rewrite" && directive.args.len() == 3;
                may_skip |= directive.name == "break" || is_rewrite_with_flag;
            });
        }
        if may_skip { Self::RunsAction } else { Self::NoAction }
    }
}

impl Translator {
    /// Translates everything that is in effect in `scope`, except the directives of the rewrite
    /// module.
    pub(super) fn block_settings(
        &self,
        scope: &Scope<'_>,
        port: &Port<'_>,
        action_use: ActionUse,
    ) -> BlockSettings {
        let mut action = Located::<Rules>::default();
        let mut inheritable = Located::<Rules>::default();
        let mut context = TemplateContext::new(Subsystem::Http, scope);
        // It is declared here because `context` borrows from it.
        let proxy;
        if action_use == ActionUse::RunsAction {
            if let Some(pass) = effective_pass(scope) {
                proxy = self.proxy_action(pass, context);
                self.warn_of_proxy_defaults(proxy.module, scope);
                context.proxy_host = Some(&proxy.host);
                context.proxy_port = Some(&proxy.port);
                action = proxy.rules.clone();
                self.proxy_settings(&proxy, context, &mut inheritable);
                if let Some(try_files) = scope.own("try_files").last() {
                    set!(action.try_files = self.try_files(context).map(Arc::new), try_files.span);
                }
            } else if let Some(empty_gif) = content_handler(scope, "empty_gif") {
                let gif = Respond { empty_gif: true, ..Respond::default() };
                set!(action.respond = Some(Arc::new(Shorthand(gif))), empty_gif.span);
            } else if let Some(&Directive { span, .. }) = content_handler(scope, "stub_status") {
                let page = Respond {
                    body: Some(self.parse_template(span, STATUS_PAGE)),
                    content_type: self.parse(span, "text/plain"),
                    ..Respond::default()
                };
                set!(action.respond = Some(Arc::new(Shorthand(page))), span);
            } else {
                set!(
                    action.files = self.files(context).map(Shorthand).map(Arc::new),
                    root_span(scope)
                );
                if let Some(try_files) = scope.own("try_files").last() {
                    action.origin.add("try_files", try_files.span);
                }
            }
        }

        if action.value.files.is_some() || returns_a_body(scope.block) {
            self.mime_types(scope, &mut inheritable);
        }
        self.access_settings(context, port, &mut inheritable);
        self.response_settings(context, port, &mut inheritable);
        self.body_filters(context, &mut inheritable);
        self.request_body_limits(scope, &mut inheritable);
        set!(inheritable.mirror = Some(self.mirrors(context)), scope.span_of("mirror"));
        set!(inheritable.access_log = Some(self.access_logs(context)), scope.span_of("access_log"));
        set!(
            inheritable.log_not_found = Some(!scope.is_off("log_not_found")),
            scope.span_of("log_not_found")
        );
        self.error_log_setting(scope, &mut inheritable);
        self.trace_setting(context, &mut inheritable);
        if let Some(pass) = effective_pass(scope) {
            action.origin.add_entry("request_headers", "Host", pass.span);
        }
        record_entries(scope, &mut inheritable.origin);
        BlockSettings { action, inheritable }
    }

    /// Translates `mirror` and `mirror_request_body`.
    fn mirrors(&self, context: TemplateContext<'_>) -> OneOrMany<Shorthand<Mirror>> {
        let directives = context.scope.all("mirror").iter();
        let body = context.scope.is_off("mirror_request_body").then_some(false);
        let translate = |mirror: &&Directive| {
            let to = self.parse(mirror.span, &escape_dollars(mirror.arg(0)))?;
            Some(Shorthand(Mirror { to, percent: None, body }))
        };
        directives.filter(|mirror| mirror.arg(0) != "off").filter_map(translate).collect()
    }

    fn request_body_limits(&self, scope: &Scope<'_>, settings: &mut Located<Rules>) {
        let max_size = match self.size(scope, "client_max_body_size", 1 << 20) {
            // Zero means no limit. Without any `max_body_size`, a buffered body would get a default
            // limit.
            0 => Size::clamped(u64::MAX),
            size => Size::clamped(size),
        };
        set!(
            settings.max_body_size = Some(OrFalse(Some(max_size))),
            scope.span_of("client_max_body_size")
        );
        let timeout = self.timeout(scope, "client_body_timeout", 60);
        set!(settings.body_timeout = Some(timeout), scope.span_of("client_body_timeout"));
    }
}

/// Returns the span of the `root` or the `alias` that is in effect.
fn root_span(scope: &Scope<'_>) -> Span {
    let has_alias =
        scope.nearest_with(&["alias", "root"]).is_some_and(|nearest| nearest.has_own("alias"));
    scope.span_of(if has_alias { "alias" } else { "root" })
}

/// Records the directive of each header, CGI parameter and error page that is set in a block.
fn record_entries(scope: &Scope<'_>, origin: &mut Origin) {
    let pass = effective_pass(scope);
    let for_upstream = match pass.and_then(|pass| pass.name.strip_suffix("_pass")) {
        Some(module @ ("proxy" | "grpc")) => {
            Some(("request_headers", format!("{module}_set_header")))
        }
        Some(module) => Some(("cgi", format!("{module}_param"))),
        None => None,
    };
    for (key, name) in
        for_upstream.into_iter().chain([("response_headers", "add_header".to_owned())])
    {
        for directive in scope.all(&name) {
            origin.add_entry(key, directive.arg(0), directive.span);
        }
    }
    for page in scope.all("error_page") {
        for status in page.args.iter().filter(|arg| arg.parse::<u16>().is_ok()) {
            origin.add_entry("error_pages", status, page.span);
        }
    }
}

/// Returns the block's directive `name`, such as `stub_status`. An `if` also takes that from the
/// block around it.
fn content_handler<'a>(scope: &Scope<'a>, name: &str) -> Option<&'a Directive> {
    let inherited = || if scope.block.name == "if" { scope.parent?.own(name).last() } else { None };
    scope.own(name).last().or_else(inherited).copied()
}

/// Returns whether `block`, or an `if` in it, has a `return` whose Content-Type comes from `types`
/// and `default_type`.
fn returns_a_body(block: &Directive) -> bool {
    let has_body =
        |directive: &Directive| match (directive.name.as_str(), directive.arg(0).parse::<u16>()) {
            ("return", Ok(status @ ..300)) => status != 204,
            ("return", Ok(400..)) => directive.args.len() > 1,
            _ => false,
        };
    block.children().iter().any(|child| {
        has_body(child) || (child.name == "if" && child.children().iter().any(has_body))
    })
}

/// The response of `stub_status`. Exporters parse it, so even its spaces match nginx's.
const STATUS_PAGE: &str = "Active connections: $open_connections \nserver accepts handled requests\n \
    $total_connections $total_connections $total_requests \nReading: 0 Writing: $open_requests Waiting: $idle_connections \n";
