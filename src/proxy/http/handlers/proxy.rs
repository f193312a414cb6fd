//! Passes a request to a pool, and turns the upstream's response into the client's.

use std::{sync::Arc, time::Duration};

use http::{Method, StatusCode};

use super::{
    cache,
    conditional::{self, ModifiedSince},
    error_page,
    fetch::Fetch,
    proxy_request::Changes,
    proxy_rewrite, ranges, slices,
};
use crate::{
    config::{BodyFile, BufferBody, DotSegments, UpstreamProtocol},
    net::pace::Pacer,
    observe::Severity,
    proxy::http::{
        body::{Body, RequestBody},
        context::{OldQuery, Outcome, RequestContext, Start, Stop},
        error::{Failure, TransferError},
        filters::limit_rate,
        response::Response,
    },
    router::{Proxy, ResponsePlan, path},
    runtime::pin_in_box,
    session::{ErrorEntry, ErrorKind},
    upstream::Pool,
    wire::http::{Header, Kinds, ListedNames},
};

pub async fn run(
    context: &mut RequestContext<'_>,
    settings: &Arc<Proxy>,
    changes: Option<&Changes>,
) -> Outcome {
    let pools = &context.listener.router.pools;
    let Some(pool) = settings.pool_selector.pick(pools, context.session()) else {
        let message = "answered 404: no route with a pool or another action matches the request";
        context.log_error(ErrorEntry::new(ErrorKind::NoRoute, &message));
        return Err(StatusCode::NOT_FOUND.into());
    };

    if let Some(buffering) = &settings.request.buffer_body
        && buffering.file.is_some()
    {
        Box::pin(write_body_file(context, buffering, settings.body_timeout)).await?;
    }
    let mut body =
        if settings.request.sends_body { context.body.clone() } else { RequestBody::default() };
    if !body.is_empty() || settings.request.body.is_some() {
        body = Box::pin(prepare_body(context, settings, pool, body)).await?;
    } else {
        record_body_length(context);
    }
    if let Some(feedback) = context.feedback {
        feedback.ignores_client_abort.set(settings.ignores_client_abort);
    }
    let fetch = Fetch { settings, pool, body, changes };
    let is_read = || matches!(*context.request().effective_method(), Method::GET | Method::HEAD);
    // The rarer ways are boxed to keep the future of a proxied request small.
    let result = match settings.slice {
        Some(size) if is_read() => Box::pin(slices::fetch(context, fetch, size)).await,
        _ if settings.cache.is_some() => pin_in_box(|| cache::fetch(context, fetch)).await,
        _ => fetch.send(context).await,
    };
    let mut response = match result {
        Ok(response) => response,
        Err(Failure::Explained) => return Err(Stop::Close),
        Err(failure) => {
            context.check_evaluation()?;
            log_failure(context, pool, &failure);
            return Err(failure.into());
        }
    };
    let plan = &settings.response;
    add_sticky_cookie(&mut response);
    read_limit_rate(context, plan, &response);
    if let Some(stop) = intercept(context, plan, &response) {
        context.transaction.upload = None;
        context.session().end_attempt();
        Box::pin(response.discard_body()).await;
        return Err(stop);
    }
    prepare_headers(context, plan, &mut response);
    if let Some(limit) = &plan.limit_upstream_rate
        && response.upstream.as_ref().is_some_and(|upstream| !upstream.is_buffered)
    {
        limit_rate::apply(Pacer::new(Some(limit), None, context.session()), &mut response);
    }
    if response.upstream.as_ref().is_some_and(|upstream| upstream.is_whole) {
        let follows_rfc = settings.cache.as_ref().is_some_and(|caching| caching.follows_rfc());
        let rule = if follows_rfc { ModifiedSince::Before } else { ModifiedSince::Exact };
        conditional::select(context, response, rule)
    } else if plan.forces_ranges
        && response.head.status == StatusCode::OK
        && context.allows_conditional_headers()
    {
        ranges::select(context, response)
    } else {
        Ok(response)
    }
}

