//! Keeps one task for each upstream, which runs its health checks and ends its ejections on time.
//!
//! A reload restarts only the tasks whose settings it changes, so frequent reloads neither add
//! checks nor delay them.

use std::{
    cell::RefCell,
    collections::HashMap,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Semaphore;

use super::{CheckError, HealthCheck, ntp};
use crate::{
    config::{Check, Name},
    observe::warn_throttled,
    runtime::{LONG_RESTART_DELAY, Task, restart_on_panic},
    upstream::{CheckResult, ClockState, Pool, Thresholds, Upstream},
};

/// Owns the health check tasks of all pools. Dropping it stops them.
pub struct HealthChecker {
    pools: HashMap<Name, PoolMonitors>,
    /// Limits the checks that are in progress to [`CONCURRENT_CHECKS`].
    permits: Rc<Semaphore>,
}

/// The tasks of one pool.
#[derive(Default)]
struct PoolMonitors {
    /// The pointer is a safe key: each task keeps its upstream alive, so it cannot be reused.
    tasks: HashMap<*const Upstream, (HealthCheck, Task)>,
    members: Members,
}

/// The current upstreams of a pool, whose clocks the NTP check compares with each other.
type Members = Rc<RefCell<Vec<Arc<Upstream>>>>;

impl Default for HealthChecker {
    fn default() -> Self {
        Self { pools: HashMap::new(), permits: Rc::new(Semaphore::new(CONCURRENT_CHECKS)) }
    }
}

impl HealthChecker {
    /// Starts and stops tasks so that exactly the upstreams of `pools` are monitored.
    pub fn set_pools<'a>(&mut self, pools: impl Iterator<Item = &'a Pool>) {
        let mut old_pools = std::mem::take(&mut self.pools);
        for pool in pools {
            let old = old_pools.remove(pool.name()).unwrap_or_default();
            let monitors = self.monitor_pool(pool, old);
            self.pools.insert(pool.name().clone(), monitors);
        }
    }

    /// Returns a task for each member of `pool`. It reuses the `old` tasks whose check is
    /// unchanged.
    fn monitor_pool(&self, pool: &Pool, old: PoolMonitors) -> PoolMonitors {
        let PoolMonitors { tasks: mut old_tasks, members } = old;
        members.replace(pool.members.iter().map(|member| member.upstream.clone()).collect());
        let settings = Arc::new(pool.config.health.clone());
        let mut tasks = HashMap::with_capacity(pool.members.len());
        for member in &pool.members {
            let health_check = HealthCheck {
                check: pool.check,
                settings: settings.clone(),
                address: member.upstream.address.at_port(settings.port()),
                host: member.host.clone(),
                authority: member.authority(),
                protocol: pool.config.check_protocol(),
                dns_transport: pool.config.transport,
                dialler: pool.check_dialler.clone(),
            };
            let key = Arc::as_ptr(&member.upstream);
            if let Some((old_check, task)) = old_tasks.remove(&key)
                && old_check == health_check
            {
                tasks.insert(key, (old_check, task));
                continue;
            }
            let monitor = Monitor {
                upstream: member.upstream.clone(),
                health_check: health_check.clone(),
                members: members.clone(),
            };
            let permits = self.permits.clone();
            let task = Task::spawn(restart_on_panic(LONG_RESTART_DELAY, async move || {
                monitor.run(&permits).await
            }));
            tasks.insert(key, (health_check, task));
        }
        PoolMonitors { tasks, members }
    }
}

/// The state of the task for one upstream.
struct Monitor {
    upstream: Arc<Upstream>,
    health_check: HealthCheck,
    members: Members,
}

impl Monitor {
    async fn run(&self, permits: &Semaphore) {
        if self.health_check.check != Check::Ntp {
            // A reload may have replaced an NTP check, whose last sample would be reported for
            // ever.
            self.upstream.set_clock(ClockState::default());
        }
        tokio::join!(self.run_checks(permits), self.upstream.run_ejection_timer());
    }

