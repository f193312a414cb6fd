//! From bytes to a message, if they are just one that is plain: HTTP/1.1, whole, and of a stated length.

use std::mem::MaybeUninit;

use bytes::Bytes;
use http::{
    Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::{CONNECTION, CONTENT_LENGTH, EXPECT, TE, TRANSFER_ENCODING, UPGRADE},
};
use httparse::{Header, ParserConfig, Status};
use hyper::ext::ReasonPhrase;

use super::{Case, LONGEST_REQUEST, LONGEST_RESPONSE_HEAD, Spellings, Then, number};

pub fn request(bytes: &Bytes, longest_head: usize, case: Case) -> Option<(Request<Bytes>, Then)> {
    if bytes.len() > LONGEST_REQUEST || !bytes.first()?.is_ascii_uppercase() {
        return None;
    }
    let (mut room, mut head) =
        ([const { MaybeUninit::uninit() }; MOST_HEADERS], httparse::Request::new(&mut []));
    let Ok(Status::Complete(end)) = head.parse_with_uninit_headers(bytes, &mut room) else {
        return None;
    };
    let method = Method::from_bytes(head.method?.as_bytes()).ok()?;
    if head.version != Some(1) || end > longest_head || method == Method::CONNECT {
        return None;
    }
    let Fields { headers, length, then } = Fields::of(head.headers, bytes)?;
    let body = bytes.slice(end..);
    if body.len() as u64 != length.unwrap_or(0) {
        return None;
    }
    let mut request = Request::new(body);
    *request.uri_mut() = Uri::from_maybe_shared(bytes.slice_ref(head.path?.as_bytes())).ok()?;
    (*request.method_mut(), *request.headers_mut()) = (method, headers);
    keep(Spellings::of(|| bytes.slice(..end), head.headers, case), request.extensions_mut());
    Some((request, then))
}

pub enum Reply {
    Plain(Response<Bytes>, Then),
    /// The head is not whole yet.
    Partial,
    /// This many bytes are a response such as `103`, and the real one follows.
    Interim(usize),
    /// For hyper, whose own record of spellings nobody else can read.
    Other(Option<Spellings>),
}

/// `method` is that of the request.
pub fn response(bytes: &Bytes, method: &Method, case: Case) -> Reply {
    let (mut room, mut head) =
        ([const { MaybeUninit::uninit() }; MOST_HEADERS], httparse::Response::new(&mut []));
    let end = match ParserConfig::default()
        .parse_response_with_uninit_headers(&mut head, bytes, &mut room)
    {
        Ok(Status::Complete(end)) if end <= LONGEST_RESPONSE_HEAD => end,
        Ok(Status::Partial) if bytes.len() < LONGEST_RESPONSE_HEAD => return Reply::Partial,
        _ => return Reply::Other(None),
    };
    if let Some(100 | 102..200) = head.code {
        return Reply::Interim(end);
    }
    let spellings = Spellings::of(|| bytes.slice(..end), head.headers, case);
    match plain_response(&head, bytes, end, method) {
        Some((mut response, then)) => {
            keep(spellings, response.extensions_mut());
            Reply::Plain(response, then)
        }
        None => Reply::Other(spellings),
    }
}

fn plain_response(
    head: &httparse::Response<'_, '_>,
    bytes: &Bytes,
    end: usize,
    method: &Method,
) -> Option<(Response<Bytes>, Then)> {
    let status = StatusCode::from_u16(head.code?).ok()?;
    if head.version != Some(1) || status.is_informational() || !bytes.starts_with(b"H") {
        return None;
    }
    let Fields { headers, length, then } = Fields::of(head.headers, bytes)?;
    let has_no_body = method == Method::HEAD
        || matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    let body = bytes.slice(end..);
    if body.len() as u64 != if has_no_body { 0 } else { length? } {
        return None;
    }
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    if head.reason != status.canonical_reason() {
        response.extensions_mut().insert(ReasonPhrase::try_from(head.reason?.as_bytes()).ok()?);
    }
    Some((response, then))
}

struct Fields {
    headers: HeaderMap,
    length: Option<u64>,
    then: Then,
}

impl Fields {
    /// `None` if one of `lines`, which lie in `bytes`, asks more of the connection than a plain exchange.
    fn of(lines: &[Header<'_>], bytes: &Bytes) -> Option<Self> {
        let mut headers = HeaderMap::try_with_capacity(lines.len() + ROOM_TO_ADD).ok()?;
        let (mut length, mut then) = (None, Then::GoOn);
        for &Header { name, value } in lines {
            let name = HeaderName::from_bytes(name.as_bytes()).ok()?;
            match name {
                CONTENT_LENGTH if length.is_none() => length = Some(number(value)?),
                CONNECTION if value.eq_ignore_ascii_case(b"keep-alive") => {}
                CONNECTION if value.eq_ignore_ascii_case(b"close") => then = Then::Close,
                CONTENT_LENGTH | CONNECTION | TRANSFER_ENCODING | TE | EXPECT | UPGRADE => {
                    return None;
                }
                _ => {}
            }
            let value = HeaderValue::from_maybe_shared(bytes.slice_ref(value)).ok()?;
            headers.try_append(name, value).ok()?;
        }
        Some(Self { headers, length, then })
    }
}

fn keep(spellings: Option<Spellings>, extensions: &mut Extensions) {
    if let Some(spellings) = spellings {
        extensions.insert(spellings);
    }
}

/// hyper's own limit.
const MOST_HEADERS: usize = 100;

/// For the forwarding headers.
const ROOM_TO_ADD: usize = 2;
