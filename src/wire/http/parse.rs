//! Reads the head of an HTTP/1 message.
//!
//! httparse reads the header lines. It refuses some that nginx accepts, so a head with such a line
//! is read again by [`index_tolerantly`]. The first line is split here, because httparse takes only
//! UTF-8 in a target.

use http::{Method, StatusCode, Version};
use httparse::Status;

use super::{
    error::ParseError,
    head::{RequestHead, ResponseHead},
    headers::{Headers, Span, trim_blanks},
    name::{Header, Kind, is_token},
};
use crate::wire::scan::any_byte;

/// Parses the request head at the start of `input`. Returns `None` if it is not complete yet.
pub fn request(input: &[u8]) -> Result<Option<RequestHead>, ParseError> {
    let Some((line, rest)) = split_line(input) else {
        // This refuses a TLS handshake at once, and not at the timeout.
        let is_plausible = input.first_chunk::<1>().is_none_or(|first| is_token(first));
        return if is_plausible { Ok(None) } else { Err(ParseError::StartLine) };
    };
    let (method, line) = split_word(line);
    let (target, line) = split_word(line);
    let (version, line) = split_word(line);
    let method = Method::from_bytes(method).map_err(|_| ParseError::StartLine)?;
    if target.is_empty() || has_control_byte(target) || !line.is_empty() {
        return Err(ParseError::StartLine);
    }
    let (version, parsed) = if version.is_empty() && method == Method::GET {
        // An HTTP/0.9 request has no headers.
        let size = input.len() - rest.len();
        (Version::HTTP_09, Some((copy_head(&input[..size], 0), size)))
    } else {
        (parse_version(version)?, headers(input, rest, Message::Request)?)
    };
    let Some((mut headers, size)) = parsed else { return Ok(None) };

    let (authority, target) = split_absolute_url(target);
    let target = &target[..memchr::memchr(b'#', target).unwrap_or(target.len())];
    let target = if authority.is_some() && !target.starts_with(b"/") {
        headers.store(&[b"/", target].concat())
    } else {
        Span::within(input, target)
    };
    let path = headers.slice(target);
    let path_length = memchr::memchr(b'?', path).unwrap_or(path.len());
    let authority = authority.map(|authority| Span::within(input, authority));
    Ok(Some(RequestHead { method, version, headers, size, target, path_length, authority }))
}

/// Parses the response head at the start of `input`. Returns `None` if it is not complete yet.
pub fn response(input: &[u8]) -> Result<Option<ResponseHead>, ParseError> {
    let Some((line, rest)) = split_line(input) else {
        let is_plausible = input.starts_with(b"HTTP/") || b"HTTP/".starts_with(input);
        return if is_plausible { Ok(None) } else { Err(ParseError::StartLine) };
    };
    let (version, line) = split_word(trim_carriage_returns(line));
    let version = match parse_version(version) {
        // Some servers copy the version of a proxy in front of them into an HTTP/1 response.
        Err(ParseError::Version) => Version::HTTP_11,
        version => version?,
    };
    let (code, line) = line.split_at_checked(3).ok_or(ParseError::StartLine)?;
    let status = StatusCode::from_bytes(code).map_err(|_| ParseError::StartLine)?;
    let reason = match line {
        [] => line,
        [b' ', reason @ ..] => reason,
        // IIS adds a substatus, as in `403.1 Forbidden`.
        [b'.', ..] => split_word(line).1,
        _ => return Err(ParseError::StartLine),
    };
    // A client may refuse a phrase with control bytes, and loses nothing by getting the usual one.
    let is_printable = !has_control_byte(reason);
    if !is_printable && reason.contains(&b'\r') {
        return Err(ParseError::StartLine);
    }
    let Some((headers, size)) = headers(input, rest, Message::Response)? else { return Ok(None) };
    let reason = is_printable.then(|| (status, Span::within(input, reason)));
    Ok(Some(ResponseHead { status, version, headers, size, reason }))
}

