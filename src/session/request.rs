//! An HTTP request: the head that the client sent, and the method, path and query after rewrites.

use std::{net::Ipv6Addr, ops::Range};

use bytes::Bytes;
use http::{Method, Version};

use crate::{
    config::MAX_DNS_NAME_LENGTH,
    wire::http::{Header, Headers, RequestHead},
};

#[derive(Clone, Default)]
#[allow(clippy::struct_excessive_bools, reason = "each flag is a fact of its own")]
pub struct Request {
    /// The head as the client sent it.
    pub head: RequestHead,
    /// The current method. An error page is fetched with GET, whatever method the client used.
    pub method: Method,
    /// Set if [`Self::path`] differs from the path in `head`.
    pub changed_path: Option<Vec<u8>>,
    /// Set if a rule has replaced the query in `head`.
    pub changed_query: Option<Vec<u8>>,
    /// The length of the host name at the start of the `Host` header, or 0 if that is invalid.
    pub host_length: usize,
    /// The body, if `buffer_body` holds all of it in memory.
    pub body: Option<Bytes>,
    /// Whether a rule has replaced the path.
    pub is_rewritten: bool,
    /// Whether `basic_auth` has verified the user's password.
    pub is_authenticated: bool,
    /// Whether evenkeel makes this request itself, on behalf of a client's.
    pub is_subrequest: bool,
    /// Whether this is a subrequest of `mirror`, which keeps the client's method.
    pub is_mirrored: bool,
    /// Whether this is, or belongs to, a subrequest of `auth_request` or `mirror`. Their responses
    /// are not meant for clients.
    pub is_for_auth_or_mirror: bool,
    /// Whether the request is served before the TLS handshake is complete.
    pub is_early_data: bool,
    /// Whether all of the response has been sent.
    pub is_complete: bool,
    pub cache_status: Option<CacheStatus>,
    /// The slice that is being fetched. It is boxed because few requests have one.
    pub slice: Option<Box<Range<u64>>>,
    /// The body's length, once it is known. A chunked body has no `Content-Length` to take it from.
    pub body_length: Option<u64>,
    /// The request's position on its connection, starting at 1.
    pub number: u32,
    /// The headers of the last response from an upstream, if a template reads any.
    pub upstream_headers: Headers,
    /// The headers of the response that the client gets, if a template reads any.
    pub response_headers: Headers,
    /// The size of the head that was sent to the client.
    pub response_head_size: usize,
}

/// What the cache has done for a request. These are the values of nginx's
/// `$upstream_cache_status`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CacheStatus {
    Hit,
    Miss,
    Bypass,
    Expired,
    Stale,
    Updating,
    Revalidated,
}

impl CacheStatus {
    /// The names, in the order of the variants.
    pub const ALL: [&str; 7] =
        ["HIT", "MISS", "BYPASS", "EXPIRED", "STALE", "UPDATING", "REVALIDATED"];
}

impl Request {
    pub fn new(head: RequestHead, number: u32) -> Self {
        Self {
            method: head.method.clone(),
            head,
            changed_path: None,
            changed_query: None,
            host_length: 0,
            body: None,
            is_rewritten: false,
            is_authenticated: false,
            is_subrequest: false,
            is_mirrored: false,
            is_for_auth_or_mirror: false,
            is_early_data: false,
            is_complete: false,
            cache_status: None,
            slice: None,
            body_length: None,
            number,
            upstream_headers: Headers::default(),
            response_headers: Headers::default(),
            response_head_size: 0,
        }
    }

    /// Returns the current path. It is percent-decoded, with dot segments resolved and repeated
    /// slashes merged.
    pub fn path(&self) -> &[u8] {
        self.changed_path.as_deref().unwrap_or_else(|| self.head.path())
    }

    /// Returns the current query string, still encoded and without its `?`.
    pub fn query(&self) -> &[u8] {
        self.changed_query.as_deref().or_else(|| self.head.query()).unwrap_or_default()
    }

