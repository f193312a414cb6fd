//! The first steps of every client connection: connection limits, the PROXY header, `allow` and
//! `deny`, and the TLS handshake.

use std::{
    ffi::OsStr, io, net::IpAddr, os::unix::ffi::OsStrExt, rc::Rc, sync::Arc, time::Duration,
};

use socket2::Socket;
use tokio::{io::AsyncReadExt, time::Instant};

use super::{Listener, LiveListener, WorkerListener};
use crate::{
    config::{Bounded, DynamicCert, Protocol, UnixPath},
    limits::ConnectionSlot,
    net::{
        accept::Accepted,
        channel::Channel,
        dial::FirstBytes,
        stream::{self, Stream},
    },
    observe::{DropReason, ListenerCounters, PerWorker, Severity, warn_throttled},
    runtime::GroupMember,
    session::{Connection, ErrorEntry, ErrorKind, ProxyHeader, Session, SessionOutcome, TlsInfo},
    tls::CertificatePaths,
    wire::{
        Parsed, client_hello,
        proxy_protocol::{self, AddressPair},
    },
};

/// A client connection that is ready for its application protocol.
pub struct ClientConnection {
    pub client_stream: ClientStream,
    /// The client's and the listener's address, taken from the PROXY header if that is trusted.
    pub addresses: AddressPair,
    pub connection_slot: ConnectionSlot,
    pub connection: Connection,
    /// Why the client is not served. Only an HTTP listener sets this, because it can send an error
    /// response. Other listeners just close the connection.
    pub rejection: Option<Rejection>,
}

/// The client's socket, which is registered with the event loop as late as possible.
pub enum ClientStream {
    /// Not registered yet, so the client's first bytes cause no wake-up before there is an upstream
    /// to send them to.
    Unregistered(Socket),
    Registered(Channel),
}

/// Why a connection is not served.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Rejection {
    #[error("the listener has reached its `max_connections`")]
    ListenerFull,
    #[error("the client has reached its `max_connections_per_client`")]
    ClientFull,
    #[error("this port speaks HTTPS, and the request was plain HTTP")]
    NotTls,
    #[error("the listener's `allow` or `deny` excludes the client's address")]
    Denied,
}

/// Counts a connection as open, in the metrics and for a graceful shutdown, until it is dropped.
pub struct OpenConnection {
    counters: Arc<PerWorker<ListenerCounters>>,
    _member: GroupMember,
}

impl OpenConnection {
    pub fn count(listener: &Listener, member: GroupMember) -> Self {
        let counters = listener.counters.clone();
        counters.local().connections.add(1);
        counters.local().open_connections.increment();
        Self { counters, _member: member }
    }
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.counters.local().open_connections.decrement();
    }
}

impl ClientStream {
    /// Returns whether the client is known to have sent bytes for the upstream.
    pub fn first_bytes(&self) -> FirstBytes {
        match self {
            Self::Unregistered(socket)
                if rustix::io::ioctl_fionread(socket).is_ok_and(|count| count > 0) =>
            {
                FirstBytes::Waiting
            }
            _ => FirstBytes::Unknown,
        }
    }

    /// Returns the channel, and registers the socket first if necessary.
    pub fn into_channel(self) -> io::Result<Channel> {
        match self {
            Self::Unregistered(socket) => Stream::new(socket).map(Channel::cleartext),
            Self::Registered(channel) => Ok(channel),
        }
    }
}

/// Applies the listener's limits and access rules, and reads the PROXY header and TLS handshake if
/// it expects them. Returns `None` if the connection is to be closed. Rejections are counted.
pub async fn handshake(accepted: Accepted, live: &LiveListener) -> Option<ClientConnection> {
    let Accepted { socket, peer, pending_dial: _pending_dial } = accepted;
    let listener = live.get();
    let config = &listener.config;
    let is_unix = config.listen.is_unix_peer(peer);
    let peer = config.peer_address(peer);
    let (connection_slot, rejection) = listener.connection_slot(peer.ip())?;
    stream::set_keepalive(&socket, config.tcp_keepalive);
    let local = if is_unix {
        Some(UnixPath::AS_IP)
    } else if listener.needs_local_address {
        socket.local_addr().ok().and_then(|address| address.as_socket())
    } else {
        None
    };
    let addresses = AddressPair {
        client: peer,
        listener: local.unwrap_or(config.listen.first().first.socket_address()),
    };
    let connection = Connection::new(addresses);
    let mut state =
        Handshake { listener: &listener, addresses, connection_slot, rejection, connection };

    let client_stream = if config.expects_proxy_header(peer.ip())
        || listener.tls.is_some()
        || listener.router.reads_client_hello
    {
        ClientStream::Registered(Box::pin(state.run(socket, live)).await?)
    } else {
        state.admit()?;
        ClientStream::Unregistered(socket)
    };
    let Handshake { addresses, connection_slot, rejection, connection, .. } = state;
    Some(ClientConnection { client_stream, addresses, connection_slot, connection, rejection })
}