/// Logs that the pool has given no response, unless the client is to blame.
#[cold]
fn log_failure(context: &RequestContext<'_>, pool: &Pool, failure: &Failure) {
    let message = format_args!("answered {}: {failure}", failure.status().as_u16());
    let entry = match failure {
        _ if failure.is_clients_fault() => return,
        Failure::Unreachable(why) => why.log_entry(pool, &message),
        // The attempt that fetched the slice has succeeded, and so has logged nothing.
        Failure::InvalidResponse(TransferError::WrongSlice) => {
            ErrorEntry::new(ErrorKind::NoUpstream, &message).pool(pool.name())
        }
        // nginx logs only the attempts.
        _ => ErrorEntry::new(ErrorKind::NoUpstream, &message)
            .pool(pool.name())
            .severity(Severity::MINOR_FAILURE),
    };
    context.session().log_unreachable(entry);
}

/// Returns whether the length of a body has to be stated before it. FastCGI can do without, if the
/// config chooses the parameters itself.
fn needs_length(pool: &Pool, settings: &Proxy) -> bool {
    match pool.config.protocol.unwrap_or_default() {
        UpstreamProtocol::Http1 | UpstreamProtocol::Http2 => false,
        UpstreamProtocol::Uwsgi | UpstreamProtocol::Scgi => true,
        UpstreamProtocol::Fastcgi => {
            settings.request.cgi.as_ref().is_none_or(|cgi| cgi.standard_params != Some(false))
        }
    }
}

/// Writes the body to the file in `$request_body_file`, whether or not the upstream gets the body.
async fn write_body_file(
    context: &mut RequestContext<'_>,
    buffering: &BufferBody,
    timeout: Duration,
) -> Result<(), Stop> {
    let (body, session) = (&context.body, context.session());
    let has_body =
        !body.is_empty() || context.request().head.headers.contains(Header::ContentLength);
    // A subrequest has the headers of its parent, but not the body.
    if !has_body
        || context.request().is_subrequest
        || session.body_file().is_some()
        || session.is_explained()
    {
        return Ok(());
    }
    if !body.is_replayable() {
        return Err(StatusCode::BAD_GATEWAY.into());
    }
    if let Some(mut path) = body.buffer(buffering, &context.listener.directory, timeout).await? {
        path.disable_cleanup(buffering.file == Some(BodyFile::Keep));
        session.set_body_file(path);
    }
    Ok(())
}

/// Returns the body that the upstream is to get, after buffering it if that is called for.
async fn prepare_body(
    context: &mut RequestContext<'_>,
    settings: &Proxy,
    pool: &Pool,
    body: RequestBody,
) -> Result<RequestBody, Stop> {
    // The run before an internal redirect may have used the body up.
    if !body.is_replayable() {
        return Err(StatusCode::BAD_GATEWAY.into());
    }
    let has_length = body.length().is_some();
    // A body that is replaced still has to be read.
    let must_buffer =
        (!has_length && needs_length(pool, settings)) || settings.request.body.is_some();
    let by_default = must_buffer.then(BufferBody::default);
    if let Some(buffering) = settings.request.buffer_body.as_ref().or(by_default.as_ref()) {
        if !body.is_whole() && !context.session().is_explained() {
            body.buffer(buffering, &context.listener.directory, settings.body_timeout).await?;
        }
        record_body_length(context);
        if context.session().needs().request_body && !body.is_empty() {
            context.request_mut().body = body.in_memory();
        }
    }
    let Some(template) = &settings.request.body else { return Ok(body) };
    let text = context.session().evaluate(template).bytes;
    Ok(RequestBody::new(Body::Bytes(text.into()), None))
}

/// Records the length of the client's body, if it is known by now. A request without a body has no
/// length, but an empty chunked body has the length 0.
fn record_body_length(context: &mut RequestContext<'_>) {
    let headers = &context.request().head.headers;
    if !context.body.is_empty() || headers.contains(Header::TransferEncoding) {
        context.request_mut().body_length = context.body.length();
    }
}

