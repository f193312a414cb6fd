//! Translates the directives of nginx's OpenTelemetry module.

use std::sync::Arc;

use crate::{
    config::{
        AttributeNames, Bounded, Condition, KeyPath, NonZeroDuration, OrFalse, OrderedMap,
        OtlpProtocol, Predicate, Propagation, Rules, Shorthand, Template, Trace, Tracing,
    },
    nginx::{
        origin::{Located, set},
        scope::Scope,
        syntax::Directive,
        template::TemplateContext,
        translator::Translator,
        values::{parse_number, parse_time},
    },
};

impl Translator {
    /// Adds the `otel_exporter` of an `http` block to the output.
    pub(super) fn define_otel_exporter(&self, http: &Scope<'_>) {
        let Some(block) = http.get("otel_exporter") else { return };
        let exporter = Scope::new(block, None);
        let needed = "the address of a collector; add `endpoint`";
        let Some(endpoint) = self.require(exporter.get("endpoint"), block, needed) else { return };
        let scheme = if endpoint.arg(0).contains("://") { "" } else { "http://" };
        let Some(url) = self.parse(endpoint.span, &[scheme, endpoint.arg(0)].concat()) else {
            return;
        };
        let resource = http.own("otel_resource_attr").iter();
        let resource = resource.map(|pair| (pair.arg(0).to_owned(), pair.arg(1).to_owned()));
        let mut tracing = Tracing {
            protocol: Some(OtlpProtocol::Grpc),
            service_name: http.value("otel_service_name").map(str::to_owned),
            resource: OrderedMap::keeping_last(resource),
            attribute_names: Some(AttributeNames::Nginx),
            ..Tracing::new(url)
        };
        if !tracing.resource.iter().any(|(key, _)| key == "service.name") {
            tracing.service_name.get_or_insert_with(|| "unknown_service:nginx".to_owned());
        }
        let mut batch_count = None;
        for directive in block.children() {
            self.exporter_setting(directive, &mut tracing, &mut batch_count);
        }
        let batch_size = tracing.batch_size.map_or(512, Bounded::get);
        tracing.queue_size =
            batch_count.map(|count| Bounded::clamped(batch_size.saturating_mul(count)));
        if !tracing.uses_tls() {
            tracing.ca = None;
        }
        let mut output = self.output.borrow_mut();
        output.config.tracing = Some(tracing);
        output.origins.insert(KeyPath::of("tracing"), block.span.into());
    }

    /// Sets `trace` as the `otel_*` directives in effect in a block say.
    pub(super) fn trace_setting(
        &self,
        context: TemplateContext<'_>,
        settings: &mut Located<Rules>,
    ) {
        let scope = context.scope;
        let otel_trace = scope.get_unless_off("otel_trace");
        let propagation = scope.get("otel_trace_context").filter(|own| own.arg(0) != "ignore");
        if !scope.top().has_own("otel_exporter") {
            if let Some(otel_trace) = otel_trace {
                self.error(otel_trace, "needs an `otel_exporter` block in `http`");
            } else if let Some(propagation) = propagation {
                self.warn(propagation, "has no effect without an `otel_exporter` block in `http`");
            }
            return;
        }
        let trace = (otel_trace.is_some() || propagation.is_some())
            .then(|| self.trace(otel_trace, context));
        set!(
            settings.trace = Some(OrFalse(trace.map(Shorthand).map(Arc::new))),
            scope.span_of("otel_trace")
        );
    }

    /// `otel_trace` is `None` if that directive is `off`.
    fn trace(&self, otel_trace: Option<&Directive>, context: TemplateContext<'_>) -> Trace {
        let scope = context.scope;
        let condition = match otel_trace {
            Some(otel_trace) if otel_trace.arg(0) == "on" => None,
            Some(otel_trace) => {
                let true_values = ["on", "1"].into_iter().map(Template::literal).collect();
                let value = self.template(otel_trace, otel_trace.arg(0), context);
                Some(Condition::Value(value, Predicate::Equals(true_values)))
            }
            None => Some(Condition::is_truthy(Template::literal("0"))),
        };
        let attributes = scope.all("otel_span_attr").iter();
        let attributes = attributes
            .map(|pair| (pair.arg(0).to_owned(), self.template(pair, pair.arg(1), context)));
        Trace {
            sample: None,
            follow_parent: Some(false),
            r#if: condition,
            context: Some(match scope.value("otel_trace_context") {
                Some("propagate") => Propagation::Propagate,
                Some("extract") => Propagation::Extract,
                Some("inject") => Propagation::Inject,
                _ => Propagation::Ignore,
            }),
            span_name: scope
                .get("otel_span_name")
                .map(|name| self.template(name, name.arg(0), context)),
            attributes: OrderedMap::keeping_last(attributes),
        }
    }

    /// Translates one directive inside `otel_exporter`.
    fn exporter_setting(
        &self,
        directive: &Directive,
        tracing: &mut Tracing,
        batch_count: &mut Option<u32>,
    ) {
        let span = directive.span;
        let count = |text| self.parse_arg(directive, text, parse_number, "a number");
        let args: Vec<_> = directive.args.iter().map(String::as_str).collect();
        match (directive.name.as_str(), &args[..]) {
            ("endpoint", [_]) => {}
            ("trusted_certificate", [file]) => {
                tracing.ca = self.parse(span, &self.relative_to_config(file))
            }
            ("header", [name, value]) => {
                tracing.headers.0.extend(self.parse(span, name).zip(self.parse(span, value)));
            }
            ("interval", [time]) => {
                let interval = self.parse_arg(directive, time, parse_time, "a time such as 5s");
                tracing.interval = interval.map(NonZeroDuration::clamped);
            }
            ("batch_size", [size]) => tracing.batch_size = count(size).map(Bounded::clamped),
            ("batch_count", [batches]) => *batch_count = count(batches),
            _ => self.error(
                directive,
                "is not a setting of `otel_exporter`, or has the wrong arguments",
            ),
        }
    }
}
