//! `health_check` and `match`, as NGINX Plus has them.

use std::time::Duration;

use super::{
    lowering::{Lowering, Side},
    output::{Keys, Value, is, table},
    pools::Base,
    syntax::Directive,
    values::{period, time},
    variables::Setting,
};

impl Lowering {
    /// Turns checks on for `base`, if this very block asks for them.
    pub fn health_check(&self, base: Base, host: Option<&str>, setting: Setting<'_>) {
        let Some(check) = setting.scope.own("health_check").last() else { return };
        let (mut keys, origin) = (Keys::default(), check.origin);
        let kind = match setting.side {
            Side::Http if check.has_word("type=grpc") => "grpc",
            Side::Http => "http",
            Side::Stream if base.2 || check.has_word("udp") => "udp",
            Side::Stream => "tcp",
        };
        keys.set("check", kind, origin);
        keys.set("interval", "5s", origin);
        keys.set("timeout", period(self.time(setting.scope, "health_check_timeout", 5)), origin);
        keys.set("fall", 1, origin);
        keys.set("rise", 1, origin);
        keys.set_if(
            "host",
            host.filter(|host| setting.side == Side::Http && !host.contains('$')),
            origin,
        );
        for parameter in &check.args {
            let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            match (name, value.parse::<u32>(), time(value).filter(|time| *time > Duration::ZERO)) {
                ("interval", _, Some(interval)) => keys.set("interval", period(interval), origin),
                ("fails", Ok(count), _) => keys.set("fall", count, origin),
                ("passes", Ok(count), _) => keys.set("rise", count, origin),
                ("port", Ok(port), _) => keys.set("port", port, origin),
                ("uri", ..) if kind == "http" => keys.set("path", value, origin),
                ("grpc_service", ..) if kind == "grpc" => keys.set("service", value, origin),
                ("match", ..) => {
                    let block = self.require(setting.scope.top().labelled("match", value), check, "a `match` block of that name");
                    block.into_iter().flat_map(Directive::inside).for_each(|test| self.test(test, &mut keys));
                }
                ("udp" | "type" | "jitter" | "keepalive_time" | "persistent", ..) => {}
                ("mandatory", ..) => self.note(check, "has `mandatory`, but a new upstream takes traffic until its first check, which runs at once, has failed"),
                _ => self.refuse_parameter(check, parameter),
            }
        }
        if kind == "udp" && keys.get("send").is_none() {
            self.refuse(
                check,
                "over UDP needs a `match` with `send`: a datagram that the upstream answers",
            );
        }
        self.pools.borrow_mut().checks.insert(base, (keys.to_value(), origin));
    }

    fn test(&self, test: &Directive, keys: &mut Keys) {
        let is_text =
            |regex: &str| !regex.contains(['\\', '.', '*', '+', '?', '(', '[', '{', '|', '^', '$']);
        let words: Vec<_> = test.args.iter().map(String::as_str).collect();
        match (test.name.as_str(), &words[..]) {
            ("status", [first, ..]) if *first != "!" => keys.set("expect_status", words, test.origin),
            ("send", [text]) => keys.set("send", payload(text), test.origin),
            ("expect", [text]) => keys.set("expect", payload(text), test.origin),
            ("body" | "expect", ["~", regex]) if is_text(regex) => keys.set("expect", *regex, test.origin),
            _ => self.refuse(test, "is not supported in this form; a check can ask for statuses, and for plain text in the reply"),
        }
    }
}

/// `\x` and two digits stand for a byte.
fn payload(text: &str) -> Value {
    let mut parts = text.split(r"\x");
    let first = hex::encode(parts.next().unwrap_or_default());
    let digits = parts.fold(first, |digits, part| match part.split_at_checked(2) {
        Some((byte, rest)) => digits + byte + &hex::encode(rest),
        None => digits + part,
    });
    if text.contains(r"\x") { table([("hex", is(digits))]) } else { text.into() }
}
