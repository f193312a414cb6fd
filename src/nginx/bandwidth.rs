//! Translates the limits on bandwidth: `limit_rate`, `proxy_limit_rate` and its relatives, and the
//! `proxy_download_rate` and `proxy_upload_rate` of `stream`.

use std::sync::Arc;

use super::{
    listen::Port,
    origin::{Located, set},
    template::TemplateContext,
    translator::Translator,
    values::parse_size,
};
use crate::config::{LimitRate, OrFalse, Rules, Shorthand};

/// The value of `limit_rate`, `limit_upload_rate` or `limit_upstream_rate`.
pub type RateSetting = OrFalse<Arc<Shorthand<LimitRate>>>;

impl Translator {
    /// Translates the directive called `name`, whose only argument is a rate.
    pub fn rate(&self, name: &str, context: TemplateContext<'_>) -> RateSetting {
        self.rate_setting(name, self.bytes_template(name, context), None, context)
    }

    /// Translates `limit_rate` and `limit_rate_after`. A value in `$limit_rate` replaces the first.
    pub fn response_rate(&self, context: TemplateContext<'_>) -> RateSetting {
        let mut rate = self.bytes_template("limit_rate", context);
        let variable = self.variables.borrow().translated_name(context.subsystem, "limit_rate");
        if let Some(variable) = variable {
            let span = context.scope.span_of("limit_rate");
            rate = Some(match rate {
                Some(rate) => self.fallback_variable(&variable, span, &rate),
                None => format!("${variable}"),
            });
        }
        let after = self.bytes_template("limit_rate_after", context);
        self.rate_setting("limit_rate", rate, after, context)
    }

    /// Adds the settings for `proxy_download_rate` and `proxy_upload_rate`.
    pub fn stream_rates(
        &self,
        port: &Port<'_>,
        context: TemplateContext<'_>,
        rules: &mut Located<Rules>,
    ) {
        let rate = |name| {
            let directive = context.scope.get(name)?;
            let rate = self.rate(name, context).0?;
            if port.options.udp {
                self.error(
                    directive,
                    "is not supported over UDP; limit the sessions with `limit_conn`",
                );
                return None;
            }
            Some(OrFalse(Some(rate)))
        };
        let span = context.scope.span();
        set!(rules.limit_rate = rate("proxy_download_rate"), span);
        set!(rules.limit_upload_rate = rate("proxy_upload_rate"), span);
    }

    fn rate_setting(
        &self,
        name: &str,
        rate: Option<String>,
        after: Option<String>,
        context: TemplateContext<'_>,
    ) -> RateSetting {
        let template = |text: String| self.parse_template(context.scope.span_of(name), &text);
        let limit = rate.map(|rate| LimitRate { rate: template(rate), after: after.map(template) });
        OrFalse(limit.map(Shorthand).map(Arc::new))
    }

    /// Returns the template for the number of bytes in the directive `name`, unless that is zero.
    fn bytes_template(&self, name: &str, context: TemplateContext<'_>) -> Option<String> {
        let directive = context.scope.get(name)?;
        let text = directive.arg(0);
        if text.contains('$') {
            return Some(self.template_text(directive, text, context));
        }
        let bytes = self.parse_arg(directive, text, parse_size, "a size, such as 500k")?;
        (bytes > 0).then(|| text.to_owned())
    }
}
