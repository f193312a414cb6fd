//! `POST /drain` and `POST /restore`, which take upstreams out of service and put them back.

use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::{
    server::{snapshot::Snapshot, status::UpstreamStatus},
    session::pairs::{decode_query_value, split_query},
    upstream::UpstreamSelector,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DrainAction {
    Drain,
    Restore,
}

/// One upstream that a request selected, with its status after the change.
#[derive(Serialize, Deserialize)]
pub struct AffectedUpstream {
    pub pool: String,
    #[serde(flatten)]
    pub upstream: UpstreamStatus,
}

#[derive(Debug, thiserror::Error)]
pub enum DrainError {
    #[error(
        "expected a query such as ?upstream=192.0.2.7:8080&pool=web, in which `pool` may be left out"
    )]
    BadQuery,
    #[error("there is no pool with that name; `evenkeel status` lists them")]
    NoPool,
    #[error("no upstream has that address or host; `evenkeel status` lists them")]
    NoUpstream,
}

impl DrainError {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::BadQuery => StatusCode::BAD_REQUEST,
            Self::NoPool | Self::NoUpstream => StatusCode::NOT_FOUND,
        }
    }
}

/// Drains or restores the upstreams that `query` selects, and returns them.
pub fn apply(
    snapshot: &Snapshot,
    action: DrainAction,
    query: &str,
) -> Result<Vec<AffectedUpstream>, DrainError> {
    let DrainQuery { pool, upstream } = DrainQuery::parse(query)?;
    apply_to(snapshot, action, pool.as_deref(), &upstream)
}

/// Drains or restores `upstream` in `pool`, or in every pool, and returns what it has selected.
pub fn apply_to(
    snapshot: &Snapshot,
    action: DrainAction,
    pool: Option<&str>,
    upstream: &str,
) -> Result<Vec<AffectedUpstream>, DrainError> {
    let mut pools = snapshot
        .pools
        .values()
        .filter(|candidate| pool.is_none_or(|name| candidate.name().as_str() == name))
        .peekable();
    if pools.peek().is_none() {
        return Err(DrainError::NoPool);
    }

    let selector = UpstreamSelector::new(upstream.trim());
    let mut affected = Vec::new();
    for pool in pools {
        match action {
            DrainAction::Drain => pool.drain(&selector),
            DrainAction::Restore => pool.restore(&selector),
        }
        let unresolved = pool.selected_unresolved(&selector);
        let upstreams = pool
            .selected(&selector)
            .map(|member| UpstreamStatus::of(pool, member))
            .chain(unresolved.map(|(entry, reason)| UpstreamStatus::unresolved(entry, reason)));
        affected.extend(
            upstreams.map(|upstream| AffectedUpstream { pool: pool.name().to_string(), upstream }),
        );
    }
    if affected.is_empty() { Err(DrainError::NoUpstream) } else { Ok(affected) }
}

/// The decoded parameters of a request.
pub struct DrainQuery {
    /// `None` selects every pool.
    pub pool: Option<String>,
    pub upstream: String,
}

impl DrainQuery {
    /// Rejects unknown and repeated parameters, so that a mistyped `pool` cannot drain the upstream
    /// in every pool.
    pub fn parse(query: &str) -> Result<Self, DrainError> {
        let mut pool = None;
        let mut upstream = None;
        for pair in split_query(query.as_bytes()) {
            let slot = match pair.name() {
                b"pool" if pool.is_none() => &mut pool,
                b"upstream" if upstream.is_none() => &mut upstream,
                _ => return Err(DrainError::BadQuery),
            };
            let value = pair.value().ok_or(DrainError::BadQuery)?;
            *slot = Some(decode_query_value(value));
        }
        let upstream = upstream.ok_or(DrainError::BadQuery)?;
        Ok(Self { pool, upstream })
    }
}
