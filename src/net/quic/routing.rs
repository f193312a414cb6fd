//! Gets each datagram to the endpoint that has its connection.
//!
//! The kernel picks a worker's socket by the client's address, which may change. After an upgrade,
//! the new process reads the sockets while the old one still has connections. So a connection ID
//! carries a tag that only its endpoint's key yields, and an endpoint forwards a datagram with
//! another's tag to that one's inbox. An inbox is a Unix socket pair, which works across processes
//! too, and whose buffer bounds it.

use std::{
    io::{self, IoSlice},
    net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6},
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use arc_swap::ArcSwap;
use bytes::{Buf, BufMut};
use quinn_proto::{ConnectionId, ConnectionIdGenerator, InvalidCid};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;
use socket2::{Domain, Socket, Type};

use super::tokens::Secret;
use crate::{
    net::buffers::BufferSizes,
    sys::{RecvBatch, RegisteredFd},
};

/// The addresses of a datagram. An IPv4 address is never IPv4-mapped here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub peer: SocketAddr,
    pub local: IpAddr,
}

/// Receives the datagrams that other endpoints forward. Dropping it removes its route.
pub struct Inbox {
    receiver: RegisteredFd,
    pub route: Arc<Route>,
}

/// Sends datagrams to one endpoint's inbox, in this process or another.
pub struct Route {
    pub key: RouteKey,
    /// The address of the endpoint's socket.
    bound: SocketAddr,
    sender: Socket,
    /// How many connections the endpoint has open. It stays 0 for another process's endpoint.
    pub open_connections: AtomicUsize,
}

/// Makes and recognises the connection IDs of one endpoint. Without the key, nobody can tell that
/// two of them belong together (RFC 9000, section 5.1).
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RouteKey([u8; 16]);

/// What the process that reads the sockets next needs to know of QUIC. The fields are part of the
/// handover format.
#[derive(Serialize, Deserialize)]
pub struct SavedRoutes {
    routes: Vec<(RouteKey, SocketAddr)>,
    token_secret: Secret,
}

impl Inbox {
    pub fn new(bound: SocketAddr) -> io::Result<Self> {
        let (sender, receiver) = Socket::pair(Domain::UNIX, Type::DGRAM.nonblocking(), None)?;
        // Only a size from the config can fail.
        let _ = BufferSizes::default().with_large_default().apply(&sender);
        let receiver = RegisteredFd::new(receiver.into())?;
        let route = Route::new(RouteKey(rand::random()), bound, sender);
        ROUTES.rcu(|routes| [&routes[..], std::slice::from_ref(&route)].concat());
        Ok(Self { receiver, route })
    }

    /// Replaces the contents of `batch` with waiting messages, for [`parse_forwarded`].
    pub fn poll_receive(&self, cx: &mut Context<'_>, batch: &mut RecvBatch) -> Poll<()> {
        let Poll::Ready(Ok(mut readable)) = self.receiver.poll_readable(cx) else {
            return Poll::Pending;
        };
        batch.clear();
        // A failure only means an empty queue.
        let _ = batch.receive_connected(self.receiver.as_fd());
        if !batch.is_full() {
            readable.clear_ready();
        }
        Poll::Ready(())
    }

    /// Forwards `datagram` if it is for another endpoint. Returns `None` if it is not.
    pub fn forward(&self, path: Path, datagram: &[u8]) -> Option<io::Result<()>> {
        let id = destination_id(datagram)?;
        if self.route.key.has_issued(id) {
            return None;
        }
        let routes = ROUTES.load();
        let port = self.route.bound.port();
        let route =
            routes.iter().find(|route| route.bound.port() == port && route.key.has_issued(id))?;
        let header = encode_path(path);
        match route.sender.send_vectored(&[IoSlice::new(&header), IoSlice::new(datagram)]) {
            Err(error) if has_gone(&error) => {
                remove(route.key);
                None
            }
            sent => Some(sent.map(drop)),
        }
    }

