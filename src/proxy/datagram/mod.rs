//! What the datagram protocols share. On each worker, one task serves a listening socket and all
//! its upstream sockets.
//!
//! This file is that task's receive loop. It reads requests in batches, applies the ingress filter,
//! and sends replies in batches. A [`Forwarder`] handles each datagram in between, and `udp`, `dns`
//! and `ntp` each implement one.

mod client;
mod context;
pub(super) mod flow_limit;
pub mod flow_table;
mod handover;
pub(super) mod offload;
pub mod pending;
pub(super) mod shared_sockets;

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    pin::pin,
    rc::Rc,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use socket2::Socket;

pub(super) use self::{
    client::{Client, Request},
    context::PollContext,
    handover::SavedKey,
};
pub use self::{
    flow_limit::FlowLimit,
    handover::{DetachedFlow, SavedFlow},
};
use self::{flow_limit::LimitHandle, handover::Control};
use super::{Listener, LiveListener};
use crate::{
    config::Protocol,
    net::{
        buffers::BufferSizes,
        datagram::{ClientSocket, Remaining, SocketSet, SocketToken, with_recv_batch},
    },
    observe::{DropReason, warn_throttled},
    runtime::{DeadlineTimer, wake_after_io_poll},
    sys::{BATCH_SIZE, Outgoing, RecvBatch, ReturnPath},
};

/// One worker's sockets for one listening address.
pub struct Sockets {
    /// The address that the listening socket is bound to.
    pub(super) bound: SocketAddr,
    clients: ClientSocket,
    pub(super) upstreams: SocketSet,
    /// Shared with the other workers.
    flow_limit: Arc<FlowLimit>,
    control: Control,
}

impl Sockets {
    pub fn new(socket: Socket, flow_limit: Arc<FlowLimit>) -> io::Result<Self> {
        let bound = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
        Ok(Self {
            bound,
            clients: ClientSocket::new(socket)?,
            upstreams: SocketSet::new()?,
            flow_limit,
            control: Control::default(),
        })
    }
}

impl AsRef<ClientSocket> for Sockets {
    fn as_ref(&self) -> &ClientSocket {
        &self.clients
    }
}

/// Gives the listening socket.
impl AsFd for Sockets {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.clients.as_fd()
    }
}

