//! `cache`: which responses of a route are cached, and for how long.

use std::time::Duration;

use http::{Method, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CasedHeaderName, Condition, MethodName};
use crate::config::{
    Bounded, ConfigDuration, Size, Statuses, Template,
    forms::{FromShorthand, OneOrMany, Shorthand, is_default},
};

/// The settings of a route for using a cache.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Caching {
    /// The name of a [`[cache.NAME]`](#cachename) table. It may be a template, which turns caching
    /// off when it is empty or `off`.
    pub name: Template,
    /// The rules that decide what is cached: `"rfc9111"` or [`"nginx"`](caching.md#nginxs-policy).
    /// It also selects the defaults of `lock`, `revalidate`, `background_update`, `authorized` and
    /// `max_range_offset`.
    ///
    /// Default: `"rfc9111"`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub policy: CachePolicy,
    /// A template for the cache key. Requests with the same key share a cached response.
    ///
    /// Default: the URL, separately for each pool.
    pub key: Option<Template>,
    /// How long a response is fresh if its own headers do not say. It takes a time, a table such as
    /// `{ statuses = 404, time = "1m" }`, or a list in which the first match applies.
    ///
    /// Default: none, so that such a response is not cached.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ttl: OneOrMany<Shorthand<Ttl>>,
    /// The methods that are cached besides GET and HEAD. To cache them, you must also set `key`.
    ///
    /// Default: none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub methods: OneOrMany<MethodName>,
    /// If this [condition](#conditions) is true, the request goes to the upstream. Its response may
    /// still be stored.
    ///
    /// Default: never.
    pub bypass: Option<Condition>,
    /// If this condition is true, the response is not stored.
    ///
    /// Default: never.
    pub no_store: Option<Condition>,
    /// Whether the cache serves and stores responses for requests with an `Authorization` header, a
    /// client certificate, or an `auth_request`.
    ///
    /// Default: `false`.
    pub authorized: Option<bool>,
    /// The response headers that the cache disregards: `"Cache-Control"`, `"Expires"`,
    /// `"Set-Cookie"`, `"Vary"` or `"X-Accel-Expires"`.
    ///
    /// Default: none.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ignore_headers: OneOrMany<CasedHeaderName>,
    /// When a stale response is served: on `"error"`, `"timeout"` or `"invalid-response"`, or while
    /// it is `"updating"`.
    ///
    /// Default: only if the response itself allows it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub use_stale: OneOrMany<StaleCase>,
    /// A stale response is also served in place of a response with one of these statuses.
    ///
    /// Default: none.
    pub use_stale_statuses: Option<Statuses>,
    /// Whether a stale response is served while it is updated in the background.
    ///
    /// Default: `true`.
    pub background_update: Option<bool>,
    /// Whether a stale response is updated by a conditional request.
    ///
    /// Default: `true`.
    pub revalidate: Option<bool>,
    /// Whether requests wait for a response that another request is already fetching (request
    /// coalescing), like `proxy_cache_lock` in nginx.
    ///
    /// Default: `true`.
    pub lock: Option<bool>,
    /// With `lock`, how long a request waits for another request's fetch before it goes to the
    /// upstream itself.
    ///
    /// Default: `"5s"`.
    pub lock_timeout: Option<ConfigDuration>,
    /// With `lock`, if a fetch has taken this long, one of the waiting requests starts another
    /// fetch.
    ///
    /// Default: `"5s"`.
    pub lock_age: Option<ConfigDuration>,
    /// How many requests for a key there must be before its response is stored.
    ///
    /// Default: `1`.
    pub min_uses: Option<Bounded<1, 1_000_000>>,
    /// Whether a HEAD request is sent as GET, so that the cached response can serve both methods.
    ///
    /// Default: `true`.
    pub convert_head: Option<bool>,
    /// Decides how a range request for an uncached response is handled. If the range starts at or
    /// beyond this offset, the request goes to the upstream unchanged. Otherwise, evenkeel fetches
    /// and stores the whole response, and serves the range from it.
    ///
    /// Default: `"1MiB"`.
    pub max_range_offset: Option<Size<0, { 1 << 50 }>>,
}

/// The rules that decide what is cached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum CachePolicy {
    #[default]
    Rfc9111,
    Nginx,
}

/// A reason to serve a stale response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StaleCase {
    Error,
    Timeout,
    InvalidResponse,
    Updating,
}

/// One entry of `ttl`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ttl {
    /// The response statuses that this entry applies to.
    ///
    /// Default: `[200, 301, 302]`.
    pub statuses: Option<Statuses>,
    /// How long a response with one of these statuses is fresh.
    pub time: ConfigDuration,
}

impl Caching {
    /// The headers that `ignore_headers` can list.
    pub const IGNORABLE: [&str; 5] =
        ["cache-control", "expires", "set-cookie", "vary", "x-accel-expires"];

    pub fn follows_rfc(&self) -> bool {
        self.policy == CachePolicy::Rfc9111
    }

    pub fn applies_to(&self, method: &Method) -> bool {
        matches!(*method, Method::GET | Method::HEAD)
            || self.methods.iter().any(|listed| listed.0 == method)
    }

    /// Returns how long a response with this status is fresh, if its headers do not say.
    pub fn ttl(&self, status: StatusCode) -> Option<Duration> {
        let applies = |ttl: &&Shorthand<Ttl>| match &ttl.statuses {
            Some(statuses) => statuses.contains(status),
            None => matches!(status.as_u16(), 200 | 301 | 302),
        };
        self.ttl.iter().find(applies).map(|ttl| ttl.time.0)
    }

    pub fn caches_authorized(&self) -> bool {
        self.authorized.unwrap_or(!self.follows_rfc())
    }

    pub fn updates_in_background(&self) -> bool {
        self.background_update.unwrap_or(self.follows_rfc())
    }

    pub fn revalidates(&self) -> bool {
        self.revalidate.unwrap_or(self.follows_rfc())
    }

    /// Returns how long a request waits for another's fetch. It is zero without `lock`.
    pub fn lock_timeout(&self) -> Duration {
        if self.lock.unwrap_or(self.follows_rfc()) {
            self.lock_timeout.map_or(Duration::from_secs(5), |time| time.0)
        } else {
            Duration::ZERO
        }
    }

    pub fn lock_age(&self) -> Duration {
        self.lock_age.map_or(Duration::from_secs(5), |time| time.0)
    }

    pub fn max_range_offset(&self) -> u64 {
        let default = if self.follows_rfc() { 1 << 20 } else { u64::MAX };
        self.max_range_offset.map_or(default, |size| size.0)
    }
}

impl FromShorthand for Caching {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self { name: Template::parse(text.trim())?, ..Self::default() })
    }
}

impl FromShorthand for Ttl {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self { statuses: None, time: text.try_into()? })
    }
}
