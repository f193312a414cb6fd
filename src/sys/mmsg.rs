//! `recvmmsg` and `sendmmsg`, which move many datagrams in one system call.

use std::{
    io,
    mem::MaybeUninit,
    net::SocketAddr,
    os::fd::{AsRawFd, BorrowedFd},
};

use super::{
    cmsg::{self, ControlBuffer, LocalIp},
    sockaddr::RawAddress,
};

/// The most datagrams in one call. A larger batch would save little, and would delay its first
/// datagram.
pub const BATCH_SIZE: usize = 32;

/// The sender of a datagram and the local address that it used, which is all that a reply needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReturnPath {
    /// The address as the socket reported it. On a dual-stack socket, an IPv4 address is
    /// IPv4-mapped.
    pub peer: SocketAddr,
    /// Set only on a wildcard socket. Any other socket has just one address to reply from.
    pub local: Option<LocalIp>,
}

/// A received datagram. Its payload can be changed in place.
pub struct Datagram<'a> {
    pub path: ReturnPath,
    pub payload: &'a mut [u8],
}

/// Buffers for one batch of datagrams of any size. Only the pages that have been written to take
/// memory.
pub struct RecvBatch {
    payloads: Box<[u8]>,
    /// The return path and length of each datagram in the batch.
    received: Vec<(ReturnPath, usize)>,
    // The arguments for `recvmmsg`. The pointers in them are set again before each call.
    headers: Vec<libc::mmsghdr>,
    messages: Vec<MessageParts>,
}

/// Whether `recvmmsg` has to report the sender of each datagram.
#[derive(Clone, Copy)]
enum Senders {
    Any,
    Connected,
}

/// The memory that one `mmsghdr` points at, apart from the payload.
#[derive(Clone, Copy)]
struct MessageParts {
    address: RawAddress,
    control: ControlBuffer,
    iovecs: [libc::iovec; 1],
}

impl MessageParts {
    const EMPTY: Self =
        Self { address: RawAddress::EMPTY, control: ControlBuffer::EMPTY, iovecs: [EMPTY_IOVEC] };
}

const EMPTY_IOVEC: libc::iovec = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };

// SAFETY: a C struct of integers and pointers, for which zero is valid.
const EMPTY_HEADER: libc::mmsghdr = unsafe { std::mem::zeroed() };

impl RecvBatch {
    pub fn new() -> Self {
        Self {
            payloads: vec![0; BATCH_SIZE * SLOT_SIZE].into(),
            received: Vec::with_capacity(BATCH_SIZE),
            headers: vec![EMPTY_HEADER; BATCH_SIZE],
            messages: vec![MessageParts::EMPTY; BATCH_SIZE],
        }
    }

    pub fn len(&self) -> usize {
        self.received.len()
    }

    pub fn is_full(&self) -> bool {
        self.received.len() == BATCH_SIZE
    }

    pub fn clear(&mut self) {
        self.received.clear();
    }

    /// Appends the datagrams that are waiting on `socket`, until the batch is full. Never blocks.
    pub fn receive(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.receive_from(socket, Senders::Any)
    }

    /// Like [`Self::receive`], but cheaper because it does not ask for the senders. The return
    /// paths of these datagrams are meaningless.
    pub fn receive_connected(&mut self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.receive_from(socket, Senders::Connected)
    }

    #[expect(clippy::cast_possible_truncation, reason = "small constants")]
    fn receive_from(&mut self, socket: BorrowedFd<'_>, senders: Senders) -> io::Result<()> {
        let first = self.received.len();
        let headers = &mut self.headers[first..];
        let slots = self.payloads.chunks_exact_mut(SLOT_SIZE).zip(&mut self.messages).skip(first);
        for (header, (slot, message)) in headers.iter_mut().zip(slots) {
            message.iovecs[0] =
                libc::iovec { iov_base: slot.as_mut_ptr().cast(), iov_len: SLOT_SIZE };
            let header = &mut header.msg_hdr;
            header.msg_name = match senders {
                Senders::Any => (&raw mut message.address).cast(),
                Senders::Connected => std::ptr::null_mut(),
            };
            header.msg_namelen = RawAddress::LENGTH;
            header.msg_iov = message.iovecs.as_mut_ptr();
            header.msg_iovlen = 1;
            header.msg_control = (&raw mut message.control).cast();
            header.msg_controllen = ControlBuffer::CAPACITY as _;
        }
        // SAFETY: each header points at buffers of the lengths that it states, all owned by `self`.
        let count = count_or_errno(unsafe {
            libc::recvmmsg(
                socket.as_raw_fd(),
                headers.as_mut_ptr(),
                headers.len() as _,
                libc::MSG_DONTWAIT as _,
                std::ptr::null_mut(),
            )
        })?;
        for (header, message) in headers.iter().zip(&self.messages[first..]).take(count) {
            // SAFETY: the kernel has just filled this header's control buffer.
            let local = unsafe { cmsg::local_ip(&header.msg_hdr) };
            self.received
                .push((ReturnPath { peer: message.address.get(), local }, header.msg_len as usize));
        }
        Ok(())
    }

