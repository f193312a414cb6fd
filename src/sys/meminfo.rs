//! What the kernel has dropped because a socket's queue was full.

use std::os::fd::{AsRawFd, BorrowedFd};

/// Counts from the socket's creation, and wraps.
pub fn dropped_datagrams(socket: BorrowedFd<'_>) -> Option<u32> {
    // The kernel's SK_MEMINFO_VARS numbers, of which SK_MEMINFO_DROPS is the last.
    let mut numbers = [0_u32; 9];
    let mut length: libc::socklen_t = 9 * 4;
    // SAFETY: the descriptor is open, and the kernel writes at most `length` bytes into `numbers`.
    let failed = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_MEMINFO,
            numbers.as_mut_ptr().cast(),
            &raw mut length,
        )
    };
    (failed == 0).then_some(numbers[8])
}
