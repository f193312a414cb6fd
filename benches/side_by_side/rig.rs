//! Runs one workload: the proxy under test on one core, its load and upstream on another.

use std::{fs, path::PathBuf};

use rustix::{
    process::{Resource, Rlimit, Signal, getrlimit, setrlimit},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};
use tempfile::NamedTempFile;

use crate::{
    configs::Setup,
    contenders::Contender,
    instructions,
    kit::{Server, free_address, tls::Authority},
    load::Load,
    memory, namespaces,
    results::Measurement,
    upstream::Upstream,
    workloads::{ACCESS_LOG, Metric, Workload},
};

pub struct Rig {
    /// The cores that this process may use. The load runs on the first, and proxies on the last.
    pub cores: Vec<usize>,
    pem: NamedTempFile,
    pub binary: PathBuf,
    other_build: Option<PathBuf>,
    /// The contenders to run, or none to run them all.
    only: Vec<Contender>,
    /// The directory for the results and for callgrind's output.
    pub output: PathBuf,
}

impl Rig {
    pub fn new(
        binary: PathBuf,
        other_build: Option<PathBuf>,
        only: Vec<Contender>,
        output: PathBuf,
    ) -> Self {
        let allowed = sched_getaffinity(None).unwrap();
        let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
        assert!(cores.len() >= 2, "the benchmark needs two cores");
        let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        let (pem, pair) = (NamedTempFile::new().unwrap(), Authority::new().issue("localhost"));
        fs::write(&pem, pair.cert + &pair.key).unwrap();
        fs::create_dir_all(&output).unwrap();
        run_on(&cores[..1]);
        // The proxies run in their own directories, so the paths have to be absolute.
        let whole = |path: PathBuf| path.canonicalize().expect("there is no such binary");
        Self {
            cores,
            pem,
            binary: whole(binary),
            other_build: other_build.map(whole),
            only,
            output,
        }
    }

    pub fn contenders(&self, workload: Workload) -> Vec<Contender> {
        let mut contenders = Contender::all_for(workload);
        if self.other_build.is_some() {
            contenders.push(Contender::OtherBuild);
        }
        if !self.only.is_empty() {
            contenders.retain(|contender| self.only.contains(contender));
        }
        assert!(!contenders.is_empty(), "--only names no proxy that runs {}", workload.name());
        contenders
    }

    pub fn measure(&self, workload: Workload, rounds: usize) -> Measurement {
        if workload.metric() == Metric::CoreTime {
            return namespaces::measure(self, workload, rounds);
        }
        let upstream = Upstream::start(workload);
        let mut measurement = Measurement::new(workload, self.contenders(workload));
        let announce = |round, rounds| eprint!("\r{}: round {round} of {rounds}", workload.name());
        match workload.metric() {
            Metric::CpuTime | Metric::CoreTime | Metric::Latency => {
                let proxies = self.start(workload, &upstream);
                let mut load = Load::new(workload, &proxies);
                // Round 0 is a warm-up.
                for round in 0..=rounds {
                    announce(round, rounds);
                    let costs =
                        self.take_turns(workload, &proxies, round, |_, proxy| load.cost(proxy));
                    if round > 0 {
                        measurement.add(costs);
                    }
                }
                self.shut_down(workload, proxies);
            }
            Metric::Instructions => {
                announce(1, 1);
                measurement.add(self.count_instructions(workload, &upstream));
            }
            // A process may keep memory that it has used, so each round starts new proxies.
            Metric::Memory => {
                let rounds = rounds.min(MEMORY_ROUNDS);
                for round in 1..=rounds {
                    announce(round, rounds);
                    let proxies = self.start(workload, &upstream);
                    memory::warm_up(&proxies);
                    let cost = |_, proxy: &Server| memory::measure(workload, proxy);
                    measurement.add(self.take_turns(workload, &proxies, round, cost));
                }
            }
        }
        eprintln!();
        measurement
    }

