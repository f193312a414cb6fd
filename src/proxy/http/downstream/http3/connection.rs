//! An HTTP/3 client's connection: its admission, its timeouts and its graceful close.

use std::{
    cell::Cell,
    fmt::Display,
    future::poll_fn,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use super::{control::ControlStreams, request};
use crate::{
    config,
    net::quic::{self, Closed, Opened},
    observe::DropReason,
    proxy::{
        Listener, LiveListener, OpenConnection,
        accept::{self, CLOSING_GRACE},
        http::{
            client::{Client, WorkerState},
            downstream::streams::{Stream, Streams},
        },
    },
    runtime::{self, Timer, pin_in_box},
    session::{ErrorEntry, ErrorKind, TlsInfo},
    wire::{http3::ErrorCode, proxy_protocol::AddressPair},
};

/// A connection whose handshake has begun.
pub struct Accepted {
    pub quic: Rc<quic::Connection>,
    pub addresses: AddressPair,
    /// Set if only the handshake will validate the client's address.
    pub unvalidated: Option<UnvalidatedSlot>,
    pub open: OpenConnection,
    pub listener: Rc<LiveListener>,
    pub worker: Rc<WorkerState>,
}

/// Counts a connection with an unvalidated address until it is dropped.
pub struct UnvalidatedSlot(Rc<Cell<usize>>);

pub async fn serve(mut accepted: Accepted) {
    let quic = accepted.quic.clone();
    // After a failed handshake, the slot is held for as long as the connection's memory is.
    let mut unvalidated = accepted.unvalidated.take();
    let code = serve_requests(accepted, &mut unvalidated).await;
    quic.close(code.unwrap_or(ErrorCode::NoError));
    quic.linger().await;
}

/// Returns the code to close the connection with, if there is a particular one.
async fn serve_requests(
    accepted: Accepted,
    unvalidated: &mut Option<UnvalidatedSlot>,
) -> Option<ErrorCode> {
    let Accepted { quic, addresses, open: _open, listener: live, worker, .. } = accepted;
    let deadline = Instant::now() + live.get().config.header_timeout();
    // Limits, `allow` and early data wait for address validation, because the source may be forged.
    if unvalidated.is_some() {
        handshake(&quic, &live, deadline, quic::Connection::is_established).await?;
        *unvalidated = None;
    }
    let Some((_slot, mut session, rejection)) = accept::admit_quic(&live.get(), addresses) else {
        return Some(ErrorCode::ExcessiveLoad);
    };
    handshake(&quic, &live, deadline, |quic| quic.is_established() || quic.accepts_early_data())
        .await?;

    session.tls = Some(Rc::from(quic.handshake_data()?.downcast::<TlsInfo>().ok()?));
    live.get().counters.local().http3_connections.add(1);
    let Some(control) = ControlStreams::open(&quic, live.get().config.max_header_size()) else {
        return Some(ErrorCode::GeneralProtocolError);
    };
    let mut connection = Connection {
        quic: &quic,
        client: Rc::new(Client::new(session, addresses, rejection, live.clone(), worker)),
        streams: Streams::new(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await),
        control,
        admitted_ip: addresses.client.ip(),
        handshake_deadline: deadline,
        next_stream: 0,
        go_away: GoAway::NotSent,
        all_acked_at: None,
        acked_bytes: 0,
        last_ack: Instant::now(),
        client_idle_timeout: quic.client_idle_timeout().unwrap_or(Duration::MAX),
        last_ping: Instant::now(),
        timer: Timer::default(),
    };
    live.drive(|cx| quic.poll_drive(cx, |cx| connection.poll(cx))).await.ok()
}

/// Drives the handshake until `is_done`. Returns `None` if it fails first.
async fn handshake(
    quic: &quic::Connection,
    live: &LiveListener,
    deadline: Instant,
    is_done: fn(&quic::Connection) -> bool,
) -> Option<()> {
    let timer = Timer::default();
    let poll = |cx: &mut Context<'_>| {
        if is_done(quic) {
            return Poll::Ready(Some(()));
        }
        let grace_end = live.closing_since().map(|since| since + CLOSING_GRACE);
        timer.poll(cx, deadline.min(grace_end.unwrap_or(deadline))).map(|()| None)
    };
    match live.drive(|cx| quic.poll_drive(cx, poll)).await {
        Ok(Some(())) => return Some(()),
        Ok(None) => count_failed_handshake(&live.get(), quic.peer(), &"timed out"),
        Err(Closed::Lost(error)) => count_failed_handshake(&live.get(), quic.peer(), &error),
        Err(Closed::Locally) => {}
    }
    None
}

