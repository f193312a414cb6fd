//! A response on its way from a handler, through the filters, to the client.

use std::{
    future::poll_fn,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;

use super::{body::Body, codings};
use crate::{
    net::channel::Channel,
    runtime::yield_to_event_loop,
    upstream::ActiveGuard,
    wire::http::{Header, Headers, ResponseHead},
};

pub struct Response {
    /// Its `Content-Length` is the length of the body, and it has none if that is unknown.
    pub head: Box<ResponseHead>,
    pub body: Body,
    /// `None` if evenkeel has made the response itself.
    pub upstream: Option<FromUpstream>,
}

/// What only an upstream's response has.
#[derive(Default)]
pub struct FromUpstream {
    /// The longest pause in the body, if the route sets one.
    pub read_timeout: Option<Duration>,
    /// What `X-Accel-Buffering` asks for.
    pub wants_buffering: Option<bool>,
    /// Whether the connection has carried a Negotiate or NTLM login, which closing it would lose.
    pub holds_login: bool,
    /// Whether the request's conditions and ranges have yet to be applied to this response.
    pub is_whole: bool,
    /// Whether the body comes from a cache or a buffer already, so that no upstream waits for it.
    pub is_buffered: bool,
    /// The `Set-Cookie` of `sticky`. It is kept apart, because no cache may store it.
    pub sticky_cookie: Option<Box<[u8]>>,
    /// Set after `101 Switching Protocols`.
    pub tunnel: Option<Box<Tunnel>>,
}

/// The upstream's side of an upgraded connection.
pub struct Tunnel {
    pub upstream: Channel,
    pub idle_timeout: Duration,
    pub _active_guard: ActiveGuard,
}

impl Response {
    /// Returns a response of evenkeel's own, with all of its body at hand.
    pub fn local(status: StatusCode, content_type: Option<&[u8]>, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        let mut headers = Headers::with_capacity(4, 128);
        if let Some(content_type) = content_type {
            headers.append(Header::ContentType, content_type);
        }
        headers.set_content_length(body.len() as u64);
        Self { head: ResponseHead::new(status, headers), body: Body::Bytes(body), upstream: None }
    }

    pub fn is_local(&self) -> bool {
        self.upstream.is_none()
    }

    /// Removes the headers that no longer hold once a filter has changed the text of the body.
    pub fn mark_as_rewritten(&mut self, keeps_validators: bool) {
        let headers = &mut self.head.headers;
        codings::mark_as_changed(headers);
        if !keeps_validators {
            headers.remove(Header::LastModified);
            headers.remove(Header::Etag);
        }
    }

    /// Reads and drops the body, so that its connection can be used again.
    pub async fn read_to_end(mut self) {
        let timeout = self.read_timeout().unwrap_or(DISCARD_TIMEOUT);
        loop {
            let frame = tokio::time::timeout(timeout, poll_fn(|cx| self.body.poll_frame(cx)));
            let Ok(Some(Ok(_))) = frame.await else { return };
            yield_to_event_loop().await;
        }
    }

    pub fn read_timeout(&self) -> Option<Duration> {
        self.upstream.as_ref()?.read_timeout
    }

    /// Drops the body. The upstream's connection is kept if the body is short and has arrived. On a
    /// connection with a login, the body is waited for, because the login's next step needs that
    /// very connection.
    pub async fn discard_body(&mut self) {
        let mut body = std::mem::take(&mut self.body);
        let mut frames = 0..MAX_DISCARDED_FRAMES;
        let mut poll_end = |cx: &mut Context<'_>| loop {
            match body.poll_frame(cx) {
                Poll::Ready(Some(Ok(_))) if frames.next().is_some() => {}
                polled => return polled.map(drop),
            }
        };
        if self.upstream.as_ref().is_some_and(|upstream| upstream.holds_login) {
            let _ = Box::pin(tokio::time::timeout(DISCARD_TIMEOUT, poll_fn(poll_end))).await;
        } else {
            let _ = poll_end(&mut Context::from_waker(Waker::noop()));
        }
    }
}

/// The page that comes with a challenge is short, and follows its head at once.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_DISCARDED_FRAMES: usize = 64;
