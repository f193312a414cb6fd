//! The state of a pool's upstreams as plain data, which an upgrade passes to the other process.
//!
//! The fields of these types are part of the handover format.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{ClockState, DrainSource, FailureKind, Pool, UpstreamSelector};
use crate::config::Check;

#[derive(Serialize, Deserialize)]
pub struct SavedPool {
    /// What operators have drained, as they named it.
    drain_overrides: Vec<String>,
    /// The upstreams, by their address.
    upstreams: HashMap<String, SavedUpstream>,
}

#[derive(Serialize, Deserialize)]
struct SavedUpstream {
    /// `None` while the upstream waits for a mandatory first check.
    health: Option<SavedHealth>,
    clock: ClockState,
    is_drained_by_operator: bool,
    time_in_state: Duration,
}

/// The part of an upstream's health that decides whether it is up.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedHealth {
    pub check_failure: Option<String>,
    pub wrong_time: bool,
    pub streak: u32,
    pub ejection: Option<SavedEjection>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedEjection {
    pub remaining: Duration,
    /// The whole length, from which the next ejection backs off.
    pub length: Duration,
    pub kind: FailureKind,
    pub reason: String,
}

impl Pool {
    pub fn save(&self, now: Instant) -> SavedPool {
        let upstreams = self.distinct_members().map(|member| {
            let upstream = &member.upstream;
            let saved = SavedUpstream {
                health: (!upstream.is_unchecked()).then(|| upstream.save_health(now)),
                clock: upstream.clock(),
                is_drained_by_operator: upstream.is_drained_by(DrainSource::Operator),
                time_in_state: upstream.time_in_state(),
            };
            (upstream.address.to_string(), saved)
        });
        SavedPool {
            drain_overrides: self.drain_overrides().iter().map(ToString::to_string).collect(),
            upstreams: upstreams.collect(),
        }
    }

    /// Replaces the state of each upstream that `saved` has too, and the operators' drains.
    pub fn load(&self, mut saved: SavedPool, now: Instant) {
        for member in self.distinct_members() {
            let upstream = &member.upstream;
            let Some(saved) = saved.upstreams.remove(&upstream.address.to_string()) else {
                continue;
            };
            // A mandatory check has just run here, and the other process may have another check.
            let has_own_result = self.config.health.mandatory && !upstream.is_unchecked();
            if !has_own_result {
                if let Some(health) = saved.health {
                    upstream.load_health(health, now);
                }
                upstream.set_time_in_state(saved.time_in_state, now);
            }
            // The other process may have run a kind of check that this config lacks.
            if self.check == Check::None {
                upstream.report_checks_ended();
            }
            if self.check == Check::Ntp && saved.clock.sample.is_some() {
                upstream.set_clock(saved.clock);
            }
            upstream.set_draining(DrainSource::Operator, saved.is_drained_by_operator);
        }
        *self.drain_overrides() =
            saved.drain_overrides.iter().map(|text| UpstreamSelector::new(text)).collect();
        self.apply_drain_overrides();
    }
}
