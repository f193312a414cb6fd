//! Relays a WebSocket between a client's HTTP/2 stream and an upstream's connection.

use std::{
    cell::RefCell,
    io,
    mem::MaybeUninit,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::{Buf, Bytes};
use h2::{Reason, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::streams::Stream;
use crate::{
    net::channel::Channel,
    proxy::{
        http::{
            body::{Body, BodyStream, Frame, PolledFrame},
            error::TransferError,
            response::Tunnel,
            transport::http2::Sender,
        },
        tunnel,
    },
};

/// Relays until both directions have ended, one has failed, or the tunnel has been idle too long.
pub async fn run(stream: &Stream, from_client: Body, to_client: SendStream<Bytes>, tunnel: Tunnel) {
    let upstream = Rc::new(RefCell::new(tunnel.upstream));
    let mut download = Sender::new(Body::stream(FromUpstream(upstream.clone())), to_client);
    let mut upload =
        Upload { body: from_client, unsent: Bytes::new(), has_ended: false, has_progressed: false };
    let (mut is_downloading, mut is_uploading) = (true, true);
    let mut last_progress = Instant::now();
    let drain = &stream.client.worker.drain;
    let mut poll_relay = |cx: &mut Context<'_>| -> Poll<Result<(), TransferError>> {
        is_uploading = is_uploading && upload.poll(cx, &mut upstream.borrow_mut())?.is_pending();
        is_downloading = is_downloading && download.poll(cx)?.is_pending();
        if !is_uploading && !is_downloading {
            return Poll::Ready(Ok(()));
        }
        if download.take_progress() | std::mem::take(&mut upload.has_progressed) {
            last_progress = Instant::now();
        }
        let idle_deadline = last_progress + tunnel.idle_timeout;
        let has_backlog = download.is_blocked() || !upload.unsent.is_empty();
        let deadline = match tunnel::drain_deadline(drain, last_progress) {
            Some(drain_deadline) if !has_backlog => drain_deadline.min(idle_deadline),
            _ => idle_deadline,
        };
        stream.timer.poll(cx, deadline).map(|()| Err(TransferError::TimedOut))
    };
    if drain.drive(&mut poll_relay).await.is_err() {
        // RFC 8441, section 5, makes this the equivalent of a TCP reset.
        download.reset(Reason::CANCEL);
    }
}

/// The direction from the client to the upstream.
struct Upload {
    body: Body,
    unsent: Bytes,
    /// Whether the client has ended its side of the stream.
    has_ended: bool,
    has_progressed: bool,
}

impl Upload {
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        upstream: &mut Channel,
    ) -> Poll<Result<(), TransferError>> {
        let mut upstream = Pin::new(upstream);
        while !self.has_ended {
            while !self.unsent.is_empty() {
                match ready!(upstream.as_mut().poll_write(cx, &self.unsent))? {
                    0 => return Poll::Ready(Err(io::Error::from(io::ErrorKind::WriteZero).into())),
                    length => self.unsent.advance(length),
                }
                self.has_progressed = true;
            }
            ready!(upstream.as_mut().poll_flush(cx))?;
            match ready!(self.body.poll_frame(cx)).transpose()? {
                Some(Frame::Data(data)) => self.unsent = data,
                Some(Frame::Trailers(_)) | None => self.has_ended = true,
            }
        }
        Poll::Ready(Ok(ready!(upstream.poll_shutdown(cx))?))
    }
}

/// What the upstream sends, as the body of the response.
struct FromUpstream(Rc<RefCell<Channel>>);

impl BodyStream for FromUpstream {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        // An idle tunnel holds no buffer this way.
        let mut space = [MaybeUninit::uninit(); FRAME_SIZE];
        let mut buffer = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut *self.0.borrow_mut()).poll_read(cx, &mut buffer))?;
        Poll::Ready(match buffer.filled() {
            [] => None,
            data => Some(Ok(Frame::Data(Bytes::copy_from_slice(data)))),
        })
    }

    fn is_end(&self) -> bool {
        false
    }
}

/// The largest frame that every HTTP/2 client accepts.
const FRAME_SIZE: usize = 16 << 10;
