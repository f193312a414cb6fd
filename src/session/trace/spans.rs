//! Describes a finished request and its attempts as OpenTelemetry spans.

use std::time::{Instant, SystemTime};

use prost::Message;

use super::Tracer;
use crate::{
    config::{AttributeNames, Endpoint},
    observe::FailureReason,
    session::{Attempt, Session},
    wire::{
        http::Header,
        otlp::{Attribute, Span, SpanKind, Status},
        trace_context::{SpanContext, SpanId},
    },
};

/// Turns an `Instant` into a Unix time. One reading serves all spans of a request, so that each
/// attempt lies within the request.
#[derive(Clone, Copy)]
struct Clock {
    instant: Instant,
    time: SystemTime,
}

impl Session {
    /// Queues the spans of a sampled request.
    pub(in crate::session) fn export_spans(&self) {
        let Some(trace) = self.trace() else { return };
        let context = self.span_context(trace);
        if !context.is_sampled {
            return;
        }
        let tracer = self.route_context().tracer.as_ref().unwrap_or(&trace.tracer);
        let clock = Clock { instant: Instant::now(), time: SystemTime::now() };
        let mut request = self.request_span(tracer, context, clock);
        if let Some(parent) = trace.parent {
            request.parent_id = parent.span_id.0.into();
            let states: Vec<_> = self.request().head.headers.get_all(Header::Tracestate).collect();
            let state = states.join(&b',');
            // A part of a `tracestate` would be invalid.
            if state.len() <= MAX_TEXT_LENGTH {
                request.trace_state = text(&state);
            }
        }
        let mut spans = vec![request.encode_to_vec()];
        let mut resends = 0;
        for attempt in self.attempts.borrow().iter() {
            resends = if attempt.is_first { 0 } else { resends + 1 };
            let span = self.attempt_span(attempt, resends, context, clock);
            spans.extend(span.map(|span| span.encode_to_vec()));
        }
        tracer.queue.push(spans);
    }

    fn request_span(&self, tracer: &Tracer, context: SpanContext, clock: Clock) -> Span {
        let route = self.route_context().name.as_deref();
        let name = match (&tracer.settings.span_name, tracer.attribute_names, route) {
            (Some(template), ..) => text(&self.text(template)),
            (None, AttributeNames::Nginx, _) => route.unwrap_or_default().to_owned(),
            (None, AttributeNames::Stable, Some(route)) => {
                format!("{} {route}", self.span_method())
            }
            (None, AttributeNames::Stable, None) => self.span_method().to_owned(),
        };
        let mut attributes = match tracer.attribute_names {
            AttributeNames::Stable => self.stable_attributes(),
            AttributeNames::Nginx => self.nginx_attributes(),
        };
        attributes.extend(route.map(|route| Attribute::text("http.route", route)));
        for (key, template) in tracer.settings.attributes.iter() {
            attributes.retain(|attribute| attribute.key != *key);
            attributes.push(Attribute::text(key, text(&self.text(template))));
        }
        Span {
            trace_id: context.trace_id.0.into(),
            id: context.span_id.0.into(),
            name,
            kind: SpanKind::Server.into(),
            start_unix_nanos: clock.unix_nanos(self.began),
            end_unix_nanos: clock.unix_nanos(clock.instant),
            attributes,
            status: (self.status() >= 500).then_some(Status::ERROR),
            ..Span::default()
        }
    }

    /// The query is left out, because it may hold a credential.
    fn stable_attributes(&self) -> Vec<Attribute> {
        let request = self.request();
        let connection = &self.connection;
        let mut attributes = vec![
            Attribute::text("http.request.method", text(request.head.method.as_str().as_bytes())),
            Attribute::text("url.scheme", self.scheme()),
            Attribute::text("url.path", text(request.head.path())),
            Attribute::text("server.address", text(request.host())),
            Attribute::number("server.port", connection.local.port()),
            Attribute::text("client.address", connection.client.ip().to_canonical().to_string()),
            Attribute::text("network.protocol.version", self.version_number()),
            Attribute::number("http.response.status_code", self.status()),
            Attribute::number("http.request.body.size", self.received),
            Attribute::number("http.response.body.size", self.sent),
            Attribute::text("evenkeel.listener", self.listener_context.listener.as_str()),
        ];
        let agent = request.head.headers.get(Header::UserAgent);
        attributes.extend(agent.map(|agent| Attribute::text("user_agent.original", text(agent))));
        if self.needs().request_id {
            attributes.push(Attribute::text("evenkeel.request_id", self.request_id()));
        }
        if self.status() >= 500 {
            attributes.push(Attribute::text("error.type", self.status().to_string()));
        }
        attributes
    }

