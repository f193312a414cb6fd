//! Translates `error_log`, `log_not_found` and `status_zone`.

use super::{
    origin::{Located, set},
    scope::Scope,
    syntax::Directive,
    translator::Translator,
};
use crate::config::{ErrorLog, Label, LogLevel, OneOrMany, Rules, Shorthand, Syslog};

impl Translator {
    /// Returns the destinations of the process's log, from the main context. There are none unless
    /// the binary is called as `nginx`.
    pub fn process_error_logs(&self, main: &Scope<'_>) -> Vec<ErrorLog> {
        let logs: Vec<_> =
            main.own("error_log").iter().filter_map(|log| self.error_log(log)).collect();
        if logs.is_empty() { Vec::from_iter(self.default_error_log.clone()) } else { logs }
    }

    /// Sets the error logs that are in effect in a block of `http` or `stream`. An empty list stands
    /// for those of the main context.
    pub fn error_log_setting(&self, scope: &Scope<'_>, settings: &mut Located<Rules>) {
        let directives = scope.all("error_log");
        if self.default_error_log.is_none() {
            for log in directives {
                self.warn(log, "has an effect only if the binary is called as `nginx`; `evenkeel run` has `--log-output` instead");
            }
        }
        let logs = directives.iter().filter_map(|log| self.error_log(log)).map(Shorthand);
        set!(settings.error_log = Some(OneOrMany(logs.collect())), scope.span_of("error_log"));
    }

    /// Turns the block's own `status_zone` into its label.
    pub fn label_setting(&self, scope: &Scope<'_>, rules: &mut Located<Rules>) {
        let Some(zone) = scope.own("status_zone").last() else { return };
        if zone.arg(0).contains('$') {
            self.warn(
                zone,
                "has no effect with variables, because no label of a metric comes from traffic",
            );
            return;
        }
        set!(rules.label = self.parse(zone.span, zone.arg(0)).map(Label), zone.span);
    }

    /// Parses the parameters of a `syslog:` destination in `log`.
    pub fn syslog(&self, log: &Directive, parameters: &str) -> Option<Shorthand<Syslog>> {
        let mut syslog = self.accept(log.span, Syslog::from_parameters(parameters))?;
        syslog.tag = syslog.tag.or_else(|| self.parse(log.span, "nginx"));
        Some(Shorthand(syslog))
    }

    /// Checks one `error_log`. Returns `None` if it is invalid, or is not to be written.
    fn error_log(&self, directive: &Directive) -> Option<ErrorLog> {
        let mut log =
            ErrorLog { level: Some(self.error_log_level(directive)?), ..ErrorLog::default() };
        match directive.arg(0) {
            "stderr" => {}
            memory if memory.starts_with("memory:") => {
                self.warn(directive, "cannot write to memory, so stderr is used");
            }
            syslog if let Some(parameters) = syslog.strip_prefix("syslog:") => {
                log.syslog = Some(self.syslog(directive, parameters)?);
            }
            path => log.path = Some(self.parse(directive.span, &self.relative_to_prefix(path))?),
        }
        Some(ErrorLog { format: self.default_error_log.as_ref()?.format, ..log })
    }

    fn error_log_level(&self, directive: &Directive) -> Option<LogLevel> {
        let levels = &directive.args[1..];
        // Several words such as `debug_http` select the parts of nginx's debug log.
        if !levels.is_empty() && levels.iter().all(|level| level.starts_with("debug")) {
            return Some(LogLevel::Debug);
        }
        match levels {
            [] => Some(LogLevel::Error),
            [level] => self.parse_arg(
                directive,
                level,
                |text| text.parse().ok(),
                "a level such as \"warn\"",
            ),
            [..] => {
                self.error(directive, "takes one level; has this line lost its `;`?");
                None
            }
        }
    }
}
