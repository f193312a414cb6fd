//! Named limits (`[limit.NAME]`), which cap the rate or the concurrency for each value of a key,
//! like nginx's `limit_req` and `limit_conn`.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::{BuildHasher, RandomState},
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use http::StatusCode;

use super::{RateTable, client_key};
use crate::{
    config::{Bounded, Limit, LimitParams, LogLevel, Name, Rate, Template},
    observe::{DropReason, Severity},
    session::{ErrorEntry, ErrorKind, LimitKind, LimitStatus, Session},
};

/// The shared state of one `[limit.NAME]`, like a zone in nginx.
pub struct LimitZone {
    /// Present for a rate limit, and absent for a concurrency limit.
    rate: Option<(Rate, RateTable)>,
    /// The number of permits held for each key. An entry is removed with its last permit, so the
    /// map never has more entries than there are requests and connections in progress.
    active: Mutex<HashMap<Key, u32>>,
}

/// The hash of a key. Its size is fixed, however long a client has made the key itself.
type Key = u64;

/// One use of a limit by a listener or a route, with the settings that apply there.
#[derive(Clone)]
pub struct Limiter {
    pub name: Name,
    /// Without a template, the key is the client's address.
    pub key: Option<Template>,
    pub params: LimitParams,
    pub zone: Arc<LimitZone>,
}

/// The limits that one request, connection or flow has been counted by, and the permits it holds.
#[derive(Default)]
pub struct LimitGrants {
    /// Each limit counts a request only once, even if an internal redirect routes it again.
    counted: Vec<Name>,
    pub permits: Vec<Permit>,
}

/// One unit of a concurrency limit. It is released when it is dropped.
pub struct Permit {
    zone: Arc<LimitZone>,
    key: Key,
}

/// How to answer and count traffic that a limit has rejected.
pub struct LimitExceeded {
    pub status: StatusCode,
    pub reason: DropReason,
}

impl LimitZone {
    /// Returns the `previous` zone if the rate is unchanged, and an empty one otherwise. GCRA
    /// stores times that depend on the rate, so they cannot be carried over to a new rate.
    pub fn reuse_or_new(previous: Option<&Arc<Self>>, limit: &Limit) -> Arc<Self> {
        if let Some(previous) = previous
            && previous.rate.as_ref().map(|&(rate, _)| rate) == limit.rate
        {
            return previous.clone();
        }
        Arc::new(Self {
            rate: limit.rate.map(|rate| (rate, RateTable::new(Instant::now()))),
            active: Mutex::default(),
        })
    }

    fn active(&self) -> MutexGuard<'_, HashMap<Key, u32>> {
        self.active.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl LimitGrants {
    /// Returns the state for a subrequest, which skips the limits that have counted its parent.
    pub fn for_subrequest(&self) -> Self {
        Self { counted: self.counted.clone(), permits: Vec::new() }
    }

    /// Counts the session against each of `limiters`, and returns how long it must be delayed.
    ///
    /// If one limit rejects it, the rate limits that this call has already charged are refunded.
    pub fn apply(
        &mut self,
        limiters: &[Limiter],
        session: &Session,
        now: Instant,
    ) -> Result<Duration, LimitExceeded> {
        let mut delay = Duration::ZERO;
        let mut charged = Vec::<(&Limiter, Key)>::new();
        for limiter in limiters {
            if self.counted.contains(&limiter.name) {
                continue;
            }
            self.counted.push(limiter.name.clone());
            let Some(key) = limiter.key(session) else { continue };
            let is_dry_run = limiter.params.dry_run == Some(true);
            let wait = limiter.charge(key, now, &mut self.permits);
            session.record_limit_status(limiter.kind(), limiter.status(wait));
            if let Some(wait) = wait {
                if !wait.is_zero() {
                    limiter.log_delay(session, wait);
                }
                if !is_dry_run {
                    delay = delay.max(wait);
                }
                charged.push((limiter, key));
                continue;
            }
            limiter.log_refusal(session, key, now);
            if !is_dry_run {
                for (limiter, key) in charged {
                    limiter.refund(key);
                }
                return Err(limiter.rejection());
            }
        }
        Ok(delay)
    }
}

impl Limiter {
    /// Evaluates and hashes the key. Returns `None` if the key is empty, which exempts the session
    /// from the limit, as in nginx.
    fn key(&self, session: &Session) -> Option<Key> {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let Some(template) = &self.key else {
            return Some(HASHER.hash_one(client_key(session.connection.client.ip())));
        };
        let key = session.evaluate(template).bytes;
        if key.is_empty() { None } else { Some(HASHER.hash_one(key)) }
    }

