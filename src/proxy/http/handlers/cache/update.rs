//! Fetches a response for the cache, and decides between it and a stale one.

use std::sync::Arc;

use http::{Method, StatusCode};

use super::storing;
use crate::{
    cache::{
        Cache, Content, Entry, Key, Lock, Lookup, Metadata, UnixMillis,
        policy::{self, Freshness, RoundTrip},
    },
    config::{Caching, StaleCase},
    proxy::http::{
        body::{Body, FileBody},
        context::RequestContext,
        error::{Failure, TransferError},
        handlers::{conditional::opaque_tag, fetch::Fetch},
        response::{FromUpstream, Response},
    },
    runtime::Timer,
    session::CacheStatus,
    wire::http::{Field, Header, Headers, Kinds, ListedNames, NameSet, ResponseHead, with_date},
};

/// A request that a cache may answer.
pub struct CachedRequest<'a> {
    pub cache: &'a Arc<Cache>,
    pub caching: &'a Caching,
    pub fetch: Fetch<'a>,
    pub key: Key,
}

impl CachedRequest<'_> {
    pub async fn look_up(&self, context: &RequestContext<'_>) -> Lookup {
        self.cache.look_up(&self.key, |vary| self.variant(context, vary)).await
    }

    /// Returns the request's values for the headers that a response varies by. The RFC means those
    /// that the upstream gets, and nginx reads those of the client.
    fn variant(&self, context: &RequestContext<'_>, vary: &[u8]) -> Vec<u8> {
        let own = &context.request().head.headers;
        if vary.is_empty() || !self.caching.follows_rfc() {
            return policy::variant(vary, own);
        }
        policy::variant(vary, self.fetch.headers(context).as_ref().unwrap_or(own))
    }

    /// Returns a stored response.
    pub fn serve(
        &self,
        context: &mut RequestContext<'_>,
        entry: &Entry,
        status: CacheStatus,
        now: UnixMillis,
    ) -> Response {
        let mut head = Box::new(entry.metadata.head.clone());
        if self.caching.follows_rfc() {
            let age = now.seconds_since(entry.metadata.freshness.generated);
            head.headers.set(Header::Age, itoa::Buffer::new().format(age));
        }
        context.request_mut().cache_status = Some(status);
        if context.session().needs().upstream_headers {
            context.request_mut().upstream_headers = head.headers.clone();
        }
        let body = match &entry.content {
            Content::Memory(bytes) => Body::Bytes(bytes.clone()),
            Content::File(file, length) => Body::stream(FileBody::new(file.clone(), 0..*length)),
        };
        let upstream =
            FromUpstream { is_whole: true, is_buffered: true, ..FromUpstream::default() };
        Response { head, body, upstream: Some(upstream) }
    }

    /// Sends the request as it is, and stores the response if that is a whole one.
    pub async fn bypass(
        &self,
        context: &mut RequestContext<'_>,
        lookup: &Lookup,
    ) -> Result<Response, Failure> {
        let sent = UnixMillis::now();
        let mut response = self.fetch.send(context).await?;
        if context.request().effective_method() != Method::HEAD {
            self.store(context, lookup, &mut response, sent, None);
        }
        Ok(response)
    }

    pub fn may_update_later(&self, context: &RequestContext<'_>) -> bool {
        self.caching.updates_in_background()
            && matches!(*context.request().effective_method(), Method::GET)
            && !context.client.worker.cache_fetches.is_full()
    }

    /// Runs [`Self::update`] in the background.
    pub fn update_later(
        &self,
        context: &RequestContext<'_>,
        lookup: &Lookup,
        lock: Lock,
    ) -> Result<(), Failure> {
        let mut detached = self.fetch.detach(context)?;
        let (cache, key, lookup) = (self.cache.clone(), self.key.clone(), lookup.clone());
        context.client.worker.cache_fetches.spawn(async move {
            let timer = Timer::default();
            let (mut context, fetch) = detached.parts(&timer);
            context.request_mut().cache_status = Some(CacheStatus::Expired);
            let Some(caching) = &fetch.settings.cache else { return };
            let request = CachedRequest { cache: &cache, caching, fetch, key };
            // Dropping a body that is being stored leaves the rest to another task.
            let _ = request.update(&mut context, &lookup, Some(lock)).await;
        });
        Ok(())
    }

    /// Fetches the whole response, whatever the client's conditions and ranges are, and stores it.
    pub async fn update(
        &self,
        context: &mut RequestContext<'_>,
        lookup: &Lookup,
        lock: Option<Lock>,
    ) -> Result<Response, Failure> {
        let (caching, stale) = (self.caching, lookup.entry.as_deref());
        let mut changes = self.fetch.changes.cloned().unwrap_or_default();
        let conditions = changes.conditions.get_or_insert_default();
        let revalidated =
            stale.filter(|stale| caching.revalidates() && add_validators(stale, conditions));
        if context.request().effective_method() == Method::HEAD
            && caching.convert_head != Some(false)
        {
            changes.method = Some(Method::GET);
        }
        let sent = UnixMillis::now();
        let result = Fetch { changes: Some(&changes), ..self.fetch.clone() }.send(context).await;
        let now = UnixMillis::now();
        let may_serve_stale = |stale: &&Entry| match &result {
            Ok(response) => stale.metadata.freshness.may_serve_stale_for_status(
                response.head.status,
                caching,
                now,
            ),
            Err(failure) => stale_case(failure)
                .is_some_and(|case| stale.metadata.freshness.may_serve_stale(case, caching, now)),
        };
        if let Some(stale) = stale.filter(may_serve_stale) {
            return Ok(self.serve(context, stale, CacheStatus::Stale, now));
        }
        let mut response = result?;
        lock.as_ref().inspect(|lock| lock.note_response());
        if let Some(stale) =
            revalidated.filter(|_| response.head.status == StatusCode::NOT_MODIFIED)
        {
            if caching.follows_rfc() && has_other_etag(&stale.metadata.head, &response.head) {
                // The 304 confirms a version that we do not have (RFC 9111, section 4.3.4).
                drop(response);
                return Box::pin(self.refetch_unconditionally(context, lookup, lock)).await;
            }
            let round_trip = RoundTrip { sent, received: now };
            return Ok(self.refresh(context, lookup, stale, response, round_trip).await);
        }
        response.upstream.get_or_insert_default().is_whole = true;
        let is_stored = self.store(context, lookup, &mut response, sent, lock);
        // A response that may not be stored supersedes the stale one all the same.
        if !is_stored && stale.is_some() && !response.head.status.is_server_error() {
            self.cache.remove(lookup);
        }
        Ok(response)
    }

    /// Removes the stale response, and fetches a new one without conditions.
    async fn refetch_unconditionally(
        &self,
        context: &mut RequestContext<'_>,
        lookup: &Lookup,
        lock: Option<Lock>,
    ) -> Result<Response, Failure> {
        self.cache.remove(lookup);
        if !self.fetch.body.is_replayable() {
            return Err(Failure::Status(StatusCode::BAD_GATEWAY));
        }
        let mut miss = lookup.clone();
        miss.entry = None;
        self.update(context, &miss, lock).await
    }

    /// Serves the stale response with the headers of the 304 that has confirmed it (RFC 9111,
    /// section 4.3.4), and stores the result.
    async fn refresh(
        &self,
        context: &mut RequestContext<'_>,
        lookup: &Lookup,
        stale: &Entry,
        confirmation: Response,
        round_trip: RoundTrip,
    ) -> Response {
        let mut metadata = stale.metadata.clone();
        let mut new = self.stored_head(&confirmation.head).headers;
        new.remove_if(BODY_HEADERS, |_| true);
        let headers = &mut metadata.head.headers;
        headers.remove(Header::Age);
        let kept = headers.iter().filter(|&field| !new.contains(field));
        *headers = kept.chain(new.iter()).collect();

        // nginx reads the new lifetime from the 304, but goes on sending the old headers.
        let freshness = Freshness::of(&metadata.head, self.caching, round_trip);
        // With another `Vary`, the response is for other requests than it was stored for.
        let has_same_vary = policy::vary(&metadata.head.headers, self.caching) == metadata.vary;
        let forbids_storing = freshness.is_none() && self.caching.follows_rfc();
        if !has_same_vary || forbids_storing {
            self.cache.remove(lookup);
        }
        let is_stored = freshness.is_some() && has_same_vary && !self.is_excluded(context);
        metadata.freshness = freshness.unwrap_or(metadata.freshness);
        if !self.caching.follows_rfc() {
            metadata.head = stale.metadata.head.clone();
        }
        let entry = Arc::new(Entry { metadata, content: stale.content.clone() });
        if is_stored {
            self.cache.refresh(lookup, &entry).await;
        }
        let mut response =
            self.serve(context, &entry, CacheStatus::Revalidated, round_trip.received);
        let personal = confirmation.head.headers.iter().filter(|&field| self.is_unstorable(field));
        response.head.headers.extend(personal);
        response.upstream = confirmation.upstream.map(|upstream| FromUpstream {
            is_whole: true,
            is_buffered: true,
            ..upstream
        });
        response
    }

    /// Stores the response as it passes, if that is allowed. Returns whether it is.
    fn store(
        &self,
        context: &RequestContext<'_>,
        lookup: &Lookup,
        response: &mut Response,
        sent: UnixMillis,
        lock: Option<Lock>,
    ) -> bool {
        let (head, plan) = (&response.head, &self.fetch.settings.response);
        // A part is stored only if every request with this key asks for the same one.
        let sets_range = || {
            let added = &self.fetch.settings.request.headers.added;
            context.request().slice.is_some()
                || added.iter().any(|(name, _)| name.is(Header::Range))
        };
        let is_redirect =
            plan.internal_redirect_header.as_ref().is_some_and(|name| head.headers.contains(name));
        let is_stream = response
            .upstream
            .as_ref()
            .is_some_and(|upstream| upstream.wants_buffering == Some(false));
        if (head.status == StatusCode::PARTIAL_CONTENT && !sets_range())
            || is_redirect
            || is_stream
            || self.is_excluded(context)
        {
            return false;
        }
        let round_trip = RoundTrip { sent, received: UnixMillis::now() };
        let Some(freshness) = Freshness::of(head, self.caching, round_trip) else { return false };
        let vary = policy::vary(&head.headers, self.caching);
        let metadata = Metadata {
            key: self.key.clone(),
            variant: self.variant(context, &vary),
            vary,
            generation: 0,
            freshness,
            head: self.stored_head(head),
        };
        let Some(fill) = self.cache.fill(lookup, metadata, lock) else { return false };
        storing::attach(fill, context, response);
        true
    }

    /// Returns whether `no_store` applies. One that cannot be evaluated does.
    fn is_excluded(&self, context: &RequestContext<'_>) -> bool {
        let session = context.session();
        self.caching.no_store.as_ref().is_some_and(|condition| session.holds(condition))
            || session.evaluation_failed()
    }

    /// Returns a head without what is only for one connection, or for one client.
    fn stored_head(&self, head: &ResponseHead) -> ResponseHead {
        let mut head = head.clone();
        let headers = &mut head.headers;
        let named = ListedNames::in_connection(headers);
        headers.remove_if(Kinds::ALL, |field| named.contains(field) || self.is_unstorable(field));
        headers.remove_all(&NameSet::hop_by_hop_and(&[Header::Trailer]));
        if self.caching.follows_rfc() && !headers.contains(Header::Date) {
            with_date(std::time::Instant::now(), |date| headers.append(Header::Date, date));
        }
        head
    }

    /// Returns whether a header is only for the client whose request has fetched it, and is left
    /// out of the stored response (RFC 9111, section 3.1).
    fn is_unstorable(&self, field: Field<'_>) -> bool {
        if !self.caching.follows_rfc() {
            return false;
        }
        if field.is(Header::SetCookie) {
            return self.caching.ignore_headers.iter().any(|header| header.name == "set-cookie");
        }
        PROXY_AUTH_HEADERS.iter().any(|name| field.name().eq_ignore_ascii_case(name.as_bytes()))
    }
}

