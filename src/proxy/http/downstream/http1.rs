//! An HTTP/1 client's connection: waits for each request, parks the connection while it is idle,
//! and closes it.

use std::{
    cell::RefCell,
    future::poll_fn,
    os::fd::{AsFd, BorrowedFd},
    pin::pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use http::StatusCode;
use tokio::io::AsyncWriteExt;

use super::{
    http1_request::{self, AfterResponse},
    http2,
};
use crate::{
    config::NonZeroDuration,
    limits::ConnectionSlot,
    net::{
        channel::{Channel, SuspendedChannel},
        relay::Relay,
    },
    observe::warn_throttled,
    proxy::{
        OpenConnection,
        accept::CLOSING_GRACE,
        http::{
            client::{Client, LINGER},
            error::{Failure, TransferError},
            transaction::record_invalid_request,
            transport::http1_reader::Reader,
        },
        idle::Idle,
        tunnel::{self, TrafficPattern},
    },
    runtime::{self, Timer, pin_in_box, yield_to_event_loop},
    wire::http::{RequestHead, parse},
};

pub struct Connection {
    /// A request's body shares this with the writer of its response.
    reader: Rc<RefCell<Reader>>,
    client: Rc<Client>,
    guards: Guards,
    idle_since: Instant,
}

/// These count the connection for as long as it is open, whether or not it has a task.
type Guards = (ConnectionSlot, OpenConnection);

/// Why a connection's task serves no more requests.
enum End {
    /// The connection is to be parked until this deadline.
    Idle(Instant),
    InvalidHead(Failure),
    Http2Preface,
    AfterResponse(AfterResponse),
}

impl Connection {
    pub fn new(channel: Channel, client: Rc<Client>, guards: Guards) -> Self {
        let reader = Rc::new(RefCell::new(Reader::new(channel)));
        Self { reader, client, guards, idle_since: Instant::now() }
    }

    #[allow(clippy::manual_async_fn, reason = "an `async fn` would store `self` twice")]
    pub fn serve(mut self) -> impl Future<Output = ()> {
        async move {
            let end = {
                let listener = self.client.listener.clone();
                let mut requests = pin!(self.serve_requests());
                listener.drive(|cx| requests.as_mut().poll(cx)).await
            };
            Box::pin(self.end(end)).await;
        }
    }

    async fn serve_requests(&mut self) -> End {
        let timer = Timer::default();
        let mut park_at = Instant::now() + PARK_AFTER;
        loop {
            let mut head_began = None;
            // This is boxed to keep the task of a waiting connection small.
            let serving =
                match poll_fn(|cx| self.poll_head(cx, &timer, park_at, &mut head_began)).await {
                    Ok(head) => pin_in_box(|| {
                        http1_request::serve(head, &self.reader, &self.client, &timer)
                    }),
                    Err(end) => return end,
                };
            match serving.await {
                AfterResponse::KeepAlive => {}
                after => return End::AfterResponse(after),
            }
            self.idle_since = Instant::now();
            park_at = self.idle_since + PARK_AFTER;
            // One read can hold thousands of requests, and answering them may never block. So this
            // yields to the other connections.
            if !self.reader.borrow().input().is_empty() {
                yield_to_event_loop().await;
            }
        }
    }

    /// Waits for the next request's head. `began` is when its first bytes were seen.
    fn poll_head(
        &self,
        cx: &mut Context<'_>,
        timer: &Timer,
        park_at: Instant,
        began: &mut Option<Instant>,
    ) -> Poll<Result<RequestHead, End>> {
        let config = &self.client.listener.get().config;
        let mut reader = self.reader.borrow_mut();
        let parse = |input: &_| Ok(parse::request(input)?.map(|head| (head.size, head)));
        match reader.poll_head(cx, config.max_header_size(), parse) {
            Poll::Pending => {}
            Poll::Ready(Ok(head)) => return Poll::Ready(Ok(head)),
            Poll::Ready(Err(TransferError::Http1(error))) => {
                let is_http2 = reader.input().starts_with(b"PRI * HTTP/2.0")
                    && self.client.requests.get() == 0
                    && config.allows_http2()
                    && !reader.channel.is_tls();
                let invalid = End::InvalidHead(Failure::Malformed(error));
                return Poll::Ready(Err(if is_http2 { End::Http2Preface } else { invalid }));
            }
            Poll::Ready(Err(_)) => {
                return Poll::Ready(Err(End::AfterResponse(AfterResponse::Close)));
            }
        }
        let closing = self.client.listener.closing_since().map(|since| since.max(self.idle_since));
        if !reader.input().is_empty() {
            let deadline = *began.get_or_insert_with(Instant::now) + config.header_timeout();
            let deadline =
                closing.map_or(deadline, |since| deadline.min(since + 2 * CLOSING_GRACE));
            let too_slow = || End::InvalidHead(Failure::Status(StatusCode::REQUEST_TIMEOUT));
            return timer.poll(cx, deadline).map(|()| Err(too_slow()));
        }
        let deadline = self.idle_since + self.client.idle_timeout(config);
        let deadline = closing.map_or(deadline, |since| deadline.min(since + CLOSING_GRACE));
        // A subrequest that is still running shares the client.
        if park_at < deadline && closing.is_none() && Rc::strong_count(&self.client) == 1 {
            return timer.poll(cx, park_at).map(|()| Err(End::Idle(deadline)));
        }
        timer.poll(cx, deadline).map(|()| Err(End::AfterResponse(AfterResponse::Close)))
    }

    async fn end(self, end: End) {
        let Self { reader, client, guards, .. } = self;
        let Some(reader) = Rc::into_inner(reader) else { return };
        let mut channel = reader.into_inner().into_channel();
        match end {
            End::Idle(deadline) => {
                let Some(client) = Rc::into_inner(client) else { return };
                let worker = client.worker.clone();
                let parked = Parked { channel: channel.suspend(), client, guards };
                worker.idle_clients.park(Box::new(parked), deadline);
            }
            End::Http2Preface => Box::pin(http2::serve(channel, client)).await,
            End::InvalidHead(failure) => {
                record_invalid_request(&client, &failure);
                let response = http1_request::encode_refusal(&failure);
                let _ = tokio::time::timeout(CLOSING_GRACE, channel.write_all(&response)).await;
                linger(&mut channel, &client).await;
            }
            End::AfterResponse(AfterResponse::Upgrade(tunnel, _permits)) => {
                let relay = &mut Relay::new(channel, tunnel.upstream);
                let drain = &client.worker.drain;
                tunnel::run(relay, TrafficPattern::Unknown, tunnel.idle_timeout, drain, None).await;
            }
            End::AfterResponse(AfterResponse::Linger) => linger(&mut channel, &client).await,
            End::AfterResponse(AfterResponse::Reset) => {}
            End::AfterResponse(AfterResponse::Close | AfterResponse::KeepAlive) => {
                let cx = &mut Context::from_waker(Waker::noop());
                if channel.stream().poll_readable(cx).is_ready() {
                    linger(&mut channel, &client).await;
                } else if channel.is_tls() {
                    channel.linger(LINGER).await;
                }
            }
        }
    }
}

/// Discards what the client still sends, as `lingering_time` and `lingering_timeout` say.
async fn linger(channel: &mut Channel, client: &Client) {
    let (time, timeout) = {
        let config = &client.listener.get().config;
        let time = config.lingering_time.map_or(LINGER, |time| time.0);
        (time, config.lingering_timeout.map_or(time, NonZeroDuration::get))
    };
    channel.linger_until_silent(time, timeout).await;
}

/// All that an idle connection keeps in memory.
struct Parked {
    channel: SuspendedChannel,
    client: Client,
    guards: Guards,
}

impl AsFd for Parked {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Idle for Parked {
    fn is_closing(&self) -> bool {
        self.client.listener.closing_since().is_some()
    }

    fn resume(self: Box<Self>, deadline: Instant) {
        let Self { channel, client, guards } = *self;
        let now = Instant::now();
        let timeout = client.idle_timeout(&client.listener.get().config);
        // A reload may have shortened the timeout since the deadline was set.
        let idle_since = deadline.checked_sub(timeout).map_or(now, |since| since.min(now));
        match channel.resume() {
            Ok(mut channel) => {
                channel.meter.traffic = Some(client.listener.get().traffic.clone());
                let connection = Connection::new(channel, Rc::new(client), guards);
                runtime::spawn(Connection { idle_since, ..connection }.serve());
            }
            Err(error) => warn_throttled!("cannot serve a connection: {error}"),
        }
    }
}

/// Parking and resuming cost four system calls. A busy client is never idle this long, and an idle
/// one rarely pays that cost.
const PARK_AFTER: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parked_client_fits_into_224_bytes() {
        assert!(size_of::<Parked>() <= 224, "{} bytes", size_of::<Parked>());
    }
}
