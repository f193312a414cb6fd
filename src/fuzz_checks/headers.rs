//! Checks for the values of HTTP headers.

use std::net::{IpAddr, Ipv4Addr};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

use super::{links_and_cookies, requests};
use crate::{
    cache::{
        UnixMillis,
        policy::{self, Directives, Freshness, RoundTrip},
    },
    config::{CachePolicy, Caching, Coding, Condition, Network, RealIp, Referer},
    proxy::http::{Response, coding_weight, parse_ranges, whole_length},
    session::{
        Request, Session, basic_credentials,
        pairs::{self, Matching},
    },
    wire::{
        http::{Header, Headers, ResponseHead, parse},
        ip,
        trace_context::SpanContext,
    },
};

/// Reads the input as header lines, and checks each parser of a header's value. A parser that takes
/// a single value gets every value, whatever its header is called.
pub fn headers(bytes: &[u8]) {
    let text = [b"HTTP/1.1 200 OK\n", bytes, b"\n\n"].concat();
    let Ok(Some(head)) = parse::response(&text) else { return };
    let mut transaction = requests::transaction(&requests::client());
    for field in head.headers.iter() {
        traceparent(field.value());
        ranges(field.value());
        content_range(field.value());
        address(field.value());
        host(field.value());
        query_and_cookie(field.value());
        forwarded_for(&mut transaction.session, field.value());
        referer(&mut transaction.session, field.value());
        links_and_cookies::secure_link(&mut transaction.session, field.value());
        links_and_cookies::set_cookie(&transaction.session, field.value());
    }
    for policy in [CachePolicy::Rfc9111, CachePolicy::Nginx] {
        caching(&head, &Caching { policy, ..Caching::default() });
    }
    codings(&head.headers);
    credentials(&head.headers);
}

/// Checks that the IDs of a trace are passed on exactly as they were received.
fn traceparent(value: &[u8]) {
    const IDS: std::ops::Range<usize> = 2..53;
    let Some(context) = SpanContext::parse(value) else { return };
    let written = context.to_string().into_bytes();
    assert_eq!(written[IDS], value[IDS]);
    assert_eq!(SpanContext::parse(&written), Some(context));
}

/// Checks that the ranges lie within the body, ask for no more than all of it, and survive being
/// written again.
fn ranges(value: &[u8]) {
    const MAX_RANGES: usize = 4;
    for length in [1, 1000, u64::MAX] {
        let Some(ranges) = parse_ranges(value, length, MAX_RANGES) else { continue };
        assert!(ranges.len() <= MAX_RANGES);
        assert!(ranges.iter().all(|range| range.start < range.end && range.end <= length));
        let size = ranges.iter().fold(0_u64, |sum, own| sum.saturating_add(own.end - own.start));
        assert!(size <= length);
        if !ranges.is_empty() {
            let specs: Vec<_> =
                ranges.iter().map(|range| format!("{}-{}", range.start, range.end - 1)).collect();
            let written = format!("bytes={}", specs.join(","));
            assert_eq!(parse_ranges(written.as_bytes(), length, MAX_RANGES), Some(ranges));
        }
    }
}

/// Checks that a slice is accepted only if its `Content-Range` has the expected start, end and length.
fn content_range(value: &[u8]) {
    const SLICE_SIZE: u64 = 1000;
    let text = String::from_utf8_lossy(value);
    let words = text.split(|letter: char| !letter.is_ascii_digit());
    let numbers: Vec<u64> = words.filter_map(|word| word.parse().ok()).collect();
    let mut response = Response::local(StatusCode::PARTIAL_CONTENT, None, "");
    response.head.headers = Headers::default();
    response.head.headers.append(Header::ContentRange, value);
    for start in [0, SLICE_SIZE, u64::MAX - 1] {
        let Ok(length) = whole_length(&response, start, SLICE_SIZE) else { continue };
        let end = length.min(start.saturating_add(SLICE_SIZE));
        assert!(start < end);
        assert_eq!(numbers, [start, end - 1, length]);
    }
}

/// Checks that nothing which a client puts into `X-Forwarded-For` counts once a trusted proxy has
/// added the client's address, and that an address which is not in the header is never found.
fn forwarded_for(session: &mut Session, value: &[u8]) {
    let proxy = IpAddr::from([10, 0, 0, 1]);
    let trusted = Network::try_from("10.0.0.0/8".to_owned()).unwrap();
    let from = [trusted].into_iter().collect();
    let rule = RealIp { from, header: None, recursive: None, first_line: false };
    let mut client_in = |line: &[u8]| {
        session.request_mut().head.headers.set(Header::XForwardedFor, line);
        session.client_behind(proxy, &rule)
    };
    let extended = [value, b", 192.0.2.7:1, 10.0.0.2"].concat();
    assert_eq!(client_in(&extended), Some(([192, 0, 2, 7], 1).into()));
    let Some(client) = client_in(value) else { return };
    let text = String::from_utf8_lossy(value);
    assert!(text.split([',', ' ', '\t']).any(|hop| ip::parse_with_port(hop) == Some(client)));
}

/// Checks that a `Referer` is valid only if the `http` crate finds the valid host and path in it.
fn referer(session: &mut Session, value: &[u8]) {
    let site = Referer::Site { host: "a.example".into(), path: "/b".into() };
    session.request_mut().head.headers.set(Header::Referer, value);
    if !session.holds(&Condition::Referer(site.into())) {
        return;
    }
    // nginx too ends the host at the first colon, and the port at the first slash. Browsers send
    // neither credentials nor a fragment, and they put a path before any query.
    if value.iter().any(|byte| b"@?#".contains(byte)) {
        return;
    }
    let Ok(url) = http::Uri::try_from(value) else { return };
    assert!(url.host().unwrap().eq_ignore_ascii_case("a.example"));
    assert!(url.path().starts_with("/b"));
}

