//! `health.mandatory`: decides when a pool that waits for first checks counts as ready.

use std::sync::atomic::Ordering::Relaxed;

use super::Pool;

impl Pool {
    /// Returns whether readiness has to wait for first checks in this pool.
    ///
    /// A new pool waits for all of them. Later, it waits only while no upstream is up. Otherwise
    /// each address that DNS adds would take all evenkeel instances out of service at once.
    pub fn blocks_readiness(&self) -> bool {
        if !self.config.health.mandatory || !self.has_unchecked_upstream() {
            return false;
        }
        let has_upstream_up = self.members.iter().any(|member| member.upstream.is_up());
        !(has_upstream_up && self.state.has_been_checked.load(Relaxed))
    }

    /// Records whether this generation, which is being replaced, has got all its first checks.
    pub(super) fn record_first_checks(&self) {
        if !self.members.is_empty() && !self.has_unchecked_upstream() {
            self.state.has_been_checked.store(true, Relaxed);
        }
    }

    fn has_unchecked_upstream(&self) -> bool {
        self.members.iter().any(|member| member.upstream.is_unchecked())
    }
}
