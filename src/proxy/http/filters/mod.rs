//! The filters that every response passes on its way to the client. A filter may change the head,
//! and may wrap the body in a [`BodyStream`](super::body::BodyStream) of its own.

pub mod buffer;
mod compress;
pub mod cors;
mod encoder;
pub mod gunzip;
mod headers;
pub mod limit_rate;
pub mod ssi;
pub mod sub_filter;

use http::{Method, StatusCode, Version};

use super::{body::Body, context::RequestContext, response::Response, trailers::AddedTrailers};
use crate::{
    net::pace::Pacer,
    router::Filter,
    session::SessionOutcome,
    wire::http::{Header, Headers, ResponseHead},
};

/// Runs the route's filters, in their order.
pub fn apply(context: &mut RequestContext<'_>, response: &mut Response) {
    let status = response.head.status;
    context.transaction.session.outcome = SessionOutcome::Http(Some(status));
    let has_no_content = response.head.has_no_content();
    if has_no_content && (response.is_local() || context.error_page.is_some()) {
        response.head.headers.remove(Header::ContentLength);
        // A 304 keeps its type until compression has seen it.
        if status != StatusCode::NOT_MODIFIED {
            response.head.headers.remove(Header::ContentType);
        }
    }
    let has_body = !has_no_content && context.request().head.method != Method::HEAD;
    if let Some(http3) = context.listener.config.http3() {
        headers::announce_http3(http3, &context.client.connection, &mut response.head.headers);
    }
    for filter in &*context.route.filters {
        if context.session().needs().response_headers {
            context.request_mut().response_headers = response.head.headers.clone();
        }
        let (session, head) = (context.session(), &mut response.head);
        match filter {
            Filter::Buffer(settings) => buffer::apply(settings, context.listener, response),
            Filter::Charset(charset) => headers::add_charset(charset, &mut head.headers),
            Filter::Expires(expires) => headers::add_expiry(expires, session, head),
            Filter::Headers(_, Some(statuses)) if !statuses.contains(status) => {}
            Filter::Headers(plan, _) => headers::edit(plan, session, &mut head.headers),
            Filter::Gunzip | Filter::Ssi(_) | Filter::Replace(_) => {
                change_body(filter, context, response)
            }
            Filter::Cors(settings) => cors::apply(settings, session.request(), response),
            Filter::Compress(offered) => compress::apply(offered, session, response),
            // HTTP/1.0 has no trailers.
            Filter::Trailers(_)
                if !has_body || session.request().head.version < Version::HTTP_11 => {}
            Filter::Trailers(tables) => {
                context.transaction.trailers =
                    AddedTrailers::attach(tables, status, &mut response.body);
            }
        }
    }
    if status == StatusCode::NOT_MODIFIED && response.is_local() {
        response.head.headers.remove(Header::ContentType);
    }
    if !has_body {
        response.body = Body::default();
    } else if context.route.limit_rate.is_some() || context.limit_rate.is_some() {
        let limit = context.route.limit_rate.as_deref().map(|limit| &limit.0);
        limit_rate::apply(Pacer::new(limit, context.limit_rate, context.session()), response);
    }
}

/// Runs the filters that apply to a response which a page includes.
pub fn apply_to_included(context: &RequestContext<'_>, response: &mut Response) {
    for filter in &*context.route.filters {
        change_body(filter, context, response);
    }
}

/// Returns whether a filter is going to change the body, so that no range can be cut from it.
pub fn changes_body(context: &RequestContext<'_>, head: &ResponseHead) -> bool {
    context.route.filters.iter().any(|filter| is_changed_by(filter, context, head))
}

/// Adds the route's charset ahead of the other filters.
pub fn add_charset(context: &RequestContext<'_>, headers: &mut Headers) {
    for filter in &*context.route.filters {
        if let Filter::Charset(charset) = filter {
            headers::add_charset(charset, headers);
        }
    }
}

fn change_body(filter: &Filter, context: &RequestContext<'_>, response: &mut Response) {
    match filter {
        Filter::Gunzip => gunzip::apply(&context.request().head.headers, response),
        _ if !is_changed_by(filter, context, &response.head) => {}
        Filter::Ssi(settings) => ssi::apply(settings, context, response),
        Filter::Replace(settings) => sub_filter::apply(settings, context.session(), response),
        _ => {}
    }
}

fn is_changed_by(filter: &Filter, context: &RequestContext<'_>, head: &ResponseHead) -> bool {
    // Text can be found only in a whole body that is not compressed.
    let text_type = || {
        let is_readable = !head.has_no_content()
            && head.status != StatusCode::PARTIAL_CONTENT
            && !head.headers.contains(Header::ContentEncoding);
        is_readable.then(|| head.headers.get(Header::ContentType).unwrap_or_default())
    };
    match filter {
        Filter::Gunzip => gunzip::applies(&context.request().head.headers, head),
        Filter::Ssi(settings) => text_type().is_some_and(|kind| settings.applies_to(kind)),
        Filter::Replace(settings) => text_type().is_some_and(|kind| settings.applies_to(kind)),
        _ => false,
    }
}