/// Parses the head of a CGI response (RFC 3875, section 6), which may have a `Status` header in
/// place of a status line. Returns `None` if it is not complete yet.
pub fn cgi_response(input: &[u8]) -> Result<Option<ResponseHead>, ParseError> {
    let head = if input.starts_with(b"HTTP/") { response(input)? } else { cgi_headers(input)? };
    Ok(head.map(|mut head| {
        // The protocol frames the body, whatever the application says.
        head.headers.remove(Header::TransferEncoding);
        head
    }))
}

fn cgi_headers(input: &[u8]) -> Result<Option<ResponseHead>, ParseError> {
    let Some((mut headers, size)) = headers(input, input, Message::Response)? else {
        return Ok(None);
    };
    let mut reason = None;
    let status = match headers.get(Header::Status).map(Vec::from) {
        Some(value) => {
            let (code, phrase) = value.split_at_checked(3).ok_or(ParseError::CgiStatus)?;
            let status = StatusCode::from_bytes(code).map_err(|_| ParseError::CgiStatus)?;
            if phrase.first().is_some_and(u8::is_ascii_digit) {
                return Err(ParseError::CgiStatus);
            }
            if let [b' ', phrase @ ..] = phrase
                && !has_control_byte(phrase)
            {
                reason = Some((status, headers.store(phrase)));
            }
            status
        }
        None if headers.contains(Header::Location) => StatusCode::FOUND,
        None => StatusCode::OK,
    };
    headers.remove(Header::Status);
    Ok(Some(ResponseHead { status, version: Version::HTTP_10, headers, size, reason }))
}

/// Returns whether it is worth parsing `input` again, now that it has grown from `old_length`.
/// That is so if its first line or an empty line has ended since.
///
/// Parsing after every read would take quadratic time for a head that trickles in.
pub fn may_be_complete(input: &[u8], old_length: usize) -> bool {
    let (old, new) = input.split_at(old_length);
    let ends_empty_line = |end: usize| matches!(input[..end], [.., b'\n'] | [.., b'\n', b'\r']);
    let mut line_ends = memchr::memchr_iter(b'\n', new).map(|at| old_length + at).peekable();
    line_ends.peek().is_some() && (!old.contains(&b'\n') || line_ends.any(ends_empty_line))
}

type NameAndValue<'a> = (&'a [u8], &'a [u8]);

