//! What a request is for: one host and one path, however the client wrote them. No I/O.

use std::net::Ipv6Addr;

use http::{Method, StatusCode, Uri, Version, header::HOST, request};

use super::{failure::Failure, headers::displayed};
use crate::rules::LONGEST_NAME;

/// Leaves a target without a host, and one valid Host; or none, from an HTTP/1.0 client that gave none
/// (RFC 9112, section 3.2, and RFC 9113, section 8.3.1).
pub fn settle(head: &mut request::Parts) -> Result<(), Failure> {
    if head.method == Method::CONNECT {
        return Err(Failure::Refused(StatusCode::METHOD_NOT_ALLOWED));
    }
    let mut hosts = head.headers.get_all(HOST).iter().map(http::HeaderValue::as_bytes);
    let authority = head.uri.authority().map(|authority| authority.as_str().as_bytes());
    let is_settled = match (hosts.next(), hosts.next(), head.version) {
        (Some(host), None, Version::HTTP_2)
            if authority.is_some_and(|other| !other.eq_ignore_ascii_case(host)) =>
        {
            false
        }
        (Some(host), None, _) => without_port(host).is_some(),
        (None, _, Version::HTTP_2) => authority.is_some(),
        (None, _, version) => version == Version::HTTP_10,
        (Some(_), Some(_), _) => false,
    };
    let path = head.uri.path();
    if !is_settled || !(path.starts_with('/') || (path == "*" && head.method == Method::OPTIONS)) {
        return Err(Failure::BAD_REQUEST);
    }
    if let Some(authority) = head.uri.authority() {
        without_port(authority.as_str().as_bytes()).ok_or(Failure::BAD_REQUEST)?;
        head.headers.insert(HOST, displayed(authority));
        head.uri = match head.uri.path_and_query() {
            Some(target) if target.as_str().starts_with(path) => Uri::from(target.clone()),
            _ => Uri::try_from(format!("/?{}", head.uri.query().unwrap_or_default()))
                .map_err(|_| Failure::BAD_REQUEST)?,
        };
    }
    Ok(())
}

/// The host of a settled request, without its port. It may be empty.
pub fn host(head: &request::Parts) -> &[u8] {
    head.headers.get(HOST).and_then(|host| without_port(host.as_bytes())).unwrap_or_default()
}

/// `None` for anything that an upstream might read as another host than we do.
fn without_port(authority: &[u8]) -> Option<&[u8]> {
    let end = if let [b'[', rest @ ..] = authority {
        let length = rest.iter().position(|&byte| byte == b']')?;
        str::from_utf8(&rest[..length]).ok()?.parse::<Ipv6Addr>().ok()?;
        length + 2
    } else {
        authority
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric() || b".-_~".contains(byte))
            .count()
    };
    let (host, port) = authority.split_at(end);
    let is_port = match port {
        [] => true,
        [first, digits @ ..] => {
            *first == b':' && !host.is_empty() && digits.iter().all(u8::is_ascii_digit)
        }
    };
    (is_port && host.len() <= LONGEST_NAME && !host.ends_with(b"..")).then_some(host)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_has_one_reading_or_none() {
        for (text, host) in [
            ("", ""),
            ("a_b.C.", "a_b.C."),
            ("a:", "a"),
            ("a:80", "a"),
            ("[::1]:80", "[::1]"),
            ("[::1]", "[::1]"),
        ] {
            assert_eq!(without_port(text.as_bytes()), Some(host.as_bytes()));
        }
        for text in [
            "a:80:b",
            "a:b",
            ":80",
            "a,b",
            "a b",
            "u@a",
            "a/b",
            "%61",
            "a..",
            "[::1",
            "[::1]x",
            "[a/]",
            "[:::::::::]",
            "[]",
            "é",
            &"a".repeat(255),
        ] {
            assert_eq!(without_port(text.as_bytes()), None, "{text}");
        }
    }
}
