//! `[limit.NAME]` and `limits`: rate and concurrency limits that are counted by a key.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Bounded, LogLevel, Name, Status, Template, forms::FromShorthand, rate_limit::Rate};

/// One `[limit.NAME]` table, which is like a `limit_req_zone` or `limit_conn_zone` in nginx.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limit {
    /// A template for the key that traffic is counted by. Traffic whose key is empty is not
    /// limited.
    ///
    /// Default: the client's IPv4 address or IPv6 /64.
    pub key: Option<Template>,
    /// The maximum rate of requests, connections or flows for each key, such as `"10/s"` or
    /// `"30/m"`.
    pub rate: Option<Rate>,
    #[serde(rename = "*")]
    #[schemars(flatten)]
    pub params: LimitParams,
}

/// The settings of a limit that each use of it can override.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LimitParams {
    /// How many requests, connections or flows may arrive at once.
    ///
    /// Default: the number in `rate`.
    pub burst: Option<Bounded<1, 1_000_000>>,
    /// How many requests of a burst pass without delay. The rest are delayed to keep to `rate`.
    /// Datagrams are never delayed.
    ///
    /// Default: `burst`.
    pub delay_after: Option<Bounded<1, 1_000_000>>,
    /// The maximum number of requests, connections or flows in progress for each key.
    pub concurrent: Option<Bounded<1, 100_000_000>>,
    /// The status of the response to a request that exceeds the limit.
    ///
    /// Default: `429`.
    pub status: Option<Status>,
    /// With `true`, traffic that exceeds the limit is only logged.
    ///
    /// Default: `false`.
    pub dry_run: Option<bool>,
    /// The [level](logs.md#levels) at which a refusal is logged. A delay is logged one level lower.
    ///
    /// Default: `"warn"`, or `"error"` in nginx's format.
    pub log_level: Option<LogLevel>,
}

/// One entry of `limits`: the name of a limit, and the settings that it overrides.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LimitRef {
    /// The name of the limit.
    pub name: Name,
    /// Overrides the limit's `burst` here.
    ///
    /// Default: the limit's.
    pub burst: Option<Bounded<1, 1_000_000>>,
    /// Overrides the limit's `delay_after` here.
    ///
    /// Default: the limit's.
    pub delay_after: Option<Bounded<1, 1_000_000>>,
    /// Overrides the limit's `concurrent` here.
    ///
    /// Default: the limit's.
    pub concurrent: Option<Bounded<1, 100_000_000>>,
    /// Overrides the limit's `status` here.
    ///
    /// Default: the limit's.
    pub status: Option<Status>,
    /// Overrides the limit's `dry_run` here.
    ///
    /// Default: the limit's.
    pub dry_run: Option<bool>,
    /// Overrides the limit's `log_level` here.
    ///
    /// Default: the limit's.
    pub log_level: Option<LogLevel>,
}

impl LimitRef {
    /// Returns a use of the limit `name` that overrides nothing.
    pub fn new(name: Name) -> Self {
        Self {
            name,
            burst: None,
            delay_after: None,
            concurrent: None,
            status: None,
            dry_run: None,
            log_level: None,
        }
    }

    /// Returns the settings of `limit`, with this entry's overrides applied.
    pub fn params(&self, limit: &Limit) -> LimitParams {
        let defaults = limit.params;
        LimitParams {
            burst: self.burst.or(defaults.burst),
            delay_after: self.delay_after.or(defaults.delay_after),
            concurrent: self.concurrent.or(defaults.concurrent),
            status: self.status.or(defaults.status),
            dry_run: self.dry_run.or(defaults.dry_run),
            log_level: self.log_level.or(defaults.log_level),
        }
    }
}

impl FromShorthand for LimitRef {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self::new(text.try_into()?))
    }
}
