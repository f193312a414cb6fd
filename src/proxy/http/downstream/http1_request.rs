//! Serves one request of an HTTP/1 client: runs the pipeline, and writes the response.

use std::{
    cell::RefCell,
    future::poll_fn,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use http::{Method, Version};
use tokio::io::AsyncWrite;

use crate::{
    limits::Permit,
    net::stream::PeerState,
    proxy::http::{
        body::{Body, BodyStream, PolledFrame, RequestBody, UploadState},
        client::Client,
        error::Failure,
        feedback::Feedback,
        pipeline,
        response::{Response, Tunnel},
        transaction::Transaction,
        transport::{
            http1_reader::{BodyReader, Reader},
            http1_writer::Writer,
        },
    },
    runtime::{Timer, yield_to_ready_tasks},
    wire::http::{
        Framing, Header, ListedNames, ParseError, RequestHead, ResponseHead,
        encode::{Case, HeadWriter},
        with_date,
    },
};

/// What becomes of the connection after a request.
pub enum AfterResponse {
    KeepAlive,
    Close,
    /// It is closed, but the client may still be sending.
    Linger,
    /// It is reset, because the response was cut short.
    Reset,
    /// It becomes a tunnel, which holds the request's permits.
    Upgrade(Box<Tunnel>, Vec<Permit>),
}

pub async fn serve(
    head: RequestHead,
    reader: &Rc<RefCell<Reader>>,
    client: &Rc<Client>,
    timer: &Timer,
) -> AfterResponse {
    let body = request_body(&head, reader);
    let mut watcher = ClientWatcher::new(reader, &head);
    let mut transaction = Transaction::new(client, head, body);
    let response = {
        let body = transaction.body.clone();
        let feedback = Feedback::default();
        let mut response = pin!(pipeline::run(client, &mut transaction, timer, &feedback));
        poll_fn(|cx| {
            let polled = response.as_mut().poll(cx);
            feedback.send_early_hints(|hints| watcher.add_early_hints(hints, client));
            if polled.is_pending()
                && watcher.poll_client_left(cx, &body).is_ready()
                && !feedback.ignores_client_abort.get()
            {
                return Poll::Ready(None);
            }
            polled
        })
        .await
    };
    let Some(mut response) = response else {
        watcher.resets_on_drop = false;
        return AfterResponse::Close;
    };

    let read_timeout = response.read_timeout();
    let mut after = decide_keep_alive(&mut response, &mut transaction, client);
    let mut writer = encode(response, &mut transaction, &mut after, client, &watcher);
    // A body that is at hand is taken now, which ends the transaction and frees its limits.
    poll_fn(|cx| Poll::Ready(writer.poll_gather(cx).is_ready())).await;
    record_progress(&writer, &mut transaction);
    yield_to_ready_tasks().await;
    let mut last_progress = None;
    let is_sent = poll_fn(|cx| {
        let sent = writer.poll(cx, |writer, cx| {
            record_progress(writer, &mut transaction);
            writer.poll_write(cx, &mut reader.borrow_mut().channel)
        });
        if let Poll::Ready(result) = sent {
            return Poll::Ready(
                result.inspect_err(|error| error.log_if_local(&transaction.session)).is_ok(),
            );
        }
        transaction.poll_alongside_response(cx);
        if transaction.body.has_failed() && !writer.is_body_consumed() {
            return Poll::Ready(false);
        }
        let Some(timeout) = watcher.stall_timeout(cx, client, read_timeout) else {
            return Poll::Ready(false);
        };
        if writer.take_progress() {
            last_progress = None;
        }
        let since = transaction.body.last_progress(*last_progress.get_or_insert_with(Instant::now));
        timer.poll(cx, since + timeout).map(|()| false)
    });
    if !is_sent.await {
        return AfterResponse::Reset;
    }
    watcher.resets_on_drop = false;
    if transaction.upload.is_some() {
        Box::pin(finish_upload(&mut transaction, &after, reader, client, timer)).await;
    }
    match after {
        AfterResponse::KeepAlive | AfterResponse::Close
            if transaction.body.state() != UploadState::Received =>
        {
            AfterResponse::Linger
        }
        AfterResponse::Close if !reader.borrow().input().is_empty() => AfterResponse::Linger,
        after => after,
    }
}

fn request_body(
    head: &RequestHead,
    reader: &Rc<RefCell<Reader>>,
) -> Result<RequestBody, ParseError> {
    let framing = head.framing()?;
    let length = if let Framing::Length(length) = framing { Some(length) } else { None };
    if length == Some(0) {
        return Ok(RequestBody::default());
    }
    let mut body = BodyReader::new(framing, &mut reader.borrow_mut());
    let whole = length.and_then(|_| body.take_whole());
    let stream = || Body::stream(ClientBody { body, reader: reader.clone() });
    Ok(RequestBody::new(whole.map_or_else(stream, Body::Bytes), length))
}

struct ClientBody {
    body: BodyReader,
    reader: Rc<RefCell<Reader>>,
}

impl BodyStream for ClientBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        self.body.poll_frame(cx, &mut self.reader.borrow_mut())
    }

    fn is_end(&self) -> bool {
        self.body.is_end()
    }
}

