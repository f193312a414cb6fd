//! Sends every kind of traffic at once and verifies each byte, while configs and certificates are
//! reloaded and upstreams are killed, frozen and slowed: `cargo test --test soak`.
//!
//! | Variable | Default | |
//! | --- | --- | --- |
//! | `SOAK_TIME` | `20s` | How long the traffic lasts. |
//! | `SOAK_BINARY` | the one just built | The balancer to run. |
//! | `SOAK_SEED` | random | Decides what is sent and what goes wrong, but not when. |

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "that is how tests fail"
)]
#![allow(clippy::wildcard_imports, reason = "the other tests import the kit in the same way")]

#[path = "../kit/mod.rs"]
mod kit;

mod clients;
mod config;
mod farm;
mod transfer;
mod upstream;
mod usage;

use std::{
    env,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::{Duration, Instant},
};

use fastrand::Rng;

use self::{
    clients::{Clients, Shared},
    config::{Frontends, Reloader},
    farm::Farm,
    kit::{Balancer, Launch, let_pass, tls::Authority},
    usage::Usage,
};

fn main() {
    if let Ok(role) = env::var(upstream::ROLE) {
        upstream::serve(&role);
    }
    let time = env::var("SOAK_TIME")
        .map_or(DEFAULT_TIME, |time| time.parse::<humantime::Duration>().unwrap().into());
    let seed =
        env::var("SOAK_SEED").map_or_else(|_| fastrand::u64(..), |seed| seed.parse().unwrap());
    println!("soaking for {} with SOAK_SEED={seed}", humantime::format_duration(time));
    let mut random = Rng::with_seed(seed);

    let (mut farm, frontends, authority) = (Farm::start(), Frontends::new(), Authority::new());
    let launch = env::var_os("SOAK_BINARY")
        .map_or_else(Launch::new, |binary| Launch::by(Command::new(binary)));
    authority.issue("localhost").write(launch.directory.path(), "tls");
    let first = config::text(&frontends, farm.ports(), None);
    let balancer = launch.start(&first);
    let idle = Usage::least(&balancer);

    let shared = Shared { frontends, tls: authority.client(), deaths: farm.deaths() };
    let clients = Clients::start(shared, &mut random);
    let mut reloader = Reloader::new(&balancer, &authority, frontends, farm.ports(), random.fork());
    let is_over = AtomicBool::new(false);
    let (faults, warm) = std::thread::scope(|scope| {
        let reloading = scope.spawn(|| {
            while !is_over.load(SeqCst) {
                reloader.step();
            }
        });
        let _end = SetOnDrop(&is_over);
        let is_reloading = || !reloading.is_finished();
        inject_faults(&mut farm, &balancer, &clients, time, &mut random, is_reloading)
    });
    clients.finish();
    println!("{faults} faults of upstreams; {reloader}");

    farm.assert_no_post_was_repeated();
    balancer.reload(&first);
    if time < OUTLASTS_IDLE_CONNECTIONS {
        farm.restart_all();
    }
    idle.await_return(&balancer, warm);
    assert_eq!(balancer.metric("evenkeel_process_panics_total"), 0);
}

/// Injects one fault after another, each kind at least once, and checks that every client is served
/// between any two. Returns the number of faults, and the peak memory in KiB during the first
/// quarter of the time.
fn inject_faults(
    farm: &mut Farm,
    balancer: &Balancer,
    clients: &Clients,
    time: Duration,
    random: &mut Rng,
    is_reloading: impl Fn() -> bool,
) -> (usize, u64) {
    let (began, mut faults, mut warm) = (Instant::now(), 0, 0);
    let mut next_report = Duration::ZERO;
    while began.elapsed() < time || faults < farm::Fault::ALL.len() {
        farm.inject(farm::Fault::ALL[faults % farm::Fault::ALL.len()], random, balancer);
        faults += 1;
        let_pass(random.u64(100..600));
        clients.await_progress();
        assert!(is_reloading(), "a reload has failed");
        if began.elapsed() < time / 4 || faults <= farm::Fault::ALL.len() {
            warm = warm.max(balancer.process.resident_kib());
        }
        if began.elapsed() >= next_report {
            next_report += (time / 20).max(Duration::from_secs(5));
            println!("{:5} s: {}", began.elapsed().as_secs(), Usage::of(balancer));
        }
    }
    (faults, warm)
}

/// Sets a flag when it is dropped, so that the reloading thread also stops if the main thread
/// panics.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

const DEFAULT_TIME: Duration = Duration::from_secs(20);

/// A soak at least this long ends by waiting the minute for which idle upstream connections are
/// kept. A shorter one restarts the upstreams to close them.
const OUTLASTS_IDLE_CONNECTIONS: Duration = Duration::from_secs(120);
