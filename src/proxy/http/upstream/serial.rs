//! A connection to an upstream that carries one request at a time: in HTTP/1.1, FastCGI, uwsgi or
//! SCGI.
//!
//! It has no task of its own. The client's task drives it, which saves two task switches on every
//! request.

use std::{
    cell::RefCell,
    future::poll_fn,
    rc::{Rc, Weak},
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::StatusCode;

use super::{
    destination::Destination,
    fastcgi,
    limits::{KeepAliveLimits, Usage},
    login::Identity,
    message::{Delivery, SendError, UpstreamRequest, UpstreamResponse},
    upload::Upload,
};
use crate::{
    net::{channel::Channel, descriptors},
    proxy::http::{
        body::{Body, BodyStream, PolledFrame},
        error::TransferError,
        transport::http1_reader::{BodyReader, Parse, Reader},
    },
    runtime::{self, yield_to_ready_tasks},
    upstream::Member,
    wire::{
        cgi::Gateway,
        http::{Framing, ParseError, ResponseHead, encode::Case, parse},
    },
};

pub struct Connection {
    pub destination: Destination,
    pub owner: Weak<dyn Owner>,
    pub limits: KeepAliveLimits,
    pub usage: Usage,
    /// The number of its socket's descriptor.
    pub descriptor: u64,
    reader: Reader,
    /// Whether both sides are willing to keep the connection after the current exchange.
    keeps_alive: bool,
    is_request_sent: bool,
    is_response_read: bool,
}

/// Takes a connection back when it is free for another request.
pub trait Owner {
    fn put(&self, connection: Box<Connection>);
}

/// A connection that a response's body and the rest of an upload use at the same time.
type SharedConnection = Rc<RefCell<Box<Connection>>>;

impl Connection {
    pub fn new(
        mut channel: Channel,
        destination: Destination,
        limits: KeepAliveLimits,
        owner: Weak<dyn Owner>,
    ) -> Self {
        channel.stream().ignore_write_errors();
        Self {
            destination,
            owner,
            limits,
            usage: Usage::new(Instant::now()),
            descriptor: descriptors::number(&*channel.stream()),
            reader: Reader::new(channel),
            keeps_alive: false,
            is_request_sent: false,
            is_response_read: false,
        }
    }

    /// Returns whether an idle connection is still open, and has received nothing.
    pub fn is_open(&mut self) -> bool {
        self.reader.poll_fill(&mut Context::from_waker(Waker::noop())).is_pending()
    }

    pub async fn send(
        mut self: Box<Self>,
        request: &UpstreamRequest<'_>,
        member: &Member,
        case: Case,
    ) -> Result<UpstreamResponse, SendError> {
        let is_reused = self.is_response_read;
        self.usage.count_request();
        self.is_request_sent = false;
        self.is_response_read = false;
        let mut records = None;
        let mut upload = if let Some(cgi) = &request.cgi {
            self.keeps_alive = cgi.gateway == Gateway::Fastcgi { keeps_connection: true };
            if matches!(cgi.gateway, Gateway::Fastcgi { .. }) {
                let reader = fastcgi::ResponseReader::new(cgi, &member.upstream);
                records = Some(Box::new(reader));
            }
            Upload::cgi(cgi, &request.body)
        } else {
            self.keeps_alive =
                !request.closes_connection || self.destination.identity == Identity::LoggedIn;
            Upload::http1(request, member, self.keeps_alive, case)
        };
        yield_to_ready_tasks().await;
        // Whatever has arrived on an idle connection is no response to this request.
        let mut may_have_input = match poll_fn(|cx| Poll::Ready(self.reader.poll_fill(cx))).await {
            Poll::Pending => false,
            Poll::Ready(Ok(1..)) if !is_reused => true,
            Poll::Ready(Ok(_)) => {
                return Err(Delivery::Unprocessed.with_cause(TransferError::Closed));
            }
            Poll::Ready(Err(error)) => return Err(Delivery::Unprocessed.with_cause(error)),
        };
        let head = poll_fn(|cx| {
            self.poll_upload(cx, &mut upload)?;
            // The read above has just asked for a wake-up.
            if !std::mem::replace(&mut may_have_input, true) {
                return Poll::Pending;
            }
            match (&mut records, &request.cgi) {
                (None, None) => self.poll_head(cx, &mut upload, request, parse_http),
                (None, Some(_)) => self.poll_head(cx, &mut upload, request, parse_cgi),
                (Some(records), _) => {
                    records.poll_head(cx, &mut self.reader, request.max_response_head_size)
                }
            }
        })
        .await;
        let head = head.map_err(|cause| match cause {
            TransferError::Http1(_) | TransferError::Fastcgi(_) => {
                Delivery::Failed.with_cause(cause)
            }
            TransferError::Refused => Delivery::Unprocessed.with_cause(cause),
            _ => Delivery::ConnectionLost.with_cause(cause),
        })?;
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            return Box::pin(self.upgrade(head, upload)).await;
        }
        let framing =
            head.framing(request.method).map_err(|error| Delivery::Failed.with_cause(error))?;
        if let Some(mut records) = records {
            records.begin_body(framing);
            if self.keeps_alive {
                records.wait_for_end_of_request();
            }
            return Ok(self.into_response(head, ResponseReader::Fastcgi(records), upload));
        }
        self.usage.read_hint(&head.headers);
        self.keeps_alive &= head.keeps_alive()
            && match framing {
                Framing::UntilClose => false,
                Framing::Length(0) => !head.may_have_stray_body(),
                Framing::Length(_) | Framing::Chunked => true,
            };
        let reader = BodyReader::new(framing, &mut self.reader);
        Ok(self.into_response(head, ResponseReader::Http(reader), upload))
    }

    /// Writes as much of the request as can be written now.
    fn poll_upload(
        &mut self,
        cx: &mut Context<'_>,
        upload: &mut Upload,
    ) -> Result<(), TransferError> {
        if !self.is_request_sent {
            self.is_request_sent = upload.poll(cx, &mut self.reader.channel)?.is_ready();
        }
        Ok(())
    }

    /// Waits for the head of the final response, and handles the interim ones.
    #[inline]
    fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
        upload: &mut Upload,
        request: &UpstreamRequest<'_>,
        parse: Parse<Box<ResponseHead>>,
    ) -> Poll<Result<Box<ResponseHead>, TransferError>> {
        loop {
            let head = ready!(self.reader.poll_head(cx, request.max_response_head_size, parse))?;
            match head.status.as_u16() {
                100 => {
                    upload.continue_timer = None;
                    self.poll_upload(cx, upload)?;
                }
                103 if let Some(hints) = request.early_hints => hints.pass_on(&head.headers),
                102..200 => {}
                _ => return Poll::Ready(Ok(head)),
            }
        }
    }

    /// Completes the request's body, which precedes the new protocol, and gives up the connection.
    async fn upgrade(
        mut self: Box<Self>,
        head: Box<ResponseHead>,
        mut upload: Upload,
    ) -> Result<UpstreamResponse, SendError> {
        upload.continue_timer = None;
        let sent = poll_fn(|cx| upload.poll(cx, &mut self.reader.channel)).await;
        sent.map_err(|cause| Delivery::ConnectionLost.with_cause(cause))?;
        let mut channel = Box::new(self.reader.into_channel());
        channel.stream().report_write_errors();
        Ok(UpstreamResponse { head, body: Body::default(), upload: None, upgraded: Some(channel) })
    }

    fn into_response(
        mut self: Box<Self>,
        head: Box<ResponseHead>,
        mut reader: ResponseReader,
        upload: Upload,
    ) -> UpstreamResponse {
        // An error before `100 Continue` refuses the body. After a success, it may still be wanted.
        let is_refused = upload.continue_timer.is_some() && !head.status.is_success();
        let is_uploading = !self.is_request_sent && !is_refused;
        let whole = reader.take_whole();
        self.is_response_read = whole.is_some();
        let mut response =
            UpstreamResponse { head, body: Body::default(), upload: None, upgraded: None };
        if !is_uploading && let Some(whole) = whole {
            self.release();
            response.body = Body::Bytes(whole);
            return response;
        }
        let connection = Rc::new(RefCell::new(self));
        if is_uploading {
            response.upload = Some(Box::pin(finish_upload(upload, connection.clone())));
        }
        let stream = || Body::stream(ResponseBody(Some((reader, connection))));
        response.body = whole.map_or_else(stream, Body::Bytes);
        response
    }

    /// Returns the connection to its owner if the exchange has ended properly in both directions,
    /// and closes it otherwise.
    fn release(self: Box<Self>) {
        let is_free =
            self.is_request_sent && self.is_response_read && self.reader.input().is_empty();
        if is_free
            && self.keeps_alive
            && let Some(owner) = self.owner.upgrade()
        {
            owner.put(self);
        }
    }
}

