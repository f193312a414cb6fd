//! The recent traffic rates for the graphs on the status page. The server records them, so the
//! graphs are complete as soon as the page is opened.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use crate::server::{distribution::Distribution, status::Status};

#[derive(Default)]
pub struct History {
    series: HashMap<SeriesKey, Series>,
    /// When the previous sample was taken.
    last: Option<Instant>,
    /// For each listener and pool, its counts at the last two turns of the minute, the older first.
    baselines: HashMap<SeriesKey, [Distribution; 2]>,
    samples: usize,
}

/// What a graph or a distribution is about.
#[derive(PartialEq, Eq, Hash)]
pub enum SeriesKey {
    Listener(String),
    Pool(String),
    /// The pool's name and the upstream's address.
    Upstream(String, String),
}

struct Series {
    /// The total and the error count at the previous sample.
    counts: [u64; 2],
    rates: VecDeque<Rates>,
}

/// Events per second during one sampling interval.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    /// Requests, queries, flows or connections, depending on the protocol.
    pub work: f32,
    pub errors: f32,
}

impl History {
    /// Adds a sample for each listener and upstream in `status`, and drops the series of all
    /// others.
    pub fn record(&mut self, status: &Status, now: Instant) {
        if self.samples.is_multiple_of(POINTS / 2) {
            self.advance_baselines(status);
        }
        self.samples += 1;

        // All counts of the first sample are differences of zero, so any divisor will do for it.
        let elapsed = self.last.replace(now).map_or(INTERVAL, |last| now - last);
        let seconds = elapsed.max(Duration::from_millis(1)).as_secs_f32();
        let listeners = status.listeners.iter().map(|listener| {
            (SeriesKey::Listener(listener.name.clone()), [listener.total, listener.errors])
        });
        let upstreams = status.pools.iter().flat_map(|pool| {
            pool.upstreams.iter().map(|upstream| {
                (
                    SeriesKey::Upstream(pool.name.clone(), upstream.address.clone()),
                    [upstream.total, upstream.failures],
                )
            })
        });
        let mut previous = std::mem::take(&mut self.series);
        for (key, counts) in listeners.chain(upstreams) {
            let mut series =
                previous.remove(&key).unwrap_or(Series { counts, rates: VecDeque::new() });
            #[expect(clippy::cast_precision_loss, reason = "a graph is a few pixels high")]
            let [work, errors] = [0, 1]
                .map(|kind| counts[kind].saturating_sub(series.counts[kind]) as f32 / seconds);
            if series.rates.len() == POINTS {
                series.rates.pop_front();
            }
            series.rates.push_back(Rates { work, errors });
            self.series.insert(key, Series { counts, ..series });
        }
    }

    /// Returns the part of `counts` that was added in the last one to two minutes.
    pub fn recent(&self, key: &SeriesKey, counts: &Distribution) -> Distribution {
        self.baselines.get(key).map_or_else(|| counts.clone(), |[older, _]| counts.since(older))
    }

    fn advance_baselines(&mut self, status: &Status) {
        let listeners = status
            .listeners
            .iter()
            .map(|listener| (SeriesKey::Listener(listener.name.clone()), &listener.distribution));
        let pools = status
            .pools
            .iter()
            .map(|pool| (SeriesKey::Pool(pool.name.clone()), &pool.distribution));
        let mut previous = std::mem::take(&mut self.baselines);
        for (key, counts) in listeners.chain(pools) {
            let [_, newer] = previous.remove(&key).unwrap_or_default();
            self.baselines.insert(key, [newer, counts.clone()]);
        }
    }

    /// Returns the samples for `key`, oldest first.
    pub fn rates(&self, key: &SeriesKey) -> Vec<Rates> {
        self.series
            .get(key)
            .map(|series| series.rates.iter().copied().collect())
            .unwrap_or_default()
    }
}

/// The time between samples. It is also how often `page.js` refreshes the page. Each sample builds
/// the whole status, so a shorter interval would cost more with a large config.
pub const INTERVAL: Duration = Duration::from_secs(2);

/// The samples in each graph, which therefore spans two minutes.
pub const POINTS: usize = 60;
