//! HTTP/3 from clients. This file serves a listener's UDP socket, and decides on each attempt to
//! connect. `connection` then has a task for each connection, and `request` one for each request.

mod connection;
mod control;
mod request;

use std::{
    cell::Cell,
    future::poll_fn,
    net::SocketAddr,
    rc::{Rc, Weak},
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use quinn_proto::Incoming;

use self::connection::{Accepted, UnvalidatedSlot};
use crate::{
    net::{
        buffers::BufferSizes,
        quic::{Endpoint, Settings},
    },
    observe::{DropReason, warn_throttled},
    proxy::{
        LiveListener, OpenConnection, WorkerListener,
        accept::CLOSING_GRACE,
        datagram::Sockets,
        http::{client::WorkerState, transport::http2::STREAM_WINDOW},
    },
    runtime::{self, TaskGroup, Timer, wake_after_io_poll},
    session::{Connection, ErrorEntry, ErrorKind},
    tls::{AnnouncedLimits, QuicAcceptor},
    wire::{http3::ErrorCode, proxy_protocol::AddressPair},
};

/// Serves one worker's UDP socket until the listener is closing and its connections have ended.
/// Dropping the future closes those that are left. Each connection joins `connections`.
pub async fn serve(
    sockets: Rc<Sockets>,
    live: Rc<LiveListener>,
    worker: Rc<WorkerState>,
    connections: Rc<TaskGroup>,
) {
    let Some(endpoint) = open_endpoint(&sockets, &live).await else { return };
    let mut server = Server {
        endpoint,
        sockets,
        live: live.clone(),
        worker,
        connections,
        unvalidated: Rc::default(),
        configured: Weak::new(),
        next_drop_check: None,
        timer: Timer::default(),
    };
    live.drive(|cx| server.poll(cx)).await;
}

/// Tries until there are descriptors for the endpoint. Returns `None` if the listener closes first.
async fn open_endpoint(sockets: &Rc<Sockets>, live: &LiveListener) -> Option<Rc<Endpoint>> {
    loop {
        match Endpoint::new(sockets.clone(), live.get().counters.clone()) {
            Ok(endpoint) => return Some(endpoint),
            Err(error) => {
                warn_throttled!(listener = %live.get().name, "cannot serve HTTP/3 yet: {error}")
            }
        }
        let follow_pauses = poll_fn(|cx| {
            sockets.is_paused_without_flows(cx);
            Poll::<()>::Pending
        });
        tokio::select! {
            () = live.closed() => return None,
            _ = tokio::time::timeout(OPEN_BACKOFF, follow_pauses) => {}
        }
    }
}

/// The state of the receive loop.
struct Server {
    endpoint: Rc<Endpoint>,
    sockets: Rc<Sockets>,
    live: Rc<LiveListener>,
    worker: Rc<WorkerState>,
    connections: Rc<TaskGroup>,
    /// How many connections have an unvalidated address, including those whose handshake has failed.
    unvalidated: Rc<Cell<usize>>,
    /// The generation of the listener whose settings the endpoint has.
    configured: Weak<WorkerListener>,
    /// When to read the kernel's drop counter next. `None` while there is no traffic.
    next_drop_check: Option<Instant>,
    timer: Timer,
}

impl Server {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let listener = self.live.get();
        self.configure(&listener);
        // During an upgrade, the other process reads the socket and forwards what is ours.
        let is_paused = self.sockets.is_paused_without_flows(cx);
        let on_incoming = &mut |incoming| self.handle_incoming(incoming, &listener);
        let got_forwarded = self.endpoint.poll_inbox(cx, on_incoming).is_ready();
        let got_datagrams = !is_paused && self.endpoint.poll_socket(cx, on_incoming).is_ready();
        if got_forwarded || got_datagrams {
            wake_after_io_poll(cx);
        }

        let now = Instant::now();
        if self.next_drop_check.take_if(|due| *due <= now).is_some() && !is_paused {
            listener.count_drops(DropReason::Kernel, self.endpoint.socket().take_kernel_drops());
        }
        if got_datagrams {
            self.next_drop_check.get_or_insert(now + DROP_CHECK_INTERVAL);
        }
        let deadline = match self.live.closing_since() {
            None => self.next_drop_check,
            Some(_) if self.endpoint.is_address_in_use() => Some(now + DRAIN_CHECK_INTERVAL),
            Some(_) => return Poll::Ready(()),
        };
        if deadline.is_some_and(|deadline| self.timer.poll(cx, deadline).is_ready()) {
            wake_after_io_poll(cx);
        }
        Poll::Pending
    }

    /// Applies the listener's settings at the start, and after a reload.
    fn configure(&mut self, listener: &Rc<WorkerListener>) {
        if self.configured.as_ptr() == Rc::as_ptr(listener) {
            return;
        }
        self.configured = Rc::downgrade(listener);
        // There is no client yet, so the bound address is a placeholder.
        let addresses = AddressPair { client: self.endpoint.bound, listener: self.endpoint.bound };
        self.endpoint.configure(quic_settings(listener, addresses), listener.counters.clone());
        let buffers = BufferSizes::for_listener(&listener.config).with_large_default();
        if let Err(capped) = buffers.apply(self.endpoint.socket()) {
            warn_throttled!(listener = %listener.name, "{capped}");
        }
    }

    fn handle_incoming(&self, incoming: Incoming, listener: &WorkerListener) {
        let endpoint = &self.endpoint;
        let peer = incoming.remote_address();
        // A client that has answered our Retry is still accepted, because it cannot retry again.
        if self.live.closing_since().is_some() && incoming.may_retry() {
            return endpoint.refuse(incoming);
        }
        if listener.config.expects_proxy_header(peer.ip()) {
            listener.count_drops(DropReason::ProxyHeader, 1);
            let message = "refused HTTP/3 from a peer in `proxy_protocol_from`, because QUIC has no PROXY header";
            listener
                .context
                .log_error(Some(peer.ip()), ErrorEntry::new(ErrorKind::Denied, &message));
            return endpoint.refuse(incoming);
        }
        if endpoint.connection_count() >= MAX_CONNECTIONS {
            listener.count_drops(DropReason::ConnectionLimit, 1);
            let message = format_args!(
                "refused a connection: a worker has {MAX_CONNECTIONS} HTTP/3 connections on this address"
            );
            listener
                .context
                .log_error(Some(peer.ip()), ErrorEntry::new(ErrorKind::OverLimit, &message));
            return endpoint.refuse(incoming);
        }
        let is_validated = incoming.remote_address_validated();
        let always_retries = listener.config.http3().is_some_and(|http3| http3.always_retry);
        if !is_validated && (always_retries || self.unvalidated.get() >= RETRY_THRESHOLD) {
            listener.counters.local().quic_retries.add(1);
            return endpoint.retry(incoming);
        }

        let local_ip = incoming.local_ip().unwrap_or(endpoint.bound.ip());
        let local = SocketAddr::new(local_ip, endpoint.bound.port());
        let addresses = AddressPair { client: peer, listener: local };
        let settings = quic_settings(listener, addresses);
        match endpoint.accept(incoming, settings, listener.traffic.clone()) {
            Ok(quic) => runtime::spawn(connection::serve(Accepted {
                quic,
                addresses,
                unvalidated: (!is_validated).then(|| UnvalidatedSlot::new(&self.unvalidated)),
                open: OpenConnection::count(listener, self.connections.join()),
                listener: self.live.clone(),
                worker: self.worker.clone(),
            })),
            Err(error) => connection::count_failed_handshake(listener, peer, &error),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.endpoint.shut_down(ErrorCode::NoError);
    }
}

/// Returns the settings for a connection between `addresses`.
fn quic_settings(listener: &WorkerListener, addresses: AddressPair) -> Settings {
    let config = &listener.config;
    let http3 = config.http3().copied().unwrap_or_default();
    // A TLS session must be `Send`, so it cannot refer to the worker's view of the listener.
    let shared = listener.listener.clone();
    let tls = QuicAcceptor {
        terminator: listener.tls.clone(),
        local: addresses.listener.ip(),
        allows_early_data: http3.early_data,
        announced_limits: AnnouncedLimits {
            max_header_size: config.max_header_size(),
            max_streams: config.max_streams(),
        },
        certificate_paths: Box::new(move |server_name, certificates| {
            let connection = Connection::new(addresses);
            WorkerListener::new(&shared).certificate_paths(connection, server_name, certificates)
        }),
    };
    Settings {
        tls: Arc::new(tls),
        max_streams: config.max_streams(),
        stream_window: STREAM_WINDOW,
        // This ends only a connection whose client has gone. An idle one gets GOAWAY earlier.
        idle_timeout: config.idle_timeout().max(config.keep_alive_timeout()) + 2 * CLOSING_GRACE,
        sends_tokens: http3.early_data || http3.always_retry,
    }
}

/// With this many connections from unvalidated addresses on a socket, each new client gets a
/// Retry packet first. Forged datagrams then cost neither memory nor a signature. HAProxy has the
/// same default.
const RETRY_THRESHOLD: usize = 100;

/// The most connections on one socket. The limit on open files, which bounds TCP's, does not apply.
const MAX_CONNECTIONS: usize = 65_536;

/// The pause after the endpoint could not be opened.
const OPEN_BACKOFF: Duration = Duration::from_secs(1);

/// How often the kernel's drop counter is read while there is traffic.
const DROP_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// How often a closing socket checks whether all workers' connections have ended.
const DRAIN_CHECK_INTERVAL: Duration = Duration::from_millis(20);
