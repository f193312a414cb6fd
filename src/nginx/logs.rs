//! Translates `access_log` and `log_format`.

use super::{
    diagnostic::quote,
    scope::Subsystem,
    syntax::Directive,
    template::{TemplateContext, append},
    translator::Translator,
};
use crate::config::{
    AccessLog, Condition, LogEscape, LogFormat, OneOrMany, OrderedMap, Shorthand, Template,
};

/// Returns the value of `access_log` that turns logging off.
pub fn no_access_log() -> OneOrMany<Shorthand<AccessLog>> {
    Shorthand(AccessLog { format: Some(LogFormat::Off), ..AccessLog::default() }).into()
}

impl Translator {
    /// Returns the value of a block's `access_log` key: one log, a list of logs, or `"off"`.
    pub fn access_logs(&self, context: TemplateContext<'_>) -> OneOrMany<Shorthand<AccessLog>> {
        let logs = context.scope.all("access_log");
        let context = TemplateContext { is_log: true, ..context };
        if logs.is_empty() && context.subsystem == Subsystem::Http {
            // Without a `path`, the log goes to stdout. nginx's official image links its default
            // log file there too.
            let template = self.template(context.scope.block, COMBINED, context);
            return Shorthand(AccessLog { template: Some(template), ..AccessLog::default() })
                .into();
        }
        if let Some(log) = logs.iter().find(|log| log.arg(0) == "off" && log.args.len() > 1) {
            self.error(log, "takes no arguments after `off`; has this line lost its `;`?");
        }
        if logs.is_empty() || logs.iter().any(|log| log.arg(0) == "off") {
            return no_access_log();
        }
        logs.iter().map(|log| Shorthand(self.access_log(log, context))).collect()
    }

    fn access_log(&self, log: &Directive, context: TemplateContext<'_>) -> AccessLog {
        let path = log.arg(0);
        if path.contains('$') {
            let predicate = format!(
                "cannot write to {}: a path with variables is not supported; log to /dev/stdout, and let a collector sort the lines",
                quote(path)
            );
            self.error(log, predicate);
        }
        let (path, syslog) = match path.strip_prefix("syslog:") {
            Some(parameters) => (None, self.syslog(log, parameters)),
            None => (self.parse(log.span, &self.relative_to_prefix(path)), None),
        };
        let mut condition = None;
        for parameter in log.args.iter().skip(2) {
            match parameter.split_once('=') {
                Some(("if", value)) => {
                    let context = TemplateContext { is_log: false, ..context };
                    condition = Some(Condition::is_truthy(self.template(log, value, context)));
                }
                Some(("buffer" | "flush", _)) => {}
                _ => self.invalid_parameter(log, parameter),
            }
        }
        let (template, escape) = self.log_format(log, context);
        let fields = OrderedMap::default();
        AccessLog {
            format: None,
            template: Some(template),
            fields,
            escape,
            path,
            syslog,
            r#if: condition,
        }
    }

    /// Returns the template of the format that `log` names, and the format's `escape=` unless that
    /// is the default.
    fn log_format(
        &self,
        log: &Directive,
        context: TemplateContext<'_>,
    ) -> (Template, Option<LogEscape>) {
        let name = log.args.get(1).map_or("combined", String::as_str);
        let top = context.scope.top();
        if let Some(format) = top.find_labelled("log_format", name) {
            let escape = format.arg(1).strip_prefix("escape=");
            let first_string = if escape.is_some() { 2 } else { 1 };
            // nginx parses each string by itself, so a variable's name ends where its string does.
            let mut template = String::new();
            for string in &format.args[first_string..] {
                append(&mut template, &self.template_text(format, string, context));
            }
            let escape = escape.and_then(|escape| self.log_escape(format, escape));
            return (self.parse_template(format.span, &template), escape);
        }
        let predefined = match name {
            "combined" if context.subsystem == Subsystem::Http => COMBINED.to_owned(),
            // The nginx.conf of the official image defines `main` for the fragments that it
            // includes.
            "main" if top.span().is_implicit() => format!("{COMBINED} \"$http_x_forwarded_for\""),
            _ => {
                let name = quote(name);
                self.error_in(
                    log,
                    format!("unknown log format {name}; define it with `log_format`"),
                );
                String::new()
            }
        };
        (self.template(log, &predefined, context), None)
    }

    fn log_escape(&self, format: &Directive, escape: &str) -> Option<LogEscape> {
        match escape.to_ascii_lowercase().as_str() {
            "default" | "hex" => None,
            "json" => Some(LogEscape::Json),
            "none" => Some(LogEscape::None),
            _ => {
                self.invalid_value(format, escape, "\"default\", \"json\" or \"none\"");
                None
            }
        }
    }
}

/// nginx's predefined `combined` format.
const COMBINED: &str = r#"$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent""#;
