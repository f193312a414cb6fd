//! What changes in the head of a request or a response on its way through. No I/O.

use std::net::IpAddr;

use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode, Uri, Version,
    header::{CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    request, response,
    uri::{self, Authority, Scheme},
};

use super::failure::Failure;
use crate::{
    config::{self, ForwardingHeaders, Rules},
    wire::http1::Case,
};

/// A client's address, written out once for all its requests, and how it is connected.
pub struct Origin {
    pub ip: IpAddr,
    pub is_secure: bool,
    text: HeaderValue,
}

impl Origin {
    pub fn new(ip: IpAddr, is_secure: bool) -> Self {
        let ip = ip.to_canonical();
        Self { ip, is_secure, text: displayed(ip) }
    }
}

/// Whether a request has a body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Content {
    None,
    Some,
}

/// Refuses a request whose body two servers might take to end in different places.
pub fn settle_framing(headers: &mut HeaderMap) -> Result<(), Failure> {
    is_chunked(headers).ok_or(Failure::Refused(StatusCode::NOT_IMPLEMENTED))?;
    settle_length(headers).ok_or(Failure::BAD_REQUEST)
}

/// Turns a client's request, whose framing is settled, into one for an HTTP/1.1 upstream. It keeps `Upgrade` only if it may have a tunnel.
pub fn prepare_request(
    head: &mut request::Parts,
    content: Content,
    origin: &Origin,
    (config, rules): (&config::Listener, &Rules),
) {
    let version = std::mem::replace(&mut head.version, Version::HTTP_11);
    let headers = &mut head.headers;
    let wants_trailers = has_token(headers, &TE, b"trailers");
    let expects =
        content == Content::Some && version != Version::HTTP_10 && expects_continue(headers);
    let may_upgrade = version == Version::HTTP_11
        && content == Content::None
        && has_token(headers, &CONNECTION, b"upgrade");
    let upgrade = may_upgrade
        .then(|| {
            joined(tokens(headers, &UPGRADE).filter(|token| rules.permits_upgrade(token)), b", ")
        })
        .flatten();

    let passes = config.forwarding_headers == Some(ForwardingHeaders::Pass);
    let trusted = passes
        || config.trusted_proxies.as_ref().is_some_and(|networks| networks.contains(origin.ip));
    strip(headers, Order::of(config), |name| name == EXPECT || (!trusted && is_forwarding(name)));

    if version == Version::HTTP_2
        && let Some(cookies) =
            joined(headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes), b"; ")
    {
        headers.insert(COOKIE, cookies);
    }
    if content == Content::Some && !headers.contains_key(CONTENT_LENGTH) {
        // Left to itself, hyper would send a GET of unknown length with no body.
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if expects {
        headers.insert(EXPECT, HeaderValue::from_static("100-continue"));
    }
    if let Some(protocols) = upgrade {
        headers.insert(UPGRADE, protocols);
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    } else if wants_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
        headers.insert(CONNECTION, HeaderValue::from_static("te"));
    }
    if !passes {
        add_forwarding(headers, origin);
    }
}

/// Turns what [`prepare_request`] made into a request for an HTTP/2 upstream.
pub fn lift_to_http2(head: &mut request::Parts, is_secure: bool) {
    let mut target = uri::Parts::default();
    target.scheme = Some(if is_secure { Scheme::HTTPS } else { Scheme::HTTP });
    target.authority =
        head.headers.remove(HOST).and_then(|host| Authority::from_maybe_shared(host).ok());
    target.path_and_query = head.uri.path_and_query().cloned();
    // With a part missing, the request is refused where it is sent.
    head.uri = Uri::from_parts(target).unwrap_or_default();
    head.version = Version::HTTP_2;
    for name in [CONNECTION, TRANSFER_ENCODING, EXPECT] {
        head.headers.remove(name);
    }
}

/// Turns an upstream's response to `request` into one for the client.
pub fn prepare_response(
    head: &mut response::Parts,
    request: &HeaderMap,
    config: &config::Listener,
) -> Result<(), Failure> {
    // hyper lowers this again for an HTTP/1.0 client.
    head.version = Version::HTTP_11;
    let headers = &mut head.headers;
    let upgrade = if head.status.is_informational() {
        let is_asked_for =
            tokens(headers, &UPGRADE).all(|token| has_token(request, &UPGRADE, token));
        let protocols = joined(tokens(headers, &UPGRADE), b", ").filter(|_| is_asked_for);
        Some(protocols.ok_or(Failure::Unasked)?)
    } else {
        None
    };
    let chunked = is_chunked(headers).ok_or(Failure::Unasked)?;
    let has_no_length = chunked || head.status == StatusCode::NO_CONTENT;
    strip(headers, Order::of(config), |name| has_no_length && name == CONTENT_LENGTH);
    settle_length(headers).ok_or(Failure::Unasked)?;
    if let Some(protocols) = upgrade {
        headers.insert(UPGRADE, protocols);
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    }
    Ok(())
}

pub fn prepare_response_trailers(trailers: &mut HeaderMap) {
    strip(trailers, Order::Any, |_| false);
}

/// Some servers merge trailers into the headers, so they are no way round the rules for those.
pub fn prepare_request_trailers(trailers: &mut HeaderMap) {
    strip(trailers, Order::Any, |name| {
        is_forwarding(name) || name == HOST || name == CONTENT_LENGTH
    });
}