    /// Returns whether any worker of this process has a connection open on this address. Its
    /// datagrams may arrive on any worker's socket.
    pub fn is_address_in_use(&self) -> bool {
        let is_in_use = |route: &Arc<Route>| {
            route.bound == self.route.bound && route.open_connections.load(Relaxed) > 0
        };
        ROUTES.load().iter().any(is_in_use)
    }

    pub fn close(&self) {
        remove(self.route.key);
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.close();
    }
}

impl Route {
    fn new(key: RouteKey, bound: SocketAddr, sender: Socket) -> Arc<Self> {
        Arc::new(Self { key, bound, sender, open_connections: AtomicUsize::new(0) })
    }
}

/// Returns the routes to all endpoints that are still there, and a descriptor for each. They
/// include those of an earlier process that is still draining.
pub fn save_routes() -> (SavedRoutes, Vec<OwnedFd>) {
    let mut routes = Vec::new();
    let mut senders = Vec::new();
    for route in ROUTES.load().iter() {
        // An inbox ignores an empty message.
        if route.sender.send(&[]).is_err_and(|error| has_gone(&error)) {
            remove(route.key);
        } else if let Ok(sender) = route.sender.try_clone() {
            routes.push((route.key, route.bound));
            senders.push(sender.into());
        }
    }
    (SavedRoutes { routes, token_secret: Secret::in_use() }, senders)
}

/// Adds the routes that [`save_routes`] has returned in another process.
pub fn load_routes(SavedRoutes { routes, token_secret }: SavedRoutes, senders: Vec<OwnedFd>) {
    token_secret.install();
    let loaded = routes.into_iter().zip(senders);
    let loaded: Vec<_> =
        loaded.map(|((key, bound), sender)| Route::new(key, bound, sender.into())).collect();
    ROUTES.rcu(|known| {
        let is_new = |route: &&Arc<Route>| !known.iter().any(|other| other.key == route.key);
        known.iter().chain(loaded.iter().filter(is_new)).cloned().collect::<Vec<_>>()
    });
}

fn remove(key: RouteKey) {
    ROUTES
        .rcu(|routes| routes.iter().filter(|route| route.key != key).cloned().collect::<Vec<_>>());
}

/// The first message to a closed inbox is refused, which also disconnects the sender.
fn has_gone(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionRefused, ConnectionReset, NotConnected};
    matches!(error.kind(), ConnectionRefused | ConnectionReset | NotConnected)
}

/// Returns the destination connection ID of the first packet, if it could be one of ours (RFC 8999,
/// section 5).
pub fn destination_id(datagram: &[u8]) -> Option<&[u8]> {
    match datagram {
        [..0x80, rest @ ..] => rest.get(..ID_LENGTH),
        [_, _, _, _, _, length, rest @ ..] if usize::from(*length) == ID_LENGTH => {
            rest.get(..ID_LENGTH)
        }
        _ => None,
    }
}

/// Returns what precedes a forwarded datagram. This is part of the handover format.
pub fn encode_path(Path { peer, local }: Path) -> Vec<u8> {
    let bits = |ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    let mut header = Vec::new();
    header.put_u128(bits(peer.ip()));
    header.put_u16(peer.port());
    header.put_u32(if let SocketAddr::V6(peer) = peer { peer.scope_id() } else { 0 });
    header.put_u128(bits(local));
    header
}

/// Splits a message from an inbox into the datagram and its addresses.
pub fn parse_forwarded(mut message: &[u8]) -> Option<(Path, &[u8])> {
    let ip = Ipv6Addr::from_bits(message.try_get_u128().ok()?);
    let port = message.try_get_u16().ok()?;
    let scope = message.try_get_u32().ok()?;
    let local = Ipv6Addr::from_bits(message.try_get_u128().ok()?);
    Some((Path::new(SocketAddrV6::new(ip, port, 0, scope).into(), local.into()), message))
}

