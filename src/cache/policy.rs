//! Decides whether a response may be stored, how long it is fresh, and when it may be reused. It
//! follows RFC 9111 for a shared cache, or else nginx. No I/O.

use http::StatusCode;

pub use super::{entry::Freshness, headers::Directives};
use super::{
    entry::UnixMillis,
    headers::{parse_accel, parse_date, parse_seconds},
};
use crate::{
    config::{Caching, StaleCase},
    wire::http::{Header, Headers, ResponseHead},
};

/// When a request was sent, and when its response arrived.
#[derive(Clone, Copy)]
pub struct RoundTrip {
    pub sent: UnixMillis,
    pub received: UnixMillis,
}

impl Freshness {
    /// Returns the freshness of a response, or `None` if it must not be stored.
    pub fn of(head: &ResponseHead, caching: &Caching, round_trip: RoundTrip) -> Option<Self> {
        let read = |header| head.headers.get(header).filter(|_| !ignores(caching, header));
        let is_understood = !matches!(head.status.as_u16(), ..200 | 304 | 412 | 416);
        let varies_by_all =
            read(Header::Vary).is_some() && head.headers.has_token(Header::Vary, b"*");
        if !is_understood || varies_by_all || read(Header::SetCookie).is_some() {
            return None;
        }
        let directives = match read(Header::CacheControl) {
            Some(_) => Directives::parse(&head.headers),
            None => Directives::default(),
        };
        let expires = read(Header::Expires).map(|date| parse_date(date).unwrap_or(UnixMillis(0)));
        let ttl = caching.ttl(head.status).map(|ttl| ttl.as_millis().try_into().unwrap_or(0));
        let by_ttl = ttl.map(|ttl: u64| UnixMillis(round_trip.received.0 + ttl));
        let (generated, fresh_until) = if caching.follows_rfc() {
            rfc_lifetime(head, &directives, expires, by_ttl, round_trip)?
        } else {
            let now = round_trip.received;
            let by_header = read(Header::XAccelExpires).and_then(|time| parse_accel(time, now));
            let until = by_header.or_else(|| nginx_expiry(&directives, expires, by_ttl, now))?;
            Some((now, until)).filter(|_| until > now)?
        };
        let while_revalidating = directives.stale_while_revalidate;
        // nginx also serves a response after an error during `stale-while-revalidate`.
        let if_error = match directives.stale_if_error {
            None if !caching.follows_rfc() => while_revalidating,
            if_error => if_error,
        };
        let allows_stale = while_revalidating.max(if_error).is_some_and(|seconds| seconds > 0);
        Some(Self {
            generated,
            fresh_until,
            while_revalidating_until: fresh_until.plus_seconds(while_revalidating.unwrap_or(0)),
            if_error_until: fresh_until.plus_seconds(if_error.unwrap_or(0)),
            must_revalidate: caching.follows_rfc()
                && (directives.must_revalidate
                    || directives.no_cache
                    || (directives.s_maxage.is_some() && !allows_stale)),
        })
    }

    /// Returns whether the response satisfies a request without asking the upstream.
    pub fn satisfies(&self, request: &Directives, now: UnixMillis) -> bool {
        // A response with `stale-while-revalidate` or `stale-if-error` sets its own limit, which
        // overrules `max-stale`.
        let has_own_stale_limit =
            self.while_revalidating_until.max(self.if_error_until) > self.fresh_until;
        let max_stale =
            if self.must_revalidate || has_own_stale_limit { None } else { request.max_stale };
        let usable_until = self.fresh_until.plus_seconds(max_stale.unwrap_or(0));
        self.is_young_enough(request, now)
            && now.plus_seconds(request.min_fresh.unwrap_or(0)) < usable_until
    }

    /// Returns whether the response is no older than the request's `no-cache` and `max-age` allow.
    pub fn is_young_enough(&self, request: &Directives, now: UnixMillis) -> bool {
        !request.no_cache
            && request.max_age.is_none_or(|age| now < self.generated.plus_seconds(age))
    }

    /// Returns whether the response may be served in this case, although it is stale.
    pub fn may_serve_stale(&self, case: StaleCase, caching: &Caching, now: UnixMillis) -> bool {
        let until = match case {
            StaleCase::Updating => self.while_revalidating_until,
            _ => self.if_error_until,
        };
        !self.must_revalidate && (now < until || caching.use_stale.contains(&case))
    }

    /// Returns whether the response may be served in place of a new one with this status.
    pub fn may_serve_stale_for_status(
        &self,
        status: StatusCode,
        caching: &Caching,
        now: UnixMillis,
    ) -> bool {
        let is_listed = caching.use_stale_statuses.as_ref().is_some_and(|all| all.contains(status));
        let is_error = caching.follows_rfc() && matches!(status.as_u16(), 500 | 502..=504);
        !self.must_revalidate && (is_listed || (is_error && now < self.if_error_until))
    }
}

/// Returns when a response was generated and when it turns stale (RFC 9111, sections 3 and 4.2).
fn rfc_lifetime(
    head: &ResponseHead,
    directives: &Directives,
    expires: Option<UnixMillis>,
    by_ttl: Option<UnixMillis>,
    RoundTrip { sent, received }: RoundTrip,
) -> Option<(UnixMillis, UnixMillis)> {
    if directives.no_store || directives.private {
        return None;
    }
    let date = head.headers.get(Header::Date).and_then(parse_date);
    let age = head.headers.tokens(Header::Age).next().and_then(parse_seconds).unwrap_or(0);
    let by_age = UnixMillis(sent.0.saturating_sub(age.saturating_mul(1000)));
    // A date is rounded down to whole seconds, which must not count as age.
    let generated = date.map_or(by_age, |date| date.plus_seconds(1).min(by_age));
    let by_expires = expires.map(|expires| expires.seconds_since(date.unwrap_or(received)));
    let fresh_until = match directives.s_maxage.or(directives.max_age).or(by_expires) {
        _ if directives.no_cache => Some(generated).filter(|_| head.status == StatusCode::OK)?,
        Some(lifetime) => generated.plus_seconds(lifetime),
        None => by_ttl?,
    };
    let can_be_reused = fresh_until > received
        || directives.stale_while_revalidate.or(directives.stale_if_error).is_some()
        || head.headers.contains(Header::Etag)
        || head.headers.contains(Header::LastModified);
    can_be_reused.then_some((generated, fresh_until))
}