    fn nginx_attributes(&self) -> Vec<Attribute> {
        let request = self.request();
        let client = self.connection.client;
        let agent = request.head.headers.get(Header::UserAgent).unwrap_or_default();
        let site = self.site_name().filter(|name| !name.is_empty());
        let mut attributes = vec![
            Attribute::text("http.method", text(request.head.method.as_str().as_bytes())),
            Attribute::text("http.target", text(request.head.target())),
            Attribute::text("http.scheme", self.scheme()),
            Attribute::text("http.flavor", request.version().trim_start_matches("HTTP/")),
            Attribute::text("http.user_agent", text(agent)),
            Attribute::number("http.request_content_length", self.received),
            Attribute::number("http.response_content_length", self.sent),
            Attribute::number("http.status_code", self.status()),
            Attribute::text("net.host.name", text(site.map_or(request.host(), str::as_bytes))),
            Attribute::text("net.sock.peer.addr", client.ip().to_canonical().to_string()),
            Attribute::number("net.sock.peer.port", client.port()),
        ];
        let port = self.connection.local.port();
        if !matches!((self.scheme(), port), ("http", 80) | ("https", 443)) {
            attributes.push(Attribute::number("net.host.port", port));
        }
        attributes
    }

    /// Returns `None` for an attempt that found no upstream.
    fn attempt_span(
        &self,
        attempt: &Attempt,
        resends: u32,
        request: SpanContext,
        clock: Clock,
    ) -> Option<Span> {
        let mut attributes = vec![
            Attribute::text("http.request.method", self.span_method()),
            Attribute::text("evenkeel.pool", attempt.pool.as_str()),
        ];
        match attempt.upstream.as_ref()? {
            Endpoint::Ip(address) => attributes.extend([
                Attribute::text("server.address", address.ip().to_string()),
                Attribute::number("server.port", address.port()),
            ]),
            unix @ Endpoint::Unix(_) => {
                attributes.push(Attribute::text("server.address", unix.to_string()));
            }
        }
        if resends > 0 {
            attributes.push(Attribute::number("http.request.resend_count", resends));
        }
        let status = attempt.received_status();
        attributes.extend(status.map(|code| Attribute::number("http.response.status_code", code)));
        let error = match status {
            Some(code @ 400..) => Some(code.to_string()),
            _ => attempt.failure.map(FailureReason::label).map(str::to_owned),
        };
        let status = error.is_some().then_some(Status::ERROR);
        attributes.extend(error.map(|error| Attribute::text("error.type", error)));
        let ended = attempt.response_time.map_or(clock.instant, |time| attempt.began + time);
        Some(Span {
            trace_id: request.trace_id.0.into(),
            id: attempt.span_id.unwrap_or_else(SpanId::random).0.into(),
            parent_id: request.span_id.0.into(),
            name: self.span_method().to_owned(),
            kind: SpanKind::Client.into(),
            start_unix_nanos: clock.unix_nanos(attempt.began),
            end_unix_nanos: clock.unix_nanos(ended),
            attributes,
            status,
            ..Span::default()
        })
    }

    /// Returns the method for the name of a span. A client must not be able to invent names.
    fn span_method(&self) -> &str {
        let method = self.request().head.method.as_str();
        if KNOWN_METHODS.contains(&method) { method } else { "HTTP" }
    }

    /// The conventions write `1.1`, but `2` and `3`.
    fn version_number(&self) -> &'static str {
        match self.request().version() {
            "HTTP/1.0" => "1.0",
            version => version.trim_start_matches("HTTP/").trim_end_matches(".0"),
        }
    }
}

impl Clock {
    fn unix_nanos(self, instant: Instant) -> u64 {
        let time = self.time - self.instant.saturating_duration_since(instant);
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        since_epoch.as_nanos().try_into().unwrap_or(u64::MAX)
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT_LENGTH)]).into_owned()
}

const KNOWN_METHODS: [&str; 9] =
    ["GET", "HEAD", "POST", "PUT", "DELETE", "CONNECT", "OPTIONS", "TRACE", "PATCH"];

/// With the length of the queue, this bounds the memory that clients can make spans take.
const MAX_TEXT_LENGTH: usize = 1024;