/// The part of a datagram proxy that depends on the protocol.
pub(super) trait Forwarder {
    /// Forwards a batch of requests from clients.
    fn handle_requests(&mut self, context: PollContext<'_>, requests: &[Request<'_>]);

    /// Reads the upstream socket `token` into `batch`. For each datagram that this adds, it appends
    /// the client's return path to `clients`, or `None` if the datagram is to be dropped.
    fn receive(
        &mut self,
        context: PollContext<'_>,
        token: SocketToken,
        batch: &mut RecvBatch,
        clients: &mut Vec<Option<ReturnPath>>,
    );

    /// Handles timeouts and evictions, and returns the next deadline. It is called after every
    /// round of the receive loop.
    fn handle_time(&mut self, context: PollContext<'_>) -> Option<Instant>;

    /// Returns whether a request that was sent at or after `since` may still get a reply.
    fn awaits_reply(&self, since: Instant) -> bool;

    /// Returns how many datagrams the kernel has dropped on upstream sockets since the last call.
    fn take_kernel_drops(&mut self) -> u64;

    /// Gives up the flows that have to move to the other process of an upgrade. A protocol that
    /// balances each request separately has none.
    fn detach_flows(&mut self, _context: PollContext<'_>) -> Vec<DetachedFlow> {
        Vec::new()
    }

    /// Takes over flows that [`Self::detach_flows`] has returned, in this process or another.
    fn attach_flows(&mut self, _context: PollContext<'_>, _flows: Vec<DetachedFlow>) {}
}

/// Runs the receive loop until the listener is closing and no more replies are expected.
pub(super) async fn serve<F: Forwarder>(
    sockets: Rc<Sockets>,
    live: Rc<LiveListener>,
    new_forwarder: impl FnOnce(LimitHandle) -> F,
) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    sockets.control.register(waker.clone());
    let limit = sockets.flow_limit.join(waker);
    let forwarder = new_forwarder(limit);
    let mut driver =
        Driver { forwarder, buffers: None, next_drop_check: None, clients: Vec::new() };
    let mut was_reading = false;
    let sleep = pin!(tokio::time::sleep(Duration::ZERO));
    let mut timer = DeadlineTimer::new(sleep);
    let poll = |cx: &mut Context<'_>| {
        let listener = live.get();
        let drain_deadline =
            live.closing_since().map(|since| since + drain_timeout(&sockets, &listener));
        let reads_requests = drain_deadline.is_none() && !sockets.control.is_paused();
        if std::mem::replace(&mut was_reading, reads_requests) && !reads_requests {
            stop_offloading(&listener);
        }
        driver.size_buffers(&sockets, &listener);
        let start = Instant::now();
        let mut now = start;
        for _ in 0..ROUNDS_PER_POLL {
            let context =
                PollContext { listener: &listener, pool: &listener.pool, sockets: &sockets, now };
            sockets.control.run_pending(&mut driver.forwarder, context);
            let busy = with_recv_batch(|batch| {
                // Replies go first, because dropping one wastes the work spent on its request.
                let got_replies = driver.poll_replies(cx, context, batch).is_ready();
                let got_requests =
                    reads_requests && driver.poll_requests(cx, context, batch).is_ready();
                got_replies || got_requests
            });
            if busy {
                driver.next_drop_check.get_or_insert(context.now + DROP_CHECK_INTERVAL);
            }
            let due = driver.handle_time(context);
            if drain_deadline.is_some_and(|deadline| driver.is_drained(context, deadline)) {
                driver.expire_open_queries(context);
                return Poll::Ready(());
            }
            if !busy {
                let Some(deadline) = earliest([due, drain_deadline]) else { return Poll::Pending };
                ready!(timer.poll(cx, deadline));
            }
            now = Instant::now();
            if now >= start + TIME_SLICE {
                break;
            }
        }
        wake_after_io_poll(cx);
        Poll::Pending
    };
    live.drive(poll).await;
}

/// The state of the receive loop.
struct Driver<F> {
    forwarder: F,
    /// The buffer sizes that were last set on the listening socket.
    buffers: Option<BufferSizes>,
    /// When to read the kernel's drop counters next. `None` while there is no traffic.
    next_drop_check: Option<Instant>,
    /// The client for each reply in the current batch.
    clients: Vec<Option<ReturnPath>>,
}

impl<F: Forwarder> Driver<F> {
    /// Reads one batch of requests, and forwards those that pass the ingress filter.
    fn poll_requests(
        &mut self,
        cx: &mut Context<'_>,
        context: PollContext<'_>,
        batch: &mut RecvBatch,
    ) -> Poll<()> {
        ready!(context.sockets.clients.poll_receive(cx, batch));
        let mut requests = Vec::with_capacity(BATCH_SIZE);
        requests.extend(batch.datagrams().filter_map(|datagram| Request::admit(context, datagram)));
        let bytes = requests.iter().map(|request| request.payload.len() as u64).sum();
        context.listener.traffic.local().received.add(bytes);
        self.forwarder.handle_requests(context, &requests);
        Poll::Ready(())
    }

    /// Forwards the replies that are waiting. Replies from many upstream sockets share one batch.
    fn poll_replies(
        &mut self,
        cx: &mut Context<'_>,
        context: PollContext<'_>,
        batch: &mut RecvBatch,
    ) -> Poll<()> {
        batch.clear();
        let polled = context.sockets.upstreams.poll_each(cx, |token| {
            self.forwarder.receive(context, token, batch, &mut self.clients);
            if !batch.is_full() {
                return Remaining::Nothing;
            }
            self.send_replies(context, batch);
            Remaining::More
        });
        self.send_replies(context, batch);
        polled
    }

