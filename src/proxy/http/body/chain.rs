//! Several bodies, one after the other.

use std::{
    collections::VecDeque,
    task::{Context, Poll, ready},
};

use super::stream::{Body, BodyStream, FileRange, Frame, PolledFrame};

pub struct Chain(pub VecDeque<Body>);

impl BodyStream for Chain {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        while let Some(body) = self.0.front_mut() {
            match ready!(body.poll_frame(cx)) {
                None | Some(Ok(Frame::Trailers(_))) => self.0.pop_front(),
                frame => return Poll::Ready(frame),
            };
        }
        Poll::Ready(None)
    }

    fn is_end(&self) -> bool {
        self.0.iter().all(Body::is_end)
    }

    fn take_file_range(&mut self) -> Option<FileRange> {
        self.0.front_mut()?.take_file_range()
    }
}