fn decide_keep_alive(
    response: &mut Response,
    transaction: &mut Transaction,
    client: &Client,
) -> AfterResponse {
    if let Some(tunnel) = response.upstream.as_mut().and_then(|upstream| upstream.tunnel.take()) {
        return AfterResponse::Upgrade(tunnel, std::mem::take(&mut transaction.grants.permits));
    }
    // Only an upstream that has accepted the request gets the rest of its body.
    let abandons_body = transaction.body.state() != UploadState::Received
        && (transaction.upload.is_none() || !response.head.status.is_success());
    if abandons_body || transaction.framing_error.is_some() {
        AfterResponse::Linger
    } else if !transaction.session.request().head.keeps_alive()
        || client.rejection.is_some()
        || client.should_close(&client.listener.get().config)
    {
        AfterResponse::Close
    } else {
        AfterResponse::KeepAlive
    }
}

/// Returns the writer for a response. If the body is close-delimited, this sets `after` to `Close`.
fn encode(
    Response { head, body, .. }: Response,
    transaction: &mut Transaction,
    after: &mut AfterResponse,
    client: &Client,
    watcher: &ClientWatcher<'_>,
) -> Writer {
    let request = &transaction.session.request().head;
    let case = Case::preserved_if(client.listener.get().config.preserves_header_case());
    let length = head.headers.content_length().ok().flatten().map(Framing::Length);
    let (announced, framing) = match length {
        _ if matches!(head.status.as_u16(), ..200 | 204) => (None, Framing::Length(0)),
        _ if head.has_no_content() || request.method == Method::HEAD => {
            (length, Framing::Length(0))
        }
        Some(length) if transaction.trailers.is_none() => (Some(length), length),
        _ if request.version == Version::HTTP_11 => (Some(Framing::Chunked), Framing::Chunked),
        _ => (None, Framing::UntilClose),
    };
    if framing == Framing::UntilClose && matches!(after, AfterResponse::KeepAlive) {
        *after = AfterResponse::Close;
    }
    let connection: Option<&[u8]> = match after {
        AfterResponse::KeepAlive if request.version == Version::HTTP_10 => Some(b"keep-alive"),
        AfterResponse::KeepAlive | AfterResponse::Upgrade(..) => None,
        _ => Some(b"close"),
    };
    let mut output = Writer::head_buffer(head.size.max(USUAL_HEAD_SIZE), &body);
    output.extend_from_slice(&watcher.unsent_interim);
    if request.version != Version::HTTP_09 {
        encode_head(&head, announced, connection, case, transaction.session.began, &mut output);
    }
    let sends_trailers =
        framing == Framing::Chunked && request.headers.has_token(Header::Te, b"trailers");
    transaction.session.request_mut().response_head_size =
        output.len() - watcher.unsent_interim.len();
    if watcher.first_byte == FirstByte::Sent {
        output.remove(0);
    }
    let mut writer = Writer::new(output, body, framing, case);
    if sends_trailers {
        writer.trailers = ListedNames::in_trailer(&head.headers);
    }
    if let Some(added) = &transaction.trailers {
        writer.trailers.extend(added.names());
    }
    writer.sends_files = client.connection.tls.is_none();
    writer
}

fn encode_head(
    head: &ResponseHead,
    framing: Option<Framing>,
    connection: Option<&[u8]>,
    case: Case,
    now: Instant,
    output: &mut Vec<u8>,
) {
    let mut writer = HeadWriter::response(output, case, head);
    writer.fields(head.headers.iter(), framing);
    if let Some(option) = connection {
        writer.header(Header::Connection, option);
    }
    if !head.headers.contains(Header::Date) {
        with_date(now, |date| writer.header(Header::Date, date));
    }
    writer.finish();
}

/// Returns the whole response to a head that could not be read.
pub fn encode_refusal(failure: &Failure) -> Vec<u8> {
    let text = failure.summary() + "\n";
    let framing = Some(Framing::Length(text.len() as u64));
    let head = Response::local(failure.status(), Some(b"text/plain"), text.clone()).head;
    let mut output = Vec::new();
    encode_head(&head, framing, Some(b"close"), Case::Lower, Instant::now(), &mut output);
    output.extend_from_slice(text.as_bytes());
    output
}

fn record_progress(writer: &Writer, transaction: &mut Transaction) {
    transaction.session.sent = writer.body_bytes_read;
    if writer.has_failed() {
        transaction.report();
    } else if writer.is_body_consumed() {
        transaction.finish();
    }
}

