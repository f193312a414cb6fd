//! One task for each upstream, which runs its checks and times its ejections.
//!
//! A reload restarts only the tasks whose settings it changes, so frequent reloads neither add
//! checks nor put them off.

use std::{
    collections::HashMap,
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Semaphore;

use super::{Probe, ProbeError};
use crate::{
    config::{Check, Name},
    net::dial::DialError,
    observe::warn_rarely,
    runtime::Task,
    upstream::{Pool, Thresholds, Upstream},
};

pub struct Probes {
    running: HashMap<(Name, SocketAddr), (Option<Schedule>, Task)>,
    sockets: Rc<Semaphore>,
}

#[derive(Clone, PartialEq)]
struct Schedule {
    check: Check,
    probe: Probe,
    interval: Duration,
    timeout: Duration,
    thresholds: Thresholds,
}

impl Default for Probes {
    fn default() -> Self {
        Self { running: HashMap::new(), sockets: Rc::new(Semaphore::new(CONCURRENT_CHECKS)) }
    }
}

impl Probes {
    /// Looks after the upstreams of `pools`, and no others.
    pub fn follow<'a>(&mut self, pools: impl Iterator<Item = &'a Pool>) {
        let mut before = std::mem::take(&mut self.running);
        for pool in pools {
            for member in &pool.members {
                let schedule = Probe::of(pool, member).map(|probe| Schedule {
                    check: pool.health.check(pool.protocol),
                    probe,
                    interval: pool.health.interval(),
                    timeout: pool.health.timeout(),
                    thresholds: Thresholds { fall: pool.health.fall(), rise: pool.health.rise() },
                });
                let key = (pool.name().clone(), member.upstream.address);
                let task = match before.remove(&key) {
                    Some((running, task)) if running == schedule => task,
                    _ => Task::spawn(look_after(
                        member.upstream.clone(),
                        schedule.clone(),
                        self.sockets.clone(),
                    )),
                };
                self.running.insert(key, (schedule, task));
            }
        }
    }
}

async fn look_after(upstream: Arc<Upstream>, schedule: Option<Schedule>, sockets: Rc<Semaphore>) {
    let checks = async {
        let Some(schedule) = &schedule else { return upstream.report_checks_ended() };
        loop {
            let permit = sockets.acquire().await;
            let started = Instant::now();
            // Boxed, so that thousands of upstreams between checks stay small.
            Box::pin(schedule.check_once(&upstream)).await;
            drop(permit);
            // Jitter keeps the checks of many upstreams, and of many replicas, from falling in step.
            let pause = schedule.interval.mul_f64(0.9 + 0.2 * fastrand::f64());
            tokio::time::sleep_until((started + pause).into()).await;
        }
    };
    tokio::join!(checks, upstream.time_ejections());
}

impl Schedule {
    async fn check_once(&self, upstream: &Upstream) {
        let result = match tokio::time::timeout(self.timeout, self.probe.run(upstream.address))
            .await
        {
            Ok(Err(ProbeError::Dial(error @ DialError::Local(_)))) => {
                return warn_rarely!(upstream = %upstream.address, "skipped a health check: {error}");
            }
            Ok(result) => result.map_err(|error| error.to_string()),
            Err(_) => Err(format!("no answer within {}", humantime::format_duration(self.timeout))),
        };
        upstream.report_check(
            result.map_err(|cause| format!("{} check failed: {cause}", self.check)),
            self.thresholds,
        );
    }
}

/// The most descriptors that checks take from traffic.
const CONCURRENT_CHECKS: usize = 256;
