//! Runs one workload: the proxy under test on one core, its load and upstream on another.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{
    contenders::Contender,
    kit::{Crowd, Server, let_pass},
    results::{Measurement, Sample},
    workloads::Workload,
};

pub struct Rig {
    proxy_core: usize,
    load_core: usize,
}

impl Rig {
    pub fn new() -> Self {
        let allowed = sched_getaffinity(None).unwrap();
        let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
        let [load_core, .., proxy_core] = cores[..] else {
            panic!("the benchmark needs two cores")
        };
        Self { proxy_core, load_core }
    }

    pub fn measure(&self, workload: Workload, rounds: usize) -> Measurement {
        let contenders = Contender::all_for(workload);
        run_on(self.load_core);
        let upstream = workload.upstream();
        run_on(self.proxy_core);
        let proxies: Vec<_> = contenders
            .iter()
            .map(|contender| contender.start(workload, upstream.address))
            .collect();
        run_on(self.load_core);

        let mut crowd = Crowd::new();
        let mut measurement = Measurement { workload, contenders, rounds: Vec::new(), voided: 0 };
        // Round 0 warms up.
        for round in 0..=rounds {
            eprint!("\r{}: round {round} of {rounds}", workload.name());
            // Each round starts with another contender, so that none always follows the same one.
            let first = round % proxies.len();
            let order = proxies.iter().cycle().skip(first).take(proxies.len());
            match order
                .map(|proxy| sample(proxy, || workload.load(proxy.address, &upstream, &mut crowd)))
                .collect::<Result<Vec<_>, _>>()
            {
                _ if round == 0 => {}
                Ok(mut samples) => {
                    samples.rotate_right(first);
                    measurement.rounds.push(samples);
                }
                Err(error) => {
                    eprintln!(" is void: {error}");
                    measurement.voided += 1;
                }
            }
        }
        eprintln!();
        measurement
    }
}

fn sample(proxy: &Server, load: impl FnOnce() -> Result<f64, String>) -> Result<Sample, String> {
    let before = proxy.process.cpu_time();
    let units = load();
    // Closing the load's connections is part of its cost, and no part of the next one's.
    let_pass(50);
    let cpu = proxy.process.cpu_time().saturating_sub(before);
    units.map(|units| Sample { units, cpu_microseconds: cpu.as_secs_f64() * 1e6 })
}

/// Pins this thread, and so every process that it starts from now on.
fn run_on(core: usize) {
    let mut only = CpuSet::new();
    only.set(core);
    sched_setaffinity(None, &only).unwrap();
}
