//! Translates `limit_req` and `limit_conn`, and their zones.

use super::{
    scope::Subsystem,
    syntax::Directive,
    template::TemplateContext,
    translator::Translator,
    values::{parse_number, split_parameter},
};
use crate::config::{Limit, LimitRef, Shorthand};

impl Translator {
    /// Defines a `[limit.NAME]` table for each zone in the `http` or `stream` block.
    pub fn define_limit_zones(&self, context: TemplateContext<'_>) {
        for name in ["limit_req_zone", "limit_conn_zone"] {
            for zone in context.scope.own(name) {
                self.define_limit_zone(zone, context);
            }
        }
    }

    fn define_limit_zone(&self, zone: &Directive, context: TemplateContext<'_>) {
        let mut limit = Limit::default();
        // The binary form only saves space in nginx's zone. Both forms identify the same clients.
        let key = if zone.arg(0) == "$binary_remote_addr" { "$remote_addr" } else { zone.arg(0) };
        limit.key = Some(self.template(zone, key, context));
        let mut name = None;
        for parameter in &zone.args[1..] {
            match parameter.split_once('=') {
                Some(("zone", name_and_size)) => name = name_and_size.split(':').next(),
                Some(("rate", rate)) if zone.name == "limit_req_zone" => {
                    let has_unit = rate.contains("r/");
                    let rate = if has_unit { rate.replace("r/", "/") } else { format!("{rate}/s") };
                    limit.rate = self.parse(zone.span, &rate);
                }
                _ => self.invalid_parameter(zone, parameter),
            }
        }
        if let Some(name) = self.require(name, zone, "the parameter `zone=NAME:SIZE`")
            && let Some(name) = self.parse(zone.span, name)
        {
            self.output.borrow_mut().add_limit(name, limit, zone.span);
        }
    }

    /// Returns the `limits` of a block: one entry for each `limit_req` and `limit_conn` that is in
    /// effect.
    pub fn limits(&self, context: TemplateContext<'_>) -> Vec<Shorthand<LimitRef>> {
        let requests =
            context.scope.all("limit_req").iter().map(|limit| self.limit_req(limit, context));
        let connections =
            context.scope.all("limit_conn").iter().map(|limit| self.limit_conn(limit, context));
        requests.chain(connections).flatten().map(Shorthand).collect()
    }

    fn limit_conn(&self, limit: &Directive, context: TemplateContext<'_>) -> Option<LimitRef> {
        let entry = self.limit_entry(limit, limit.arg(0), context);
        let max = self.parse_arg(limit, limit.arg(1), parse_number, "a number of connections")?;
        Some(LimitRef { concurrent: self.bounded(limit.span, max), ..entry? })
    }

    fn limit_req(&self, limit: &Directive, context: TemplateContext<'_>) -> Option<LimitRef> {
        let mut zone = None;
        let mut burst = 0;
        // The number of excess requests that pass without a delay. It is `None` for `nodelay`.
        let mut undelayed = Some(0);
        for parameter in &limit.args {
            let (name, value) = split_parameter(parameter);
            match (name, parse_number(value)) {
                ("zone", _) => zone = Some(value),
                ("burst", Some(number)) => burst = number,
                ("delay", Some(number)) => undelayed = Some(number),
                ("nodelay", _) if value.is_empty() => undelayed = None,
                _ => self.invalid_parameter(limit, parameter),
            }
        }
        // nginx counts the requests after the first one, but evenkeel counts the first one too.
        let with_first = |count: u32| self.bounded(limit.span, count.saturating_add(1));
        let zone = self.require(zone, limit, "the parameter `zone=NAME`")?;
        Some(LimitRef {
            burst: with_first(burst),
            delay_after: undelayed.filter(|&count| count < burst).and_then(with_first),
            ..self.limit_entry(limit, zone, context)?
        })
    }

    /// Returns a use of `zone`, with the `_status` and `_dry_run` directives that go with `limit`.
    fn limit_entry(
        &self,
        limit: &Directive,
        zone: &str,
        context: TemplateContext<'_>,
    ) -> Option<LimitRef> {
        let scope = context.scope;
        let mut entry = LimitRef::new(self.parse(limit.span, zone)?);
        let status_name = format!("{}_status", limit.name);
        let status = self.number(scope, &status_name).unwrap_or(503);
        if context.subsystem == Subsystem::Http {
            entry.status = self.status(scope.span_of(&status_name), status);
        }
        entry.dry_run = scope.is_on(&format!("{}_dry_run", limit.name)).then_some(true);
        let level = scope.value(&format!("{}_log_level", limit.name));
        entry.log_level = level.and_then(|level| level.parse().ok());
        Some(entry)
    }
}
