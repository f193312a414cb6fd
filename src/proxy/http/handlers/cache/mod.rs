//! `cache`: answers a request from a cache, or fetches its response and stores that.
//!
//! The cache holds responses as their upstream sent them. So `hide_headers`, `intercept_errors` and
//! the filters apply to a stored response just as they do to a new one.

mod key;
mod storing;
mod update;

use std::{sync::Arc, time::Instant};

use http::{Method, StatusCode};
use update::CachedRequest;

use super::{fetch::Fetch, ranges};
use crate::{
    cache::{Cache, Locking, Lookup, UnixMillis, policy::Directives},
    config::{Bounded, Caching, StaleCase},
    proxy::http::{context::RequestContext, error::Failure, response::Response},
    session::{CacheStatus, ErrorEntry, ErrorKind},
    wire::http::{Header, Kinds},
};

/// Returns the response from the route's cache if it has one, and else from the upstream.
pub async fn fetch(
    context: &mut RequestContext<'_>,
    fetch: Fetch<'_>,
) -> Result<Response, Failure> {
    let Some(caching) = &fetch.settings.cache else { return fetch.send(context).await };
    let Some(cache) = find_cache(context, caching)? else { return fetch.send(context).await };
    let method = context.request().effective_method().clone();
    if !caching.applies_to(&method) {
        return send_and_invalidate(context, &fetch, cache, caching).await;
    }
    let key = key::of(context, &fetch, caching)?;
    let request = CachedRequest { cache, caching, fetch, key };
    let response = respond(context, &request).await;
    if let Some(status) = context.request().cache_status {
        cache.count(status);
    }
    response
}

fn find_cache<'a>(
    context: &RequestContext<'a>,
    caching: &Caching,
) -> Result<Option<&'a Arc<Cache>>, Failure> {
    let name = context.session().text(&caching.name);
    match context.listener.caches.get(&*name) {
        None if !matches!(&*name, b"" | b"off") => {
            let message = "answered 500: the template in `cache` does not give the name of a cache";
            context.log_error(ErrorEntry::new(ErrorKind::Internal, &message));
            Err(Failure::INTERNAL)
        }
        cache => Ok(cache),
    }
}

/// Sends a request that is not cached. If it changes its resource, the stored response for that is
/// removed (RFC 9111, section 4.4).
async fn send_and_invalidate(
    context: &mut RequestContext<'_>,
    fetch: &Fetch<'_>,
    cache: &Cache,
    caching: &Caching,
) -> Result<Response, Failure> {
    let response = fetch.send(context).await?;
    let has_changed = !context.request().effective_method().is_safe()
        && (response.head.status.is_success() || response.head.status.is_redirection());
    if has_changed && caching.follows_rfc() {
        cache.invalidate(&key::of(context, fetch, caching)?);
    }
    Ok(response)
}

