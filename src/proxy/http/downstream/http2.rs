//! An HTTP/2 client's connection, and a task for each of its streams.

use std::{
    cell::Cell,
    future::poll_fn,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use h2::{
    Reason, RecvStream, SendStream,
    server::{self, SendResponse},
};
use http::{StatusCode, Version, header, request};
use tokio::io::AsyncWrite;

use crate::{
    net::{channel::Channel, cork::Cork},
    observe::warn_throttled,
    proxy::{
        accept::{self, CLOSING_GRACE},
        http::{
            body::{RequestBody, UploadState},
            client::{Client, LINGER},
            error::TransferError,
            pipeline,
            response::Response,
            transaction::Transaction,
            transport::http2::{self, SEND_BUFFER, STREAM_WINDOW, Sender},
        },
    },
    runtime::{self, Timer, pin_in_box},
    wire::http::{Header, Headers, RequestHead, with_date},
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

/// What the streams of a connection share with it.
struct Streams {
    /// Each stream has its own timeouts. The last to end wakes the connection, which then starts
    /// its idle timeout.
    open: Cell<usize>,
    connection: Waker,
    last_ended: Cell<Instant>,
    /// How many requests were cancelled before their response, since the given time.
    cancelled: Cell<(u32, Instant)>,
}

async fn accept_streams<'a, 'c>(
    mut connection: server::Connection<&'a Cork<&'c mut Channel>, Bytes>,
    mut cork: &'a Cork<&'c mut Channel>,
    client: &Rc<Client>,
) {
    let streams = Rc::new(Streams {
        open: Cell::new(0),
        connection: poll_fn(|cx| Poll::Ready(cx.waker().clone())).await,
        last_ended: Cell::new(Instant::now()),
        cancelled: Cell::new((0, Instant::now())),
    });
    let mut go_away_sent: Option<Instant> = None;
    let timer = Timer::default();
    let poll = |cx: &mut Context<'_>| loop {
        let listener = client.listener.get();
        let config = &listener.config;
        // A cancelled request has cost an upstream something, but no longer counts as a stream.
        if streams.cancelled.get().0 > 4 * config.max_streams() + 100 {
            warn_throttled!(listener = %listener.name, client = %client.connection.client.ip().to_canonical(), "closed an HTTP/2 connection that cancels requests too fast");
            streams.cancelled.set((0, Instant::now()));
            connection.abrupt_shutdown(Reason::ENHANCE_YOUR_CALM);
        }
        while let Poll::Ready(accepted) = cork.corked(|| connection.poll_accept(cx)) {
            let Some(Ok((request, reply))) = accepted else { return Poll::Ready(()) };
            // This is boxed so that it is not copied at each step of its way to the scheduler.
            runtime::spawn(pin_in_box(|| Stream::open(client, &streams).serve(request, reply)));
        }
        let is_flushed = match Pin::new(&mut cork).poll_flush(cx) {
            Poll::Ready(Err(_)) => return Poll::Ready(()),
            flushed => flushed.is_ready(),
        };

        let is_busy = streams.open.get() > 0;
        let is_finished = client.should_close(config) || (client.rejection.is_some() && is_busy);
        if go_away_sent.is_some() || !is_finished {
            if is_busy {
                return Poll::Pending;
            }
            let idle_since = streams.last_ended.get();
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

struct Stream {
    client: Rc<Client>,
    streams: Rc<Streams>,
    timer: Timer,
}

impl Stream {
    fn open(client: &Rc<Client>, streams: &Rc<Streams>) -> Self {
        streams.open.update(|count| count + 1);
        Self { client: client.clone(), streams: streams.clone(), timer: Timer::default() }
    }

    #[inline]
    fn serve(
        self,
        request: http::Request<RecvStream>,
        mut reply: SendResponse<Bytes>,
    ) -> impl Future<Output = ()> {
        let (parts, stream) = request.into_parts();
        let head = request_head(parts);
        async move {
            let length = head.headers.content_length();
            let body = length.map(|length| RequestBody::new(http2::receive(stream), length));
            let mut transaction = Transaction::new(&self.client, head, body);
            let Some(response) = self.run_pipeline(&mut transaction, &mut reply).await else {
                return reply.send_reset(Reason::CANCEL);
            };
            let Ok(stream) = send_head(&response, &mut transaction, &mut reply) else { return };
            if !response.body.is_end() && !self.send_body(response, stream, &mut transaction).await
            {
                return;
            }
            transaction.finish();
            if transaction.upload.is_some() {
                Box::pin(transaction.finish_upload(&self.client, &self.timer)).await;
            }
            // Dropping an upload resets its stream, and some clients then drop the response too.
            if !transaction.body.is_empty() {
                let _ = Box::pin(tokio::time::timeout(LINGER, transaction.body.discard())).await;
            }
        }
    }

    /// Returns `None` if the client cancels first, or a rule says to give no response.
    async fn run_pipeline(
        &self,
        transaction: &mut Transaction,
        reply: &mut SendResponse<Bytes>,
    ) -> Option<Response> {
        let mut awaits_continue = transaction.session.request().head.expects_continue();
        let body = transaction.body.clone();
        let ignores_abort = Cell::new(false);
        let mut is_cancelled = false;
        let mut response =
            pin!(pipeline::run(&self.client, transaction, &self.timer, &ignores_abort));
        poll_fn(|cx| {
            if !is_cancelled && reply.poll_reset(cx).is_ready() {
                is_cancelled = true;
                self.count_cancellation();
                if !ignores_abort.get() || self.has_too_many_streams() {
                    return Poll::Ready(None);
                }
            }
            let polled = response.as_mut().poll(cx);
            if awaits_continue
                && polled.is_pending()
                && body.state() == UploadState::WaitingForClient
            {
                awaits_continue = false;
                let mut interim = http::Response::new(());
                *interim.status_mut() = StatusCode::CONTINUE;
                // This fails only on a stream that has been reset.
                let _ = reply.send_informational(interim);
            }
            polled
        })
        .await
    }

    /// Returns whether all of the body was sent. If not, the stream has been reset.
    async fn send_body(
        &self,
        response: Response,
        stream: SendStream<Bytes>,
        transaction: &mut Transaction,
    ) -> bool {
        let read_timeout = response.read_timeout();
        let mut sender = Sender::new(response.body, stream);
        let mut last_progress = None;
        poll_fn(|cx| {
            let sent = sender.poll(cx);
            transaction.session.sent = sender.body_bytes_read;
            if let Poll::Ready(result) = sent {
                return Poll::Ready(result.inspect_err(TransferError::log_if_local).is_ok());
            }
            transaction.poll_alongside_response(cx);
            if sender.take_progress() {
                last_progress = None;
            }
            let config = &self.client.listener.get().config;
            let timeout = match read_timeout {
                _ if transaction.body.has_failed() => Duration::ZERO,
                _ if sender.is_blocked() => config.write_timeout(),
                _ => read_timeout.unwrap_or(config.idle_timeout()),
            };
            let since = *last_progress.get_or_insert_with(Instant::now);
            ready!(self.timer.poll(cx, transaction.body.last_progress(since) + timeout));
            sender.reset(Reason::CANCEL);
            Poll::Ready(false)
        })
        .await
    }

    /// Returns whether the client has more requests under way than it may have streams. That
    /// happens only if requests go on after they were cancelled.
    fn has_too_many_streams(&self) -> bool {
        self.streams.open.get() > self.client.listener.get().config.max_streams() as usize
    }

    fn count_cancellation(&self) {
        let (count, since) = self.streams.cancelled.get();
        let now = Instant::now();
        let is_in_window = now < since + CANCELLATION_WINDOW;
        self.streams.cancelled.set(if is_in_window { (count + 1, since) } else { (1, now) });
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.streams.open.update(|count| count - 1);
        if self.streams.open.get() == 0 {
            self.streams.last_ended.set(Instant::now());
            self.streams.connection.wake_by_ref();
        }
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
    if lines.get_all(Header::Cookie).nth(1).is_some() {
        let cookies: Vec<_> =
            lines.get_all(Header::Cookie).filter(|line| !line.is_empty()).collect();
        lines.set(Header::Cookie, cookies.join(&b"; "[..]));
    }
    RequestHead::new(method, Version::HTTP_2, authority, target.as_bytes(), lines)
}

fn send_head(
    Response { head, body, .. }: &Response,
    transaction: &mut Transaction,
    reply: &mut SendResponse<Bytes>,
) -> Result<SendStream<Bytes>, h2::Error> {
    let length = match head.status {
        StatusCode::NO_CONTENT => None,
        _ => head.headers.content_length().ok().flatten(),
    };
    let mut response = http::Response::new(());
    *response.status_mut() = head.status;
    *response.headers_mut() = http2::header_map(head.headers.iter(), length);
    if !head.headers.contains(Header::Date)
        && let Ok(date) = with_date(transaction.session.began, http::HeaderValue::from_bytes)
    {
        let _ = response.headers_mut().try_insert(header::DATE, date);
    }
    if transaction.session.logs.is_some() {
        transaction.session.request_mut().response_head_size = head.encoded_size();
    }
    reply.send_response(response, body.is_end())
}

/// The period over which cancelled requests are counted.
const CANCELLATION_WINDOW: Duration = Duration::from_secs(1);
