//! `track_busiest`: the clients and the names with the most DNS queries, in bounded memory.

use std::{
    cmp::Reverse,
    collections::HashMap,
    hash::Hash,
    net::IpAddr,
    num::NonZeroUsize,
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use serde::Serialize;

use super::PerWorker;
use crate::wire::dns;

/// The counts of one listener. Each worker has its own, and a report adds them up.
pub struct Busiest(PerWorker<Mutex<Periods>>);

/// The busiest clients and names of the last one to two minutes, the busiest first.
#[derive(Serialize)]
pub struct BusiestReport {
    queries: u64,
    clients: Vec<ClientCount>,
    names: Vec<NameCount>,
}

#[derive(Serialize)]
struct ClientCount {
    client: IpAddr,
    queries: u64,
}

#[derive(Serialize)]
struct NameCount {
    name: String,
    queries: u64,
}

#[derive(Default)]
struct Periods {
    current: Counts,
    previous: Counts,
    current_began: Option<Instant>,
}

#[derive(Default)]
struct Counts {
    queries: u64,
    clients: Sketch<IpAddr>,
    /// The names are in wire format and in lower case.
    names: Sketch<Vec<u8>>,
}

/// A Misra-Gries summary. A count is never too high, and is too low by at most the total divided by
/// [`MAX_KEYS`].
struct Sketch<K>(HashMap<K, u64>);

impl Busiest {
    pub fn new(workers: NonZeroUsize) -> Self {
        Self(PerWorker::new(workers))
    }

    /// Counts one query. `name` is in wire format.
    pub fn count(&self, client: IpAddr, name: Option<&[u8]>, now: Instant) {
        let counts = &mut lock_at(self.0.local(), now).current;
        counts.queries += 1;
        counts.clients.count(&client.to_canonical());
        if let Some(name) = name {
            counts.names.count(&name.to_ascii_lowercase());
        }
    }

    pub fn report(&self, now: Instant) -> BusiestReport {
        let mut total = Counts::default();
        for shard in self.0.shards() {
            let periods = lock_at(shard, now);
            for counts in [&periods.current, &periods.previous] {
                total.queries += counts.queries;
                total.clients.add(&counts.clients);
                total.names.add(&counts.names);
            }
        }
        let clients = total.clients.top().map(|(client, queries)| ClientCount { client, queries });
        let names = total.names.top().filter_map(|(name, queries)| {
            Some(NameCount { name: dns::name_as_text(&name)?, queries })
        });
        BusiestReport { queries: total.queries, clients: clients.collect(), names: names.collect() }
    }
}

/// Locks `shard`, and begins a new period if that is due.
fn lock_at(shard: &Mutex<Periods>, now: Instant) -> MutexGuard<'_, Periods> {
    let mut periods = shard.lock().unwrap_or_else(PoisonError::into_inner);
    let began = *periods.current_began.get_or_insert(now);
    if began + 2 * PERIOD <= now {
        *periods = Periods { current_began: Some(now), ..Periods::default() };
    } else if began + PERIOD <= now {
        periods.previous = std::mem::take(&mut periods.current);
        periods.current_began = Some(began + PERIOD);
    }
    periods
}

impl<K: Clone + Hash + Ord> Sketch<K> {
    /// A new key that finds the table full takes one from every count instead. Each such pass
    /// undoes [`MAX_KEYS`] earlier calls, so the average cost is constant.
    fn count(&mut self, key: &K) {
        if let Some(count) = self.0.get_mut(key) {
            *count += 1;
        } else if self.0.len() < MAX_KEYS {
            self.0.insert(key.clone(), 1);
        } else {
            self.0.retain(|_, count| {
                *count -= 1;
                *count > 0
            });
        }
    }

    fn add(&mut self, other: &Self) {
        for (key, count) in &other.0 {
            *self.0.entry(key.clone()).or_default() += count;
        }
    }

    fn top(self) -> impl Iterator<Item = (K, u64)> {
        let mut all: Vec<_> =
            self.0.into_iter().map(|(key, count)| (Reverse(count), key)).collect();
        all.sort_unstable();
        all.into_iter().take(REPORTED).map(|(Reverse(count), key)| (key, count))
    }
}

impl<K> Default for Sketch<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

const PERIOD: Duration = Duration::from_secs(60);

/// With this many keys, anything that has more than 0.1% of a worker's queries is found.
const MAX_KEYS: usize = 1024;

/// The number of clients, and of names, in a report.
const REPORTED: usize = 20;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_key_is_found_among_many_rare_ones_in_a_bounded_table() {
        let mut sketch = Sketch::default();
        for number in 0..100_000 {
            sketch.count(&if number % 100 == 50 { 0 } else { number + 1 });
            assert!(sketch.0.len() <= MAX_KEYS);
        }
        let (key, count) = sketch.top().next().unwrap();
        assert_eq!(key, 0);
        assert!((900..=1000).contains(&count), "{count}");
    }

    #[test]
    fn a_query_is_reported_for_between_one_and_two_minutes() {
        let busiest = Busiest::new(NonZeroUsize::MIN);
        let start = Instant::now();
        busiest.count([192, 0, 2, 1].into(), Some(b"\x01A\0"), start);
        assert_eq!(busiest.report(start + Duration::from_secs(119)).names[0].name, "a.");
        assert_eq!(busiest.report(start + 2 * PERIOD).queries, 0);
    }
}
