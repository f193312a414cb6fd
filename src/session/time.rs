//! Formats the current time for variables and access logs.

use std::{cell::RefCell, fmt::Display, io::Write};

use jiff::{Timestamp, tz::TimeZone};

use crate::observe::local_time;

/// The time zone that a time is written in.
#[derive(Clone, Copy)]
pub(super) enum Zone {
    Utc,
    Local,
}

/// Appends `time` in the Common Log Format, such as `06/Nov/1994:08:49:37 +0000`.
///
/// Nearly every access log line has this field, so each thread formats it only once a second.
pub(super) fn write_clf(time: Timestamp, zone: Zone, into: &mut Vec<u8>) {
    thread_local! {
        /// One entry for each [`Zone`].
        static CACHE: RefCell<[FormattedSecond; 2]> = RefCell::default();
    }
    CACHE.with_borrow_mut(|cache| {
        let cached = &mut cache[zone as usize];
        if cached.unix_time != Some(time.as_second()) {
            let zoned = match zone {
                Zone::Utc => time.to_zoned_datetime(TimeZone::UTC),
                Zone::Local => local_time(time),
            };
            cached.unix_time = Some(time.as_second());
            cached.text.clear();
            // Writing to memory does not fail.
            let _ = write!(cached.text, "{}", zoned.strftime("%d/%b/%Y:%H:%M:%S %z"));
        }
        into.extend_from_slice(&cached.text);
    });
}

/// Formats `time` as local time with its offset, such as `1994-11-06T09:49:37+01:00`.
pub(super) fn rfc3339_local(time: Timestamp) -> impl Display {
    local_time(time).strftime("%Y-%m-%dT%H:%M:%S%:z")
}

/// Returns the local time in seconds since midnight.
pub fn local_time_of_day() -> i64 {
    let now = local_time(Timestamp::now());
    i64::from(now.hour()) * 3600 + i64::from(now.minute()) * 60 + i64::from(now.second())
}

/// Displays a time in UTC, truncated to milliseconds, such as `1994-11-06T08:49:37.120Z`.
pub(super) struct Rfc3339Millis(pub Timestamp);

impl Display for Rfc3339Millis {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.3}", self.0)
    }
}

#[derive(Default)]
struct FormattedSecond {
    unix_time: Option<i64>,
    text: Vec<u8>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cached_log_time_changes_with_the_second() {
        for (time, expected) in [
            ("1994-11-06T08:49:37Z", "06/Nov/1994:08:49:37 +0000"),
            ("1994-11-06T08:49:37.999Z", "06/Nov/1994:08:49:37 +0000"),
            ("1994-11-06T08:49:38Z", "06/Nov/1994:08:49:38 +0000"),
        ] {
            let mut text = Vec::new();
            write_clf(time.parse().unwrap(), Zone::Utc, &mut text);
            assert_eq!(text, expected.as_bytes());
        }
    }

    #[test]
    fn a_json_time_always_has_three_decimals_and_is_never_rounded_up() {
        for (time, expected) in [
            ("1994-11-06T08:49:37Z", "1994-11-06T08:49:37.000Z"),
            ("1994-11-06T08:49:37.9999Z", "1994-11-06T08:49:37.999Z"),
        ] {
            assert_eq!(Rfc3339Millis(time.parse().unwrap()).to_string(), expected);
        }
    }
}
