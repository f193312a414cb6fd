//! A connection to an upstream in hyper's hands, for any exchange at all.

use std::{
    cell::Cell,
    future::poll_fn,
    io::{self, IoSlice},
    pin::{Pin, pin},
    rc::Rc,
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll, Waker},
};

use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{CONNECTION, UPGRADE},
};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{
    net::channel::Channel,
    proxy::http::{
        body::{Inflow, Recording, RequestBody, StreamError},
        headers,
        link::{Fate, SendError},
    },
    wire::http1::{Case, LONGEST_RESPONSE_HEAD, Then},
};

pub struct General {
    sender: http1::SendRequest<RequestBody>,
    /// `None` once it has ended.
    open: Option<Open>,
    output: Rc<Cell<Output>>,
    /// Whether an end may be the start of a tunnel, and then what is left for that.
    upgrading: bool,
    upgraded: Option<Channel>,
}

type Open = http1::Connection<TokioIo<Socket>, RequestBody>;

impl General {
    pub async fn new(channel: Channel, case: Case) -> Result<Box<Self>, SendError> {
        let output = Rc::new(Cell::new(Output::Flushed));
        let (sender, open) = http1::Builder::new()
            .max_header_size(LONGEST_RESPONSE_HEAD)
            .max_buf_size(MAX_BUFFER)
            .preserve_header_case(case == Case::Kept)
            .title_case_headers(case == Case::Kept)
            .handshake(TokioIo::new(Socket { channel, output: output.clone() }))
            .await
            .map_err(|error| SendError { fate: Fate::Lost, cause: StreamError::Http1(error) })?;
        Ok(Box::new(Self { sender, open: Some(open), output, upgrading: false, upgraded: None }))
    }

    /// Reads the response to a request that has been written already. hyper reads none that it has not asked for, so it
    /// gets a stand-in to send, which goes nowhere.
    pub async fn take_over(
        channel: Channel,
        case: Case,
        method: &Method,
        then: Then,
    ) -> Result<(Box<Self>, Response<Inflow>), SendError> {
        let mut stand_in = Request::new(Recording::default().play());
        stand_in.method_mut().clone_from(method);
        if then == Then::Close {
            stand_in.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let mut general = Self::new(channel, case).await?;
        general.output.set(Output::Muted);
        let response = general.send(stand_in).await?;
        Ok((general, response))
    }

    pub async fn send(
        &mut self,
        mut request: Request<RequestBody>,
    ) -> Result<Response<Inflow>, SendError> {
        self.upgrading = request.headers().contains_key(UPGRADE);
        if headers::expects_continue(request.headers())
            && let Some(released) = request.body_mut().hold()
        {
            hyper::ext::on_informational(&mut request, move |interim| {
                released.fetch_or(interim.status() == StatusCode::CONTINUE, Relaxed);
            });
        }
        let mut response = pin!(self.sender.try_send_request(request));
        let response = poll_fn(|cx| {
            // The first turn only gets rid of the stand-in.
            if self.output.get() == Output::Muted {
                self.drive(cx);
            }
            self.drive(cx);
            response.as_mut().poll(cx)
        });
        response.await.map(|response| response.map(Inflow::Http1)).map_err(|error| {
            let fate = match error.message() {
                Some(_) => Fate::Unseen,
                None if error.error().is_parse() => Fate::Mishandled,
                None => Fate::Lost,
            };
            SendError { fate, cause: StreamError::Http1(error.into_error()) }
        })
    }

    /// Errors reach whoever waits for the response or its body, once the connection is dropped.
    pub fn drive(&mut self, cx: &mut Context<'_>) {
        if let Some(ended) = self.open.take_if(|open| Pin::new(open).poll(cx).is_ready()) {
            self.upgraded = self.upgrading.then(|| into_channel(ended));
        }
    }

    /// Ready once the connection is free for another request, or has ended.
    pub fn poll_settled(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.drive(cx);
        self.sender.poll_ready(cx).map(drop)
    }

    pub fn has_unwritten(&self) -> bool {
        self.output.get() == Output::Unflushed
    }

    pub fn is_free(&mut self) -> bool {
        self.sender.is_ready() || (self.is_open() && self.sender.is_ready())
    }

    pub fn is_open(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.open.is_some()
    }

    /// `None` unless all that hyper has had to write is written.
    pub fn give_back(&mut self) -> Option<Channel> {
        self.open.take_if(|_| self.output.get() == Output::Flushed).map(into_channel)
    }

    pub fn into_tunnel(self) -> Option<Channel> {
        let mut channel = self.upgraded.or(self.open.map(into_channel))?;
        channel.stream().report_write_errors();
        Some(channel)
    }
}

fn into_channel(connection: Open) -> Channel {
    let parts = connection.into_parts();
    let mut channel = parts.io.into_inner().channel;
    channel.unread(&parts.read_buf);
    channel
}

/// The channel as hyper sees it.
struct Socket {
    channel: Channel,
    output: Rc<Cell<Output>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Output {
    /// The next write is a stand-in, and nothing is to be read before it.
    Muted,
    Unflushed,
    Flushed,
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.output.get() == Output::Muted {
            Poll::Pending
        } else {
            Pin::new(&mut self.channel).poll_read(cx, buffer)
        }
    }
}

impl AsyncWrite for Socket {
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
        match self.output.replace(Output::Unflushed) {
            Output::Muted => Poll::Ready(Ok(parts.iter().map(|part| part.len()).sum())),
            _ => Pin::new(&mut self.channel).poll_write_vectored(cx, parts),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.channel).poll_flush(cx);
        if flushed.is_ready() && self.output.get() == Output::Unflushed {
            self.output.set(Output::Flushed);
        }
        flushed
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.channel).poll_shutdown(cx)
    }
}

/// One HTTP/2 client that does not read can have this much waiting on each of its streams, twice over.
const MAX_BUFFER: usize = 128 << 10;
