//! Translates `proxy_next_upstream` and `grpc_next_upstream`, which say when a request is retried
//! on another upstream.

use crate::{
    config::{Bounded, Retry},
    nginx::{pools::MAX_TRIES, scope::Scope, translator::Translator, values::parse_number},
};

impl Translator {
    /// Returns a block's `retry` setting. `module` is its module, such as `proxy` or `fastcgi`.
    pub(super) fn retry(&self, scope: &Scope<'_>, module: &str) -> Retry {
        let directive = scope.get(&format!("{module}_next_upstream"));
        let has_case = |case| match directive {
            Some(directive) => directive.has_arg(case),
            None => DEFAULT_CASES.contains(&case),
        };
        if has_case("off") {
            return Retry { tries: Some(Bounded::of::<1>()), ..Retry::default() };
        }
        if let Some(directive) = directive
            && has_case("invalid_header")
            && !has_case("error")
        {
            self.warn(
                directive,
                "retries after an invalid response only if it also lists \"error\"",
            );
        }
        let statuses = self.retried_statuses(scope, module);
        let tries = self.number(scope, &format!("{module}_next_upstream_tries"));
        let span = directive.map_or(scope.span(), |directive| directive.span);
        Retry {
            // nginx tries every upstream, and may retry 100% of the requests.
            attempts: Some(Bounded::of::<MAX_TRIES>()),
            budget: Some(Bounded::of::<100>()),
            tries: tries.filter(|tries| (1..MAX_TRIES).contains(tries)).map(Bounded::clamped),
            errors: if has_case("error") { None } else { Some(false) },
            timeouts: has_case("timeout"),
            statuses: if statuses.is_empty() { None } else { Some(self.statuses(span, &statuses)) },
            any_method: has_case("non_idempotent"),
        }
    }

    /// Returns the statuses that the directive lists as `http_NNN`. An unknown case is an error.
    pub(super) fn retried_statuses(&self, scope: &Scope<'_>, module: &str) -> Vec<u32> {
        let mut statuses = Vec::new();
        let Some(directive) = scope.get(&format!("{module}_next_upstream")) else {
            return statuses;
        };
        for case in &directive.args {
            if let Some(status @ 400..600) = case.strip_prefix("http_").and_then(parse_number) {
                statuses.push(status);
            } else if !NAMED_CASES.contains(&case.as_str()) {
                self.invalid_parameter(directive, case);
            }
        }
        statuses
    }
}

/// nginx's default for `proxy_next_upstream`.
const DEFAULT_CASES: [&str; 2] = ["error", "timeout"];

/// The arguments of `proxy_next_upstream` that are not statuses.
const NAMED_CASES: [&str; 7] =
    ["error", "timeout", "denied", "invalid_header", "non_idempotent", "updating", "off"];
