//! Peak EWMA: an estimate of latency that jumps up to a slow answer at once, and comes down slowly.
//!
//! It also sinks while nothing is measured, so that an upstream which was slow gets another chance.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// Seconds as an `f32`, above the millisecond at which they were stored. Workers that race lose a sample.
#[derive(Default)]
pub struct PeakEwma(AtomicU64);

impl PeakEwma {
    /// `now` counts from any fixed moment.
    pub fn observe(&self, sample: Duration, now: Duration) {
        let (sample, (old, kept)) = (sample.as_secs_f32(), self.read(now));
        let estimate = sample.max(old * kept + sample * (1.0 - kept));
        self.0.store(u64::from(estimate.to_bits()) << 32 | u64::from(millisecond(now)), Relaxed);
    }

    pub fn seconds(&self, now: Duration) -> f32 {
        let (estimate, kept) = self.read(now);
        estimate * kept
    }

    /// The estimate, and the share of it that time has left.
    #[expect(clippy::cast_possible_truncation, reason = "each half is taken by itself")]
    fn read(&self, now: Duration) -> (f32, f32) {
        let stored = self.0.load(Relaxed);
        let age = millisecond(now).wrapping_sub(stored as u32);
        // Another worker's clock reading may be a little later than ours.
        let age = Duration::from_millis(if age > u32::MAX - 10_000 { 0 } else { age.into() });
        (f32::from_bits((stored >> 32) as u32), (-age.div_duration_f32(DECAY)).exp())
    }
}

#[expect(clippy::cast_possible_truncation, reason = "ages are taken modulo 49 days")]
fn millisecond(now: Duration) -> u32 {
    now.as_millis() as u32
}

/// One answer of 200 ms among others of 1 ms is forgotten after about half a minute.
const DECAY: Duration = Duration::from_secs(5);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_counts_at_once_and_fades_with_time_not_with_samples() {
        let (ewma, at) = (PeakEwma::default(), Duration::from_millis);
        ewma.observe(at(1), at(100));
        ewma.observe(at(200), at(101));
        (0..1000).for_each(|_| ewma.observe(at(1), at(100)));
        assert!((ewma.seconds(at(101)) - 0.2).abs() < 0.001);
        assert!((ewma.seconds(at(5101)) - 0.0736).abs() < 0.001);
        (1..=60).for_each(|second| ewma.observe(at(10), at(second * 1000)));
        assert!((ewma.seconds(at(60_000)) - 0.01).abs() < 0.0001);
    }
}