impl Path {
    pub fn new(peer: SocketAddr, local: IpAddr) -> Self {
        let ip = peer.ip().to_canonical();
        let peer = if ip.is_ipv4() { SocketAddr::new(ip, peer.port()) } else { peer };
        Self { peer, local: local.to_canonical() }
    }
}

impl RouteKey {
    fn has_issued(self, id: &[u8]) -> bool {
        id.split_first_chunk().is_some_and(|(&nonce, _)| self.id_for(nonce) == id)
    }

    /// This is part of the handover format.
    fn id_for(self, nonce: [u8; NONCE_LENGTH]) -> [u8; ID_LENGTH] {
        let tag = SipHasher13::new_with_key(&self.0).hash(&nonce).to_le_bytes();
        let mut id = [0; ID_LENGTH];
        id[..NONCE_LENGTH].copy_from_slice(&nonce);
        id[NONCE_LENGTH..].copy_from_slice(&tag[..ID_LENGTH - NONCE_LENGTH]);
        id
    }
}

impl ConnectionIdGenerator for RouteKey {
    fn generate_cid(&mut self) -> ConnectionId {
        ConnectionId::new(&self.id_for(rand::random()))
    }

    fn validate(&self, id: &ConnectionId) -> Result<(), InvalidCid> {
        if self.has_issued(id) { Ok(()) } else { Err(InvalidCid) }
    }

    fn cid_len(&self) -> usize {
        ID_LENGTH
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

/// The endpoints of this process, and those that an upgrade has told it about.
static ROUTES: LazyLock<ArcSwap<Vec<Arc<Route>>>> = LazyLock::new(ArcSwap::default);

/// A connection ID is a random nonce, and a tag of four bytes. A forged tag gains nothing but that
/// the datagram is dropped by another endpoint.
pub const ID_LENGTH: usize = 12;
const NONCE_LENGTH: usize = 8;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forwarded_datagram_keeps_its_addresses() {
        for (peer, local) in [("[::ffff:192.0.2.1]:7", "192.0.2.2"), ("[fe80::1%3]:7", "fe80::2")] {
            let path = Path::new(peer.parse().unwrap(), local.parse().unwrap());
            let message = [&encode_path(path)[..], b"packet"].concat();
            assert_eq!(parse_forwarded(&message), Some((path, &b"packet"[..])));
        }
        assert_eq!(parse_forwarded(&[]), None);
    }

    #[tokio::test]
    async fn an_inbox_that_is_not_read_refuses_further_datagrams() {
        let bound: SocketAddr = "192.0.2.1:443".parse().unwrap();
        let [forwarder, owner] = [(); 2].map(|()| Inbox::new(bound).unwrap());
        let id = owner.route.key.id_for([0; NONCE_LENGTH]);
        let datagram = [&[0x40][..], &id, &[0; 1200]].concat();
        let path = Path::new("192.0.2.2:7".parse().unwrap(), bound.ip());
        // Linux doubles the buffer's 4 MiB to allow for its own overhead.
        let attempts = (8 << 20) / datagram.len();
        let refusal = (0..attempts).find_map(|_| forwarder.forward(path, &datagram).unwrap().err());
        assert_eq!(refusal.unwrap().kind(), io::ErrorKind::WouldBlock);
    }

    #[test]
    fn only_its_own_key_recognises_an_id_in_either_form_of_header() {
        let id = RouteKey([1; 16]).generate_cid();
        let short = [&[0x40][..], &id, b"payload"].concat();
        let long = [&[0xc0, 0, 0, 0, 1, 12][..], &id, b"payload"].concat();
        for datagram in [short, long] {
            let found = destination_id(&datagram).unwrap();
            assert!(RouteKey([1; 16]).has_issued(found) && !RouteKey([2; 16]).has_issued(found));
            assert_eq!(destination_id(&datagram[..12]), None);
        }
    }
}
