//! UDP sockets: the listening socket, and the sockets to upstreams.

mod gso;
mod quarantine;
mod upstream_socket;

use std::{
    cell::RefCell,
    io,
    os::fd::{AsFd, BorrowedFd},
    task::{Context, Poll},
};

use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery};
use socket2::{Domain, SockRef, Socket};

pub use self::{
    gso::Gso,
    quarantine::ClientId,
    upstream_socket::{RESERVATION, UpstreamSocket},
};
use super::buffers::KernelDrops;
pub use super::socket_set::{Remaining, SocketSet, SocketToken};
use crate::sys::{BATCH_SIZE, Outgoing, RecvBatch, RegisteredFd};

/// A listening UDP socket, which receives requests from clients and sends them replies.
pub struct ClientSocket {
    socket: RegisteredFd,
    kernel_drops: KernelDrops,
}

impl ClientSocket {
    pub fn new(socket: Socket) -> io::Result<Self> {
        Ok(Self { socket: RegisteredFd::new(socket.into())?, kernel_drops: KernelDrops::default() })
    }

    pub fn send(&self, replies: &[Outgoing<'_>]) -> SendOutcome {
        send_all(self, replies, Gso::Allowed)
    }

    /// Replaces the contents of `batch` with waiting datagrams. Returns `Pending` if the socket is
    /// not readable.
    pub fn poll_receive(&self, cx: &mut Context<'_>, batch: &mut RecvBatch) -> Poll<()> {
        let Poll::Ready(Ok(mut readable)) = self.socket.poll_readable(cx) else {
            return Poll::Pending;
        };
        batch.clear();
        // An unconnected socket receives no ICMP errors, so a failure only means an empty queue.
        let _ = batch.receive(self.as_fd());
        if !batch.is_full() {
            readable.clear_ready();
        }
        Poll::Ready(())
    }

    /// Returns how many datagrams the kernel has dropped since the last call.
    pub fn take_kernel_drops(&self) -> u64 {
        self.kernel_drops.take(self)
    }
}

impl AsFd for ClientSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// What a socket does with a datagram that is larger than the path's MTU.
#[derive(Clone, Copy)]
pub enum Fragments {
    /// This is the kernel's default.
    Allowed,
    /// The datagram is lost, which is how QUIC finds the MTU (RFC 9000, section 14).
    #[cfg(feature = "http3")]
    Forbidden,
}

impl Fragments {
    pub fn apply(self, socket: &impl AsFd) -> io::Result<()> {
        let (ipv4, ipv6) = match self {
            Self::Allowed => (Ipv4PathMtuDiscovery::WANT, Ipv6PathMtuDiscovery::WANT),
            #[cfg(feature = "http3")]
            Self::Forbidden => (Ipv4PathMtuDiscovery::PROBE, Ipv6PathMtuDiscovery::PROBE),
        };
        if SockRef::from(socket).domain()? == Domain::IPV6 {
            sockopt::set_ipv6_mtu_discover(socket, ipv6)?;
        }
        Ok(sockopt::set_ip_mtu_discover(socket, ipv4)?)
    }
}

/// Calls `work` with the receive batch that all listeners on this worker share.
pub fn with_recv_batch<R>(work: impl FnOnce(&mut RecvBatch) -> R) -> R {
    thread_local!(static RECV_BATCH: RefCell<RecvBatch> = RefCell::new(RecvBatch::new()));
    RECV_BATCH.with_borrow_mut(work)
}

/// The result of [`send_all`].
#[derive(Default)]
pub struct SendOutcome {
    /// How many datagrams the kernel rejected, for example because the send buffer was full. The
    /// datagrams after them were still sent.
    pub dropped: u64,
    /// On a connected socket, the ICMP error that stopped the sending, and the index of the first
    /// datagram that was not sent.
    pub refused: Option<(usize, io::Error)>,
}

/// Sends `datagrams` in order, without blocking.
pub fn send_all(socket: &impl AsFd, datagrams: &[Outgoing<'_>], gso: Gso) -> SendOutcome {
    let mut outcome = SendOutcome::default();
    let mut next = 0;
    let mut at_once = BATCH_SIZE;
    while let Some(datagram) = datagrams.get(next) {
        let batch = &datagrams[next..datagrams.len().min(next + at_once)];
        match gso::send_batch(socket.as_fd(), batch, gso) {
            Ok(sent) => {
                // `sendmmsg` discards the error that stops it partway. On a connected socket that
                // may be a refusal, so send the rest one at a time to see their errors.
                if sent < batch.len() && datagram.path.is_none() {
                    at_once = 1;
                }
                next += sent.max(1);
            }
            Err(error) if datagram.path.is_none() && is_refusal(&error) => {
                outcome.refused = Some((next, error));
                break;
            }
            Err(_) => {
                outcome.dropped += 1;
                next += 1;
            }
        }
    }
    outcome
}

/// Returns whether `error` is a refusal: an ICMP error which says that an earlier datagram could
/// not be delivered.
pub fn is_refusal(error: &io::Error) -> bool {
    use libc::{EACCES, ECONNREFUSED, EHOSTDOWN, EHOSTUNREACH, ENETUNREACH, ENONET, ENOPROTOOPT};
    // Linux reports only the ICMP errors that it considers permanent. EACCES is an IPv6 firewall's
    // reject.
    matches!(
        error.raw_os_error(),
        Some(ECONNREFUSED | EHOSTUNREACH | ENETUNREACH | EHOSTDOWN | ENONET | ENOPROTOOPT | EACCES)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_firewall_reject_is_a_refusal_and_a_local_error_is_not() {
        let is = |code| is_refusal(&io::Error::from_raw_os_error(code));
        assert_eq!([libc::EHOSTUNREACH, libc::EACCES, libc::ENOPROTOOPT].map(is), [true; 3]);
        assert_eq!([libc::EMSGSIZE, libc::ENOBUFS, libc::EAGAIN, libc::EPERM].map(is), [false; 4]);
    }
}