/// Returns the expiry time, under nginx's rules, of a response without `X-Accel-Expires`.
fn nginx_expiry(
    directives: &Directives,
    expires: Option<UnixMillis>,
    by_ttl: Option<UnixMillis>,
    now: UnixMillis,
) -> Option<UnixMillis> {
    if directives.no_store || directives.private || directives.no_cache {
        return None;
    }
    let by_age = directives.s_maxage.or(directives.max_age).map(|age| now.plus_seconds(age));
    by_age.or(expires).or(by_ttl)
}

/// Returns the header names by which a response varies, in lower case and separated by commas.
pub fn vary(headers: &Headers, caching: &Caching) -> Vec<u8> {
    if ignores(caching, Header::Vary) {
        return Vec::new();
    }
    headers.tokens(Header::Vary).collect::<Vec<_>>().join(&b',').to_ascii_lowercase()
}

/// Returns the values that a request has for the names of [`vary`], in a form that is equal for
/// equal requests.
pub fn variant(vary: &[u8], request: &Headers) -> Vec<u8> {
    let mut variant = Vec::new();
    for name in vary.split(|&byte| byte == b',').filter(|name| !name.is_empty()) {
        let lines = request.iter().filter(|field| field.name().eq_ignore_ascii_case(name));
        for line in lines {
            // Spaces mean nothing in the lists of `Accept-Encoding` and its like.
            let is_list = name.starts_with(b"accept-");
            variant.push(b',');
            variant.extend(line.value().iter().filter(|&&byte| !(is_list && byte == b' ')));
        }
        variant.push(b'\n');
    }
    variant
}

fn ignores(caching: &Caching, header: Header) -> bool {
    let name = header.as_bytes();
    caching.ignore_headers.iter().any(|other| other.written.as_bytes().eq_ignore_ascii_case(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config::CachePolicy, wire::http::parse};

    /// Thu, 01 Jan 2026 00:00:00 GMT
    const NOW: UnixMillis = UnixMillis(1_767_225_600_000);

    /// Returns for how many seconds a response is fresh, or `None` if it is not stored.
    fn lifetime(policy: CachePolicy, headers: &str) -> Option<u64> {
        let text = format!("HTTP/1.1 200 OK\r\n{}\r\n\r\n", headers.replace('\n', "\r\n"));
        let head = parse::response(text.as_bytes()).unwrap().unwrap();
        let caching = Caching { policy, ..Caching::default() };
        let freshness = Freshness::of(&head, &caching, RoundTrip { sent: NOW, received: NOW })?;
        Some(freshness.fresh_until.seconds_since(NOW))
    }

    #[test]
    fn each_policy_reads_the_headers_as_its_source_does() {
        for (headers, by_rfc, by_nginx) in [
            ("Cache-Control: max-age=60", Some(60), Some(60)),
            ("Cache-Control: max-age=60, S-MAXAGE=\"9\"", Some(9), Some(9)),
            ("Cache-Control: max-age=60\nAge: 50", Some(10), Some(60)),
            ("Cache-Control: max-age=60\nAge: 70", None, Some(60)),
            ("Cache-Control: max-age=60\nDate: Wed, 31 Dec 2025 23:59:29 GMT", Some(30), Some(60)),
            ("Cache-Control: max-age=60\nExpires: 0", Some(60), Some(60)),
            ("Cache-Control: max-age=60\nSet-Cookie: a=1", None, None),
            ("Cache-Control: max-age=60\nVary: Accept, *", None, None),
            ("Cache-Control: max-age=60, private=\"x\"", None, None),
            ("Cache-Control: max-age=60\nCache-Control: no-store", None, None),
            ("Cache-Control: max-age=-1", None, None),
            (r#"Cache-Control: a="b, s-maxage=600, c", max-age=9"#, Some(9), Some(9)),
            (r#"Cache-Control: a="b\", s-maxage=600, c", max-age=9"#, Some(9), Some(9)),
            (r#"Cache-Control: max-age=9, a="\"", private, b="\"""#, None, None),
            (r#"Cache-Control: max-age=9, a=b", private, c=d""#, None, None),
            (r#"Cache-Control: max-age=9, a="b, private"#, None, None),
            ("Cache-Control: no-cache\nETag: \"a\"", Some(0), None),
            ("Cache-Control: no-cache\nX-Accel-Expires: 7", None, Some(7)),
            ("Expires: Thu, 01 Jan 2026 00:01:00 GMT", Some(60), Some(60)),
            ("Expires: THU, 01 JAN 2026 00:01:00 gmt", Some(60), Some(60)),
            ("Expires: thursday, 01-jan-26 00:01:00 GMT", Some(60), Some(60)),
            ("Expires: soon", None, None),
            ("Last-Modified: Thu, 01 Jan 2015 00:00:00 GMT", None, None),
        ] {
            assert_eq!(lifetime(CachePolicy::Rfc9111, headers), by_rfc, "{headers}");
            assert_eq!(lifetime(CachePolicy::Nginx, headers), by_nginx, "{headers}");
        }
    }
}