/// Lets an upload outlast its response, unless the upstream has refused it.
async fn finish_upload(
    transaction: &mut Transaction,
    after: &AfterResponse,
    reader: &RefCell<Reader>,
    client: &Client,
    timer: &Timer,
) {
    match after {
        AfterResponse::KeepAlive => {}
        // The client may need the close to see where the response ends.
        AfterResponse::Close => {
            let shut = |cx: &mut Context<'_>| {
                Poll::Ready(Pin::new(&mut reader.borrow_mut().channel).poll_shutdown(cx).is_ready())
            };
            poll_fn(shut).await;
        }
        _ => return,
    }
    transaction.finish_upload(client, timer).await;
}

/// Watches the client's socket while a request is under way.
struct ClientWatcher<'a> {
    reader: &'a RefCell<Reader>,
    awaits_continue: bool,
    /// The part of the interim responses that has not been written yet.
    unsent_interim: Vec<u8>,
    first_byte: FirstByte,
    /// Without a length, only a reset tells a cut response from a whole one. So the connection is
    /// reset unless the response is complete, even during a shutdown.
    resets_on_drop: bool,
}

/// Whether the first byte of the response has been sent ahead of the rest.
#[derive(Clone, Copy, PartialEq, Eq)]
enum FirstByte {
    NotSent,
    Sent,
    /// An HTTP/0.9 response has no status line, so it may begin with any byte.
    Unpredictable,
}

impl<'a> ClientWatcher<'a> {
    fn new(reader: &'a RefCell<Reader>, head: &RequestHead) -> Self {
        Self {
            reader,
            awaits_continue: head.expects_continue(),
            unsent_interim: Vec::new(),
            first_byte: if head.version == Version::HTTP_09 {
                FirstByte::Unpredictable
            } else {
                FirstByte::NotSent
            },
            resets_on_drop: true,
        }
    }

    /// Watches the client until there is a response, and sends `100 Continue` once its body is
    /// wanted. Returns `Ready` if it has left.
    ///
    /// A client that has closed its connection looks just like one that has only stopped sending
    /// and still waits. So it is sent the first byte of its response early, which is always the `H`
    /// of `HTTP`. One that has left answers with a reset, and one that has only half-closed sees a
    /// normal response.
    fn poll_client_left(&mut self, cx: &mut Context<'_>, body: &RequestBody) -> Poll<()> {
        if self.awaits_continue && body.state() == UploadState::WaitingForClient {
            self.awaits_continue = false;
            self.add_interim(CONTINUE);
        }
        let channel = &mut self.reader.borrow_mut().channel;
        let state = channel.stream().poll_peer_state(cx);
        let output: &[u8] = match state {
            PeerState::Failed => return Poll::Ready(()),
            _ if !self.unsent_interim.is_empty() => &self.unsent_interim,
            PeerState::Eof if self.first_byte == FirstByte::NotSent => b"H",
            _ => return Poll::Pending,
        };
        let Ok(length) = ready!(Pin::new(&mut *channel).poll_write(cx, output)) else {
            return Poll::Ready(());
        };
        if self.unsent_interim.is_empty() {
            self.first_byte = FirstByte::Sent;
        } else {
            self.unsent_interim.drain(..length);
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn add_early_hints(&mut self, hints: &ResponseHead, client: &Client) {
        let case = Case::preserved_if(client.listener.get().config.preserves_header_case());
        let mut encoded = Vec::new();
        let mut writer = HeadWriter::response(&mut encoded, case, hints);
        writer.fields(hints.headers.iter(), None);
        writer.finish();
        self.add_interim(&encoded);
    }

    /// Queues an interim response. If a first byte has been sent early, it was this response's.
    fn add_interim(&mut self, response: &[u8]) {
        self.unsent_interim.extend(&response[usize::from(self.first_byte == FirstByte::Sent)..]);
        self.first_byte = FirstByte::NotSent;
    }

    /// Returns how long the response may stand still, or `None` if the client has left.
    fn stall_timeout(
        &mut self,
        cx: &mut Context<'_>,
        client: &Client,
        read_timeout: Option<Duration>,
    ) -> Option<Duration> {
        let config = &client.listener.get().config;
        let mut reader = self.reader.borrow_mut();
        let stream = reader.channel.stream();
        let read_timeout = read_timeout.unwrap_or(config.idle_timeout());
        match stream.poll_peer_state(cx) {
            PeerState::Failed => None,
            _ if stream.is_blocked() => Some(config.write_timeout()),
            PeerState::Eof if self.first_byte != FirstByte::Sent => {
                Some(read_timeout.min(AFTER_EOF_TIMEOUT))
            }
            PeerState::Eof | PeerState::Connected => Some(read_timeout),
        }
    }
}

impl Drop for ClientWatcher<'_> {
    fn drop(&mut self) {
        if self.resets_on_drop
            && let Ok(mut reader) = self.reader.try_borrow_mut()
        {
            reader.channel.stream().reset_on_close();
        }
    }
}

const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

/// Enough for the head of a file or of an error.
const USUAL_HEAD_SIZE: usize = 192;

/// How long a response may stall if its client stops sending in the middle of it. Nearly always
/// that client has left, but nothing can be sent to find out.
const AFTER_EOF_TIMEOUT: Duration = Duration::from_secs(3);
