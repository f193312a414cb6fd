//! A client's body on its way to an upstream, and to another one if the request is retried.

use std::{
    cell::RefCell,
    future::poll_fn,
    path::Path,
    rc::Rc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use tempfile::TempPath;

use super::{
    copies::Copies,
    spool::Spool,
    stream::{Body, BodyStream, Frame, PolledFrame},
};
use crate::{
    config::BufferBody,
    proxy::http::error::{Failure, TransferError},
    wire::http::{Header, Headers, NameSet},
};

/// A handle to a request's body. Each attempt gets a reader of its own from [`Self::read`].
#[derive(Clone, Default)]
pub struct RequestBody(Option<Rc<RefCell<Shared>>>);

/// How far the client has come with its body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UploadState {
    /// More is to come, but nobody is asking for it just now.
    Paused,
    WaitingForClient,
    Received,
    Failed,
    TooLarge,
}

struct Shared {
    source: Body,
    state: UploadState,
    length: Option<u64>,
    max_length: u64,
    received: u64,
    last_progress: Option<Instant>,
    drops_trailers: bool,
    replay: Replay,
    copies: Option<Box<Copies>>,
}

/// What is kept of a body, to send it again.
enum Replay {
    /// All that has been received so far, for as long as it is at most `limit` bytes.
    Prefix {
        data: Vec<u8>,
        trailers: Option<Box<Headers>>,
        limit: usize,
    },
    Whole(Spool),
    Impossible,
}

impl RequestBody {
    /// `length` is the `Content-Length`, if the request has one.
    pub fn new(source: Body, length: Option<u64>) -> Self {
        if source.is_end() {
            return Self(None);
        }
        let mut shared = Shared {
            source,
            state: UploadState::Paused,
            length,
            max_length: u64::MAX,
            received: 0,
            last_progress: None,
            drops_trailers: false,
            replay: Replay::Prefix { data: Vec::new(), trailers: None, limit: 0 },
            copies: None,
        };
        if let Body::Bytes(bytes) = &mut shared.source {
            let spool = Spool::Memory(std::mem::take(bytes));
            shared.set_whole(spool);
        }
        Self(Some(Rc::new(RefCell::new(shared))))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn state(&self) -> UploadState {
        self.with(|shared| shared.state).unwrap_or(UploadState::Received)
    }

    /// Returns whether nobody has asked the client for its body yet.
    pub fn is_unread(&self) -> bool {
        self.with(|shared| shared.last_progress.is_none()).unwrap_or(true)
    }

    /// Returns whether the client has broken off its body, or has sent too much.
    pub fn has_failed(&self) -> bool {
        matches!(self.state(), UploadState::Failed | UploadState::TooLarge)
    }

    pub fn length(&self) -> Option<u64> {
        self.with(|shared| shared.length).unwrap_or(Some(0))
    }

    pub fn received(&self) -> u64 {
        self.with(|shared| shared.received).unwrap_or(0)
    }

    /// Returns when the body last moved, or `since` if that is later.
    pub fn last_progress(&self, since: Instant) -> Instant {
        self.with(|shared| shared.last_progress).flatten().map_or(since, |last| last.max(since))
    }

    /// Applies `max_body_size`. Fails at once if the body is known to be longer.
    pub fn limit_to(&self, max_length: u64) -> Result<(), Failure> {
        self.with(|shared| shared.max_length = max_length);
        if self.length() > Some(max_length) { Err(Failure::TooLarge) } else { Ok(()) }
    }

    /// Receives all of the body. `base` is the directory in which relative paths start. Returns the
    /// path of the body's file, if `settings` ask for one.
    pub async fn buffer(
        &self,
        settings: &BufferBody,
        base: &Path,
        timeout: Duration,
    ) -> Result<Option<TempPath>, Failure> {
        if self.with(|shared| shared.max_length) == Some(u64::MAX) {
            self.limit_to(DEFAULT_MAX_BUFFERED)?;
        }
        let (spool, path) = Spool::fill(self.read(), settings, base, timeout).await?;
        self.with(|shared| shared.set_whole(spool));
        Ok(path)
    }

    /// Returns whether all of the body is at hand, in memory or in a file.
    pub fn is_whole(&self) -> bool {
        self.with(|shared| matches!(shared.replay, Replay::Whole(_))).unwrap_or(true)
    }

    pub fn in_memory(&self) -> Option<Bytes> {
        self.with(|shared| match &shared.replay {
            Replay::Whole(Spool::Memory(bytes)) => Some(bytes.clone()),
            _ => None,
        })?
    }

    /// Drops the trailers. Some servers merge them into the headers, which would get around the
    /// rules for those.
    pub fn drop_trailers(&self) {
        self.with(|shared| {
            shared.drops_trailers = true;
            if let Replay::Prefix { trailers, .. } = &mut shared.replay {
                *trailers = None;
            }
        });
    }

    /// Keeps a copy from now on, if the body is small.
    pub fn keep_for_retry(&self) {
        self.with(|shared| {
            if let Replay::Prefix { limit, .. } = &mut shared.replay
                && shared.length <= Some(MAX_KEPT as u64)
            {
                *limit = MAX_KEPT;
            }
        });
    }

    /// Frees what was kept, since no other attempt will follow.
    pub fn drop_replay_buffer(&self) {
        self.with(|shared| shared.replay = Replay::Impossible);
    }

    pub fn is_replayable(&self) -> bool {
        self.with(|shared| !matches!(shared.replay, Replay::Impossible)).unwrap_or(true)
    }

    /// Returns the body from its start, provided that it [`Self::is_replayable`]. The previous
    /// reader must not be used again.
    pub fn read(&self) -> Body {
        let Some(shared) = &self.0 else { return Body::default() };
        let (replayed, trailers) = match &shared.borrow().replay {
            Replay::Whole(Spool::Memory(bytes)) => return Body::Bytes(bytes.clone()),
            Replay::Whole(spool) => (spool.read(), None),
            Replay::Prefix { data, trailers, .. } => {
                (Body::Bytes(data.clone().into()), trailers.clone())
            }
            Replay::Impossible => (Body::default(), None),
        };
        Body::stream(Reader { shared: shared.clone(), replayed, trailers })
    }

    /// Returns a copy of the body once all of it has been received. Resolves to `None` if some has
    /// gone already, if it is too large to copy, or if the request ends before it has been read.
    pub fn copy(&self) -> impl Future<Output = Option<Self>> + use<> {
        let receiver = self.with(|shared| {
            let mut copies = shared.copies.take().unwrap_or_default();
            let receiver = copies.subscribe();
            match &shared.replay {
                Replay::Whole(spool) => copies.deliver(spool),
                _ if shared.received == 0 => shared.copies = Some(copies),
                _ => {}
            }
            receiver
        });
        async move {
            let Some(receiver) = receiver else { return Some(Self::default()) };
            let (body, length) = receiver.await.ok()?;
            Some(Self::new(body, Some(length)))
        }
    }

    /// Reads what the client still sends, and keeps nothing.
    pub async fn discard(&self) {
        let Some(shared) = &self.0 else { return };
        while let Some(Ok(_)) = poll_fn(|cx| shared.borrow_mut().source.poll_frame(cx)).await {}
    }

    fn with<R>(&self, work: impl FnOnce(&mut Shared) -> R) -> Option<R> {
        self.0.as_ref().map(|shared| work(&mut shared.borrow_mut()))
    }
}

impl Shared {
    fn set_whole(&mut self, spool: Spool) {
        self.received = spool.len();
        self.length = Some(spool.len());
        self.state = UploadState::Received;
        if let Some(mut copies) = self.copies.take() {
            copies.deliver(&spool);
        }
        self.replay = Replay::Whole(spool);
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        match self.state {
            UploadState::Received if self.source.is_end() => return Poll::Ready(None),
            UploadState::Failed | UploadState::TooLarge => {
                return Poll::Ready(Some(Err(TransferError::Closed)));
            }
            _ => {}
        }
        let mut polled = self.source.poll_frame(cx);
        if polled.is_ready() || self.state != UploadState::WaitingForClient {
            self.last_progress = Some(Instant::now());
        }
        self.state = match &mut polled {
            Poll::Pending => UploadState::WaitingForClient,
            Poll::Ready(None) => UploadState::Received,
            Poll::Ready(Some(Err(_))) => UploadState::Failed,
            Poll::Ready(Some(Ok(Frame::Data(data)))) => self.receive_data(data),
            Poll::Ready(Some(Ok(Frame::Trailers(trailers)))) => self.receive_trailers(trailers),
        };
        if let Some(copies) = self.copies.as_mut().filter(|_| self.state == UploadState::Received) {
            copies.finish();
        }
        if matches!(self.state, UploadState::Failed | UploadState::TooLarge) {
            self.replay = Replay::Impossible;
        }
        if self.state == UploadState::TooLarge {
            return Poll::Ready(Some(Err(TransferError::TooLarge)));
        }
        polled
    }

