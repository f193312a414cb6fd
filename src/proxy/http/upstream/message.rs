//! What every upstream protocol is given to send, and what it gives back.

use std::{borrow::Cow, rc::Rc, sync::Arc};

use futures_util::future::LocalBoxFuture;
use http::Method;

use crate::{
    config::Cgi,
    net::channel::Channel,
    proxy::http::{
        body::{Body, RequestBody},
        error::TransferError,
        feedback::EarlyHints,
    },
    session::ErrorContext,
    wire::{
        cgi::Gateway,
        http::{Field, Header, Headers, Kinds, ListedNames, NameSet, ResponseHead},
        trace_context::SpanContext,
    },
};

/// A request as the upstream is to get it. The client's head is not copied: its headers are
/// filtered while they are encoded.
#[allow(clippy::struct_excessive_bools, reason = "each flag stands for one hop-by-hop header")]
pub struct UpstreamRequest<'a> {
    pub method: &'a Method,
    pub target: Cow<'a, [u8]>,
    pub client_headers: &'a Headers,
    /// The client's headers that the route's plan leaves out.
    pub dropped: &'a NameSet,
    /// The client's headers that are left out of this request only.
    pub also_dropped: Kinds,
    pub named_in_connection: ListedNames,
    pub added: Headers,
    pub body: RequestBody,
    /// The protocols to ask for in `Upgrade`.
    pub upgrade: Option<Vec<u8>>,
    pub accepts_trailers: bool,
    pub expects_continue: bool,
    /// Whether the connection is not to be reused after this request.
    pub closes_connection: bool,
    pub max_response_head_size: usize,
    pub early_hints: Option<EarlyHints<'a>>,
    /// Set if the upstream speaks FastCGI, uwsgi or SCGI.
    pub cgi: Option<Box<CgiRequest>>,
}

pub struct CgiRequest {
    pub gateway: Gateway,
    /// The encoded parameters, which take the place of an HTTP head.
    pub head: Vec<u8>,
    pub settings: Arc<Cgi>,
    /// For what the application writes to FastCGI's stderr.
    pub error_context: Rc<ErrorContext>,
}

pub struct UpstreamResponse {
    pub head: Box<ResponseHead>,
    pub body: Body,
    /// Sends the rest of the request's body, if the response has begun before that has ended.
    pub upload: Option<LocalBoxFuture<'static, ()>>,
    /// The connection itself, after `101 Switching Protocols`.
    pub upgraded: Option<Box<Channel>>,
}

/// Why no response came.
pub struct SendError {
    pub delivery: Delivery,
    pub cause: TransferError,
}

/// What is known of a request that got no response.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// It was never written, or the upstream says that it has not processed it.
    Unprocessed,
    /// The connection ended without a response.
    ConnectionLost,
    /// The upstream reset the request, or sent an invalid response.
    Failed,
}

impl UpstreamRequest<'_> {
    /// Returns the end-to-end headers. A `Host` that a rule has set comes first.
    #[inline]
    pub fn fields(&self) -> impl Iterator<Item = Field<'_>> {
        let kept = self.client_headers.iter().filter(|&field| self.keeps(field));
        let host = self.added.iter().filter(|field| field.is(Header::Host));
        host.chain(kept).chain(self.added.iter().filter(|field| !field.is(Header::Host)))
    }

    /// Returns each line of `header` that the upstream gets.
    pub fn get_all(&self, header: Header) -> impl Iterator<Item = &[u8]> {
        let may_have = self.client_headers.contains(header) || self.added.contains(header);
        let fields = may_have.then(|| self.fields()).into_iter().flatten();
        fields.filter(move |field| field.is(header)).map(Field::value)
    }

    pub fn has_host(&self) -> bool {
        self.added.contains(Header::Host)
            || (self.client_headers.contains(Header::Host) && !self.dropped.contains(Header::Host))
    }

    /// Returns the `Content-Length` to send. A request without a body has one only if the client
    /// sent an empty one.
    pub fn content_length(&self) -> Option<u64> {
        if !self.body.is_empty() {
            return self.body.length();
        }
        if self.client_headers.contains(Header::TransferEncoding) {
            return Some(0);
        }
        self.client_headers.content_length().ok()?.filter(|&length| length == 0)
    }

    /// Returns a copy whose `traceparent` names the span `attempt` in place of the span `request`.
    /// Returns `None` if a rule has removed or replaced that header, or the head is encoded already.
    #[cold]
    pub fn with_parent_span(
        &self,
        request: SpanContext,
        attempt: SpanContext,
    ) -> Option<Box<Self>> {
        let is_unchanged =
            self.get_all(Header::Traceparent).map(SpanContext::parse).eq([Some(request)]);
        if !is_unchanged || self.cgi.is_some() {
            return None;
        }
        let mut added = self.added.clone();
        added.set(Header::Traceparent, attempt.to_string());
        Some(Box::new(Self {
            target: self.target.clone(),
            also_dropped: self.also_dropped.with(Header::Traceparent.kind()),
            named_in_connection: self.named_in_connection.clone(),
            added,
            body: self.body.clone(),
            upgrade: self.upgrade.clone(),
            cgi: None,
            ..*self
        }))
    }

    /// Returns the size that the head has in HTTP/1.1, without its hop-by-hop headers.
    pub fn encoded_size(&self) -> usize {
        let line = self.method.as_str().len() + self.target.len() + "  HTTP/1.1\r\n\r\n".len();
        line + self.fields().map(Field::encoded_size).sum::<usize>()
    }

    #[inline]
    fn keeps(&self, field: Field<'_>) -> bool {
        !self.dropped.contains(field)
            && !self.also_dropped.contains(field.kind())
            && !self.named_in_connection.contains(field)
    }
}

impl Delivery {
    pub fn with_cause(self, cause: impl Into<TransferError>) -> SendError {
        SendError { delivery: self, cause: cause.into() }
    }
}
