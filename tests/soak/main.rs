//! Sends every kind of traffic at once and verifies each byte, while things go wrong around the
//! balancer: `cargo test --test soak [-- SCENARIO...]`. Without a name, every scenario runs.
//!
//! | Scenario | What happens | Needs |
//! | --- | --- | --- |
//! | `loopback` | Configs and certificates are reloaded, the binary is upgraded in place, and upstreams are killed, frozen and slowed. | Nothing |
//! | `namespaces` | The same over veth pairs with the fast path, while the disk fills and empties. | Root |
//! | `sidecar` | A sidecar serves HTTP and is reloaded, under a memory limit. | Root |
//!
//! | Variable | Default | |
//! | --- | --- | --- |
//! | `SOAK_TIME` | `12s`, and `6s` for `sidecar` | How long the traffic of each scenario lasts. |
//! | `SOAK_BINARY` | the one just built | The balancer to run. |
//! | `SOAK_SEED` | random | Decides what is sent and what goes wrong, but not when. |
//! | `SOAK_MEMORY` | `64MiB` | The sidecar's memory limit. |

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "that is how tests fail"
)]
#![allow(clippy::wildcard_imports, reason = "the other tests import the kit in the same way")]

#[path = "../kit/mod.rs"]
mod kit;

#[path = "../blackbox/http3/client.rs"]
#[allow(dead_code, reason = "the soak uses a part of this client")]
mod http3_client;

mod cgroup;
mod clients;
mod config;
mod disk;
mod disruptions;
mod farm;
mod mixed;
mod network;
mod reloader;
mod sidecar;
mod transfer;
mod upgrades;
mod upstream;
mod usage;

use std::{env, ffi::OsString, time::Duration};

use fastrand::Rng;

struct Scenario {
    name: &'static str,
    default_time: Duration,
    needs_root: bool,
    run: fn(Duration, &mut Rng),
}

const SCENARIOS: [Scenario; 3] = [
    Scenario {
        name: "loopback",
        default_time: Duration::from_secs(12),
        needs_root: false,
        run: mixed::on_loopback,
    },
    Scenario {
        name: "namespaces",
        default_time: Duration::from_secs(12),
        needs_root: true,
        run: mixed::in_namespaces,
    },
    Scenario {
        name: "sidecar",
        default_time: Duration::from_secs(6),
        needs_root: true,
        run: sidecar::run,
    },
];

fn main() {
    if let Ok(role) = env::var(upstream::ROLE) {
        upstream::serve(&role);
    }
    let time = env::var("SOAK_TIME").ok().map(|time| humantime::parse_duration(&time).unwrap());
    let seed =
        env::var("SOAK_SEED").map_or_else(|_| fastrand::u64(..), |seed| seed.parse().unwrap());
    for Scenario { name, default_time, run, .. } in chosen_scenarios() {
        let time = time.unwrap_or(*default_time);
        println!(
            "\n{name}: soaking for {} with SOAK_SEED={seed}",
            humantime::format_duration(time)
        );
        run(time, &mut Rng::with_seed(seed));
    }
}

/// Returns the scenarios that the arguments name. Panics if one of them lacks its privileges.
fn chosen_scenarios() -> Vec<&'static Scenario> {
    let find = |name: String| {
        let scenario = SCENARIOS.iter().find(|scenario| scenario.name == name);
        scenario.unwrap_or_else(|| panic!("there is no scenario {name:?}"))
    };
    let names = env::args().skip(1).filter(|argument| !argument.starts_with('-'));
    let mut chosen: Vec<_> = names.map(find).collect();
    if chosen.is_empty() {
        chosen.extend(&SCENARIOS);
    }
    for Scenario { name, needs_root, .. } in &chosen {
        assert!(
            !needs_root || rustix::process::geteuid().is_root(),
            "the scenario {name} needs root; `cargo test --test soak -- loopback` does not"
        );
    }
    chosen
}

/// Returns the path of the balancer's binary.
fn binary() -> OsString {
    env::var_os("SOAK_BINARY").unwrap_or_else(|| kit::REAL_BINARY.into())
}
