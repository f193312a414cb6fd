//! The protobuf messages of OTLP's trace service, with only the fields that evenkeel uses. The
//! field numbers are those of opentelemetry-proto 1.x.

use prost::{Enumeration, Message, Oneof};

#[derive(Message)]
pub struct ExportRequest {
    #[prost(message, required, tag = "1")]
    pub resource_spans: ResourceSpans,
}

#[derive(Message)]
pub struct ResourceSpans {
    #[prost(message, required, tag = "1")]
    pub resource: Resource,
    #[prost(message, required, tag = "2")]
    pub scope_spans: ScopeSpans,
}

#[derive(Clone, Message)]
pub struct Resource {
    #[prost(message, repeated, tag = "1")]
    pub attributes: Vec<Attribute>,
}

#[derive(Message)]
pub struct ScopeSpans {
    #[prost(message, required, tag = "1")]
    pub scope: Scope,
    /// Each is an encoded [`Span`]. On the wire, that is the same as a nested message.
    #[prost(bytes = "vec", repeated, tag = "2")]
    pub spans: Vec<Vec<u8>>,
}

#[derive(Message)]
pub struct Scope {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub version: String,
}

#[derive(Message)]
pub struct Span {
    #[prost(bytes = "vec", tag = "1")]
    pub trace_id: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub id: Vec<u8>,
    #[prost(string, tag = "3")]
    pub trace_state: String,
    #[prost(bytes = "vec", tag = "4")]
    pub parent_id: Vec<u8>,
    #[prost(string, tag = "5")]
    pub name: String,
    #[prost(enumeration = "SpanKind", tag = "6")]
    pub kind: i32,
    #[prost(fixed64, tag = "7")]
    pub start_unix_nanos: u64,
    #[prost(fixed64, tag = "8")]
    pub end_unix_nanos: u64,
    #[prost(message, repeated, tag = "9")]
    pub attributes: Vec<Attribute>,
    #[prost(message, optional, tag = "15")]
    pub status: Option<Status>,
}

#[derive(Clone, Copy, Debug, Enumeration)]
pub enum SpanKind {
    Unspecified = 0,
    Server = 2,
    Client = 3,
}

#[derive(Message)]
pub struct Status {
    #[prost(int32, tag = "3")]
    code: i32,
}

#[derive(Clone, Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(message, required, tag = "2")]
    value: AnyValue,
}

#[derive(Clone, Message)]
struct AnyValue {
    #[prost(oneof = "Value", tags = "1, 3")]
    value: Option<Value>,
}

#[derive(Clone, Oneof)]
enum Value {
    #[prost(string, tag = "1")]
    Text(String),
    #[prost(int64, tag = "3")]
    Number(i64),
}

#[derive(Message)]
pub struct ExportResponse {
    #[prost(message, required, tag = "1")]
    pub partial_success: PartialSuccess,
}

#[derive(Message)]
pub struct PartialSuccess {
    #[prost(uint64, tag = "1")]
    pub rejected_spans: u64,
    #[prost(string, tag = "2")]
    pub error_message: String,
}

impl Status {
    pub const ERROR: Self = Self { code: 2 };
}

impl Attribute {
    pub fn text(key: &str, text: impl Into<String>) -> Self {
        Self::new(key, Value::Text(text.into()))
    }

    pub fn number(key: &str, number: impl TryInto<i64>) -> Self {
        Self::new(key, Value::Number(number.try_into().unwrap_or(i64::MAX)))
    }

    fn new(key: &str, value: Value) -> Self {
        Self { key: key.to_owned(), value: AnyValue { value: Some(value) } }
    }
}
