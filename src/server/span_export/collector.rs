//! The OTLP client: exports a batch of spans over gRPC or over HTTP/1.1.

use std::{error::Error, time::Duration};

use bytes::{BufMut, Bytes};
use futures_util::FutureExt;
use http::{
    HeaderMap, Request, StatusCode, Uri,
    header::{CONTENT_TYPE, HOST, TE, USER_AGENT},
    request,
};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use prost::Message;

use crate::{
    config::{HttpVersion, OtlpProtocol, Tracing},
    observe::{EncodedSpan, hostname},
    runtime::Task,
    upstream::UrlDialler,
    wire::otlp::{
        Attribute, ExportRequest, ExportResponse, PartialSuccess, Resource, ResourceSpans, Scope,
        ScopeSpans,
    },
};

pub struct Collector {
    pub settings: Tracing,
    resource: Resource,
    dialler: UrlDialler,
}

pub struct Connection {
    sender: RequestSender,
    _driver: Task,
}

enum RequestSender {
    Http(http1::SendRequest<Full<Bytes>>),
    Grpc(h2::client::SendRequest<Bytes>),
}

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    /// The same batch may succeed later.
    #[error("{0}")]
    Temporary(String),
    #[error("{0}")]
    Rejected(String),
}

type BoxError = Box<dyn Error + Send + Sync>;

impl Collector {
    pub fn new(settings: &Tracing, dialler: UrlDialler) -> Self {
        let mut attributes = vec![Attribute::text("host.name", hostname())];
        let configured = settings.resource.iter().map(|(key, value)| (key.as_str(), value));
        let service_name = settings.service_name.as_ref().map(|name| ("service.name", name));
        attributes.push(Attribute::text("service.name", "evenkeel"));
        for (key, value) in configured.chain(service_name) {
            attributes.retain(|attribute| attribute.key != key);
            attributes.push(Attribute::text(key, value));
        }
        Self { settings: settings.clone(), resource: Resource { attributes }, dialler }
    }

    /// Returns the host and the port. The rest of the URL may hold a credential.
    pub fn address(&self) -> &str {
        self.url().authority().map_or("", |authority| authority.as_str())
    }

    pub async fn connect(&self) -> Result<Connection, ExportError> {
        within_timeout(async {
            Ok(match self.settings.protocol() {
                OtlpProtocol::Http => {
                    let channel = self.dialler.connect(self.url(), None).await?;
                    let (sender, driver) = http1::handshake(TokioIo::new(channel)).await?;
                    Connection {
                        sender: RequestSender::Http(sender),
                        _driver: Task::spawn(driver.map(drop)),
                    }
                }
                OtlpProtocol::Grpc => {
                    let channel =
                        self.dialler.connect(self.url(), Some(HttpVersion::Http2)).await?;
                    let (sender, driver) = h2::client::handshake(channel).await?;
                    Connection {
                        sender: RequestSender::Grpc(sender),
                        _driver: Task::spawn(driver.map(drop)),
                    }
                }
            })
        })
        .await
    }

    /// Returns how many of the spans the collector has rejected, although it took the batch.
    pub async fn export(
        &self,
        connection: &mut Connection,
        spans: Vec<EncodedSpan>,
    ) -> Result<PartialSuccess, ExportError> {
        let scope = Scope { name: "evenkeel".into(), version: env!("CARGO_PKG_VERSION").into() };
        let scope_spans = ScopeSpans { scope, spans };
        let resource_spans = ResourceSpans { resource: self.resource.clone(), scope_spans };
        let message = ExportRequest { resource_spans }.encode_to_vec();
        let response = match &mut connection.sender {
            RequestSender::Http(sender) => {
                let (status, body) = within_timeout(self.post(sender, message)).await?;
                check_status(status)?;
                body
            }
            RequestSender::Grpc(sender) => {
                let (status, trailers, body) = within_timeout(self.call(sender, message)).await?;
                check_status(status)?;
                check_grpc_status(&trailers)?;
                body.slice(GRPC_PREFIX_LENGTH.min(body.len())..)
            }
        };
        // The status has said that the batch was taken, whatever the body holds.
        Ok(ExportResponse::decode(response).unwrap_or_default().partial_success)
    }

