//! Selects the pool for a route's traffic, from its `pool`, `split` and `pool_by` settings.

use std::sync::Arc;

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::pools::{PoolIndex, Pools};
use crate::{
    config::{Rules, Template},
    session::{Session, Stage},
    upstream::Pool,
};

pub struct PoolSelector {
    /// `pool_by`: the template that gives the key, and the pool for each key.
    by_key: Option<(Template, ByKey)>,
    /// `pool` or `split`: each pool with its cumulative weight.
    shares: Vec<(u64, PoolIndex)>,
    /// The key that keeps a client in one share. Without it, the choice is random.
    split_on: Option<Template>,
}

/// Pools by their key in lower case.
type ByKey = HashMap<Vec<u8>, PoolIndex>;

impl PoolSelector {
    pub(super) fn new(rules: &Rules, pools: &Pools) -> Self {
        let single = rules.pool.iter().map(|name| (name, 1));
        let split = rules.split.iter().flat_map(|split| split.iter());
        let split = split.map(|(name, weight)| (name, weight.get()));
        let mut shares = Vec::new();
        let mut total_weight = 0;
        for (name, weight) in single.chain(split) {
            let Some(pool) = pools.index_of(name) else { break };
            total_weight += u64::from(weight);
            shares.push((total_weight, pool));
        }
        let by_key = rules.pool_by.as_ref().map(|by| {
            let named = by.pools.iter().filter_map(|(key, name)| {
                Some((key.to_ascii_lowercase().into(), pools.index_of(name)?))
            });
            (by.key.clone(), named.collect())
        });
        Self { by_key, shares, split_on: rules.split_on.clone() }
    }

    /// Returns the pool if all traffic goes to the same one.
    pub(super) fn fixed_pool(&self) -> Option<PoolIndex> {
        if let ([(_, pool)], None) = (&self.shares[..], &self.by_key) { Some(*pool) } else { None }
    }

    /// Returns the pool for `session`: the one that `pool_by` selects, or else `pool` or a share of
    /// `split`. Returns `None` if none of them gives a pool.
    pub fn pick<'a>(&self, pools: &'a Pools, session: &Session) -> Option<&'a Arc<Pool>> {
        if let Some((key, by_key)) = &self.by_key
            && let Some(&index) = by_key.get(&session.evaluate(key).bytes.to_ascii_lowercase())
        {
            return Some(&pools[index]);
        }
        let index = self.fixed_pool().or_else(|| self.pick_share(pools, session))?;
        Some(&pools[index])
    }

    /// Picks a pool by weight, using the hash of `split_on`, or a random number if that is unset or
    /// empty.
    fn pick_share(&self, pools: &Pools, session: &Session) -> Option<PoolIndex> {
        let hash = match self.split_on.as_ref().map(|key| session.evaluate(key).bytes) {
            Some(key) if !key.is_empty() => xxh3_64(&key),
            _ if session.is_explained() && self.shares.len() > 1 => {
                return self.explain_split(pools, session);
            }
            _ => rand::random(),
        };
        let (total_weight, _) = self.shares.last()?;
        // The top 32 bits are used as a fraction of the total weight. Unlike with a remainder, a
        // share that grows keeps the keys that it had.
        let point = ((hash >> 32) * total_weight) >> 32;
        let (_, pool) = self.shares.iter().find(|&&(bound, _)| point < bound)?;
        Some(*pool)
    }

    /// Describes a random choice, and returns the pool with the largest share. An explanation is
    /// then the same every time.
    #[cold]
    fn explain_split(&self, pools: &Pools, session: &Session) -> Option<PoolIndex> {
        let mut previous = 0;
        let weights = self
            .shares
            .iter()
            .map(|(bound, pool)| (bound - std::mem::replace(&mut previous, *bound), *pool));
        let weights: Vec<_> = weights.collect();
        let (_, largest) = weights.iter().rev().max_by_key(|(weight, _)| weight)?;
        let shares: Vec<_> = weights
            .iter()
            .map(|(weight, pool)| format!("{} = {weight}", pools[*pool].name()))
            .collect();
        let text = format!(
            "picks a pool at random by the weights {}; showing the one with the largest weight",
            shares.join(", ")
        );
        session.explain(|explanation| explanation.add_for_key(Stage::Handler, text, &["split"]));
        Some(*largest)
    }
}