/// Checks that an address is read as the standard library reads it, and is written as that does.
fn address(value: &[u8]) {
    let Ok(text) = str::from_utf8(value) else { return };
    if let Ok(theirs) = text.parse::<IpAddr>()
        && theirs.to_canonical() != Ipv4Addr::BROADCAST
    {
        assert_eq!(ip::parse(text), Some(theirs));
    }
    let Some(address) = ip::parse_with_port(text) else { return };
    let mut written = Vec::new();
    ip::write(address.ip(), &mut written);
    assert_eq!(written, address.ip().to_string().as_bytes());
    if address.port() != 0 {
        assert_eq!(ip::parse_with_port(&address.to_string()), Some(address));
    }
}

/// Checks that a host has nothing after it but a port, and nothing in it that would end it in a URL.
fn host(value: &[u8]) {
    let Some(host) = Request::parse_host(value) else { return };
    let port = value.strip_prefix(host).unwrap();
    assert!(port.iter().skip(1).all(u8::is_ascii_digit));
    assert!(!host.iter().any(|byte| b"/\\?#@ ".contains(byte)));
    assert_eq!(Request::parse_host(host), Some(host));
}

/// Checks that no text hides the query parameter or the cookie after it, and that any text survives
/// as the value of a parameter.
fn query_and_cookie(value: &[u8]) {
    let text = String::from_utf8_lossy(value);
    if text.to_ascii_lowercase().contains("newcomer") {
        return;
    }
    let encoded = percent_encode(text.as_bytes(), NON_ALPHANUMERIC);
    let query = [value, format!("&newcomer={encoded}").as_bytes()].concat();
    let mut headers = Headers::default();
    headers.append(Header::Cookie, [value, b"; newcomer=1"].concat());
    for matching in [Matching::Exact, Matching::IgnoreCase, Matching::Nginx] {
        let found = pairs::query_value(&query, "newcomer", matching).unwrap();
        assert_eq!(pairs::decode_query_value(found), text);
        assert_eq!(pairs::cookie_value(&headers, "newcomer", matching), Some(&b"1"[..]));
    }
}

/// Checks that letter case means nothing in `Cache-Control`, that no text hides a `private` after
/// it, and that only `max-stale` lets a request have a stale response.
fn caching(head: &ResponseHead, caching: &Caching) {
    let round_trip = RoundTrip { sent: NOW, received: NOW };
    let directives = head.headers.get(Header::CacheControl).unwrap_or_default();
    let with_directives = |directives: Vec<u8>| {
        let mut head = head.clone();
        head.headers.set(Header::CacheControl, directives);
        // Under nginx's rules, this header overrides `Cache-Control`.
        head.headers.remove(Header::XAccelExpires);
        Freshness::of(&head, caching, round_trip)
    };
    assert_eq!(with_directives([directives, b", private"].concat()), None);
    assert_eq!(
        with_directives(directives.to_ascii_uppercase()),
        with_directives(directives.to_ascii_lowercase())
    );

    let vary = policy::vary(&head.headers, caching);
    let varies_by_a_line = head.headers.iter().any(|field| {
        vary.split(|&byte| byte == b',').any(|name| name.eq_ignore_ascii_case(field.name()))
    });
    let without_lines = policy::variant(&vary, &Headers::default());
    assert_eq!(policy::variant(&vary, &head.headers) != without_lines, varies_by_a_line);

    let Some(freshness) = Freshness::of(head, caching, round_trip) else { return };
    assert!(freshness.generated <= NOW && freshness.generated <= freshness.fresh_until);
    let allows_stale = head
        .headers
        .get_all(Header::CacheControl)
        .any(|line| memchr::memmem::find(&line.to_ascii_lowercase(), b"max-stale").is_some());
    let request = Directives::of_request(&head.headers, caching);
    assert!(allows_stale || !freshness.satisfies(&request, freshness.fresh_until));
}

/// Checks that a coding is accepted only if the client has named it, and with a valid weight.
fn codings(headers: &Headers) {
    for coding in [Coding::Gzip, Coding::Brotli, Coding::Zstd] {
        let Some(weight) = coding_weight(headers, coding) else { continue };
        assert!((1..=1000).contains(&weight));
        let mut offers = headers.tokens(Header::AcceptEncoding).map(<[u8]>::trim_ascii);
        let name = coding.token().as_bytes();
        assert!(offers.any(|offer| offer.to_ascii_lowercase().starts_with(name)));
    }
}

/// Checks that a user and a password survive being encoded again.
fn credentials(headers: &Headers) {
    let Some((user, password)) = basic_credentials(headers) else { return };
    assert!(!user.is_empty() && !user.contains(&b':'));
    let encoded = BASE64_STANDARD.encode([&user[..], b":", &password].concat());
    let mut written = Headers::default();
    written.append(Header::Authorization, format!("Basic {encoded}"));
    assert_eq!(basic_credentials(&written), Some((user, password)));
}

/// Thu, 01 Jan 2026 00:00:00 GMT, which is the date in the seeds.
const NOW: UnixMillis = UnixMillis(1_767_225_600_000);
