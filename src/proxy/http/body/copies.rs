//! Copies of a request's body for `mirror`. The body itself never waits for them.

use bytes::Bytes;
use tokio::sync::oneshot;

use super::{spool::Spool, stream::Body};

/// A whole body, with its length.
pub type WholeBody = (Body, u64);

/// Collects a body for those who want a copy. Dropping this tells them that there will be none.
#[derive(Default)]
pub struct Copies {
    receivers: Vec<oneshot::Sender<WholeBody>>,
    data: Vec<u8>,
    is_too_large: bool,
}

impl Copies {
    pub fn subscribe(&mut self) -> oneshot::Receiver<WholeBody> {
        let (sender, receiver) = oneshot::channel();
        self.receivers.push(sender);
        receiver
    }

    pub fn push(&mut self, data: &[u8]) {
        self.is_too_large |= self.data.len() + data.len() > MAX_COPIED;
        if self.is_too_large {
            self.data = Vec::new();
        } else {
            self.data.extend_from_slice(data);
        }
    }

    /// Delivers what has been pushed, which is all of the body. One that was too large can still be
    /// delivered from where `buffer_body` puts it.
    pub fn finish(&mut self) {
        if !self.is_too_large {
            let data = Bytes::from(std::mem::take(&mut self.data));
            self.deliver(&Spool::Memory(data));
        }
    }

    pub fn deliver(&mut self, spool: &Spool) {
        for receiver in self.receivers.drain(..) {
            let _ = receiver.send((spool.read(), spool.len()));
        }
    }
}

/// A larger body is mirrored only if it is buffered, so that copies of uploads cannot fill memory.
const MAX_COPIED: usize = 256 << 10;
