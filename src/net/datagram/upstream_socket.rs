//! Opens UDP sockets to upstreams, on source ports where no reply to an earlier socket is expected.
//!
//! The kernel can reassign a port as soon as it is closed, and the new socket would then receive
//! the old socket's late replies. To prevent that, all workers, listeners and health checks share
//! one [`Quarantine`].

use std::{
    hash::{BuildHasher, Hash, RandomState},
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    net::{RecvFlags, recv},
};
use socket2::Socket;

use super::quarantine::{ClientId, ClosedPort, Quarantine, UpstreamId};
use crate::net::dial::{DialError, Options};

/// A connected UDP socket. Its source port goes into quarantine when it is dropped.
pub struct UpstreamSocket {
    socket: Socket,
    upstream: UpstreamId,
    port: u16,
    client: Option<ClientId>,
    /// Until when a reply is expected. `None` if no reply is outstanding.
    reserved_until: Option<Instant>,
}

impl UpstreamSocket {
    /// Opens a socket to `address`. `client` is the client that gets all its replies, or `None` if
    /// it does not belong to one client.
    pub fn connect(
        options: &Options,
        address: SocketAddr,
        client: Option<ClientId>,
    ) -> Result<Self, DialError> {
        let upstream = UpstreamId::of(address);
        PortSearch { options, address, upstream, client, now: Instant::now() }.run()
    }

    /// Wraps a socket that is connected already, and keeps the datagrams that wait in it.
    pub fn from_connected(socket: Socket, client: Option<ClientId>) -> io::Result<Self> {
        let address = socket.peer_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
        let upstream = UpstreamId::of(address);
        let port = socket.local_addr()?.as_socket().map_or(0, |local| local.port());
        quarantine().try_take(upstream, port, client, Instant::now());
        Ok(Self { socket, upstream, port, client, reserved_until: None })
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.socket.local_addr().ok()?.as_socket()
    }

    /// Records that a datagram which may get a reply was sent at `now`.
    pub fn expect_reply(&mut self, now: Instant) {
        self.reserved_until = Some(now + RESERVATION);
    }

    /// Records that no more replies are expected, so the port need not be reserved after closing.
    pub fn expect_no_reply(&mut self) {
        self.reserved_until = None;
    }
}

impl Drop for UpstreamSocket {
    /// The socket is closed after this runs, so no other worker can get the port before it is in
    /// quarantine.
    fn drop(&mut self) {
        let Self { upstream, port, client, .. } = *self;
        let now = Instant::now();
        let reusable_at = self.reserved_until.map_or(now, |until| until.max(now));
        quarantine().insert(ClosedPort { upstream, port, client, reusable_at }, now);
    }
}

impl AsFd for UpstreamSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl UpstreamId {
    fn of(address: SocketAddr) -> Self {
        Self(HASHER.hash_one((address.ip().to_canonical(), address.port())))
    }
}

impl ClientId {
    pub fn of(client: impl Hash) -> Self {
        Self(HASHER.hash_one(client))
    }
}

/// The search for a source port for one new socket.
struct PortSearch<'a> {
    options: &'a Options,
    address: SocketAddr,
    upstream: UpstreamId,
    client: Option<ClientId>,
    now: Instant,
}

