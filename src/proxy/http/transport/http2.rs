//! Adapts the streams and the headers of the h2 crate to our bodies and heads.

use std::{
    cell::RefCell,
    collections::VecDeque,
    future::poll_fn,
    rc::Rc,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Bytes, BytesMut};
use h2::{Reason, RecvStream, SendStream};
use http::{HeaderMap, HeaderName, HeaderValue, header};
use percent_encoding::{CONTROLS, percent_encode};

use crate::{
    proxy::http::{
        body::{Body, BodyStream, Frame, PolledFrame},
        error::TransferError,
    },
    runtime::Task,
    wire::http::{Field, Header, Headers},
};

/// Appends the lines of `map` to `headers`.
pub fn append_headers(map: &HeaderMap, headers: &mut Headers) {
    for (name, value) in map {
        headers.append(name, value);
    }
}

/// Converts header lines for h2, with `length` in place of any `Content-Length` among them.
pub fn header_map<'f>(fields: impl Iterator<Item = Field<'f>>, length: Option<u64>) -> HeaderMap {
    let mut map = HeaderMap::with_capacity(USUAL_HEADER_COUNT);
    if let Some(length) = length {
        map.insert(header::CONTENT_LENGTH, length.into());
    }
    for field in fields.filter(|field| !field.is(Header::ContentLength)) {
        // HTTP/1 peers may send control bytes, which the `http` crate cannot represent.
        let value = HeaderValue::from_bytes(field.value())
            .or_else(|_| percent_encode(field.value(), CONTROLS).to_string().try_into());
        if let (Ok(name), Ok(mut value)) = (HeaderName::from_bytes(field.name()), value) {
            value.set_sensitive(field.is_never_indexed());
            // This fails only beyond 24,576 distinct names, which no HTTP/2 peer would accept.
            let _ = map.try_append(name, value);
        }
    }
    map
}

/// Returns the body that arrives on `stream`.
pub fn receive(stream: RecvStream) -> Body {
    if stream.is_end_stream() {
        return Body::default();
    }
    let queue = Rc::new(RefCell::new(Queue {
        stream,
        frames: VecDeque::new(),
        small_frames: BytesMut::new(),
        has_all_data: false,
        error: None,
        reader: None,
    }));
    let is_complete =
        queue.borrow_mut().poll_fill(&mut Context::from_waker(Waker::noop())).is_ready();
    let weak = Rc::downgrade(&queue);
    let fill = poll_fn(move |cx| {
        weak.upgrade().map_or(Poll::Ready(()), |queue| queue.borrow_mut().poll_fill(cx))
    });
    Body::stream(Receiver { queue, _filling: (!is_complete).then(|| Task::spawn(fill)) })
}

/// The receiving half of a stream. A task takes its frames from h2 as they arrive.
///
/// The flow-control window bounds bytes, not frames. Left in h2's queue, a window of one-byte
/// frames would take hundreds of times its size while the receiver is slow. Here they are joined.
struct Receiver {
    queue: Rc<RefCell<Queue>>,
    _filling: Option<Task>,
}

struct Queue {
    stream: RecvStream,
    frames: VecDeque<Bytes>,
    /// The data of the small frames that came after the last of `frames`.
    small_frames: BytesMut,
    has_all_data: bool,
    error: Option<h2::Error>,
    reader: Option<Waker>,
}

impl BodyStream for Receiver {
    /// The window opens only by what is read here.
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        let queue = &mut *self.queue.borrow_mut();
        let small = || {
            (!queue.small_frames.is_empty())
                .then(|| std::mem::take(&mut queue.small_frames).freeze())
        };
        if let Some(data) = queue.frames.pop_front().or_else(small) {
            // This fails only for more than was received.
            let _ = queue.stream.flow_control().release_capacity(data.len());
            return Poll::Ready(Some(Ok(Frame::Data(data))));
        }
        if !queue.has_all_data {
            queue.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        if let Some(error) = queue.error.take() {
            return Poll::Ready(Some(Err(error.into())));
        }
        Poll::Ready(ready!(queue.stream.poll_trailers(cx))?.map(|map| {
            let mut trailers = Box::default();
            append_headers(&map, &mut trailers);
            Ok(Frame::Trailers(trailers))
        }))
    }

    fn is_end(&self) -> bool {
        let queue = self.queue.borrow();
        queue.frames.is_empty()
            && queue.small_frames.is_empty()
            && queue.error.is_none()
            && queue.stream.is_end_stream()
    }
}

