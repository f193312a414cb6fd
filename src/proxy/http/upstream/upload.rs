//! Encodes and writes a request on a serial connection.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use tokio::time::Sleep;

use super::{
    fastcgi,
    message::{CgiRequest, UpstreamRequest},
};
use crate::{
    net::channel::Channel,
    proxy::http::{body::RequestBody, error::TransferError, transport::http1_writer::Writer},
    upstream::Member,
    wire::{
        cgi::Gateway,
        http::{
            Framing, Header, ListedNames,
            encode::{Case, HeadWriter},
        },
    },
};

/// A request that is being written.
pub struct Upload {
    writer: Writer,
    /// Set while the body is held back until `100 Continue`. Not every server sends that.
    pub continue_timer: Option<Pin<Box<Sleep>>>,
}

impl Upload {
    pub fn http1(
        request: &UpstreamRequest<'_>,
        member: &Member,
        keeps_alive: bool,
        case: Case,
    ) -> Self {
        let body = request.body.read();
        let framing = match request.content_length() {
            Some(length) => Some(Framing::Length(length)),
            None => (!request.body.is_empty()).then_some(Framing::Chunked),
        };
        let size = request.client_headers.stored_size() + request.added.stored_size();
        let mut output = Writer::head_buffer(size, &body);
        let mut head = HeadWriter::request(&mut output, case, request.method, &request.target);
        if !request.has_host() {
            head.header(Header::Host, member.authority().as_bytes());
        }
        head.fields(request.fields(), framing);
        if request.expects_continue {
            head.header(Header::Expect, b"100-continue");
        }
        if let Some(protocols) = &request.upgrade {
            head.header(Header::Upgrade, protocols);
            head.header(Header::Connection, b"Upgrade");
        } else if request.accepts_trailers {
            head.header(Header::Te, b"trailers");
            head.header(Header::Connection, if keeps_alive { b"te" } else { b"te, close" });
        } else if !keeps_alive {
            head.header(Header::Connection, b"close");
        }
        head.finish();

        let mut writer = Writer::new(output, body, framing.unwrap_or(Framing::Length(0)), case);
        if framing == Some(Framing::Chunked) {
            writer.trailers = ListedNames::in_trailer(request.client_headers);
        }
        let waits = request.expects_continue && request.body.is_unread();
        let continue_timer = waits.then(|| Box::pin(tokio::time::sleep(CONTINUE_WAIT)));
        Self { writer, continue_timer }
    }

    pub fn cgi(request: &CgiRequest, body: &RequestBody) -> Self {
        let mut head = request.head.clone();
        let (body, framing) = match request.gateway {
            // The records are the framing.
            Gateway::Fastcgi { .. } => {
                (fastcgi::stdin(body.read(), &mut head), Framing::UntilClose)
            }
            _ => (body.read(), Framing::Length(body.length().unwrap_or(0))),
        };
        Self { writer: Writer::new(head, body, framing, Case::Lower), continue_timer: None }
    }

    pub fn poll(
        &mut self,
        cx: &mut Context<'_>,
        channel: &mut Channel,
    ) -> Poll<Result<(), TransferError>> {
        self.continue_timer.take_if(|timer| timer.as_mut().poll(cx).is_ready());
        self.writer.is_paused = self.continue_timer.is_some();
        self.writer.poll(cx, |writer, cx| writer.poll_write(cx, channel))
    }
}

/// This is well below the second that curl waits before it sends its body unasked.
const CONTINUE_WAIT: Duration = Duration::from_millis(250);
