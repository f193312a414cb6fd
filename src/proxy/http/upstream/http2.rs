//! HTTP/2 connections to an upstream, which the requests of all a worker's clients share.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::{Pin, pin},
    rc::{Rc, Weak},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use bytes::Bytes;
use h2::{
    Reason,
    client::{ResponseFuture, SendRequest},
};
use http::{
    HeaderValue, Request, StatusCode, Uri, Version, header,
    uri::{Authority, PathAndQuery, Scheme},
};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use tokio::sync::{Mutex, OwnedMutexGuard, oneshot};

use super::{
    limits::{KeepAliveLimits, Usage},
    liveness::Liveness,
    message::{Delivery, SendError, UpstreamRequest, UpstreamResponse},
};
use crate::{
    net::{channel::Channel, descriptors, dial::DialError},
    observe::warn_throttled,
    proxy::http::{
        body::{Body, BodyStream, PolledFrame},
        error::TransferError,
        feedback::EarlyHints,
        transport::http2::{self, SEND_BUFFER, STREAM_WINDOW, Sender},
    },
    runtime,
    upstream::Member,
    wire::http::{Header, Headers, ParseError, ResponseHead},
};

/// The connections to one destination. There is a second only when the first has all its streams.
#[derive(Default)]
pub struct Connections {
    open: RefCell<Vec<Rc<Connection>>>,
    /// The latest handshake. Each request that waits for it holds it.
    handshake: RefCell<Weak<Handshake>>,
    /// How many streams the latest connection allowed.
    stream_limit: Cell<Option<usize>>,
    /// The pool's limits, as of the latest request.
    limits: Cell<KeepAliveLimits>,
}

/// A connection that is being opened for as many requests as it is expected to have streams for. A
/// larger burst has several of these under way at once.
#[derive(Default)]
struct Handshake {
    /// The first request dials, and is sent at once. The others wait for the upstream's settings,
    /// which say how many streams it takes. If the connection fails first, the next request dials.
    turn: Arc<Mutex<()>>,
    is_done: Cell<bool>,
}

struct Connection {
    sender: SendRequest<Bytes>,
    is_secure: bool,
    /// The number of its socket's descriptor.
    descriptor: u64,
    usage: RefCell<Usage>,
    liveness: Rc<Liveness>,
    /// Tells the connection's task when it is dropped.
    _wanted: oneshot::Sender<()>,
}

impl Connections {
    pub fn is_empty(&self) -> bool {
        self.open.borrow().is_empty()
    }

    /// Returns a stream on a connection that has room for one.
    pub fn take(&self, limits: KeepAliveLimits) -> Option<Stream> {
        self.limits.set(limits);
        let now = Instant::now();
        let mut open = self.open.borrow_mut();
        open.retain(|connection| connection.is_usable(limits, now));
        if let Some(limit) = open.last().and_then(|latest| latest.announced_stream_limit()) {
            self.stream_limit.set(Some(limit.max(1)));
        }
        let has_room =
            |connection: &&Rc<Connection>| streams_on(connection) < connection.stream_limit();
        open.iter().find(has_room).map(Stream::on)
    }

    /// Returns `None` if the handshake that the request has waited for succeeded, but left no
    /// stream for it.
    pub async fn take_or_open(
        &self,
        limits: KeepAliveLimits,
        dial: impl Future<Output = Result<Channel, DialError>>,
    ) -> Result<Option<Stream>, DialError> {
        let handshake = self.join_handshake(limits);
        let turn = handshake.turn.clone().lock_owned().await;
        if let Some(stream) = self.take(limits) {
            return Ok(Some(stream));
        }
        if handshake.is_done.get() {
            return Ok(None);
        }
        let connection = Connection::new(dial.await?, limits.max_head_size, handshake, turn)
            .await
            .map_err(|error| DialError::Http2(error.to_string()))?;
        self.open.borrow_mut().push(connection.clone());
        Ok(Some(Stream::on(&connection)))
    }

    fn join_handshake(&self, limits: KeepAliveLimits) -> Rc<Handshake> {
        let room = self.stream_limit.get().unwrap_or(USUAL_STREAMS).min(limits.max_requests());
        let mut latest = self.handshake.borrow_mut();
        if latest.strong_count() < room
            && let Some(handshake) = latest.upgrade()
            && !handshake.is_done.get()
        {
            return handshake;
        }
        let handshake = Rc::default();
        *latest = Rc::downgrade(&handshake);
        handshake
    }

    /// Drops the connections that can take no more streams, and the idle ones whose descriptor's
    /// number is `descriptor_limit` or more. Each closes when its last stream ends.
    pub fn sweep(&self, now: Instant, descriptor_limit: u64) {
        self.open.borrow_mut().retain(|connection| {
            let frees_descriptor =
                streams_on(connection) == 0 && connection.descriptor >= descriptor_limit;
            !frees_descriptor && connection.is_usable(self.limits.get(), now)
        });
    }
}

