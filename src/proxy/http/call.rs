//! How far one request has come, for whoever keeps its time. An HTTP/1 connection reuses one for all its requests.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Instant,
};

use super::body::{Upload, UploadState};
use crate::{net::channel::Channel, observe::access::Visit, runtime::Task, upstream::Lease};

#[derive(Default)]
pub struct Call {
    /// `None` for a request without a body.
    pub upload: RefCell<Option<Rc<Upload>>>,
    /// Sends the rest of an upload whose response has already begun.
    pub late_upload: Cell<Option<Task>>,
    /// The upstream's side, once it has agreed to an upgrade.
    pub tunnel: Cell<Option<Box<(Channel, Lease)>>>,
    /// `None` if there is no access log.
    pub visit: RefCell<Option<Box<Visit>>>,
    /// Set when something moves, and cleared by the one who keeps the time.
    pub progressed: Cell<bool>,
    phase: Cell<Phase>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Idle,
    /// The exchange keeps its own time, so that it can answer with a status.
    Forwarding,
    Responding,
}

impl Call {
    pub fn phase(&self) -> Phase {
        self.phase.get()
    }

    pub fn enter(&self, phase: Phase) {
        self.phase.set(phase);
        self.progressed.set(true);
    }

    pub fn upload_state(&self) -> UploadState {
        self.upload.borrow().as_ref().map_or(UploadState::Done, |upload| upload.state.get())
    }

    /// When the upload last moved, if that was after `since`.
    pub fn last_progress(&self, since: Instant) -> Instant {
        self.upload.borrow().as_ref().map_or(since, |upload| upload.last_progress.get().max(since))
    }
}
