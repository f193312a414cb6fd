//! `[cache.NAME]`: where cached responses are stored.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Bounded, FilePath, NonZeroDuration, Size};

/// One `[cache.NAME]` table, which is like a `proxy_cache_path` in nginx.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CacheZone {
    /// The maximum memory for cached responses. A response whose body is over a sixteenth of this,
    /// or over 4 MiB, is kept only on disk.
    ///
    /// Default: `"32MiB"`.
    pub memory: Option<Size<0, { 1 << 50 }>>,
    /// The directory in which responses are cached on disk, where they survive a restart. It is
    /// created if it is missing.
    ///
    /// Default: none, so that only memory is used.
    pub directory: Option<FilePath>,
    /// The maximum total size of the files in `directory`.
    ///
    /// Default: `"1GiB"`.
    pub disk: Option<Size<1, { 1 << 50 }>>,
    /// The maximum number of files in `directory`. Each takes about 100 bytes of memory.
    ///
    /// Default: `250000`.
    pub max_entries: Option<Bounded<1, 1_000_000_000>>,
    /// Cached files are removed while the file system has less free space than this.
    ///
    /// Default: `"0B"`.
    pub min_free: Option<Size<0, { 1 << 50 }>>,
    /// A response that nobody has asked for in this time is removed, even if it is still fresh.
    ///
    /// Default: no limit.
    pub inactive: Option<NonZeroDuration>,
}

impl CacheZone {
    pub fn memory(&self) -> u64 {
        self.memory.map_or(32 << 20, |size| size.0)
    }

    /// Returns the size of the largest body that is kept in memory.
    pub fn max_body_in_memory(&self) -> u64 {
        (self.memory() / 16).min(4 << 20)
    }

    pub fn disk(&self) -> u64 {
        self.disk.map_or(1 << 30, |size| size.0)
    }

    pub fn max_entries(&self) -> usize {
        self.max_entries.map_or(250_000, Bounded::get) as usize
    }
}
