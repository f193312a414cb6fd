//! A TCP connection that makes as few system calls as it can. One task reads and writes it.
//!
//! A write is tried without asking the event loop first, and a short read is taken to have emptied
//! the socket, which saves the call that would only say so.

use std::{
    io::{self, IoSlice},
    os::fd::{AsFd, BorrowedFd},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use rustix::net::{SendAncillaryBuffer, SendFlags, Shutdown, send, sendmsg, shutdown, sockopt};
use socket2::Socket;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};

use crate::sys::{Readiness, Watched};

pub struct Stream {
    socket: Watched,
    /// Whether the last write found no room.
    blocked: bool,
}

impl Stream {
    /// From a connected, non-blocking socket.
    pub fn new(socket: Socket) -> io::Result<Self> {
        Ok(Self { socket: Watched::new(socket.into())?, blocked: false })
    }

    /// From a non-blocking socket whose connect is under way.
    pub async fn connecting(socket: Socket) -> io::Result<Self> {
        let mut socket = Watched::with(socket.into(), Interest::READABLE | Interest::WRITABLE)?;
        let ready =
            std::future::poll_fn(|cx| socket.poll_writable(cx).map_ok(|writable| writable.ready()))
                .await?;
        // A failed connect shows as a closed socket, so a good one needs no call to ask.
        if ready.is_write_closed() {
            sockopt::socket_error(&socket)??;
        }
        Ok(Self { socket, blocked: false })
    }

    pub fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<Readiness<'_>>> {
        self.socket.poll_readable(cx)
    }

    /// Whether a short read is no proof that the socket is empty.
    pub fn may_hold_more(&self) -> bool {
        self.socket.may_hold_more()
    }

    /// Ready with an error once the peer has reset the connection. It reads nothing.
    pub fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<io::Error> {
        // A reset wakes whoever waits for input.
        let _ = self.socket.poll_readable(cx);
        if self.socket.has_failed() {
            Poll::Ready(io::ErrorKind::ConnectionReset.into())
        } else {
            Poll::Pending
        }
    }

    /// Calls `write`, which makes one system call, until that does not say EAGAIN.
    pub fn poll_write_with<T>(
        &mut self,
        cx: &mut Context<'_>,
        mut write: impl FnMut(BorrowedFd<'_>) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            if self.blocked {
                // Cleared ahead of the write: only a write that finds no room waits for this again.
                ready!(self.socket.poll_writable(cx))?.clear_ready();
            }
            let written = write(self.socket.as_fd());
            self.blocked =
                written.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
            if !self.blocked {
                return Poll::Ready(written);
            }
        }
    }

    /// Sends a FIN. If the peer is gone, the next read finds out.
    pub fn end_writing(&self) {
        let _ = shutdown(self, Shutdown::Write);
    }

    pub fn reset_on_close(&self) {
        // The first call sends what was held back for a FIN. Both fail only on a socket that is dead already.
        let _ = sockopt::set_tcp_nodelay(self, true);
        let _ = sockopt::set_socket_linger(self, Some(Duration::ZERO));
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        loop {
            let mut readable = ready!(self.socket.poll_readable(cx))?;
            let received = self.socket.receive(buffer);
            let empty =
                received.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
            if empty || (buffer.remaining() > 0 && !self.may_hold_more()) {
                readable.clear_ready();
            }
            if !empty {
                return Poll::Ready(received);
            }
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_with(cx, |socket| Ok(send(socket, bytes, SendFlags::NOSIGNAL)?))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match parts {
            [only] => self.poll_write(cx, only),
            _ => self.poll_write_with(cx, |socket| {
                Ok(sendmsg(
                    socket,
                    parts,
                    &mut SendAncillaryBuffer::default(),
                    SendFlags::NOSIGNAL,
                )?)
            }),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end_writing();
        Poll::Ready(Ok(()))
    }
}
