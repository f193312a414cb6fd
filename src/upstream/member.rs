//! An upstream's settings in one generation of its pool, and the guard that counts its active work.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    Upstream,
    balance::{load::Load, rendezvous::RendezvousNode},
};
use crate::config::{self, HostName};

/// An upstream together with the settings that one generation of its pool gives it.
pub struct Member {
    pub upstream: Arc<Upstream>,
    /// The entry of `upstreams` that this member comes from. A host name can yield several members.
    pub config: config::Upstream,
    /// The host name that the address was resolved from.
    pub host: Option<HostName>,
    /// The configured weight, multiplied by the weight of the SRV record if there is one.
    pub weight: u32,
    /// The priority of the SRV record, or zero. Lower values are preferred.
    pub priority: u16,
    /// The key for reusing idle connections. Members of any generation that have the same
    /// fingerprint can use each other's connections.
    pub fingerprint: u128,
    /// The ID by which session affinity names this member.
    pub(super) sticky_id: Option<Arc<str>>,
    pub(super) rendezvous_node: RendezvousNode,
}

impl Member {
    /// Returns the member's host and port in the form of a `Host` header.
    pub fn authority(&self) -> String {
        match (&self.host, self.upstream.address.ip()) {
            (Some(host), Some(address)) => format!("{}:{}", host.as_str(), address.port()),
            (None, Some(address)) => address.to_string(),
            (_, None) => "localhost".to_owned(),
        }
    }

    /// Returns the current load, with the weight scaled by the slow start factor `ramp`.
    pub(super) fn load(&self, ramp: f32) -> Load {
        Load {
            active: self.upstream.active(),
            weight: f64::from(self.weight) * f64::from(ramp.clamp(MIN_RAMP, 1.0)),
        }
    }

    pub(super) fn is_below_max_conns(&self) -> bool {
        self.config.max_conns.is_none_or(|max| self.upstream.active() < max.get())
    }
}

/// Counts one connection, request, flow or query as active on an upstream until it is dropped.
pub struct ActiveGuard(Arc<Upstream>);

impl ActiveGuard {
    pub(super) fn new(upstream: &Arc<Upstream>) -> Self {
        upstream.active.fetch_add(1, Relaxed);
        Self(upstream.clone())
    }

    /// Returns `None` if `member` is at its `max_conns`. Another worker may have brought it there
    /// since it was picked.
    pub(super) fn within_limit(member: &Member) -> Option<Self> {
        let active_before = member.upstream.active.fetch_add(1, Relaxed);
        // The guard is made first, so that dropping it undoes the increment.
        let guard = Self(member.upstream.clone());
        if member.config.max_conns.is_some_and(|max| active_before >= max.get()) {
            return None;
        }
        Some(guard)
    }

    pub fn upstream(&self) -> &Upstream {
        &self.0
    }

    pub(super) fn shared_upstream(&self) -> Arc<Upstream> {
        self.0.clone()
    }
}

impl Drop for ActiveGuard {
    fn drop(&mut self) {
        self.0.active.fetch_sub(1, Relaxed);
    }
}

/// Keeps the effective weight above zero when slow start begins, because loads are divided by it.
const MIN_RAMP: f32 = 0.001;
