//! A stored response, and the key and the id that it is stored under.

use std::{
    fmt,
    fs::File,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::wire::http::ResponseHead;

pub struct Entry {
    pub metadata: Metadata,
    pub content: Content,
}

/// All of a stored response but its body.
#[derive(Clone)]
pub struct Metadata {
    pub key: Key,
    /// The header names of `Vary`. It is empty if the response has only one variant.
    pub vary: Vec<u8>,
    /// The values that the request had for those names.
    pub variant: Vec<u8>,
    /// A random number that all variants of a response share. It is part of their ids, so removing
    /// the first variant makes the others unreachable.
    pub generation: u64,
    pub freshness: Freshness,
    pub head: ResponseHead,
}

#[derive(Clone)]
pub enum Content {
    Memory(Bytes),
    /// The body is this many bytes at the start of the file.
    File(Arc<File>, u64),
}

/// The points in time at which a response changes its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Freshness {
    /// When its age was zero.
    pub generated: UnixMillis,
    pub fresh_until: UnixMillis,
    /// The ends of `stale-while-revalidate` and `stale-if-error`.
    pub while_revalidating_until: UnixMillis,
    pub if_error_until: UnixMillis,
    /// Whether it must never be served stale.
    pub must_revalidate: bool,
}

/// A time by the system clock, which unlike an `Instant` stays valid over a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UnixMillis(pub u64);

#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    /// What a purge can name.
    pub text: Vec<u8>,
    /// What else tells two responses apart, such as their pool or their slice.
    pub qualifier: Vec<u8>,
}

/// Names a place in the cache, and a file in its directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Id {
    text: TextHash,
    /// The hash of the key's qualifier and of the variant.
    rest: [u8; 8],
}

/// The hash of a key's text, which all its slices and variants share.
pub(super) type TextHash = [u8; 16];

impl Entry {
    /// Returns roughly how much memory the entry takes.
    pub(super) fn memory_size(&self) -> u64 {
        let Metadata { key, vary, variant, head, .. } = &self.metadata;
        let texts = key.text.len() + key.qualifier.len() + vary.len() + variant.len();
        // The headers have an index of about the size of their text.
        (size_of::<Self>() + texts + 2 * head.headers.stored_size()) as u64 + self.content.len()
    }
}

impl Content {
    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(_, length) => *length,
        }
    }
}

impl UnixMillis {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    #[must_use]
    pub fn plus_seconds(self, seconds: u64) -> Self {
        Self(self.0.saturating_add(seconds.saturating_mul(1000)))
    }

    /// Returns the whole seconds since `earlier`, or 0 if that is later.
    pub fn seconds_since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0) / 1000
    }
}

impl From<SystemTime> for UnixMillis {
    fn from(time: SystemTime) -> Self {
        let millis = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        Self(millis.try_into().unwrap_or(u64::MAX))
    }
}

impl Key {
    /// Returns the id of the first variant.
    pub(super) fn id(&self) -> Id {
        Id {
            text: xxh3_128(&self.text).to_be_bytes(),
            rest: xxh3_64(&self.qualifier).to_be_bytes(),
        }
    }

    pub(super) fn variant_id(&self, generation: u64, variant: &[u8]) -> Id {
        let rest = [&generation.to_be_bytes()[..], &self.qualifier, variant].concat();
        Id { rest: xxh3_64(&rest).to_be_bytes(), ..self.id() }
    }
}

impl Id {
    pub fn text_hash(self) -> TextHash {
        self.text
    }

    /// Returns one of 65,536 numbers, which depends only on the key's text.
    pub fn bucket(self) -> u16 {
        u16::from_be_bytes([self.text[0], self.text[1]])
    }

    /// Returns the range of all ids for the key's text.
    pub fn with_same_text(self) -> std::ops::RangeInclusive<Self> {
        Self { rest: [0; _], ..self }..=Self { rest: [0xff; _], ..self }
    }

    /// Returns whether this is the id of some response whose key has this text.
    pub fn is_for(self, text: &[u8]) -> bool {
        self.text == xxh3_128(text).to_be_bytes()
    }

    /// Parses the name of a file. Returns `None` for a file that is not the cache's.
    pub fn parse(name: &str) -> Option<Self> {
        let bytes = hex::decode(name).ok()?;
        let (text, rest) = bytes.split_first_chunk()?;
        let id = Self { text: *text, rest: rest.try_into().ok()? };
        (id.to_string() == name).then_some(id)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", hex::encode(self.text), hex::encode(self.rest))
    }
}
