//! The Unix stream socket between the two processes of an upgrade. [`handover`] has its format.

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

use crate::{
    server::message::{Message, VERSION},
    wire::handover::{self, FrameHeader, MAX_GREETING_LENGTH},
};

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
        match handover::parse_greeting(&line) {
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
        let mut header = [0; FrameHeader::SIZE];
        self.0.read_exact(&mut header).await?;
        let header = FrameHeader::parse(header).ok_or_else(too_large)?;
        let mut json = vec![0; header.length];
        self.0.read_exact(&mut json).await?;
        let message = serde_json::from_slice(&json)
            .map_err(|error| ChannelError::Invalid(error.to_string()))?;
        // The limit on open files bounds this list.
        let mut descriptors = Vec::new();
        while descriptors.len() < header.descriptors {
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

/// Returns a frame, up to the bytes that carry its descriptors.
pub fn encode(message: &Message, descriptors: usize) -> Result<Vec<u8>, ChannelError> {
    let json = serde_json::to_vec(message).map_err(io::Error::from)?;
    let header = FrameHeader { length: json.len(), descriptors }.encode().ok_or_else(too_large)?;
    Ok([header, json].concat())
}

fn too_large() -> ChannelError {
    ChannelError::Io(io::Error::other("a message of the handover is larger than 256 MiB"))
}

/// Linux passes no more descriptors in one call (`SCM_MAX_FD`).
const MAX_DESCRIPTORS_AT_ONCE: usize = 253;

const CONTROL_SIZE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS_AT_ONCE));

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[tokio::test]
    async fn a_message_over_256_mib_is_refused_before_it_is_read() {
        for (length, expected) in [(256_u32 << 20, "has closed"), ((256 << 20) + 1, "256 MiB")] {
            let (ours, mut theirs) = std::os::unix::net::UnixStream::pair().unwrap();
            theirs.write_all(&[length.to_be_bytes(), [0; 4]].concat()).unwrap();
            drop(theirs);
            let error = Channel::new(ours).unwrap().receive().await.err().unwrap();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
