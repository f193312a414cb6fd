//! Feeds a body to a filter in pieces, and reads what comes out.

use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::StatusCode;

use crate::proxy::http::{Body, BodyStream, Frame, PolledFrame, Response};

/// What a filter has made of a body.
#[derive(Debug, Default)]
pub(super) struct Output {
    pub data: Vec<u8>,
    pub largest_frame: usize,
    pub has_failed: bool,
}

/// Returns a response whose `body` arrives in pieces of `piece_size` bytes.
pub(super) fn in_pieces(body: &[u8], piece_size: usize) -> Response {
    let pieces = Pieces { unread: Bytes::copy_from_slice(body), piece_size };
    Response { body: Body::stream(pieces), ..Response::local(StatusCode::OK, None, "") }
}

/// Reads a body up to its end or its first error.
pub(super) fn read(mut body: Body) -> Output {
    let mut output = Output::default();
    for _ in 0..MAX_POLLS {
        match body.poll_frame(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Some(Ok(Frame::Data(data)))) => {
                assert!(!data.is_empty());
                output.largest_frame = output.largest_frame.max(data.len());
                output.data.extend_from_slice(&data);
            }
            Poll::Ready(Some(Ok(Frame::Trailers(_)))) => panic!("the source has no trailers"),
            Poll::Ready(Some(Err(_))) => return Output { has_failed: true, ..output },
            Poll::Ready(None) => return output,
            // The filter has spent its budget. Outside a runtime, the next poll renews that.
            Poll::Pending => {}
        }
    }
    panic!("the body does not end");
}

/// This is far more than any input needs, even if it arrives one byte at a time.
const MAX_POLLS: usize = 10_000_000;

struct Pieces {
    unread: Bytes,
    piece_size: usize,
}

impl BodyStream for Pieces {
    fn poll_frame(&mut self, _: &mut Context<'_>) -> PolledFrame {
        if self.unread.is_empty() {
            return Poll::Ready(None);
        }
        let piece = self.unread.split_to(self.piece_size.min(self.unread.len()));
        Poll::Ready(Some(Ok(Frame::Data(piece))))
    }

    fn is_end(&self) -> bool {
        self.unread.is_empty()
    }
}
