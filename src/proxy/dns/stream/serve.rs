//! Serves a client's connection. Its queries may be pipelined, and each answer is sent when it
//! arrives.

use std::{
    io,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Instant,
};

use futures_util::future::LocalBoxFuture;
use tokio::io::AsyncWrite;

use super::{
    StreamForwarders,
    client::StreamClient,
    dedicated::{DedicatedConnection, DedicatedRequest},
    forwarder::{Recipient, StreamForwarder},
    framed::{Framed, Input},
};
use crate::{
    net::accept::Accepted,
    proxy::{
        LiveListener, WorkerListener,
        accept::{self, CLOSING_GRACE, ClientConnection},
        dns::decide::Decision,
    },
    runtime::Timer,
    wire::dns::Message,
};

/// Serves one client connection until it ends.
pub async fn serve(accepted: Accepted, live: Rc<LiveListener>, forwarders: Rc<StreamForwarders>) {
    let Some(ClientConnection {
        client_stream, addresses, connection_slot: _slot, connection, ..
    }) = Box::pin(accept::handshake(accepted, &live)).await
    else {
        return;
    };
    let Ok(mut channel) = client_stream.into_channel() else { return };
    let mut stream = {
        let listener = live.get();
        channel.meter.traffic = Some(listener.traffic.clone());
        // A listener that a reload has removed still serves the connections in its backlog.
        let forwarder = forwarders.named(&listener.name);
        let local_port = connection.local.port();
        DnsStream {
            framed: Framed::new(channel),
            client: StreamClient::new(&listener, connection, addresses, local_port).await,
            forwarder: forwarder.unwrap_or_else(|| StreamForwarder::new(live.clone())),
            reading: Reading::FirstQuery,
            dedicated: Dedicated::default(),
            last_progress: Instant::now(),
        }
    };
    let timer = Timer::default();
    let ended = live.drive(|cx| stream.poll(cx, &live, &timer)).await;
    let mut channel = stream.framed.channel;
    drop((stream.client, stream.dedicated));
    if ended.is_ok() {
        // Use a lingering close: the client may have sent more than we read, and a reset could
        // destroy answers that it has not read yet.
        Box::pin(channel.linger(CLOSING_GRACE)).await;
    } else {
        // Send a TLS close_notify if that is possible without waiting.
        let _ = Pin::new(&mut channel).poll_shutdown(&mut Context::from_waker(Waker::noop()));
    }
}

struct DnsStream {
    framed: Framed,
    client: Rc<StreamClient>,
    forwarder: Rc<StreamForwarder>,
    reading: Reading,
    dedicated: Dedicated,
    /// When a whole message was last read, or anything was written. A client cannot stay connected
    /// by trickling in an incomplete message.
    last_progress: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    FirstQuery,
    FurtherQueries,
    /// Nothing more is read, but the open queries still get their answers.
    Ended,
}

/// The messages that need an upstream connection of their own. They are relayed one at a time.
#[derive(Default)]
struct Dedicated {
    running: Option<LocalBoxFuture<'static, Option<DedicatedConnection>>>,
    next: Option<Box<DedicatedRequest>>,
    kept: Option<Box<DedicatedConnection>>,
}

impl DnsStream {
    /// Returns `Ok` when the connection can be closed without the loss of an answer.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        live: &LiveListener,
        timer: &Timer,
    ) -> Poll<io::Result<()>> {
        let listener = live.get();
        let now = Instant::now();
        // A client that never pauses has to be stopped between two of its queries.
        if live.closing_since().is_some_and(|since| since + CLOSING_GRACE <= now) {
            self.reading = Reading::Ended;
        }
        self.read_and_write(cx, &listener, now)?;

        let is_waiting = self.client.open_queries() > 0 || self.dedicated.running.is_some();
        let is_flushed = self.client.outgoing.borrow().is_empty() && self.framed.is_flushed();
        let is_closing = live.closing_since().is_some();
        let is_between_queries =
            self.reading == Reading::FurtherQueries && !self.framed.has_input();
        if is_flushed && is_waiting {
            // Each open query has a timeout of its own.
            return Poll::Pending;
        }
        if is_flushed && (self.reading == Reading::Ended || (is_closing && is_between_queries)) {
            return Poll::Ready(Ok(()));
        }
        let is_in_transfer = self.dedicated.running.is_some();
        let timeout = if is_closing && !is_in_transfer {
            CLOSING_GRACE
        } else {
            listener.config.idle_timeout()
        };
        timer.poll(cx, self.last_progress + timeout).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    /// Reads queries and writes answers, until neither is possible. The answers that are ready
    /// together are written together.
    fn read_and_write(
        &mut self,
        cx: &mut Context<'_>,
        listener: &Rc<WorkerListener>,
        now: Instant,
    ) -> io::Result<()> {
        loop {
            self.dedicated.poll(cx, &self.client);
            if self.has_room_for_query() {
                if self.handle_next_message(listener, now) {
                    self.last_progress = now;
                    continue;
                }
                if self.reading != Reading::Ended
                    && let Poll::Ready(input) = self.framed.poll_read(cx)?
                {
                    if input == Input::Eof {
                        self.reading = Reading::Ended;
                    }
                    continue;
                }
            }
            if !self.framed.write(cx, &mut self.client.outgoing.borrow_mut())? {
                return Ok(());
            }
            self.last_progress = now;
        }
    }

    fn has_room_for_query(&self) -> bool {
        self.client.open_queries() < MAX_OPEN_QUERIES
            && self.client.has_room_for_answers()
            && self.dedicated.next.is_none()
    }

    /// Handles the next message, and returns whether there was one.
    fn handle_next_message(&mut self, listener: &Rc<WorkerListener>, now: Instant) -> bool {
        let Some(message) = self.framed.take_message() else { return false };
        if self.reading == Reading::FirstQuery {
            self.reading = Reading::FurtherQueries;
        }
        let context = self.client.context(listener, now);
        // A reload may have denied the client since it connected.
        let is_admitted = listener.admits(context.client_ip());
        match if is_admitted { context.decide(message) } else { Decision::Drop } {
            Decision::Answer(answer) => self.client.send(&answer),
            Decision::Forward(forward)
                if Message::parse(message).is_some_and(Message::needs_own_connection) =>
            {
                self.dedicated.next = Some(Box::new(DedicatedRequest {
                    listener: listener.clone(),
                    pool: forward.pool.clone(),
                    message: message.to_vec(),
                    began: now,
                }));
            }
            Decision::Forward(forward) => self.forwarder.forward(
                listener,
                Recipient::Stream(self.client.clone()),
                &forward,
                now,
            ),
            Decision::Drop => {
                self.reading = Reading::Ended;
                self.framed.discard_input();
            }
        }
        true
    }
}

impl Dedicated {
    /// Advances the running request, and starts the next one when that has finished.
    fn poll(&mut self, cx: &mut Context<'_>, client: &Rc<StreamClient>) {
        loop {
            if let Some(running) = &mut self.running {
                let Poll::Ready(connection) = running.as_mut().poll(cx) else { return };
                self.kept = connection.map(Box::new);
                self.running = None;
            }
            let Some(request) = self.next.take() else { return };
            let kept = self.kept.take().map(|connection| *connection);
            self.running = Some(Box::pin(request.relay(client.clone(), kept)));
        }
    }
}

/// The limit on the open queries of one connection. A client that never reads can hold this many
/// answers of 64 KiB.
const MAX_OPEN_QUERIES: usize = 64;
