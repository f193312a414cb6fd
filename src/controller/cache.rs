//! The cache of child objects, indexed by the resource that owns them. Apart from autoscalers, it
//! holds only objects that have our `managed-by` label. The informers write it, and reconciles read it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use super::object::CachedObject;
use crate::nginxlb::{Exposure, Kind};

#[derive(Default)]
pub struct Cache {
    indexes: Mutex<Indexes>,
    /// Whether the cluster serves the Route API.
    has_routes: AtomicBool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ObjectKey {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
}

/// The child objects of one resource, by kind and name.
pub type Children = BTreeMap<(Kind, String), CachedObject>;

/// A resource's namespace and name.
pub type OwnerKey = (String, String);

#[derive(Default)]
struct Indexes {
    children: HashMap<OwnerKey, Children>,
    /// The name of each object's owner.
    owners: HashMap<ObjectKey, String>,
}

impl Cache {
    /// Returns a copy of a resource's children.
    pub fn children(&self, owner: &OwnerKey) -> Children {
        self.indexes().children.get(owner).cloned().unwrap_or_default()
    }

    /// Stores an object, or removes it if `object` is `None`. Returns the resources to reconcile:
    /// the object's old and new owner, or none if nothing that is cached has changed.
    pub fn put(&self, key: &ObjectKey, object: Option<CachedObject>) -> Vec<OwnerKey> {
        let owner_of = |object: &CachedObject| (key.namespace.clone(), object.owner.clone());
        let mut indexes = self.indexes();
        let previous = indexes.remove(key);
        let affected = if previous == object {
            Vec::new()
        } else {
            previous.iter().chain(&object).map(owner_of).collect()
        };
        if let Some(object) = object {
            indexes.owners.insert(key.clone(), object.owner.clone());
            let children = indexes.children.entry(owner_of(&object)).or_default();
            children.insert((key.kind, key.name.clone()), object);
        }
        affected
    }

    /// Removes every object of `kind` that is not in `listed`. Returns the resources to reconcile.
    pub fn retain(&self, kind: Kind, listed: &HashSet<ObjectKey>) -> Vec<OwnerKey> {
        let deleted: Vec<_> = self
            .indexes()
            .owners
            .keys()
            .filter(|key| key.kind == kind && !listed.contains(key))
            .cloned()
            .collect();
        let mut affected = Vec::new();
        for key in &deleted {
            affected.extend(self.put(key, None));
        }
        affected
    }

    /// Returns how this cluster exposes a hostname: by a Route if it has that API.
    pub fn exposure(&self) -> Exposure {
        if self.has_routes.load(Relaxed) { Exposure::Route } else { Exposure::Ingress }
    }

    pub fn set_exposure(&self, exposure: Exposure) {
        self.has_routes.store(exposure == Exposure::Route, Relaxed);
    }

    fn indexes(&self) -> MutexGuard<'_, Indexes> {
        self.indexes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Indexes {
    /// Removes an object from both indexes, and returns it.
    fn remove(&mut self, key: &ObjectKey) -> Option<CachedObject> {
        let owner = (key.namespace.clone(), self.owners.remove(key)?);
        let children = self.children.get_mut(&owner)?;
        let removed = children.remove(&(key.kind, key.name.clone()));
        if children.is_empty() {
            self.children.remove(&owner);
        }
        removed
    }
}
