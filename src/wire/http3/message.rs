//! Converts between field sections and our heads, and refuses a malformed request (RFC 9114,
//! sections 4.1.2 to 4.3).

use std::{borrow::Cow, time::Instant};

use bytes::Bytes;
use http::{Method, Version};
use percent_encoding::{CONTROLS, percent_encode};

use super::{DynamicTable, frame, qpack};
use crate::wire::http::{Header, Headers, Name, RequestHead, ResponseHead, with_date};

/// Why a field section is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldError {
    /// It is not valid QPACK, which is an error of the whole connection.
    Compression,
    TooLarge,
    Malformed,
}

/// The values of a request's pseudo-header fields.
#[derive(Default)]
struct PseudoHeaders<'a> {
    method: Option<Cow<'a, [u8]>>,
    scheme: Option<Cow<'a, [u8]>>,
    authority: Option<Cow<'a, [u8]>>,
    path: Option<Cow<'a, [u8]>>,
}

/// Decodes a request's head. `:authority` becomes its `Host`, unless it has one.
pub fn decode_request(
    section: &[u8],
    table: &DynamicTable,
    max_size: usize,
) -> Result<RequestHead, FieldError> {
    let (PseudoHeaders { method, scheme, authority, path }, mut headers) =
        decode(section, table, max_size)?;
    let method = Method::from_bytes(&method.unwrap_or_default());
    let method = method.map_err(|_| FieldError::Malformed)?;
    let is_complete = if method == Method::CONNECT {
        scheme.is_none() && path.is_none() && authority.is_some()
    } else {
        scheme.as_deref().is_some_and(is_scheme) && path.as_deref().is_some_and(is_target)
    };
    let host = authority.as_deref().or_else(|| headers.get(Header::Host));
    if !is_complete || host.is_some_and(<[u8]>::is_empty) {
        return Err(FieldError::Malformed);
    }
    if let Some(authority) = &authority
        && !headers.contains(Header::Host)
    {
        headers.append(Header::Host, authority);
    }
    let path = path.unwrap_or_default();
    let target = &path[..memchr::memchr(b'#', &path).unwrap_or(path.len())];
    Ok(RequestHead::new(method, Version::HTTP_3, authority.as_deref(), target, headers))
}

pub fn decode_trailers(
    section: &[u8],
    table: &DynamicTable,
    max_size: usize,
) -> Result<Headers, FieldError> {
    match decode(section, table, max_size)? {
        (PseudoHeaders { method: None, scheme: None, authority: None, path: None }, trailers) => {
            Ok(trailers)
        }
        _ => Err(FieldError::Malformed),
    }
}

fn decode<'a>(
    section: &'a [u8],
    table: &'a DynamicTable,
    max_size: usize,
) -> Result<(PseudoHeaders<'a>, Headers), FieldError> {
    let mut input = qpack::Section::new(section, table).ok_or(FieldError::Compression)?;
    let mut pseudo = PseudoHeaders::default();
    let mut headers = Headers::with_capacity(USUAL_HEADER_COUNT, 2 * section.len());
    let mut has_headers = false;
    let mut size = 0;
    while !input.is_empty() {
        let qpack::Line { name, value, is_never_indexed } =
            input.read_line().ok_or(FieldError::Compression)?;
        size += name.len() + value.len() + LINE_OVERHEAD;
        if size > max_size {
            return Err(FieldError::TooLarge);
        }
        if value.iter().copied().any(is_control) {
            return Err(FieldError::Malformed);
        }
        let slot = match &*name {
            b":method" => &mut pseudo.method,
            b":scheme" => &mut pseudo.scheme,
            b":authority" => &mut pseudo.authority,
            b":path" => &mut pseudo.path,
            b"te" if !value.eq_ignore_ascii_case(b"trailers") => return Err(FieldError::Malformed),
            name if is_lower_case_token(name) && !is_connection_specific(name) => {
                headers.append(Name::new(name), value.trim_ascii());
                if is_never_indexed {
                    headers.mark_last_never_indexed();
                }
                has_headers = true;
                continue;
            }
            _ => return Err(FieldError::Malformed),
        };
        if slot.replace(value).is_some() || has_headers {
            return Err(FieldError::Malformed);
        }
    }
    Ok((pseudo, headers))
}

/// Returns the HEADERS frame of a response, with `length` in place of any `Content-Length`. A final
/// response gets a `Date` if it has none.
pub fn encode_response(head: &ResponseHead, length: Option<u64>, now: Instant) -> Bytes {
    let mut section = Vec::with_capacity(head.encoded_size());
    section.extend_from_slice(&qpack::PREFIX);
    qpack::write_line(b":status", head.status.as_str().as_bytes(), &mut section);
    if let Some(length) = length {
        let mut digits = itoa::Buffer::new();
        qpack::write_line(b"content-length", digits.format(length).as_bytes(), &mut section);
    }
    if !head.status.is_informational() && !head.headers.contains(Header::Date) {
        with_date(now, |date| qpack::write_line(b"date", date, &mut section));
    }
    write_lines(&head.headers, &mut section);
    frame::headers(&section)
}

