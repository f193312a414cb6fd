//! `buffer_response`: reads an upstream's response ahead of a slow client, so that the upstream is
//! free for other work. It is nginx's `proxy_buffering`.
//!
//! Nothing is held back from a client that keeps up. Only while the client cannot take more does
//! the body go into memory, and from there into a temporary file. Without room in either, the body
//! streams at the client's pace.

use std::{
    collections::VecDeque,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use crate::{
    config::BufferResponse,
    limits::Reservation,
    observe::warn_throttled,
    proxy::{
        Listener,
        http::{
            body::{Body, BodyStream, FileBody, Frame, PolledFrame, TempFile},
            error::TransferError,
            response::Response,
        },
    },
    runtime::Timer,
};

pub fn apply(settings: &BufferResponse, listener: &Listener, response: &mut Response) {
    let (Some(upstream), Body::Stream(_)) = (&response.upstream, &response.body) else { return };
    let by_header =
        if settings.x_accel_buffering == Some(false) { None } else { upstream.wants_buffering };
    if upstream.is_buffered || by_header.or(settings.by_default) == Some(false) {
        return;
    }
    response.body = Body::stream(Buffer {
        read_timeout: upstream.read_timeout.unwrap_or(listener.config.idle_timeout()),
        source: Some(std::mem::take(&mut response.body)),
        last_frame: None,
        waiting_since: None,
        memory: VecDeque::new(),
        memory_size: 0,
        max_memory: settings.memory(),
        memory_reservation: listener.buffer_quotas.memory.reserve(),
        file_reader: None,
        file: TempFile::new(settings.directory.as_ref(), &listener.directory),
        file_offset: 0,
        max_file_size: settings.max_file_size(),
        disk_reservation: listener.buffer_quotas.disk.reserve(),
        starts_at: None,
        timer: Timer::default(),
    });
}

/// The oldest data is in the file, newer data is in memory, and the rest is still in the source.
struct Buffer {
    /// `None` once reading ahead has reached its end.
    source: Option<Body>,
    /// The trailers or the error that the source has ended with.
    last_frame: Option<Result<Frame, TransferError>>,
    /// Since when reading ahead has been waiting for the source.
    waiting_since: Option<Instant>,
    read_timeout: Duration,

    /// Pieces of at most [`MAX_PIECE`], unless a single frame was larger.
    memory: VecDeque<Vec<u8>>,
    memory_size: usize,
    max_memory: usize,
    memory_reservation: Reservation,

    file_reader: Option<FileBody>,
    file: TempFile,
    /// Where in the file the next reader starts.
    file_offset: u64,
    max_file_size: u64,
    disk_reservation: Reservation,

    /// When reading ahead begins. It is set when the client first falls behind.
    starts_at: Option<Instant>,
    timer: Timer,
}

impl Buffer {
    /// Reads one frame ahead, into memory.
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(source) = &mut self.source else { return Poll::Pending };
        let frame = if let Poll::Ready(frame) = source.poll_frame(cx) {
            frame
        } else {
            let since = *self.waiting_since.get_or_insert_with(Instant::now);
            ready!(self.timer.poll(cx, since + self.read_timeout));
            Some(Err(TransferError::TimedOut))
        };
        self.waiting_since = None;
        let Some(Ok(Frame::Data(data))) = frame else {
            self.last_frame = frame;
            self.source = None;
            return Poll::Ready(());
        };
        self.memory_size += data.len();
        match self.memory.back_mut() {
            Some(piece) if piece.len() + data.len() <= MAX_PIECE => piece.extend_from_slice(&data),
            _ => self.memory.push_back(data.to_vec()),
        }
        Poll::Ready(())
    }

    fn pop_piece(&mut self) -> Option<Vec<u8>> {
        let piece = self.memory.pop_front()?;
        self.memory_size -= piece.len();
        self.memory_reservation.resize(self.memory_size as u64);
        Some(piece)
    }

    /// Starts to move the oldest piece in memory to the file. Returns `None` if there is no room.
    fn spill(&mut self) -> Option<()> {
        let size = self.file.len() + self.memory.front()?.len() as u64;
        if size > self.max_file_size || !self.disk_reservation.resize(size) {
            return None;
        }
        let piece = self.pop_piece()?;
        self.file.append(piece.into());
        Some(())
    }

    /// Waits for the write in progress. If it fails, its data goes back into memory.
    fn poll_written(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Err((error, data)) = ready!(self.file.poll_written(cx)) {
            warn_throttled!(directory = %self.file.directory().display(), "cannot buffer a response, so it is read at the client's pace: {error}");
            self.memory_size += data.len();
            self.memory.push_front(data.into());
            self.max_file_size = 0;
        }
        Poll::Ready(())
    }

    /// Reads from the file. Returns `None` once the client has caught up with it.
    fn poll_file(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        loop {
            if let Some(reader) = &mut self.file_reader
                && let Some(frame) = ready!(reader.poll_frame(cx))
            {
                return Poll::Ready(Some(frame));
            }
            self.file_reader = None;
            if self.file_offset == self.file.len() {
                ready!(self.poll_written(cx));
            }
            if self.file_offset == self.file.len() {
                self.file.clear();
                self.file_offset = 0;
                self.disk_reservation.resize(0);
                return Poll::Ready(None);
            }
            self.file_reader = self.file.read_from(self.file_offset);
            self.file_offset = self.file.len();
        }
    }
}

impl BodyStream for Buffer {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        if let Some(frame) = ready!(self.poll_file(cx)) {
            return Poll::Ready(Some(frame));
        }
        if let Some(piece) = self.pop_piece() {
            return Poll::Ready(Some(Ok(Frame::Data(piece.into()))));
        }
        // The client has caught up, so the sender of the response applies the read timeout.
        self.waiting_since = None;
        match &mut self.source {
            Some(source) => source.poll_frame(cx),
            None => Poll::Ready(self.last_frame.take()),
        }
    }

    fn is_end(&self) -> bool {
        self.starts_at.is_none() && self.source.as_ref().is_some_and(Body::is_end)
    }

    fn read_ahead(&mut self, cx: &mut Context<'_>) {
        let now = Instant::now();
        let starts_at = *self.starts_at.get_or_insert(now + DELAY);
        if now < starts_at && self.timer.poll(cx, starts_at).is_pending() {
            return;
        }
        while self.poll_written(cx).is_ready() {
            // Once there is a file, a response that only waits for its client holds no memory.
            let is_complete = self.source.is_none() && self.file.len() > 0;
            let max_memory = if is_complete { 0 } else { self.max_memory };
            let fits = self.memory_size <= max_memory
                && self.memory_reservation.resize(self.memory_size as u64);
            let has_progressed =
                if fits { self.poll_source(cx).is_ready() } else { self.spill().is_some() };
            if !has_progressed {
                return;
            }
        }
    }
}

/// How long after a client first falls behind the buffering begins. A fast client whose socket was
/// full only for a moment has received all of a short response by then, without using the disk.
const DELAY: Duration = Duration::from_millis(10);

/// Small frames are joined up to the size of one read.
const MAX_PIECE: usize = 64 << 10;
