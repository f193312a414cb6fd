//! Finds the NTP upstreams whose time disagrees with the majority of their pool, which NTP calls
//! falsetickers. It does no I/O.
//!
//! This host's clock has no vote. Servers are compared by their *skew* from the raw monotonic
//! clock, which nothing steps or slews. So a step of this host's clock between two checks does not
//! make any server look wrong.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What NTP health checks know about one upstream's clock. Its fields, and those of the sample, are
/// part of the handover format.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ClockState {
    /// The sample from the last check, or `None` if that check got no usable time.
    pub sample: Option<ClockSample>,
    /// While the upstream counts as a falseticker: the skew of the majority that it disagreed with.
    pub expected_skew: Option<f64>,
    /// Whether there was a majority when the sample was last compared.
    pub compared: bool,
}

/// The measurement of one NTP check. All times are in seconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ClockSample {
    pub stratum: u8,
    /// How far the server is ahead of this host's wall clock. It is reported, but decides nothing.
    pub offset: f64,
    /// How far the server is ahead of the monotonic clock.
    pub skew: f64,
    /// Half the round-trip delay, which is the largest error that an asymmetric path can cause.
    pub uncertainty: f64,
    /// The monotonic time of the measurement.
    pub taken_at: f64,
}

/// The time that the upstreams of one pool agree on at one moment.
pub struct ClockConsensus {
    /// The median sample, if a majority of the samples lie within `max_offset` of each other.
    majority: Option<ClockSample>,
    /// The samples of the upstreams that do not count as falsetickers.
    trusted: Vec<ClockSample>,
    max_offset: f64,
}

impl ClockConsensus {
    /// `undecided` is the number of upstreams that are up but have no sample yet. They count
    /// towards the size of the pool, because they could still change the majority.
    pub fn new(clocks: &[ClockState], undecided: usize, max_offset: Duration) -> Self {
        let max_offset = max_offset.as_secs_f64();
        let mut samples: Vec<_> = clocks.iter().filter_map(|clock| clock.sample).collect();
        samples.sort_by(|a, b| a.skew.total_cmp(&b.skew));
        let quorum = usize::midpoint(samples.len(), undecided) + 1;
        let agrees = |group: &[ClockSample]| group[quorum - 1].skew - group[0].skew <= max_offset;
        let has_majority = samples.len() >= MIN_SAMPLES && samples.windows(quorum).any(agrees);
        // Every majority of the sorted samples includes the median.
        let majority = has_majority.then(|| samples[samples.len() / 2]);
        let trusted = clocks
            .iter()
            .filter(|clock| clock.expected_skew.is_none())
            .filter_map(|clock| clock.sample)
            .collect();
        Self { majority, trusted, max_offset }
    }

    pub fn has_majority(&self) -> bool {
        self.majority.is_some()
    }

    /// Returns the skew that `clock` should have if it is a falseticker, and `None` otherwise.
    pub fn expected_skew_if_wrong(&self, clock: ClockState) -> Option<f64> {
        let Some(sample) = clock.sample else { return clock.expected_skew };
        let Some(majority) = self.majority else {
            // Losing the majority must not bring a falseticker back. It has to agree with the old
            // majority, or with an upstream that is still trusted.
            let expected = clock.expected_skew?;
            let is_near = |skew: f64| (sample.skew - skew).abs() <= self.max_offset;
            let is_corrected =
                is_near(expected) || self.trusted.iter().any(|other| is_near(other.skew));
            return if is_corrected { None } else { Some(expected) };
        };
        let error_bound = sample.uncertainty
            + majority.uncertainty
            + (sample.taken_at - majority.taken_at).abs() * MAX_DRIFT;
        // The error bound is a hysteresis: it is granted to a good clock, but not to a falseticker.
        let margin = if clock.expected_skew.is_some() { 0.0 } else { error_bound };
        let is_wrong = (sample.skew - majority.skew).abs() > self.max_offset + margin;
        is_wrong.then_some(majority.skew)
    }
}

/// When two clocks disagree, it takes a third to tell which of them is wrong.
const MIN_SAMPLES: usize = 3;

/// The largest frequency error that we assume for the monotonic clock, 200 ppm. Crystal oscillators
/// stay well within this.
const MAX_DRIFT: f64 = 200e-6;

#[cfg(test)]
mod tests {
    use super::*;

    fn clock(milliseconds: i32) -> ClockState {
        let skew = f64::from(milliseconds) / 1000.0;
        ClockState {
            sample: Some(ClockSample {
                stratum: 2,
                offset: skew,
                skew,
                uncertainty: 0.0,
                taken_at: 0.0,
            }),
            ..ClockState::default()
        }
    }

    /// Returns `x` for each clock that is wrong, and `.` for each of the others.
    fn falsetickers(clocks: &[ClockState], undecided: usize) -> String {
        let consensus = ClockConsensus::new(clocks, undecided, Duration::from_millis(100));
        clocks
            .iter()
            .map(|&clock| if consensus.expected_skew_if_wrong(clock).is_some() { 'x' } else { '.' })
            .collect()
    }

    #[test]
    fn only_a_majority_that_agrees_can_find_a_clock_wrong() {
        for (skews, expected) in [
            (&[0, 5, 200][..], "..x"),
            (&[9000, -200, 9050], ".x."),
            (&[0, 200], ".."),
            (&[0, 90, 180], "..."),
            (&[0, 200, 400], "..."),
            (&[0, 1, 500, 501], "...."),
            (&[-500, 0, 1, 2, 500], "x...x"),
        ] {
            assert_eq!(
                falsetickers(&skews.iter().map(|&skew| clock(skew)).collect::<Vec<_>>(), 0),
                expected,
                "{skews:?}"
            );
        }
    }

    #[test]
    fn the_first_to_answer_are_not_a_majority_of_a_larger_pool() {
        assert_eq!(falsetickers(&[500, 500, 0].map(clock), 2), "...");
    }

    #[test]
    fn a_slow_round_trip_is_not_mistaken_for_a_wrong_clock() {
        let mut slow = clock(200);
        slow.sample.as_mut().unwrap().uncertainty = 0.15;
        assert_eq!(falsetickers(&[clock(0), clock(0), slow], 0), "...");
    }

    #[test]
    fn without_a_majority_a_wrong_clock_stays_wrong_until_it_is_corrected() {
        let wrong = |skew| ClockState { expected_skew: Some(0.0), ..clock(skew) };
        assert_eq!(falsetickers(&[wrong(500)], 0), "x");
        assert_eq!(falsetickers(&[wrong(500), clock(0)], 0), "x.");
        assert_eq!(falsetickers(&[wrong(10)], 0), ".");
        assert_eq!(falsetickers(&[wrong(300), clock(310)], 0), "..");
    }
}
