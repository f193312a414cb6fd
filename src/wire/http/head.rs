//! The heads of requests and responses, in any version of HTTP, and what they say about the body
//! that follows.

use http::{Method, StatusCode, Version};

use super::{
    error::ParseError,
    headers::{Headers, Span, trim_blanks},
    name::Header,
};

#[derive(Clone, Default)]
pub struct RequestHead {
    pub method: Method,
    pub version: Version,
    pub headers: Headers,
    /// The size of the head in bytes. For HTTP/2, it is the size that HTTP/1.1 would have needed.
    pub size: usize,
    pub(super) target: Span,
    /// The length of the target before its `?`.
    pub(super) path_length: usize,
    pub(super) authority: Option<Span>,
}

#[derive(Clone, Default)]
pub struct ResponseHead {
    pub status: StatusCode,
    pub version: Version,
    pub headers: Headers,
    /// The size in bytes that the head had when it was received, or 0 if evenkeel has made it.
    pub size: usize,
    /// The status that was received, with its reason phrase.
    pub(super) reason: Option<(StatusCode, Span)>,
}

/// How the end of an HTTP/1 body is marked (RFC 9112, section 6.3).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

impl RequestHead {
    /// Makes a head from the parts that HTTP/2 sends separately.
    pub fn new(
        method: Method,
        version: Version,
        authority: Option<&[u8]>,
        target: &[u8],
        mut headers: Headers,
    ) -> Self {
        let request_line = method.as_str().len() + target.len() + "  HTTP/1.1\r\n".len();
        Self {
            size: request_line + headers.encoded_size() + "\r\n".len(),
            method,
            version,
            target: headers.store(target),
            path_length: memchr::memchr(b'?', target).unwrap_or(target.len()),
            authority: authority.map(|authority| headers.store(authority)),
            headers,
        }
    }

    /// Returns the path and the query, byte for byte as they were sent. The scheme and the
    /// authority of an absolute URL are left out, and so is a fragment.
    pub fn target(&self) -> &[u8] {
        self.headers.slice(self.target)
    }

    /// Returns the target without its query. It is still percent-encoded.
    pub fn path(&self) -> &[u8] {
        self.target().get(..self.path_length).unwrap_or_default()
    }

    /// Returns the query without its `?`, or `None` if the target has no `?`.
    pub fn query(&self) -> Option<&[u8]> {
        self.target().get(self.path_length + 1..)
    }

    /// Returns the authority of an absolute URL, or HTTP/2's `:authority`.
    pub fn authority(&self) -> Option<&[u8]> {
        self.authority.map(|authority| self.headers.slice(authority))
    }

    /// Returns how an HTTP/1 body would be framed.
    pub fn framing(&self) -> Result<Framing, ParseError> {
        Ok(stated_framing(&self.headers, self.version)?.unwrap_or(Framing::Length(0)))
    }

    /// Returns whether the client is willing to send another request on its connection.
    pub fn keeps_alive(&self) -> bool {
        keeps_alive(&self.headers, self.version)
    }

    /// Returns whether the client waits for `100 Continue` before it sends its body.
    pub fn expects_continue(&self) -> bool {
        self.version >= Version::HTTP_11 && self.headers.has_token(Header::Expect, b"100-continue")
    }
}

impl ResponseHead {
    /// A head is boxed, because it is passed through many functions on its way to the client.
    #[allow(clippy::unnecessary_box_returns, reason = "every caller needs the box")]
    pub fn new(status: StatusCode, headers: Headers) -> Box<Self> {
        Box::new(Self { status, headers, ..Self::default() })
    }

    /// Returns the reason phrase that came with the status, or else the usual one.
    pub fn reason(&self) -> &[u8] {
        match self.reason {
            Some((status, reason)) if status == self.status => self.headers.slice(reason),
            _ => self.status.canonical_reason().unwrap_or_default().as_bytes(),
        }
    }

    /// Returns the size that the head has in HTTP/1.1.
    pub fn encoded_size(&self) -> usize {
        "HTTP/1.1 200 \r\n\r\n".len() + self.reason().len() + self.headers.encoded_size()
    }