/// Counts the references to a connection, except that of the list.
fn streams_on(connection: &Rc<Connection>) -> usize {
    Rc::strong_count(connection) - 1
}

impl Connection {
    /// Sends the connection preface. The connection keeps the `turn` of its `handshake` until the
    /// upstream's settings have arrived.
    async fn new(
        mut channel: Channel,
        max_head_size: usize,
        handshake: Rc<Handshake>,
        turn: OwnedMutexGuard<()>,
    ) -> Result<Rc<Self>, h2::Error> {
        channel.stream().ignore_write_errors();
        let is_secure = channel.is_tls();
        let descriptor = descriptors::number(&*channel.stream());
        let (sender, mut connection) = h2::client::Builder::new()
            .enable_push(false)
            .initial_max_send_streams(NOT_ANNOUNCED)
            .max_header_list_size(u32::try_from(max_head_size).unwrap_or(u32::MAX))
            .initial_window_size(STREAM_WINDOW)
            // Room for every stream, so that a client which reads slowly holds up no other.
            .initial_connection_window_size(1 << 30)
            .max_send_buffer_size(SEND_BUFFER)
            .handshake(channel)
            .await?;
        let pings = connection.ping_pong().ok_or(Reason::INTERNAL_ERROR)?;
        let liveness = Rc::new(Liveness::default());
        let mut waiting = Some((handshake, turn, liveness.clone()));
        let connection = poll_fn(move |cx| {
            let ended = Pin::new(&mut connection).poll(cx);
            let has_settings =
                |_: &mut _| connection.max_concurrent_send_streams() != NOT_ANNOUNCED;
            if let Some((handshake, _turn, liveness)) = waiting.take_if(has_settings) {
                liveness.has_settings.set(true);
                handshake.is_done.set(true);
            }
            ended
        });
        let (wanted, unwanted) = oneshot::channel();
        let watched = liveness.clone();
        runtime::spawn(async move {
            // Errors reach the streams. Once it has no streams, the connection sends a GOAWAY by
            // itself.
            let close_timeout = async {
                let _ = unwanted.await;
                tokio::time::sleep(CLOSE_TIMEOUT).await;
            };
            tokio::select! {
                _ = connection => {}
                () = close_timeout => {}
                () = watched.watch(pings) => {
                    warn_throttled!("closed an HTTP/2 connection to an upstream that did not answer a PING");
                }
            }
        });
        Ok(Rc::new(Self {
            sender,
            is_secure,
            descriptor,
            usage: Usage::new(Instant::now()).into(),
            liveness,
            _wanted: wanted,
        }))
    }

    fn stream_limit(&self) -> usize {
        self.announced_stream_limit().unwrap_or(1)
    }

    /// Returns `None` until the upstream's settings have arrived.
    fn announced_stream_limit(&self) -> Option<usize> {
        match self.sender.current_max_send_streams() {
            NOT_ANNOUNCED => None,
            limit => Some(limit.min(MAX_STREAMS)),
        }
    }

    /// A GOAWAY fails only the streams that the upstream has not processed (RFC 9113, section 8.7).
    fn send_error(&self, error: h2::Error) -> SendError {
        let is_refused = error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM);
        if error.is_io() {
            Delivery::ConnectionLost.with_cause(error)
        } else if is_refused && error.is_remote() {
            Delivery::Unprocessed.with_cause(error)
        } else if error.is_go_away() && !self.liveness.has_settings.get() {
            // The upstream's first bytes were not its settings, so it cannot have read the request.
            Delivery::Unprocessed.with_cause(TransferError::NotHttp2(error))
        } else {
            Delivery::Failed.with_cause(error)
        }
    }

    /// Returns `false` after an error or a GOAWAY, and beyond the pool's limits.
    fn is_usable(self: &Rc<Self>, limits: KeepAliveLimits, now: Instant) -> bool {
        let usage = self.usage.borrow();
        // An upstream that allows no streams keeps no idle connection. Otherwise each request would
        // leave one behind.
        let has_expired = streams_on(self) == 0
            && (now >= limits.idle_deadline(&usage) || self.stream_limit() == 0);
        !has_expired
            && !limits.is_expired(&usage, now)
            && !self.liveness.is_retired()
            && matches!(
                self.sender.clone().poll_ready(&mut Context::from_waker(Waker::noop())),
                Poll::Ready(Ok(()))
            )
    }
}

/// The right to open one stream. It counts against its connection until it is dropped.
pub struct Stream {
    connection: Rc<Connection>,
}

impl Stream {
    fn on(connection: &Rc<Connection>) -> Self {
        connection.usage.borrow_mut().count_request();
        Self { connection: connection.clone() }
    }

