//! One worker's UDP socket, and the connections that it has accepted there.

use std::{
    cell::RefCell,
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
    rc::{Rc, Weak},
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use quinn_proto::{
    ConnectionError, ConnectionEvent, ConnectionHandle, DatagramEvent, EndpointConfig,
    EndpointEvent, Incoming, ServerConfig, Transmit, TransportConfig, crypto,
};
use smallvec::SmallVec;

use super::{
    congestion::Congestion,
    connection::Connection,
    routing::{Inbox, Path, parse_forwarded},
    tokens::{self, TokenKey},
};
use crate::{
    net::datagram::{ClientSocket, Fragments, Gso, send_all, with_recv_batch},
    observe::{DropReason, ListenerCounters, PerWorker, Traffic},
    sys::{LocalIp, Outgoing, ReturnPath},
};

pub struct Endpoint {
    socket: Rc<dyn AsRef<ClientSocket>>,
    pub bound: SocketAddr,
    pub(super) inbox: Inbox,
    state: RefCell<quinn_proto::Endpoint>,
    connections: RefCell<HashMap<ConnectionHandle, Weak<Connection>, foldhash::fast::RandomState>>,
    /// The counters of the listener that has the socket at present.
    counters: RefCell<Arc<PerWorker<ListenerCounters>>>,
}

/// The settings that a connection starts with, and keeps.
pub struct Settings {
    pub tls: Arc<dyn crypto::ServerConfig>,
    /// How many bidirectional streams a client may have open.
    pub max_streams: u32,
    /// What a client may send on one stream before it has been read.
    pub stream_window: u32,
    pub idle_timeout: Duration,
    /// Whether a client gets a token that validates its address on its next connection.
    pub sends_tokens: bool,
}

impl Endpoint {
    pub fn new(
        socket: Rc<dyn AsRef<ClientSocket>>,
        counters: Arc<PerWorker<ListenerCounters>>,
    ) -> io::Result<Rc<Self>> {
        let descriptor = (*socket).as_ref().as_fd();
        let bound = socket2::SockRef::from(&descriptor).local_addr()?;
        let bound = bound.as_socket().ok_or(io::ErrorKind::Unsupported)?;
        let may_probe_mtu = Fragments::Forbidden.apply(&descriptor).is_ok();
        let inbox = Inbox::new(bound)?;
        let key = inbox.route.key;
        let mut config = EndpointConfig::default();
        config.cid_generator(move || Box::new(key)).supported_versions(vec![QUIC_VERSION_1]);
        let state = quinn_proto::Endpoint::new(Arc::new(config), None, may_probe_mtu, None);
        Ok(Rc::new(Self {
            socket,
            bound,
            inbox,
            state: state.into(),
            connections: RefCell::default(),
            counters: counters.into(),
        }))
    }

    /// Must be called before the first datagram is received, and after each reload.
    pub fn configure(&self, settings: Settings, counters: Arc<PerWorker<ListenerCounters>>) {
        let config = settings.into_config(Arc::default());
        self.state.borrow_mut().set_server_config(Some(Arc::new(config)));
        self.counters.replace(counters);
    }

    pub fn socket(&self) -> &ClientSocket {
        (*self.socket).as_ref()
    }

    /// Handles one batch from the socket. `on_incoming` must pass each attempt to connect to
    /// [`Self::accept`], [`Self::retry`] or [`Self::refuse`].
    pub fn poll_socket(
        &self,
        cx: &mut Context<'_>,
        on_incoming: &mut dyn FnMut(Incoming),
    ) -> Poll<()> {
        with_recv_batch(|batch| {
            std::task::ready!(self.socket().poll_receive(cx, batch));
            let now = Instant::now();
            for datagram in batch.datagrams() {
                let local = datagram.path.local.map_or(self.bound.ip(), |local| local.ip);
                let path = Path::new(datagram.path.peer, local);
                match self.inbox.forward(path, datagram.payload) {
                    None => self.handle(now, path, datagram.payload, on_incoming),
                    Some(Ok(())) => {}
                    Some(Err(_)) => self.count_drops(DropReason::Kernel, 1),
                }
            }
            Poll::Ready(())
        })
    }

    /// Like [`Self::poll_socket`], for the datagrams that other endpoints have forwarded.
    pub fn poll_inbox(
        &self,
        cx: &mut Context<'_>,
        on_incoming: &mut dyn FnMut(Incoming),
    ) -> Poll<()> {
        with_recv_batch(|batch| {
            std::task::ready!(self.inbox.poll_receive(cx, batch));
            let now = Instant::now();
            for message in batch.datagrams() {
                if let Some((path, datagram)) = parse_forwarded(message.payload) {
                    self.handle(now, path, datagram, on_incoming);
                }
            }
            Poll::Ready(())
        })
    }

    fn handle(&self, now: Instant, path: Path, data: &[u8], on_incoming: &mut dyn FnMut(Incoming)) {
        let mut response = Vec::new();
        let Path { peer, local } = path;
        let event = self.state.borrow_mut().handle(
            now,
            peer,
            Some(local),
            None,
            data.into(),
            &mut response,
        );
        match event {
            Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                let connection = self.connections.borrow().get(&handle).and_then(Weak::upgrade);
                if let Some(connection) = connection {
                    connection.handle_event(event);
                }
            }
            Some(DatagramEvent::NewConnection(incoming)) => on_incoming(incoming),
            Some(DatagramEvent::Response(transmit)) => self.send(&transmit, &response),
            None => {}
        }
    }

    /// Begins the handshake. The caller must then drive the connection.
    pub fn accept(
        self: &Rc<Self>,
        incoming: Incoming,
        settings: Settings,
        traffic: Arc<PerWorker<Traffic>>,
    ) -> Result<Rc<Connection>, ConnectionError> {
        let mut response = Vec::new();
        let congestion = Arc::<Congestion>::default();
        let config = Some(Arc::new(settings.into_config(congestion.clone())));
        let accepted =
            self.state.borrow_mut().accept(incoming, Instant::now(), &mut response, config);
        match accepted {
            Ok((handle, state)) => {
                let connection = Connection::new(self.clone(), handle, state, congestion, traffic);
                self.connections.borrow_mut().insert(handle, Rc::downgrade(&connection));
                Ok(connection)
            }
            Err(error) => {
                if let Some(transmit) = error.response {
                    self.send(&transmit, &response);
                }
                Err(error.cause)
            }
        }
    }

    /// Sends a Retry packet to validate the client's address. No state is kept meanwhile.
    pub fn retry(&self, incoming: Incoming) {
        let mut response = Vec::new();
        let retried = self.state.borrow_mut().retry(incoming, &mut response);
        match retried {
            Ok(transmit) => self.send(&transmit, &response),
            Err(error) => self.refuse(error.into_incoming()),
        }
    }

    /// Answers with `CONNECTION_REFUSED`, so that the client turns to TCP at once.
    pub fn refuse(&self, incoming: Incoming) {
        let mut response = Vec::new();
        let transmit = self.state.borrow_mut().refuse(incoming, &mut response);
        self.send(&transmit, &response);
    }

    /// Returns the number of connections, including those that are closed but not yet drained.
    pub fn connection_count(&self) -> usize {
        self.connections.borrow().len()
    }

    /// Returns whether any worker has a connection open on this address.
    pub fn is_address_in_use(&self) -> bool {
        self.inbox.is_address_in_use()
    }

    /// Closes every connection with `code`, and makes their tasks end. Nothing may be received
    /// afterwards.
    pub fn shut_down(&self, code: impl Into<u32> + Copy) {
        self.inbox.close();
        let connections = self.connections.take();
        for connection in connections.values().filter_map(Weak::upgrade) {
            connection.abandon(code.into());
        }
    }

    pub(super) fn handle_event(
        &self,
        handle: ConnectionHandle,
        event: EndpointEvent,
    ) -> Option<ConnectionEvent> {
        if event.is_drained() {
            self.connections.borrow_mut().remove(&handle);
        }
        self.state.borrow_mut().handle_event(handle, event)
    }

    /// Sends without waiting. QUIC treats what the kernel has no room for as lost.
    pub(super) fn send(&self, transmit: &Transmit, buffer: &[u8]) {
        self.count_drops(DropReason::SendFailed, self.send_uncounted(transmit, buffer));
    }

    /// Returns how many datagrams the kernel has rejected.
    pub(super) fn send_uncounted(&self, transmit: &Transmit, buffer: &[u8]) -> u64 {
        let is_wildcard = self.bound.ip().is_unspecified();
        let source = transmit.src_ip.filter(|ip: &IpAddr| is_wildcard && !ip.is_unspecified());
        let local = source.map(|ip| LocalIp { ip, interface: 0 });
        let path = Some(ReturnPath { peer: transmit.destination, local });
        let size = transmit.segment_size.unwrap_or(transmit.size).max(1);
        let segments = buffer[..transmit.size].chunks(size);
        let datagrams: SmallVec<[_; MAX_SEGMENTS]> =
            segments.map(|payload| Outgoing { path, payload }).collect();
        send_all(self.socket(), &datagrams, Gso::WithinPathMtu).dropped
    }

    fn count_drops(&self, reason: DropReason, count: u64) {
        if count > 0 {
            self.counters.borrow().local().drops(reason).add(count);
        }
    }
}

