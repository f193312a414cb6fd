//! `cors`: tells browsers which other origins may read a response, as the Fetch standard defines
//! it.

use http::{Method, StatusCode};

use crate::{
    config::Cors,
    proxy::http::{context::RequestContext, response::Response},
    session::Request,
    wire::http::{Header, Headers, Name, NameSet},
};

/// Returns the response to a preflight request, or `None` for any other request.
///
/// A preflight has no credentials, so it is answered before authentication. `allow` and `deny`
/// still apply.
#[inline]
pub fn answer_preflight(context: &RequestContext<'_>) -> Option<Response> {
    preflight_response(context.route.cors.as_ref()?, context)
}

fn preflight_response(cors: &Cors, context: &RequestContext<'_>) -> Option<Response> {
    let client = context.session().connection.client.ip();
    if !is_preflight(context.request()) || !context.route.access.admits(client) {
        return None;
    }
    let mut response = Response::local(StatusCode::NO_CONTENT, None, "");
    let asked = &context.request().head.headers;
    let headers = &mut response.head.headers;
    headers.append(Header::Vary, "Access-Control-Request-Method, Access-Control-Request-Headers");
    if allowed_origin(cors, asked).is_none() {
        return Some(response);
    }
    let methods = match &cors.methods {
        Some(methods) => list(methods.iter().map(|method| method.0.as_str().as_bytes())),
        None => list(asked.tokens(Name::new(REQUEST_METHOD))),
    };
    let names = match &cors.headers {
        Some(names) => list(names.iter().map(|name| name.written.as_bytes())),
        None => list(asked.tokens(Name::new(b"Access-Control-Request-Headers"))),
    };
    let max_age = cors.max_age.map_or(DEFAULT_MAX_AGE_SECONDS, |time| time.0.as_secs());
    add(headers, b"Access-Control-Allow-Methods", &methods);
    add(headers, b"Access-Control-Allow-Headers", &names);
    add(headers, b"Access-Control-Max-Age", max_age.to_string().as_bytes());
    Some(response)
}

/// Gives a response the CORS headers of the config, in place of any from its upstream.
pub fn apply(cors: &Cors, request: &Request, response: &mut Response) {
    if !response.is_local() {
        let mut own = NameSet::default();
        own.insert_prefix(b"access-control-");
        response.head.headers.remove_all(&own);
    }
    let headers = &mut response.head.headers;
    if !cors.allows_any_origin() && !headers.has_token(Header::Vary, b"origin") {
        headers.append(Header::Vary, "Origin");
    }
    let Some(origin) = allowed_origin(cors, &request.head.headers) else { return };
    add(headers, b"Access-Control-Allow-Origin", origin);
    if cors.credentials {
        add(headers, b"Access-Control-Allow-Credentials", b"true");
    }
    let exposed = list(cors.expose_headers.iter().map(|name| name.written.as_bytes()));
    add(headers, b"Access-Control-Expose-Headers", &exposed);
}

fn is_preflight(request: &Request) -> bool {
    let headers = &request.head.headers;
    request.effective_method() == Method::OPTIONS
        && headers.contains(Header::Origin)
        && headers.contains(Name::new(REQUEST_METHOD))
}

/// Returns the value for `Access-Control-Allow-Origin`, or `None` if the origin is not allowed.
fn allowed_origin<'a>(cors: &Cors, request: &'a Headers) -> Option<&'a [u8]> {
    if cors.allows_any_origin() {
        return Some(b"*");
    }
    let origin = request.get(Header::Origin)?;
    cors.origins.iter().any(|allowed| allowed.matches(origin)).then_some(origin)
}

fn list<'a>(items: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    items.collect::<Vec<_>>().join(&b", "[..])
}

/// Adds a header, unless its value is empty.
fn add(headers: &mut Headers, name: &[u8], value: &[u8]) {
    headers.append_with(Name::new(name), |into| into.extend_from_slice(value));
}

const REQUEST_METHOD: &[u8] = b"Access-Control-Request-Method";

/// Safari keeps a preflight for no longer than this.
const DEFAULT_MAX_AGE_SECONDS: u64 = 600;