    fn receive_data(&mut self, new: &[u8]) -> UploadState {
        match &mut self.replay {
            Replay::Prefix { data, limit, .. } if data.len() + new.len() <= *limit => {
                data.extend_from_slice(new)
            }
            replay => *replay = Replay::Impossible,
        }
        if let Some(copies) = &mut self.copies {
            copies.push(new);
        }
        self.received += new.len() as u64;
        if self.received > self.max_length {
            UploadState::TooLarge
        } else if self.source.is_end() || Some(self.received) == self.length {
            UploadState::Received
        } else {
            UploadState::Paused
        }
    }

    /// Removes the trailers that a client could not have sent as headers either.
    fn receive_trailers(&mut self, new: &mut Headers) -> UploadState {
        use Header::{ContentLength, Host, ProxyAuthenticate, ProxyAuthorization};
        let mut dropped =
            NameSet::hop_by_hop_and(&[ContentLength, Host, ProxyAuthenticate, ProxyAuthorization]);
        dropped.insert_forwarding_headers();
        new.remove_all(&dropped);
        if self.drops_trailers {
            *new = Headers::default();
        }
        if let Replay::Prefix { trailers, .. } = &mut self.replay {
            *trailers = Some(Box::new(new.clone()));
        }
        UploadState::Received
    }
}

/// Yields what earlier attempts have received, and then what the client still sends.
struct Reader {
    shared: Rc<RefCell<Shared>>,
    replayed: Body,
    trailers: Option<Box<Headers>>,
}

impl BodyStream for Reader {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        let mut shared = self.shared.borrow_mut();
        if let Some(frame) = ready!(self.replayed.poll_frame(cx)) {
            shared.last_progress = Some(Instant::now());
            return Poll::Ready(Some(frame));
        }
        match self.trailers.take() {
            Some(trailers) => Poll::Ready(Some(Ok(Frame::Trailers(trailers)))),
            None => shared.poll_frame(cx),
        }
    }

    fn is_end(&self) -> bool {
        self.replayed.is_end() && self.trailers.is_none() && self.shared.borrow().source.is_end()
    }
}

/// The most that is kept for a retry. It covers typical API calls. Keeping file uploads would cost
/// too much memory.
const MAX_KEPT: usize = 64 << 10;

/// The limit on a buffered body if there is no `max_body_size`.
const DEFAULT_MAX_BUFFERED: u64 = 1 << 30;