/// Splits a header line, given without its end, into its name and its value.
///
/// Returns `None` for a line that nginx accepts but that no other parser could be given safely: one
/// without a colon, or with a name that is not a token.
pub(super) fn header_line(line: &[u8]) -> Result<Option<NameAndValue<'_>>, ParseError> {
    let (name, rest) = line.split_at(memchr::memchr(b':', line).unwrap_or(line.len()));
    // This also refuses a folded line, which begins with a space.
    if name.is_empty()
        || name.iter().any(|&byte| byte == b' ' || byte.is_ascii_control())
        || memchr::memchr2(b'\r', 0, rest).is_some()
    {
        return Err(ParseError::Header);
    }
    match rest {
        [b':', value @ ..] if is_token(name) => Ok(Some((name, trim_blanks(value)))),
        _ => Ok(None),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Message {
    Request,
    Response,
}

/// Parses the header lines in `section`, which is the end of `input`. Returns them with the size of
/// the whole head.
fn headers(
    input: &[u8],
    section: &[u8],
    message: Message,
) -> Result<Option<(Headers, usize)>, ParseError> {
    let mut room = [httparse::EMPTY_HEADER; USUAL_HEADER_COUNT];
    let (length, lines) = match httparse::parse_headers(section, &mut room) {
        Ok(Status::Complete(parsed)) => parsed,
        Ok(Status::Partial) => return Ok(None),
        Err(_) => return index_tolerantly(input, section, message),
    };
    let size = input.len() - section.len() + length;
    let mut headers = copy_head(&input[..size], lines.len());
    for line in lines {
        index_line(&mut headers, input, line.name.as_bytes(), line.value);
    }
    Ok(Some((headers, size)))
}

/// Like [`headers`], for a head with a control byte in a value, a stray line, an odd name, or more
/// lines than httparse was given room for.
#[cold]
fn index_tolerantly(
    input: &[u8],
    mut section: &[u8],
    message: Message,
) -> Result<Option<(Headers, usize)>, ParseError> {
    let mut headers = Headers::default();
    loop {
        let Some((line, rest)) = split_line(section) else { return Ok(None) };
        section = rest;
        if line.is_empty() {
            let size = input.len() - rest.len();
            headers.store(&input[..size]);
            return Ok(Some((headers, size)));
        }
        let line = trim_carriage_returns(line);
        // IIS may repeat the status line.
        if message == Message::Response && line.starts_with(b"HTTP/") {
            continue;
        }
        if let Some((name, value)) = header_line(line)? {
            index_line(&mut headers, input, name, value);
        }
    }
}

fn copy_head(head: &[u8], lines: usize) -> Headers {
    let mut headers = Headers::with_capacity(lines + SPARE_LINES, head.len() + SPARE_BYTES);
    headers.store(head);
    headers
}

#[inline]
fn index_line(headers: &mut Headers, input: &[u8], name: &[u8], value: &[u8]) {
    headers.index_line(Span::within(input, name), Span::within(input, value), Kind::of(name));
}

/// Splits off the first line, without its CRLF or bare LF. Returns `None` if it has not ended.
fn split_line(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = memchr::memchr(b'\n', input)?;
    let line = &input[..end];
    Some((line.strip_suffix(b"\r").unwrap_or(line), &input[end + 1..]))
}

/// A CGI program that writes CRLF in text mode on Windows ends its lines with CR CR LF.
fn trim_carriage_returns(mut line: &[u8]) -> &[u8] {
    while let [start @ .., b'\r'] = line {
        line = start;
    }
    line
}

/// Splits off the text before the first space, and skips the spaces after it.
fn split_word(line: &[u8]) -> (&[u8], &[u8]) {
    let end = line.iter().position(|&byte| byte == b' ').unwrap_or(line.len());
    let (word, mut rest) = line.split_at(end);
    while let [b' ', after @ ..] = rest {
        rest = after;
    }
    (word, rest)
}

fn has_control_byte(text: &[u8]) -> bool {
    any_byte(text, |byte| byte.is_ascii_control())
}

/// A higher minor version counts as HTTP/1.1 (RFC 9110, section 2.5).
fn parse_version(text: &[u8]) -> Result<Version, ParseError> {
    if text == b"HTTP/1.1" {
        return Ok(Version::HTTP_11);
    }
    let Some([major @ b'1'..=b'9', b'.', minor @ ..]) = text.strip_prefix(b"HTTP/") else {
        return Err(ParseError::StartLine);
    };
    if !(1..=3).contains(&minor.len()) || !minor.iter().all(u8::is_ascii_digit) {
        return Err(ParseError::StartLine);
    }
    if *major != b'1' {
        return Err(ParseError::Version);
    }
    let is_zero = minor.iter().all(|&digit| digit == b'0');
    Ok(if is_zero { Version::HTTP_10 } else { Version::HTTP_11 })
}

/// Splits `scheme://authority/path` into the authority and the rest. Any other target is returned
/// whole.
fn split_absolute_url(target: &[u8]) -> (Option<&[u8]>, &[u8]) {
    let is_in_scheme = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-.".contains(byte);
    let (scheme, rest) = target.split_at(target.iter().take_while(is_in_scheme).count());
    match rest.strip_prefix(b"://") {
        Some(rest) if scheme.first().is_some_and(u8::is_ascii_alphabetic) => {
            let end = memchr::memchr3(b'/', b'?', b'#', rest).unwrap_or(rest.len());
            (Some(&rest[..end]), &rest[end..])
        }
        _ => (None, target),
    }
}

/// The room that httparse gets. It is cleared for every message, and few have more lines.
const USUAL_HEADER_COUNT: usize = 32;

/// Room for the headers that rules commonly add, so that adding them does not reallocate.
const SPARE_LINES: usize = 4;
const SPARE_BYTES: usize = 128;