impl PortSearch<'_> {
    /// Tries these in order: the client's reserved port, a port that the quarantine is about to
    /// evict, a random port outside quarantine, the oldest quarantined port, and any port that is
    /// not reserved.
    fn run(&self) -> Result<UpstreamSocket, DialError> {
        if let Some(socket) = self.reserved_port()? {
            return Ok(socket);
        }
        if let Some(socket) = self.nearly_forgotten_port()? {
            return Ok(socket);
        }
        let is_exhausted = quarantine().is_exhausted(self.upstream, self.now);
        if !is_exhausted {
            for _ in 0..ATTEMPTS {
                if let Some(socket) = self.free_port()? {
                    return Ok(socket);
                }
            }
            quarantine().mark_exhausted(self.upstream, self.now);
        }
        if let Some(socket) = self.oldest_port()? {
            return Ok(socket);
        }
        let cause = "every free source port still expects a reply for another client; widen the sysctl net.ipv4.ip_local_port_range";
        self.unreserved_port()?.ok_or_else(|| DialError::Local(io::Error::other(cause)))
    }

    /// Gives a returning client its previous port, if a reply is still expected there, so that the
    /// client gets that reply.
    fn reserved_port(&self) -> Result<Option<UpstreamSocket>, DialError> {
        let Some(client) = self.client else { return Ok(None) };
        let Some(port) = quarantine().reserved_for(self.upstream, client, self.now) else {
            return Ok(None);
        };
        let mut socket = self.bind(port)?;
        if let Some(socket) = &mut socket {
            socket.expect_reply(self.now);
        }
        Ok(socket)
    }

    /// Reuses a port that the quarantine is about to evict. When a few busy upstreams fill the
    /// quarantine, most random ports are in it, and each miss costs a socket.
    fn nearly_forgotten_port(&self) -> Result<Option<UpstreamSocket>, DialError> {
        let Some(port) = quarantine().next_forgotten(self.upstream, self.now) else {
            return Ok(None);
        };
        self.bind(port)
    }

    /// Lets the kernel choose a random port. Returns `None` if that port is in quarantine.
    fn free_port(&self) -> Result<Option<UpstreamSocket>, DialError> {
        let (socket, port) = self.connect_on_any_port()?;
        if quarantine().contains(self.upstream, port, self.now) {
            return Ok(None);
        }
        Ok(self.adopt(socket, port))
    }

    /// Lets the kernel choose a port, and returns `None` only if it is reserved. This is the last
    /// resort: when nearly all ports are in use, only the kernel knows which ones are free.
    fn unreserved_port(&self) -> Result<Option<UpstreamSocket>, DialError> {
        let (socket, port) = self.connect_on_any_port()?;
        if !quarantine().try_take(self.upstream, port, self.client, self.now) {
            return Ok(None);
        }
        Ok(self.adopt(socket, port))
    }

    /// Returns a connected socket, and the port that the kernel chose for it.
    fn connect_on_any_port(&self) -> Result<(Socket, u16), DialError> {
        let socket = self.options.udp(self.address)?;
        let port = socket.local_addr()?.as_socket().map_or(0, |local| local.port());
        Ok((socket, port))
    }

    /// Reuses the quarantined port that has waited longest and can be bound.
    fn oldest_port(&self) -> Result<Option<UpstreamSocket>, DialError> {
        for _ in 0..ATTEMPTS {
            let Some(port) = quarantine().next_reusable(self.upstream, self.now) else { break };
            if let Some(socket) = self.bind(port)? {
                return Ok(Some(socket));
            }
        }
        Ok(None)
    }

    /// Opens a socket on `port`. Returns `None` if another socket has the port, or has just used it
    /// and left it reserved.
    fn bind(&self, port: u16) -> Result<Option<UpstreamSocket>, DialError> {
        let Some(socket) = self.options.udp_on_port(self.address, port)? else { return Ok(None) };
        if !quarantine().try_take(self.upstream, port, self.client, self.now) {
            return Ok(None);
        }
        Ok(self.adopt(socket, port))
    }

    /// Wraps `socket`, and discards the datagrams that it has already received. Returns `None` if
    /// there are too many.
    ///
    /// Between `bind` and `connect` a socket accepts datagrams from anyone, such as a late reply
    /// from another upstream.
    fn adopt(&self, socket: Socket, port: u16) -> Option<UpstreamSocket> {
        let Self { upstream, client, .. } = *self;
        let socket = UpstreamSocket { socket, upstream, port, client, reserved_until: None };
        for _ in 0..ATTEMPTS {
            if recv(&socket, &mut [0], RecvFlags::empty()) == Err(Errno::AGAIN) {
                return Some(socket);
            }
        }
        None
    }
}

fn quarantine() -> MutexGuard<'static, Quarantine> {
    static QUARANTINE: LazyLock<Mutex<Quarantine>> = LazyLock::new(Mutex::default);
    QUARANTINE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The key is random and secret, so a peer cannot impersonate another through a hash collision.
static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// How often each step of the search is tried. If a fifth of the ports are free, this many random
/// choices all miss less than once in a million searches.
const ATTEMPTS: usize = 64;

/// How long after an unanswered datagram its port is denied to other clients, even if no port is
/// left. This is far longer than a round trip, and still lets Linux's 28,000 ephemeral ports carry
/// 14,000 such flows a second.
pub const RESERVATION: Duration = Duration::from_secs(2);
