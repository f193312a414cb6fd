//! Translates `sticky cookie`, `sticky route` and `sticky learn`.

use std::time::Duration;

use crate::{
    config::{Bounded, NonZeroDuration, Sticky, StickyMethod},
    nginx::{
        scope::Scope,
        syntax::Directive,
        template::TemplateContext,
        translator::Translator,
        values::{parse_size, parse_time, split_parameter},
    },
};

impl Translator {
    /// Translates the `sticky` of the block `upstream`, if it has one.
    pub(super) fn sticky(
        &self,
        upstream: &Scope<'_>,
        context: TemplateContext<'_>,
    ) -> Option<Sticky> {
        let directive = upstream.get("sticky")?;
        let mut sticky = Sticky { while_draining: true, ..Sticky::default() };
        match directive.arg(0) {
            "cookie" => self.sticky_cookie(directive, context, &mut sticky),
            "route" => {
                let variables = directive.args[1..].iter();
                sticky.method = StickyMethod::Route;
                sticky.lookup =
                    variables.map(|one| self.template(directive, one, context)).collect();
            }
            "learn" => self.sticky_learn(directive, context, &mut sticky),
            other => self.invalid_value(directive, other, r#""cookie", "route" or "learn""#),
        }
        Some(sticky)
    }

    fn sticky_cookie(
        &self,
        directive: &Directive,
        context: TemplateContext<'_>,
        sticky: &mut Sticky,
    ) {
        sticky.method = StickyMethod::NginxCookie;
        sticky.cookie = self.parse(directive.span, directive.arg(1));
        let template = |text| Some(self.template(directive, text, context));
        for parameter in &directive.args[2..] {
            match split_parameter(parameter) {
                ("domain", value) => sticky.domain = template(value),
                ("path", value) => sticky.path = template(value),
                ("samesite", value) => sticky.same_site = template(value),
                ("secure", "") => sticky.secure = Some(true),
                ("httponly", "") => sticky.http_only = Some(true),
                // `max` becomes one year. That is enough, because every response sets the cookie
                // again.
                ("expires", "max") => {
                    sticky.max_age = Some(NonZeroDuration::clamped(Duration::MAX))
                }
                ("expires", value) if let Some(time) = parse_time(value) => {
                    sticky.max_age = Some(NonZeroDuration::clamped(time));
                }
                _ => self.invalid_parameter(directive, parameter),
            }
        }
    }

    fn sticky_learn(
        &self,
        directive: &Directive,
        context: TemplateContext<'_>,
        sticky: &mut Sticky,
    ) {
        sticky.method = StickyMethod::Learn;
        let template = |text| self.template(directive, text, context);
        for parameter in &directive.args[1..] {
            match split_parameter(parameter) {
                ("create", value) => sticky.create.0.push(template(value)),
                ("lookup", value) => sticky.lookup.0.push(template(value)),
                ("timeout", value) if let Some(time) = parse_time(value) => {
                    sticky.timeout = Some(NonZeroDuration::clamped(time));
                }
                ("zone", value) if let Some((name, sessions)) = parse_zone(value) => {
                    sticky.zone = self.parse(directive.span, name);
                    sticky.max_sessions = Some(Bounded::clamped(sessions));
                }
                // evenkeel always learns a session from the response's header.
                ("header", "") => {}
                ("sync", "") => self.warn(
                    directive,
                    "has \"sync\", which has no effect: each replica knows only the sessions that it has seen",
                ),
                _ => self.invalid_parameter(directive, parameter),
            }
        }
    }
}

/// Parses `NAME:SIZE` into the zone's name and the number of sessions that it holds.
fn parse_zone(text: &str) -> Option<(&str, u32)> {
    let (name, size) = text.split_once(':')?;
    let sessions = parse_size(size)? / BYTES_PER_SESSION;
    Some((name, sessions.try_into().unwrap_or(u32::MAX)))
}

/// A zone of 1 MiB holds about 4,000 sessions in nginx.
const BYTES_PER_SESSION: u64 = 256;
