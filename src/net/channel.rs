//! A connection as the proxies use it: cleartext or TLS, with byte counting and a pushback buffer.

use std::{
    fs::File,
    io::{self, IoSlice},
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use rustix::{
    fs::sendfile,
    net::{SendFlags, send},
};
use socket2::Socket;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio_rustls::TlsStream;

use super::{pace::Pacer, stream::Stream};
use crate::{
    observe::{PerWorker, Traffic},
    session::Session,
};

/// A client or upstream connection. Reads and writes carry application bytes, after any TLS.
pub struct Channel {
    layer: Layer,
    /// Bytes that were pushed back with [`Self::unread`]. They are rare, so boxing keeps every
    /// connection smaller.
    unread: Option<Box<Bytes>>,
    /// Limits how fast the channel is read.
    pacer: Option<Box<Pacer>>,
    pub meter: Meter,
}

/// The counters that a channel adds its bytes to.
#[derive(Default)]
pub struct Meter {
    pub traffic: Option<Arc<PerWorker<Traffic>>>,
    /// The session writes its access log line when the channel is dropped.
    pub session: Option<Box<Session>>,
}

impl Meter {
    pub(super) fn count_received(&mut self, length: usize) {
        if let Some(traffic) = &self.traffic {
            traffic.local().received.add(length as u64);
        }
        if let Some(session) = &mut self.session {
            session.received += length as u64;
        }
    }

    pub(super) fn count_sent(&mut self, length: usize) {
        if let Some(traffic) = &self.traffic {
            traffic.local().sent.add(length as u64);
        }
        if let Some(session) = &mut self.session {
            session.count_relayed(length as u64);
        }
    }
}

enum Layer {
    Cleartext(Stream),
    Tls(Box<TlsStream<Stream>>),
}

/// A channel that is not registered with the event loop, and has no meter.
pub enum SuspendedChannel {
    Cleartext(Socket),
    Tls(Box<TlsStream<Stream>>),
}

impl SuspendedChannel {
    pub fn resume(self) -> io::Result<Channel> {
        match self {
            Self::Cleartext(socket) => Stream::new(socket).map(Channel::cleartext),
            Self::Tls(mut stream) => {
                stream.get_mut().0.registered_fd().register_again()?;
                Ok(Channel::tls(*stream))
            }
        }
    }
}

impl AsFd for SuspendedChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Cleartext(socket) => socket.as_fd(),
            Self::Tls(stream) => stream.get_ref().0.as_fd(),
        }
    }
}

impl Channel {
    pub fn cleartext(stream: Stream) -> Self {
        Self { layer: Layer::Cleartext(stream), unread: None, pacer: None, meter: Meter::default() }
    }

    pub fn tls(stream: impl Into<TlsStream<Stream>>) -> Self {
        Self {
            layer: Layer::Tls(Box::new(stream.into())),
            unread: None,
            pacer: None,
            meter: Meter::default(),
        }
    }

    pub fn is_tls(&self) -> bool {
        matches!(self.layer, Layer::Tls(_))
    }

    /// Returns the protocol that ALPN selected in the TLS handshake.
    pub fn alpn(&self) -> Option<&[u8]> {
        let Layer::Tls(stream) = &self.layer else { return None };
        stream.get_ref().1.alpn_protocol()
    }

    /// Pushes `bytes` back, so that the next read returns them first.
    pub fn unread(&mut self, bytes: &[u8]) {
        let all = [bytes, self.unread.as_deref().map_or(&[], |rest| rest)].concat();
        self.unread = (!all.is_empty()).then(|| Box::new(all.into()));
    }

    pub fn limit_reads(&mut self, pacer: Option<Pacer>) {
        self.pacer = pacer.map(Box::new);
    }

    /// Sends `head`, and then a range of a file without copying it. Returns how many bytes of
    /// either were sent. The channel must not have TLS, and the range should be in the page cache.
    pub fn poll_send_file(
        &mut self,
        cx: &mut Context<'_>,
        head: &[u8],
        file: &File,
        range: &Range<u64>,
    ) -> Poll<io::Result<usize>> {
        let count = usize::try_from(range.end - range.start).unwrap_or(usize::MAX);
        let length = ready!(self.stream().poll_write_with(cx, |socket| {
            Ok(if head.is_empty() {
                sendfile(socket, file, Some(&mut { range.start }), count)?
            } else {
                // `MSG_MORE` lets the head share a packet with the start of the file.
                send(socket, head, SendFlags::MORE | SendFlags::NOSIGNAL)?
            })
        }))?;
        self.meter.count_sent(length);
        Poll::Ready(Ok(length))
    }

