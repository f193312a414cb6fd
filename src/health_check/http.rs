//! `check = "http"`: sends a GET, and expects an accepted status and, if `expect` is set, that text
//! in the body. The gRPC check uses the HTTP/2 client in this file too.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, header, request};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;

use super::{CheckError, HealthCheck, MAX_REPLY, cgi, unhealthy};
use crate::{
    config::{HttpVersion, UpstreamProtocol},
    net::error_with_cause,
    runtime::Task,
    wire::cgi::Gateway,
};

pub async fn check(health_check: &HealthCheck) -> Result<(), CheckError> {
    let path = health_check.settings.path();
    let gateway = match health_check.protocol {
        UpstreamProtocol::Http1 => {
            let request = Request::get(path)
                .header(header::HOST, health_check.authority())
                .header(header::CONNECTION, "close");
            let (response, _connection) = health_check.send_http1(request).await?;
            let (head, mut body) = response.into_parts();
            let next_chunk = async || {
                let frame = body.frame().await?.ok()?;
                Some(frame.into_data().unwrap_or_default())
            };
            return check_response(health_check, head.status, next_chunk).await;
        }
        UpstreamProtocol::Http2 => {
            let request = Request::get(health_check.url(path.as_str()));
            let (response, _connection) = health_check.send_http2(request, Bytes::new()).await?;
            let (head, mut body) = response.into_parts();
            return check_response(health_check, head.status, async || body.data().await?.ok())
                .await;
        }
        UpstreamProtocol::Fastcgi => Gateway::Fastcgi { keeps_connection: false },
        UpstreamProtocol::Uwsgi => Gateway::Uwsgi { modifiers: [0; 2] },
        UpstreamProtocol::Scgi => Gateway::Scgi { body_length: 0 },
    };
    let (status, body) = cgi::get(health_check, gateway).await?;
    let mut body = Some(body);
    check_response(health_check, status, async || body.take()).await
}

/// Checks the status and the body. `next_chunk` returns `None` when the body ends or breaks off.
async fn check_response(
    health_check: &HealthCheck,
    status: http::StatusCode,
    mut next_chunk: impl AsyncFnMut() -> Option<Bytes>,
) -> Result<(), CheckError> {
    let mut body = Vec::new();
    let mut read_until = async |is_enough: &dyn Fn(&[u8]) -> bool| {
        while !is_enough(&body)
            && body.len() < MAX_REPLY
            && let Some(data) = next_chunk().await
        {
            body.extend(data);
        }
        is_enough(&body)
    };
    let result = if !health_check.settings.accepts_status(status) {
        Err(unhealthy(format_args!("status {}", status.as_u16())))
    } else if let Some(expected) = &health_check.settings.expect
        && !read_until(&|body| expected.is_found_in(body)).await
    {
        Err(unhealthy("the body does not contain what `expect` says"))
    } else {
        Ok(())
    };
    // Servers log an error if the client closes in the middle of a body, so a short one is read to
    // its end.
    let _ = tokio::time::timeout(BODY_WAIT, read_until(&|_| false)).await;
    result
}

impl HealthCheck {
    /// Sends a request on a new HTTP/1.1 connection. The returned task drives the connection, so
    /// the caller must keep it while it reads the body. Connection errors surface through the
    /// response.
    async fn send_http1(
        &self,
        request: request::Builder,
    ) -> Result<(Response<hyper::body::Incoming>, Task), CheckError> {
        let request = request
            .header(header::USER_AGENT, USER_AGENT)
            .body(Empty::<Bytes>::new())
            .map_err(unhealthy)?;
        let channel = TokioIo::new(self.connect(Some(HttpVersion::Http1)).await?);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(channel).await.map_err(unhealthy)?;
        let connection = Task::spawn(async {
            let _ = connection.await;
        });
        let response = sender
            .send_request(request)
            .await
            .map_err(|error| unhealthy(error_with_cause(&error)))?;
        Ok((response, connection))
    }

    /// Like [`Self::send_http1`], on a new HTTP/2 connection.
    pub(super) async fn send_http2(
        &self,
        request: request::Builder,
        body: Bytes,
    ) -> Result<(Response<h2::RecvStream>, Task), CheckError> {
        let request = request.header(header::USER_AGENT, USER_AGENT).body(()).map_err(unhealthy)?;
        let channel = self.connect(Some(HttpVersion::Http2)).await?;
        let (mut sender, connection) = h2::client::Builder::new()
            .enable_push(false)
            .initial_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .max_header_list_size(MAX_HEADER_LIST_SIZE)
            .handshake(channel)
            .await
            .map_err(unhealthy)?;
        let connection = Task::spawn(async {
            let _ = connection.await;
        });
        let (response, mut stream) =
            sender.send_request(request, body.is_empty()).map_err(unhealthy)?;
        if !body.is_empty() {
            stream.send_data(body, true).map_err(unhealthy)?;
        }
        Ok((response.await.map_err(unhealthy)?, connection))
    }

    pub(super) fn url(&self, path: &str) -> String {
        let scheme = if self.dialler.tls.is_some() { "https" } else { "http" };
        format!("{scheme}://{}{path}", self.authority())
    }

    /// Returns `health.host` if it is set, and the upstream's own host and port otherwise.
    pub(super) fn authority(&self) -> &str {
        self.settings.host.as_ref().map_or(&self.authority, |host| host.0.as_str())
    }
}

const USER_AGENT: &str = concat!("evenkeel/", env!("CARGO_PKG_VERSION"));

/// The HTTP/2 flow control window. A check never releases capacity, so the initial window has to
/// cover everything that it reads.
#[expect(clippy::cast_possible_truncation, reason = "a small constant")]
const WINDOW: u32 = 2 * MAX_REPLY as u32;

/// Bounds the memory that the headers of one HTTP/2 response can take.
const MAX_HEADER_LIST_SIZE: u32 = 64 << 10;

/// How long a check reads the rest of a body after it knows the result. This is far below any
/// sensible check timeout, so an endless body does not fail the check.
const BODY_WAIT: Duration = Duration::from_millis(20);
