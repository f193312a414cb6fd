//! Reads the program's ring, counts each event, and passes it to the worker that it belongs to.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Waker,
};

use foldhash::HashMap;

use super::{
    Direction, Event, FastListener, FastPath, layout::Protocol, listener::Metrics, lock,
    program::EventRing,
};

/// The ring, and the events that have been read from it for each owner.
pub struct Dispatcher {
    ring: EventRing,
    inboxes: HashMap<u32, Inbox>,
}

struct Inbox {
    events: Vec<Event>,
    metrics: Arc<Metrics>,
    has_events: Arc<AtomicBool>,
    waker: Waker,
}

/// Delivers to one receive loop the events of its flows and leases.
pub struct Subscription {
    pub path: Arc<FastPath>,
    pub(super) owner: u32,
    /// Lets the loop check its inbox without the dispatcher's lock.
    has_events: Arc<AtomicBool>,
}

/// Whether the ring may still have events after a read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RingState {
    Empty,
    NotEmpty,
}

impl Dispatcher {
    pub fn new(ring: EventRing) -> Self {
        Self { ring, inboxes: HashMap::default() }
    }

    /// Wakes every receive loop that has a subscription.
    pub fn wake_all(&self) {
        self.inboxes.values().for_each(|inbox| inbox.waker.wake_by_ref());
    }
}

impl FastPath {
    /// Moves the events from the ring to the inboxes. After this, the metrics include all packets
    /// that the program has forwarded.
    ///
    /// While a stalled worker's inbox is full, the events stay in the ring. Once that is full too,
    /// the program leaves all packets to the sockets.
    pub fn read_events(&self) -> RingState {
        let Dispatcher { ring, inboxes } = &mut *lock(&self.dispatcher);
        let fullest = inboxes.values().map(|inbox| inbox.events.len()).max().unwrap_or(0);
        let mut state = RingState::NotEmpty;
        for _ in fullest..MAX_INBOX {
            let Some(event) = ring.pop() else {
                state = RingState::Empty;
                break;
            };
            match inboxes.get_mut(&event.owner) {
                Some(inbox) => {
                    inbox.metrics.count(&event);
                    inbox.events.push(event);
                }
                None => self.discard(&event),
            }
        }
        for inbox in inboxes.values().filter(|inbox| !inbox.events.is_empty()) {
            if !inbox.has_events.swap(true, SeqCst) {
                inbox.waker.wake_by_ref();
            }
        }
        state
    }

    /// Handles an event whose owner is gone. Nobody else would remove its pending request.
    fn discard(&self, event: &Event) {
        if event.direction() == Direction::Request {
            self.take_pending(event.owner, event.token, event.id);
        }
    }
}

impl Subscription {
    /// `waker` is woken when there are events, and when the generation changes.
    pub fn new(listener: &FastListener, waker: Waker) -> Self {
        let path = listener.path.clone();
        let owner = path.new_id();
        let has_events = Arc::<AtomicBool>::default();
        let metrics = listener.metrics.clone();
        let inbox = Inbox { events: Vec::new(), metrics, has_events: has_events.clone(), waker };
        lock(&path.dispatcher).inboxes.insert(owner, inbox);
        Self { path, owner, has_events }
    }

    /// Counts later events against `listener` and its pool, which a reload may have replaced.
    pub(super) fn set_metrics(&self, listener: &FastListener) {
        if let Some(inbox) = lock(&self.path.dispatcher).inboxes.get_mut(&self.owner) {
            inbox.metrics = listener.metrics.clone();
        }
    }

    /// Empties the inbox, and returns its events in order. They have been counted already.
    pub fn take_events(&self) -> Vec<Event> {
        if !self.has_events.load(SeqCst) {
            return Vec::new();
        }
        let mut dispatcher = lock(&self.path.dispatcher);
        self.has_events.store(false, SeqCst);
        let Some(inbox) = dispatcher.inboxes.get_mut(&self.owner) else { return Vec::new() };
        let next = Vec::with_capacity(inbox.events.len());
        std::mem::replace(&mut inbox.events, next)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.path.read_events();
        let inbox = lock(&self.path.dispatcher).inboxes.remove(&self.owner);
        if let Some(inbox) = inbox.filter(|inbox| inbox.metrics.protocol != Protocol::Udp) {
            inbox.events.iter().for_each(|event| self.path.discard(event));
        }
    }
}

/// The most events that wait for one worker. It is twice what the ring holds, and takes 7 MiB.
const MAX_INBOX: usize = 131_072;
