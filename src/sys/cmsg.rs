//! The `IP_PKTINFO` and `IPV6_PKTINFO` control messages. They tell which local address a datagram
//! was sent to, and make the reply use it as its source. Without them, a wildcard socket replies
//! from whichever address the routing table selects.
//!
//! A third control message, `UDP_SEGMENT`, has the kernel split one message into several datagrams.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::{AsRawFd, BorrowedFd},
};

use super::sockaddr::{in_addr, ipv4};

/// The local address that a client sent a datagram to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LocalIp {
    pub ip: IpAddr,
    /// The interface index for a link-local address, which is ambiguous without it. Otherwise 0.
    pub interface: u32,
}

/// Makes a wildcard UDP socket report the [`LocalIp`] of each datagram.
pub fn report_local_ip(socket: BorrowedFd<'_>, bound_to: IpAddr) -> io::Result<()> {
    // A dual-stack socket needs both options, because only the IPv4 message gives a usable source
    // address for a broadcast.
    enable(socket, libc::IPPROTO_IP, libc::IP_PKTINFO)?;
    if bound_to.is_ipv6() {
        enable(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO)?;
    }
    Ok(())
}

/// Turns on a boolean socket option.
pub(super) fn enable(
    socket: BorrowedFd<'_>,
    level: libc::c_int,
    option: libc::c_int,
) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the descriptor is open, and the pointer is to four bytes that outlive the call.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const on).cast(), 4) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Space for both packet info messages (32 and 40 bytes), aligned for a `cmsghdr`.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct ControlBuffer([u8; Self::CAPACITY]);

impl ControlBuffer {
    pub const CAPACITY: usize = 72;
    pub const EMPTY: Self = Self([0; Self::CAPACITY]);
}

/// Reads the packet info of a received message.
///
/// # Safety
/// The control fields of `header` must describe a live [`ControlBuffer`] that the kernel has
/// filled.
pub unsafe fn local_ip(header: &libc::msghdr) -> Option<LocalIp> {
    let mut found = None;
    // SAFETY: the macros stay within the control buffer, which holds whole messages because it has
    // room for all that we ask for; level and type say which struct each one carries.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(header);
        while let Some(message) = next.as_ref() {
            let data = libc::CMSG_DATA(next);
            match (message.cmsg_level, message.cmsg_type) {
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                    let info = std::ptr::read_unaligned(data.cast::<libc::in_pktinfo>());
                    return Some(LocalIp { ip: ipv4(info.ipi_spec_dst).into(), interface: 0 });
                }
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    let info = std::ptr::read_unaligned(data.cast::<libc::in6_pktinfo>());
                    let ip = Ipv6Addr::from(info.ipi6_addr.s6_addr);
                    let interface = if ip.is_unicast_link_local() { info.ipi6_ifindex } else { 0 };
                    found = (!ip.is_multicast()).then_some(LocalIp { ip: ip.into(), interface });
                }
                _ => {}
            }
            next = libc::CMSG_NXTHDR(header, next);
        }
    }
    found
}

/// Writes a control message into `control` that makes `source` the source address, and attaches it
/// to `header`.
pub fn set_source(header: &mut libc::msghdr, control: &mut ControlBuffer, source: LocalIp) {
    match source.ip {
        IpAddr::V4(ip) => {
            let ipi_addr = in_addr(Ipv4Addr::UNSPECIFIED);
            let info = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: in_addr(ip), ipi_addr };
            attach(header, control, libc::IPPROTO_IP, libc::IP_PKTINFO, info);
        }
        IpAddr::V6(ip) => {
            let ipi6_addr = libc::in6_addr { s6_addr: ip.octets() };
            let info = libc::in6_pktinfo { ipi6_addr, ipi6_ifindex: source.interface };
            attach(header, control, libc::IPPROTO_IPV6, libc::IPV6_PKTINFO, info);
        }
    }
}

/// Makes the kernel send the message as datagrams of `size` bytes. The last may be shorter.
pub fn set_segment_size(header: &mut libc::msghdr, control: &mut ControlBuffer, size: u16) {
    attach(header, control, libc::SOL_UDP, libc::UDP_SEGMENT, size);
}

/// Returns whether the kernel knows `UDP_SEGMENT`. One that does not would ignore the control
/// message, and send all segments as one datagram.
pub fn supports_segments(socket: BorrowedFd<'_>) -> bool {
    let mut size: libc::c_int = 0;
    let mut length: libc::socklen_t = 4;
    // SAFETY: the descriptor is open, and the kernel writes at most four bytes to `size`.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            (&raw mut size).cast(),
            &raw mut length,
        )
    };
    result == 0
}

/// Appends a control message that carries `value` to those of `header`, which are in `control`.
#[expect(clippy::cast_possible_truncation, reason = "the size is checked")]
fn attach<T>(
    header: &mut libc::msghdr,
    control: &mut ControlBuffer,
    level: libc::c_int,
    kind: libc::c_int,
    value: T,
) {
    let size = size_of::<T>() as libc::c_uint;
    #[allow(clippy::unnecessary_cast, reason = "the field has another type with musl")]
    let start = header.msg_controllen as usize;
    let end = start + size_of::<libc::cmsghdr>() + size_of::<T>().next_multiple_of(8);
    assert!(end <= ControlBuffer::CAPACITY, "a datagram has at most a source and a segment size");
    header.msg_control = std::ptr::from_mut(control).cast();
    header.msg_controllen = end as _;
    // SAFETY: `control` is aligned for a `cmsghdr`, and so is `start`. There is room for one with a
    // `T` behind it.
    unsafe {
        let message = header.msg_control.byte_add(start).cast::<libc::cmsghdr>();
        (*message).cmsg_level = level;
        (*message).cmsg_type = kind;
        (*message).cmsg_len = libc::CMSG_LEN(size) as _;
        libc::CMSG_DATA(message).cast::<T>().write_unaligned(value);
    }
}
