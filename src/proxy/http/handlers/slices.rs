//! `slice`: fetches a response in ranges of a fixed size, so that a cache can hold parts of a large
//! one. A slice is fetched only when the client has come to it.

use std::{
    ops::Range,
    task::{Context, Poll, ready},
};

use futures_util::future::LocalBoxFuture;
use http::StatusCode;

use super::{
    cache,
    fetch::{DetachedFetch, Fetch},
    ranges,
};
use crate::{
    proxy::http::{
        body::{Body, BodyStream, FileRange, Frame, PolledFrame},
        context::RequestContext,
        error::{Failure, TransferError},
        filters::buffer,
        response::Response,
    },
    runtime::Timer,
    wire::http::{Header, Headers},
};

/// Returns the whole response. Its head is that of the slice in which the client's range starts.
pub async fn fetch(
    context: &mut RequestContext<'_>,
    fetch: Fetch<'_>,
    size: u64,
) -> Result<Response, Failure> {
    let headers = &context.request().head.headers;
    let is_conditional = headers.contains(Header::IfRange) || !context.allows_conditional_headers();
    let offset = ranges::first_offset(headers).filter(|_| !is_conditional).unwrap_or(0);
    let start = offset - offset % size;
    let mut response =
        fetch_slice(context, fetch.clone(), start..start.saturating_add(size)).await?;
    // An empty resource has no first byte, so the upstream refuses the range.
    if response.head.status == StatusCode::RANGE_NOT_SATISFIABLE && start == 0 {
        context.request_mut().slice = None;
        return fetch.send(context).await;
    }
    response.upstream.get_or_insert_default().is_whole = true;
    if response.head.status != StatusCode::PARTIAL_CONTENT {
        return Ok(response);
    }
    let length = whole_length(&response, start, size).map_err(Failure::InvalidResponse)?;
    let headers = &mut response.head.headers;
    headers.remove(Header::ContentRange);
    headers.remove(Header::AcceptRanges);
    headers.set_content_length(length);
    response.head.status = StatusCode::OK;
    response.upstream.get_or_insert_default().is_buffered = true;
    response.body = Body::stream(Slices {
        size,
        length,
        etag: headers.get(Header::Etag).map(Vec::from),
        unread: 0..length,
        first: Some((start, std::mem::take(&mut response.body))),
        current: Body::default(),
        state: Some(State::Idle(Box::new(fetch.detach(context)?))),
    });
    Ok(response)
}

async fn fetch_slice(
    context: &mut RequestContext<'_>,
    fetch: Fetch<'_>,
    slice: Range<u64>,
) -> Result<Response, Failure> {
    let mut changes = fetch.changes.cloned().unwrap_or_default();
    let mut conditions = Headers::default();
    conditions.append(Header::Range, format!("bytes={}-{}", slice.start, slice.end - 1));
    changes.conditions = Some(conditions);
    context.request_mut().slice = Some(Box::new(slice));
    let buffering = &fetch.settings.response.buffer;
    let mut response = cache::fetch(context, Fetch { changes: Some(&changes), ..fetch }).await?;
    if let Some(settings) = buffering {
        buffer::apply(settings, context.listener, &mut response);
    }
    Ok(response)
}

/// Returns the length of the whole resource, after checking that `response` is the slice at
/// `start`.
pub fn whole_length(response: &Response, start: u64, size: u64) -> Result<u64, TransferError> {
    let headers = &response.head.headers;
    let parse = || {
        let text = str::from_utf8(headers.get(Header::ContentRange)?).ok()?;
        let (range, length) = text.strip_prefix("bytes ")?.split_once('/')?;
        let (first, last) = range.split_once('-')?;
        let [first, last, length] =
            [first, last, length].map(|text| text.trim().parse::<u64>().ok());
        let range = first?..last?.checked_add(1)?;
        let is_expected = response.head.status == StatusCode::PARTIAL_CONTENT
            && range == (start..length?.min(start.saturating_add(size)))
            && !range.is_empty()
            && headers.content_length().ok()?.is_none_or(|sent| sent == range.end - start);
        length.filter(|_| is_expected)
    };
    parse().ok_or(TransferError::WrongSlice)
}

struct Slices {
    size: u64,
    length: u64,
    /// Every slice must have this tag, or it belongs to another version.
    etag: Option<Vec<u8>>,
    /// What follows `current`.
    unread: Range<u64>,
    /// The slice that gave the head, with its offset.
    first: Option<(u64, Body)>,
    current: Body,
    /// It is `None` only while it changes.
    state: Option<State>,
}

enum State {
    Idle(Box<DetachedFetch>),
    Fetching(LocalBoxFuture<'static, (Box<DetachedFetch>, Result<Response, Failure>)>),
}

impl Slices {
    /// Returns the body of the slice at `start`.
    fn poll_slice(
        &mut self,
        cx: &mut Context<'_>,
        start: u64,
    ) -> Poll<Result<Body, TransferError>> {
        if let Some((_, body)) = self.first.take().filter(|(offset, _)| *offset == start) {
            return Poll::Ready(Ok(body));
        }
        let slice = start..start.saturating_add(self.size);
        let mut fetching = match self.state.take() {
            Some(State::Fetching(fetching)) => fetching,
            Some(State::Idle(mut detached)) => Box::pin(async move {
                let timer = Timer::default();
                let (mut context, fetch) = detached.parts(&timer);
                let response = fetch_slice(&mut context, fetch, slice).await;
                drop(context);
                (detached, response)
            }),
            None => return Poll::Ready(Err(TransferError::WrongSlice)),
        };
        let Poll::Ready((detached, response)) = fetching.as_mut().poll(cx) else {
            self.state = Some(State::Fetching(fetching));
            return Poll::Pending;
        };
        self.state = Some(State::Idle(detached));
        let response = response.map_err(|_| TransferError::WrongSlice)?;
        let is_same_version = whole_length(&response, start, self.size)? == self.length
            && response.head.headers.get(Header::Etag) == self.etag.as_deref();
        Poll::Ready(if is_same_version {
            Ok(response.body)
        } else {
            Err(TransferError::WrongSlice)
        })
    }
}

impl BodyStream for Slices {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        loop {
            if let Some(Frame::Data(data)) = ready!(self.current.poll_frame(cx)).transpose()? {
                return Poll::Ready(Some(Ok(Frame::Data(data))));
            }
            self.current = Body::default();
            if self.unread.is_empty() {
                return Poll::Ready(None);
            }
            let start = self.unread.start - self.unread.start % self.size;
            let end = self.unread.end.min(start.saturating_add(self.size));
            let body = ready!(self.poll_slice(cx, start))?;
            self.current = body.into_range(self.unread.start - start..end - start);
            self.unread.start = end;
        }
    }

    fn is_end(&self) -> bool {
        self.unread.is_empty() && self.current.is_end()
    }

    fn read_ahead(&mut self, cx: &mut Context<'_>) {
        self.current.read_ahead(cx);
    }

    fn seek(&mut self, range: Range<u64>) -> bool {
        self.unread = range;
        true
    }

    fn take_file_range(&mut self) -> Option<FileRange> {
        self.current.take_file_range()
    }
}