pub fn case(config: &config::Listener) -> Case {
    if config.preserves_header_case() { Case::Kept } else { Case::Lower }
}

/// A header value from an address, whose text is always valid in one.
pub fn displayed(address: impl std::fmt::Display) -> HeaderValue {
    HeaderValue::try_from(address.to_string()).unwrap_or(HeaderValue::from_static("unknown"))
}

pub fn expects_continue(headers: &HeaderMap) -> bool {
    has_token(headers, &EXPECT, b"100-continue")
}

pub fn length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

/// Makes one length of several that are equal. `None` if they differ, or one is no number.
fn settle_length(headers: &mut HeaderMap) -> Option<()> {
    let lines = headers.get_all(CONTENT_LENGTH).into_iter();
    let is_number = |item: &[u8]| !item.is_empty() && item.iter().all(u8::is_ascii_digit);
    lines
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .all(|item| is_number(item.trim_ascii()))
        .then_some(())?;
    let mut lengths = tokens(headers, &CONTENT_LENGTH).peekable();
    let (Some(first), Some(_)) = (lengths.next(), lengths.peek()) else { return Some(()) };
    let length =
        HeaderValue::from_bytes(first).ok().filter(|_| lengths.all(|other| other == first))?;
    drop(lengths);
    headers.insert(CONTENT_LENGTH, length);
    Some(())
}

/// `None` for a transfer coding that we could not frame again.
fn is_chunked(headers: &HeaderMap) -> Option<bool> {
    // Anything looser than this, hyper may have framed otherwise than we would think.
    let mut lines = headers.get_all(TRANSFER_ENCODING).iter();
    match (lines.next(), lines.next()) {
        (None, _) => Some(false),
        (Some(coding), None) if coding.as_bytes().eq_ignore_ascii_case(b"chunked") => Some(true),
        _ => None,
    }
}

/// Removes the headers that are about one hop (RFC 9110, section 7.6.1), and any that are `unwanted`.
fn strip(headers: &mut HeaderMap, order: Order, unwanted: impl Fn(&HeaderName) -> bool) {
    // The two usual tokens name no header that is not removed anyway.
    let named: Vec<_> = tokens(headers, &CONNECTION)
        .filter(|token| {
            !token.eq_ignore_ascii_case(b"keep-alive") && !token.eq_ignore_ascii_case(b"close")
        })
        .filter_map(|token| HeaderName::from_bytes(token).ok())
        .filter(|name| name != HOST && name != CONTENT_LENGTH)
        .collect();
    let doomed: Vec<_> =
        headers.keys().filter(|name| is_hop_by_hop(name) || unwanted(name)).cloned().collect();
    if let Order::Kept = order {
        let kept =
            headers.iter().filter(|(name, _)| !named.contains(name) && !doomed.contains(name));
        *headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
    } else {
        for name in named.iter().chain(&doomed) {
            headers.remove(name);
        }
    }
}

/// Removing a header is quick, but moves the last one into its place.
#[derive(Clone, Copy)]
enum Order {
    Any,
    Kept,
}

impl Order {
    fn of(config: &config::Listener) -> Self {
        if config.preserves_header_case() { Self::Kept } else { Self::Any }
    }
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    [CONNECTION, TE, TRANSFER_ENCODING, UPGRADE].contains(name)
        || matches!(
            name.as_str(),
            "keep-alive" | "proxy-connection" | "proxy-authenticate" | "proxy-authorization"
        )
}

/// CGI and the frameworks modelled on it read `X_Real_IP` as `X-Real-IP`, so both spellings count.
fn is_forwarding(name: &HeaderName) -> bool {
    let name = name.as_str().as_bytes();
    let starts_with = |prefix: &[u8]| {
        name.len() >= prefix.len()
            && name
                .iter()
                .zip(prefix)
                .all(|(&byte, &expected)| byte == expected || (byte, expected) == (b'_', b'-'))
    };
    name == b"forwarded"
        || starts_with(b"x-forwarded-")
        || (name.len() == 9 && starts_with(b"x-real-ip"))
}

/// Any forwarding headers still here are a trusted proxy's, and ours go on from them.
fn add_forwarding(headers: &mut HeaderMap, origin: &Origin) {
    let hops = headers.get_all(&X_FORWARDED_FOR).iter().map(HeaderValue::as_bytes);
    let chain = headers
        .contains_key(&X_FORWARDED_FOR)
        .then(|| joined(hops.chain([origin.text.as_bytes()]), b", "));
    headers.insert(&X_FORWARDED_FOR, chain.flatten().unwrap_or_else(|| origin.text.clone()));
    let scheme = if origin.is_secure {
        const { HeaderValue::from_static("https") }
    } else {
        const { HeaderValue::from_static("http") }
    };
    headers.entry(&X_FORWARDED_PROTO).or_insert(scheme);
}

/// One value from the parts of others. `None` if all are empty.
fn joined<'a>(parts: impl Iterator<Item = &'a [u8]>, separator: &[u8]) -> Option<HeaderValue> {
    let parts: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
    HeaderValue::from_bytes(&parts.join(separator)).ok().filter(|value| !value.is_empty())
}

pub fn has_token(headers: &HeaderMap, name: &HeaderName, wanted: &[u8]) -> bool {
    tokens(headers, name).any(|token| token.eq_ignore_ascii_case(wanted))
}

/// The items of a comma-separated header, over all its lines.
pub fn tokens<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let lines = headers.get_all(name).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|token| !token.is_empty())
}

static X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
