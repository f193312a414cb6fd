//! `answer_cache`: the answers of one listener, shared by its transports and by all workers.
//!
//! An answer is stored as its bytes. A hit copies them, and sets the ID, the letter case of the
//! question and the TTLs.

use std::{
    hash::RandomState,
    net::IpAddr,
    num::NonZeroUsize,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use hashlink::LinkedHashMap;
use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64;

use super::{context::QueryContext, decide::strip_edns};
use crate::{
    config,
    observe::{Counter, PerWorker},
    upstream::Pool,
    wire::dns::{
        self, HEADER_LENGTH, Message, NOERROR, NXDOMAIN,
        edns::{Edns, Removal},
    },
};

pub struct AnswerCache {
    pub settings: config::AnswerCache,
    /// The number of lookups with each of [`Self::RESULTS`].
    pub lookups: PerWorker<[Counter; 3]>,
    shards: [Mutex<Shard>; SHARDS],
}

/// Which answers a lookup accepts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CacheLookup {
    Fresh,
    /// Every upstream is down.
    AllowStale,
    /// Like `AllowStale`, for a query whose miss has been counted already.
    AfterFailure,
}

#[derive(Clone, Copy)]
enum LookupResult {
    Hit,
    Miss,
    Stale,
}

#[derive(Default)]
struct Shard {
    /// The least recently used entry is first. Clients choose the keys, so the hasher is the
    /// standard one, which resists hash flooding.
    entries: LinkedHashMap<Box<[u8]>, Entry, RandomState>,
    bytes: usize,
}

struct Entry {
    answer: Box<[u8]>,
    /// Where `answer` has each TTL.
    ttl_offsets: Box<[usize]>,
    stored: Instant,
    lifetime: Duration,
}

type Key = SmallVec<[u8; 128]>;

impl AnswerCache {
    pub const RESULTS: [&str; 3] = ["hit", "miss", "stale"];

    pub fn new(settings: config::AnswerCache, workers: NonZeroUsize) -> Self {
        Self { settings, lookups: PerWorker::new(workers), shards: Default::default() }
    }

    pub fn entries(&self) -> usize {
        self.shards.iter().map(|shard| lock(shard).entries.len()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.shards.iter().map(|shard| lock(shard).bytes).sum()
    }

    /// Returns the cached answer of `pool`, unless it is too large for the client's transport.
    pub(super) fn find(
        &self,
        context: QueryContext<'_>,
        pool: &Pool,
        query: &[u8],
        lookup: CacheLookup,
    ) -> Option<Vec<u8>> {
        let query = Message::parse(query)?;
        if query.edns().is_some_and(Edns::has_server_cookie) {
            return None;
        }
        let key = key(query, pool, context.client_ip())?;
        let max_staleness = match lookup {
            CacheLookup::Fresh => Duration::ZERO,
            CacheLookup::AllowStale | CacheLookup::AfterFailure => self.settings.serve_stale(),
        };
        let mut shard = self.shard(&key);
        let usable = shard.entries.to_back(&key[..]).filter(|entry| {
            context.now < entry.stored + entry.lifetime + max_staleness
                && entry.answer.len() <= context.max_answer(query)
        });
        let Some(entry) = usable else {
            if lookup != CacheLookup::AfterFailure {
                self.count(LookupResult::Miss);
            }
            return None;
        };
        let is_fresh = context.now < entry.stored + entry.lifetime;
        self.count(if is_fresh { LookupResult::Hit } else { LookupResult::Stale });
        Some(entry.answer_to(query, context.now))
    }

    /// Stores the `answer` that `pool` has given to `query`, if that is allowed.
    pub(super) fn store(
        &self,
        context: QueryContext<'_>,
        pool: &Pool,
        query: &[u8],
        answer: Message<'_>,
    ) {
        // Errors and truncated answers do not replace a cached entry.
        if !matches!(answer.response_code(), NOERROR | NXDOMAIN) || answer.is_truncated() {
            return;
        }
        let Some(query) = Message::parse(query) else { return };
        let Some(key) = key(query, pool, context.client_ip()) else { return };
        let entry = Entry::new(query, answer, self.settings, context.now);
        let mut shard = self.shard(&key);
        shard.remove(&key);
        if let Some(entry) = entry {
            shard.insert(&key, entry, self.settings.max_size() / SHARDS);
        }
    }

    fn shard(&self, key: &[u8]) -> MutexGuard<'_, Shard> {
        let [low_byte, ..] = xxh3_64(key).to_le_bytes();
        lock(&self.shards[usize::from(low_byte) % SHARDS])
    }

    fn count(&self, result: LookupResult) {
        self.lookups.local()[result as usize].add(1);
    }
}

impl Shard {
    /// Adds an entry under a new key, and then evicts entries until `max_bytes` are left.
    fn insert(&mut self, key: &[u8], entry: Entry, max_bytes: usize) {
        self.bytes += entry.size(key);
        self.entries.insert(key.into(), entry);
        while self.bytes > max_bytes
            && let Some((key, entry)) = self.entries.pop_front()
        {
            self.bytes -= entry.size(&key);
        }
    }

