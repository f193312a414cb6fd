//! A body on its way to the client. When it is dropped, the exchange is over.

use std::{
    pin::Pin,
    rc::Rc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body::{Body, SizeHint};

use super::{Inflow, Polled, StreamError};
use crate::{
    proxy::http::{
        call::{Call, Phase},
        headers,
        link::Link,
    },
    upstream::Lease,
};

pub struct ResponseBody {
    source: Inflow,
    /// The link that has to be driven for it, unless another task does that.
    link: Option<Link>,
    lease: Option<Lease>,
    call: Rc<Call>,
}

impl ResponseBody {
    pub fn own(text: Option<Bytes>, call: &Rc<Call>) -> Self {
        call.enter(Phase::Responding);
        Self { source: Inflow::Text(text), link: None, lease: None, call: call.clone() }
    }

    pub fn relayed(source: Inflow, link: Option<Link>, lease: Lease, call: &Rc<Call>) -> Self {
        call.enter(Phase::Responding);
        Self { source, link, lease: Some(lease), call: call.clone() }
    }

    pub fn is_ours(&self) -> bool {
        self.lease.is_none()
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = StreamError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if let Some(link) = &mut self.link {
            link.drive(cx);
        }
        let mut polled = Pin::new(&mut self.source).poll_frame(cx);
        if let Poll::Ready(Some(Ok(frame))) = &mut polled
            && let Some(trailers) = frame.trailers_mut()
        {
            headers::prepare_response_trailers(trailers);
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.source.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.source.size_hint()
    }
}

impl Drop for ResponseBody {
    fn drop(&mut self) {
        if self.call.phase() == Phase::Responding {
            self.call.enter(Phase::Idle);
        }
        if let Some(link) = self.link.take() {
            link.release();
        }
    }
}