/// Makes a request conditional on a stale response. Returns `false` if that has no validator.
fn add_validators(stale: &Entry, conditions: &mut Headers) -> bool {
    let head = &stale.metadata.head;
    let mut has_validator = false;
    for (validator, condition) in
        [(Header::Etag, Header::IfNoneMatch), (Header::LastModified, Header::IfModifiedSince)]
    {
        if let Some(value) = head.headers.get(validator).filter(|_| head.status.is_success()) {
            conditions.append(condition, value);
            has_validator = true;
        }
    }
    has_validator
}

/// Returns whether both heads have an `ETag`, and these differ. An upstream that compresses makes
/// only the tag of its 200 weak, so `W/` is ignored.
fn has_other_etag(stored: &ResponseHead, new: &ResponseHead) -> bool {
    let tags = [stored, new].map(|head| head.headers.get(Header::Etag).map(opaque_tag));
    matches!(tags, [Some(stored), Some(new)] if stored != new)
}

fn stale_case(failure: &Failure) -> Option<StaleCase> {
    match failure {
        _ if failure.is_clients_fault() => None,
        _ if failure.status() == StatusCode::GATEWAY_TIMEOUT => Some(StaleCase::Timeout),
        Failure::InvalidResponse(TransferError::Http1(_) | TransferError::Fastcgi(_)) => {
            Some(StaleCase::InvalidResponse)
        }
        _ => Some(StaleCase::Error),
    }
}

const PROXY_AUTH_HEADERS: [&str; 3] =
    ["proxy-authenticate", "proxy-authentication-info", "proxy-authorization"];

/// A 304 cannot change these, because they describe the bytes that are stored.
const BODY_HEADERS: Kinds =
    Kinds::of(&[Header::ContentLength, Header::ContentEncoding, Header::ContentRange]);
