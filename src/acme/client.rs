//! The HTTPS client that talks to an ACME server, with our own resolver and TLS.

use std::{
    error::Error,
    pin::Pin,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::{
    HeaderValue, Request, StatusCode,
    header::{ACCEPT_LANGUAGE, HOST, RETRY_AFTER, USER_AGENT},
    response,
};
use instant_acme::{BodyWrapper, BytesResponse, HttpClient, Problem};
use serde_json::Value;
use tokio::sync::oneshot;

use super::schedule::MAX_RETRY_AFTER;
use crate::{
    net::fetch,
    runtime,
    tls::Connector,
    upstream::{OnDemandResolver, UrlDialler},
};

#[derive(Clone)]
pub struct Client {
    dialler: UrlDialler,
}

/// A rate limit or a server error. instant-acme would drop its status and its `Retry-After`.
#[derive(Debug, thiserror::Error)]
#[error("the response was {status}")]
pub struct Overload {
    pub status: StatusCode,
    pub problem: Option<Problem>,
    /// How many seconds the server asks us to wait, or 0.
    pub retry_after: i64,
}

type BoxError = Box<dyn Error + Send + Sync>;

impl Client {
    pub fn new(connector: Connector, resolver: OnDemandResolver) -> Self {
        Self { dialler: UrlDialler::new(Some(connector), resolver) }
    }

    async fn send(
        &self,
        mut request: Request<BodyWrapper<Bytes>>,
    ) -> Result<BytesResponse, BoxError> {
        let url = request.uri().clone();
        if url.scheme_str() != Some("https") {
            return Err("the URL does not begin with https://".into());
        }
        let channel = self.dialler.connect(&url, None).await?;
        let authority = url.authority().map_or("", |authority| authority.as_str());
        request.headers_mut().insert(HOST, authority.try_into()?);
        request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(PRODUCT));
        request.headers_mut().insert(ACCEPT_LANGUAGE, HeaderValue::from_static("en"));
        *request.uri_mut() =
            url.path_and_query().map_or("/", |target| target.as_str()).try_into()?;
        let (parts, body) = fetch::exchange(channel, request, MAX_RESPONSE_SIZE).await?;
        check_response(parts, body)
    }
}

/// Validates a response, and prepares it for instant-acme.
pub fn check_response(mut parts: response::Parts, body: Bytes) -> Result<BytesResponse, BoxError> {
    let retry_after = clamp_retry_after(&mut parts);
    let status = parts.status;
    let problem = || serde_json::from_slice::<Problem>(&body).ok();
    let json = serde_json::from_slice::<Value>(&body).unwrap_or_default();
    let is_rate_limit = status == StatusCode::TOO_MANY_REQUESTS || json["type"] == RATE_LIMITED;
    if is_rate_limit || status.is_server_error() {
        return Err(Overload { status, problem: problem(), retry_after }.into());
    }
    // A proxy in front of the server may answer with a page of its own.
    if !status.is_success() && problem().is_none() {
        return Err(format!("the response was {status}").into());
    }
    // instant-acme accepts a directory that is an array, or that has a field which `Value` rejects.
    // Both would bypass the check of `newNonce` below.
    let looks_like_json = matches!(body.trim_ascii_start(), [b'{' | b'[', ..]);
    if looks_like_json && !json.is_object() {
        return Err("the response is not a valid JSON object".into());
    }
    if is_invalid_url(&json["newNonce"]) {
        return Err("the directory's `newNonce` is not a URL".into());
    }
    let body = with_instance_in_detail(json).unwrap_or(body);
    Ok(BytesResponse { parts, body: Box::new(body) })
}

/// Returns whether `field` is text, but not a URL. instant-acme panics if a directory's URL or
/// its `newNonce` is not a valid URL.
pub fn is_invalid_url(field: &Value) -> bool {
    field.as_str().is_some_and(|url| url.parse::<http::Uri>().is_err())
}

/// If `problem` asks the user to visit a page (RFC 8555, section 7.3.3), this returns it with the
/// page's URL in its `detail`. instant-acme would drop the URL.
fn with_instance_in_detail(mut problem: Value) -> Option<Bytes> {
    if problem["type"] != USER_ACTION_REQUIRED {
        return None;
    }
    let url = problem["instance"].as_str()?;
    let detail = problem["detail"].as_str().unwrap_or(NO_DETAIL);
    problem["detail"] = format!("{detail}; visit {url}").into();
    Some(problem.to_string().into())
}

/// Returns the `Retry-After` of `response` in seconds, or 0. It also rewrites the header within
/// bounds, because instant-acme would panic at a time that is too far away.
fn clamp_retry_after(response: &mut response::Parts) -> i64 {
    let Some(value) = response.headers.remove(RETRY_AFTER) else { return 0 };
    let text = value.to_str().unwrap_or_default().trim();
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    let seconds = text.parse().ok().or_else(|| until_date().map(|wait| wait.as_secs()));
    let seconds = seconds.unwrap_or(0).min(MAX_RETRY_AFTER.cast_unsigned());
    response.headers.insert(RETRY_AFTER, seconds.into());
    seconds.cast_signed()
}

impl HttpClient for Client {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        let client = self.clone();
        let url = request.uri().to_string();
        // instant-acme wants a future that is `Send`, which a connection of ours is not.
        let (sender, receiver) = oneshot::channel();
        runtime::spawn(async move {
            if let Ok(response) = tokio::time::timeout(REQUEST_TIMEOUT, client.send(request)).await
            {
                let _ = sender.send(response);
            }
        });
        Box::pin(async move {
            let response =
                receiver.await.unwrap_or_else(|_| Err("there was no response in time".into()));
            response.map_err(|error| {
                instant_acme::Error::Other(if error.is::<Overload>() {
                    error
                } else {
                    format!("{url}: {error}").into()
                })
            })
        })
    }
}

/// What a message shows for a problem that has no `detail`.
pub const NO_DETAIL: &str = "it gave no detail";

/// RFC 8555, section 6.1, asks for the name and version of the ACME software.
const PRODUCT: &str = concat!("evenkeel/", env!("CARGO_PKG_VERSION"));

const RATE_LIMITED: &str = "urn:ietf:params:acme:error:rateLimited";
const USER_ACTION_REQUIRED: &str = "urn:ietf:params:acme:error:userActionRequired";

/// The largest response is a certificate chain of a few KiB.
const MAX_RESPONSE_SIZE: usize = 1 << 20;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(45);
