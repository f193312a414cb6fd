//! `protocol = "udp"`: each client socket gets an upstream socket of its own, until it falls idle.

use std::{
    io,
    net::SocketAddr,
    os::fd::AsFd,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use socket2::Socket;

use super::{Sockets, flow_table::FlowTable};
use crate::{
    net::{
        datagram::{Left, Token, is_refusal, send_all},
        dial::{self, DialError},
    },
    observe::{DropReason, ListenerCounters, PerWorker},
    proxy::Listener,
    sys::{Inbox, Outgoing, ReturnPath},
    upstream::Unreachable,
};

pub struct Flows<'s> {
    sockets: &'s Sockets,
    table: FlowTable<ReturnPath, Flow>,
}

struct Flow {
    socket: Socket,
    client: ReturnPath,
    upstream: SocketAddr,
    /// Whether the client had the last word.
    unanswered: bool,
    /// Kept while it is the only datagram of the flow, to go elsewhere if the upstream refuses it.
    opener: Option<Box<Opener>>,
    counters: Arc<PerWorker<ListenerCounters>>,
}

struct Opener {
    payload: Box<[u8]>,
    refused_by: Vec<SocketAddr>,
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.counters.local().open_flows.lower();
    }
}

impl<'s> Flows<'s> {
    pub fn new(sockets: &'s Sockets) -> Self {
        Self { sockets, table: FlowTable::new() }
    }

    pub fn handle_requests(&mut self, listener: &Listener, inbox: &mut Inbox, now: Instant) {
        let (clients, datagrams): (Vec<_>, Vec<_>) = inbox
            .datagrams()
            .map(|datagram| (datagram.path, Outgoing { path: None, payload: datagram.payload }))
            .unzip();
        let mut rest = datagrams.as_slice();
        for run in clients.chunk_by(|a, b| a == b) {
            let (datagrams, later) = rest.split_at(run.len());
            rest = later;
            self.forward(listener, run[0], datagrams, now);
        }
    }

