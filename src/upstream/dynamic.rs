//! Dynamic upstreams: a pool whose `address` is a template, like nginx's `proxy_pass` with
//! variables.
//!
//! Each request or connection evaluates the template. The value is resolved, checked against the
//! pool's `allow` and `allow_ports`, and turned into a small [`Pool`] of its own, which is cached.

use std::{
    net::SocketAddr,
    num::NonZeroUsize,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use hashlink::LruCache;
use tokio::{sync::oneshot, time::timeout};

use super::{
    Pool, PoolContext,
    discovery::{OnDemandResolver, ResolvedAddress},
    pool::keep_usable,
};
use crate::{
    config::{Endpoint, ListenSet, NonZeroDuration, Protocol, UpstreamAddress},
    runtime,
};

/// Why a value of a pool's `address` cannot be used. A client may have supplied the value, so the
/// messages quote only a valid host and port.
#[derive(Clone, Debug, thiserror::Error)]
pub enum BadAddress {
    #[error("the pool's `address` did not evaluate to a valid host and port")]
    Malformed,
    #[error(
        "the pool's `address` is outside its `allow` and `allow_ports`, or is the listener itself"
    )]
    Forbidden,
    #[error("the pool's `address` does not resolve: {0}")]
    Unresolved(String),
}

/// The resolver and the cache of a pool with `address`. All workers share them.
pub(super) struct DynamicUpstreams {
    resolver: OnDemandResolver,
    listeners: ListenSet,
    workers: NonZeroUsize,
    cache: Arc<Mutex<AddressCache>>,
}

/// The result for each recent value of `address`, with the time at which it expires.
type AddressCache = LruCache<UpstreamAddress, (Resolved, Instant)>;

type Resolved = Result<Arc<Pool>, BadAddress>;

impl DynamicUpstreams {
    /// Keeps the cache of the `previous` generation if nothing that its entries depend on changed.
    pub(super) fn new(
        pool: &Pool,
        listeners: &ListenSet,
        previous: Option<&Pool>,
        context: PoolContext<'_>,
    ) -> Self {
        let cache = if let Some(previous) = previous
            && previous.config == pool.config
            && previous.dialler == pool.dialler
            && let Some(dynamic) = &previous.dynamic
            && dynamic.listeners == *listeners
        {
            dynamic.cache.clone()
        } else {
            Arc::new(Mutex::new(LruCache::new(CACHE_CAPACITY)))
        };
        Self {
            resolver: context.resolver.on_demand(),
            listeners: listeners.clone(),
            workers: context.workers,
            cache,
        }
    }

    /// Returns the cached result for `address`, and whether the caller must refresh it.
    ///
    /// An expired entry is extended, so that only one request refreshes it while the others keep
    /// using the stale result.
    fn get_cached(&self, address: &UpstreamAddress, now: Instant) -> Option<(Resolved, bool)> {
        let mut cache = self.cache();
        let (resolved, expires) = cache.get_mut(address)?;
        let has_expired = *expires <= now;
        if has_expired {
            *expires = now + if resolved.is_ok() { REFRESH_TIMEOUT } else { NEGATIVE_TTL };
        }
        Some((resolved.clone(), has_expired))
    }

    fn cache(&self) -> MutexGuard<'_, AddressCache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Pool {
    /// Returns a pool of the upstreams that `address`, the evaluated template, resolves to. `local`
    /// is the address that the client connected to, which must not be among them.
    pub async fn resolve_dynamic(
        self: &Arc<Self>,
        address: &[u8],
        local: SocketAddr,
        connect_timeout: Duration,
    ) -> Result<Arc<Self>, BadAddress> {
        let dynamic = self.dynamic.as_ref().ok_or(BadAddress::Malformed)?;
        let address = self.parse_address(address).ok_or(BadAddress::Malformed)?;
        let pool = match dynamic.get_cached(&address, Instant::now()) {
            Some((resolved, false)) => resolved,
            Some((Ok(stale), true)) => self.refresh(address, stale).await,
            Some((Err(_), true)) | None => {
                let limit =
                    self.config.lookup_timeout.map_or(connect_timeout, NonZeroDuration::get);
                let (resolved, expires) = timeout(limit, self.look_up(dynamic, &address, None))
                    .await
                    .map_err(|_| BadAddress::Unresolved(format!("{address}: no answer in time")))?;
                dynamic.cache().insert(address, (resolved.clone(), expires));
                resolved
            }
        }?;
        let local = SocketAddr::new(local.ip().to_canonical(), local.port());
        if pool.find(local).is_some() && !self.config.may_loop {
            return Err(BadAddress::Forbidden);
        }
        Ok(pool)
    }

