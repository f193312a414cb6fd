//! Collects the settings that matter only in a block that passes requests to an upstream.

use std::sync::Arc;

use super::{cgi::cgi_protocol, headers::ignores_header, proxy_pass::ProxyAction};
use crate::{
    config::{MethodName, OneOrMany, OrFalse, Rules},
    nginx::{
        origin::{Located, set},
        scope::Scope,
        template::TemplateContext,
        translator::Translator,
    },
};

impl Translator {
    /// Adds the settings for the request to the upstream, its response, retries and timeouts.
    pub(super) fn proxy_settings(
        &self,
        proxy: &ProxyAction<'_>,
        context: TemplateContext<'_>,
        settings: &mut Located<Rules>,
    ) {
        let scope = context.scope;
        let module = proxy.module;
        let named = |suffix: &str| format!("{module}_{suffix}");
        self.request_headers(proxy, context, settings);

        let hidden = self.hidden_headers(module, scope);
        set!(settings.hide_headers = Some(hidden), scope.span_of(&named("hide_header")));
        let is_cgi = cgi_protocol(module).is_some();
        let redirects = if is_cgi {
            OneOrMany::default()
        } else {
            OneOrMany(self.location_rewrites(proxy, context))
        };
        set!(settings.rewrite_location = Some(redirects), scope.span_of("proxy_redirect"));
        let cookies =
            OrFalse(if is_cgi { None } else { self.cookie_rewrites(context).map(Arc::new) });
        set!(settings.rewrite_cookies = Some(cookies), scope.span_of("proxy_cookie_path"));
        set!(
            settings.intercept_errors = Some(scope.is_on(&named("intercept_errors"))),
            scope.span()
        );
        let redirect_header = if ignores_header(scope, module, REDIRECT_HEADER) {
            None
        } else {
            self.parse(scope.span(), REDIRECT_HEADER).map(Arc::new)
        };
        set!(settings.internal_redirect_header = Some(OrFalse(redirect_header)), scope.span());

        set!(settings.send_body = Some(!scope.is_off(&named("pass_request_body"))), scope.span());
        let method = if is_cgi { None } else { self.proxy_method(scope) };
        set!(settings.upstream_method = Some(OrFalse(method)), scope.span_of("proxy_method"));
        let body =
            scope.get(&named("set_body")).map(|body| self.template(body, body.arg(0), context));
        set!(settings.upstream_body = Some(OrFalse(body)), scope.span_of("proxy_set_body"));
        if is_cgi {
            let cgi = Arc::new(self.cgi(module, context));
            set!(settings.cgi = Some(cgi), scope.span_of(&named("param")));
        }
        self.cache_settings(module, context, settings);
        set!(settings.force_ranges = Some(scope.is_on(&named("force_ranges"))), scope.span());
        let ignores_abort = scope.is_on(&named("ignore_client_abort"));
        set!(settings.ignore_client_abort = Some(ignores_abort), scope.span());
        let hints =
            if is_cgi { None } else { self.any_is_truthy(scope.all("early_hints"), context) };
        set!(
            settings.early_hints = Some(OrFalse(hints.map(Arc::new))),
            scope.span_of("early_hints")
        );
        let name = named("limit_rate");
        set!(settings.limit_upstream_rate = Some(self.rate(&name, context)), scope.span_of(&name));
        let obeys_rate = !ignores_header(scope, module, "X-Accel-Limit-Rate");
        set!(settings.x_accel_limit_rate = Some(obeys_rate), scope.span());
        self.buffering(module, scope, settings);

        set!(
            settings.retry = Some(Arc::new(self.retry(scope, module))),
            scope.span_of(&named("next_upstream"))
        );
        let name = named("connect_timeout");
        set!(settings.connect_timeout = Some(self.timeout(scope, &name, 60)), scope.span_of(&name));
        let name = named("read_timeout");
        let read_timeout = Some(self.timeout(scope, &name, 60));
        set!(settings.response_timeout = read_timeout, scope.span_of(&name));
        set!(settings.read_timeout = read_timeout, scope.span_of(&name));
        set!(settings.tunnel_timeout = read_timeout, scope.span_of(&name));
    }

    fn proxy_method(&self, scope: &Scope<'_>) -> Option<MethodName> {
        let directive = scope.get("proxy_method")?;
        let method = directive.arg(0);
        if method.contains('$') {
            self.invalid_value(directive, method, "a method without variables");
        }
        // `upstream_method = "FALSE"` would turn the setting off, so no config can name that
        // method.
        if method.eq_ignore_ascii_case("false") { None } else { self.parse(directive.span, method) }
    }
}

const REDIRECT_HEADER: &str = "X-Accel-Redirect";
