//! Finds out, before anything is created, whether another object has the name of a desired child.

use std::collections::HashSet;

use super::{cache::Children, object::CachedObject, owner::Owner, sync_error::SyncError};
use crate::nginxlb::{DesiredObject, DesiredState, Kind};

/// The result of looking up the desired children that the resource does not have yet.
#[derive(Default)]
pub struct NameCheck {
    /// An error for each name that someone else's object has.
    pub clashes: Vec<SyncError>,
    /// The desired children that do not exist, or whose names are taken.
    missing: HashSet<(Kind, String)>,
}

impl NameCheck {
    pub async fn run(owner: Owner<'_>, desired: &DesiredState, children: &Children) -> Self {
        let mut check = Self::default();
        for object in &desired.objects {
            let key = (object.kind, object.name.clone());
            if children.get(&key).is_some_and(|child| child.owner_uid == owner.uid) {
                continue;
            }
            match owner.get(object.kind, &object.name).await {
                Ok(Some(live)) if CachedObject::new(object.kind, &live).owner_uid == owner.uid => {
                    continue;
                }
                Ok(Some(_)) => check.clashes.push(SyncError::name_taken(object)),
                // The apply reads the object again, and reports an error then.
                Ok(None) | Err(_) => {}
            }
            check.missing.insert(key);
        }
        check
    }

    /// Returns whether `object` may be applied. While any name is taken, the children that exist
    /// are still updated, but no other is created.
    pub fn allows(&self, object: &DesiredObject) -> bool {
        self.clashes.is_empty() || !self.missing.contains(&(object.kind, object.name.clone()))
    }
}
