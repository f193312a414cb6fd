//! The objects that carry our label, by resource.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::seen::Seen;
use crate::nginxlb::{Exposure, Kind};

#[derive(Default)]
pub struct Cache {
    tables: Mutex<Tables>,
    has_routes: AtomicBool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

/// The objects of one resource, by kind and name.
pub type Family = BTreeMap<(Kind, String), Seen>;

/// A resource's namespace and name.
pub type Owner = (String, String);

#[derive(Default)]
struct Tables {
    families: HashMap<Owner, Family>,
    owners: HashMap<Key, String>,
}

impl Cache {
    pub fn family(&self, owner: &Owner) -> Family {
        self.tables().families.get(owner).cloned().unwrap_or_default()
    }

    /// `None` removes it. Gives the resources for which that is news.
    pub fn put(&self, key: &Key, seen: Option<Seen>) -> Vec<Owner> {
        let (Tables { families, owners }, place) =
            (&mut *self.tables(), (key.kind, key.name.clone()));
        let before = owners.remove(key).and_then(|name| {
            let owner = (key.namespace.clone(), name);
            let before = families.get_mut(&owner)?.remove(&place);
            if families[&owner].is_empty() {
                families.remove(&owner);
            }
            before
        });
        let owner = |seen: &Seen| (key.namespace.clone(), seen.owner.clone());
        let affected = if before == seen {
            Vec::new()
        } else {
            before.iter().chain(&seen).map(owner).collect()
        };
        if let Some(seen) = seen {
            owners.insert(key.clone(), seen.owner.clone());
            families.entry(owner(&seen)).or_default().insert(place, seen);
        }
        affected
    }

    /// Removes all of `kind` but those that are `listed`.
    pub fn keep(&self, kind: Kind, listed: &HashSet<Key>) -> Vec<Owner> {
        let gone: Vec<_> = self
            .tables()
            .owners
            .keys()
            .filter(|key| key.kind == kind && !listed.contains(key))
            .cloned()
            .collect();
        gone.iter().flat_map(|key| self.put(key, None)).collect()
    }

    pub fn exposure(&self) -> Exposure {
        if self.has_routes.load(Relaxed) { Exposure::Route } else { Exposure::Ingress }
    }

    pub fn set_exposure(&self, exposure: Exposure) {
        self.has_routes.store(exposure == Exposure::Route, Relaxed);
    }

    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
