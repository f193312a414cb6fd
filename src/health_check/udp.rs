//! `check = "udp"`: sends a datagram and expects a reply. An upstream that stays silent fails.

use super::{CheckError, Excerpt, HealthCheck, MISMATCH, unhealthy};

pub async fn check(health_check: &HealthCheck) -> Result<(), CheckError> {
    let settings = &health_check.settings;
    let request: &[u8] = settings.send.as_ref().map_or(&[], |payload| &payload.0);
    let reply = health_check.exchange(request).await?;
    if let Some(expected) = &settings.expect
        && !expected.is_found_in(&reply)
    {
        return Err(unhealthy(format_args!("{MISMATCH}; got {}", Excerpt(&reply))));
    }
    Ok(())
}
