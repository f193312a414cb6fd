//! A minimal HTTP/1.1 client, for the admin listener and for ACME.

use std::error::Error;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response, StatusCode, header::HOST, request, response};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::{Body, Incoming};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::stream::Stream;
use crate::runtime;

type BoxError = Box<dyn Error + Send + Sync>;

/// Like [`exchange`], for a request to the admin listener that has no body.
pub async fn fetch(
    stream: Stream,
    request: request::Builder,
    limit: usize,
) -> Result<(StatusCode, Bytes), BoxError> {
    let request = request.header(HOST, "evenkeel").body(Empty::<Bytes>::new())?;
    let (head, body) = exchange(stream, request, limit).await?;
    Ok((head.status, body))
}

/// Like [`fetch`], but returns as soon as the head of the response has arrived.
pub async fn start(
    stream: Stream,
    request: request::Builder,
) -> Result<Response<Incoming>, BoxError> {
    let request = request.header(HOST, "evenkeel").body(Empty::<Bytes>::new())?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    // The body reports any error of the connection.
    runtime::spawn(connection.map(drop));
    Ok(sender.send_request(request).await?)
}

/// Sends `request` and returns the response. Fails if its body is longer than `limit` bytes. The
/// caller must apply a timeout.
pub async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<impl Body<Data: Send, Error: Into<BoxError>> + 'static>,
    limit: usize,
) -> Result<(response::Parts, Bytes), BoxError> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head, Limited::new(body, limit).collect().await?.to_bytes()))
    };
    let (response, _) = tokio::join!(exchange, connection);
    response
}
