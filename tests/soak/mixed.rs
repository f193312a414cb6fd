//! The scenarios `loopback` and `namespaces`, which have every kind of traffic.
//!
//! The binary is upgraded only in the first third of the time. One process then serves for the
//! rest, because another upgrade would hide its leaks.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use fastrand::Rng;

use crate::{
    clients::{self, Clients, Route, Shared},
    config::{Frontends, Layout},
    disk::{self, Disk},
    disruptions::Disruptions,
    farm::{Farm, Fault},
    kit::*,
    network::Network,
    reloader::Reloader,
    upgrades::Upgrader,
    usage::{self, Usage},
};

pub fn on_loopback(time: Duration, random: &mut Rng) {
    run(&Network::Loopback, Disk::ordinary(), time, random);
}

pub fn in_namespaces(time: Duration, random: &mut Rng) {
    Host::new().run(|| run(&Network::veth(), Disk::tmpfs(), time, random));
}

/// What the thread that injects faults shares with the thread that reloads.
struct Soak<'a> {
    balancer: &'a Balancer,
    upgrader: &'a Upgrader<'a>,
    disk: &'a Disk,
    clients: &'a Clients,
    shared: &'a Shared,
    began: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Upgrades,
    OneProcess,
}

fn run(network: &Network, mut disk: Disk, time: Duration, random: &mut Rng) {
    let disruptions = Arc::new(Disruptions::default());
    let mut farm = Farm::start(network, &disruptions);
    let layout = Layout {
        frontends: Frontends::new(network),
        upstreams: farm.addresses(),
        disk: disk.path().to_owned(),
        has_fast_path: network.has_fast_path(),
    };
    let authority = tls::Authority::new();
    let launch = disk.launch();
    authority.issue("localhost").write(launch.directory.path(), "tls");
    let first = layout.config(None);
    let balancer = &launch.start(&first);
    disk.open(balancer);
    let upgrader = &Upgrader::new(balancer);
    let idle = Usage::least(balancer, upgrader.pid());

    let shared =
        Shared::new(&layout.frontends, authority.client(), disruptions.clone(), Route::ALL);
    let clients = Clients::start(clients::OF_EVERY_KIND, &shared, network, random);
    let mut reloader = Reloader::new(balancer, &authority, &layout, random.fork());
    let began = Instant::now();
    let soak = Soak { balancer, upgrader, disk: &disk, clients: &clients, shared: &shared, began };
    soak.run(Phase::Upgrades, time / 3, &mut farm, &mut reloader, random);
    let warm = soak.run(Phase::OneProcess, time * 2 / 3, &mut farm, &mut reloader, random);
    balancer.reload(&first);
    soak.await_use_of_disk_and_caches();
    if layout.has_fast_path {
        await_fast_path(balancer);
    }
    clients.finish();
    println!("{farm}; {reloader}; {} upgrades", upgrader.count());

    farm.assert_no_post_was_repeated();
    if time < OUTLASTS_IDLE_CONNECTIONS {
        farm.restart_all();
    }
    idle.await_return(balancer, upgrader.pid(), warm);
    assert_eq!(balancer.metric("evenkeel_process_panics_total"), 0);
}

