//! Passive health checks: which failures of real traffic count against an upstream, and how many of
//! a pool's upstreams may be ejected at once. `health.rs` counts the failures and ejects.

use std::{fmt, ptr, sync::PoisonError};

use super::{FailureKind, Pool, Upstream};
use crate::{
    config::{self, Bounded, Check},
    net::dial::DialError,
    observe::FailureReason,
};

impl Pool {
    /// Reports a failed connect, unless the upstream is not to blame: the error is local to this
    /// host, or the upstream refused a port that the client chose through `same_port`.
    pub fn report_dial_error(&self, upstream: &Upstream, error: &DialError) {
        let refused_client_port = self.config.same_port && matches!(error, DialError::Refused);
        if let Some(reason) = error.reason()
            && !refused_client_port
        {
            self.report_failure(upstream, reason, error);
        }
    }

    /// Counts a failure of real traffic against `upstream`, which may eject it.
    pub fn report_failure(
        &self,
        upstream: &Upstream,
        reason: FailureReason,
        cause: &dyn fmt::Display,
    ) {
        upstream.count_failure(reason, cause);
        if upstream.is_up() {
            let _lock = self.state.ejection_lock.lock().unwrap_or_else(PoisonError::into_inner);
            let policy = self.passive_for(upstream);
            let kind = FailureKind::from(reason);
            upstream.report_failure(kind, cause, &policy, || self.may_eject(kind));
        }
    }

    /// Returns the pool's `passive` settings, overridden by those of the upstream's own entry.
    fn passive_for(&self, upstream: &Upstream) -> config::Passive {
        let mut passive = self.config.passive.clone();
        let member =
            self.members.iter().find(|member| ptr::eq(&raw const *member.upstream, upstream));
        let Some(member) = member else { return passive };
        passive.failures = member.config.failures.or(passive.failures);
        if let Some(eject_for) = member.config.eject_for {
            passive.eject_for = Some(eject_for);
            passive.max_eject_for = Some(eject_for);
            if passive.window.is_some() {
                passive.window = Some(eject_for);
            }
        }
        passive
    }

    /// Whether one more ejection stays within `max_ejected`. Upstreams that are draining or that
    /// fail their active checks do not count towards the size of the pool.
    fn may_eject(&self, kind: FailureKind) -> bool {
        let is_unreachable = kind == FailureKind::NoContact;
        // Without active checks, only ejection can take a dead upstream out of service.
        let default_percent =
            if is_unreachable && self.check == Check::None { 100 } else { DEFAULT_MAX_EJECTED };
        let percent = self.config.passive.max_ejected.map_or(default_percent, Bounded::get);
        // A share that rounds down to zero still lets one unreachable upstream be ejected. A bad
        // response gets no such exception, because any client may be able to provoke one.
        let always_allowed = usize::from(percent > 0 && is_unreachable);

        let mut up = 0;
        let mut ejected = 0;
        for member in &self.members {
            if !member.upstream.is_draining() {
                up += usize::from(member.upstream.is_up());
                ejected += usize::from(member.upstream.is_ejected());
            }
        }
        let allowed = (up + ejected) * percent as usize / 100;
        ejected < allowed.max(always_allowed)
    }
}

/// The percentage of a pool that may be ejected by default. When more than half of the upstreams
/// fail, the cause is likely to be shared, and ejecting more would only overload the rest.
const DEFAULT_MAX_EJECTED: u32 = 50;
