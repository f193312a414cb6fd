//! Asks for the link type of a network interface.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

/// Returns whether the interface `name`, in the network namespace of `socket`, carries Ethernet
/// frames. Bonds, bridges, VLANs and veth pairs do.
pub fn is_ethernet(socket: BorrowedFd<'_>, name: &str) -> io::Result<bool> {
    // SAFETY: a C struct of integers and pointers, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    if name.len() >= request.ifr_name.len() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    request.ifr_name[..name.len()].copy_from_slice(bytemuck::cast_slice(name.as_bytes()));
    // SAFETY: this ioctl reads and writes one `ifreq`, whose name ends with a zero byte.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFHWADDR as _, &raw mut request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the ioctl has set this member of the union.
    Ok(unsafe { request.ifr_ifru.ifru_hwaddr.sa_family } == libc::ARPHRD_ETHER)
}