/// Releases the connection, unless the other direction still uses it.
fn release_shared(connection: SharedConnection) {
    if let Some(connection) = Rc::into_inner(connection) {
        connection.into_inner().release();
    }
}

async fn finish_upload(mut upload: Upload, connection: SharedConnection) {
    let sent = poll_fn(|cx| upload.poll(cx, &mut connection.borrow_mut().reader.channel)).await;
    connection.borrow_mut().is_request_sent = sent.is_ok();
    release_shared(connection);
}

fn parse_http(input: &[u8]) -> ParsedHead {
    Ok(parse::response(input)?.map(|head| (head.size, Box::new(head))))
}

fn parse_cgi(input: &[u8]) -> ParsedHead {
    Ok(parse::cgi_response(input)?.map(|head| (head.size, Box::new(head))))
}

type ParsedHead = Result<Option<(usize, Box<ResponseHead>)>, ParseError>;

enum ResponseReader {
    /// uwsgi and SCGI send a body as HTTP/1.0 does.
    Http(BodyReader),
    Fastcgi(Box<fastcgi::ResponseReader>),
}

impl ResponseReader {
    fn take_whole(&mut self) -> Option<Bytes> {
        match self {
            Self::Http(reader) => reader.take_whole(),
            Self::Fastcgi(records) => records.take_whole(),
        }
    }
}