impl Soak<'_> {
    /// Injects faults on this thread and reloads on another. Returns the peak memory in KiB during
    /// the first quarter of `time`.
    fn run(
        &self,
        phase: Phase,
        time: Duration,
        farm: &mut Farm<'_>,
        reloader: &mut Reloader<'_>,
        random: &mut Rng,
    ) -> u64 {
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let reloading = scope.spawn(|| {
                for round in (0_u32..).take_while(|&round| round == 0 || !is_over.load(SeqCst)) {
                    self.disk.truncate_access_log();
                    if self.disk.is_tmpfs && round % 3 == 0 {
                        self.with_full_disk(|| self.reload(phase, reloader));
                    } else {
                        self.reload(phase, reloader);
                    }
                }
            });
            let _end = SetOnDrop(&is_over);
            self.inject_faults(phase, time, farm, random, || !reloading.is_finished())
        })
    }

    /// Injects one fault after another, and checks that every client is served between any two.
    /// The second phase has each kind of fault at least once, however short `time` is.
    fn inject_faults(
        &self,
        phase: Phase,
        time: Duration,
        farm: &mut Farm<'_>,
        random: &mut Rng,
        is_reloading: impl Fn() -> bool,
    ) -> u64 {
        let began = Instant::now();
        let mut next_report = Duration::ZERO;
        let (mut faults, mut warm) = (0, 0);
        let first = random.usize(..Fault::ALL.len());
        let fewest = if phase == Phase::Upgrades { 1 } else { Fault::ALL.len() };
        while began.elapsed() < time || faults < fewest {
            farm.inject(Fault::ALL[(first + faults) % Fault::ALL.len()], random, self.balancer);
            faults += 1;
            let_pass(random.u64(100..400));
            self.clients.await_progress();
            assert!(is_reloading(), "a reload has failed");
            if phase == Phase::Upgrades {
                continue;
            }
            if began.elapsed() < time / 4 || faults <= Fault::ALL.len() {
                warm = warm.max(usage::resident_kib(self.upgrader.pid()));
            }
            if began.elapsed() >= next_report {
                next_report += (time / 20).max(Duration::from_secs(5));
                let usage = Usage::of(self.balancer, self.upgrader.pid());
                println!("{:5} s: {usage}", self.began.elapsed().as_secs());
            }
        }
        warm
    }

    /// Makes one round of reloads. In the first phase, an upgrade comes first, with another round
    /// while the old process drains.
    fn reload(&self, phase: Phase, reloader: &mut Reloader<'_>) {
        if phase == Phase::Upgrades {
            self.shared.disruptions.upgrade.during(|| {
                let old = self.upgrader.upgrade();
                reloader.step();
                old.await_exit();
            });
        }
        reloader.step();
    }

    /// Fills the disk, runs `work`, empties the disk, and waits until the balancer uses it again.
    ///
    /// The manual allows a full disk these effects, and the clients accept no other:
    ///
    /// - A request whose body needs a temporary file gets 500.
    /// - Lines of the access log are dropped and counted.
    /// - Responses are not stored in the cache's directory, and buffered responses are read at the
    ///   client's pace. Both still arrive whole.
    fn with_full_disk(&self, work: impl FnOnce()) {
        self.shared.disruptions.full_disk.during(|| {
            self.disk.fill();
            work();
            // The balancer frees some space whenever it closes a temporary file.
            let while_full = |what: &str, condition: &dyn Fn() -> bool| {
                until(what, || {
                    self.disk.fill();
                    let_pass(20);
                    condition()
                });
            };
            let dropped =
                || self.balancer.metric(r#"evenkeel_log_lines_dropped_total{log="access"}"#);
            let dropped_before = dropped();
            while_full("an upload gets 500", &rises(&self.shared.refused_uploads));
            while_full("lines of the access log are dropped", &|| dropped() > dropped_before);
            for warning in FULL_DISK_WARNINGS {
                while_full(warning, &|| self.balancer.times_logged(warning) > 0);
            }
            self.disk.empty();
        });
        self.await_use_of_disk_and_caches();
    }

    /// Waits until the access log, each cache and each kind of temporary file has taken new data.
    fn await_use_of_disk_and_caches(&self) {
        let log_size = self.disk.access_log_size();
        let has_memory_hit = rises(&self.shared.memory_hits);
        let has_disk_hit = rises(&self.shared.disk_hits);
        for name in [disk::UPLOADS, disk::RESPONSES] {
            until(&format!("there is a temporary file in {name}"), || {
                disk::has_temporary_file(self.upgrader.pid(), name)
            });
        }
        until("a new response is served from memory", has_memory_hit);
        until("a new response is served from the cache's directory", has_disk_hit);
        until("the access log grows", || self.disk.access_log_size() > log_size);
    }
}

/// Returns a condition that holds once `counter` is above its present value.
fn rises(counter: &AtomicU64) -> impl Fn() -> bool {
    let before = counter.load(SeqCst);
    move || counter.load(SeqCst) > before
}

/// Waits until the kernel has forwarded more datagrams for each listener that can use the fast path.
fn await_fast_path(balancer: &Balancer) {
    for name in ["dns", "ntp", "udp"] {
        let series = format!(r#"evenkeel_listener_fast_path_datagrams_total{{listener="{name}"}}"#);
        let before = balancer.metric(&series);
        until(&format!("{name} takes the fast path"), || balancer.metric(&series) > before);
        let total = balancer.metric(&series);
        println!("{total} datagrams of {name} have taken the fast path since the last upgrade");
    }
}

/// Sets a flag when it is dropped, so that the reloading thread also stops if the main thread
/// panics.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// What the log says when the cache and a buffered response find the disk full. Such lines are
/// throttled, so only the first full disk is sure to cause them.
const FULL_DISK_WARNINGS: [&str; 2] =
    ["cannot use the cache's directory", "cannot buffer a response"];

/// A soak at least this long ends by waiting the minute for which idle upstream connections are
/// kept. A shorter one restarts the upstreams to close them.
const OUTLASTS_IDLE_CONNECTIONS: Duration = Duration::from_secs(120);