/// Adds the cookie that keeps the client on its upstream.
fn add_sticky_cookie(response: &mut Response) {
    if let Some(cookie) =
        response.upstream.as_mut().and_then(|upstream| upstream.sticky_cookie.take())
    {
        response.head.headers.append(Header::SetCookie, &*cookie);
    }
}

/// Applies `X-Accel-Limit-Rate`.
fn read_limit_rate(context: &mut RequestContext<'_>, plan: &ResponsePlan, response: &Response) {
    let headers = &response.head.headers;
    if let Some(rate) =
        headers.get(Header::XAccelLimitRate).filter(|_| plan.reads_limit_rate_header)
    {
        // `off` is no number, and so it lifts the limit, as 0 does.
        let rate = str::from_utf8(rate).ok().and_then(|text| text.parse().ok());
        context.limit_rate = Some(rate.unwrap_or(0));
    }
}

/// Returns what takes the place of the response, by `internal_redirect_header` or
/// `intercept_errors`.
fn intercept(
    context: &mut RequestContext<'_>,
    plan: &ResponsePlan,
    response: &Response,
) -> Option<Stop> {
    let (status, headers) = (response.head.status, &response.head.headers);
    if status.is_informational() {
        return None;
    }
    if let Some(target) = plan.internal_redirect_header.as_ref().and_then(|name| headers.get(name))
    {
        context.kept_headers = Some(Box::new(headers.select(KEPT_OVER_REDIRECT)));
        return Some(internal_redirect(context, target).map_or_else(Stop::from, Stop::Redirect));
    }
    let is_intercepted = plan.intercepts_errors
        && status.as_u16() >= 300
        && status != StatusCode::NOT_MODIFIED
        && error_page::find(context, status).is_some();
    is_intercepted
        .then(|| Stop::with_headers(status, headers.select(Kinds::of(&[Header::WwwAuthenticate]))))
}

fn internal_redirect(context: &mut RequestContext<'_>, target: &[u8]) -> Result<Start, Failure> {
    let name = str::from_utf8(target).ok().and_then(|target| target.strip_prefix('@'));
    if let Some(name) = name.and_then(|name| name.to_owned().try_into().ok()) {
        return Ok(Start::NamedRoute(name));
    }
    // The upstream may have put a client's text into the path.
    let path = target.split(|&byte| byte == b'?').next().unwrap_or_default();
    path::decode(path, DotSegments::Refuse).ok_or(Failure::Status(StatusCode::NOT_FOUND))?;
    context.change_method_to_get();
    context.set_target(target, OldQuery::Drop)?;
    Ok(Start::Top)
}

/// Drops the hop-by-hop headers and `hide_headers`, and rewrites locations and cookies.
fn prepare_headers(context: &RequestContext<'_>, plan: &ResponsePlan, response: &mut Response) {
    let headers = &mut response.head.headers;
    let protocols = response
        .head
        .status
        .is_informational()
        .then(|| headers.tokens(Header::Upgrade).collect::<Vec<_>>().join(&b", "[..]));
    let named = ListedNames::in_connection(headers);
    if !named.is_empty() {
        headers.remove_if(Kinds::ALL, |field| named.contains(field));
    }
    headers.remove_all(&plan.dropped);
    if let Some(protocols) = protocols {
        headers.append(Header::Upgrade, protocols);
        headers.append(Header::Connection, "Upgrade");
    }
    proxy_rewrite::apply(context, plan, headers);
}

/// The headers that nginx keeps from a response with `X-Accel-Redirect`.
const KEPT_OVER_REDIRECT: Kinds = {
    use Header::{AcceptRanges, CacheControl, ContentDisposition, ContentType, Expires, SetCookie};
    Kinds::of(&[AcceptRanges, CacheControl, ContentDisposition, ContentType, Expires, SetCookie])
};
