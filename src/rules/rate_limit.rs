//! How much each client has sent lately, in a table of fixed size that workers share without a lock.
//!
//! A client's entry is the time at which it will have paid off its datagrams so far (the generic
//! cell rate algorithm). A newcomer takes the place of the entry that owes least, so a flood of
//! forged addresses neither frees a heavy sender nor shuts out a light one.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use crate::config::RateLimit;

pub struct RateTable<S = RandomState> {
    sets: Box<[Set]>,
    hasher: S,
    epoch: Instant,
}

/// The entries that one client can be in. Each is a fingerprint above a time in microseconds.
#[derive(Default)]
#[repr(align(64))]
struct Set([AtomicU64; 8]);

impl<S: BuildHasher + Default> RateTable<S> {
    pub fn new(now: Instant) -> Self {
        Self { sets: (0..SETS).map(|_| Set::default()).collect(), hasher: S::default(), epoch: now }
    }

    /// Whether `client` may send one more datagram, which is then held against it.
    pub fn admit(&self, client: IpAddr, limit: RateLimit, now: Instant) -> bool {
        let hash = match client.to_canonical() {
            IpAddr::V4(ip) => self.hasher.hash_one(ip),
            // One IPv6 client has a whole /64 to send from.
            IpAddr::V6(ip) => self.hasher.hash_one(ip.to_bits() >> 64),
        };
        let Set(set) = &self.sets[usize::try_from(hash % SETS).unwrap_or(0)];
        let fingerprint = hash & !TIME;
        let own = set.iter().find(|entry| entry.load(Relaxed) & !TIME == fingerprint);
        let Some(entry) = own.or_else(|| set.iter().min_by_key(|entry| entry.load(Relaxed) & TIME))
        else {
            return true;
        };

        let (now, cost) = (
            microseconds(now.saturating_duration_since(self.epoch)),
            microseconds(limit.interval()),
        );
        let charge = |entry: u64| {
            let paid_at =
                if entry & !TIME == fingerprint { (entry & TIME).max(now) } else { now } + cost;
            (paid_at - now <= cost * u64::from(limit.burst()))
                .then_some(fingerprint | paid_at & TIME)
        };
        entry.fetch_update(Relaxed, Relaxed, charge).is_ok()
    }
}

fn microseconds(duration: Duration) -> u64 {
    u64::try_from(duration.as_micros()).unwrap_or(TIME)
}

/// 65,536 entries, in 512 KiB.
const SETS: u64 = 8192;

/// Enough for 35 years.
const TIME: u64 = (1 << 50) - 1;

#[cfg(test)]
mod tests {
    use std::{
        hash::{BuildHasherDefault, DefaultHasher},
        net::Ipv4Addr,
    };

    use super::*;

    struct Bench {
        table: RateTable<BuildHasherDefault<DefaultHasher>>,
        limit: RateLimit,
        now: Instant,
    }

    impl Bench {
        fn new(limit: &str) -> Self {
            let now = Instant::now();
            let limit = crate::config::toml::parse(
                "test",
                &format!(
                    "[[listener]]\nprotocol = 'udp'\nlisten = 1\nupstreams = ['a:1']\nrate_limit = {limit}"
                ),
                crate::config::Ports::Fixed,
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
        let mut bench = Bench::new("{ rate = '10/s', burst = 3 }");
        assert_eq!((bench.admitted("192.0.2.1", 9), bench.admitted("192.0.2.2", 9)), (3, 3));
        bench.now += Duration::from_millis(250);
        assert_eq!(bench.admitted("::ffff:192.0.2.1", 9), 2);
        bench.now += Duration::from_hours(1);
        assert_eq!(bench.admitted("192.0.2.1", 9), 3);
    }

    #[test]
    fn an_ipv6_network_is_one_client() {
        let bench = Bench::new("{ rate = '2/m' }");
        assert_eq!(
            ["2001:db8::1", "2001:db8::2", "2001:db8:0:1::1"]
                .map(|client| bench.admitted(client, 5)),
            [2, 0, 2]
        );
    }

    #[test]
    fn a_million_newcomers_neither_free_a_heavy_sender_nor_get_shut_out() {
        let (mut bench, mut random) =
            (Bench::new("{ rate = '1/s', burst = 8 }"), fastrand::Rng::with_seed(1));
        let (mut heavy, mut shut_out) = (0, 0);
        for _ in 0..1000 {
            heavy += bench.admitted("192.0.2.1", 10);
            let newcomers =
                std::iter::repeat_with(|| Ipv4Addr::from_bits(random.u32(..))).take(1000);
            shut_out += newcomers
                .filter(|&ip| !bench.table.admit(ip.into(), bench.limit, bench.now))
                .count();
            bench.now += Duration::from_millis(10);
        }
        assert_eq!((heavy, shut_out), (8 + 9, 0));
    }
}