/// Applies the listener's limits and access rules to a QUIC client whose address is validated.
/// Returns `None` if the connection is to be closed.
#[cfg(feature = "http3")]
pub fn admit_quic(
    listener: &WorkerListener,
    addresses: AddressPair,
) -> Option<(ConnectionSlot, Connection, Option<Rejection>)> {
    let (connection_slot, rejection) = listener.connection_slot(addresses.client.ip())?;
    let connection = Connection::new(addresses);
    let mut state = Handshake { listener, addresses, connection_slot, connection, rejection };
    state.admit()?;
    Some((state.connection_slot, state.connection, state.rejection))
}

/// Runs `work`, and fails with `TimedOut` at `deadline`, or [`CLOSING_GRACE`] after the listener
/// starts to close.
pub async fn with_deadline<T>(
    live: &LiveListener,
    deadline: Instant,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let closed = async {
        live.closed().await;
        tokio::time::sleep(CLOSING_GRACE).await;
    };
    tokio::select! {
        biased;
        done = work => done,
        _ = tokio::time::timeout_at(deadline, closed) => Err(io::ErrorKind::TimedOut.into()),
    }
}

/// The state of a connection while [`handshake`] runs.
struct Handshake<'a> {
    listener: &'a WorkerListener,
    addresses: AddressPair,
    connection_slot: ConnectionSlot,
    connection: Connection,
    rejection: Option<Rejection>,
}

impl Handshake<'_> {
    /// Reads everything that precedes the application protocol: the PROXY header, then TLS.
    async fn run(&mut self, socket: Socket, live: &LiveListener) -> Option<Channel> {
        let deadline = Instant::now() + self.listener.config.header_timeout();
        let name = &self.listener.name;
        let mut stream = match Stream::new(socket) {
            Ok(stream) => stream,
            Err(error) => {
                warn_throttled!(listener = %name, "cannot register a connection with the event loop: {error}");
                return None;
            }
        };
        // Health checks and port scans close without sending anything. That is not logged.
        let wait_for_first_byte = async |stream: &Stream| {
            with_deadline(live, deadline, first_byte(stream)).await.ok().flatten()
        };
        let peer = self.addresses.client.ip().to_canonical();
        if self.listener.config.expects_proxy_header(peer) {
            wait_for_first_byte(&stream).await?;
            if let Err(error) =
                with_deadline(live, deadline, self.read_proxy_header(&mut stream)).await
            {
                self.listener.count_drops(DropReason::ProxyHeader, 1);
                let message = format_args!(
                    "a peer in `proxy_protocol_from` sent no valid PROXY header: {error}; make it send one, or remove it from that list"
                );
                let entry =
                    ErrorEntry::new(ErrorKind::Handshake, &message).severity(Severity::FAILURE);
                self.listener.context.log_error(Some(peer), entry);
                return None;
            }
        }
        self.admit()?;
        if self.listener.tls.is_none() && !self.listener.router.reads_client_hello {
            return Some(Channel::cleartext(stream));
        }
        // An HTTP method starts with a capital letter, and a TLS record never does.
        if wait_for_first_byte(&stream).await?.is_ascii_uppercase()
            && self.listener.config.protocol == Protocol::Http
        {
            self.rejection = Some(Rejection::NotTls);
            return Some(Channel::cleartext(stream));
        }
        match with_deadline(live, deadline, self.accept_tls(stream)).await {
            Ok(channel) => channel,
            Err(error) => {
                self.listener.count_drops(DropReason::Handshake, 1);
                let message = format_args!("TLS handshake failed: {error}");
                let entry = ErrorEntry::new(ErrorKind::Handshake, &message);
                self.listener.context.log_error(Some(self.addresses.client.ip()), entry);
                None
            }
        }
    }

    /// Consumes the PROXY header. Its addresses replace the socket's only if the peer is trusted.
    async fn read_proxy_header(&mut self, stream: &mut Stream) -> io::Result<()> {
        let header = stream
            .peek(MAX_PREREAD, proxy_protocol::parse)
            .await?
            .ok_or(io::ErrorKind::InvalidData)?;
        let mut bytes = vec![0; header.length];
        stream.read_exact(&mut bytes).await?;
        let needs_tlvs = self.listener.router.needs.proxy_protocol_tlvs;
        let tlvs = if needs_tlvs { bytes[header.tlv_offset..].into() } else { Box::default() };
        let is_trusted = self.listener.config.trusts_proxy_header(self.addresses.client.ip());
        let addresses = match header.addresses {
            Some(addresses) if is_trusted => addresses,
            _ => self.addresses,
        };
        self.connection.proxy_header =
            header.addresses.map(|addresses| Rc::new(ProxyHeader { addresses, tlvs }));
        self.connection.client = addresses.client;
        self.addresses = addresses;
        Ok(())
    }

    /// Terminates TLS if the listener has a certificate. Otherwise peeks at the `ClientHello`, like
    /// nginx's `ssl_preread`. A client that sends anything else continues without a server name.
    ///
    /// Returns `None` if the handshake only answered an ACME challenge.
    async fn accept_tls(&mut self, stream: Stream) -> io::Result<Option<Channel>> {
        let Some(tls) = &self.listener.tls else {
            let hello = stream.peek(MAX_PREREAD, client_hello::parse).await?;
            self.connection.tls = hello.map(|hello| {
                Rc::new(TlsInfo {
                    version: hello.version,
                    server_name: hello.server_name,
                    alpn: hello.alpn,
                    ..TlsInfo::default()
                })
            });
            return Ok(Some(Channel::cleartext(stream)));
        };
        let Some(pending) = tls.read_hello(stream, self.connection.local.ip()).await? else {
            return Ok(None);
        };
        if !pending.dynamic_certificates().is_empty() {
            let name = pending.server_name().unwrap_or_default();
            let paths = self.listener.certificate_paths(
                self.connection.clone(),
                name.as_bytes(),
                pending.dynamic_certificates(),
            );
            Box::pin(pending.load(paths)).await?;
        }
        let (channel, info) = pending.complete().await?;
        self.connection.tls = Some(Rc::new(info));
        Ok(Some(channel))
    }

    /// Applies `allow`, `deny` and `max_connections_per_client`. Returns `None` if the connection
    /// is to be closed. The HTTP proxy checks `allow` and `deny` again for each request.
    fn admit(&mut self) -> Option<()> {
        let config = &self.listener.config;
        let ip = self.addresses.client.ip();
        // With `real_ip`, the client's address is not known until a request has been read.
        if !config.rules.has_real_ip() && !self.listener.admits(ip) {
            self.connection_slot = self.listener.overflow_slot()?;
            self.rejection = Some(Rejection::Denied);
        }
        if self.rejection.is_none()
            && let Some(limit) = config.max_connections_per_client
            && !self.connection_slot.assign_client(ip, limit.get())
        {
            self.connection_slot = self.listener.over_limit(ip, Rejection::ClientFull)?;
            self.rejection = Some(Rejection::ClientFull);
        }
        Some(())
    }
}

