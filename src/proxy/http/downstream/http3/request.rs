//! One request on an HTTP/3 connection, from its HEADERS frame to the end of its response.

use std::{
    future::poll_fn,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Method, StatusCode};

use crate::{
    net::quic::{RecvStream, SendStream, StreamClosed},
    proxy::http::{
        body::RequestBody,
        client::LINGER,
        downstream::streams::{self, BodySender, Reply, Stream},
        error::{Failure, TransferError},
        response::Response,
        transaction::{Transaction, record_invalid_request},
        transport::http3::{FrameReader, Sender, SharedTable},
    },
    wire::{
        http::{Name, RequestHead, ResponseHead},
        http3::{self, ErrorCode, FieldError, Frame, StreamKind},
    },
};

/// Why a stream has no request.
enum NoRequest {
    /// The client has reset the stream, or the connection has ended.
    Cancelled,
    /// The stream has ended, or `header_timeout` has passed, before the end of the head.
    Incomplete,
    Refused(StatusCode),
}

pub async fn serve(stream: Stream, sending: SendStream, receiving: RecvStream, table: SharedTable) {
    let mut sender = Sender::new(sending);
    let max_header_size = stream.client.listener.get().config.max_header_size();
    let mut frames =
        FrameReader::new(receiving, StreamKind::Request, Bytes::new(), max_header_size, table);
    let mut head = match read_head(&stream, &mut frames).await {
        Ok(head) => head,
        Err(NoRequest::Cancelled) => return stream.count_cancellation(),
        Err(NoRequest::Incomplete) => return sender.stream.reset(ErrorCode::RequestIncomplete),
        Err(NoRequest::Refused(status)) => return Box::pin(refuse(&stream, sender, status)).await,
    };
    let is_early_data = !frames.stream.connection().is_established();
    if is_early_data {
        head.headers.set(Name::new(b"early-data"), "1");
    }
    let length = head.headers.content_length();
    let body = length.map(|length| RequestBody::new(frames.into_body(length), length));
    let mut transaction = Transaction::new(&stream.client, head, body);
    transaction.session.request_mut().is_early_data = is_early_data;

    let Some(response) = stream.run_pipeline(&mut transaction, &mut sender).await else { return };
    if transaction.session.is_reported() {
        transaction.session.request_mut().response_head_size = response.head.encoded_size();
    }
    let read_timeout = response.read_timeout();
    respond(&mut sender, response, transaction.session.began);
    if stream.send_body(&mut sender, read_timeout, &mut transaction).await {
        stream.finish(&mut transaction).await;
    }
}

/// Returns the head once the request may be served.
async fn read_head(stream: &Stream, frames: &mut FrameReader) -> Result<RequestHead, NoRequest> {
    let deadline = Instant::now() + stream.client.listener.get().config.header_timeout();
    let first = poll_fn(|cx| match frames.poll_next(cx) {
        Poll::Pending => stream.timer.poll(cx, deadline).map(|()| Ok(None)),
        ready @ Poll::Ready(_) => ready,
    });
    let section = match first.await.map_err(|StreamClosed| NoRequest::Cancelled)? {
        Some(Frame::Headers(section)) => Some(section),
        Some(Frame::OversizedHeaders) => None,
        Some(Frame::Data(_)) | None => return Err(NoRequest::Incomplete),
    };
    let mut head = frames.decode_section(section.as_deref(), http3::decode_request)?;
    drop(section);
    streams::join_cookies(&mut head.headers);

    // Early data can be a replay, so a request that changes something waits (RFC 8470, section 3).
    if !head.method.is_safe() {
        let established = poll_fn(|cx| frames.stream.poll_established(cx));
        established.await.map_err(|StreamClosed| NoRequest::Cancelled)?;
    }
    // The end of the stream may come in a later packet than the head. A request that was passed on
    // meanwhile would reach its upstream with a chunked body.
    if is_unlikely_to_have_body(&head) {
        let deadline = Instant::now() + END_OF_STREAM_WAIT;
        poll_fn(|cx| match frames.poll_peek(cx) {
            Poll::Pending => stream.timer.poll(cx, deadline),
            ready @ Poll::Ready(()) => ready,
        })
        .await;
    }
    if head.headers.content_length() == Ok(Some(0)) && !frames.may_end_body() {
        return Err(NoRequest::Refused(StatusCode::BAD_REQUEST));
    }
    Ok(head)
}

fn is_unlikely_to_have_body(head: &RequestHead) -> bool {
    match head.headers.content_length() {
        _ if head.expects_continue() => false,
        Ok(None) => head.method.is_safe() || head.method == Method::DELETE,
        length => length == Ok(Some(0)),
    }
}

/// Answers a head that cannot become a request.
async fn refuse(stream: &Stream, mut sender: Sender, status: StatusCode) {
    record_invalid_request(&stream.client, &Failure::Status(status));
    let text = Failure::Status(status).summary() + "\n";
    let response = Response::local(status, Some(b"text/plain; charset=utf-8"), text);
    respond(&mut sender, response, Instant::now());
    // A client that does not take this gets a reset instead.
    let _ = tokio::time::timeout(LINGER, poll_fn(|cx| sender.poll(cx))).await;
}

fn respond(sender: &mut Sender, Response { head, body, .. }: Response, now: Instant) {
    sender.respond(http3::encode_response(&head, streams::stated_length(&head), now), body);
}

impl From<FieldError> for NoRequest {
    fn from(error: FieldError) -> Self {
        match error {
            FieldError::Compression => Self::Cancelled,
            FieldError::TooLarge => Self::Refused(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE),
            FieldError::Malformed => Self::Refused(StatusCode::BAD_REQUEST),
        }
    }
}

impl Reply for Sender {
    /// This also sends what is left of an interim response.
    fn poll_cancelled(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let _ = self.stream.try_flush();
        self.stream.poll_stopped(cx).map(drop)
    }

    fn send_interim(&mut self, head: &ResponseHead) {
        self.stream.queue(http3::encode_response(head, None, Instant::now()));
        // `poll_cancelled` reports an error of this write later.
        let _ = self.stream.try_flush();
    }
}

impl BodySender for Sender {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransferError>> {
        self.poll(cx)
    }

    fn body_bytes_read(&self) -> u64 {
        self.body_bytes_read
    }

    fn is_blocked(&self) -> bool {
        !self.stream.is_flushed()
    }

    fn take_progress(&mut self) -> bool {
        Self::take_progress(self)
    }

    fn cancel(&mut self) {
        self.stream.reset(ErrorCode::RequestCancelled);
    }
}

/// How long a request that is unlikely to have a body waits for the end of its stream. It allows
/// for a lost packet.
const END_OF_STREAM_WAIT: Duration = Duration::from_secs(1);
