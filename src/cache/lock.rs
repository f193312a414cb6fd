//! Lets one request fetch a response while the others wait for it, on whichever worker they are.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use tokio::sync::watch;

use super::{Cache, Lookup, entry::Id};

/// The fetches under way, each with when it began. Every one belongs to a request or to a bounded
/// background task.
#[derive(Default)]
pub(super) struct Fetches(Mutex<HashMap<Id, (Instant, watch::Receiver<HasResponse>)>>);

type HasResponse = bool;

pub enum Locking {
    Acquired(Lock),
    Held(Waiter),
    /// The stored response has changed since the lookup, which has to be repeated.
    Outdated,
}

/// The right to fetch a response. Dropping it wakes those who wait.
pub struct Lock {
    cache: Arc<Cache>,
    id: Id,
    sender: watch::Sender<HasResponse>,
}

pub struct Waiter {
    receiver: watch::Receiver<HasResponse>,
    /// When another request may take the lock over.
    expiry: Instant,
}

impl Cache {
    /// Takes the lock for the response of `lookup`, unless someone has held it for less than
    /// `max_age`.
    pub fn lock(self: &Arc<Self>, lookup: &Lookup, max_age: Duration) -> Locking {
        let now = Instant::now();
        let mut fetches = self.fetches.all();
        if let Some((since, receiver)) = fetches.get(&lookup.id)
            && now < *since + max_age
        {
            return Locking::Held(Waiter { receiver: receiver.clone(), expiry: *since + max_age });
        }
        if !self.index.lock().is_current(lookup.id, lookup.version) {
            return Locking::Outdated;
        }
        let (sender, receiver) = watch::channel(false);
        fetches.insert(lookup.id, (now, receiver));
        Locking::Acquired(Lock { cache: self.clone(), id: lookup.id, sender })
    }
}

impl Fetches {
    fn all(&self) -> MutexGuard<'_, HashMap<Id, (Instant, watch::Receiver<HasResponse>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Lock {
    /// Records that the upstream has answered, whether or not the response can be stored.
    pub fn note_response(&self) {
        self.sender.send_replace(true);
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let mut fetches = self.cache.fetches.all();
        let own = self.sender.subscribe();
        if fetches.get(&self.id).is_some_and(|(_, holder)| holder.same_channel(&own)) {
            fetches.remove(&self.id);
        }
    }
}

impl Waiter {
    /// Waits until the lock is released or too old, but not beyond `deadline`. Returns whether it
    /// was released after a response.
    pub async fn wait(mut self, deadline: Instant) -> bool {
        let released = async { while self.receiver.changed().await.is_ok() {} };
        let is_released = tokio::time::timeout_at(deadline.min(self.expiry).into(), released).await;
        is_released.is_ok() && *self.receiver.borrow()
    }
}