/// It holds `None` once the response has been read.
struct ResponseBody(Option<(ResponseReader, SharedConnection)>);

impl BodyStream for ResponseBody {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        let Some((reader, connection)) = &mut self.0 else { return Poll::Ready(None) };
        let mut connection = connection.borrow_mut();
        let (polled, is_end) = match reader {
            ResponseReader::Http(body) => {
                (body.poll_frame(cx, &mut connection.reader), body.is_end())
            }
            ResponseReader::Fastcgi(records) => {
                (records.poll_frame(cx, &mut connection.reader), records.is_end())
            }
        };
        connection.is_response_read = is_end;
        drop(connection);
        if let Some((_, connection)) = self.0.take_if(|_| is_end) {
            release_shared(connection);
        }
        polled
    }

    fn is_end(&self) -> bool {
        self.0.is_none()
    }
}

impl Drop for ResponseBody {
    /// A FastCGI application may go on after its response. Waiting for its end gets its last
    /// messages into the log, and keeps the connection.
    fn drop(&mut self) {
        let Some((ResponseReader::Fastcgi(mut records), connection)) = self.0.take() else {
            return;
        };
        if !records.is_body_complete() {
            return;
        }
        runtime::spawn(async move {
            let end = poll_fn(|cx| records.poll_end(cx, &mut connection.borrow_mut().reader));
            let has_ended = matches!(tokio::time::timeout(END_WAIT, end).await, Ok(Ok(())));
            connection.borrow_mut().is_response_read = has_ended;
            release_shared(connection);
        });
    }
}

/// The end of a FastCGI request nearly always follows its body at once.
const END_WAIT: Duration = Duration::from_secs(2);