    async fn run_checks(&self, permits: &Semaphore) {
        let HealthCheck { check, settings, .. } = &self.health_check;
        if *check == Check::None {
            self.upstream.report_checks_ended();
            return;
        }
        let mut backoff = Backoff::default();
        loop {
            let permit = permits.acquire().await;
            let started = Instant::now();
            // The check is boxed so that each of thousands of tasks stays small while it sleeps.
            Box::pin(self.check_once(&mut backoff)).await;
            drop(permit);
            let jitter = rand::random_range(1.0 - JITTER..1.0 + JITTER);
            let pause = backoff.apply(settings.interval(*check)).mul_f64(jitter);
            tokio::time::sleep_until((started + pause).into()).await;
        }
    }

    /// Runs one check, and reports its result to the upstream.
    async fn check_once(&self, backoff: &mut Backoff) {
        let upstream = &self.upstream;
        let HealthCheck { check, settings, .. } = &self.health_check;
        let outcome = self.health_check.run().await;
        // A local error, such as a lack of file descriptors, says nothing about the upstream.
        if let Err(CheckError::Dial(error)) = &outcome
            && error.is_local()
        {
            warn_throttled!(upstream = %upstream.address, "skipped a health check: {error}");
            return;
        }
        let sample = if let Ok(sample) = outcome { sample } else { None };
        upstream.set_clock(ClockState { sample, ..upstream.clock() });
        backoff.handle(&outcome);

        let thresholds = Thresholds { fall: settings.fall(), rise: settings.rise() };
        let result = match outcome {
            Ok(None) => CheckResult::Passed,
            Ok(Some(_)) => {
                let pool = self.members.borrow();
                ntp::compare_clocks(upstream, &pool, settings.max_offset(), thresholds)
            }
            Err(error) => {
                let reason = format!("{check} check failed: {error}");
                match error {
                    CheckError::Dial(_) | CheckError::Unhealthy(_) => CheckResult::Failed(reason),
                    CheckError::KissOfDeath(_) => CheckResult::KissOfDeath(reason),
                    CheckError::WrongTime(_) => CheckResult::WrongTime(reason),
                }
            }
        };
        let counters = upstream.counters.local();
        if matches!(result, CheckResult::Passed) {
            counters.checks_passed.add(1);
        } else {
            counters.checks_failed.add(1);
        }
        upstream.report_check(result, thresholds);
    }
}

/// Exponential backoff of the check interval, for an NTP server that sends Kiss-o'-Death packets.
#[derive(Default)]
struct Backoff {
    /// How many times the interval is doubled.
    doublings: u32,
    /// The checks that have passed since the interval last changed.
    passes: u32,
}

impl Backoff {
    /// Doubles the interval after a Kiss-o'-Death, and halves it after [`PASSES_TO_HALVE`] passes.
    fn handle<T>(&mut self, outcome: &Result<T, CheckError>) {
        match outcome {
            Err(CheckError::KissOfDeath(_)) => {
                self.doublings = (self.doublings + 1).min(MAX_DOUBLINGS);
                self.passes = 0;
            }
            Err(_) => {}
            Ok(_) => {
                self.passes += 1;
                if self.passes == PASSES_TO_HALVE {
                    self.doublings = self.doublings.saturating_sub(1);
                    self.passes = 0;
                }
            }
        }
    }

    fn apply(&self, interval: Duration) -> Duration {
        interval * (1 << self.doublings)
    }
}

/// Bounds the file descriptors that checks take away from traffic. Further checks wait their turn.
const CONCURRENT_CHECKS: usize = 256;

/// Each interval varies at random by up to this fraction, so that the checks of many upstreams and
/// of many replicas do not synchronise.
const JITTER: f64 = 0.1;

/// This stretches an interval of 16 s to 1024 s, the usual maximum poll interval of NTP clients.
const MAX_DOUBLINGS: u32 = 6;

/// The interval recovers slowly, because a quick return would only hit the server's limit again.
const PASSES_TO_HALVE: u32 = 8;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kiss_of_death_doubles_the_interval_and_eight_passes_halve_it() {
        let mut backoff = Backoff::default();
        let mut after = |times, result: Result<(), CheckError>| {
            for _ in 0..times {
                backoff.handle(&result);
            }
            backoff.apply(Duration::from_secs(16)).as_secs()
        };
        let kiss = || Err(CheckError::KissOfDeath("RATE".into()));
        assert_eq!(
            [
                after(1, kiss()),
                after(20, kiss()),
                after(7, Ok(())),
                after(1, Ok(())),
                after(99, Ok(()))
            ],
            [32, 1024, 1024, 512, 16]
        );
    }
}
