//! A body on its way to the client. When it is dropped, the exchange is over.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, SizeHint};

use super::{Inflow, Polled, StreamError};
use crate::{
    proxy::http::{call::Phase, headers, link::Link, tally::Tally},
    upstream::Lease,
};

pub struct ResponseBody {
    source: Source,
    tally: Tally,
}

/// What a response's body comes from.
pub struct Source {
    pub inflow: Inflow,
    /// The link that has to be driven for it, unless another task does that.
    pub link: Option<Link>,
    pub lease: Option<Lease>,
}

impl Source {
    pub fn own(text: Option<Bytes>) -> Self {
        Self { inflow: Inflow::Text(text), link: None, lease: None }
    }
}

impl ResponseBody {
    pub fn new(source: Source, tally: Tally) -> Self {
        tally.call.enter(Phase::Responding);
        Self { source, tally }
    }

    pub fn is_ours(&self) -> bool {
        self.source.lease.is_none()
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = StreamError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if let Some(link) = &mut self.source.link {
            link.drive(cx);
        }
        let mut polled = Pin::new(&mut self.source.inflow).poll_frame(cx);
        if let Poll::Ready(Some(Ok(frame))) = &mut polled {
            self.tally.sent += frame.data_ref().map_or(0, Bytes::len) as u64;
            frame.trailers_mut().map(headers::prepare_response_trailers);
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.source.inflow.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.source.inflow.size_hint()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        if self.tally.call.phase() == Phase::Responding {
            self.tally.call.enter(Phase::Idle);
        }
        if let Some(link) = self.source.link.take() {
            link.release();
        }
    }
}
