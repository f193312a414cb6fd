//! `gunzip`: decompresses a body for a client that does not accept gzip.

use std::{
    io::Write,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use http::StatusCode;

use crate::{
    config::Coding,
    proxy::http::{
        body::{Body, BodyStream, Frame, PolledFrame},
        codings,
        error::TransferError,
        response::Response,
    },
    runtime::Budget,
    wire::http::{Header, Headers, ResponseHead},
};

/// Returns whether the body is in gzip, and the client does not accept that.
pub fn applies(request: &Headers, response: &ResponseHead) -> bool {
    is_gzip(response) && codings::weight(request, Coding::Gzip).is_none()
}

fn is_gzip(response: &ResponseHead) -> bool {
    let coding = response.headers.get(Header::ContentEncoding);
    coding.is_some_and(|coding| coding.eq_ignore_ascii_case(b"gzip"))
}

pub fn apply(request: &Headers, response: &mut Response) {
    if is_gzip(&response.head) {
        codings::add_vary(&mut response.head.headers);
    }
    if !applies(request, &response.head) || response.head.status == StatusCode::PARTIAL_CONTENT {
        return;
    }
    response.head.headers.remove(Header::ContentEncoding);
    codings::mark_as_changed(&mut response.head.headers);
    response.body = Body::stream(Gunzip {
        source: std::mem::take(&mut response.body),
        decoder: Some(Box::new(MultiGzDecoder::new(Vec::new()))),
        input: Bytes::new(),
        trailers: None,
        budget: Budget::default(),
    });
}

struct Gunzip {
    source: Body,
    /// `None` once the source has ended.
    decoder: Option<Box<MultiGzDecoder<Vec<u8>>>>,
    input: Bytes,
    trailers: Option<Box<Headers>>,
    budget: Budget<STEPS_PER_POLL>,
}

impl Gunzip {
    /// Decodes a little more. The result may be empty.
    fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<u8>, TransferError>> {
        if self.input.is_empty() {
            match ready!(self.source.poll_frame(cx)).transpose()? {
                Some(Frame::Data(data)) => self.input = data,
                Some(Frame::Trailers(trailers)) => self.trailers = Some(trailers),
                None => {
                    let rest =
                        self.decoder.take().map_or(Ok(Vec::new()), |decoder| decoder.finish());
                    return Poll::Ready(rest.map_err(TransferError::Gunzip));
                }
            }
        }
        let Some(decoder) = &mut self.decoder else { return Poll::Ready(Ok(Vec::new())) };
        let step = self.input.len().min(STEP_SIZE);
        let written = decoder.write_all(&self.input[..step]).and_then(|()| decoder.flush());
        self.input.advance(step);
        Poll::Ready(
            written.map(|()| std::mem::take(decoder.get_mut())).map_err(TransferError::Gunzip),
        )
    }
}

impl BodyStream for Gunzip {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        while self.decoder.is_some() {
            ready!(self.budget.poll_proceed(cx));
            let output = ready!(self.poll_step(cx))?;
            self.budget.spend(1 + output.len() / (8 * STEP_SIZE));
            if !output.is_empty() {
                return Poll::Ready(Some(Ok(Frame::Data(output.into()))));
            }
        }
        Poll::Ready(self.trailers.take().map(Frame::Trailers).map(Ok))
    }

    fn is_end(&self) -> bool {
        false
    }

    fn read_ahead(&mut self, cx: &mut Context<'_>) {
        self.source.read_ahead(cx);
    }
}

/// Deflate can expand its input about a thousand times, so this bounds one piece of output to about
/// 512 KiB.
const STEP_SIZE: usize = 512;

/// This much decoding takes about a millisecond, after which the worker polls its other sockets.
const STEPS_PER_POLL: u16 = 128;