pub fn count_failed_handshake(listener: &Listener, peer: SocketAddr, cause: &dyn Display) {
    listener.count_drops(DropReason::Handshake, 1);
    let message = format_args!("QUIC handshake failed: {cause}");
    listener.context.log_error(Some(peer.ip()), ErrorEntry::new(ErrorKind::Handshake, &message));
}

struct Connection<'a> {
    quic: &'a Rc<quic::Connection>,
    client: Rc<Client>,
    streams: Rc<Streams>,
    control: ControlStreams,
    /// The client's latest address that `allow` and `deny` have been applied to.
    admitted_ip: IpAddr,
    handshake_deadline: Instant,
    /// The ID of the stream that the next request will have.
    next_stream: u64,
    go_away: GoAway,
    /// When the client acknowledged the last response. It is `None` while one is outstanding.
    all_acked_at: Option<Instant>,
    acked_bytes: u64,
    /// When `acked_bytes` last rose.
    last_ack: Instant,
    client_idle_timeout: Duration,
    last_ping: Instant,
    timer: Timer,
}

/// The steps of a graceful close (RFC 9114, section 5.2). Each has the time of the first GOAWAY.
#[derive(Clone, Copy)]
enum GoAway {
    NotSent,
    /// The client is to begin no request, but those that are on their way are still served.
    Announced(Instant),
    /// Later requests are rejected.
    Final(Instant),
}