    /// Returns whether the status is one that never has a body.
    pub fn has_no_content(&self) -> bool {
        matches!(self.status.as_u16(), ..200 | 204 | 304)
    }

    /// Returns how an HTTP/1 body would be framed. `method` is that of the request.
    pub fn framing(&self, method: &Method) -> Result<Framing, ParseError> {
        if self.has_no_content() || method == Method::HEAD {
            return Ok(Framing::Length(0));
        }
        Ok(stated_framing(&self.headers, self.version)?.unwrap_or(Framing::UntilClose))
    }

    /// Returns whether a response that has no body might be followed by one all the same. That must
    /// not be read as the next response.
    pub fn may_have_stray_body(&self) -> bool {
        match stated_framing(&self.headers, self.version) {
            Ok(None | Some(Framing::Length(0))) => false,
            Ok(Some(_)) => self.status == StatusCode::NO_CONTENT,
            Err(_) => true,
        }
    }

    /// Returns whether the server is willing to take another request on its connection.
    pub fn keeps_alive(&self) -> bool {
        keeps_alive(&self.headers, self.version)
    }
}

impl Headers {
    /// Returns the `Content-Length`. Several are accepted if they are equal (RFC 9110, section
    /// 8.6).
    #[inline]
    pub fn content_length(&self) -> Result<Option<u64>, ParseError> {
        let mut length = None;
        for line in self.get_all(Header::ContentLength) {
            let number = parse_length(line).map_or_else(|| parse_lengths(line), Ok)?;
            if length.replace(number).is_some_and(|earlier| earlier != number) {
                return Err(ParseError::ConflictingLengths);
            }
        }
        Ok(length)
    }

    pub fn set_content_length(&mut self, length: u64) {
        self.set(Header::ContentLength, itoa::Buffer::new().format(length));
    }
}

/// Returns the framing that the headers state. Refuses any that two parsers might read differently.
#[inline]
fn stated_framing(headers: &Headers, version: Version) -> Result<Option<Framing>, ParseError> {
    if !headers.contains(Header::ContentLength) && !headers.contains(Header::TransferEncoding) {
        return Ok(None);
    }
    let length = headers.content_length()?;
    let mut codings = headers.get_all(Header::TransferEncoding);
    let Some(coding) = codings.next() else { return Ok(length.map(Framing::Length)) };
    // An HTTP/1.0 recipient knows no chunks, and would look for another end of the body.
    if length.is_some() || version < Version::HTTP_11 {
        return Err(ParseError::ConflictingLengths);
    }
    if !coding.eq_ignore_ascii_case(b"chunked") || codings.next().is_some() {
        return Err(ParseError::TransferCoding);
    }
    Ok(Some(Framing::Chunked))
}

/// Parses digits, and nothing else. The result fits into the signed 64 bits that most servers use.
#[inline]
fn parse_length(digits: &[u8]) -> Option<u64> {
    if digits.is_empty() {
        return None;
    }
    let add = |sum: i64, &digit: &u8| {
        sum.checked_mul(10)?.checked_add(digit.is_ascii_digit().then(|| digit - b'0')?.into())
    };
    digits.iter().try_fold(0, add).map(i64::cast_unsigned)
}

/// Parses a list of equal lengths, which a proxy makes when it joins repeated lines.
#[cold]
fn parse_lengths(line: &[u8]) -> Result<u64, ParseError> {
    let mut items = line.split(|&byte| byte == b',').map(|item| parse_length(trim_blanks(item)));
    let first = items.next().flatten().ok_or(ParseError::Length)?;
    items.try_fold(first, |first, item| match item {
        Some(length) if length == first => Ok(first),
        Some(_) => Err(ParseError::ConflictingLengths),
        None => Err(ParseError::Length),
    })
}

fn keeps_alive(headers: &Headers, version: Version) -> bool {
    match version {
        Version::HTTP_09 => false,
        Version::HTTP_10 if !headers.has_token(Header::Connection, b"keep-alive") => false,
        // This is the usual value, and comparing it costs less than a search.
        _ if headers.get_all(Header::Connection).all(|line| line == b"keep-alive") => true,
        _ => !headers.has_token(Header::Connection, b"close"),
    }
}
