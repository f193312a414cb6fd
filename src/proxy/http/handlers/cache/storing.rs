//! Copies a body into the cache while it passes. If its client leaves, a background task reads the
//! rest, since other requests may be waiting for it.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use crate::{
    cache::{Fill, Pushed},
    proxy::http::{
        background::BackgroundTasks,
        body::{Body, BodyStream, Frame, PolledFrame},
        context::RequestContext,
        error::TransferError,
        response::Response,
    },
    runtime::Job,
};

pub fn attach(fill: Box<Fill>, context: &RequestContext<'_>, response: &mut Response) {
    let mut copier = Copier {
        source: std::mem::take(&mut response.body),
        remaining: response.head.headers.content_length().ok().flatten(),
        state: State::Ready(fill),
    };
    // A body that is in memory is stored at once, and stays as cheap to send as it was.
    if let Body::Bytes(bytes) = &copier.source
        && let State::Ready(fill) = std::mem::take(&mut copier.state)
    {
        response.body = Body::Bytes(bytes.clone());
        copier.state = if bytes.is_empty() { State::Ready(fill) } else { fill.push(bytes).into() };
        copier.source = Body::default();
        copier.remaining = None;
        let is_done =
            copier.poll_end(&mut Context::from_waker(std::task::Waker::noop())).is_ready();
        if is_done {
            return;
        }
        copier.source = std::mem::take(&mut response.body);
        copier.remaining = Some(0);
    }
    response.body = Body::stream(Storing {
        copier: Some(copier),
        last_frame: None,
        is_complete: false,
        read_timeout: response.read_timeout().unwrap_or(context.listener.config.idle_timeout()),
        tasks: context.client.worker.cache_fetches.clone(),
    });
}

struct Storing {
    /// It is `None` only while this is dropped.
    copier: Option<Copier>,
    /// The end of the body, which waits until the response is stored. So the client's next request
    /// finds it.
    last_frame: Option<Frame>,
    is_complete: bool,
    read_timeout: Duration,
    tasks: BackgroundTasks,
}

struct Copier {
    source: Body,
    /// How much of the `Content-Length` has yet to be stored.
    remaining: Option<u64>,
    state: State,
}

#[derive(Default)]
enum State {
    Ready(Box<Fill>),
    Writing(Job<Option<Box<Fill>>>),
    Finishing(Job<()>),
    /// The response is stored, or has been given up.
    #[default]
    Done,
}

impl From<Pushed> for State {
    fn from(pushed: Pushed) -> Self {
        match pushed {
            Pushed::Kept(fill) => Self::Ready(fill),
            Pushed::Writing(job) => Self::Writing(job),
            Pushed::GivenUp => Self::Done,
        }
    }
}

impl Copier {
    /// Reads and stores a frame. Returns it, and whether the body is then complete.
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(Option<Frame>, bool), TransferError>> {
        // A body that was in memory has been pushed already.
        if self.remaining == Some(0) {
            return self.source.poll_frame(cx).map(|frame| Ok((frame.transpose()?, true)));
        }
        ready!(self.poll_written(cx));
        let frame =
            ready!(self.source.poll_frame(cx)).transpose().inspect_err(|_| self.give_up())?;
        let Some(Frame::Data(data)) = &frame else {
            if self.remaining.is_some() {
                self.give_up();
            }
            return Poll::Ready(Ok((frame, true)));
        };
        self.remaining = self.remaining.map(|length| length.saturating_sub(data.len() as u64));
        if let State::Ready(fill) = std::mem::take(&mut self.state) {
            self.state = fill.push(data).into();
        }
        let is_complete = self.remaining.map_or(self.source.is_end(), |length| length == 0);
        Poll::Ready(Ok((frame, is_complete)))
    }

    fn poll_written(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let State::Writing(job) = &mut self.state {
            self.state =
                ready!(Pin::new(job).poll(cx)).ok().flatten().map_or(State::Done, State::Ready);
        }
        Poll::Ready(())
    }

    /// Stores a response whose body is complete.
    fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        ready!(self.poll_written(cx));
        self.state = match std::mem::take(&mut self.state) {
            State::Ready(fill) => fill.finish().map_or(State::Done, State::Finishing),
            state => state,
        };
        if let State::Finishing(job) = &mut self.state {
            let _ = ready!(Pin::new(job).poll(cx));
            self.state = State::Done;
        }
        Poll::Ready(())
    }

    fn give_up(&mut self) {
        if let State::Ready(fill) = std::mem::take(&mut self.state) {
            fill.give_up();
        }
    }

    fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// Reads and stores the rest of a body that no client waits for.
    async fn finish(mut self, mut is_complete: bool, read_timeout: Duration) {
        while !is_complete && !self.is_done() {
            match tokio::time::timeout(read_timeout, poll_fn(|cx| self.poll_copy(cx))).await {
                Ok(Ok((_, is_last))) => is_complete = is_last,
                _ => return,
            }
        }
        poll_fn(|cx| self.poll_end(cx)).await;
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        self.give_up();
    }
}

impl BodyStream for Storing {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> PolledFrame {
        let Some(copier) = &mut self.copier else { return Poll::Ready(None) };
        if !self.is_complete {
            let (frame, is_complete) = ready!(copier.poll_copy(cx))?;
            if !is_complete {
                return Poll::Ready(frame.map(Ok));
            }
            self.last_frame = frame;
            self.is_complete = true;
        }
        ready!(copier.poll_end(cx));
        Poll::Ready(self.last_frame.take().map(Ok))
    }

    fn is_end(&self) -> bool {
        let is_end = |copier: &Copier| copier.is_done() && copier.source.is_end();
        self.last_frame.is_none() && self.copier.as_ref().is_none_or(is_end)
    }
}

impl Drop for Storing {
    fn drop(&mut self) {
        if let Some(copier) = self.copier.take().filter(|copier| !copier.is_done()) {
            self.tasks.spawn(copier.finish(self.is_complete, self.read_timeout));
        }
    }
}