    /// Returns the method that the request is routed and forwarded with. For a subrequest that is
    /// GET, while `$method` remains the client's so that it can be passed to the auth service.
    pub fn effective_method(&self) -> &Method {
        if self.is_subrequest && !self.is_mirrored { &Method::GET } else { &self.method }
    }

    /// Returns the version as a request line spells it.
    pub fn version(&self) -> &'static str {
        match self.head.version {
            Version::HTTP_09 => "HTTP/0.9",
            Version::HTTP_10 => "HTTP/1.0",
            Version::HTTP_2 => "HTTP/2.0",
            Version::HTTP_3 => "HTTP/3.0",
            _ => "HTTP/1.1",
        }
    }

    /// Returns the `Host` header without its port. The result is empty if the header is absent or
    /// invalid.
    pub fn host(&self) -> &[u8] {
        let header = self.head.headers.get(Header::Host).unwrap_or_default();
        header.get(..self.host_length).unwrap_or_default()
    }

    /// Returns the host of `host[:port]`. Returns `None` if it is malformed or ambiguous, because
    /// an upstream might then read a different host than the one that we routed by.
    pub fn parse_host(authority: &[u8]) -> Option<&[u8]> {
        let end = match authority {
            [b'[', rest @ ..] => {
                let length = rest.iter().position(|&byte| byte == b']')?;
                str::from_utf8(&rest[..length]).ok()?.parse::<Ipv6Addr>().ok()?;
                length + "[]".len()
            }
            _ => host_name_length(authority)?,
        };
        let (host, port) = authority.split_at(end);
        let has_valid_port = match port {
            [] => true,
            [first, digits @ ..] => {
                *first == b':' && !host.is_empty() && digits.iter().all(u8::is_ascii_digit)
            }
        };
        (has_valid_port && host.len() <= MAX_DNS_NAME_LENGTH).then_some(host)
    }
}

/// Returns the length of the host name at the start of `authority`, or `None` if it has an empty
/// label or an ambiguous escape.
fn host_name_length(authority: &[u8]) -> Option<usize> {
    let mut previous = b'.';
    for (index, &byte) in authority.iter().enumerate() {
        match byte {
            _ if IS_ALWAYS_VALID_IN_HOST[usize::from(byte)] => {}
            b'.' if previous == b'.' => return None,
            // Clients put the path of a Unix socket into `Host` with `%2F`. With any other escape,
            // an upstream might decode a name that has its own rules.
            b'%' if !matches!(authority[index..], [_, b'2', b'F' | b'f', ..]) => return None,
            b'.' | b'%' => {}
            _ => return Some(index),
        }
        previous = byte;
    }
    Some(authority.len())
}

/// RFC 3986 also allows a comma, but many servers read that as a list of hosts.
static IS_ALWAYS_VALID_IN_HOST: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0_u8;
    while byte.is_ascii() {
        table[byte as usize] = byte.is_ascii_alphanumeric()
            || matches!(byte, b'-' | b'_' | b'~' | b'!' | b'$' | b'&'..=b'+' | b';' | b'=');
        byte += 1;
    }
    table
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_host_strips_the_port_and_rejects_ambiguous_hosts() {
        for (text, host) in [
            ("", ""),
            ("a_b.C.", "a_b.C."),
            ("run%2Fapp.sock", "run%2Fapp.sock"),
            ("a+b=c", "a+b=c"),
            ("a:", "a"),
            ("a:80", "a"),
            ("[::1]:80", "[::1]"),
            ("[::1]", "[::1]"),
        ] {
            assert_eq!(Request::parse_host(text.as_bytes()), Some(host.as_bytes()));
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
            ".a",
            ".",
            "a..b",
            "[::1",
            "[::1]x",
            "[a/]",
            "[:::::::::]",
            "[]",
            "é",
            &"a".repeat(255),
        ] {
            assert_eq!(Request::parse_host(text.as_bytes()), None, "{text}");
        }
    }
}