impl WorkerListener {
    /// Fills in the variables in the paths of `dynamic_certificates`.
    pub(super) fn certificate_paths(
        &self,
        mut connection: Connection,
        server_name: &[u8],
        certificates: &[DynamicCert],
    ) -> Vec<CertificatePaths> {
        let info = TlsInfo { server_name: Some(server_name.into()), ..TlsInfo::default() };
        connection.tls = Some(Rc::new(info));
        let mut session = Session::new(
            &self.context,
            self.router.root.id.unreported(),
            connection,
            Instant::now().into(),
            SessionOutcome::Proxied,
        );
        // This sets `$site`, and the captures of a regex in the site's `host`.
        session.site = self.router.find_site(server_name, &session);
        let render = |template| self.directory.join(OsStr::from_bytes(&session.text(template)));
        let paths = certificates.iter().map(|certificate| CertificatePaths {
            cert: render(&certificate.cert),
            key: render(certificate.key.as_ref().unwrap_or(&certificate.cert)),
        });
        paths.collect()
    }
}

impl Listener {
    /// Applies `max_connections`. Returns `None` if the connection is to be closed.
    fn connection_slot(&self, client: IpAddr) -> Option<(ConnectionSlot, Option<Rejection>)> {
        let limit = self.config.max_connections.map(Bounded::get);
        Some(match self.connection_counter.acquire(limit) {
            Some(connection_slot) => (connection_slot, None),
            None => {
                (self.over_limit(client, Rejection::ListenerFull)?, Some(Rejection::ListenerFull))
            }
        })
    }

    /// Counts and logs a connection that is over a limit, and returns [`Self::overflow_slot`].
    fn over_limit(&self, client: IpAddr, rejection: Rejection) -> Option<ConnectionSlot> {
        self.count_drops(DropReason::ConnectionLimit, 1);
        let message = format_args!("refused a connection: {rejection}");
        self.context.log_error(Some(client), ErrorEntry::new(ErrorKind::OverLimit, &message));
        self.overflow_slot()
    }

    /// Returns a slot that a rejected connection holds while we send it an HTTP error. Returns
    /// `None` for other protocols, or if those slots are used up too.
    fn overflow_slot(&self) -> Option<ConnectionSlot> {
        if self.config.protocol != Protocol::Http {
            return None;
        }
        self.connection_counter.acquire_overflow()
    }
}

/// Waits for the first byte and leaves it in the socket. Returns `None` at EOF.
async fn first_byte(stream: &Stream) -> io::Result<Option<u8>> {
    stream
        .peek(1, |bytes| bytes.first().map_or(Parsed::Partial, |&byte| Parsed::Complete(byte)))
        .await
}

/// How long an idle connection stays open after its listener closes. A busy client's next request
/// arrives within this time and is answered, whereas closing at once would race with it.
pub const CLOSING_GRACE: Duration = Duration::from_secs(1);

/// The longest PROXY header or TLS `ClientHello` that is accepted. Both stay in the socket's
/// receive buffer until they are complete, so they have to fit in it.
const MAX_PREREAD: usize = 32 << 10;
