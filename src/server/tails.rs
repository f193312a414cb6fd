//! The clients of `/tail` that are attached to the server.
//!
//! The config is compiled again when one comes or goes, with the tails as one more log of every
//! route. So the data path does nothing for them while there are none.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{Notify, oneshot};

use crate::session::Tail;

#[derive(Default)]
pub struct Tails {
    attached: Mutex<Vec<Attached>>,
    /// Tells the control thread to compile the config again.
    pub changed: Notify,
}

struct Attached {
    tail: Arc<Tail>,
    /// It is taken by the first commit that includes the tail.
    started: Option<oneshot::Sender<()>>,
}

/// Keeps a tail attached until it is dropped.
pub struct Attachment {
    pub tail: Arc<Tail>,
    tails: Arc<Tails>,
}

impl Tails {
    /// Attaches `tail`. The receiver completes once every worker writes to it. Returns `None` if
    /// there are too many tails already.
    pub fn attach(self: &Arc<Self>, tail: Tail) -> Option<(Attachment, oneshot::Receiver<()>)> {
        let mut attached = self.attached();
        if attached.len() >= MAX_TAILS {
            return None;
        }
        let tail = Arc::new(tail);
        let (sender, started) = oneshot::channel();
        attached.push(Attached { tail: tail.clone(), started: Some(sender) });
        self.changed.notify_one();
        Some((Attachment { tail, tails: self.clone() }, started))
    }

    /// Returns the tails for the next snapshot, and the senders to complete once it is served.
    pub fn for_commit(&self) -> (Vec<Arc<Tail>>, Vec<oneshot::Sender<()>>) {
        let mut attached = self.attached();
        let tails = attached.iter().map(|entry| entry.tail.clone()).collect();
        (tails, attached.iter_mut().filter_map(|entry| entry.started.take()).collect())
    }

    fn attached(&self) -> MutexGuard<'_, Vec<Attached>> {
        self.attached.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.tails.attached().retain(|entry| !Arc::ptr_eq(&entry.tail, &self.tail));
        self.tails.changed.notify_one();
    }
}

/// Each tail costs every request one more line of JSON.
pub const MAX_TAILS: usize = 8;
