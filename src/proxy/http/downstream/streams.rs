//! The life of a request on a stream, which is the same in HTTP/2 and HTTP/3: cancellation,
//! `100 Continue`, the timeouts of the response, and the rest of the upload.

use std::{
    cell::Cell,
    future::poll_fn,
    pin::pin,
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use http::StatusCode;

use crate::{
    config,
    proxy::http::{
        body::UploadState,
        client::{Client, LINGER},
        error::TransferError,
        feedback::Feedback,
        pipeline,
        response::Response,
        transaction::Transaction,
    },
    runtime::Timer,
    wire::http::{Header, Headers, ResponseHead},
};

/// What the streams of a connection share with it.
pub struct Streams {
    /// Each stream has its own timeouts. The last to end wakes the connection, which then starts
    /// its idle timeout.
    open: Cell<usize>,
    connection: Waker,
    last_ended: Cell<Instant>,
    /// How many requests were cancelled before their response, since the given time.
    cancelled: Cell<(u32, Instant)>,
}

/// One request's stream. It counts as open until it is dropped.
pub struct Stream {
    pub client: Rc<Client>,
    pub timer: Timer,
    streams: Rc<Streams>,
}

/// The sending half of a stream, before there is a response.
pub trait Reply {
    /// Returns `Ready` once the client has cancelled the request, or the connection has ended.
    fn poll_cancelled(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    /// Sends a 1xx response.
    fn send_interim(&mut self, head: &ResponseHead);
}

/// Sends the body of a response on a stream.
pub trait BodySender {
    /// Sends until the body has ended. After an error, the stream has been reset.
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransferError>>;

    /// Returns how many bytes of data have been taken from the body.
    fn body_bytes_read(&self) -> u64;

    /// Returns whether it waits for the client, and not for the body.
    fn is_blocked(&self) -> bool;

    /// Returns whether anything has moved since the last call.
    fn take_progress(&mut self) -> bool;

    /// Resets the stream.
    fn cancel(&mut self);
}

impl Streams {
    /// `connection` wakes the task that accepts the streams.
    pub fn new(connection: Waker) -> Rc<Self> {
        Rc::new(Self {
            open: Cell::new(0),
            connection,
            last_ended: Cell::new(Instant::now()),
            cancelled: Cell::new((0, Instant::now())),
        })
    }

    pub fn is_busy(&self) -> bool {
        self.open.get() > 0
    }

    pub fn last_ended(&self) -> Instant {
        self.last_ended.get()
    }

    /// Returns whether the client cancels requests too fast, and if so starts a new count. A
    /// cancelled request has cost an upstream something, but no longer counts as a stream.
    pub fn take_excess_cancellations(&self, config: &config::Listener) -> bool {
        let is_excessive = self.cancelled.get().0 > 4 * config.max_streams() + 100;
        if is_excessive {
            self.cancelled.set((0, Instant::now()));
        }
        is_excessive
    }
}

impl Stream {
    pub fn open(client: &Rc<Client>, streams: &Rc<Streams>) -> Self {
        streams.open.update(|count| count + 1);
        Self { client: client.clone(), streams: streams.clone(), timer: Timer::default() }
    }

    /// Returns `None` if the client cancels first, or a rule says to give no response.
    pub async fn run_pipeline(
        &self,
        transaction: &mut Transaction,
        reply: &mut impl Reply,
    ) -> Option<Response> {
        let mut awaits_continue = transaction.session.request().head.expects_continue();
        let body = transaction.body.clone();
        let feedback = Feedback::default();
        let mut is_cancelled = false;
        let mut response = pin!(pipeline::run(&self.client, transaction, &self.timer, &feedback));
        poll_fn(|cx| {
            if !is_cancelled && reply.poll_cancelled(cx).is_ready() {
                is_cancelled = true;
                self.count_cancellation();
                if !feedback.ignores_client_abort.get() || self.has_too_many_streams() {
                    return Poll::Ready(None);
                }
            }
            let polled = response.as_mut().poll(cx);
            feedback.send_early_hints(|hints| reply.send_interim(hints));
            if awaits_continue
                && polled.is_pending()
                && body.state() == UploadState::WaitingForClient
            {
                awaits_continue = false;
                reply.send_interim(&ResponseHead::new(StatusCode::CONTINUE, Headers::default()));
            }
            polled
        })
        .await
    }

    /// Returns whether all of the body was sent. If not, the stream has been reset.
    pub async fn send_body(
        &self,
        sender: &mut impl BodySender,
        read_timeout: Option<Duration>,
        transaction: &mut Transaction,
    ) -> bool {
        let mut last_progress = None;
        poll_fn(|cx| {
            let sent = sender.poll_send(cx);
            transaction.session.sent = sender.body_bytes_read();
            if let Poll::Ready(result) = sent {
                return Poll::Ready(
                    result.inspect_err(|error| error.log_if_local(&transaction.session)).is_ok(),
                );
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
            sender.cancel();
            Poll::Ready(false)
        })
        .await
    }

    /// Ends a request whose response has been sent.
    pub async fn finish(&self, transaction: &mut Transaction) {
        transaction.finish();
        if transaction.upload.is_some() {
            Box::pin(transaction.finish_upload(&self.client, &self.timer)).await;
        }
        // Dropping an upload resets its stream, and some clients then drop the response too.
        if !transaction.body.is_empty() {
            let _ = Box::pin(tokio::time::timeout(LINGER, transaction.body.discard())).await;
        }
    }

    /// Returns whether the client has more requests under way than it may have streams. That
    /// happens only if requests go on after they were cancelled.
    fn has_too_many_streams(&self) -> bool {
        self.streams.open.get() > self.client.listener.get().config.max_streams() as usize
    }

    pub fn count_cancellation(&self) {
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

/// Joins a request's cookies into one line (RFC 9113, section 8.2.3, and RFC 9114, section 4.2.1).
#[inline]
pub fn join_cookies(lines: &mut Headers) {
    if lines.get_all(Header::Cookie).nth(1).is_some() {
        let cookies: Vec<_> =
            lines.get_all(Header::Cookie).filter(|line| !line.is_empty()).collect();
        let is_never_indexed =
            lines.iter().any(|line| line.is_never_indexed() && line.is(Header::Cookie));
        lines.set(Header::Cookie, cookies.join(&b"; "[..]));
        if is_never_indexed {
            lines.mark_last_never_indexed();
        }
    }
}

/// Returns the `Content-Length` that a response is sent with.
#[inline]
pub fn stated_length(head: &ResponseHead) -> Option<u64> {
    match head.status {
        StatusCode::NO_CONTENT => None,
        _ => head.headers.content_length().ok().flatten(),
    }
}

/// The period over which cancelled requests are counted.
const CANCELLATION_WINDOW: Duration = Duration::from_secs(1);
