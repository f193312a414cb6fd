//! Translates `gzip`, and the `brotli` and `zstd` of the usual third-party modules.

use http::{HeaderName, header};

use crate::{
    config::{
        Bounded, Builtin, Coding, Compression, Condition, FieldSource, Pattern, Predicate, Size,
        Variable,
    },
    nginx::{
        regex::Case,
        scope::{Scope, Subsystem},
        translator::Translator,
    },
};

impl Translator {
    /// Returns a block's setting for `coding`, or `None` if that is off.
    pub(super) fn compression(&self, scope: &Scope<'_>, coding: Coding) -> Option<Compression> {
        let module = coding.key();
        if !scope.is_on(module) {
            return None;
        }
        let named = |suffix: &str| format!("{module}_{suffix}");
        let level = self.number(scope, &named("comp_level"));
        let level = match coding {
            Coding::Gzip => {
                let level =
                    self.bounded::<1, 9>(scope.span_of("gzip_comp_level"), level.unwrap_or(1));
                level.map(|level| Bounded::clamped(level.get()))
            }
            Coding::Brotli => Some(Bounded::clamped(level.unwrap_or(6))),
            Coding::Zstd => Some(Bounded::clamped(level.unwrap_or(1))),
        };
        Some(Compression {
            types: Some(self.types_and_html(scope, &named("types"))),
            min_size: Some(Size::clamped(self.size(scope, &named("min_length"), 20))),
            level,
            vary: if scope.is_on("gzip_vary") { None } else { Some(false) },
            r#if: if coding == Coding::Gzip { self.gzip_condition(scope) } else { None },
        })
    }

    /// Returns the condition that a request must meet to get gzip, besides accepting it.
    pub(super) fn gzip_condition(&self, scope: &Scope<'_>) -> Option<Condition> {
        let mut conditions = Vec::new();
        if scope.value("gzip_http_version") != Some("1.0") {
            conditions.push(Condition::equals(Builtin::Version, "HTTP/1.0").negated());
        }
        conditions.extend(self.gzip_proxied_condition(scope));
        for directive in scope.all("gzip_disable") {
            for arg in &directive.args {
                let pcre = if arg == "msie6" { r"MSIE [4-6]\.(?!.*SV1)" } else { arg };
                let regex = self.regex(directive, Subsystem::Http, Case::Insensitive, pcre);
                conditions
                    .extend(regex.map(|regex| {
                        matching(request_header(header::USER_AGENT), regex).negated()
                    }));
            }
        }
        if conditions.is_empty() { None } else { Some(Condition::All(conditions)) }
    }

    /// Translates `gzip_proxied` into the condition that a request has no `Via` header, or meets
    /// one of the parameters.
    ///
    /// Returns `None` for `any`, which needs no condition.
    fn gzip_proxied_condition(&self, scope: &Scope<'_>) -> Option<Condition> {
        let mut alternatives = vec![is_missing(request_header(header::VIA))];
        if let Some(directive) = scope.get("gzip_proxied")
            && !directive.has_arg("off")
        {
            for arg in &directive.args {
                match arg.as_str() {
                    "any" => return None,
                    "auth" => alternatives
                        .push(Condition::is_truthy(request_header(header::AUTHORIZATION))),
                    "no-cache" | "no-store" | "private" => {
                        let regex = self.parse(directive.span, arg);
                        alternatives.extend(
                            regex.map(|regex| {
                                matching(response_header(header::CACHE_CONTROL), regex)
                            }),
                        );
                    }
                    "no_last_modified" => {
                        alternatives.push(is_missing(response_header(header::LAST_MODIFIED)))
                    }
                    "no_etag" => alternatives.push(is_missing(response_header(header::ETAG))),
                    "expired" => self.warn(
                        directive,
                        "has \"expired\", which has no effect: the `Expires` header is not checked",
                    ),
                    _ => self.invalid_parameter(directive, arg),
                }
            }
        }
        if alternatives.len() == 1 {
            alternatives.pop()
        } else {
            Some(Condition::Any(alternatives))
        }
    }
}

fn request_header(name: HeaderName) -> Variable {
    Variable::header(FieldSource::Header, name)
}

fn response_header(name: HeaderName) -> Variable {
    Variable::header(FieldSource::ResponseHeader, name)
}

fn is_missing(header: Variable) -> Condition {
    Condition::is_truthy(header).negated()
}

fn matching(header: Variable, regex: Pattern) -> Condition {
    Condition::Value(header.into(), Predicate::Matches(regex))
}