    /// Checks a value of `address` as far as that needs no lookup, for `evenkeel explain`.
    pub fn check_address(&self, address: &[u8]) -> Result<(), BadAddress> {
        match self.parse_address(address).ok_or(BadAddress::Malformed)? {
            UpstreamAddress::Host(..) => Ok(()),
            UpstreamAddress::Ip(address) if self.config.allows(address) => Ok(()),
            _ => Err(BadAddress::Forbidden),
        }
    }

    /// Resolves an expired name again in a background task. Returns the new result if it arrives
    /// within [`REFRESH_WAIT`], and `stale` otherwise.
    async fn refresh(self: &Arc<Self>, address: UpstreamAddress, stale: Arc<Self>) -> Resolved {
        let (sender, refreshed) = oneshot::channel();
        let pool = self.clone();
        let previous = stale.clone();
        runtime::spawn(async move {
            let Some(dynamic) = &pool.dynamic else { return };
            let lookup = pool.look_up(dynamic, &address, Some(previous));
            if let Ok((resolved, expires)) = timeout(REFRESH_TIMEOUT, lookup).await {
                dynamic.cache().insert(address, (resolved.clone(), expires));
                let _ = sender.send(resolved);
            }
        });
        match timeout(REFRESH_WAIT, refreshed).await {
            Ok(Ok(resolved)) => resolved,
            _ => Ok(stale),
        }
    }

    /// Resolves `address` without the cache, and returns the result with its expiry time. After a
    /// temporary DNS failure, the result is the `previous` pool if there is one.
    async fn look_up(
        &self,
        dynamic: &DynamicUpstreams,
        address: &UpstreamAddress,
        previous: Option<Arc<Self>>,
    ) -> (Resolved, Instant) {
        let (mut addresses, expires) = match address {
            UpstreamAddress::Host(name, port) => {
                match dynamic.resolver.resolve(name, *port, self.config.name_servers.clone()).await
                {
                    Ok((addresses, expires)) => match self.config.name_ttl {
                        Some(ttl) => (addresses, Instant::now() + ttl.get()),
                        None => (addresses, expires),
                    },
                    Err(error) => {
                        let resolved = match previous {
                            Some(previous) if !error.is_not_found() => Ok(previous),
                            _ => Err(BadAddress::Unresolved(format!("{address}: {error}"))),
                        };
                        return (resolved, Instant::now() + NEGATIVE_TTL);
                    }
                }
            }
            UpstreamAddress::Ip(address) => (
                vec![ResolvedAddress::literal(Endpoint::Ip(*address))],
                Instant::now() + LITERAL_TTL,
            ),
            UpstreamAddress::Srv(_) | UpstreamAddress::Unix(_) => {
                return (Err(BadAddress::Forbidden), Instant::now());
            }
        };
        addresses.retain(|resolved| resolved.address.ip().is_some_and(|to| self.config.allows(to)));
        addresses.truncate(MAX_ADDRESSES);
        let Ok(addresses) = keep_usable(addresses, &self.config, &dynamic.listeners) else {
            return (Err(BadAddress::Forbidden), expires);
        };
        let entry = address.clone().into();
        let pool = self.with_members(&entry, addresses, previous.as_deref(), dynamic.workers);
        (Ok(Arc::new(pool)), expires)
    }

    /// Parses a value of `address`. In an HTTP pool the port defaults to 80, or to 443 with TLS.
    fn parse_address(&self, address: &[u8]) -> Option<UpstreamAddress> {
        let text = str::from_utf8(address).ok()?;
        if let Ok(address) = text.to_owned().try_into() {
            return Some(address);
        }
        if self.protocol != Some(Protocol::Http) {
            return None;
        }
        let port = if self.dialler.tls.is_some() { 443 } else { 80 };
        format!("{text}:{port}").try_into().ok()
    }
}

/// The number of values that one pool caches. Clients may choose the values, so this bounds memory.
const CACHE_CAPACITY: usize = 1024;

/// The most addresses that are used for one name. This bounds the size of a cache entry.
const MAX_ADDRESSES: usize = 32;

/// How long a failed lookup is cached. It shields the name server from one query for each request,
/// and delays the recovery of a name by at most this long.
const NEGATIVE_TTL: Duration = Duration::from_secs(2);

/// An IP address needs no refresh, so any long time will do.
const LITERAL_TTL: Duration = Duration::from_hours(24);

/// How long the request that starts a refresh waits for it. A name that was last used long ago may
/// have moved, so this gives a working name server the time to answer.
const REFRESH_WAIT: Duration = Duration::from_millis(100);

/// The time limit of a background refresh, which allows for several name servers that time out. No
/// other refresh of the same name starts during it.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(30);
