//! How the responses of a listener or a pool divide by status class and by latency, for the page.

use crate::{
    config::Protocol,
    observe::{Histogram, RcodeCounters, StatusCounters},
    proxy::Listener,
    upstream::Pool,
};

/// Counts of responses. They run from the start of the process, until [`Self::since`] narrows them.
#[derive(Clone, Debug, Default)]
pub struct Distribution {
    statuses: [u64; StatusCounters::LABELS.len()],
    codes: [u64; RcodeCounters::LABELS.len()],
    buckets: [u64; Histogram::BOUNDS.len() + 1],
}

/// The bucket of the histogram that a percentile falls into, by a bound in microseconds.
#[derive(Debug, PartialEq, Eq)]
pub enum Percentile {
    AtMost(u64),
    Above(u64),
}

impl Distribution {
    pub fn of_listener(listener: &Listener) -> Self {
        let mut sum = Self::default();
        for counters in listener.counters.shards() {
            sum.add_responses(&counters.responses, &counters.answers);
            if matches!(listener.config.protocol, Protocol::Http | Protocol::Dns | Protocol::Ntp) {
                sum.add_latencies(&counters.durations);
            }
        }
        sum
    }

    pub fn of_pool(pool: &Pool) -> Self {
        let mut sum = Self::default();
        for counters in pool.distinct_members().flat_map(|member| member.upstream.counters.shards())
        {
            sum.add_responses(&counters.responses, &counters.answers);
        }
        pool.latencies().shards().for_each(|histogram| sum.add_latencies(histogram));
        sum
    }

    /// Returns the counts that were added after `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        fn difference<const N: usize>(now: [u64; N], before: [u64; N]) -> [u64; N] {
            // A pool's counts fall when it loses an upstream.
            std::array::from_fn(|index| now[index].saturating_sub(before[index]))
        }
        Self {
            statuses: difference(self.statuses, earlier.statuses),
            codes: difference(self.codes, earlier.codes),
            buckets: difference(self.buckets, earlier.buckets),
        }
    }

    /// Yields each status class and each DNS response code that has occurred, with its count.
    pub fn classes(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let statuses = StatusCounters::LABELS.into_iter().zip(self.statuses);
        let codes = RcodeCounters::LABELS.into_iter().zip(self.codes);
        statuses.chain(codes).filter(|&(_, count)| count > 0)
    }

    /// Returns `None` if no latency has been measured.
    pub fn percentile(&self, percent: u64) -> Option<Percentile> {
        let total: u64 = self.buckets.iter().sum();
        let rank = (total * percent).div_ceil(100).max(1);
        let mut cumulative = 0;
        let bucket = self.buckets.iter().position(|count| {
            cumulative += count;
            cumulative >= rank
        })?;
        Some(match Histogram::BOUNDS.get(bucket) {
            Some(&bound) => Percentile::AtMost(bound),
            None => Percentile::Above(*Histogram::BOUNDS.last()?),
        })
    }

    fn add_responses(&mut self, statuses: &StatusCounters, codes: &RcodeCounters) {
        let sums = self.statuses.iter_mut().chain(&mut self.codes);
        for (sum, counter) in sums.zip(statuses.0.iter().chain(&codes.0)) {
            *sum += counter.get();
        }
    }

    fn add_latencies(&mut self, histogram: &Histogram) {
        for (sum, counter) in self.buckets.iter_mut().zip(&histogram.buckets) {
            *sum += counter.get();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_percentile_is_the_bound_of_its_bucket_and_ignores_earlier_counts() {
        let histogram = Histogram::default();
        let observe = |count, milliseconds| {
            (0..count).for_each(|_| histogram.observe(Duration::from_millis(milliseconds)));
            let mut distribution = Distribution::default();
            distribution.add_latencies(&histogram);
            distribution
        };
        assert_eq!(observe(0, 0).percentile(50), None);
        let earlier = observe(98, 2);
        let now = observe(2, 20_000);
        assert_eq!(now.percentile(50), Some(Percentile::AtMost(2500)));
        assert_eq!(now.percentile(99), Some(Percentile::Above(10_000_000)));
        assert_eq!(now.since(&earlier).percentile(50), Some(Percentile::Above(10_000_000)));
    }
}
