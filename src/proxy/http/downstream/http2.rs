//! An HTTP/2 client's connection, and a task for each of its streams.

use std::{
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use h2::{
    Reason, RecvStream,
    ext::Protocol,
    server::{self, SendResponse},
};
use http::{Method, Version, header, request};
use tokio::io::AsyncWrite;

use super::{
    stream_tunnel,
    streams::{self, BodySender, Reply, Stream, Streams},
};
use crate::{
    net::{channel::Channel, cork::Cork},
    proxy::{
        accept::{self, CLOSING_GRACE},
        http::{
            body::RequestBody,
            client::{Client, LINGER},
            error::TransferError,
            response::Response,
            transaction::Transaction,
            transport::http2::{self, SEND_BUFFER, STREAM_WINDOW, Sender},
            websocket,
        },
    },
    runtime::{self, Timer, pin_in_box},
    session::{ErrorEntry, ErrorKind},
    wire::http::{Header, Headers, RequestHead, ResponseHead, with_date},
};

pub async fn serve(mut channel: Channel, client: Rc<Client>) {
    let cork = Cork::new(&mut channel);
    let listener = client.listener.get();
    let config = &listener.config;
    let handshake = server::Builder::new()
        .max_concurrent_streams(config.max_streams())
        .max_header_list_size(u32::try_from(config.max_header_size()).unwrap_or(u32::MAX))
        .initial_window_size(STREAM_WINDOW)
        // With room for every stream, an upload that stalls holds up no other.
        .initial_connection_window_size(STREAM_WINDOW * config.max_streams())
        .max_pending_accept_reset_streams(config.max_streams().max(20) as usize)
        .max_send_buffer_size(SEND_BUFFER)
        .enable_connect_protocol()
        .handshake(&cork);
    let handshake = async { handshake.await.map_err(std::io::Error::other) };
    let deadline = Instant::now() + config.header_timeout();
    drop(listener);
    let Ok(connection) = accept::with_deadline(&client.listener, deadline.into(), handshake).await
    else {
        return;
    };
    accept_streams(connection, &cork, &client).await;
    channel.linger(LINGER).await;
}

async fn accept_streams<'a, 'c>(
    mut connection: server::Connection<&'a Cork<&'c mut Channel>, Bytes>,
    mut cork: &'a Cork<&'c mut Channel>,
    client: &Rc<Client>,
) {
    let streams = Streams::new(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
    let mut go_away_sent: Option<Instant> = None;
    let timer = Timer::default();
    let poll = |cx: &mut Context<'_>| loop {
        let listener = client.listener.get();
        let config = &listener.config;
        if streams.take_excess_cancellations(config) {
            let message = "closed an HTTP/2 connection that cancels requests too fast";
            listener.context.log_error(
                Some(client.connection.client.ip()),
                ErrorEntry::new(ErrorKind::OverLimit, &message),
            );
            connection.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM);
        }
        while let Poll::Ready(accepted) = cork.corked(|| connection.poll_accept(cx)) {
            let Some(Ok((request, reply))) = accepted else { return Poll::Ready(()) };
            if is_websocket(&request) {
                runtime::spawn(serve_websocket(Stream::open(client, &streams), request, reply));
                continue;
            }
            // This is boxed so that it is not copied at each step of its way to the scheduler.
            runtime::spawn(pin_in_box(|| {
                serve_stream(Stream::open(client, &streams), request, reply)
            }));
        }
        let is_flushed = match Pin::new(&mut cork).poll_flush(cx) {
            Poll::Ready(Err(_)) => return Poll::Ready(()),
            flushed => flushed.is_ready(),
        };

        let is_busy = streams.is_busy();
        let is_finished = client.should_close(config) || (client.rejection.is_some() && is_busy);
        if go_away_sent.is_some() || !is_finished {
            if is_busy {
                return Poll::Pending;
            }
            let idle_since = streams.last_ended();
            let deadline = match go_away_sent {
                None => idle_since + client.idle_timeout(config),
                // The end of a response has yet to be written.
                Some(_) if connection.has_streams() || !is_flushed => {
                    idle_since + config.write_timeout()
                }
                Some(sent) => sent.max(idle_since) + CLOSING_GRACE,
            };
            ready!(timer.poll(cx, deadline));
        }
        if go_away_sent.replace(Instant::now()).is_some() {
            return Poll::Ready(());
        }
        connection.graceful_shutdown();
    };
    client.listener.drive(poll).await;
}