    fn count_instructions(
        &self,
        workload: Workload,
        upstream: &Upstream,
    ) -> Result<Vec<f64>, String> {
        self.take_turns(workload, &self.start(workload, upstream), 0, |contender, proxy| {
            let name = format!("{}.{}.callgrind", workload.name(), contender.name());
            instructions::count(workload, proxy, &self.output.join(name))
        })
    }

    /// Runs one round, and returns the cost of each proxy.
    fn take_turns(
        &self,
        workload: Workload,
        proxies: &[Server],
        round: usize,
        mut cost: impl FnMut(Contender, &Server) -> Result<f64, String>,
    ) -> Result<Vec<f64>, String> {
        let contenders = self.contenders(workload);
        take_turns(&contenders, round, |index| {
            let cost = cost(contenders[index], &proxies[index])?;
            if workload.has_access_log() {
                empty_access_log(&proxies[index])?;
            }
            Ok(cost)
        })
    }

    /// Starts the proxies, in the order of [`Self::contenders`].
    pub fn start(&self, workload: Workload, upstream: &Upstream) -> Vec<Server> {
        let start = |contender: Contender| {
            let setup = Setup {
                workload,
                front: free_address(),
                upstream: upstream.address,
                second_upstream: None,
                pem: self.pem.path(),
                root: upstream.root.path(),
            };
            contender.start(&self.program_of(contender), setup)
        };
        let contenders = self.contenders(workload);
        self.on_proxy_cores(workload.workers(), || contenders.into_iter().map(start).collect())
    }

    /// Lets evenkeel exit by itself, because an instrumented build writes its profile only then.
    /// The peers are killed.
    fn shut_down(&self, workload: Workload, proxies: Vec<Server>) {
        for (contender, mut proxy) in self.contenders(workload).into_iter().zip(proxies) {
            if !contender.is_peer() {
                proxy.process.signal(Signal::TERM);
                proxy.process.await_exit();
            }
        }
    }

    pub fn program_of(&self, contender: Contender) -> PathBuf {
        match contender {
            Contender::OtherBuild => self.other_build.clone().unwrap(),
            peer if peer.is_peer() => peer.installed_at().unwrap(),
            _ => self.binary.clone(),
        }
    }

    /// Calls `start`, whose processes then run on the last `count` cores.
    pub fn on_proxy_cores<T>(&self, count: usize, start: impl FnOnce() -> T) -> T {
        run_on(&self.cores[self.cores.len() - count..]);
        let started = start();
        run_on(&self.cores[..1]);
        started
    }
}

/// Calls `cost` with the index of each contender. Each round starts with another one, so that none
/// is always the first.
pub fn take_turns(
    contenders: &[Contender],
    round: usize,
    mut cost: impl FnMut(usize) -> Result<f64, String>,
) -> Result<Vec<f64>, String> {
    let mut costs = vec![0.0; contenders.len()];
    for turn in 0..contenders.len() {
        let index = (round + turn) % contenders.len();
        costs[index] =
            cost(index).map_err(|error| format!("{}: {error}", contenders[index].name()))?;
    }
    Ok(costs)
}

/// Checks that the proxy has written its access log, and frees the disk space.
fn empty_access_log(proxy: &Server) -> Result<(), String> {
    let path = proxy.directory.path().join(ACCESS_LOG);
    if !path.metadata().is_ok_and(|log| log.len() > 0) {
        return Err("the access log is empty".to_owned());
    }
    fs::write(path, "").map_err(|error| error.to_string())
}

/// Pins this thread, and so every process that it starts from now on.
fn run_on(cores: &[usize]) {
    let mut set = CpuSet::new();
    for &core in cores {
        set.set(core);
    }
    sched_setaffinity(None, &set).unwrap();
}

/// Memory varies little from one round to the next, and a round is slow.
const MEMORY_ROUNDS: usize = 3;
