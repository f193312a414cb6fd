//! Lets equal values share one allocation. Thousands of routes often have the same settings.

use std::{cell::RefCell, hash::Hash, sync::Arc};

use foldhash::HashSet;

/// Keeps one copy of each distinct value. The copies outlive it, so it is needed only while a
/// config is translated or compiled.
pub struct Interner<T: ?Sized>(RefCell<HashSet<Arc<T>>>);

impl<T: ?Sized> Default for Interner<T> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<T: ?Sized + Eq + Hash> Interner<T> {
    /// Returns the first value that was equal to `value`.
    pub fn intern(&self, value: impl Into<Arc<T>>) -> Arc<T> {
        let value = value.into();
        let mut values = self.0.borrow_mut();
        if let Some(first) = values.get(&value) {
            return first.clone();
        }
        values.insert(value.clone());
        value
    }
}
