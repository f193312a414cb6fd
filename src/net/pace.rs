//! Limits the bandwidth of one transfer, with a token bucket that holds one second's worth.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use tokio::time::{Sleep, sleep};

use crate::{
    config::{LimitRate, Template},
    session::Session,
};

pub struct Pacer {
    bytes_per_second: u64,
    /// How many bytes could pass at the time `refilled`.
    allowance: u64,
    refilled: Instant,
    pause: Option<Pin<Box<Sleep>>>,
}

impl Pacer {
    /// Returns the pacer for a setting, or `None` if its rate is 0 or no number. `replaced_rate`
    /// takes the place of the setting's own.
    pub fn new(
        limit: Option<&LimitRate>,
        replaced_rate: Option<u64>,
        session: &Session,
    ) -> Option<Self> {
        let bytes = |template: &Template| {
            LimitRate::parse_bytes(str::from_utf8(&session.text(template)).ok()?)
        };
        let rate = replaced_rate.or_else(|| bytes(&limit?.rate)).filter(|&rate| rate > 0)?;
        let unlimited = limit.and_then(|limit| bytes(limit.after.as_ref()?)).unwrap_or(0);
        Some(Self {
            bytes_per_second: rate,
            allowance: unlimited.saturating_add(rate),
            refilled: Instant::now(),
            pause: None,
        })
    }

    /// Waits until some bytes may pass, and returns how many. That is at least 1, and at most
    /// `wanted` unless that is 0.
    pub fn poll_allowance(&mut self, cx: &mut Context<'_>, wanted: usize) -> Poll<usize> {
        let enough = (self.bytes_per_second / WAKE_UPS_PER_SECOND).min(wanted as u64).max(1);
        loop {
            if let Some(pause) = &mut self.pause {
                ready!(pause.as_mut().poll(cx));
            }
            self.pause = None;
            self.refill(Instant::now());
            if self.allowance >= enough {
                return Poll::Ready(self.allowance.try_into().unwrap_or(wanted).min(wanted.max(1)));
            }
            self.pause = Some(Box::pin(sleep(self.time_for(enough - self.allowance))));
        }
    }

    pub fn spend(&mut self, length: usize) {
        self.allowance = self.allowance.saturating_sub(length as u64);
    }

    fn refill(&mut self, now: Instant) {
        let room = self.bytes_per_second.saturating_sub(self.allowance);
        let earned = (now - self.refilled).as_nanos() * u128::from(self.bytes_per_second) / NANOS;
        let earned = u64::try_from(earned).unwrap_or(u64::MAX);
        // The time that has not earned a whole byte yet still counts towards the next.
        self.refilled = if earned < room { self.refilled + self.time_for(earned) } else { now };
        self.allowance += earned.min(room);
    }

    fn time_for(&self, bytes: u64) -> Duration {
        let nanos = (u128::from(bytes) * NANOS).div_ceil(self.bytes_per_second.into());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}

/// This keeps a transfer smooth, and its writes large enough to be cheap.
const WAKE_UPS_PER_SECOND: u64 = 10;

const NANOS: u128 = 1_000_000_000;
