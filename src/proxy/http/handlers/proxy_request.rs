//! Makes the request to the upstream from the client's request and the route's plan. No I/O.

use std::{borrow::Cow, rc::Rc};

use http::{Method, StatusCode, Version};

use super::cgi_request::Script;
use crate::{
    config::{DotSegments, OrFalse, PathMatch},
    proxy::http::{
        body::RequestBody,
        context::{CONDITIONS, RequestContext},
        error::Failure,
        feedback::EarlyHints,
        upstream::UpstreamRequest,
        websocket,
    },
    router::{HeaderPlan, HeaderValue, Proxy, RequestPlan, ResponsePlan, path},
    session::encode_path,
    wire::{
        http::{Field, Header, Headers, Kinds, ListedNames, OwnedName},
        ip,
    },
};

/// How a request to an upstream differs from what the route's plan makes of the client's.
#[derive(Clone, Default)]
pub struct Changes {
    pub method: Option<Method>,
    pub target: Option<Vec<u8>>,
    /// These take the place of the client's conditional and range headers.
    pub conditions: Option<Headers>,
    pub script: Option<Rc<Script>>,
}

#[expect(clippy::inline_always, reason = "the large result is then built in place")]
#[inline(always)]
pub fn build<'a>(
    context: &'a RequestContext<'_>,
    settings: &'a Proxy,
    body: RequestBody,
    changes: Option<&'a Changes>,
) -> Result<UpstreamRequest<'a>, Failure> {
    let (session, request, plan) = (context.session(), context.request(), &settings.request);
    let head = &request.head;
    let trusted_proxies = &context.listener.config.trusted_proxies;
    let peer = context.client.connection.client.ip();
    let headers = match (&plan.trusted_proxy_headers, trusted_proxies) {
        (Some(headers), Some(proxies)) if proxies.contains(peer) => headers,
        _ => &plan.headers,
    };
    if plan.has_header_rules {
        body.drop_trailers();
    }
    let named_in_connection = ListedNames::in_connection(&head.headers);
    let mut added = added_headers(context, headers, &named_in_connection);
    let conditions = changes.and_then(|changes| changes.conditions.as_ref());
    if let Some(conditions) = conditions {
        add_missing(conditions, &mut added);
    }
    // The client's conditions do not apply to an error page.
    let keeps_conditions =
        conditions.is_none() && (context.allows_conditional_headers() || request.is_subrequest);
    let method = plan.method.as_ref().or(changes.and_then(|changes| changes.method.as_ref()));
    let is_buffered = plan.buffer_body.is_some() || body.is_whole();
    Ok(UpstreamRequest {
        method: method.unwrap_or(request.effective_method()),
        target: target(context, plan, changes)?,
        client_headers: &head.headers,
        dropped: &headers.dropped,
        also_dropped: if keeps_conditions { Kinds::NONE } else { CONDITIONS },
        added,
        named_in_connection,
        upgrade: upgrade(context, plan),
        accepts_trailers: plan.passes_te && head.headers.has_token(Header::Te, b"trailers"),
        expects_continue: !is_buffered && head.expects_continue(),
        closes_connection: plan.close_if.as_ref().is_some_and(|condition| session.holds(condition)),
        max_response_head_size: settings.response.max_head_size,
        early_hints: early_hints(context, &settings.response),
        body,
        cgi: None,
    })
}

/// Returns where the upstream's early hints go, or `None` if the client is not to get them.
#[inline]
fn early_hints<'a>(
    context: &'a RequestContext<'_>,
    plan: &'a ResponsePlan,
) -> Option<EarlyHints<'a>> {
    let version = context.request().head.version;
    let is_wanted = match &plan.early_hints {
        // Many HTTP/1.1 clients take any status but 100 for the final one.
        None => version >= Version::HTTP_2,
        Some(OrFalse(None)) => false,
        Some(OrFalse(Some(condition))) => {
            version >= Version::HTTP_11 && context.session().holds(condition)
        }
    };
    if is_wanted {
        Some(EarlyHints { feedback: context.feedback?, dropped: &plan.dropped })
    } else {
        None
    }
}

fn add_missing(headers: &Headers, added: &mut Headers) {
    for header in headers.iter() {
        if !added.contains(header) {
            added.extend([header]);
        }
    }
}

fn added_headers(
    context: &RequestContext<'_>,
    plan: &HeaderPlan,
    named_in_connection: &ListedNames,
) -> Headers {
    let session = context.session();
    let client_headers = &session.request().head.headers;
    let end_to_end = |name: &'_ OwnedName| {
        let is_kept = |field: &Field<'_>| field.is(name) && !named_in_connection.contains(*field);
        client_headers.iter().filter(is_kept).map(Field::value).collect::<Vec<_>>()
    };
    let scheme: &[u8] = if session.connection.tls.is_some() { b"https" } else { b"http" };
    let mut added = Headers::with_capacity(plan.added.len(), USUAL_LINE_SIZE * plan.added.len());
    for (name, value) in &plan.added {
        added.append_with(name, |into| match value {
            HeaderValue::Template(template) => session.render_header(template, into),
            HeaderValue::ClientHost => {
                into.extend_from_slice(client_headers.get(Header::Host).unwrap_or_default())
            }
            HeaderValue::ClientIp => ip::write(session.connection.client.ip().to_canonical(), into),
            HeaderValue::ForwardedChain => {
                for hops in end_to_end(name).into_iter().filter(|hops| !hops.is_empty()) {
                    into.extend_from_slice(hops);
                    into.extend_from_slice(b", ");
                }
                // The chain names the real client already, so this is the proxy's own address.
                ip::write(context.client.connection.client.ip().to_canonical(), into);
            }
            HeaderValue::SchemeIfAbsent if !end_to_end(name).is_empty() => {}
            HeaderValue::Scheme | HeaderValue::SchemeIfAbsent => into.extend_from_slice(scheme),
        });
    }
    added
}

