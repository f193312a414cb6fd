//! `[tracing]` and `trace`: W3C trace context, and OpenTelemetry spans over OTLP.

use std::time::Duration;

use http::{HeaderValue, Uri};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Bounded, CasedHeaderName, Condition, FilePath, NonZeroDuration, OrderedMap, Percent, Template,
    forms::{FromShorthand, default_if_true, is_default},
};

/// `[tracing]`: the collector that spans are sent to.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Tracing {
    /// The URL of the collector, such as `"http://otel-collector:4318"`. With the protocol
    /// `"http"`, a URL without a path gets `/v1/traces`.
    pub endpoint: CollectorUrl,
    /// The OTLP transport: `"grpc"`, or `"http"` for protobuf in HTTP/1.1.
    ///
    /// Default: `"grpc"` for port 4317, and otherwise `"http"`.
    pub protocol: Option<OtlpProtocol>,
    /// The `service.name` of the spans.
    ///
    /// Default: `"evenkeel"`.
    pub service_name: Option<String>,
    /// Extra OpenTelemetry resource attributes, such as
    /// `{ "deployment.environment.name" = "prod" }`.
    ///
    /// Default: none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub resource: OrderedMap<String, String>,
    /// The headers to send to the collector, such as an API key.
    ///
    /// Default: none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub headers: OrderedMap<CasedHeaderName, CollectorHeader>,
    /// A PEM file with the certificate authorities that an `https` collector is verified against.
    ///
    /// Default: the system's root certificates.
    pub ca: Option<FilePath>,
    /// The longest time that a span waits for its batch to fill.
    ///
    /// Default: `"5s"`.
    pub interval: Option<NonZeroDuration>,
    /// The maximum number of spans in one request to the collector, from 1 to 65536.
    ///
    /// Default: `512`.
    pub batch_size: Option<Bounded<1, 65_536>>,
    /// The maximum number of spans waiting to be sent, from 1 to 1048576. Further spans are dropped
    /// and counted.
    ///
    /// Default: `8192`.
    pub queue_size: Option<Bounded<1, 1_048_576>>,
    /// The naming scheme for a request's span attributes: `"stable"` for OpenTelemetry's stable
    /// conventions for HTTP, or `"nginx"` for the older names that nginx's module uses.
    ///
    /// Default: `"stable"`.
    pub attribute_names: Option<AttributeNames>,
}

/// `trace`: which requests of a route are traced, and how.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Trace {
    /// The percentage of requests that are sampled, from 0.01 to 100.
    ///
    /// Default: `100`.
    pub sample: Option<Percent>,
    /// Whether the `sampled` flag in a client's `traceparent` header decides the sampling, instead
    /// of `sample`.
    ///
    /// Default: `true`.
    pub follow_parent: Option<bool>,
    /// A request is sampled only if this [condition](#conditions) is true as well.
    ///
    /// Default: always.
    pub r#if: Option<Condition>,
    /// What is done with `traceparent`. `"extract"` continues the client's trace, `"inject"` passes
    /// the trace to the upstream, `"propagate"` does both, and `"ignore"` does neither.
    ///
    /// Default: `"propagate"`.
    pub context: Option<Propagation>,
    /// A template for the name of the request's span.
    ///
    /// Default: the method, and the name of the route.
    pub span_name: Option<Template>,
    /// More attributes of the request's span. Each value is a template.
    ///
    /// Default: none.
    #[serde(skip_serializing_if = "is_default")]
    pub attributes: OrderedMap<String, Template>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OtlpProtocol {
    Grpc,
    Http,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AttributeNames {
    #[default]
    Stable,
    Nginx,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Propagation {
    #[default]
    Propagate,
    Extract,
    Inject,
    Ignore,
}

/// An `http` or `https` URL with a host, and without credentials.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct CollectorUrl(pub Uri);

/// The value of a header for the collector.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct CollectorHeader(pub HeaderValue);

impl Tracing {
    pub fn new(endpoint: CollectorUrl) -> Self {
        Self {
            endpoint,
            protocol: None,
            service_name: None,
            resource: OrderedMap::default(),
            headers: OrderedMap::default(),
            ca: None,
            interval: None,
            batch_size: None,
            queue_size: None,
            attribute_names: None,
        }
    }

    pub fn protocol(&self) -> OtlpProtocol {
        self.protocol.unwrap_or(match self.endpoint.0.port_u16() {
            Some(GRPC_PORT) => OtlpProtocol::Grpc,
            _ => OtlpProtocol::Http,
        })
    }

    pub fn uses_tls(&self) -> bool {
        self.endpoint.0.scheme_str() == Some("https")
    }

    pub fn interval(&self) -> Duration {
        self.interval.map_or(Duration::from_secs(5), NonZeroDuration::get)
    }

    /// A batch that is larger than the queue would never fill.
    pub fn batch_size(&self) -> usize {
        (self.batch_size.map_or(512, Bounded::get) as usize).min(self.queue_size())
    }

    pub fn queue_size(&self) -> usize {
        self.queue_size.map_or(8192, Bounded::get) as usize
    }
}

impl FromShorthand for Trace {
    fn from_shorthand(text: String) -> Result<Self, String> {
        default_if_true(&text)
    }
}

impl Trace {
    pub fn extracts(&self) -> bool {
        matches!(self.context.unwrap_or_default(), Propagation::Propagate | Propagation::Extract)
    }

    pub fn injects(&self) -> bool {
        matches!(self.context.unwrap_or_default(), Propagation::Propagate | Propagation::Inject)
    }
}

impl TryFrom<String> for CollectorUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let expected = r#"expected a URL such as "http://otel-collector:4318""#;
        let url: Uri = text.trim().parse().map_err(|_| expected)?;
        let (Some("http" | "https"), Some(authority)) = (url.scheme_str(), url.authority()) else {
            return Err(expected);
        };
        if authority.as_str().contains('@') {
            return Err("expected a URL without credentials; put those into `headers`");
        }
        let has_bad_port = authority.port_u16().is_none() && authority.as_str() != authority.host();
        if has_bad_port || authority.host().is_empty() {
            return Err(expected);
        }
        Ok(Self(url))
    }
}

impl TryFrom<String> for CollectorHeader {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut value = HeaderValue::from_str(text.trim())
            .map_err(|_| "expected the value of a header, without control characters")?;
        value.set_sensitive(true);
        Ok(Self(value))
    }
}

/// The port that OTLP has registered for gRPC.
const GRPC_PORT: u16 = 4317;
