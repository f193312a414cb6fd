//! Sets the kernel buffer sizes of a UDP socket, and counts the datagrams that overflow them.

use std::{cell::Cell, os::fd::AsFd};

use socket2::SockRef;

use crate::{
    config::{self, Size},
    sys,
};

/// The values for `SO_RCVBUF` and `SO_SNDBUF`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct BufferSizes {
    receive: Option<Size>,
    send: Option<Size>,
    /// Replaces a size that is not configured. If this is `None` too, the kernel's default stays.
    fallback: Option<Size>,
}

/// The kernel granted a smaller buffer than the config asks for.
#[derive(Debug, thiserror::Error)]
#[error("the kernel caps `{key}` at {granted} bytes; raise the sysctl {sysctl}")]
pub struct BufferCapped {
    key: &'static str,
    granted: usize,
    sysctl: &'static str,
}

impl BufferSizes {
    pub fn for_listener(listener: &config::Listener) -> Self {
        match listener.http3() {
            Some(http3) => {
                Self { receive: http3.receive_buffer, send: http3.send_buffer, fallback: None }
            }
            None => Self {
                receive: listener.receive_buffer,
                send: listener.send_buffer,
                fallback: None,
            },
        }
    }

    /// Uses [`LARGE_BUFFER`] for a size that is not configured, for a socket that many clients
    /// share.
    pub fn with_large_default(self) -> Self {
        Self { fallback: Some(LARGE_BUFFER), ..self }
    }

    /// Sets both sizes as far as the kernel allows. Fails only if the kernel caps a size that was
    /// configured.
    pub fn apply(self, socket: &impl AsFd) -> Result<(), BufferCapped> {
        let socket = SockRef::from(socket);
        // The kernel caps a size silently, so only reading it back shows the result.
        if let Some(size) = self.receive.or(self.fallback) {
            let _ = socket.set_recv_buffer_size(size.bytes());
        }
        if let Some(size) = self.send.or(self.fallback) {
            let _ = socket.set_send_buffer_size(size.bytes());
        }
        if let Some(size) = self.receive {
            check_granted(
                size,
                socket.recv_buffer_size().ok(),
                "receive_buffer",
                "net.core.rmem_max",
            )?;
        }
        if let Some(size) = self.send {
            check_granted(
                size,
                socket.send_buffer_size().ok(),
                "send_buffer",
                "net.core.wmem_max",
            )?;
        }
        Ok(())
    }
}

/// Fails if the size that the kernel `reported` is less than the one that was `requested`.
fn check_granted(
    requested: Size,
    reported: Option<usize>,
    key: &'static str,
    sysctl: &'static str,
) -> Result<(), BufferCapped> {
    let Some(reported) = reported else { return Ok(()) };
    // Linux reports twice the size that it granted. The other half is for its bookkeeping.
    let granted = reported / 2;
    if granted < requested.bytes() {
        return Err(BufferCapped { key, granted, sysctl });
    }
    Ok(())
}

/// The value that a socket's kernel drop counter had when it was last read.
#[derive(Default)]
pub struct KernelDrops(Cell<u32>);

impl KernelDrops {
    /// Returns how many datagrams the kernel has dropped since the last call.
    pub fn take(&self, socket: &impl AsFd) -> u64 {
        let Some(total) = sys::dropped_datagrams(socket.as_fd()) else { return 0 };
        let previous = self.0.replace(total);
        total.wrapping_sub(previous).into()
    }
}

/// The kernel's default buffer holds only about 250 small datagrams, which a burst from many
/// clients overflows. This one holds about twenty times as many, if the sysctls allow it.
const LARGE_BUFFER: Size = Size(4 << 20);