    /// Sends on consecutive datagrams of one client.
    fn forward(
        &mut self,
        listener: &Listener,
        client: ReturnPath,
        datagrams: &[Outgoing<'_>],
        now: Instant,
    ) {
        let known = self.table.find(&client).filter(|(_, flow)| listener.pool.keeps(flow.upstream));
        let Some((token, _)) = known else {
            return self.open(listener, client, datagrams, Vec::new(), now);
        };
        if let Some((unsent, refused_by)) = self.send(listener, token, datagrams, now) {
            self.open(listener, client, &datagrams[unsent..], vec![refused_by], now);
        }
    }

    /// Starts a flow with `datagrams`, on an upstream that has not refused them yet.
    fn open(
        &mut self,
        listener: &Listener,
        client: ReturnPath,
        mut datagrams: &[Outgoing<'_>],
        mut refused_by: Vec<SocketAddr>,
        now: Instant,
    ) {
        let mut why = if refused_by.is_empty() {
            Unreachable::Empty
        } else {
            Unreachable::Dial(DialError::Refused)
        };
        while refused_by.len() < MAX_ATTEMPTS
            && let Some(upstream) = listener.pool.pick(&refused_by)
        {
            let error = match self.insert(listener, client, upstream.address, now) {
                Ok(token) => match self.send(listener, token, datagrams, now) {
                    None => return self.keep_opener(token, datagrams, refused_by, now),
                    Some((unsent, _)) => {
                        datagrams = &datagrams[unsent..];
                        DialError::Refused
                    }
                },
                Err(error @ DialError::Local(_)) => error,
                Err(error) => {
                    listener.pool.report_failure(upstream, &error);
                    error
                }
            };
            refused_by.push(upstream.address);
            why = Unreachable::Dial(error);
        }
        for _ in datagrams {
            listener.drop_unreachable(&why);
        }
    }

    /// New clients are never locked out: at any limit, the flow that has been idle longest gives way.
    fn insert(
        &mut self,
        listener: &Listener,
        client: ReturnPath,
        upstream: SocketAddr,
        now: Instant,
    ) -> Result<Token, DialError> {
        while self.table.len() >= listener.flows_per_worker && self.evict_oldest(listener) {}
        let socket = match dial::udp(upstream) {
            Err(DialError::Local(_)) if self.evict_oldest(listener) => dial::udp(upstream)?,
            socket => socket?,
        };
        self.sockets.upstreams.add(&socket, self.table.next_token())?;
        let counters = listener.counters.clone();
        counters.local().flows.add(1);
        counters.local().open_flows.raise();
        Ok(self.table.insert(
            client,
            Flow { socket, client, upstream, unanswered: false, opener: None, counters },
            now,
        ))
    }

    fn evict_oldest(&mut self, listener: &Listener) -> bool {
        let evicted = self.table.oldest().and_then(|(token, _)| self.table.remove(token));
        evicted.inspect(|_| listener.counters.local().evicted_flows.add(1)).is_some()
    }

    fn keep_opener(
        &mut self,
        token: Token,
        datagrams: &[Outgoing<'_>],
        refused_by: Vec<SocketAddr>,
        now: Instant,
    ) {
        if let ([only], Some(flow)) = (datagrams, self.table.touch(token, now))
            && only.payload.len() <= MAX_OPENER
        {
            flow.opener = Some(Box::new(Opener { payload: only.payload.into(), refused_by }));
        }
    }

    /// If the upstream turns out to have refused the flow, ends it, and gives the index of the first
    /// datagram not sent and the upstream's address.
    fn send(
        &mut self,
        listener: &Listener,
        token: Token,
        datagrams: &[Outgoing<'_>],
        now: Instant,
    ) -> Option<(usize, SocketAddr)> {
        let flow = self.table.touch(token, now)?;
        flow.unanswered = true;
        flow.opener = None;
        let delivery = send_all(&flow.socket, datagrams);
        listener.count_drops(DropReason::SendFailed, delivery.dropped);
        let (index, error) = delivery.refused?;
        Some((index, self.end_refused(listener, token, error)?.upstream))
    }

    fn end_refused(&mut self, listener: &Listener, token: Token, error: io::Error) -> Option<Flow> {
        let flow = self.table.remove(token)?;
        if let Some(upstream) = listener.pool.find(flow.upstream) {
            listener.pool.report_failure(upstream, &DialError::from(error));
        }
        Some(flow)
    }

    /// Passes on the replies that are waiting, those of many flows in one batch.
    pub fn poll_replies(
        &mut self,
        cx: &mut Context<'_>,
        listener: &Listener,
        inbox: &mut Inbox,
        now: Instant,
    ) -> Poll<()> {
        let sockets = self.sockets;
        let mut clients = Vec::new();
        inbox.clear();
        let polled = sockets.upstreams.poll_each(cx, |token| {
            self.receive(listener, token, inbox, &mut clients, now);
            if !inbox.is_full() {
                return Left::Nothing;
            }
            sockets.reply(listener, inbox, &mut clients);
            Left::More
        });
        sockets.reply(listener, inbox, &mut clients);
        polled
    }

    /// Adds one flow's replies to `inbox`, and for each its client to `clients`.
    fn receive(
        &mut self,
        listener: &Listener,
        token: Token,
        inbox: &mut Inbox,
        clients: &mut Vec<ReturnPath>,
        now: Instant,
    ) {
        let Some(flow) = self.table.touch(token, now) else { return };
        match inbox.receive(flow.socket.as_fd()) {
            Ok(()) => {
                clients.resize(inbox.len(), flow.client);
                flow.unanswered = false;
                flow.opener = None;
                if let Some(upstream) = listener.pool.find(flow.upstream) {
                    upstream.report_success();
                }
            }
            Err(error) if is_refusal(&error) => {
                let Some(mut flow) = self.end_refused(listener, token, error) else { return };
                if let Some(mut opener) = flow.opener.take() {
                    opener.refused_by.push(flow.upstream);
                    let datagram = Outgoing { path: None, payload: &opener.payload };
                    self.open(listener, flow.client, &[datagram], opener.refused_by, now);
                }
            }
            Err(_) => {}
        }
    }

    pub fn handle_time(&mut self, listener: &Listener, now: Instant) {
        while let Some((token, idle_since)) = self.table.oldest()
            && idle_since + listener.config.idle_timeout() <= now
        {
            self.table.remove(token);
        }
    }

    /// When [`Self::handle_time`] is next due.
    pub fn deadline(&self, listener: &Listener) -> Option<Instant> {
        self.table.oldest().map(|(_, idle_since)| idle_since + listener.config.idle_timeout())
    }

    /// Whether a datagram sent within the last `span` is still unanswered.
    pub fn awaits_reply(&self, now: Instant, span: Duration) -> bool {
        self.table
            .newest_first()
            .take_while(|&(_, used)| now < used + span)
            .any(|(flow, _)| flow.unanswered)
    }
}

impl Sockets {
    /// Sends each datagram of `inbox` to the client at its index, and empties both.
    fn reply(&self, listener: &Listener, inbox: &mut Inbox, clients: &mut Vec<ReturnPath>) {
        let replies = inbox.datagrams().zip(clients.drain(..));
        let replies: Vec<_> = replies
            .map(|(reply, client)| Outgoing { path: Some(client), payload: reply.payload })
            .collect();
        listener.count_drops(DropReason::SendFailed, self.clients.send(&replies).dropped);
        inbox.clear();
    }
}

/// Upstreams tried for one datagram.
const MAX_ATTEMPTS: usize = 8;

/// What fits in one Ethernet frame, which nearly all requests do.
const MAX_OPENER: usize = 1472;
