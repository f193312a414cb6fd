//! The Unix stream socket between the two processes of an upgrade.
//!
//! The new process begins with the line `evenkeel handover VERSION`. That line stays the same in
//! every version. Frames follow in both directions, and each of them has:
//!
//! 1. The length of its message and the number of its descriptors, as big-endian `u32`s.
//! 2. The message, as JSON.
//! 3. One byte for each 253 descriptors, which carries them as `SCM_RIGHTS`.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{BorrowedFd, OwnedFd},
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recv, recvmsg, sendmsg,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
};

use super::message::{Message, VERSION};

pub struct Channel(UnixStream);

#[derive(Debug, thiserror::Error)]
pub enum ChannelError {
    #[error("it has closed the connection")]
    Closed,
    #[error("it does not speak evenkeel's handover protocol")]
    NotEvenkeel,
    #[error(
        "it has version {0} of the handover format, and this process has version {VERSION}; restart instead"
    )]
    Version(u32),
    #[error("it has sent a message that is not valid here: {0}")]
    Invalid(String),
    /// The other process has said why it gives up.
    #[error("{0}")]
    Failed(String),
    #[error("the sockets do not fit into the limit on open files; raise the hard limit")]
    TooManyFiles,
    #[error("{0}")]
    Io(io::Error),
}

impl Channel {
    pub fn new(stream: std::os::unix::net::UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        UnixStream::from_std(stream).map(Self)
    }

    /// Reads the first line of the new process, and fails unless it names our version.
    pub async fn expect_greeting(&mut self) -> Result<(), ChannelError> {
        let mut line = Vec::new();
        while !line.ends_with(b"\n") && line.len() < MAX_GREETING_LENGTH {
            line.push(self.0.read_u8().await?);
        }
        let line = String::from_utf8_lossy(&line);
        match line.strip_prefix(GREETING).and_then(|version| version.trim().parse().ok()) {
            Some(VERSION) => Ok(()),
            Some(version) => Err(ChannelError::Version(version)),
            None => Err(ChannelError::NotEvenkeel),
        }
    }

    pub async fn send(
        &mut self,
        message: &Message,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), ChannelError> {
        self.0.write_all(&encode(message, descriptors.len())?).await?;
        for chunk in descriptors.chunks(MAX_DESCRIPTORS_AT_ONCE) {
            self.0.async_io(Interest::WRITABLE, || self.send_descriptors(chunk)).await?;
        }
        Ok(())
    }

    /// Returns the next message and its descriptors. [`Message::Failed`] is returned as an error.
    pub async fn receive(&mut self) -> Result<(Message, Vec<OwnedFd>), ChannelError> {
        let length = self.0.read_u32().await? as usize;
        let count = self.0.read_u32().await? as usize;
        if length > MAX_MESSAGE_SIZE {
            return Err(too_large());
        }
        let mut json = vec![0; length];
        self.0.read_exact(&mut json).await?;
        let message = serde_json::from_slice(&json)
            .map_err(|error| ChannelError::Invalid(error.to_string()))?;
        // The limit on open files bounds this list.
        let mut descriptors = Vec::new();
        while descriptors.len() < count {
            let read = self.0.async_io(Interest::READABLE, || self.receive_descriptors());
            descriptors.extend(read.await??);
        }
        match message {
            Message::Failed { reason } => Err(ChannelError::Failed(reason)),
            message => Ok((message, descriptors)),
        }
    }

    /// Waits until the other process has sent something or has closed its end. This is cancel safe.
    pub async fn readable(&self) {
        let peek = || Ok(recv(&self.0, &mut [0], RecvFlags::PEEK)?);
        // An error shows again in the read that follows.
        let _ = self.0.async_io(Interest::READABLE, peek).await;
    }

    fn send_descriptors(&self, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); CONTROL_SIZE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptors));
        sendmsg(&self.0, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The outer error is that of the system call, which may have to be repeated.
    fn receive_descriptors(&self) -> io::Result<Result<Vec<OwnedFd>, ChannelError>> {
        let mut space = [MaybeUninit::uninit(); CONTROL_SIZE];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut byte = [0];
        let buffers = &mut [IoSliceMut::new(&mut byte)];
        let received = recvmsg(&self.0, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        Ok(match control.drain().next() {
            _ if received.flags.contains(ReturnFlags::CTRUNC) => Err(ChannelError::TooManyFiles),
            Some(RecvAncillaryMessage::ScmRights(descriptors)) => Ok(descriptors.collect()),
            _ if received.bytes == 0 => Err(ChannelError::Closed),
            _ => Err(ChannelError::Invalid("its descriptors are missing".to_owned())),
        })
    }
}

impl ChannelError {
    /// The error for a message that is well formed, but not the one that is due.
    pub fn unexpected() -> Self {
        Self::Invalid("another message is due".to_owned())
    }
}

impl From<io::Error> for ChannelError {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        match error.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::Closed,
            _ if error.raw_os_error() == Some(libc::ETOOMANYREFS) => Self::TooManyFiles,
            _ => Self::Io(error),
        }
    }
}

/// Returns the first line that the new process sends.
pub fn greeting() -> String {
    format!("{GREETING}{VERSION}\n")
}

/// Returns a frame, up to the bytes that carry its descriptors.
pub fn encode(message: &Message, descriptors: usize) -> Result<Vec<u8>, ChannelError> {
    let json = serde_json::to_vec(message).map_err(io::Error::from)?;
    if json.len() > MAX_MESSAGE_SIZE {
        return Err(too_large());
    }
    let field = |value: usize| u32::try_from(value).map(u32::to_be_bytes).map_err(|_| too_large());
    Ok([&field(json.len())?[..], &field(descriptors)?, &json].concat())
}

fn too_large() -> ChannelError {
    ChannelError::Io(io::Error::other("a message of the handover is larger than 256 MiB"))
}

const GREETING: &str = "evenkeel handover ";

/// Has room for the greeting with any version.
const MAX_GREETING_LENGTH: usize = 32;

/// Linux passes no more descriptors in one call (`SCM_MAX_FD`).
const MAX_DESCRIPTORS_AT_ONCE: usize = 253;

const CONTROL_SIZE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS_AT_ONCE));

/// The largest message is the state of all upstreams. This has room for about half a million.
const MAX_MESSAGE_SIZE: usize = 256 << 20;