async fn respond(
    context: &mut RequestContext<'_>,
    request: &CachedRequest<'_>,
) -> Result<Response, Failure> {
    let CachedRequest { cache, caching, fetch, .. } = request;
    let request_directives = Directives::of_request(&context.request().head.headers, caching);
    if request_directives.no_store || !may_share_response(context, fetch, caching) {
        begin_bypass(context, &request_directives)?;
        return Box::pin(fetch.send(context)).await;
    }
    let mut lookup = request.look_up(context).await;
    if caching.bypass.as_ref().is_some_and(|condition| context.session().holds(condition)) {
        begin_bypass(context, &request_directives)?;
        return Box::pin(request.bypass(context, &lookup)).await;
    }
    let deadline = Instant::now() + caching.lock_timeout();
    let mut lock = None;
    for _ in 0..MAX_LOOKUPS {
        let now = UnixMillis::now();
        let freshness = lookup.entry.as_ref().map(|entry| entry.metadata.freshness);
        if let Some(entry) = &lookup.entry
            && entry.metadata.freshness.satisfies(&request_directives, now)
        {
            return Ok(request.serve(context, entry, CacheStatus::Hit, now));
        }
        let status = if freshness.is_some() { CacheStatus::Expired } else { CacheStatus::Miss };
        context.request_mut().cache_status = Some(status);
        if request_directives.only_if_cached {
            return Err(Failure::Status(StatusCode::GATEWAY_TIMEOUT));
        }
        if freshness.is_none() && !is_worth_storing(context, request, &lookup) {
            return Box::pin(fetch.send(context)).await;
        }
        let usable = lookup.entry.as_ref().filter(|entry| {
            let freshness = entry.metadata.freshness;
            freshness.is_young_enough(&request_directives, now)
                && freshness.may_serve_stale(StaleCase::Updating, caching, now)
        });
        match (cache.lock(&lookup, caching.lock_age()), usable) {
            (Locking::Acquired(lock), Some(stale)) if request.may_update_later(context) => {
                request.update_later(context, &lookup, lock)?;
                return Ok(request.serve(context, stale, CacheStatus::Stale, now));
            }
            (Locking::Acquired(acquired), _) => {
                lock = Some(acquired);
                break;
            }
            (Locking::Held(_), Some(stale)) => {
                return Ok(request.serve(context, stale, CacheStatus::Updating, now));
            }
            (Locking::Held(_), None) if caching.lock_timeout().is_zero() => break,
            // The one who holds the lock is still going to store the response.
            (Locking::Held(_), None) if Instant::now() >= deadline => {
                return Box::pin(fetch.send(context)).await;
            }
            (Locking::Held(waiter), None) => {
                let had_response = Box::pin(waiter.wait(deadline)).await;
                let earlier = std::mem::replace(&mut lookup, request.look_up(context).await);
                let is_fresh = (lookup.entry.as_ref()).is_some_and(|entry| {
                    entry.metadata.freshness.satisfies(&request_directives, UnixMillis::now())
                });
                // A response that cannot be shared is not worth queueing for.
                if had_response && !is_fresh && lookup.is_for_same_response(&earlier) {
                    break;
                }
            }
            (Locking::Outdated, _) => lookup = request.look_up(context).await,
        }
    }
    Box::pin(request.update(context, &lookup, lock)).await
}

/// Records that the request bypasses the cache. Fails if the client accepts only a stored response.
fn begin_bypass(context: &mut RequestContext<'_>, directives: &Directives) -> Result<(), Failure> {
    context.request_mut().cache_status = Some(CacheStatus::Bypass);
    if directives.only_if_cached {
        return Err(Failure::Status(StatusCode::GATEWAY_TIMEOUT));
    }
    Ok(())
}

/// Returns whether the request may get a stored response, and whether its own may be stored.
fn may_share_response(context: &RequestContext<'_>, fetch: &Fetch<'_>, caching: &Caching) -> bool {
    let request = context.request();
    // The default key does not include the body.
    let has_unkeyed_body = caching.key.is_none() && !fetch.body.is_empty();
    // Only the origin server may evaluate these (RFC 9111, section 4.3.2).
    let has_preconditions =
        request.head.headers.contains_any(Kinds::of(&[Header::IfMatch, Header::IfUnmodifiedSince]));
    if caching.follows_rfc()
        && (request.is_for_auth_or_mirror || has_unkeyed_body || has_preconditions)
    {
        return false;
    }
    if !caching.caches_authorized() && has_credentials(context, fetch) {
        return false;
    }
    !request.head.headers.contains(Header::Upgrade)
}

/// Returns whether the response may be meant for this client alone.
fn has_credentials(context: &RequestContext<'_>, fetch: &Fetch<'_>) -> bool {
    let tls = context.session().connection.tls.as_ref();
    let added = &fetch.settings.request.headers.added;
    context.request().head.headers.contains(Header::Authorization)
        || added.iter().any(|(name, _)| name.is(Header::Authorization))
        || context.has_passed_auth_request
        || tls.is_some_and(|tls| !tls.client_chain.is_empty())
}

/// Applies `min_uses` and `max_range_offset` to a request that has found nothing.
fn is_worth_storing(
    context: &RequestContext<'_>,
    request: &CachedRequest<'_>,
    lookup: &Lookup,
) -> bool {
    let caching = request.caching;
    let headers = &context.request().head.headers;
    let is_far_range = headers.contains(Header::Range)
        && context.request().slice.is_none()
        && context.request().effective_method() == Method::GET
        && ranges::first_offset(headers).unwrap_or(u64::MAX - 1) >= caching.max_range_offset();
    let min_uses = caching.min_uses.map_or(1, Bounded::get);
    !is_far_range && request.cache.is_used_enough(lookup, min_uses)
}

/// After this many misses, a request goes to the upstream without the lock.
const MAX_LOOKUPS: usize = 16;
