//! A request's place in a trace: its parent, its own IDs, and whether it is sampled.

mod spans;

use std::{cell::Cell, sync::Arc};

use super::Session;
use crate::{
    config::{AttributeNames, Percent, Trace, TraceVariable},
    observe::SpanQueue,
    wire::{
        http::Header,
        trace_context::{SpanContext, SpanId, TraceId},
    },
};

/// The settings with which a route is traced.
pub struct Tracer {
    pub settings: Trace,
    pub attribute_names: AttributeNames,
    pub queue: Arc<SpanQueue>,
}

#[derive(Clone)]
pub(super) struct TraceState {
    /// The tracer of the first route that has one.
    tracer: Arc<Tracer>,
    parent: Option<SpanContext>,
    trace_id: TraceId,
    span_id: SpanId,
    /// `None` until sampling is decided. A rule may read the IDs before then.
    is_sampled: Cell<Option<bool>>,
}

impl Session {
    /// Decides whether the request is sampled, and sets the `traceparent` that upstreams get. The
    /// first decision holds after an internal redirect, and for subrequests.
    #[cold]
    pub fn start_trace(&mut self) {
        let Some(trace) = self.trace() else {
            self.details().is_untraced.set(true);
            return;
        };
        if trace.is_sampled.get().is_some() {
            return;
        }
        if self.route_context().tracer.is_none() {
            trace.is_sampled.set(Some(false));
            return;
        }
        let context = self.span_context(trace);
        let has_parent = trace.parent.is_some();
        if trace.tracer.settings.injects() {
            let headers = &mut self.request_mut().head.headers;
            headers.set_end_to_end(Header::Traceparent, context.to_string());
            // Without a parent, the client's `tracestate` belongs to another trace.
            if !has_parent {
                headers.remove(Header::Tracestate);
            }
        }
    }

    /// Gives the attempt in progress a span of its own, if the request is sampled. Returns the
    /// contexts of the request's span and of that span.
    #[inline]
    pub fn start_attempt_span(&self) -> Option<(SpanContext, SpanContext)> {
        let request = self.span_context(self.details.get()?.trace.get()?);
        if !request.is_sampled || self.request().is_subrequest {
            return None;
        }
        let mut attempts = self.attempts.borrow_mut();
        let span_id = *attempts.last_mut()?.span_id.get_or_insert_with(SpanId::random);
        Some((request, SpanContext { span_id, ..request }))
    }

    pub(super) fn trace_variable(&self, variable: TraceVariable) -> Option<String> {
        let trace = self.trace()?;
        Some(match variable {
            TraceVariable::TraceId => trace.trace_id.to_string(),
            TraceVariable::SpanId => trace.span_id.to_string(),
            TraceVariable::ParentSpanId => trace.parent?.span_id.to_string(),
            TraceVariable::ParentSampled => {
                u8::from(trace.parent.is_some_and(|parent| parent.is_sampled)).to_string()
            }
        })
    }

    /// Returns `None` if the request is not traced.
    fn trace(&self) -> Option<&TraceState> {
        if let Some(trace) = self.details.get().and_then(|details| details.trace.get()) {
            return Some(trace);
        }
        if self.details.get().is_some_and(|details| details.is_untraced.get()) {
            return None;
        }
        let tracer = self.route_context().tracer.clone()?;
        let mut headers = self.request.as_ref()?.head.headers.get_all(Header::Traceparent);
        let parent = match (headers.next(), headers.next()) {
            (Some(only), None) if tracer.settings.extracts() => SpanContext::parse(only),
            _ => None,
        };
        Some(self.details().trace.get_or_init(|| TraceState {
            tracer,
            parent,
            trace_id: parent.map_or_else(TraceId::random, |parent| parent.trace_id),
            span_id: SpanId::random(),
            is_sampled: Cell::new(None),
        }))
    }

    fn span_context(&self, trace: &TraceState) -> SpanContext {
        let is_sampled = trace.is_sampled.get().unwrap_or_else(|| self.should_sample(trace));
        trace.is_sampled.set(Some(is_sampled));
        SpanContext { trace_id: trace.trace_id, span_id: trace.span_id, is_sampled }
    }

    fn should_sample(&self, trace: &TraceState) -> bool {
        let tracer = self.route_context().tracer.as_ref().unwrap_or(&trace.tracer);
        let Trace { sample, follow_parent, r#if, .. } = &tracer.settings;
        let is_chosen = match trace.parent {
            Some(parent) if *follow_parent != Some(false) => parent.is_sampled,
            _ => sample.is_none_or(|share| rand::random_ratio(share.0, Percent::ALL)),
        };
        is_chosen && r#if.as_ref().is_none_or(|condition| self.holds(condition))
    }
}