    pub fn liveness(&self) -> Rc<Liveness> {
        self.connection.liveness.clone()
    }

    pub async fn send(
        self,
        request: &UpstreamRequest<'_>,
        member: &Member,
    ) -> Result<UpstreamResponse, SendError> {
        let head = request_head(request, member, self.connection.is_secure)
            .ok_or_else(|| Delivery::Failed.with_cause(ParseError::StartLineTooLong))?;
        let body = request.body.read();
        let sent = self.connection.sender.clone().send_request(head, body.is_end());
        let (response, stream) = sent.map_err(|error| Delivery::Unprocessed.with_cause(error))?;
        self.connection.liveness.note_request();
        let mut upload = (!body.is_end()).then(|| Sender::new(body, stream));

        let mut response = pin!(response);
        let response = poll_fn(|cx| {
            upload.take_if(|upload| upload.poll(cx).is_ready());
            if let Some(hints) = request.early_hints {
                pass_on_early_hints(cx, &mut response, hints);
            }
            response.as_mut().poll(cx)
        });
        let (parts, body) =
            response.await.map_err(|error| self.connection.send_error(error))?.into_parts();
        self.connection.liveness.note_response();
        let mut headers = Headers::default();
        http2::append_headers(&parts.headers, &mut headers);
        let mut head = ResponseHead::new(parts.status, headers);
        head.size = head.encoded_size();
        head.headers.content_length().map_err(|error| Delivery::Failed.with_cause(error))?;

        let stream = Rc::new(self);
        let upload = upload.map(|mut upload| {
            let stream = stream.clone();
            Box::pin(async move {
                let _ = poll_fn(|cx| upload.poll(cx)).await;
                drop(stream);
            }) as _
        });
        let body = Body::stream(ResponseBody { body: http2::receive(body), _stream: stream });
        Ok(UpstreamResponse { head, body, upload, upgraded: None })
    }
}

/// Returns `None` if the target is too long for the `http` crate.
fn request_head(
    request: &UpstreamRequest<'_>,
    member: &Member,
    is_secure: bool,
) -> Option<Request<()>> {
    // HTTP/1 clients may send bytes that the `http` crate cannot represent.
    const ODD_BYTES: &AsciiSet = &CONTROLS.add(b'"').add(b'<').add(b'>').add(b'`').add(b'#');
    let target = PathAndQuery::try_from(&request.target[..])
        .or_else(|_| percent_encode(&request.target, ODD_BYTES).to_string().try_into());
    let host = request.get_all(Header::Host).next().and_then(|host| Authority::try_from(host).ok());
    let uri = Uri::builder()
        .scheme(if is_secure { Scheme::HTTPS } else { Scheme::HTTP })
        .authority(host.or_else(|| member.authority().parse().ok())?)
        .path_and_query(target.ok()?);
    let mut head = Request::builder()
        .version(Version::HTTP_2)
        .method(request.method)
        .uri(uri.build().ok()?)
        .body(())
        .ok()?;
    let fields = request.fields().filter(|field| !field.is(Header::Host));
    *head.headers_mut() = http2::header_map(fields, request.content_length());
    if request.accepts_trailers {
        head.headers_mut().try_insert(header::TE, HeaderValue::from_static("trailers")).ok()?;
    }
    Some(head)
}

fn pass_on_early_hints(cx: &mut Context<'_>, response: &mut ResponseFuture, hints: EarlyHints<'_>) {
    // An error is left to the response itself, which reports it too.
    while let Poll::Ready(Some(Ok(interim))) = response.poll_informational(cx) {
        if interim.status() == StatusCode::EARLY_HINTS {
            let mut headers = Headers::default();
            http2::append_headers(interim.headers(), &mut headers);
            hints.pass_on(&headers);
        }
    }
}

/// Keeps the stream counted while its body is read.
struct ResponseBody {
    body: Body,
    _stream: Rc<Stream>,
}

impl BodyStream for ResponseBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        self.body.poll_frame(cx)
    }

    fn is_end(&self) -> bool {
        self.body.is_end()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.connection.usage.borrow_mut().last_used = Instant::now();
    }
}

/// An upstream is expected to allow this many streams until it has said otherwise (RFC 9113,
/// section 6.5.2).
const USUAL_STREAMS: usize = 100;

/// The stream limit that h2 reports until the upstream's settings arrive. No settings can give this
/// value: they have 32 bits, and h2 takes `usize::MAX` if they set no limit.
const NOT_ANNOUNCED: usize = usize::MAX - 1;

/// The most streams on one connection. All their windows fit into the connection's window.
const MAX_STREAMS: usize = 1024;

/// How long a connection that is no longer wanted gets to write what it has left.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
