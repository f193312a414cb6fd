//! Measures the balancer's memory, descriptors, tasks and threads, to find leaks.

use std::{
    fmt, fs,
    time::{Duration, Instant},
};

use crate::kit::*;

#[derive(Clone, Copy)]
pub struct Usage {
    kib: u64,
    /// Descriptors other than pipes. Pipes are counted separately, because each worker caches a
    /// few.
    descriptors: usize,
    pipes: usize,
    tasks: u64,
    threads: u64,
    /// The sum of open connections, open flows and the upstreams' active work.
    work: u64,
}

impl Usage {
    /// `pid` is the process that is serving.
    pub fn of(balancer: &Balancer, pid: u32) -> Self {
        let all = descriptors(pid);
        let pipes = all.iter().filter(|descriptor| descriptor.starts_with("pipe:")).count();
        let gauges = ["listener_open_connections", "listener_open_flows", "upstream_active"];
        Self {
            kib: resident_kib(pid),
            descriptors: all.len() - pipes,
            pipes,
            tasks: balancer.metric("evenkeel_tasks"),
            threads: status_field(pid, "Threads:"),
            work: gauges.map(|gauge| balancer.metric(&format!("evenkeel_{gauge}"))).iter().sum(),
        }
    }

    /// Returns the lowest counts of several samples, because health checks briefly use descriptors
    /// and tasks.
    pub fn least(balancer: &Balancer, pid: u32) -> Self {
        let looks = (0..10).map(|_| {
            let_pass(30);
            Self::of(balancer, pid)
        });
        looks
            .reduce(|a, b| Self {
                descriptors: a.descriptors.min(b.descriptors),
                tasks: a.tasks.min(b.tasks),
                ..b
            })
            .unwrap()
    }

    /// Waits until usage is back at `self`, which was measured before any traffic. The allocator
    /// keeps some freed memory, so memory is compared with `warm` instead: the KiB in use early in
    /// the soak.
    pub fn await_return(self, balancer: &Balancer, pid: u32, warm: u64) {
        let (deadline, most) =
            (Instant::now() + PATIENCE + UPSTREAM_IDLE_TIMEOUT, warm + warm / 4 + MEMORY_SLACK);
        let is_back = |now: Self| {
            now.work == 0
                && now.descriptors <= self.descriptors + QUIC_FORWARDING_SOCKETS
                && now.pipes <= self.pipes + SPARE_PIPE_ENDS
                && now.tasks <= self.tasks
                && now.threads <= self.threads + SPARE_THREADS
                && now.kib <= most
        };
        let now = loop {
            let now = Self::least(balancer, pid);
            if is_back(now) || Instant::now() > deadline {
                break now;
            }
        };
        println!(" before: {self}\n  after: {now}\nmemory was {warm} KiB when warm");
        assert!(
            is_back(now),
            "resources have leaked; the open descriptors are: {:?}",
            descriptors(pid)
        );
    }
}

/// Returns the anonymous resident memory, which leaves out the binary's own pages.
pub fn resident_kib(pid: u32) -> u64 {
    status_field(pid, "RssAnon:")
}

fn status_field(pid: u32, label: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(label)).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}

/// Returns the target of each open file descriptor, such as `socket:[123]`.
fn descriptors(pid: u32) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
    targets.map(|target| target.display().to_string()).collect()
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kib, descriptors, pipes, tasks, threads, work } = self;
        write!(
            f,
            "{kib} KiB, {descriptors} descriptors and {pipes} pipe ends, {tasks} tasks, {threads} threads, {work} connections, flows and requests"
        )
    }
}

/// How long the balancer keeps an idle upstream connection.
const UPSTREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// After an upgrade, each of the two workers keeps a socket to forward QUIC packets to the previous
/// process. More upgrades add none.
const QUIC_FORWARDING_SOCKETS: usize = 2;

/// Each of the two workers caches up to four pipes, which have two ends each.
const SPARE_PIPE_ENDS: usize = 2 * 4 * 2;

/// The blocking threads that render `/metrics`. They stay alive while it is being polled.
const SPARE_THREADS: u64 = 3;

/// Memory growth that is tolerated on top of a quarter of the warm size, in KiB.
const MEMORY_SLACK: u64 = 4 << 10;
