//! `POST /purge`, which removes responses from a cache.

use http::StatusCode;
use percent_encoding::percent_decode;
use serde::Serialize;

use crate::{cache::Purge, server::snapshot::Snapshot, session::pairs::split_query};

#[derive(Serialize)]
pub struct Purged {
    /// How many responses were removed.
    purged: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum PurgeError {
    #[error(
        "expected a query such as ?cache=pages&key=KEY, with `prefix=START` or `all` in place of `key` for more than one key"
    )]
    BadQuery,
    #[error("there is no cache with that name")]
    NoCache,
}

impl PurgeError {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::BadQuery => StatusCode::BAD_REQUEST,
            Self::NoCache => StatusCode::NOT_FOUND,
        }
    }
}

/// Removes the responses that `query` selects. This may read many files.
pub fn apply(snapshot: &Snapshot, query: &str) -> Result<Purged, PurgeError> {
    let (name, purge) = parse_query(query)?;
    let cache = snapshot.caches.get(&name).ok_or(PurgeError::NoCache)?;
    Ok(Purged { purged: cache.purge(&purge) })
}

/// Returns the name of the cache, and what is to be removed from it.
///
/// An unknown or repeated parameter is an error, so that a typing mistake cannot widen a purge.
pub fn parse_query(query: &str) -> Result<(Vec<u8>, Purge), PurgeError> {
    let mut name = None;
    let mut purge = None;
    for pair in split_query(query.as_bytes()) {
        // A `+` is left alone, since it is far more common in a key than a space is.
        let value = pair.value().map(|value| percent_decode(value).collect::<Vec<_>>());
        match (pair.name(), value.filter(|value| !value.is_empty()), &name, &purge) {
            (b"cache", Some(value), None, _) => name = Some(value),
            (b"key", Some(value), _, None) => purge = Some(Purge::Key(value)),
            (b"prefix", Some(value), _, None) => purge = Some(Purge::Prefix(value)),
            (b"all", None, _, None) => purge = Some(Purge::All),
            _ => return Err(PurgeError::BadQuery),
        }
    }
    name.zip(purge).ok_or(PurgeError::BadQuery)
}
