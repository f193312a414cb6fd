//! Lets blocks share their settings.
//!
//! Each block is translated with all that it inherits, which takes several KiB. Those settings are
//! kept until the whole listener is known, and most of them are the same in every block.

use std::{cell::RefCell, sync::Arc};

use foldhash::HashMap;

use crate::{
    config::{Interner, Rules},
    nginx::{
        diagnostic::Span,
        origin::{Located, SharedOrigin},
    },
};

#[derive(Default)]
pub struct SharedSettings {
    rules: Interner<Rules>,
    origins: Interner<SharedOrigin>,
    /// For each key and hash of its value, the first `Rules` that had that value.
    by_value: RefCell<HashMap<(&'static str, u64), Arc<Rules>>>,
}

impl SharedSettings {
    /// Interns the `settings` of the block at `block`, so that equal values share one allocation.
    pub fn share(&self, mut settings: Located<Rules>, block: Span) -> Located<Arc<Rules>> {
        let mut by_value = self.by_value.borrow_mut();
        let mut new_values = Vec::new();
        let keys: Vec<_> = settings.set_keys().collect();
        // Large values are behind an `Arc`, so a copy shares them even if other keys differ.
        for key in keys {
            let id = (key.name, (key.hash)(&settings.value));
            match by_value.get(&id) {
                Some(first) if (key.is_equal)(first, &settings.value) => {
                    (key.copy)(first, &mut settings.value);
                }
                _ => new_values.push(id),
            }
        }
        let value = self.rules.intern(settings.value);
        by_value.extend(new_values.into_iter().map(|id| (id, value.clone())));
        Located { value, origin: settings.origin.into_shared(block, &self.origins) }
    }
}
