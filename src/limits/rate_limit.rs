//! Rate limiting by the generic cell rate algorithm (GCRA), in a table of fixed size that the
//! workers share without a lock.
//!
//! For each key, the table stores the time at which all of its traffic so far would have been sent
//! at the allowed rate. The distance from now to that time is the key's *backlog*. A new key evicts
//! the entry with the smallest backlog. So a flood from forged addresses neither resets the limit
//! of a heavy sender nor locks out a light one.
//!
//! `fast_path/bpf/ingress.h` runs the same algorithm on a table that it shares with this file.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    net::IpAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use siphasher::sip::SipHasher13;

use super::client_key;
use crate::config::RateLimit;

/// A set-associative table of GCRA state.
pub struct RateTable<S = RandomState> {
    sets: Sets,
    hasher: S,
    /// The `SipHash` key for clients' addresses, which the kernel has to hash in the same way.
    secret: [u64; 2],
    /// The origin of the times in the entries.
    epoch: Instant,
}

enum Sets {
    Own(Box<[Set]>),
    Shared(Box<dyn SharedEntries>),
}

/// Memory for a table, which the fast path uses too.
pub trait SharedEntries: Send + Sync {
    /// Returns [`RateTable::ENTRIES`] entries.
    fn entries(&self) -> &[AtomicU64];
    /// Returns the number by which the fast path knows the table.
    fn index(&self) -> u32;
}

/// The entries that a key can occupy, in one cache line. The high bits of an entry are a
/// fingerprint of the key, and the low bits ([`TIME_MASK`]) are a time in microseconds.
#[derive(Default)]
#[repr(align(64))]
struct Set([AtomicU64; SET_SIZE]);

impl<S: BuildHasher + Default> RateTable<S> {
    pub const ENTRIES: usize = SETS * SET_SIZE;

    pub fn new(now: Instant) -> Self {
        Self::with_sets(Sets::Own((0..SETS).map(|_| Set::default()).collect()), now)
    }

    /// Returns a table in the fast path's `memory`, whose times count from `epoch`.
    pub fn shared(memory: Box<dyn SharedEntries>, epoch: Instant) -> Self {
        Self::with_sets(Sets::Shared(memory), epoch)
    }

    fn with_sets(sets: Sets, epoch: Instant) -> Self {
        let hasher = S::default();
        let secret = [0_u8, 1].map(|index| hasher.hash_one(index));
        Self { sets, hasher, secret, epoch }
    }

    /// Returns [`SharedEntries::index`], if the table is shared.
    pub fn shared_index(&self) -> Option<u32> {
        if let Sets::Shared(memory) = &self.sets { Some(memory.index()) } else { None }
    }

    pub fn secret(&self) -> [u64; 2] {
        self.secret
    }