/// Returns the protocols that the client asks to upgrade to, as far as the route permits them.
fn upgrade(context: &RequestContext<'_>, plan: &RequestPlan) -> Option<Vec<u8>> {
    let (session, request) = (context.session(), context.request());
    let headers = &request.head.headers;
    if !headers.contains(Header::Upgrade)
        || !headers.has_token(Header::Connection, b"upgrade")
        || !(request.head.version == Version::HTTP_11 || websocket::is_translated(&request.head))
        || request.is_subrequest
    {
        return None;
    }
    let mut replaced = Headers::default();
    if let Some(upgrade) = &plan.upgrade
        && upgrade.r#if.as_ref().is_none_or(|condition| session.holds(condition))
    {
        replaced.append_with(Header::Upgrade, |into| session.render_header(&upgrade.to, into));
    }
    let asked = if plan.upgrade.is_some() { &replaced } else { headers }.tokens(Header::Upgrade);
    let permitted: Vec<_> = asked.filter(|protocol| plan.permits_upgrade(protocol)).collect();
    (!permitted.is_empty()).then(|| permitted.join(&b", "[..]))
}

/// Returns the client's own target byte for byte, unless a rule has changed it.
#[inline]
pub fn target<'a>(
    context: &'a RequestContext<'_>,
    plan: &RequestPlan,
    changes: Option<&'a Changes>,
) -> Result<Cow<'a, [u8]>, Failure> {
    if let Some(target) = changes.and_then(|changes| changes.target.as_deref()) {
        return Ok(target.into());
    }
    let head = &context.request().head;
    let Some(changed) = changed_target(context, plan) else { return Ok(head.target().into()) };
    // The client's own path has been checked. A rewritten path must not have dot segments either.
    let path = changed.split(|&byte| byte == b'?').next().unwrap_or_default();
    path::decode(path.strip_suffix(head.path()).unwrap_or(path), DotSegments::Refuse)
        .ok_or(Failure::BAD_REQUEST)?;
    if changed.len() > context.listener.config.max_header_size().max(MAX_CHANGED_TARGET) {
        return Err(Failure::Status(StatusCode::URI_TOO_LONG));
    }
    let mut target = Vec::with_capacity(changed.len() + 1);
    if !changed.starts_with(b"/") {
        target.push(b'/');
    }
    // The query of an `X-Accel-Redirect` may have bytes that would end the request line.
    for byte in changed {
        match byte {
            ..=b' ' | 0x7f => target.extend(percent_encoding::percent_encode_byte(byte).bytes()),
            _ => target.push(byte),
        }
    }
    Ok(target.into())
}

fn changed_target(context: &RequestContext<'_>, plan: &RequestPlan) -> Option<Vec<u8>> {
    let (session, request) = (context.session(), context.request());
    if let Some(target) = plan.target.as_ref().map(|target| session.url(target))
        && !target.is_empty()
    {
        return Some(target);
    }
    let replaced = match &plan.replace_prefix {
        Some(prefix) if context.path_matches_route => replace_prefix(context, session.url(prefix)),
        _ => None,
    };
    let mut target =
        replaced.or_else(|| request.is_rewritten.then(|| encode_path(request.path())))?;
    if !request.query().is_empty() {
        target.push(b'?');
        target.extend_from_slice(request.query());
    }
    Some(target)
}

/// Returns the path with `start` in place of what the route has matched.
fn replace_prefix(context: &RequestContext<'_>, mut start: Vec<u8>) -> Option<Vec<u8>> {
    let request = context.request();
    let rest_after = |prefix: &[u8]| request.path().get(prefix.len()..).map(encode_path);
    let rest = match &context.route.path_match {
        PathMatch::Regex(_) => return None,
        PathMatch::Exact(prefix) | PathMatch::Prefix(prefix) => rest_after(prefix)?,
        PathMatch::SegmentPrefix(prefix) => {
            let as_sent = path::strip_raw_prefix(request.head.path(), prefix).filter(|rest| {
                !request.is_rewritten && path::decode(rest, DotSegments::Refuse).is_some()
            });
            let rest = as_sent.map(Vec::from).or_else(|| rest_after(prefix))?;
            start.pop_if(|&mut last| last == b'/' && !rest.is_empty());
            rest
        }
    };
    start.extend(rest);
    Some(start)
}

/// Enough for a forwarding header with an IPv6 address.
const USUAL_LINE_SIZE: usize = 64;

/// Rules may make a target this long even if `max_header_size` is smaller. Few servers take more.
const MAX_CHANGED_TARGET: usize = 64 << 10;
