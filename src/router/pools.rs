//! The pools that one listener forwards to.
//!
//! A compiled route refers to a pool by its index here. So a pool can get new upstreams without the
//! routes being compiled again.

use std::{collections::BTreeMap, ops::Index, sync::Arc};

use foldhash::HashMap;

use crate::{
    config::Name,
    upstream::{Pool, PoolId},
};

/// The position of a pool in its listener's [`Pools`].
#[derive(Clone, Copy)]
pub struct PoolIndex(usize);

#[derive(Clone, Default)]
pub struct Pools {
    list: Vec<Arc<Pool>>,
    by_name: HashMap<Name, PoolIndex>,
    by_id: HashMap<PoolId, PoolIndex>,
}

impl Pools {
    /// Takes the pools with these `names` from `all`. A name may be repeated.
    pub(super) fn new<'a>(
        names: impl Iterator<Item = &'a Name>,
        all: &BTreeMap<Name, Arc<Pool>>,
    ) -> Self {
        let mut pools = Self::default();
        for pool in names.filter_map(|name| all.get(name)) {
            if pools.by_id.contains_key(&pool.id()) {
                continue;
            }
            let index = PoolIndex(pools.list.len());
            pools.by_name.insert(pool.name().clone(), index);
            pools.by_id.insert(pool.id(), index);
            pools.list.push(pool.clone());
        }
        pools
    }

    /// Replaces each pool with its generation in `all`.
    pub(super) fn update(&mut self, all: &BTreeMap<Name, Arc<Pool>>) {
        for pool in &mut self.list {
            if let Some(next) = all.get(pool.name()) {
                pool.clone_from(next);
            }
        }
    }

    pub(super) fn index_of(&self, name: &Name) -> Option<PoolIndex> {
        self.by_name.get(name).copied()
    }

    pub fn named(&self, name: &Name) -> Option<&Arc<Pool>> {
        Some(&self[self.index_of(name)?])
    }

    pub(super) fn with_id(&self, id: PoolId) -> Option<&Arc<Pool>> {
        Some(&self[*self.by_id.get(&id)?])
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.list.iter()
    }
}

impl Index<PoolIndex> for Pools {
    type Output = Arc<Pool>;

    fn index(&self, index: PoolIndex) -> &Arc<Pool> {
        &self.list[index.0]
    }
}
