//! What changes in the head of a request or a response on its way through. No I/O.

use std::net::IpAddr;

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, Version,
    header::{CONNECTION, CONTENT_LENGTH, EXPECT, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    request, response,
    uri::Authority,
};

use super::failure::Failure;
use crate::config::Networks;

/// A client's address, written out once for all its requests.
pub struct Origin {
    pub ip: IpAddr,
    text: HeaderValue,
}

impl Origin {
    pub fn new(ip: IpAddr) -> Self {
        let ip = ip.to_canonical();
        Self { ip, text: displayed(ip) }
    }
}

/// Turns a client's request into one for an upstream. Only an HTTP/1.0 request may leave here
/// without a Host.
pub fn prepare_request(
    head: &mut request::Parts,
    origin: &Origin,
    trusted: Option<&Networks>,
) -> Result<(), Failure> {
    if head.method == Method::CONNECT {
        return Err(Failure::Refused(StatusCode::METHOD_NOT_ALLOWED));
    }
    settle_host(head)?;
    head.version = Version::HTTP_11;
    let headers = &mut head.headers;
    let chunked = is_chunked(headers).ok_or(Failure::Refused(StatusCode::NOT_IMPLEMENTED))?;
    let wants_trailers = tokens(headers, &TE).any(|token| token.eq_ignore_ascii_case(b"trailers"));

    let trusted = trusted.is_some_and(|networks| networks.contains(origin.ip));
    // hyper answers `Expect: 100-continue` itself, once the upstream starts taking the body.
    strip(headers, |name| name == EXPECT || (!trusted && is_forwarding(name)));

    if chunked {
        // Left to itself, hyper would send a GET of unknown length with no body.
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if wants_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
        headers.insert(CONNECTION, HeaderValue::from_static("te"));
    }
    add_forwarding(headers, origin);
    Ok(())
}

/// Turns an upstream's response into one for the client.
pub fn prepare_response(head: &mut response::Parts) -> Result<(), Failure> {
    if head.status.is_informational() {
        return Err(Failure::Unasked);
    }
    // hyper lowers this again for an HTTP/1.0 client.
    head.version = Version::HTTP_11;
    let chunked = is_chunked(&head.headers).ok_or(Failure::Unasked)?;
    strip(&mut head.headers, |name| chunked && name == CONTENT_LENGTH);
    // hyper lets equal lengths in, but will not always write them out.
    if head.headers.get_all(CONTENT_LENGTH).iter().nth(1).is_some() {
        let length = head.headers[CONTENT_LENGTH].clone();
        head.headers.insert(CONTENT_LENGTH, length);
    }
    Ok(())
}

/// Some servers merge trailers into the headers, so they are no way round the rules for those.
pub fn prepare_request_trailers(trailers: &mut HeaderMap) {
    strip(trailers, is_forwarding);
}

/// A header value from an address, whose text is always valid in one.
pub fn displayed(address: impl std::fmt::Display) -> HeaderValue {
    HeaderValue::try_from(address.to_string()).unwrap_or(HeaderValue::from_static("unknown"))
}

/// Leaves at most one valid Host, and a target without one (RFC 9112, section 3.2).
fn settle_host(head: &mut request::Parts) -> Result<(), Failure> {
    const BAD: Failure = Failure::Refused(StatusCode::BAD_REQUEST);
    let mut hosts = head.headers.get_all(HOST).iter();
    match (hosts.next(), hosts.next()) {
        (Some(host), None) if host.is_empty() || is_host(host.as_bytes()) => {}
        (None, _) if head.version == Version::HTTP_10 => {}
        _ => return Err(BAD),
    }
    if let Some(authority) = head.uri.authority() {
        if head.uri.scheme().is_none() || !is_host(authority.as_str().as_bytes()) {
            return Err(BAD);
        }
        head.headers.insert(HOST, displayed(authority));
        let query = head.uri.query().map_or(String::new(), |query| format!("?{query}"));
        head.uri = Uri::try_from(format!("{}{query}", head.uri.path())).map_err(|_| BAD)?;
    }
    Ok(())
}

fn is_host(text: &[u8]) -> bool {
    let plain = |byte: &u8| byte.is_ascii_alphanumeric() || b".-:".contains(byte);
    text.iter().all(plain) || (!text.contains(&b'@') && Authority::try_from(text).is_ok())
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
fn strip(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    // The two usual tokens name no header that is not removed anyway.
    let named: Vec<_> = tokens(headers, &CONNECTION)
        .filter(|token| {
            !token.eq_ignore_ascii_case(b"keep-alive") && !token.eq_ignore_ascii_case(b"close")
        })
        .filter_map(|token| HeaderName::from_bytes(token).ok())
        .filter(|name| name != HOST)
        .collect();
    let doomed: Vec<_> =
        headers.keys().filter(|name| is_hop_by_hop(name) || unwanted(name)).cloned().collect();
    for name in named.iter().chain(&doomed) {
        headers.remove(name);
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
    let mut chain = Vec::new();
    for hop in headers.get_all(&X_FORWARDED_FOR).iter().filter(|hop| !hop.is_empty()) {
        chain.extend([hop.as_bytes(), b", "].concat());
    }
    let chain = (!chain.is_empty())
        .then(|| HeaderValue::from_bytes(&[&chain, origin.text.as_bytes()].concat()).ok());
    headers.insert(&X_FORWARDED_FOR, chain.flatten().unwrap_or_else(|| origin.text.clone()));
    headers.entry(&X_FORWARDED_PROTO).or_insert(const { HeaderValue::from_static("http") });
}

/// The items of a comma-separated header, over all its lines.
fn tokens<'a>(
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
