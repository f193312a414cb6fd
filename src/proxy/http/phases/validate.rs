//! Refuses a request that cannot be routed, or that an upstream might read differently. No I/O.

use http::{Method, StatusCode, Version};

use crate::{
    config,
    proxy::http::error::Failure,
    session::Request,
    wire::http::{Header, Kinds, RequestHead},
};

/// Checks the target, and leaves the request with one valid `Host`. Only an HTTP/1.0 client may
/// have none (RFC 9112, section 3.2, and RFC 9113, section 8.3.1).
pub fn target_and_host(request: &mut Request) -> Result<(), Failure> {
    let head = &mut request.head;
    let mut hosts = head.headers.get_all(Header::Host);
    let (host, is_repeated) = (hosts.next(), hosts.next().is_some());
    drop(hosts);
    let name = host.map(Request::parse_host);
    request.host_length = name.flatten().map_or(0, <[u8]>::len);
    if head.method == Method::CONNECT {
        return Err(Failure::Status(StatusCode::METHOD_NOT_ALLOWED));
    }
    let has_valid_host = match name {
        Some(name) => name.is_some() && !is_repeated,
        None => head.version <= Version::HTTP_10,
    };
    let has_valid_path =
        head.path().starts_with(b"/") || (head.path() == b"*" && head.method == Method::OPTIONS);
    if !has_valid_host || !has_valid_path {
        return Err(Failure::BAD_REQUEST);
    }
    let Some(authority) = head.authority() else { return Ok(()) };
    if head.version >= Version::HTTP_2 {
        let is_same = host.is_some_and(|host| host.eq_ignore_ascii_case(authority));
        return if is_same { Ok(()) } else { Err(Failure::BAD_REQUEST) };
    }
    let name = Request::parse_host(authority).filter(|name| !name.is_empty());
    request.host_length = name.ok_or(Failure::BAD_REQUEST)?.len();
    let authority = authority.to_vec();
    head.headers.set(Header::Host, authority);
    Ok(())
}

/// Applies `max_header_line_size` and `strict_requests`, which refuse what nginx refuses although
/// HTTP allows it.
pub fn strict_limits(head: &RequestHead, config: &config::Listener) -> Result<(), Failure> {
    if let Some(max) = config.max_header_line_size.map(config::Size::bytes)
        && head.size > max
    {
        if head.method.as_str().len() + head.target().len() + "  HTTP/1.1\r\n".len() > max {
            return Err(Failure::Status(StatusCode::URI_TOO_LONG));
        }
        if head.headers.iter().any(|field| field.encoded_size() > max) {
            return Err(Failure::BAD_REQUEST);
        }
    }
    if config.strict_requests != Some(true) {
        return Ok(());
    }
    // Many frameworks read `delete` as `DELETE`, which a rule on the method would miss.
    let is_in_method = |byte: u8| byte.is_ascii_uppercase() || b"_-".contains(&byte);
    let is_refused = !head.method.as_str().bytes().all(is_in_method)
        || head.path() == b"*"
        || head.headers.get(Header::Host).is_some_and(<[u8]>::is_empty)
        || head.headers.get(Header::ContentLength).is_some_and(|length| length.contains(&b','))
        || head.headers.repeats_any(SINGLE_HEADERS);
    if is_refused { Err(Failure::BAD_REQUEST) } else { Ok(()) }
}

/// With two lines of one of these, a rule and an upstream might each believe a different one.
const SINGLE_HEADERS: Kinds = Kinds::of(&[
    Header::Authorization,
    Header::ContentLength,
    Header::ContentRange,
    Header::Expect,
    Header::IfMatch,
    Header::IfModifiedSince,
    Header::IfNoneMatch,
    Header::IfRange,
    Header::IfUnmodifiedSince,
    Header::ProxyAuthorization,
]);
