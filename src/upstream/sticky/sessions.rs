//! The tables of the method `learn`, which map an application's session IDs to upstreams. No I/O.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::{Duration, Instant},
};

use hashlink::LruCache;

use crate::config::Name;

/// The tables of one server, by name. A table lasts for as long as a pool uses it, so it survives
/// reloads.
#[derive(Default)]
pub struct SessionTables(Mutex<HashMap<Name, Weak<SessionTable>>>);

pub(super) struct SessionTable {
    /// The key is a hash of the session ID. Its size is fixed, however long a client makes the ID.
    entries: Mutex<LruCache<u64, Entry>>,
    hasher: RandomState,
}

struct Entry {
    member_id: Arc<str>,
    expires: Instant,
}

impl SessionTables {
    /// Returns the table called `name`, which from now on holds up to `capacity` sessions.
    pub(super) fn open(&self, name: &Name, capacity: usize) -> Arc<SessionTable> {
        let mut tables = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(table) = tables.get(name).and_then(Weak::upgrade) {
            table.entries().set_capacity(capacity);
            return table;
        }
        tables.retain(|_, table| table.strong_count() > 0);
        let entries = Mutex::new(LruCache::new(capacity));
        let table = Arc::new(SessionTable { entries, hasher: RandomState::new() });
        tables.insert(name.clone(), Arc::downgrade(&table));
        table
    }
}

impl SessionTable {
    /// Returns the ID of the member that has the session.
    pub fn find(&self, session_id: &[u8], now: Instant) -> Option<Arc<str>> {
        let key = self.hasher.hash_one(session_id);
        let entries = self.entries();
        let entry = entries.peek(&key)?;
        (now < entry.expires).then(|| entry.member_id.clone())
    }

    /// Adds a session, or extends and moves one that is known.
    pub fn insert(&self, session_id: &[u8], member_id: &Arc<str>, now: Instant, timeout: Duration) {
        let key = self.hasher.hash_one(session_id);
        let mut entries = self.entries();
        for _ in 0..EXPIRED_PER_INSERT {
            if entries.iter().next().is_some_and(|(_, oldest)| oldest.expires <= now) {
                entries.remove_lru();
            }
        }
        entries.insert(key, Entry { member_id: member_id.clone(), expires: now + timeout });
    }

    fn entries(&self) -> MutexGuard<'_, LruCache<u64, Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Removing two expired sessions for each new one shrinks the table, and never holds the lock long.
const EXPIRED_PER_INSERT: usize = 2;

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_mins(1);

    #[test]
    fn a_session_is_forgotten_after_its_timeout_or_when_the_table_is_full() {
        let table = SessionTables::default().open(&Name::generated("a"), 2);
        let start = Instant::now();
        for session in ["1", "2", "1", "3"] {
            table.insert(session.as_bytes(), &session.into(), start, MINUTE);
        }
        let find = |now| ["1", "2", "3"].map(|session| table.find(session.as_bytes(), now));
        assert_eq!(find(start), [Some("1".into()), None, Some("3".into())]);
        assert_eq!(find(start + MINUTE), [None, None, None]);

        table.insert(b"4", &"4".into(), start + MINUTE, MINUTE);
        assert_eq!(table.entries().len(), 1);
    }
}
