//! The keys and values of the maps, as `bpf/maps.h` defines them.
//!
//! Times are in nanoseconds since [`Settings::epoch`]. An *owner* is the ID of a
//! [`Subscription`](super::Subscription), and a *token* names one of that owner's sockets.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};

use crate::{config, upstream::HashKey};

/// An address and a port, in network byte order. An IPv4 address is IPv4-mapped.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Endpoint {
    ip: [u8; 16],
    port: [u8; 2],
    padding: [u8; 2],
}

/// The addresses of a packet.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Addresses {
    pub source: Endpoint,
    pub destination: Endpoint,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// A lease or a flow is valid only while it has this generation. It has to be the first word.
    pub generation: u64,
    /// A reading of `CLOCK_MONOTONIC`, in nanoseconds.
    pub epoch: u64,
    /// The key from which DNS IDs are derived.
    pub secret: [u64; 2],
}

/// A listener's `rate_limit`. All fields are zero if it has none.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct RateLimit {
    pub secret: [u64; 2],
    /// What one datagram adds to its client's backlog, in microseconds.
    pub cost: u64,
    pub max_backlog: u64,
    /// The index of the listener's table in the map `rates`.
    pub table: u64,
}

/// The entry for one direction of a UDP flow, or for the replies on a [`SharedSocket`]. Those
/// replies use only `token`, `owner` and `protocol`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Translation {
    /// The addresses that the packets are sent on with.
    pub addresses: Addresses,
    pub rate_limit: RateLimit,
    pub generation: u64,
    pub until: u64,
    pub token: u64,
    pub owner: u32,
    pub protocol: u16,
    pub direction: u16,
    /// The entry's own key, by which the program notices that its memory has been reused.
    pub key: Addresses,
}

/// Lets the program forward the DNS or NTP requests for one local address.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Lease {
    pub rate_limit: RateLimit,
    pub generation: u64,
    pub until: u64,
    pub owner: u32,
    pub protocol: u32,
    /// The IDs of two lists in the map `networks`. Zero stands for no list.
    pub allow: u32,
    pub deny: u32,
    /// The index of the [`Table`].
    pub table: u32,
    /// The length of the round-robin cycle in the table, or zero if clients are hashed.
    pub cycle_length: u32,
    /// The entry's own key, as in [`Translation`].
    pub key: Endpoint,
    pub padding: u32,
    /// The round-robin position, which the program advances.
    pub turn: u64,
    /// For each upstream, the indices of its [`SharedSocket`]s.
    pub sockets: [[u16; SOCKETS_PER_UPSTREAM]; MAX_UPSTREAMS],
}

/// A socket to an upstream, whose address the program sends requests from.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SharedSocket {
    pub addresses: Addresses,
    pub token: u64,
    /// How many requests have tried to use the socket.
    pub attempts: u64,
    /// One bit for each DNS ID, or for each hash of an NTP timestamp.
    pub used_ids: [u64; 65_536 / 64],
}

/// The result of [`Schedule::table`](crate::upstream::Schedule::table).
pub type Table = [u8; HashKey::BUCKETS];

/// One range of an `allow` or `deny` list.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct NetworkKey {
    /// How many bits of the other fields have to match.
    pub prefix_length: u32,
    pub list: u32,
    pub is_ipv4: u32,
    pub ip: [u8; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PendingKey {
    pub owner: u64,
    pub token: u64,
    /// The DNS ID or the origin timestamp that the reply will have.
    pub id: u64,
}

/// A DNS or NTP request that has no reply yet.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Pending {
    /// The addresses that it arrived with.
    pub addresses: Addresses,
    pub sent_at: u64,
    /// The IDs that it is stored under. They differ only if an NTP reply may be interleaved.
    pub ids: [u64; 2],
    /// Numbers the requests on one socket.
    pub number: u32,
    pub length: u16,
    pub question_length: u16,
    /// A DNS query as the client sent it, or the header of an NTP request.
    pub message: [u8; MAX_MESSAGE],
}

/// The report of one forwarded packet.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Event {
    pub token: u64,
    /// For a DNS or NTP request, its [`PendingKey::id`].
    pub id: u64,
    /// When the packet was forwarded. For a DNS or NTP reply, how long after its request.
    pub time: u64,
    pub upstream: Endpoint,
    pub owner: u32,
    /// For DNS and NTP, the request's [`Pending::number`].
    pub number: u32,
    pub length: u16,
    direction: u8,
    pub response_code: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Udp,
    Dns,
    Ntp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Request,
    Reply,
}

impl Protocol {
    /// Returns `None` for a listener without a UDP socket.
    pub fn of(listener: &config::Listener) -> Option<Self> {
        match listener.protocol {
            config::Protocol::Udp => Some(Self::Udp),
            config::Protocol::Dns if listener.tls.is_none() => Some(Self::Dns),
            config::Protocol::Ntp => Some(Self::Ntp),
            _ => None,
        }
    }
}

impl Event {
    pub fn direction(&self) -> Direction {
        if self.direction == Direction::Request as u8 {
            Direction::Request
        } else {
            Direction::Reply
        }
    }
}

impl Addresses {
    pub fn new(source: SocketAddr, destination: SocketAddr) -> Self {
        Self { source: source.into(), destination: destination.into() }
    }

    pub fn reversed(self) -> Self {
        Self { source: self.destination, destination: self.source }
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { ip: octets(address.ip()), port: address.port().to_be_bytes(), padding: [0; 2] }
    }
}

impl From<Endpoint> for SocketAddr {
    fn from(endpoint: Endpoint) -> Self {
        Self::new(Ipv6Addr::from(endpoint.ip).to_canonical(), u16::from_be_bytes(endpoint.port))
    }
}

pub fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

/// A lease opens sockets to every upstream, so a larger pool would be slow to renew.
pub const MAX_UPSTREAMS: usize = 32;

/// An upstream with several `SO_REUSEPORT` threads spreads load by source port.
pub const SOCKETS_PER_UPSTREAM: usize = 4;

/// It has room for a question with the longest name, EDNS and a cookie.
const MAX_MESSAGE: usize = 320;
