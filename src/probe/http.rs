//! `check = "http"`: a GET that must be answered with 2xx or 3xx.

use bytes::Bytes;
use http::{Request, header, uri::PathAndQuery};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;

use super::{ProbeError, unhealthy};
use crate::{config::UpstreamAddress, net::stream::Stream, runtime::Task};

pub async fn check(
    stream: Stream,
    host: &UpstreamAddress,
    path: &PathAndQuery,
) -> Result<(), ProbeError> {
    let request = Request::get(path.clone())
        .header(header::HOST, host.to_string())
        .header(header::USER_AGENT, concat!("evenkeel/", env!("CARGO_PKG_VERSION")))
        .header(header::CONNECTION, "close")
        .body(Empty::<Bytes>::new())
        .map_err(unhealthy)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(unhealthy)?;
    // The connection's errors reach us through the response.
    let _connection = Task::spawn(async { drop(connection.await) });
    let response = sender.send_request(request).await.map_err(unhealthy)?;
    let status = response.status();

    // Hanging up on a body makes servers log errors, so a short one is read to its end.
    let mut body = http_body_util::Limited::new(response.into_body(), MAX_BODY);
    let read_body = async { while let Some(Ok(_)) = body.frame().await {} };
    let _ = tokio::time::timeout(BODY_WAIT, read_body).await;

    if status.is_success() || status.is_redirection() {
        Ok(())
    } else {
        Err(unhealthy(format_args!("status {}", status.as_u16())))
    }
}

const MAX_BODY: usize = 64 << 10;

/// Short beside any sensible timeout: an endless body is no reason to fail.
const BODY_WAIT: std::time::Duration = std::time::Duration::from_millis(20);
