//! Collects the settings that shape a block's responses, whatever its action is.

use std::sync::Arc;

use crate::{
    config::{Charset, Coding, ErrorFormat, Expires, Expiry, OrFalse, Rules, Shorthand},
    nginx::{
        listen::Port,
        origin::{Located, set},
        scope::Scope,
        template::TemplateContext,
        translator::Translator,
    },
};

impl Translator {
    /// Adds the settings for response headers, compression, error pages and redirects.
    pub(super) fn response_settings(
        &self,
        context: TemplateContext<'_>,
        port: &Port<'_>,
        settings: &mut Located<Rules>,
    ) {
        let scope = context.scope;
        set!(
            settings.response_headers = Some(self.response_headers(context)),
            scope.span_of("add_header")
        );
        set!(settings.expires = self.expires(context), scope.span_of("expires"));
        let trailers = self.added_fields("add_trailer", context).into_iter().map(Arc::new);
        set!(settings.response_trailers = Some(trailers.collect()), scope.span_of("add_trailer"));
        let compression =
            |coding| Some(OrFalse(self.compression(scope, coding).map(Shorthand).map(Arc::new)));
        set!(settings.gzip = compression(Coding::Gzip), scope.span_of("gzip"));
        set!(settings.brotli = compression(Coding::Brotli), scope.span_of("brotli"));
        set!(settings.zstd = compression(Coding::Zstd), scope.span_of("zstd"));
        let charset = self.charset(scope).map(Shorthand).map(Arc::new);
        set!(settings.charset = Some(OrFalse(charset)), scope.span_of("charset"));
        set!(settings.error_pages = Some(self.error_pages(context)), scope.span_of("error_page"));
        set!(settings.error_format = Some(ErrorFormat::Html), scope.span());
        let span = scope.span_of("absolute_redirect");
        let base = redirect_base(scope, port).map(|base| self.parse_template(span, &base));
        set!(settings.redirect_base = Some(OrFalse(base)), span);
    }

    /// Translates `expires`. A value with variables can be checked only when a
    /// request expands it.
    fn expires(&self, context: TemplateContext<'_>) -> Option<Expires> {
        let Some(expires) = context.scope.get("expires") else {
            return Some(Expires::Fixed(Expiry::Off));
        };
        let text = expires.args.join(" ");
        if !text.contains('$') && Expiry::parse(&text).is_none() {
            self.invalid_value(expires, &text, "a time, \"epoch\", \"max\" or \"off\"");
            return None;
        }
        self.parse(expires.span, &self.template_text(expires, &text, context))
    }

    /// Translates `charset` and `charset_types`. Returns `None` if no charset is added to
    /// Content-Type.
    fn charset(&self, scope: &Scope<'_>) -> Option<Charset> {
        let charset = scope.get_unless_off("charset")?;
        if charset.arg(0).starts_with('$') {
            self.warn(charset, "has no effect with a variable, so responses get no charset");
            return None;
        }
        let mut types = vec!["text/html"];
        match scope.get("charset_types") {
            Some(directive) => types.extend(directive.args.iter().map(String::as_str)),
            None => types.extend(DEFAULT_CHARSET_TYPES),
        }
        let span = scope.span_of("charset_types");
        let types = types.into_iter().filter_map(|name| self.parse(span, name)).collect();
        Some(Charset {
            name: self.parse(charset.span, charset.arg(0))?,
            types: Some(types),
            replace: scope.is_on("override_charset"),
        })
    }
}

/// Returns the template that makes a relative redirect absolute, or `None` for
/// `absolute_redirect off`.
fn redirect_base(scope: &Scope<'_>, port: &Port<'_>) -> Option<String> {
    if scope.is_off("absolute_redirect") {
        return None;
    }
    let host = if scope.is_on("server_name_in_redirect") { "$site" } else { "$host" };
    let default_port = if port.options.ssl { 443 } else { 80 };
    let is_default_port = port.listen.addresses().all(|address| address.port() == default_port);
    if is_default_port || port.is_unix() || scope.is_off("port_in_redirect") {
        Some(format!("$scheme://{host}"))
    } else {
        Some(format!("$scheme://{host}:$listener_port"))
    }
}

/// nginx's default for `charset_types`, without `text/html`, which is always included.
const DEFAULT_CHARSET_TYPES: [&str; 5] =
    ["text/xml", "text/plain", "text/vnd.wap.wml", "application/javascript", "application/rss+xml"];
