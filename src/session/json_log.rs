//! Writes a session as one line of JSON, for `format = "json"` and for `evenkeel tail`.

use std::{borrow::Cow, fmt::Display, net::IpAddr, time::Duration};

use jiff::Timestamp;
use serde::{Serialize, Serializer};

use super::{Attempt, Request, Session, SessionOutcome, time::Rfc3339Millis};
use crate::{
    config::{Endpoint, Name, Protocol, RecordType, Template, TraceVariable},
    observe::FailureReason,
    wire::http::Header,
};

/// Who reads the line.
#[derive(Clone, Copy)]
pub(super) enum Audience<'a> {
    /// An access log gets the request as it was sent, and the log's extra `fields`.
    AccessLog(&'a [(String, Template)]),
    /// `evenkeel tail` gets nothing that may hold a credential, and no text of unbounded length.
    Tail,
}

impl Session {
    /// Appends the line, without its newline.
    pub(super) fn write_json(&self, audience: Audience<'_>, line: &mut Vec<u8>) {
        let question = self.dns_question();
        let pool = self.pool();
        let attempts = self.attempts.borrow();
        let extra_fields = match audience {
            Audience::AccessLog(fields) => fields,
            Audience::Tail => &[],
        };
        let record = Record {
            time: AsString(Rfc3339Millis(Timestamp::now())),
            listener: self.listener_context.listener.as_str(),
            protocol: AsString(self.listener_context.protocol),
            client: self.connection.client.ip().to_canonical(),
            client_port: self.connection.client.port(),
            request: self.request.as_deref().map(|request| RequestFields::of(request, audience)),
            status: matches!(self.outcome, SessionOutcome::Http(_)).then(|| self.status()),
            name: question.map(|(name, _)| name.as_str()),
            r#type: question.map(|&(_, kind)| AsString(kind)),
            outcome: self.outcome_label(),
            bytes_received: self.received,
            bytes_sent: self.sent,
            seconds: Seconds(self.began.elapsed()),
            pool: pool.as_ref().map(Name::as_str),
            upstream: self.last_upstream().map(AsString),
            request_id: self.request_id(),
            trace_id: self
                .needs()
                .traces
                .then(|| self.trace_variable(TraceVariable::TraceId))
                .flatten(),
            route: self.route_context().name.as_deref(),
            attempts: Attempts(&attempts),
            extra_fields: ExtraFields(self, extra_fields),
        };
        // Writing to memory does not fail.
        let _ = serde_json::to_writer(line, &record);
    }
}

/// One line. The fields are written in this order. `config::JSON_FIELDS` lists their names.
#[derive(Serialize)]
struct Record<'a> {
    time: AsString<Rfc3339Millis>,
    listener: &'a str,
    protocol: AsString<Protocol>,
    client: IpAddr,
    client_port: u16,
    #[serde(flatten)]
    request: Option<RequestFields<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<AsString<RecordType>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    outcome: Option<Cow<'a, str>>,
    bytes_received: u64,
    bytes_sent: u64,
    seconds: Seconds,
    pool: Option<&'a str>,
    upstream: Option<AsString<Endpoint>>,
    request_id: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace_id: Option<String>,
    route: Option<&'a str>,
    attempts: Attempts<'a>,
    #[serde(flatten)]
    extra_fields: ExtraFields<'a>,
}

/// The fields that only an HTTP request has.
#[derive(Serialize)]
struct RequestFields<'a> {
    method: Cow<'a, str>,
    host: Option<Cow<'a, str>>,
    target: Cow<'a, str>,
    version: &'static str,
    referer: Option<Cow<'a, str>>,
    user_agent: Option<Cow<'a, str>>,
}

impl<'a> RequestFields<'a> {
    fn of(request @ Request { head, .. }: &'a Request, audience: Audience<'_>) -> Self {
        let header = |name: Header| head.headers.get(name);
        let (host, target, referer, limit) = match audience {
            Audience::AccessLog(_) => {
                (header(Header::Host), head.target(), header(Header::Referer), usize::MAX)
            }
            Audience::Tail => (Some(request.host()), head.path(), None, MAX_TAILED_LENGTH),
        };
        let text = |bytes: &'a [u8]| String::from_utf8_lossy(&bytes[..bytes.len().min(limit)]);
        Self {
            method: text(head.method.as_str().as_bytes()),
            host: host.map(text),
            target: text(target),
            version: request.version(),
            referer: referer.map(text),
            user_agent: header(Header::UserAgent).map(text),
        }
    }
}

/// Serializes the attempts for which an upstream was chosen.
struct Attempts<'a>(&'a [Attempt]);

#[derive(Serialize)]
struct AttemptFields<'a> {
    upstream: AsString<&'a Endpoint>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    connect_seconds: Option<Seconds>,
    #[serde(skip_serializing_if = "Option::is_none")]
    header_seconds: Option<Seconds>,
    seconds: Option<Seconds>,
}

impl Serialize for Attempts<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().filter_map(|attempt| {
            Some(AttemptFields {
                upstream: AsString(attempt.upstream.as_ref()?),
                status: attempt.received_status(),
                error: attempt.failure.map(FailureReason::label),
                connect_seconds: attempt.connect_time.map(Seconds),
                header_seconds: attempt.header_time.map(Seconds),
                seconds: attempt.response_time.map(Seconds),
            })
        }))
    }
}

/// Serializes the value that each template has for the session, under its name.
struct ExtraFields<'a>(&'a Session, &'a [(String, Template)]);

impl Serialize for ExtraFields<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(session, fields) = self;
        serializer.collect_map(fields.iter().map(|(name, template)| {
            (name, String::from_utf8_lossy(&session.text(template)).into_owned())
        }))
    }
}

/// Serializes a duration in seconds, rounded to microseconds.
struct Seconds(Duration);

impl Serialize for Seconds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64((self.0.as_secs_f64() * 1e6).round() / 1e6)
    }
}

/// Serializes a value as the string that `Display` gives.
struct AsString<T>(T);

impl<T: Display> Serialize for AsString<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

/// How much of a client's text `evenkeel tail` gets. With the length of its queue, this bounds the
/// memory that a slow reader holds.
const MAX_TAILED_LENGTH: usize = 512;
