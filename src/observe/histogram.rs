//! How long things took.

use std::time::Duration;

use super::Counter;

#[derive(Default)]
pub struct Histogram {
    /// One for each bound, and one for all above. They are not cumulative.
    pub buckets: [Counter; Self::BOUNDS.len() + 1],
    pub microseconds: Counter,
}

impl Histogram {
    /// In microseconds: from a cached DNS answer to a slow request.
    pub const BOUNDS: [u64; 15] = [
        250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
        2_500_000, 5_000_000, 10_000_000,
    ];

    pub fn observe(&self, time: Duration) {
        let microseconds = u64::try_from(time.as_micros()).unwrap_or(u64::MAX);
        self.buckets[Self::BOUNDS.partition_point(|&bound| bound < microseconds)].add(1);
        self.microseconds.add(microseconds);
    }
}
