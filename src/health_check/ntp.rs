//! `check = "ntp"`: the server must be synchronised, and must agree with the majority of its pool.

use std::{
    sync::{Arc, LazyLock},
    time::{Duration, SystemTime},
};

use rustix::time::{ClockId, clock_gettime};

use super::{CheckError, HealthCheck, unhealthy};
use crate::{
    upstream::{CheckResult, ClockConsensus, ClockSample, ClockState, Thresholds, Upstream},
    wire::ntp::{self, Packet, RequestMode, ServerStatus, Timestamp},
};

/// Polls the server and measures its clock. [`compare_clocks`] then decides whether that is right.
pub async fn check(health_check: &HealthCheck) -> Result<ClockSample, CheckError> {
    // The server only echoes the transmit timestamp. A random one keeps others from forging a
    // reply.
    let nonce = Timestamp(rand::random());
    let sent = monotonic_time();
    let reply = health_check.exchange(&ntp::request(nonce)).await?;
    let received = monotonic_time();
    let host_time = host_time();

    let reply = Packet::reply(&reply).filter(|reply| reply.can_answer(RequestMode::Client));
    let reply = reply.ok_or_else(|| unhealthy("the reply is not an NTP server reply"))?;
    if reply.origin() != nonce {
        return Err(unhealthy("the reply has the wrong origin timestamp"));
    }
    let limit = health_check.settings.max_stratum();
    let stratum = match reply.server_status() {
        ServerStatus::Kiss(code) => return Err(CheckError::KissOfDeath(code.to_owned())),
        ServerStatus::Unsynchronised => {
            return Err(CheckError::WrongTime("the server is unsynchronised".into()));
        }
        ServerStatus::Synchronised { stratum } if u32::from(stratum) > limit => {
            return Err(CheckError::WrongTime(format!(
                "stratum {stratum} is above the limit of {limit}"
            )));
        }
        ServerStatus::Synchronised { stratum } => stratum,
    };

    // The time that the server claims to have spent on the request cannot exceed the round trip.
    let round_trip = received.seconds_since(sent);
    let in_server = reply.transmit().seconds_since(reply.receive()).min(round_trip).max(0.0);
    let one_way = (round_trip - in_server) / 2.0;
    Ok(ClockSample {
        stratum,
        offset: reply.transmit().seconds_since(host_time) + one_way,
        skew: reply.transmit().seconds_since(received) + one_way,
        uncertainty: one_way,
        taken_at: received.seconds_since(*ORIGIN),
    })
}

/// Compares the new sample of `checked` with the rest of its `pool`, and returns its check result.
///
/// Samples of other upstreams that arrived before there was a majority are compared now too, so
/// that they do not wait for their next check. No other sample is compared twice: if all servers
/// have stepped their clocks together, the older samples are stale, not wrong.
pub fn compare_clocks(
    checked: &Upstream,
    pool: &[Arc<Upstream>],
    max_offset: Duration,
    thresholds: Thresholds,
) -> CheckResult {
    let clocks: Vec<_> = pool.iter().map(|upstream| upstream.clock()).collect();
    let undecided = pool.iter().zip(&clocks).filter(|(upstream, clock)| {
        upstream.is_unchecked() || (upstream.is_up() && clock.sample.is_none())
    });
    let consensus = ClockConsensus::new(&clocks, undecided.count(), max_offset);
    for (other, &clock) in pool.iter().zip(&clocks) {
        if other.address != checked.address
            && !clock.compared
            && clock.expected_skew.is_none()
            && let Some(failure) = compare_clock(&consensus, other, clock)
        {
            other.report_check(failure, thresholds);
        }
    }
    compare_clock(&consensus, checked, checked.clock()).unwrap_or(CheckResult::Passed)
}

/// Stores the outcome of the comparison in `upstream`, and returns a failure if its clock is wrong.
fn compare_clock(
    consensus: &ClockConsensus,
    upstream: &Upstream,
    clock: ClockState,
) -> Option<CheckResult> {
    let expected_skew = consensus.expected_skew_if_wrong(clock);
    upstream.set_clock(ClockState { expected_skew, compared: consensus.has_majority(), ..clock });
    let error = clock.sample?.skew - expected_skew?;
    let direction = if error > 0.0 { "ahead of" } else { "behind" };
    Some(CheckResult::WrongTime(format!(
        "ntp check failed: its clock is {:.3} s {direction} the majority's",
        error.abs()
    )))
}

fn host_time() -> Timestamp {
    Timestamp::UNIX_EPOCH.after(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// Reads `CLOCK_MONOTONIC_RAW`, which nothing steps or slews, as an NTP timestamp.
fn monotonic_time() -> Timestamp {
    ORIGIN.after(clock_gettime(ClockId::MonotonicRaw).try_into().unwrap_or_default())
}

/// The timestamp that stands for zero on the monotonic clock. Any time within decades of now will
/// do: it keeps skews far from 68 years, where differences of NTP timestamps wrap around.
static ORIGIN: LazyLock<Timestamp> = LazyLock::new(host_time);