#[inline]
fn serve_stream(
    stream: Stream,
    request: http::Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
) -> impl Future<Output = ()> {
    let (parts, upload) = request.into_parts();
    let head = request_head(parts);
    async move {
        let length = head.headers.content_length();
        let body = length.map(|length| RequestBody::new(http2::receive(upload), length));
        let mut transaction = Transaction::new(&stream.client, head, body);
        let Some(response) = stream.run_pipeline(&mut transaction, &mut reply).await else {
            return reply.send_reset(Reason::CANCEL);
        };
        respond(&stream, response, &mut transaction, &mut reply).await;
    }
}

#[inline]
async fn respond(
    stream: &Stream,
    response: Response,
    transaction: &mut Transaction,
    reply: &mut SendResponse<Bytes>,
) {
    let is_end = response.body.is_end();
    let Ok(sending) = reply.send_response(response_head(&response.head, transaction), is_end)
    else {
        return;
    };
    if !is_end {
        let read_timeout = response.read_timeout();
        let mut sender = Sender::new(response.body, sending);
        if !stream.send_body(&mut sender, read_timeout, transaction).await {
            return;
        }
    }
    stream.finish(transaction).await;
}

/// Returns whether `request` is the extended `CONNECT` that opens a WebSocket (RFC 8441).
fn is_websocket(request: &http::Request<RecvStream>) -> bool {
    let is_named = |protocol: &Protocol| protocol.as_str().eq_ignore_ascii_case("websocket");
    request.method() == Method::CONNECT && request.extensions().get().is_some_and(is_named)
}

async fn serve_websocket(
    stream: Stream,
    request: http::Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
) {
    let (parts, from_client) = request.into_parts();
    let from_client = http2::receive(from_client);
    let mut head = request_head(parts);
    websocket::translate_request(&mut head);
    let mut transaction =
        Box::new(Transaction::new(&stream.client, head, Ok(RequestBody::default())));
    // This is boxed so that an open WebSocket does not keep the memory of a request.
    let Some(mut response) = Box::pin(stream.run_pipeline(&mut transaction, &mut reply)).await
    else {
        return reply.send_reset(Reason::CANCEL);
    };
    let Some(tunnel) = response.upstream.as_mut().and_then(|upstream| upstream.tunnel.take())
    else {
        return Box::pin(respond(&stream, response, &mut transaction, &mut reply)).await;
    };
    websocket::translate_response(&mut response.head);
    let head = response_head(&response.head, &mut transaction);
    let _permits = std::mem::take(&mut transaction.grants.permits);
    drop((transaction, response));
    if let Ok(to_client) = reply.send_response(head, false) {
        stream_tunnel::run(&stream, from_client, to_client, *tunnel).await;
    }
}

impl Reply for SendResponse<Bytes> {
    fn poll_cancelled(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_reset(cx).map(drop)
    }

    fn send_interim(&mut self, head: &ResponseHead) {
        let mut interim = http::Response::new(());
        *interim.status_mut() = head.status;
        *interim.headers_mut() = http2::header_map(head.headers.iter(), None);
        // This fails only on a stream that has been reset.
        let _ = self.send_informational(interim);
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
        Self::is_blocked(self)
    }

    fn take_progress(&mut self) -> bool {
        Self::take_progress(self)
    }

    fn cancel(&mut self) {
        self.reset(Reason::CANCEL);
    }
}

/// Converts a request's head. `:authority` becomes its `Host`, and its cookies are joined into one
/// line (RFC 9113, sections 8.3.1 and 8.2.3).
fn request_head(request::Parts { method, uri, headers, .. }: request::Parts) -> RequestHead {
    let authority = uri.authority().map(|authority| authority.as_str().as_bytes());
    let target = uri.path_and_query().map_or("", |target| target.as_str());
    let mut lines = Headers::with_capacity(headers.len() + 2, 64 * (headers.len() + 2));
    if let Some(authority) = authority
        && !headers.keys().any(|name| name == header::HOST)
    {
        lines.append(Header::Host, authority);
    }
    http2::append_headers(&headers, &mut lines);
    streams::join_cookies(&mut lines);
    RequestHead::new(method, Version::HTTP_2, authority, target.as_bytes(), lines)
}

fn response_head(head: &ResponseHead, transaction: &mut Transaction) -> http::Response<()> {
    let length = streams::stated_length(head);
    let mut response = http::Response::new(());
    *response.status_mut() = head.status;
    *response.headers_mut() = http2::header_map(head.headers.iter(), length);
    if !head.headers.contains(Header::Date)
        && let Ok(date) = with_date(transaction.session.began, http::HeaderValue::from_bytes)
    {
        let _ = response.headers_mut().try_insert(header::DATE, date);
    }
    if transaction.session.is_reported() {
        transaction.session.request_mut().response_head_size = head.encoded_size();
    }
    response
}
