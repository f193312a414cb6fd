//! Range requests (RFC 9110, section 14): cuts one or several ranges from a whole response.

use std::{collections::VecDeque, ops::Range};

use http::{Method, StatusCode};

use crate::{
    proxy::http::{
        body::{Body, Chain},
        context::{Outcome, RequestContext, Stop},
        filters,
        response::Response,
    },
    wire::http::{Header, Headers},
};

pub fn select(context: &RequestContext<'_>, mut response: Response) -> Outcome {
    let request = context.request();
    let Ok(Some(length)) = response.head.headers.content_length() else { return Ok(response) };
    if context.route.max_ranges == 0 || filters::changes_body(context, &response.head) {
        response.head.headers.remove(Header::AcceptRanges);
        return Ok(response);
    }
    let is_wanted = length > 0
        && matches!(*request.effective_method(), Method::GET | Method::HEAD)
        && is_same_version(&request.head.headers, &response.head.headers);
    let header = request.head.headers.get(Header::Range).filter(|_| is_wanted);
    let ranges = header.and_then(|header| parse(header, length, context.route.max_ranges));
    match ranges.as_deref() {
        None => {}
        Some([]) => {
            let status = StatusCode::RANGE_NOT_SATISFIABLE;
            return Err(Stop::with_header(
                status,
                Header::ContentRange,
                format!("bytes */{length}"),
            ));
        }
        Some([range]) => {
            response.head.headers.set(Header::ContentRange, content_range(range, length));
            let body = std::mem::take(&mut response.body).into_range(range.clone());
            return Ok(into_partial(response, body, range.end - range.start));
        }
        Some(several) => {
            filters::add_charset(context, &mut response.head.headers);
            if let Some((body, size)) = multipart(&mut response, several, length) {
                return Ok(into_partial(response, body, size));
            }
        }
    }
    if !response.head.headers.contains(Header::AcceptRanges) {
        response.head.headers.append(Header::AcceptRanges, "bytes");
    }
    Ok(response)
}

/// Returns where the first range of a request starts. Returns `None` if it has none, or counts from
/// the end.
pub fn first_offset(request: &Headers) -> Option<u64> {
    let (start, _) = specs(request.get(Header::Range)?)?.split_once('-')?;
    start.trim().parse().ok()
}

fn is_same_version(request: &Headers, response: &Headers) -> bool {
    request.get(Header::IfRange).is_none_or(|version| {
        let own = [Header::Etag, Header::LastModified].map(|name| response.get(name));
        !version.starts_with(b"W/") && own.contains(&Some(version))
    })
}

/// Returns the ranges that lie within a body of `length`. Returns `None` if the header is to be
/// ignored, as it is when it asks for more than the whole body.
pub fn parse(header: &[u8], length: u64, max_ranges: usize) -> Option<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    for spec in specs(header)?.split(',') {
        let spec = format!("bytes={}", spec.replace(' ', ""));
        let parsed = http_range_header::parse_range_header(&spec).ok()?;
        let within = parsed.validate(length).into_iter().flatten();
        ranges.extend(within.map(|range| *range.start()..range.end() + 1));
        if max_ranges == 0 || ranges.len() > max_ranges {
            return None;
        }
    }
    let size = ranges.iter().fold(0_u64, |sum, range| sum.saturating_add(range.end - range.start));
    (size <= length).then_some(ranges)
}

/// Returns what follows `bytes=`.
fn specs(header: &[u8]) -> Option<&str> {
    let (unit, specs) = str::from_utf8(header).ok()?.split_once('=')?;
    unit.eq_ignore_ascii_case("bytes").then_some(specs)
}

/// Returns a `multipart/byteranges` body with its length, and sets the response's type to that.
/// Returns `None` for a body that can be read only once.
fn multipart(response: &mut Response, ranges: &[Range<u64>], length: u64) -> Option<(Body, u64)> {
    let boundary = format!("{:020}", rand::random::<u64>());
    let content_type = response.head.headers.get(Header::ContentType);
    let type_line = content_type.map(|value| [b"Content-Type: ", value, b"\r\n"].concat());
    let mut parts = VecDeque::new();
    let mut size = 0;
    for range in ranges {
        let start = format!("\r\n--{boundary}\r\n");
        let end = format!("Content-Range: {}\r\n\r\n", content_range(range, length));
        let head =
            [start.as_bytes(), type_line.as_deref().unwrap_or_default(), end.as_bytes()].concat();
        size += head.len() as u64 + (range.end - range.start);
        parts.extend([Body::Bytes(head.into()), response.body.copy_range(range.clone())?]);
    }
    let end = format!("\r\n--{boundary}--\r\n");
    size += end.len() as u64;
    parts.push_back(Body::Bytes(end.into()));
    let headers = &mut response.head.headers;
    headers.remove(Header::ContentRange);
    headers.set(Header::ContentType, format!("multipart/byteranges; boundary={boundary}"));
    Some((Body::stream(Chain(parts)), size))
}

fn into_partial(mut response: Response, body: Body, size: u64) -> Response {
    response.head.status = StatusCode::PARTIAL_CONTENT;
    response.head.headers.remove(Header::AcceptRanges);
    response.head.headers.set_content_length(size);
    Response { body, ..response }
}

fn content_range(range: &Range<u64>, length: u64) -> String {
    format!("bytes {}-{}/{length}", range.start, range.end - 1)
}
