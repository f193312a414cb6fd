//! Remembers the keys that are invalidated while a cache's directory is being scanned.

use foldhash::HashSet;

use super::entry::{Id, TextHash};

/// The keys whose files from an earlier run must be neither served nor listed.
#[derive(Default)]
pub(super) struct OutdatedKeys {
    texts: HashSet<TextHash>,
    /// Once `texts` is full, a further key marks its whole [`Id::bucket`]. The other keys in that
    /// bucket then lose their files too, which costs each of them a miss.
    buckets: HashSet<u16>,
}

impl OutdatedKeys {
    /// Adds every slice and variant of the key that `id` belongs to.
    pub fn insert(&mut self, id: Id) {
        if self.texts.len() < MAX_TEXTS {
            self.texts.insert(id.text_hash());
        } else if !self.texts.contains(&id.text_hash()) {
            self.buckets.insert(id.bucket());
        }
    }

    pub fn contains(&self, id: Id) -> bool {
        self.texts.contains(&id.text_hash()) || self.buckets.contains(&id.bucket())
    }
}

/// This many take about 2 MiB.
const MAX_TEXTS: usize = 65_536;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::Key;

    fn id(number: usize) -> Id {
        Key { text: number.to_string().into(), qualifier: Vec::new() }.id()
    }

    #[test]
    fn other_keys_are_affected_only_after_65536_invalidations_and_none_is_forgotten() {
        let mut outdated = OutdatedKeys::default();
        let others = || (1_000_000..1_001_000).map(id);
        (0..65_536).for_each(|number| outdated.insert(id(number)));
        assert!(!others().any(|other| outdated.contains(other)));

        (65_536..70_000).for_each(|number| outdated.insert(id(number)));
        assert_eq!(outdated.texts.len(), 65_536);
        assert!((0..70_000).all(|number| outdated.contains(id(number))));
        assert!(others().any(|other| outdated.contains(other)));
    }
}
