//! Binding a source address without taking a port yet.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
};

/// Leaves the choice of port to `connect`, which can give one port to many destinations.
pub fn defer_port(socket: BorrowedFd<'_>) -> io::Result<()> {
    let on: libc::c_int = 1;
    // SAFETY: the descriptor is open, and the kernel reads the four bytes of `on`.
    let failed = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_IP,
            libc::IP_BIND_ADDRESS_NO_PORT,
            (&raw const on).cast(),
            4,
        )
    };
    if failed == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