    /// Returns whether `client` may send one more datagram, and counts the datagram if so.
    pub fn admit(&self, client: IpAddr, limit: RateLimit, now: Instant) -> bool {
        let octets = match client_key(client) {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let hash = SipHasher13::new_with_keys(self.secret[0], self.secret[1]).hash(&octets);
        self.charge_hash(hash, limit.interval(), limit.burst(), now).is_some()
    }

    /// Adds `cost` to the backlog of `key`, and returns the new backlog. If that would exceed
    /// `burst` times the cost, it changes nothing and returns `None`.
    pub fn charge(
        &self,
        key: impl Hash,
        cost: Duration,
        burst: u32,
        now: Instant,
    ) -> Option<Duration> {
        self.charge_hash(self.hasher.hash_one(key), cost, burst, now)
    }

    fn charge_hash(&self, hash: u64, cost: Duration, burst: u32, now: Instant) -> Option<Duration> {
        let (entry, fingerprint) = self.entry(hash);
        let now = microseconds(now.saturating_duration_since(self.epoch));
        let cost = microseconds(cost);
        let backlog_after_charge = |stored: u64| {
            let is_own = stored & !TIME_MASK == fingerprint;
            let backlog = if is_own { (stored & TIME_MASK).saturating_sub(now) } else { 0 };
            backlog + cost
        };
        let update = |stored| {
            let backlog = backlog_after_charge(stored);
            if backlog > cost * u64::from(burst) {
                return None;
            }
            Some(fingerprint | ((now + backlog) & TIME_MASK))
        };
        let before = entry.fetch_update(Relaxed, Relaxed, update).ok()?;
        Some(Duration::from_micros(backlog_after_charge(before)))
    }

    pub fn backlog(&self, key: impl Hash, now: Instant) -> Duration {
        let (entry, fingerprint) = self.entry(self.hasher.hash_one(key));
        let stored = entry.load(Relaxed);
        let time = if stored & !TIME_MASK == fingerprint { stored & TIME_MASK } else { 0 };
        Duration::from_micros(time).saturating_sub(now.saturating_duration_since(self.epoch))
    }

    /// Undoes a [`Self::charge`].
    pub fn refund(&self, key: impl Hash, cost: Duration) {
        let (entry, fingerprint) = self.entry(self.hasher.hash_one(key));
        let update = |stored: u64| {
            if stored & !TIME_MASK != fingerprint {
                // Another key has evicted the entry, so there is no backlog left to reduce.
                return None;
            }
            Some(fingerprint | (stored & TIME_MASK).saturating_sub(microseconds(cost)))
        };
        let _ = entry.fetch_update(Relaxed, Relaxed, update);
    }

    /// Returns the entry of the key with `hash`, or else the one that it would evict, and the key's
    /// fingerprint.
    fn entry(&self, hash: u64) -> (&AtomicU64, u64) {
        let index = usize::try_from(hash % SETS as u64).unwrap_or(0);
        let set = match &self.sets {
            Sets::Own(sets) => &sets[index].0,
            Sets::Shared(memory) => &memory.entries().as_chunks::<SET_SIZE>().0[index],
        };
        let fingerprint = hash & !TIME_MASK;
        let own = set.iter().find(|entry| entry.load(Relaxed) & !TIME_MASK == fingerprint);
        let entry = own.or_else(|| set.iter().min_by_key(|entry| entry.load(Relaxed) & TIME_MASK));
        (entry.unwrap_or(&set[0]), fingerprint)
    }
}

fn microseconds(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(TIME_MASK)
}

/// This makes 65,536 entries in 512 KiB. An entry matters only while its key has a backlog, so the
/// table can serve far more clients than that.
const SETS: usize = 8192;

const SET_SIZE: usize = 8;

/// Fifty bits of microseconds last for 35 years, and leave 14 bits for the fingerprint.
const TIME_MASK: u64 = (1 << 50) - 1;

#[cfg(test)]
mod tests {
    use std::{
        hash::{BuildHasherDefault, DefaultHasher},
        net::Ipv4Addr,
    };

    use super::*;

    struct Fixture {
        table: RateTable<BuildHasherDefault<DefaultHasher>>,
        limit: RateLimit,
        now: Instant,
    }

    impl Fixture {
        fn new(limit: &str) -> Self {
            let now = Instant::now();
            let limit = crate::config::toml::parse(
                "test",
                &format!(
                    "[[listener]]\nprotocol = 'udp'\nlisten = 1\nupstreams = ['a:1']\nrate_limit = {limit}"
                ),
                crate::config::UsedBy::Binary,
                &|_| None,
            );
            Self {
                table: RateTable::new(now),
                limit: limit.unwrap().listeners[0].rate_limit.unwrap(),
                now,
            }
        }

        fn admitted(&self, client: &str, tries: usize) -> usize {
            (0..tries)
                .filter(|_| self.table.admit(client.parse().unwrap(), self.limit, self.now))
                .count()
        }
    }

    #[test]
    fn a_client_gets_its_burst_and_then_its_rate() {
        let mut fixture = Fixture::new("{ rate = '10/s', burst = 3 }");
        assert_eq!((fixture.admitted("192.0.2.1", 9), fixture.admitted("192.0.2.2", 9)), (3, 3));
        fixture.now += Duration::from_millis(250);
        assert_eq!(fixture.admitted("::ffff:192.0.2.1", 9), 2);
        fixture.now += Duration::from_hours(1);
        assert_eq!(fixture.admitted("192.0.2.1", 9), 3);
    }

    #[test]
    fn an_ipv6_network_is_one_client() {
        let fixture = Fixture::new("{ rate = '2/m' }");
        assert_eq!(
            ["2001:db8::1", "2001:db8::2", "2001:db8:0:1::1"]
                .map(|client| fixture.admitted(client, 5)),
            [2, 0, 2]
        );
    }

    #[test]
    fn a_million_new_clients_are_admitted_without_resetting_a_heavy_sender() {
        let mut fixture = Fixture::new("{ rate = '1/s', burst = 8 }");
        let mut random = fastrand::Rng::with_seed(1);
        let mut heavy = 0;
        let mut rejected = 0;
        for _ in 0..1000 {
            heavy += fixture.admitted("192.0.2.1", 10);
            let new_clients =
                std::iter::repeat_with(|| Ipv4Addr::from_bits(random.u32(..))).take(1000);
            rejected += new_clients
                .filter(|&ip| !fixture.table.admit(ip.into(), fixture.limit, fixture.now))
                .count();
            fixture.now += Duration::from_millis(10);
        }
        assert_eq!((heavy, rejected), (8 + 9, 0));
    }
}
