//! The pools that a translation has created so far.
//!
//! nginx sets TLS and socket options beside each `proxy_pass`, but evenkeel sets them on the pool.
//! So one `upstream` becomes a separate pool for each set of options that it is used with.

use std::collections::{HashMap, HashSet};

use super::{output::Output, unique_names::UniqueNames};
use crate::{
    config::{Check, Health, Listen, ListenSet, Name, Pool, UpstreamAddress},
    nginx::{
        diagnostic::Span,
        origin::{Located, set},
        scope::Subsystem,
    },
};

#[derive(Default)]
pub struct PoolRegistry {
    pools: Vec<(Name, BackendId, Located<Pool>)>,
    names_by_id: HashMap<PoolKey, Name>,
    names: UniqueNames,
    /// The `health` setting of each backend that has a `health_check`. All pools of that backend
    /// get it.
    pub health_checks: HashMap<BackendId, (Health, Span)>,
    /// The addresses of the HTTP listeners. A pool may lead back to one of them, as it may in
    /// nginx.
    pub http_listens: Vec<Listen>,
    /// The address of every `proxy_pass` and `grpc_pass` in `http` that has no variables. It is
    /// filled on first use.
    pub implicit_upstreams: Option<HashSet<UpstreamAddress>>,
}

/// Identifies what a pool connects to, whatever its connection options are.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BackendId {
    pub subsystem: Subsystem,
    /// The name of an `upstream`, or an address.
    pub name: String,
    pub is_udp: bool,
}

/// Identifies a pool. Directives whose ids are equal share a pool.
#[derive(PartialEq, Eq, Hash)]
pub struct PoolKey {
    pub backend: BackendId,
    /// A pool that has only the connection options.
    pub options: Pool,
    pub failure_statuses: Vec<u32>,
}

impl PoolRegistry {
    /// Returns the name of the pool with this id, if it has been added.
    pub fn name_of(&self, id: &PoolKey) -> Option<Name> {
        self.names_by_id.get(id).cloned()
    }

    /// Adds a pool, and returns the name that it gets.
    pub fn add(&mut self, id: PoolKey, pool: Located<Pool>) -> Name {
        let is_visible = |character: &char| !character.is_control() && !character.is_whitespace();
        let preferred: String =
            id.backend.name.chars().filter(is_visible).take(MAX_NAME_CHARS).collect();
        let name = Name::generated(&self.names.allocate(&preferred, '-'));
        self.pools.push((name.clone(), id.backend.clone(), pool));
        self.names_by_id.insert(id, name.clone());
        name
    }

    /// Adds the pools to `output`.
    pub fn add_to(self, output: &mut Output) {
        let listens = ListenSet::from_iter(&self.http_listens);
        for (name, backend, mut pool) in self.pools {
            let is_dynamic = pool.value.address.is_some();
            if !is_dynamic {
                match self.health_checks.get(&backend) {
                    Some((health, span)) => set!(pool.health = health.clone(), *span),
                    None => pool.value.health.check = Some(Check::None),
                }
            }
            let may_loop = is_dynamic
                || pool
                    .value
                    .upstreams
                    .iter()
                    .any(|upstream| listens.is_reached_by(&upstream.address));
            pool.value.may_loop = may_loop && backend.subsystem == Subsystem::Http;
            output.add_pool(name, pool);
        }
    }
}

/// Leaves room for a numeric suffix within the limit on the length of a pool's name.
const MAX_NAME_CHARS: usize = 120;
