//! Translates the active health checks of NGINX Plus: `health_check` and `match`.

use std::time::Duration;

use crate::{
    config::{Bounded, Check, Health, NonZeroDuration, Payload},
    nginx::{
        scope::Subsystem,
        syntax::Directive,
        template::TemplateContext,
        translator::{BackendId, Translator},
        values::{parse_number, parse_time, split_parameter},
    },
};

impl Translator {
    /// Turns on health checks for `backend`, if the block itself has a `health_check`. HTTP checks
    /// send `host` as Host.
    pub(super) fn health_check(
        &self,
        backend: BackendId,
        host: &str,
        context: TemplateContext<'_>,
    ) {
        let scope = context.scope;
        let Some(check) = scope.own("health_check").last() else { return };
        let span = check.span;
        let kind = match context.subsystem {
            Subsystem::Http if check.has_arg("type=grpc") => Check::Grpc,
            Subsystem::Http => Check::Http,
            Subsystem::Stream if backend.is_udp || check.has_arg("udp") => Check::Udp,
            Subsystem::Stream => Check::Tcp,
        };

        // These are the defaults of NGINX Plus, which the parameters may override.
        let mut health = Health {
            check: Some(kind),
            interval: Some(NonZeroDuration::clamped(Duration::from_secs(5))),
            timeout: Some(self.timeout(scope, "health_check_timeout", 5)),
            fall: Some(Bounded::of::<1>()),
            rise: Some(Bounded::of::<1>()),
            ..Health::default()
        };
        if context.subsystem == Subsystem::Http && !host.contains('$') {
            health.host = self.parse(span, host);
        }

        for parameter in &check.args {
            let (name, value) = split_parameter(parameter);
            match (name, parse_number(value), parse_time(value)) {
                ("interval", _, Some(interval)) if !interval.is_zero() => {
                    health.interval = Some(NonZeroDuration::clamped(interval));
                }
                ("fails", Some(count), _) => health.fall = self.bounded(span, count),
                ("passes", Some(count), _) => health.rise = self.bounded(span, count),
                ("port", Some(port), _) => health.port = self.bounded(span, port),
                ("uri", ..) if kind == Check::Http => health.path = self.parse(span, value),
                ("grpc_service", ..) if kind == Check::Grpc => {
                    health.service = Some(value.to_owned())
                }
                ("match", ..) => {
                    let find = |name| scope.top().find_labelled("match", name);
                    let block = self.parse_arg(check, value, find, "the name of a `match` block");
                    for condition in block.into_iter().flat_map(Directive::children) {
                        self.match_condition(condition, &mut health);
                    }
                }
                ("udp" | "type" | "jitter" | "keepalive_time" | "persistent", ..) => {}
                ("mandatory", ..) => health.mandatory = true,
                _ => self.invalid_parameter(check, parameter),
            }
        }
        if kind == Check::Udp && health.send.is_none() {
            self.error(
                check,
                "needs a `match` block for UDP, whose `send` gives a datagram that the upstream answers",
            );
        }
        self.pools.borrow_mut().health_checks.insert(backend, (health, span));
    }

    /// Translates one line of a `match` block into keys of the health check.
    fn match_condition(&self, condition: &Directive, health: &mut Health) {
        let is_literal =
            |regex: &str| !regex.contains(['\\', '.', '*', '+', '?', '(', '[', '{', '|', '^', '$']);
        let span = condition.span;
        let args: Vec<_> = condition.args.iter().map(String::as_str).collect();
        match (condition.name.as_str(), &args[..]) {
            ("status", [first, ..]) if *first != "!" => health.expect_status = Some(self.statuses(span, &args)),
            ("send", [text]) => health.send = self.accept(span, payload(text)),
            ("expect", [text]) => health.expect = self.accept(span, payload(text)),
            ("body" | "expect", ["~", regex]) if is_literal(regex) => {
                health.expect = self.parse(span, regex);
            }
            _ => self.error(
                condition,
                "is not supported in this form; a `match` can require a list of statuses, and literal text in the response",
            ),
        }
    }
}

/// Translates the argument of `send` or `expect`, in which `\xHH` is a byte.
fn payload(text: &str) -> Result<Payload, &'static str> {
    let Some((start, rest)) = text.split_once(r"\x") else { return text.to_owned().try_into() };
    let mut digits = hex::encode(start);
    for part in rest.split(r"\x") {
        // Invalid digits are passed on, and `from_hex` refuses them.
        let (byte, literal) = part.split_at_checked(2).unwrap_or((part, ""));
        digits.push_str(byte);
        digits.push_str(&hex::encode(literal));
    }
    Payload::from_hex(&digits)
}
