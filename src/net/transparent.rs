//! Lets a socket send from a client's IP address (`IP_TRANSPARENT`), which needs `CAP_NET_RAW` or
//! `CAP_NET_ADMIN`.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use socket2::{Domain, Socket, Type};

/// Allows `socket`, which will be connected to `upstream`, to be bound to the address `client`.
pub(super) fn prepare(socket: &Socket, client: IpAddr, upstream: SocketAddr) -> io::Result<()> {
    // A PROXY header can name such an address. The kernel would bind it, and then send from one of
    // our own.
    if client.is_unspecified() || client.is_multicast() || client == Ipv4Addr::BROADCAST {
        return Err(io::Error::other("it is not the address of one host"));
    }
    match (client, upstream) {
        (IpAddr::V4(_), SocketAddr::V4(_)) => socket.set_ip_transparent_v4(true),
        (IpAddr::V6(_), SocketAddr::V6(_)) => socket.set_ip_transparent_v6(true),
        _ => Err(io::Error::other("the upstream has the other IP version")),
    }
}

/// Fails if the calling thread may not make a socket transparent.
pub fn check_permission() -> io::Result<()> {
    Socket::new(Domain::IPV4, Type::DGRAM, None)?.set_ip_transparent_v4(true)
}