    /// Calls `edit` with the payload of each datagram from index `first` on. It may change the
    /// payload in place, or return another one.
    pub fn edit_from(&mut self, first: usize, mut edit: impl FnMut(&mut [u8]) -> Option<Vec<u8>>) {
        let slots = self.payloads.chunks_exact_mut(SLOT_SIZE);
        for ((_, length), slot) in self.received.iter_mut().zip(slots).skip(first) {
            if let Some(replacement) = edit(&mut slot[..*length]) {
                *length = replacement.len().min(SLOT_SIZE);
                slot[..*length].copy_from_slice(&replacement[..*length]);
            }
        }
    }

    pub fn datagrams(&mut self) -> impl Iterator<Item = Datagram<'_>> {
        let slots = self.payloads.chunks_exact_mut(SLOT_SIZE);
        self.received
            .iter()
            .zip(slots)
            .map(|(&(path, length), slot)| Datagram { path, payload: &mut slot[..length] })
    }
}

/// A datagram to send.
#[derive(Clone, Copy)]
pub struct Outgoing<'a> {
    /// The destination and source address. `None` on a connected socket.
    pub path: Option<ReturnPath>,
    pub payload: &'a [u8],
}

/// Sends up to [`BATCH_SIZE`] datagrams without blocking, and returns how many were sent. It fails
/// only if the first datagram fails. If a later one fails, the count stops there and the error is
/// lost.
pub fn send_batch(socket: BorrowedFd<'_>, datagrams: &[Outgoing<'_>]) -> io::Result<usize> {
    send_in_segments(socket, datagrams, |_| 1)
}

/// Like [`send_batch`], with generic segmentation offload (GSO): several datagrams pass through the
/// network stack as one message. `count_segments` says how many datagrams from the start of a slice
/// form a message. They must have one path and one length, except that the last may be shorter.
#[expect(
    clippy::cast_possible_truncation,
    reason = "the sizes are those of a batch and a datagram"
)]
pub fn send_in_segments(
    socket: BorrowedFd<'_>,
    datagrams: &[Outgoing<'_>],
    count_segments: impl Fn(&[Outgoing<'_>]) -> usize,
) -> io::Result<usize> {
    let datagrams = &datagrams[..datagrams.len().min(BATCH_SIZE)];
    let mut iovecs = [EMPTY_IOVEC; BATCH_SIZE];
    for (iovec, Outgoing { payload, .. }) in iovecs.iter_mut().zip(datagrams) {
        iovec.iov_base = payload.as_ptr().cast_mut().cast();
        iovec.iov_len = payload.len();
    }
    let mut headers = [MaybeUninit::<libc::mmsghdr>::uninit(); BATCH_SIZE];
    let mut messages = [MaybeUninit::<MessageParts>::uninit(); BATCH_SIZE];
    // The index of each message's first datagram, and then the number of all datagrams.
    let mut starts = [0; BATCH_SIZE + 1];
    let mut count = 0;
    for (header, message) in headers.iter_mut().zip(&mut messages) {
        let start = starts[count];
        let Some(first) = datagrams.get(start) else { break };
        let segments = count_segments(&datagrams[start..]).clamp(1, datagrams.len() - start);
        let header = &mut header.write(EMPTY_HEADER).msg_hdr;
        let message = message.write(MessageParts::EMPTY);
        header.msg_iov = iovecs[start..].as_ptr().cast_mut();
        header.msg_iovlen = segments as _;
        if let Some(ReturnPath { peer, local }) = first.path {
            message.address.set(peer);
            header.msg_name = (&raw mut message.address).cast();
            header.msg_namelen = RawAddress::LENGTH;
            if let Some(local) = local {
                cmsg::set_source(header, &mut message.control, local);
            }
        }
        if segments > 1 {
            cmsg::set_segment_size(header, &mut message.control, first.payload.len() as u16);
        }
        count += 1;
        starts[count] = start + segments;
    }
    // SAFETY: the first `count` headers are set, and point at envelopes and payloads that outlive
    // the call. The kernel only reads the `iovecs` and the payloads.
    let sent = count_or_errno(unsafe {
        libc::sendmmsg(
            socket.as_raw_fd(),
            headers.as_mut_ptr().cast(),
            count as _,
            libc::MSG_DONTWAIT as _,
        )
    })?;
    Ok(starts[sent])
}

fn count_or_errno(returned: libc::c_int) -> io::Result<usize> {
    usize::try_from(returned).map_err(|_| io::Error::last_os_error())
}

/// The space for one payload. Any UDP payload fits in 64 KiB, so none is truncated. The extra bytes
/// stagger the starts of the slots, so that small datagrams do not all compete for the same CPU
/// cache sets.
const SLOT_SIZE: usize = 65_536 + 2048 + 64;