    fn remove(&mut self, key: &[u8]) {
        if let Some(entry) = self.entries.remove(key) {
            self.bytes -= entry.size(key);
        }
    }
}

impl Entry {
    /// Returns `None` if `answer` may not be given to other clients.
    fn new(
        query: Message<'_>,
        answer: Message<'_>,
        settings: config::AnswerCache,
        now: Instant,
    ) -> Option<Self> {
        // An answer that has a subnet is only for the queries with that subnet.
        let subnet = answer.edns().and_then(Edns::subnet);
        if (subnet.is_some() && subnet != query.edns().and_then(Edns::subnet))
            || answer.question().len() != query.question().len()
            || !answer.is_complete()
        {
            return None;
        }
        let is_negative = answer.records().any(|record| record.negative_ttl().is_some());
        let max_ttl = if is_negative { settings.max_negative_ttl() } else { settings.max_ttl() };
        let max_ttl = u32::try_from(max_ttl.as_secs()).unwrap_or(u32::MAX);
        let lifetime = answer.cache_lifetime()?.min(max_ttl);

        let mut bytes = answer.bytes().to_vec();
        let mut ttl_offsets = Vec::new();
        for record in answer.records() {
            let Some(ttl) = record.lifetime() else { continue };
            *bytes[record.ttl_offset()..].first_chunk_mut()? = ttl.min(max_ttl).to_be_bytes();
            ttl_offsets.push(record.ttl_offset());
        }
        let bytes = strip_edns(bytes, Some(Removal::HopByHopOptions));
        if lifetime == 0 || Message::parse(&bytes)?.edns().is_some_and(Edns::has_hop_by_hop_options)
        {
            return None;
        }
        Some(Self {
            answer: bytes.into(),
            ttl_offsets: ttl_offsets.into(),
            stored: now,
            lifetime: Duration::from_secs(lifetime.into()),
        })
    }

    fn answer_to(&self, query: Message<'_>, now: Instant) -> Vec<u8> {
        let mut answer = self.answer.to_vec();
        dns::set_id(&mut answer, query.id());
        answer[HEADER_LENGTH..][..query.question().len()].copy_from_slice(query.question());
        let age = now.saturating_duration_since(self.stored);
        let seconds = u32::try_from(age.as_secs()).unwrap_or(u32::MAX);
        for &offset in &self.ttl_offsets {
            let Some(field) = answer[offset..].first_chunk_mut() else { continue };
            let remaining = u32::from_be_bytes(*field).saturating_sub(seconds);
            let ttl = if age < self.lifetime { remaining } else { STALE_TTL };
            *field = ttl.to_be_bytes();
        }
        answer
    }

    fn size(&self, key: &[u8]) -> usize {
        ENTRY_OVERHEAD + key.len() + self.answer.len() + size_of_val(&*self.ttl_offsets)
    }
}

/// Returns the cache key, or `None` if the query is not cacheable.
fn key(query: Message<'_>, pool: &Pool, client: IpAddr) -> Option<Key> {
    let edns = query.edns();
    // Any record but the OPT record, such as a signature, makes the query unique.
    if query.record_count() != usize::from(edns.is_some())
        || edns.is_some_and(|edns| !edns.is_cacheable())
        || query.needs_own_connection()
        || pool.config.address.is_some()
        || pool.config.same_port
    {
        return None;
    }
    let name = query.name()?;
    let mut key = Key::from_slice(query.question());
    key[..name.len()].make_ascii_lowercase();
    key.push(query.query_flags());
    key.push(edns.is_some().into());
    key.push(edns.is_some_and(Edns::wants_dnssec).into());
    let (family_and_prefix, address) = edns.and_then(Edns::subnet).unwrap_or_default();
    push_with_length(&mut key, family_and_prefix)?;
    push_with_length(&mut key, address)?;
    // An upstream that is told the client's address may answer each client differently.
    match client {
        _ if pool.config.proxy_protocol.is_none() => push_with_length(&mut key, &[])?,
        IpAddr::V4(address) => push_with_length(&mut key, &address.octets())?,
        IpAddr::V6(address) => push_with_length(&mut key, &address.octets())?,
    }
    key.extend_from_slice(pool.name().as_str().as_bytes());
    Some(key)
}

fn push_with_length(key: &mut Key, part: &[u8]) -> Option<()> {
    key.push(part.len().try_into().ok()?);
    key.extend_from_slice(part);
    Some(())
}

fn lock(shard: &Mutex<Shard>) -> MutexGuard<'_, Shard> {
    shard.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Each shard has its own lock, so that workers rarely wait for each other.
const SHARDS: usize = 16;

/// The memory that an entry takes besides its key and its answer: its node, its slot in the table,
/// and what the allocator rounds up.
const ENTRY_OVERHEAD: usize = 160;

/// The TTL of a stale answer, as RFC 8767 recommends.
const STALE_TTL: u32 = 30;
