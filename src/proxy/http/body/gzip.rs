//! Compresses a body as it streams. Whenever its source pauses, all that has come so far goes out.

use std::{
    io::Write,
    task::{Context, Poll},
};

use flate2::{Compression, write::GzEncoder};
use http::HeaderMap;
use http_body::Frame;

use super::Polled;

pub struct Gzip {
    encoder: GzEncoder<Vec<u8>>,
    state: State,
    trailers: Option<HeaderMap>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Flushed,
    Holding,
    Finished,
}

impl Gzip {
    pub fn new(level: u32) -> Box<Self> {
        Box::new(Self {
            encoder: GzEncoder::new(Vec::new(), Compression::new(level)),
            state: State::Flushed,
            trailers: None,
        })
    }

    pub fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        mut source: impl FnMut(&mut Context<'_>) -> Polled,
    ) -> Polled {
        // Writing to memory does not fail.
        for _ in 0..ROUNDS_PER_TURN {
            if !self.encoder.get_ref().is_empty() && self.state != State::Holding
                || self.encoder.get_ref().len() >= ENOUGH
            {
                return Poll::Ready(Some(Ok(Frame::data(
                    std::mem::take(self.encoder.get_mut()).into(),
                ))));
            }
            if self.state == State::Finished {
                return Poll::Ready(
                    self.trailers.take().map(|trailers| Ok(Frame::trailers(trailers))),
                );
            }
            self.state = match source(cx).map_ok(Frame::into_data) {
                Poll::Pending if self.state == State::Flushed => return Poll::Pending,
                Poll::Pending => {
                    let _ = self.encoder.flush();
                    State::Flushed
                }
                Poll::Ready(Some(Ok(Ok(data)))) => {
                    let _ = self.encoder.write_all(&data);
                    State::Holding
                }
                Poll::Ready(Some(Err(error))) => return Poll::Ready(Some(Err(error))),
                Poll::Ready(end) => {
                    self.trailers = end.and_then(|frame| frame.ok()?.err()?.into_trailers().ok());
                    let _ = self.encoder.try_finish();
                    State::Finished
                }
            };
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

const ENOUGH: usize = 16 << 10;

/// Bounds how long a body that shrinks to nearly nothing keeps the worker.
const ROUNDS_PER_TURN: usize = 16;
