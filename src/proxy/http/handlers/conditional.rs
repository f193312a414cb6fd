//! Conditional requests (RFC 9110, section 13), for a file or for a cached response. No I/O.

use http::StatusCode;
use httpdate::HttpDate;

use super::ranges;
use crate::{
    proxy::http::{
        body::Body,
        context::{CONDITIONS, Outcome, RequestContext},
        response::Response,
    },
    session::CacheStatus,
    wire::http::{Header, Headers},
};

/// Which modification times satisfy `If-Modified-Since`, as with nginx's `if_modified_since`.
#[derive(Clone, Copy)]
pub enum ModifiedSince {
    /// Only the same time does, so that a file which was rolled back is sent again.
    Exact,
    /// An earlier time does too. In a stored response, `Date` stands in for a missing
    /// `Last-Modified` (RFC 9111, section 4.3.2).
    Before,
}

/// Answers the request's conditions and ranges from a whole response.
pub fn select(
    context: &RequestContext<'_>,
    mut response: Response,
    rule: ModifiedSince,
) -> Outcome {
    if response.head.status != StatusCode::OK || !context.allows_conditional_headers() {
        return Ok(response);
    }
    let request = &context.request().head.headers;
    if request.contains_any(CONDITIONS) {
        let headers = &mut response.head.headers;
        if has_changed(request, headers) {
            return Err(StatusCode::PRECONDITION_FAILED.into());
        }
        if is_unmodified(context, headers, rule) {
            headers.remove(Header::ContentLength);
            headers.remove(Header::ContentEncoding);
            headers.remove(Header::AcceptRanges);
            response.head.status = StatusCode::NOT_MODIFIED;
            response.body = Body::default();
            return Ok(response);
        }
    }
    ranges::select(context, response)
}

fn has_changed(request: &Headers, response: &Headers) -> bool {
    if request.contains(Header::IfMatch) {
        let own = response.get(Header::Etag).filter(|tag| !tag.starts_with(b"W/"));
        return !request.tokens(Header::IfMatch).any(|tag| tag == b"*" || Some(tag) == own);
    }
    date(request, Header::IfUnmodifiedSince)
        .is_some_and(|since| date(response, Header::LastModified) > Some(since))
}

/// Returns whether the response is a stored one, and not one that the upstream has just sent.
fn is_from_cache(context: &RequestContext<'_>) -> bool {
    use CacheStatus::{Hit, Revalidated, Stale, Updating};
    matches!(context.request().cache_status, Some(Hit | Stale | Updating | Revalidated))
}

/// Returns whether the client's copy of the response is still current.
fn is_unmodified(context: &RequestContext<'_>, response: &Headers, rule: ModifiedSince) -> bool {
    let request = &context.request().head.headers;
    if request.contains(Header::IfNoneMatch) {
        let own = response.get(Header::Etag).map(opaque_tag);
        return request
            .tokens(Header::IfNoneMatch)
            .any(|tag| tag == b"*" || Some(opaque_tag(tag)) == own);
    }
    let Some(since) = date(request, Header::IfModifiedSince) else { return false };
    let modified = date(response, Header::LastModified);
    match rule {
        ModifiedSince::Exact => modified == Some(since),
        ModifiedSince::Before if is_from_cache(context) => {
            modified.or_else(|| date(response, Header::Date)).is_some_and(|time| time <= since)
        }
        ModifiedSince::Before => modified.is_some_and(|time| time <= since),
    }
}

/// Returns an entity tag without the `W/` that marks it as weak.
pub fn opaque_tag(tag: &[u8]) -> &[u8] {
    tag.strip_prefix(b"W/").unwrap_or(tag)
}

fn date(headers: &Headers, name: Header) -> Option<HttpDate> {
    str::from_utf8(headers.get(name)?).ok()?.parse().ok()
}
