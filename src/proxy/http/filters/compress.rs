//! `gzip`, `brotli` and `zstd`: compress a body as it streams. Whenever its source pauses, all that
//! has come so far goes out.
//!
//! Only a small batch is compressed on the worker. A larger one goes to another thread, so that
//! neither a long download nor many of them keep the worker from its sockets.

use std::{
    cmp::Reverse,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use http::StatusCode;

use super::encoder::{BatchEnd, Encoder, Output};
use crate::{
    config::{Coding, Compression, Shorthand},
    proxy::http::{
        body::{Body, BodyStream, Frame, PolledFrame},
        codings,
        error::TransferError,
        response::Response,
    },
    runtime::{BlockingPool, Job},
    session::Session,
    wire::http::{Header, Headers},
};

pub fn apply(
    offered: &[(Coding, Arc<Shorthand<Compression>>)],
    session: &Session,
    response: &mut Response,
) {
    let (status, headers) = (response.head.status, &mut response.head.headers);
    if !matches!(status.as_u16(), 200 | 304 | 403 | 404)
        || headers.contains(Header::ContentEncoding)
        || headers.has_token(Header::CacheControl, b"no-transform")
    {
        return;
    }
    let length = headers.content_length().ok().flatten();
    let content_type = headers.get(Header::ContentType).unwrap_or_default();
    let suitable = offered.iter().filter(|(_, settings)| {
        let is_short = length.is_some_and(|length| length < settings.min_size());
        settings.applies_to(content_type) && (status == StatusCode::NOT_MODIFIED || !is_short)
    });
    let varies = suitable.clone().any(|(_, settings)| settings.vary != Some(false));
    let accepted = suitable.filter_map(|(coding, settings)| {
        let weight = codings::weight(&session.request().head.headers, *coding)?;
        let holds = settings.r#if.as_ref().is_none_or(|condition| session.holds(condition));
        holds.then_some((weight, *coding, settings.level(*coding)))
    });
    let chosen = accepted.min_by_key(|&(weight, ..)| Reverse(weight));
    if varies {
        codings::add_vary(headers);
    }
    if status != StatusCode::NOT_MODIFIED
        && let Some((_, coding, level)) = chosen
        && let Ok(encoder) = Encoder::new(coding, level)
    {
        codings::mark_as_changed(headers);
        headers.append(Header::ContentEncoding, coding.token());
        response.body = Body::stream(Compressor {
            source: std::mem::take(&mut response.body),
            encoder: Some(encoder),
            job: None,
            inline_limit: inline_limit(coding, level),
            last_end: BatchEnd::SourcePaused,
            trailers: None,
        });
    }
}

/// Returns the size of the largest batch that is compressed on the worker, where it takes under a
/// millisecond. Most pages and API responses fit at the usual levels.
fn inline_limit(coding: Coding, level: u32) -> Option<usize> {
    match (coding, level) {
        (Coding::Gzip | Coding::Zstd, ..=6) | (Coding::Brotli, ..=4) => Some(16 << 10),
        (Coding::Gzip, _) => Some(4 << 10),
        // At these levels, even setting up the encoder takes longer.
        (Coding::Brotli | Coding::Zstd, _) => None,
    }
}

struct Compressor {
    source: Body,
    /// `None` while `job` has it, and after the end.
    encoder: Option<Encoder>,
    job: Option<Job<Output>>,
    inline_limit: Option<usize>,
    /// How the last batch ended.
    last_end: BatchEnd,
    trailers: Option<Box<Headers>>,
}

impl Compressor {
    fn read_batch(&mut self, cx: &mut Context<'_>) -> Result<(Vec<u8>, BatchEnd), TransferError> {
        let mut batch = Vec::new();
        while batch.len() < BATCH_SIZE {
            match self.source.poll_frame(cx)? {
                Poll::Pending => return Ok((batch, BatchEnd::SourcePaused)),
                Poll::Ready(Some(Frame::Data(data))) => batch.extend_from_slice(&data),
                Poll::Ready(Some(Frame::Trailers(trailers))) => self.trailers = Some(trailers),
                Poll::Ready(None) => return Ok((batch, BatchEnd::SourceEnded)),
            }
        }
        Ok((batch, BatchEnd::Full))
    }

    /// Compresses the next batch.
    fn poll_output(&mut self, cx: &mut Context<'_>) -> Poll<Result<Output, TransferError>> {
        if let Some(job) = &mut self.job {
            let output = ready!(Pin::new(job).poll(cx));
            self.job = None;
            return Poll::Ready(output.map_err(|_| TransferError::Compression));
        }
        let (batch, end) = self.read_batch(cx)?;
        if batch.is_empty() && [self.last_end, end] == [BatchEnd::SourcePaused; 2] {
            return Poll::Pending;
        }
        // An encoder may have kept back some of a full batch, which it compresses with the next.
        let is_small = Some(batch.len()) <= self.inline_limit && self.last_end != BatchEnd::Full;
        self.last_end = end;
        let encoder = self.encoder.take().ok_or(TransferError::Compression)?;
        let work = move || encoder.encode(&batch, end);
        if is_small {
            return Poll::Ready(Ok(work()));
        }
        self.job = Some(BlockingPool::Compression.spawn(work));
        self.poll_output(cx)
    }
}

impl BodyStream for Compressor {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        while self.last_end != BatchEnd::SourceEnded || self.job.is_some() {
            let output = ready!(self.poll_output(cx))?;
            let (encoder, data) = output.map_err(|_| TransferError::Compression)?;
            self.encoder = encoder;
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::Data(data.into()))));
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

/// A batch of this size takes a few milliseconds, so the hand-off to another thread is negligible.
const BATCH_SIZE: usize = 128 << 10;