impl Connection<'_> {
    /// Returns `Ready` with the code to close the connection with.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<ErrorCode> {
        let listener = self.client.listener.get();
        let config = &listener.config;
        if self.streams.take_excess_cancellations(config) {
            let message = "closed an HTTP/3 connection that cancels requests too fast";
            listener.context.log_error(
                Some(self.client.connection.client.ip()),
                ErrorEntry::new(ErrorKind::OverLimit, &message),
            );
            return Poll::Ready(ErrorCode::ExcessiveLoad);
        }
        if !self.admits_current_address(&listener) {
            // `RequestRejected` would promise that no request has been processed.
            return Poll::Ready(ErrorCode::RequestCancelled);
        }
        self.accept_streams();
        loop {
            let next = self.handle_time(config, Instant::now());
            if let Poll::Ready(code) = self.control.poll(cx) {
                return Poll::Ready(code);
            }
            let Some(next) = next else { return Poll::Ready(ErrorCode::NoError) };
            std::task::ready!(self.timer.poll(cx, next));
        }
    }

    /// Applies `allow` and `deny` to a client that has moved to another address.
    fn admits_current_address(&mut self, listener: &Listener) -> bool {
        let ip = self.quic.peer().ip();
        let has_moved = std::mem::replace(&mut self.admitted_ip, ip) != ip;
        !has_moved || listener.config.rules.has_real_ip() || listener.admits(ip)
    }

    fn accept_streams(&mut self) {
        while let Some(opened) = self.quic.accept_stream() {
            match opened {
                Opened::Unidirectional(stream) => self.control.add(stream),
                Opened::Bidirectional(mut sending, mut receiving)
                    if matches!(self.go_away, GoAway::Final(_)) =>
                {
                    sending.reset(ErrorCode::RequestRejected);
                    receiving.stop(ErrorCode::RequestRejected);
                    self.control.table.borrow_mut().cancel_stream(sending.id());
                }
                Opened::Bidirectional(sending, receiving) => {
                    self.next_stream = sending.id() + STREAM_ID_STEP;
                    let stream = Stream::open(&self.client, &self.streams);
                    let table = self.control.table.clone();
                    runtime::spawn(pin_in_box(|| {
                        request::serve(stream, sending, receiving, table)
                    }));
                }
            }
        }
    }

    /// Does what is due, and returns the next deadline. Returns `None` if it is time to close.
    fn handle_time(&mut self, config: &config::Listener, now: Instant) -> Option<Instant> {
        let handshake = (!self.quic.is_established()).then_some(self.handshake_deadline);
        self.record_acks(now);
        let close = self.close_deadline(config);
        let close = handshake.into_iter().chain(close).min();
        let go_away = self.advance_go_away(config, now);
        if close.is_some_and(|deadline| deadline <= now) {
            return None;
        }
        [close, go_away, Some(self.keep_alive(config, now))].into_iter().flatten().min()
    }

    /// Sends the GOAWAY that is due, and returns when the next one is.
    fn advance_go_away(&mut self, config: &config::Listener, now: Instant) -> Option<Instant> {
        if matches!(self.go_away, GoAway::NotSent) {
            let due = self.go_away_deadline(config, now)?;
            if now < due {
                return Some(due);
            }
            self.control.send_go_away(LAST_STREAM_ID);
            self.go_away = GoAway::Announced(now);
        }
        let GoAway::Announced(sent) = self.go_away else { return None };
        if now < sent + CLOSING_GRACE {
            return Some(sent + CLOSING_GRACE);
        }
        self.control.send_go_away(self.next_stream);
        self.go_away = GoAway::Final(sent);
        None
    }

    /// Returns when the graceful close begins, unless a request comes first.
    fn go_away_deadline(&self, config: &config::Listener, now: Instant) -> Option<Instant> {
        let is_finished = self.client.should_close(config) || self.client.rejection.is_some();
        let has_had_request = self.next_stream > 0;
        let idle_since = self.streams.last_ended();
        if is_finished {
            // A client that has only just connected would fail its first request.
            return Some(if has_had_request { now } else { idle_since + CLOSING_GRACE });
        }
        (!self.streams.is_busy()).then(|| idle_since + self.client.idle_timeout(config))
    }

    /// Records what the client has acknowledged since the last poll.
    fn record_acks(&mut self, now: Instant) {
        let is_all_acked = self.quic.unfinished_streams() <= self.control.own_stream_count();
        self.all_acked_at = is_all_acked.then(|| self.all_acked_at.unwrap_or(now));
        let acked_bytes = self.quic.acked_bytes();
        if self.acked_bytes < acked_bytes {
            self.acked_bytes = acked_bytes;
            self.last_ack = now;
        }
    }

    /// Returns when a connection that has sent GOAWAY is closed.
    fn close_deadline(&self, config: &config::Listener) -> Option<Instant> {
        let (GoAway::Announced(sent) | GoAway::Final(sent)) = self.go_away else { return None };
        if self.streams.is_busy() {
            return None;
        }
        let last_progress = self.last_ack.max(self.streams.last_ended());
        let responses_end = match self.all_acked_at {
            // A client may drop what it has received but not read when the connection closes.
            Some(all_acked_at) => all_acked_at + CLOSING_GRACE,
            None if self.client.listener.closing_since().is_some() => {
                last_progress + config.write_timeout().min(MAX_SILENCE_WHILE_CLOSING)
            }
            None => last_progress + config.write_timeout(),
        };
        Some(responses_end.max(sent + CLOSING_GRACE))
    }

    /// Keeps QUIC's idle timeout, on either side, from ending a request that waits for its
    /// upstream. Returns when this has to be called again.
    fn keep_alive(&mut self, config: &config::Listener, now: Instant) -> Instant {
        if !self.streams.is_busy() {
            self.last_ping = now;
            return now + config.idle_timeout().max(config.keep_alive_timeout());
        }
        let idle_timeout = config.idle_timeout().min(self.client_idle_timeout);
        let interval = (idle_timeout / 2).clamp(MIN_PING_INTERVAL, MAX_PING_INTERVAL);
        if self.last_ping + interval <= now {
            self.quic.ping();
            self.last_ping = now;
        }
        self.last_ping + interval
    }
}

impl UnvalidatedSlot {
    pub fn new(count: &Rc<Cell<usize>>) -> Self {
        count.update(|count| count + 1);
        Self(count.clone())
    }
}

impl Drop for UnvalidatedSlot {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

/// The two lowest bits of a stream's ID give its kind.
const STREAM_ID_STEP: u64 = 4;

/// The highest ID that a request's stream can have.
const LAST_STREAM_ID: u64 = (1 << 62) - STREAM_ID_STEP;

/// Browsers and NAT devices give up on a silent connection after 30 s.
const MAX_PING_INTERVAL: Duration = Duration::from_secs(10);

/// This bounds the packets that a very short idle timeout can cause.
const MIN_PING_INTERVAL: Duration = Duration::from_millis(250);

/// A closing listener waits this long for a client that acknowledges nothing. Otherwise one client
/// that has vanished would make every shutdown take its whole timeout.
const MAX_SILENCE_WHILE_CLOSING: Duration = Duration::from_secs(5);