    async fn post(
        &self,
        sender: &mut http1::SendRequest<Full<Bytes>>,
        message: Vec<u8>,
    ) -> Result<(StatusCode, Bytes), BoxError> {
        let path = if self.url().path() == "/" { "/v1/traces" } else { self.url().path() };
        let query = self.url().query().map(|query| format!("?{query}")).unwrap_or_default();
        let request = self.request(&format!("{path}{query}"), "application/x-protobuf");
        let request = request.header(HOST, self.address()).body(message.into())?;
        sender.ready().await?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status, Limited::new(body, MAX_RESPONSE_SIZE).collect().await?.to_bytes()))
    }

    /// Returns the status, the trailers and the body.
    async fn call(
        &self,
        sender: &h2::client::SendRequest<Bytes>,
        message: Vec<u8>,
    ) -> Result<(StatusCode, HeaderMap, Bytes), BoxError> {
        let scheme = self.url().scheme_str().unwrap_or_default();
        let url = format!("{scheme}://{}{GRPC_PATH}", self.address());
        let request = self.request(&url, "application/grpc").header(TE, "trailers").body(())?;
        // The first byte says that the message is not compressed.
        let mut framed = vec![0];
        framed.put_u32(message.len().try_into()?);
        framed.extend(message);
        let (response, mut stream) = sender.clone().ready().await?.send_request(request, false)?;
        stream.send_data(framed.into(), true)?;

        let (head, mut body) = response.await?.into_parts();
        let mut received = Vec::new();
        while let Some(data) = body.data().await {
            let data = data?;
            body.flow_control().release_capacity(data.len())?;
            received.extend(data);
            if received.len() > MAX_RESPONSE_SIZE {
                return Err("the response is too long".into());
            }
        }
        // An error may come as a Trailers-Only response, which has its status in the headers.
        let trailers = body.trailers().await?.unwrap_or(head.headers);
        Ok((head.status, trailers, received.into()))
    }

    fn request(&self, url: &str, content_type: &'static str) -> request::Builder {
        let mut request =
            Request::post(url).header(CONTENT_TYPE, content_type).header(USER_AGENT, PRODUCT);
        for (header, value) in self.settings.headers.iter() {
            request = request.header(&header.name, &value.0);
        }
        request
    }

    fn url(&self) -> &Uri {
        &self.settings.endpoint.0
    }
}

async fn within_timeout<T>(
    work: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, ExportError> {
    let result = tokio::time::timeout(TIMEOUT, work).await;
    let result = result.unwrap_or_else(|_| Err("the collector did not answer in time".into()));
    result.map_err(|error| ExportError::Temporary(error.to_string()))
}

/// The OTLP specification lists the statuses that are worth a retry.
fn check_status(status: StatusCode) -> Result<(), ExportError> {
    let message = || format!("the response was {status}");
    match status.as_u16() {
        200..300 => Ok(()),
        429 | 502..=504 => Err(ExportError::Temporary(message())),
        _ => Err(ExportError::Rejected(message())),
    }
}

fn check_grpc_status(trailers: &HeaderMap) -> Result<(), ExportError> {
    let field = |name| trailers.get(name).and_then(|value| value.to_str().ok());
    let Some(code) = field("grpc-status") else {
        return Err(ExportError::Rejected("the response is not gRPC".to_owned()));
    };
    let message = || format!("gRPC status {code}: {}", field("grpc-message").unwrap_or_default());
    match code.parse() {
        Ok(0) => Ok(()),
        Ok(code) if RETRIABLE_GRPC_CODES.contains(&code) => Err(ExportError::Temporary(message())),
        _ => Err(ExportError::Rejected(message())),
    }
}

/// CANCELLED, `DEADLINE_EXCEEDED`, ABORTED, `OUT_OF_RANGE`, UNAVAILABLE and `DATA_LOSS`.
const RETRIABLE_GRPC_CODES: [u8; 6] = [1, 4, 10, 11, 14, 15];
const GRPC_PATH: &str = "/opentelemetry.proto.collector.trace.v1.TraceService/Export";
const GRPC_PREFIX_LENGTH: usize = 5;
const PRODUCT: &str = concat!("evenkeel/", env!("CARGO_PKG_VERSION"));
/// A response holds a count and a short message.
const MAX_RESPONSE_SIZE: usize = 64 << 10;
/// This leaves time for a second address after the first one has timed out.
const TIMEOUT: Duration = Duration::from_secs(15);