impl Settings {
    fn into_config(self, congestion: Arc<Congestion>) -> ServerConfig {
        let Self { tls, max_streams, stream_window, idle_timeout, sends_tokens } = self;
        let mut transport = TransportConfig::default();
        transport
            .max_concurrent_bidi_streams(max_streams.into())
            .max_concurrent_uni_streams(MAX_UNIDIRECTIONAL_STREAMS.into())
            .stream_receive_window(stream_window.into())
            // With room for every stream, an upload that stalls holds up no other.
            .receive_window(stream_window.saturating_mul(max_streams + 1).into())
            .max_idle_timeout(idle_timeout.try_into().ok())
            .congestion_controller_factory(congestion)
            .datagram_receive_buffer_size(None);
        let mut config = ServerConfig::new(tls, Arc::new(TokenKey));
        config.transport_config(Arc::new(transport));
        if sends_tokens {
            config.validation_token_config(tokens::for_next_connection());
        }
        config
    }
}

const QUIC_VERSION_1: u32 = 1;

/// The most datagrams that one system call sends. A longer burst would overflow the queues of a
/// slow path.
pub(super) const MAX_SEGMENTS: usize = 16;

/// HTTP/3 needs three, and clients open a few of reserved types.
const MAX_UNIDIRECTIONAL_STREAMS: u32 = 8;
