//! The key under which a request's response is cached. No I/O.

use std::{io::Write, os::unix::ffi::OsStrExt};

use http::Method;

use crate::{
    cache::Key,
    config::Caching,
    proxy::http::{context::RequestContext, error::Failure, handlers::fetch::Fetch},
    wire::http::Header,
};

pub fn of(
    context: &RequestContext<'_>,
    fetch: &Fetch<'_>,
    caching: &Caching,
) -> Result<Key, Failure> {
    let (session, request) = (context.session(), context.request());
    let mut key = Key { text: Vec::new(), qualifier: Vec::new() };
    if let Some(template) = &caching.key {
        key.text = session.evaluate(template).bytes;
    } else {
        let pool = fetch.pool;
        key.qualifier.extend_from_slice(pool.name().as_str().as_bytes());
        if let Some(address) = &pool.config.address {
            add_part(&session.text(address), &mut key.qualifier);
        }
        let target = fetch.target(context)?;
        if caching.follows_rfc() {
            key.text = url(context);
            add_route(fetch, &mut key.qualifier);
            // A rewrite, an error page or a subrequest may ask the upstream for something else.
            if *target != *request.head.target() {
                add_part(&target, &mut key.qualifier);
            }
        } else {
            key.text = target.into_owned();
        }
    }
    // Writing to memory does not fail.
    if let Some(slice) = &request.slice {
        let _ = write!(key.qualifier, "\n{slice:?}");
    }
    if request.effective_method() == Method::HEAD && caching.convert_head == Some(false) {
        key.qualifier.extend_from_slice(b"\nHEAD");
    }
    if session.evaluation_failed() { Err(Failure::INTERNAL) } else { Ok(key) }
}

/// Returns the URL as the client sent it. It has the port of `Host`, which the upstream sees too.
fn url(context: &RequestContext<'_>) -> Vec<u8> {
    let head = &context.request().head;
    let host = head.headers.get(Header::Host).unwrap_or_default();
    let mut url = [context.original_scheme().as_str().as_bytes(), b"://", host].concat();
    url.make_ascii_lowercase();
    url.extend_from_slice(head.target());
    url
}

/// Keeps apart the routes that send different requests for one URL. The client chooses `Host`, so
/// the URL alone would let it reach the responses of another listener.
fn add_route(fetch: &Fetch<'_>, qualifier: &mut Vec<u8>) {
    qualifier.push(b'\n');
    qualifier.extend_from_slice(&fetch.settings.request_digest.to_be_bytes());
    if let Some(script) = fetch.changes.and_then(|changes| changes.script.as_ref()) {
        add_part(script.document_root.as_os_str().as_bytes(), qualifier);
    }
}

/// Appends a part with its length, so that no text of a client can pass for two parts.
fn add_part(part: &[u8], qualifier: &mut Vec<u8>) {
    let _ = write!(qualifier, "\n{}:", part.len());
    qualifier.extend_from_slice(part);
}
