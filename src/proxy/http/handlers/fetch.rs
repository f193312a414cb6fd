//! Gets one response from a pool, as the upstream sends it.

use std::{borrow::Cow, sync::Arc};

use http::Method;

use super::{
    cgi_request,
    explain::explain_upstream_request,
    proxy_request::{self, Changes},
};
use crate::{
    config::{HashOn, Template, UpstreamProtocol, canonical_host},
    proxy::http::{
        body::RequestBody,
        context::RequestContext,
        error::Failure,
        response::{FromUpstream, Response, Tunnel},
        subrequest::Detached,
        upstream::{self, Connections, FinalResponse, Forward},
    },
    router::Proxy,
    runtime::Timer,
    session::{
        Session,
        pairs::{Matching, cookie_value, query_value},
    },
    upstream::{Failover, Pool, Unreachable},
    wire::http::{Header, Headers, encode::Case},
};

/// What is needed to send a request to a pool, besides the request itself.
#[derive(Clone)]
pub struct Fetch<'a> {
    pub settings: &'a Arc<Proxy>,
    pub pool: &'a Arc<Pool>,
    pub body: RequestBody,
    pub changes: Option<&'a Changes>,
}

/// A [`Fetch`] with a copy of its request, which can be sent as a GET after the original has ended.
pub struct DetachedFetch {
    request: Detached,
    settings: Arc<Proxy>,
    pool: Arc<Pool>,
    changes: Changes,
}

impl Fetch<'_> {
    /// Returns the target that the upstream gets.
    pub fn target<'c>(&'c self, context: &'c RequestContext<'_>) -> Result<Cow<'c, [u8]>, Failure> {
        proxy_request::target(context, &self.settings.request, self.changes)
    }

    /// Returns the headers that the upstream gets.
    pub fn headers(&self, context: &RequestContext<'_>) -> Option<Headers> {
        let request =
            proxy_request::build(context, self.settings, RequestBody::default(), self.changes);
        Some(request.ok()?.fields().collect())
    }

    pub fn detach(&self, context: &RequestContext<'_>) -> Result<DetachedFetch, Failure> {
        let mut request = context.detach();
        request.transaction.session.request_mut().slice.clone_from(&context.request().slice);
        let mut changes = self.changes.cloned().unwrap_or_default();
        changes.target = Some(self.target(context)?.into_owned());
        Ok(DetachedFetch {
            request,
            settings: self.settings.clone(),
            pool: self.pool.clone(),
            changes,
        })
    }

    pub async fn send(&self, context: &mut RequestContext<'_>) -> Result<Response, Failure> {
        let Self { settings, pool, changes, .. } = *self;
        let (client, session) = (context.client, context.session());
        let mut request = proxy_request::build(context, settings, self.body.clone(), changes)?;
        request.closes_connection |= pool.config.keep_alive().is_none();
        if session.is_explained() {
            let script = changes.and_then(|changes| changes.script.as_deref());
            explain_upstream_request(context, settings, pool, &request, script)?;
            return Err(Failure::Explained);
        }
        if let Some(protocol) = pool.config.protocol {
            // FastCGI cannot hand its connection over to another protocol.
            request.upgrade.take_if(|_| protocol == UpstreamProtocol::Fastcgi);
            let script = changes.and_then(|changes| changes.script.as_deref());
            request.cgi =
                cgi_request::build(context, &settings.request, protocol, &request, script)?;
        }
        let dynamic = match &pool.config.address {
            Some(address) => Some(Box::pin(resolve(pool, address, session, settings)).await?),
            None => None,
        };
        let pool = dynamic.as_ref().unwrap_or(pool);
        let hash_key =
            pool.hash_key(session.connection.client, |hash_on| hash_key(session, hash_on));
        if session.evaluation_failed() {
            return Err(Failure::INTERNAL);
        }
        let connections = Connections {
            shared: &client.worker.upstream_connections,
            private: &client.private_upstream_connections,
        };
        let logged_in_member =
            connections.private.get().and_then(|kept| kept.logged_in_member(pool));
        let affinity = match logged_in_member {
            Some(member) => pool.affinity_to(member),
            None => pool.sticky_affinity(session),
        };
        let addresses = client.addresses();
        let port = client.connection.local.port();
        let mut failover = Failover::new(pool, &addresses, port, hash_key, settings.retry(pool))
            .with_affinity(affinity);
        let case = Case::preserved_if(context.listener.config.preserves_header_case());
        let forward = Forward {
            request: &request,
            session,
            settings,
            pool,
            connections,
            case,
            timer: context.timer,
        };
        let FinalResponse { response, member, active_guard, holds_login } =
            forward.run(&mut failover).await?;

        let mut head = response.head;
        let mut from_upstream = FromUpstream {
            read_timeout: settings.read_timeout,
            wants_buffering: wants_buffering(&head.headers),
            holds_login,
            ..FromUpstream::default()
        };
        let body = if let Some(channel) = response.upgraded {
            let idle_timeout = settings.tunnel_timeout;
            let tunnel = Tunnel { upstream: *channel, idle_timeout, _active_guard: active_guard };
            from_upstream.tunnel = Some(Box::new(tunnel));
            response.body
        } else {
            upstream::with_accounting(response.body, active_guard, session, &request.body)
        };
        let lacks_body =
            request.method == Method::HEAD && session.request().head.method != Method::HEAD;
        if session.needs().upstream_headers {
            context.request_mut().upstream_headers = head.headers.clone();
        }
        if lacks_body {
            head.headers.set_content_length(0);
        }
        from_upstream.sticky_cookie = pool.stick_to(member, context.session());
        context.transaction.upload = response.upload;
        Ok(Response { head, body, upstream: Some(from_upstream) })
    }
}

impl DetachedFetch {
    pub fn parts<'a>(&'a mut self, timer: &'a Timer) -> (RequestContext<'a>, Fetch<'a>) {
        let Self { request, settings, pool, changes } = self;
        let fetch = Fetch { settings, pool, body: RequestBody::default(), changes: Some(changes) };
        (request.context(timer), fetch)
    }
}

/// Returns the pool for the address that a template names.
async fn resolve(
    pool: &Arc<Pool>,
    address: &Template,
    session: &Session,
    settings: &Proxy,
) -> Result<Arc<Pool>, Unreachable> {
    let address = session.evaluate(address).bytes;
    Ok(pool.resolve_dynamic(&address, session.connection.local, settings.connect_timeout).await?)
}

/// Returns the part of the request that the pool hashes, as the client sent it.
fn hash_key<'a>(session: &'a Session, hash_on: &HashOn) -> Option<Cow<'a, [u8]>> {
    let head = &session.request().head;
    let key = match hash_on {
        HashOn::Client => None,
        HashOn::Template(key) => return Some(session.evaluate(key).bytes.into()),
        HashOn::Host => return Some(canonical_host(session.request().host())),
        HashOn::Path => Some(head.path()),
        HashOn::Target => Some(head.target()),
        HashOn::Header(name) => head.headers.get(name),
        HashOn::Cookie(name) => cookie_value(&head.headers, name.as_str(), Matching::Exact),
        HashOn::Query(name) => query_value(head.query()?, name, Matching::Exact),
    };
    key.map(Cow::Borrowed)
}

fn wants_buffering(headers: &Headers) -> Option<bool> {
    match headers.get(Header::XAccelBuffering)? {
        value if value.eq_ignore_ascii_case(b"yes") => Some(true),
        value if value.eq_ignore_ascii_case(b"no") => Some(false),
        _ => None,
    }
}
