//! `limit_rate`: lets a body pass no faster than a pacer allows.

use std::task::{Context, Poll, ready};

use bytes::Bytes;

use crate::{
    net::pace::Pacer,
    proxy::http::{
        body::{Body, BodyStream, Frame, PolledFrame},
        response::Response,
    },
};

pub fn apply(pacer: Option<Pacer>, response: &mut Response) {
    if let Some(pacer) = pacer.filter(|_| !response.body.is_end()) {
        let source = std::mem::take(&mut response.body);
        response.body = Body::stream(Paced { source, pacer, unsent: Bytes::new() });
    }
}

struct Paced {
    source: Body,
    pacer: Pacer,
    unsent: Bytes,
}

impl BodyStream for Paced {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        if self.unsent.is_empty() {
            match ready!(self.source.poll_frame(cx)) {
                Some(Ok(Frame::Data(data))) => self.unsent = data,
                other => return Poll::Ready(other),
            }
        }
        let Poll::Ready(allowed) = self.pacer.poll_allowance(cx, self.unsent.len()) else {
            self.source.read_ahead(cx);
            return Poll::Pending;
        };
        self.pacer.spend(allowed);
        Poll::Ready(Some(Ok(Frame::Data(self.unsent.split_to(allowed)))))
    }

    fn is_end(&self) -> bool {
        self.unsent.is_empty() && self.source.is_end()
    }

    fn read_ahead(&mut self, cx: &mut Context<'_>) {
        self.source.read_ahead(cx);
    }
}
