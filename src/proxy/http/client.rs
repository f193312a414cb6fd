//! One client connection: hyper's server, and the one timer that watches over it.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    io,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    KeepAlive,
    body::{Upload, UploadState},
    exchange,
    headers::Origin,
};
use crate::{
    net::{accept::Accepted, stream::Stream},
    observe::warn_rarely,
    proxy::LiveListener,
    runtime::{Alarm, Task},
};

/// What a connection shares with the request that it is serving.
pub struct Client {
    pub origin: Origin,
    pub listener: Rc<LiveListener>,
    pub keep_alive: Rc<KeepAlive>,
    /// Sends the rest of an upload whose response has already begun.
    pub late_upload: Cell<Option<Task>>,
    /// The body of the latest request.
    pub upload: RefCell<Option<Rc<Upload>>>,
    phase: Cell<Phase>,
    progressed: Cell<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// Between requests. Bytes that trickle in do not extend the wait for a head.
    Idle,
    /// The exchange keeps its own time, so that it can answer with a status.
    Forwarding,
    Responding,
}

impl Client {
    pub fn phase(&self) -> Phase {
        self.phase.get()
    }

    pub fn upload_state(&self) -> UploadState {
        self.upload.borrow().as_ref().map_or(UploadState::Done, |upload| upload.state.get())
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.set(phase);
        self.progressed.set(true);
    }
}

pub async fn serve(
    Accepted { socket, peer }: Accepted,
    listener: Rc<LiveListener>,
    keep_alive: Rc<KeepAlive>,
) {
    let mut stream = match Stream::new(socket) {
        Ok(stream) => Guarded { stream, cut_short: true },
        Err(error) => return warn_rarely!("cannot serve a connection: {error}"),
    };
    let client = Rc::new(Client {
        origin: Origin::new(peer.ip()),
        listener,
        keep_alive,
        late_upload: Cell::new(None),
        upload: RefCell::new(None),
        phase: Cell::new(Phase::Idle),
        progressed: Cell::new(false),
    });
    let ending = converse(&mut stream.stream, &client).await;
    client.late_upload.take();
    stream.cut_short = matches!(ending, Ending::CutShort);
    let unread = client.upload_state() != UploadState::Done
        || stream.stream.poll_readable(&mut Context::from_waker(Waker::noop())).is_ready();
    if matches!(ending, Ending::Closed) && unread {
        Box::pin(linger(&mut stream.stream)).await;
    }
}

/// Without a length, only a reset tells a cut response from a whole one. So that is how a connection
/// ends unless it is known to have ended well, also when a shutdown drops its task.
struct Guarded {
    stream: Stream,
    cut_short: bool,
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if self.cut_short {
            self.stream.reset_on_close();
        }
    }
}

enum Ending {
    Closed,
    TimedOut,
    CutShort,
}

async fn converse(stream: &mut Stream, client: &Rc<Client>) -> Ending {
    let service = service_fn(|request| {
        client.enter(Phase::Forwarding);
        async { Ok::<_, Infallible>(exchange::respond(client, request).await) }
    });
    let mut connection = http1::Builder::new()
        .half_close(true)
        .header_read_timeout(None)
        .max_header_size(MAX_HEAD)
        .serve_connection(TokioIo::new(Noted { stream, client }), service);

    let mut last_progress = Instant::now();
    let mut told_to_close = false;
    let sleep = pin!(tokio::time::sleep(client.listener.get().config.idle_timeout()));
    let mut alarm = Alarm::new(sleep);
    let poll = |cx: &mut Context<'_>| loop {
        if let Poll::Ready(result) = Pin::new(&mut connection).poll(cx) {
            // To hyper, an upstream's body is the user's.
            return Poll::Ready(if result.is_err_and(|error| error.is_user()) {
                Ending::CutShort
            } else {
                Ending::Closed
            });
        }
        if client.progressed.take() {
            last_progress = Instant::now();
        }
        let deadline = last_progress + client.listener.get().config.idle_timeout();
        match (client.phase(), client.listener.closing_since()) {
            (Phase::Forwarding, _) => return Poll::Pending,
            (Phase::Idle, Some(since)) if !told_to_close => {
                ready!(alarm.poll(cx, deadline.min(last_progress.max(since) + CLOSING_GRACE)));
                told_to_close = true;
                Pin::new(&mut connection).graceful_shutdown();
            }
            (Phase::Idle, _) => return alarm.poll(cx, deadline).map(|()| Ending::TimedOut),
            (Phase::Responding, _) => return alarm.poll(cx, deadline).map(|()| Ending::CutShort),
        }
    };
    client.listener.drive(poll).await
}

/// Closing on unread input sends a reset, which can overtake the response that says what was wrong.
async fn linger(stream: &mut Stream) {
    let _ = tokio::time::timeout(LINGER, tokio::io::copy(stream, &mut tokio::io::sink())).await;
}

/// The client's socket, noting when bytes move.
struct Noted<'a> {
    stream: &'a mut Stream,
    client: &'a Client,
}

impl Noted<'_> {
    fn note<T>(&self, poll: Poll<T>) -> Poll<T> {
        if poll.is_ready() {
            self.client.progressed.set(true);
        }
        poll
    }
}

impl AsyncRead for Noted<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut *self.stream).poll_read(cx, buffer);
        // An upload can outlast its response.
        let uploading = matches!(
            self.client.upload_state(),
            UploadState::WaitingForClient | UploadState::WaitingForUpstream
        );
        if self.client.phase() == Phase::Idle && !uploading { poll } else { self.note(poll) }
    }
}

impl AsyncWrite for Noted<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut *self.stream).poll_write(cx, bytes);
        self.note(poll)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut *self.stream).poll_write_vectored(cx, parts);
        self.note(poll)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper flushes at every turn, but does not read while it waits for a response. So this is
    /// where a client that has reset its connection is noticed.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let reset = if self.client.phase() == Phase::Idle {
            Poll::Pending
        } else {
            self.stream.poll_reset(cx)
        };
        Poll::Ready(if let Poll::Ready(error) = reset { Err(error) } else { Ok(()) })
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}

const MAX_HEAD: usize = 64 << 10;

/// How long an idle connection outlives its listener. A busy client's next request is then answered
/// with `Connection: close`, where closing at once would race with it.
const CLOSING_GRACE: Duration = Duration::from_secs(1);

const LINGER: Duration = Duration::from_secs(2);