    /// Sends each reply in `batch` to its client, counts those that have none, and empties `batch`.
    fn send_replies(&mut self, context: PollContext<'_>, batch: &mut RecvBatch) {
        let received = self.clients.len();
        let addressed =
            batch.datagrams().zip(self.clients.drain(..)).filter(|(_, client)| client.is_some());
        let mut replies = Vec::with_capacity(received);
        replies.extend(addressed.map(|(reply, path)| Outgoing { path, payload: reply.payload }));
        context.listener.count_drops(DropReason::UnmatchedReply, (received - replies.len()) as u64);
        context.reply(&replies);
        batch.clear();
    }

    /// Counts the kernel's drops if that is due, runs the forwarder's timers, and returns the next
    /// deadline.
    fn handle_time(&mut self, context: PollContext<'_>) -> Option<Instant> {
        if self.next_drop_check.is_some_and(|due| due <= context.now) {
            self.next_drop_check = None;
            let dropped =
                context.sockets.clients.take_kernel_drops() + self.forwarder.take_kernel_drops();
            context.listener.count_drops(DropReason::Kernel, dropped);
        }
        earliest([self.forwarder.handle_time(context), self.next_drop_check])
    }

    /// Returns whether a closing listener can stop waiting for replies.
    fn is_drained(&self, context: PollContext<'_>, deadline: Instant) -> bool {
        let PollContext { sockets, listener, now, .. } = context;
        let recently = now.checked_sub(drain_timeout(sockets, listener)).unwrap_or(now);
        deadline <= now || !self.forwarder.awaits_reply(recently)
    }

    /// Times out the DNS and NTP requests that are still open, so that they are counted and logged.
    fn expire_open_queries(&mut self, context: PollContext<'_>) {
        let config = &context.listener.config;
        if config.protocol != Protocol::Udp {
            let now = context.now + config.response_timeout();
            self.forwarder.handle_time(PollContext { now, ..context });
        }
    }

    /// Sets the listening socket's buffer sizes at the start, and when a reload changes them.
    fn size_buffers(&mut self, sockets: &Sockets, listener: &Listener) {
        let buffers = BufferSizes::for_listener(&listener.config);
        if self.buffers.replace(buffers) != Some(buffers)
            && let Err(capped) = buffers.with_large_default().apply(&sockets.clients)
        {
            warn_throttled!(listener = %listener.name, "{capped}");
        }
    }
}

/// Keeps the fast path from taking requests that this loop would no longer read, and fetches its
/// last events, so that the loop knows which replies to wait for.
fn stop_offloading(listener: &Listener) {
    if let Some(listener) = listener.fast_listener() {
        listener.path.invalidate();
        listener.path.read_events();
    }
}

/// Returns how long a closing listener waits for replies. While it is paused, another process
/// serves the socket, so a longer wait delays no client.
fn drain_timeout(sockets: &Sockets, listener: &Listener) -> Duration {
    if sockets.control.is_paused() {
        listener.config.response_timeout().max(DRAIN_TIMEOUT)
    } else {
        DRAIN_TIMEOUT
    }
}

/// Returns the earliest of the deadlines that are set.
pub(super) fn earliest<const N: usize>(times: [Option<Instant>; N]) -> Option<Instant> {
    times.into_iter().flatten().min()
}

/// The most rounds before the task yields, so that a flood cannot starve the worker's other
/// listeners. A round handles one batch in each direction.
const ROUNDS_PER_POLL: usize = 4;

/// The task also yields after this long, because rounds that copy large datagrams or open new flows
/// are slow.
const TIME_SLICE: Duration = Duration::from_millis(1);

/// The most sockets that expiry or eviction closes in one round. Each close takes microseconds, and
/// thousands can be due at once, for example after a reload.
pub(super) const CLOSES_PER_ROUND: usize = 64;

/// How long a graceful shutdown waits for replies. It is short, because UDP gives no sign of
/// whether any will come.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// How often the kernel's drop counters are read while there is traffic. Each read costs a system
/// call for each socket, and the metric lags by up to this long.
const DROP_CHECK_INTERVAL: Duration = Duration::from_secs(1);
