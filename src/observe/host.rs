//! The name and the time zone of this host, as logs show them. Each is read once.

use std::sync::LazyLock;

use jiff::{Timestamp, tz::TimeZone};

/// Returns the host's name in lower case.
pub fn hostname() -> &'static str {
    static HOSTNAME: LazyLock<String> =
        LazyLock::new(|| rustix::system::uname().nodename().to_string_lossy().to_lowercase());
    &HOSTNAME
}

/// Returns `time` in the system's time zone, or in UTC if it has none.
pub fn local_time(time: Timestamp) -> jiff::ZonedDateTime {
    static ZONE: LazyLock<TimeZone> =
        LazyLock::new(|| TimeZone::try_system().unwrap_or(TimeZone::UTC));
    time.to_zoned_datetime(ZONE.clone())
}