    /// Counts one use against `key`, and returns the delay to apply. Returns `None` if `key` is
    /// over the limit. A concurrency limit adds its permit to `permits`.
    fn charge(&self, key: Key, now: Instant, permits: &mut Vec<Permit>) -> Option<Duration> {
        if let Some((rate, table)) = &self.zone.rate {
            let burst = self.params.burst.map_or(rate.count(), Bounded::get);
            let backlog = table.charge(key, rate.interval(), burst, now)?;
            let undelayed = self.params.delay_after.map_or(burst, Bounded::get);
            return Some(backlog.saturating_sub(rate.interval() * undelayed));
        }
        let max = self.params.concurrent?.get();
        let mut active = self.zone.active();
        let count = active.entry(key).or_default();
        if *count >= max {
            return None;
        }
        *count += 1;
        permits.push(Permit { zone: self.zone.clone(), key });
        Some(Duration::ZERO)
    }

    fn kind(&self) -> LimitKind {
        if self.zone.rate.is_some() { LimitKind::Rate } else { LimitKind::Concurrency }
    }

    /// Names a result of [`Self::charge`].
    fn status(&self, wait: Option<Duration>) -> LimitStatus {
        let is_dry_run = self.params.dry_run == Some(true);
        match wait {
            Some(Duration::ZERO) => LimitStatus::Passed,
            Some(_) if is_dry_run => LimitStatus::DelayedDryRun,
            Some(_) => LimitStatus::Delayed,
            None if is_dry_run => LimitStatus::RejectedDryRun,
            None => LimitStatus::Rejected,
        }
    }

    /// Undoes [`Self::charge`] for a rate limit. A concurrency limit is released by its [`Permit`].
    fn refund(&self, key: Key) {
        if let Some((rate, table)) = &self.zone.rate {
            table.refund(key, rate.interval());
        }
    }

    fn log_refusal(&self, session: &Session, key: Key, now: Instant) {
        let name = &self.name;
        let (action, dry_run) = match self.params.dry_run {
            Some(true) => ("a dry run would have refused", ", dry run,"),
            _ => ("refused", ""),
        };
        let message = format_args!("{action} a client that is over the limit `{name}`");
        let entry = ErrorEntry::new(ErrorKind::OverLimit, &message)
            .severity(self.params.log_level.map_or(Severity::FAILURE, Severity::from));
        let Some((rate, table)) = &self.zone.rate else {
            let nginx = format_args!("limiting connections{dry_run} by zone \"{name}\"");
            return session.log_error(entry.nginx(&nginx));
        };
        let dry_run = if dry_run.is_empty() { "," } else { dry_run };
        let excess = table.backlog(key, now).div_duration_f64(rate.interval());
        let nginx =
            format_args!("limiting requests{dry_run} excess: {excess:.3} by zone \"{name}\"");
        session.log_error(entry.nginx(&nginx));
    }

    fn log_delay(&self, session: &Session, delay: Duration) {
        let Some((rate, _)) = &self.zone.rate else { return };
        let name = &self.name;
        let severity = match self.params.log_level {
            Some(level) => level.lower().into(),
            None => Severity { nginx: LogLevel::Warn, ..Severity::INFO },
        };
        let (action, dry_run) = match self.params.dry_run {
            Some(true) => ("a dry run would have delayed", ", dry run"),
            _ => ("delayed", ""),
        };
        let message = format_args!("{action} a client by {delay:.1?} for the limit `{name}`");
        let excess = delay.div_duration_f64(rate.interval());
        let nginx =
            format_args!("delaying request{dry_run}, excess: {excess:.3}, by zone \"{name}\"");
        session.log_error(
            ErrorEntry::new(ErrorKind::Delayed, &message).severity(severity).nginx(&nginx),
        );
    }

    fn rejection(&self) -> LimitExceeded {
        LimitExceeded {
            status: self.params.status.map_or(StatusCode::TOO_MANY_REQUESTS, |status| status.0),
            reason: if self.zone.rate.is_some() {
                DropReason::RateLimited
            } else {
                DropReason::ConnectionLimit
            },
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = self.zone.active().entry(self.key) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
