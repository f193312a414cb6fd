//! One HTTP/1.1 connection to an upstream.
//!
//! It has no task of its own. Whoever waits for something from it drives it, which saves two task
//! switches on every request.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    rc::Weak,
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll, Waker},
};

use http::{Request, Response, StatusCode, header::UPGRADE};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;

use super::{Destination, Fate, KeepAlive, SendError};
use crate::{
    net::channel::Channel,
    proxy::http::{
        body::{Inflow, RequestBody, StreamError},
        headers,
    },
};

pub struct Connection {
    pub destination: Destination,
    home: Weak<KeepAlive>,
    sender: http1::SendRequest<RequestBody>,
    /// `None` once it has ended.
    open: Option<Open>,
    /// Whether an end may be the start of a tunnel, and then what is left for that.
    upgrading: bool,
    upgraded: Option<Channel>,
}

type Open = http1::Connection<TokioIo<Channel>, RequestBody>;

impl Connection {
    pub async fn new(
        mut channel: Channel,
        destination: Destination,
        home: Weak<KeepAlive>,
    ) -> hyper::Result<Box<Self>> {
        channel.stream().hear_out();
        let (sender, open) = http1::Builder::new()
            .max_header_size(headers::MAX_RESPONSE_HEAD as usize)
            .max_buf_size(MAX_BUFFER)
            .preserve_header_case(destination.preserve_case)
            .title_case_headers(destination.preserve_case)
            .handshake(TokioIo::new(channel))
            .await?;
        Ok(Box::new(Self {
            destination,
            home,
            sender,
            open: Some(open),
            upgrading: false,
            upgraded: None,
        }))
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

    pub fn into_channel(self) -> Option<Channel> {
        self.upgraded.or(self.open.map(into_channel))
    }

    /// It goes home if the last exchange is over in both directions, and it is still open.
    pub fn release(mut self: Box<Self>) {
        if !self.sender.is_ready() {
            self.drive(&mut Context::from_waker(Waker::noop()));
        }
        if let Some(home) = self.home.upgrade().filter(|_| self.sender.is_ready()) {
            home.put(self);
        }
    }

    /// Notices an upstream that has hung up on an idle connection.
    pub fn is_open(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.open.is_some()
    }
}

fn into_channel(connection: Open) -> Channel {
    let parts = connection.into_parts();
    let mut channel = parts.io.into_inner();
    channel.unread(&parts.read_buf);
    channel.stream().report_write_errors();
    channel
}

/// One HTTP/2 client that does not read can have this much waiting on each of its streams, twice over.
const MAX_BUFFER: usize = 128 << 10;
