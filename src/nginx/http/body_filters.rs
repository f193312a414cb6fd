//! Translates the directives that change a response's body or its pace: `sub_filter`, `ssi`,
//! `gunzip`, `max_ranges` and `limit_rate`.

use std::sync::Arc;

use crate::{
    config::{
        BodyEscape, Bounded, MediaType, OneOrMany, OrFalse, OrderedMap, Rules, Shorthand, Ssi,
        SubFilter,
    },
    nginx::{
        origin::{Located, set},
        scope::Scope,
        template::TemplateContext,
        translator::Translator,
    },
};

/// The default of `max_ranges` in TOML. nginx has no limit by default.
pub const DEFAULT_MAX_RANGES: u32 = 200;

impl Translator {
    pub(super) fn body_filters(&self, context: TemplateContext<'_>, settings: &mut Located<Rules>) {
        let scope = context.scope;
        let sub_filter = self.sub_filter(context).map(Arc::new);
        set!(settings.sub_filter = Some(OrFalse(sub_filter)), scope.span_of("sub_filter"));
        let ssi = self.ssi(scope).map(Shorthand).map(Arc::new);
        set!(settings.ssi = Some(OrFalse(ssi)), scope.span_of("ssi"));
        set!(settings.gunzip = Some(scope.is_on("gunzip")), scope.span_of("gunzip"));
        let max_ranges = self.number(scope, "max_ranges").unwrap_or(DEFAULT_MAX_RANGES);
        set!(settings.max_ranges = Some(Bounded::clamped(max_ranges)), scope.span_of("max_ranges"));
        set!(settings.limit_rate = Some(self.response_rate(context)), scope.span_of("limit_rate"));
    }

    fn sub_filter(&self, context: TemplateContext<'_>) -> Option<SubFilter> {
        let scope = context.scope;
        let mut replace = Vec::new();
        for directive in scope.all("sub_filter") {
            if directive.arg(0).is_empty() {
                self.error(directive, "needs a text to look for that is not empty");
            }
            let text = self.template(directive, directive.arg(0), context);
            // Of two directives for the same text, nginx uses the first.
            if !replace.iter().any(|(earlier, _)| *earlier == text) {
                replace.push((text, self.template(directive, directive.arg(1), context)));
            }
        }
        if replace.is_empty() {
            return None;
        }
        Some(SubFilter {
            replace: OrderedMap(replace),
            types: scope
                .get("sub_filter_types")
                .map(|types| self.types_and_html(scope, &types.name)),
            once: !scope.is_off("sub_filter_once"),
            escape: Some(BodyEscape::None),
            keep_validators: scope.is_on("sub_filter_last_modified"),
        })
    }

    fn ssi(&self, scope: &Scope<'_>) -> Option<Ssi> {
        scope.is_on("ssi").then(|| Ssi {
            types: scope.get("ssi_types").map(|types| self.types_and_html(scope, &types.name)),
            silent_errors: scope.is_on("ssi_silent_errors"),
            keep_validators: scope.is_on("ssi_last_modified"),
        })
    }

    /// Returns the types that the directives called `name` list. nginx always adds HTML to them.
    pub(super) fn types_and_html(&self, scope: &Scope<'_>, name: &str) -> OneOrMany<MediaType> {
        let listed = scope.all(name).iter().flat_map(|directive| &directive.args);
        let others = listed.map(String::as_str).filter(|&listed| listed != "text/html");
        let types = ["text/html"].into_iter().chain(others);
        types.filter_map(|listed| self.parse(scope.span_of(name), listed)).collect()
    }
}
