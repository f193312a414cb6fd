//! Runs the upstream processes and injects faults into them. Only one has a fault at a time, and
//! the last never has one.

use std::{collections::HashSet, env, fmt, fs, net::SocketAddr};

use fastrand::Rng;
use rustix::process::Signal;
use tempfile::NamedTempFile;

use crate::{
    disruptions::Disruptions,
    kit::*,
    network::Network,
    upstream::{ROLE, Service},
};

/// The number of upstream processes.
pub const SIZE: usize = 4;

pub struct Farm<'a> {
    network: &'a Network,
    addresses: [SocketAddr; SIZE],
    processes: Vec<Process>,
    journal: NamedTempFile,
    disruptions: &'a Disruptions,
    faults: usize,
}

#[derive(Clone, Copy)]
pub enum Fault {
    Kill,
    Slow,
    /// Freezes the process first, so that many requests are in flight when it dies.
    FreezeAndKill,
    Freeze,
}

impl Fault {
    pub const ALL: [Self; 4] = [Self::Kill, Self::Slow, Self::FreezeAndKill, Self::Freeze];
}

impl<'a> Farm<'a> {
    pub fn start(network: &'a Network, disruptions: &'a Disruptions) -> Self {
        let ports = Service::ALL.len().try_into().unwrap();
        let mut farm = Self {
            network,
            addresses: [(); SIZE].map(|()| (network.upstream_ip(), free_ports(ports)).into()),
            processes: Vec::new(),
            journal: NamedTempFile::new().unwrap(),
            disruptions,
            faults: 0,
        };
        farm.restart_all();
        farm
    }

    /// Returns the first address of each upstream.
    pub fn addresses(&self) -> [SocketAddr; SIZE] {
        self.addresses
    }

    pub fn restart_all(&mut self) {
        self.processes.clear();
        self.processes = (0..SIZE).map(|index| self.spawn(index)).collect();
    }

    /// Injects `fault` into a random upstream, and returns once every upstream is up again.
    pub fn inject(&mut self, fault: Fault, random: &mut Rng, balancer: &Balancer) {
        let index = random.usize(..SIZE - 1);
        self.faults += 1;
        self.disruptions.faults[index].during(|| self.inject_into(index, fault, random, balancer));
    }

    fn inject_into(&mut self, index: usize, fault: Fault, random: &mut Rng, balancer: &Balancer) {
        let process = &self.processes[index];
        match fault {
            Fault::Kill => self.kill(index, balancer),
            Fault::FreezeAndKill => {
                process.signal(Signal::STOP);
                let_pass(random.u64(50..400));
                self.kill(index, balancer);
            }
            Fault::Freeze => process.while_frozen(|| self.await_checks_fail(index, balancer)),
            Fault::Slow => {
                for _ in 0..10 {
                    process.while_frozen(|| let_pass(random.u64(20..150)));
                    let_pass(10);
                }
            }
        }
        until("every upstream is up", || {
            balancer.metric(r#"evenkeel_pool_upstreams{state="down"}"#) == 0
        });
        self.assert_no_upstream_has_complained();
    }

    pub fn assert_no_post_was_repeated(&self) {
        self.assert_no_upstream_has_complained();
        let (journal, mut seen) = (fs::read_to_string(&self.journal).unwrap(), HashSet::new());
        for id in journal.lines() {
            assert!(seen.insert(id), "the POST {id} has reached an upstream twice");
        }
        assert!(!seen.is_empty());
    }

    fn assert_no_upstream_has_complained(&self) {
        for process in &self.processes {
            assert_eq!(process.stderr(), "", "an upstream received data that no client sent");
        }
    }

    fn kill(&mut self, index: usize, balancer: &Balancer) {
        self.disruptions.deaths[index].during(|| {
            self.processes[index].signal(Signal::KILL);
            self.processes[index].finish();
            self.assert_no_upstream_has_complained();
            self.await_checks_fail(index, balancer);
        });
        let_pass(200);
        self.processes[index] = self.spawn(index);
    }

    fn await_checks_fail(&self, index: usize, balancer: &Balancer) {
        for address in Service::ALL.map(|service| service.at(self.addresses[index])) {
            until(&format!("the checks of {address} fail"), || {
                let_pass(20);
                balancer.upstream(address)["reason"].to_string().contains("check failed")
            });
        }
    }

    fn spawn(&self, index: usize) -> Process {
        let role = format!("{index} {} {}", self.addresses[index], self.journal.path().display());
        let mut command = self.network.upstream_command(env::current_exe().unwrap());
        let process = Process::spawn(command.env(ROLE, role));
        until("an upstream has started", || process.stdout().contains("ready"));
        process
    }
}

impl fmt::Display for Farm<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} faults of upstreams", self.faults)
    }
}