impl Queue {
    /// Returns `Ready` once no more data will come.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while !self.has_all_data {
            match ready!(self.stream.poll_data(cx)) {
                Some(Ok(data)) if data.len() < SMALL_FRAME => {
                    self.small_frames.extend_from_slice(&data)
                }
                Some(Ok(data)) => {
                    if !self.small_frames.is_empty() {
                        self.frames.push_back(std::mem::take(&mut self.small_frames).freeze());
                    }
                    self.frames.push_back(data);
                }
                end => {
                    self.has_all_data = true;
                    self.error = end.and_then(Result::err);
                }
            }
            self.reader.take().into_iter().for_each(Waker::wake);
        }
        Poll::Ready(())
    }
}

/// Sends a body on a stream, no faster than the peer's window opens.
pub struct Sender {
    body: Body,
    stream: SendStream<Bytes>,
    /// What is left of the current frame.
    unsent: Bytes,
    has_progressed: bool,
    /// How many bytes of data have been taken from the body.
    pub body_bytes_read: u64,
}

impl Sender {
    pub fn new(body: Body, stream: SendStream<Bytes>) -> Self {
        Self { body, stream, unsent: Bytes::new(), has_progressed: false, body_bytes_read: 0 }
    }

    /// Sends until the body has ended. After an error, the stream has been reset.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransferError>> {
        let sent = self.poll_send(cx);
        if sent.is_pending()
            && let Poll::Ready(reason) = self.stream.poll_reset(cx)?
        {
            return Poll::Ready(Err(h2::Error::from(reason).into()));
        }
        sent
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), TransferError>> {
        // A short body that is at hand may wait in h2 for the window, which saves asking for it.
        if let Body::Bytes(bytes) = &mut self.body
            && bytes.len() < SMALL_FRAME
            && self.body_bytes_read == 0
        {
            self.body_bytes_read = bytes.len() as u64;
            return Poll::Ready(Ok(self.stream.send_data(std::mem::take(bytes), true)?));
        }
        loop {
            if self.unsent.is_empty() {
                let frame = ready!(self.body.poll_frame(cx)).transpose();
                self.has_progressed = true;
                match frame.inspect_err(|error| self.reset(reason_for(error)))? {
                    Some(Frame::Data(data)) => self.unsent = data,
                    Some(Frame::Trailers(trailers)) => {
                        let trailers = header_map(trailers.iter(), None);
                        return Poll::Ready(Ok(self.stream.send_trailers(trailers)?));
                    }
                    None => return Poll::Ready(Ok(self.stream.send_data(Bytes::new(), true)?)),
                }
                self.body_bytes_read += self.unsent.len() as u64;
            }
            self.stream.reserve_capacity(self.unsent.len());
            while self.stream.capacity() == 0 {
                let Poll::Ready(capacity) = self.stream.poll_capacity(cx) else {
                    self.body.read_ahead(cx);
                    return Poll::Pending;
                };
                capacity.ok_or(TransferError::Closed)??;
            }
            let part = self.unsent.split_to(self.stream.capacity().min(self.unsent.len()));
            let is_last = self.unsent.is_empty() && self.body.is_end();
            self.stream.send_data(part, is_last)?;
            self.has_progressed = true;
            if is_last {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Returns whether it waits for the peer, and not for the body.
    pub fn is_blocked(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Returns whether anything has moved since the last call.
    pub fn take_progress(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    pub fn reset(&mut self, reason: Reason) {
        self.stream.send_reset(reason);
    }
}

/// Returns the reason to reset a stream with when its body fails. gRPC derives a status from it, so
/// the other side's reason is passed on, unless it would say that all is well or that the request
/// may be sent again.
fn reason_for(error: &TransferError) -> Reason {
    let given = match error {
        TransferError::Http2(error) if error.is_reset() && error.is_remote() => error.reason(),
        _ => None,
    };
    given
        .filter(|reason| ![Reason::NO_ERROR, Reason::REFUSED_STREAM].contains(reason))
        .unwrap_or(Reason::INTERNAL_ERROR)
}

/// What a peer may send on one stream before we have passed it on. It allows 5 MB/s over a round
/// trip of 50 ms.
pub const STREAM_WINDOW: u32 = 256 << 10;

/// What one stream may have waiting for the socket.
pub const SEND_BUFFER: usize = 64 << 10;

/// A frame keeps alive the whole buffer that it was read into. Below this size, it is copied out.
const SMALL_FRAME: usize = 4 << 10;

/// A `HeaderMap` allocates room for 6, 12 or 24 names, and most responses fit the second.
const USUAL_HEADER_COUNT: usize = 12;