/// Returns the HEADERS frame that ends a body.
pub fn encode_trailers(trailers: &Headers) -> Bytes {
    let mut section = qpack::PREFIX.to_vec();
    write_lines(trailers, &mut section);
    frame::headers(&section)
}

fn write_lines(headers: &Headers, section: &mut Vec<u8>) {
    for field in headers.iter() {
        if field.is(Header::ContentLength) || is_connection_specific(field.name()) {
            continue;
        }
        // HTTP/1 peers may send control bytes, for which a client would refuse the response.
        if field.value().iter().copied().any(is_control) {
            let value = percent_encode(field.value(), CONTROLS).to_string();
            qpack::write_line(field.name(), value.as_bytes(), section);
        } else {
            qpack::write_line(field.name(), field.value(), section);
        }
    }
}

fn is_connection_specific(name: &[u8]) -> bool {
    ["connection", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade"]
        .iter()
        .any(|known| known.as_bytes().eq_ignore_ascii_case(name))
}

fn is_lower_case_token(name: &[u8]) -> bool {
    let is_allowed = |byte: &u8| {
        byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-!#$%&'*+.^_`|~".contains(byte)
    };
    !name.is_empty() && name.iter().all(is_allowed)
}

fn is_control(byte: u8) -> bool {
    byte.is_ascii_control() && byte != b'\t'
}

fn is_scheme(scheme: &[u8]) -> bool {
    scheme.first().is_some_and(u8::is_ascii_alphabetic)
        && scheme.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte))
}

/// A blank would end the target in the request line of an HTTP/1 upstream.
fn is_target(path: &[u8]) -> bool {
    !path.is_empty() && memchr::memchr2(b' ', b'\t', path).is_none()
}

/// What each line adds to the size of a section, besides its name and value (RFC 9114, section
/// 4.2.2).
const LINE_OVERHEAD: usize = 32;

/// A browser sends about this many headers.
const USUAL_HEADER_COUNT: usize = 16;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Decodes lines that are written as `name=value`, with `|` between them.
    fn request(lines: &str) -> Result<RequestHead, FieldError> {
        let mut section = qpack::PREFIX.to_vec();
        for (name, value) in lines.split('|').map(|line| line.split_once('=').unwrap()) {
            // This is a literal name of at least seven bytes, or a shorter one. Its case is kept.
            let length = u8::try_from(name.len()).unwrap();
            section.push(0x20 | length.min(7));
            section.extend(length.checked_sub(7));
            section.extend_from_slice(name.as_bytes());
            section.push(value.len().try_into().unwrap());
            section.extend_from_slice(value.as_bytes());
        }
        decode_request(&section, &DynamicTable::default(), 300)
    }

    const GET: &str = ":method=GET|:scheme=https|:authority=a.example|:path=/x?y";

    #[test]
    fn the_authority_becomes_the_host() {
        let head = request(&format!("{GET}#z|te=trailers|x= 1 ")).unwrap();
        assert_eq!(head.headers.get(Header::Host).unwrap(), b"a.example");
        assert_eq!(
            (head.target(), head.headers.get(Name::new(b"x"))),
            (&b"/x?y"[..], Some(&b"1"[..]))
        );
    }

    #[test]
    fn a_request_that_the_rfc_calls_malformed_is_refused() {
        let added = [
            "|Upper=1",
            "|a b=1",
            "|=1",
            "|x=a\r\nb: c",
            "|x=\0",
            "|connection=close",
            "|transfer-encoding=chunked",
            "|te=gzip",
            "|:path=/again",
            "|:status=200",
            "|:protocol=websocket",
            " HTTP/1.1",
        ];
        let whole = [
            ":scheme=https|:path=/",
            ":method=GET|:path=/",
            ":method=GET|:scheme=https",
            ":method=GET|:scheme=https|:path=",
            ":method=GET|:scheme=https|:path=/|:authority=",
            ":method=GET|:scheme=https|x=1|:path=/",
            ":method=G T|:scheme=https|:path=/",
            ":method=CONNECT|:authority=a:1|:path=/",
        ];
        let added = added.map(|lines| format!("{GET}{lines}"));
        for lines in added.iter().map(String::as_str).chain(whole) {
            assert_eq!(request(lines).err(), Some(FieldError::Malformed), "{lines:?}");
        }
        let many = format!("{GET}{}", "|x=1".repeat(4));
        assert_eq!(request(&many).err(), Some(FieldError::TooLarge));
    }

    proptest! {
        #![proptest_config(crate::wire::seeded())]

        #[test]
        fn no_section_puts_a_line_break_into_a_head(
            lines in prop::collection::vec(prop_oneof![0..0x30_u8, any::<u8>()], 0..24),
        ) {
            // The section starts with GET, https and the path `/`.
            let section = [&[0, 0, 0xd1, 0xd7, 0xc1][..], &lines].concat();
            if let Ok(head) = decode_request(&section, &DynamicTable::default(), 4096) {
                for field in head.headers.iter() {
                    let line = [field.name(), field.value()].concat();
                    prop_assert!(!line.iter().any(|byte| b"\r\n\0".contains(byte)));
                }
            }
        }
    }
}
