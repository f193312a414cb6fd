//! The key under which a request's response is cached. No I/O.

use std::io::Write;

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
    let scheme: &[u8] =
        if context.session().connection.tls.is_some() { b"https://" } else { b"http://" };
    let host = head.headers.get(Header::Host).unwrap_or_default();
    let mut url = [scheme, host, head.target()].concat();
    url[..scheme.len() + host.len()].make_ascii_lowercase();
    url
}

/// Appends a part with its length, so that no text of a client can pass for two parts.
fn add_part(part: &[u8], qualifier: &mut Vec<u8>) {
    let _ = write!(qualifier, "\n{}:", part.len());
    qualifier.extend_from_slice(part);
}