    /// Reads no more than the pacer allows.
    #[cold]
    fn poll_paced_read(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
        pacer: &mut Pacer,
    ) -> Poll<io::Result<()>> {
        let allowed = ready!(pacer.poll_allowance(cx, buffer.remaining()));
        let mut part = ReadBuf::new(buffer.initialize_unfilled_to(allowed.min(buffer.remaining())));
        ready!(Pin::new(self).poll_read(cx, &mut part))?;
        let length = part.filled().len();
        pacer.spend(length);
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }

    /// Removes the channel from the event loop. It must have no pushed-back bytes.
    pub fn suspend(self) -> SuspendedChannel {
        match self.layer {
            Layer::Cleartext(stream) => SuspendedChannel::Cleartext(stream.into_socket()),
            Layer::Tls(mut stream) => {
                stream.get_mut().0.registered_fd().deregister();
                SuspendedChannel::Tls(stream)
            }
        }
    }

    /// Does a lingering close: shuts down the write side, and discards input until EOF, for at most
    /// `time`. Closing a socket with unread input sends a reset, which can make the peer lose the
    /// end of what we wrote.
    pub async fn linger(&mut self, time: Duration) {
        self.linger_until_silent(time, time).await;
    }

    /// Like [`Self::linger`], but also ends once the peer has sent nothing for `timeout`.
    pub async fn linger_until_silent(&mut self, time: Duration, timeout: Duration) {
        let discard = async {
            self.shutdown().await.ok()?;
            let mut buffer = vec![0; DISCARD_BUFFER];
            loop {
                let read = tokio::time::timeout(timeout, self.stream().read(&mut buffer));
                if read.await.ok()?.ok()? == 0 {
                    return Some(());
                }
            }
        };
        let _ = tokio::time::timeout(time, discard).await;
    }

    /// Returns the underlying socket, beneath any TLS.
    pub fn stream(&mut self) -> &mut Stream {
        match &mut self.layer {
            Layer::Cleartext(stream) => stream,
            Layer::Tls(stream) => stream.get_mut().0,
        }
    }

    /// Returns the socket if it can be used directly, which requires no TLS, no pushed-back
    /// bytes and no pacer.
    pub(super) fn raw_stream(&mut self) -> Option<&mut Stream> {
        match (&mut self.layer, &self.unread, &self.pacer) {
            (Layer::Cleartext(stream), None, None) => Some(stream),
            _ => None,
        }
    }
}

/// Calls a `poll_*` method on the cleartext or the TLS stream, whichever the channel has.
macro_rules! on_layer {
    ($channel:ident.$method:ident($($argument:expr),*)) => {
        match &mut $channel.layer {
            Layer::Cleartext(stream) => Pin::new(stream).$method($($argument),*),
            Layer::Tls(stream) => Pin::new(&mut **stream).$method($($argument),*),
        }
    };
}

impl AsyncRead for Channel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(mut pacer) = self.pacer.take() {
            let read = self.poll_paced_read(cx, buffer, &mut pacer);
            self.pacer = Some(pacer);
            return read;
        }
        let Some(unread) = &mut self.unread else {
            let before = buffer.filled().len();
            ready!(on_layer!(self.poll_read(cx, buffer)))?;
            self.meter.count_received(buffer.filled().len() - before);
            return Poll::Ready(Ok(()));
        };
        let length = unread.len().min(buffer.remaining());
        buffer.put_slice(&unread[..length]);
        unread.advance(length);
        if unread.is_empty() {
            self.unread = None;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Channel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let length = ready!(on_layer!(self.poll_write(cx, bytes)))?;
        self.meter.count_sent(length);
        Poll::Ready(Ok(length))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = ready!(on_layer!(self.poll_write_vectored(cx, parts)))?;
        self.meter.count_sent(length);
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_layer!(self.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_layer!(self.poll_shutdown(cx))
    }
}

/// The size of the buffer that a lingering close discards input into. `tokio::io::copy` uses the
/// same size.
const DISCARD_BUFFER: usize = 8 << 10;
