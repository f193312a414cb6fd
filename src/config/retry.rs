//! `[pool.NAME.retry]`: when a failed request is sent to another upstream.

use http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Bounded, Statuses, forms::is_default};

/// The retry policy of a pool, or of a route that overrides it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Retry {
    /// The maximum number of upstreams that may receive one [idempotent request](http.md#retries).
    /// With `1`, a request is sent again only if it was sent on a keep-alive connection that the
    /// upstream was just closing.
    ///
    /// Default: `3`.
    pub attempts: Option<Bounded<1, 32>>,
    /// The maximum number of upstreams that are tried, including those that cannot be reached. This
    /// also applies to tcp and udp.
    ///
    /// Default: `32`.
    pub tries: Option<Bounded<1, 32>>,
    /// The maximum number of retries, as a percentage of requests.
    ///
    /// Default: `20`.
    pub budget: Option<Bounded<0, 100>>,
    /// A request is also retried if the response has one of these statuses.
    ///
    /// Default: none.
    pub statuses: Option<Statuses>,
    /// Whether a request is retried when `response_timeout` expires.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub timeouts: bool,
    /// Whether another upstream is tried if one cannot be reached, or sends no valid response.
    ///
    /// Default: `true`.
    pub errors: Option<bool>,
    /// Whether requests that are not idempotent are retried too.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub any_method: bool,
}

impl Retry {
    /// Returns how many upstreams may receive a request, including the first.
    pub fn attempts(&self) -> u32 {
        self.attempts.map_or(3, Bounded::get)
    }

    /// Returns how many upstreams may be tried. A refused connection is cheap, but the limit keeps
    /// a dead pool with thousands of upstreams from costing thousands of connects per request.
    pub fn tries(&self) -> usize {
        self.tries.map_or(32, Bounded::get) as usize
    }

    pub fn retries_errors(&self) -> bool {
        self.errors != Some(false)
    }

    pub fn budget(&self) -> u32 {
        self.budget.map_or(20, Bounded::get)
    }

    pub fn retries_status(&self, status: StatusCode) -> bool {
        self.statuses.as_ref().is_some_and(|statuses| statuses.contains(status))
    }
}
