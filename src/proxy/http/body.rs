//! The bodies that stream through, in each direction. Neither holds more than the frame in hand.

use std::{
    cell::Cell,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
    time::Instant,
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use super::{
    client::{Client, Phase},
    headers,
    link::Link,
};

type Polled = Poll<Option<hyper::Result<Frame<Bytes>>>>;

/// A client's body on its way to an upstream.
#[derive(Default)]
pub struct RequestBody(Option<(Incoming, Rc<Upload>)>);

/// How far a request body has come.
pub struct Upload {
    pub last_progress: Cell<Instant>,
    pub state: Cell<UploadState>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UploadState {
    WaitingForUpstream,
    WaitingForClient,
    Done,
    Failed,
}

impl RequestBody {
    pub fn new(body: Incoming) -> Self {
        let upload = || Upload {
            last_progress: Cell::new(Instant::now()),
            state: Cell::new(UploadState::WaitingForUpstream),
        };
        Self((!body.is_end_stream()).then(|| (body, Rc::new(upload()))))
    }

    /// `None` if the request has no body.
    pub fn upload(&self) -> Option<Rc<Upload>> {
        self.0.as_ref().map(|(_, upload)| upload.clone())
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let Some((body, upload)) = &mut self.0 else { return Poll::Ready(None) };
        let mut polled = Pin::new(&mut *body).poll_frame(cx);
        if let Poll::Ready(Some(Ok(frame))) = &mut polled
            && let Some(trailers) = frame.trailers_mut()
        {
            headers::prepare_request_trailers(trailers);
        }
        let before = upload.state.replace(match &polled {
            Poll::Pending => UploadState::WaitingForClient,
            Poll::Ready(Some(Err(_))) => UploadState::Failed,
            Poll::Ready(Some(Ok(frame))) if frame.is_data() && !body.is_end_stream() => {
                UploadState::WaitingForUpstream
            }
            Poll::Ready(_) => UploadState::Done,
        });
        if polled.is_ready() || before != UploadState::WaitingForClient {
            upload.last_progress.set(Instant::now());
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

/// A body on its way to the client. When it is dropped, the exchange is over.
pub struct ResponseBody {
    source: Source,
    client: Rc<Client>,
}

pub enum Source {
    /// Our own words.
    Text(Option<Bytes>),
    /// With the link that has to be driven for it, unless another task does that.
    Upstream(Incoming, Option<Box<Link>>),
}

impl ResponseBody {
    pub fn new(source: Source, client: Rc<Client>) -> Self {
        client.enter(Phase::Responding);
        Self { source, client }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        match &mut self.source {
            Source::Text(text) => Poll::Ready(text.take().map(|text| Ok(Frame::data(text)))),
            Source::Upstream(body, link) => {
                if let Some(link) = link {
                    link.drive(cx);
                }
                Pin::new(body).poll_frame(cx)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Text(text) => text.is_none(),
            Source::Upstream(body, _) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Text(text) => SizeHint::with_exact(text.as_ref().map_or(0, Bytes::len) as u64),
            Source::Upstream(body, _) => body.size_hint(),
        }
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        if self.client.phase() == Phase::Responding {
            self.client.enter(Phase::Idle);
        }
        if let Source::Upstream(_, link) = &mut self.source
            && let Some(link) = link.take()
        {
            self.client.keep_alive.put(link);
        }
    }
}
