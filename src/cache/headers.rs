//! Parses the header values that the cache reads: `Cache-Control`, times and dates.

use super::entry::UnixMillis;
use crate::{
    config::Caching,
    wire::http::{Header, Headers},
};

/// The directives of a `Cache-Control` header. Times are in seconds.
#[derive(Default)]
#[allow(clippy::struct_excessive_bools, reason = "each flag stands for one directive")]
pub struct Directives {
    pub no_store: bool,
    pub only_if_cached: bool,
    pub(super) no_cache: bool,
    pub(super) private: bool,
    pub(super) must_revalidate: bool,
    pub(super) max_age: Option<u64>,
    pub(super) s_maxage: Option<u64>,
    pub(super) min_fresh: Option<u64>,
    pub(super) max_stale: Option<u64>,
    pub(super) stale_while_revalidate: Option<u64>,
    pub(super) stale_if_error: Option<u64>,
}

impl Directives {
    /// Returns what a client asks of the cache. nginx pays no attention to that.
    pub fn of_request(headers: &Headers, caching: &Caching) -> Self {
        if caching.follows_rfc() { Self::parse(headers) } else { Self::default() }
    }

    pub(super) fn parse(headers: &Headers) -> Self {
        let mut all = Self::default();
        for directive in headers.get_all(Header::CacheControl).flat_map(split_directives) {
            let mut parts = directive.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
            let name = parts.next().unwrap_or_default().to_ascii_lowercase();
            let argument = parts.next();
            // A time that cannot be read counts as 0, which is the cautious value.
            let seconds = argument.and_then(parse_seconds).unwrap_or(0);
            let set = |time: &mut Option<u64>| *time = time.or(Some(seconds));
            match &name[..] {
                b"no-store" => all.no_store = true,
                b"only-if-cached" => all.only_if_cached = true,
                b"no-cache" => all.no_cache = true,
                b"private" => all.private = true,
                b"must-revalidate" | b"proxy-revalidate" => all.must_revalidate = true,
                b"max-age" => set(&mut all.max_age),
                b"s-maxage" => set(&mut all.s_maxage),
                b"min-fresh" => set(&mut all.min_fresh),
                b"max-stale" if argument.is_none() => all.max_stale = Some(u64::MAX),
                b"max-stale" => set(&mut all.max_stale),
                b"stale-while-revalidate" => set(&mut all.stale_while_revalidate),
                b"stale-if-error" => set(&mut all.stale_if_error),
                _ => {}
            }
        }
        all
    }
}

/// Splits a `Cache-Control` line at each comma that is not in a quoted string.
fn split_directives(mut line: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        if line.is_empty() {
            return None;
        }
        let mut end = memchr::memchr2(b',', b'=', line).unwrap_or(line.len());
        if let [b'=', argument @ ..] = &line[end..] {
            // A quote that is never closed starts no string, so a `private` after it still counts.
            end += 1 + quoted_length(argument).unwrap_or(0);
            end += memchr::memchr(b',', &line[end..]).unwrap_or(line.len() - end);
        }
        let directive = &line[..end];
        line = line.get(end + 1..).unwrap_or_default();
        Some(directive)
    })
}

/// Returns the length of the quoted string that `text` starts with, including its quotes.
fn quoted_length(text: &[u8]) -> Option<usize> {
    let mut rest = text.strip_prefix(b"\"")?;
    loop {
        rest = match rest {
            [] => return None,
            [b'"', after @ ..] => return Some(text.len() - after.len()),
            [b'\\', _, after @ ..] | [_, after @ ..] => after,
        };
    }
}

/// Parses `X-Accel-Expires`, which is a number of seconds, or `@` and a Unix time.
pub(super) fn parse_accel(text: &[u8], now: UnixMillis) -> Option<UnixMillis> {
    match text {
        [b'@', time @ ..] => Some(UnixMillis(0).plus_seconds(parse_seconds(time)?)),
        seconds => Some(now.plus_seconds(parse_seconds(seconds)?)),
    }
}

/// Parses digits, which may be in quotes. A number that is too large counts as the largest.
pub(super) fn parse_seconds(text: &[u8]) -> Option<u64> {
    let digits = str::from_utf8(text).ok()?.trim_matches('"');
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_number.then(|| digits.parse().unwrap_or(u64::MAX))
}

/// Parses a date in any letter case (RFC 9111, section 4.2).
pub(super) fn parse_date(text: &[u8]) -> Option<UnixMillis> {
    let parse = |text: &str| httpdate::parse_http_date(text).ok().map(Into::into);
    let text = str::from_utf8(text).ok()?;
    parse(text).or_else(|| parse(&in_date_case(text)))
}

/// Returns a date with the letter case of `Thu, 01 Jan 2026 00:00:00 GMT`.
fn in_date_case(date: &str) -> String {
    let capitalize = |word: &str| match word.split_at_checked(1) {
        Some((first, rest)) if word != "gmt" => first.to_ascii_uppercase() + rest,
        _ => word.to_ascii_uppercase(),
    };
    date.to_ascii_lowercase().split_inclusive([' ', '-']).map(capitalize).collect()
}
