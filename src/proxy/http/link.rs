//! One HTTP/1.1 connection to an upstream.
//!
//! It has no task of its own. Whoever waits for something from it drives it, which saves two task
//! switches on every request.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    net::SocketAddr,
    pin::{Pin, pin},
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
};

use http::{Request, Response};
use hyper::{
    body::Incoming,
    client::conn::{TrySendError, http1},
};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::body::RequestBody;
use crate::{net::stream::Stream, upstream::Upstream};

pub struct Link {
    pub address: SocketAddr,
    /// Gone once no config names the upstream any more.
    upstream: Weak<Upstream>,
    sender: http1::SendRequest<RequestBody>,
    /// `None` once it has ended.
    connection: Option<http1::Connection<TokioIo<Hearing>, RequestBody>>,
}

/// The error holds the request if none of it was written.
pub type Sent = Result<Response<Incoming>, TrySendError<Request<RequestBody>>>;

impl Link {
    pub async fn new(stream: Stream, upstream: &Arc<Upstream>) -> hyper::Result<Box<Self>> {
        let (sender, connection) = http1::Builder::new()
            .max_header_size(MAX_HEAD)
            .handshake(TokioIo::new(Hearing(stream)))
            .await?;
        let (address, upstream) = (upstream.address, Arc::downgrade(upstream));
        Ok(Box::new(Self { address, upstream, sender, connection: Some(connection) }))
    }

    /// Sends a request, and drives the connection until the head of the response is in.
    pub async fn send(&mut self, request: Request<RequestBody>) -> Sent {
        let mut response = pin!(self.sender.try_send_request(request));
        poll_fn(|cx| {
            drive(&mut self.connection, cx);
            response.as_mut().poll(cx)
        })
        .await
    }

    pub fn drive(&mut self, cx: &mut Context<'_>) {
        drive(&mut self.connection, cx);
    }

    /// Ready once the connection is free for another request, or has ended.
    pub fn poll_settled(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.drive(cx);
        self.sender.poll_ready(cx).map(drop)
    }

    /// Whether the last exchange is over in both directions, and the connection still open.
    pub fn is_reusable(&mut self) -> bool {
        if !self.sender.is_ready() {
            self.drive(&mut Context::from_waker(Waker::noop()));
        }
        self.sender.is_ready()
    }

    /// Whether an idle link is still worth keeping. This notices an upstream that has hung up.
    pub fn is_alive(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.connection.is_some() && self.upstream.strong_count() > 0
    }
}

/// Errors reach whoever waits for the response or its body, once the connection is dropped.
fn drive<C: Future + Unpin>(connection: &mut Option<C>, cx: &mut Context<'_>) {
    connection.take_if(|connection| Pin::new(connection).poll(cx).is_ready());
}

/// A stream that hears the upstream out.
///
/// One that refuses an upload answers and hangs up, and hyper would give up at the failed write
/// without reading that answer. So a failed write just never completes: the read that follows finds
/// the answer, or else the failure.
struct Hearing(Stream);

impl AsyncRead for Hearing {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Hearing {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match Pin::new(&mut self.0).poll_write_vectored(cx, parts) {
            Poll::Ready(Err(error))
                if matches!(
                    error.kind(),
                    io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
                ) =>
            {
                Poll::Pending
            }
            poll => poll,
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

const MAX_HEAD: usize = 64 << 10;
