//! `check = "udp"`: a datagram that must be answered. Silence is never taken for health.

use super::{Probe, ProbeError, unhealthy};
use crate::config::Payload;

pub async fn check(probe: &Probe) -> Result<(), ProbeError> {
    let bytes = |payload: &Option<Payload>| {
        payload.as_ref().map_or(Vec::new(), |payload| payload.0.clone())
    };
    let (reply, expected) =
        (probe.exchange(&bytes(&probe.settings.send)).await?, bytes(&probe.settings.expect));
    if expected.is_empty() || reply.windows(expected.len()).any(|part| part == expected) {
        Ok(())
    } else {
        Err(unhealthy("the reply does not contain what `expect` says"))
    }
}
