//! The shared test kit: the real binary, mock upstreams, and blocking clients.
//!
//! All traffic stays on loopback or in namespaces of its own, and every wait has a deadline.

#![allow(dead_code, unused_imports, reason = "each test target uses a part of the kit")]

mod balancer;
mod config_map;
mod crowd;
pub mod dns;
mod hosts;
mod http;
pub mod http2;
mod load;
mod name_server;
pub mod ntp;
mod ports;
mod process;
mod relay;
mod servers;
mod tcp;
pub mod tls;
mod udp;
mod upgrade;

use std::time::{Duration, Instant};

pub use balancer::{
    Balancer, Launch, check_nginx_conf, config_error, evenkeel, listener, pool, pooled_listener,
};
pub use config_map::ConfigMap;
pub use crowd::{Clients, Crowd, Script, answer_ntp, answer_quickly};
pub use hosts::{Host, shell};
pub use http::{HttpClient, HttpUpstream, Message, ask, get, read_chunk, response};
pub use load::Load;
pub use name_server::NameServer;
pub use ports::{free_address, free_port, free_ports};
pub use process::{Finished, Process};
pub use relay::{Direction, Relay};
pub use servers::{NSD_KEY, Server, dnsperf_queries, find_tool, iperf3_bytes, tool, wrk_requests};
pub use tcp::{
    BlackHole, TcpUpstream, connect, connect_between, connect_from, greeting, is_refused, read_line,
};
pub use udp::{Request, UdpClient, UdpUpstream};
pub use upgrade::{Binary, Descendant, REAL_BINARY, Upgradable};

/// The deadline of every wait. Only a failing test waits this long, so it allows for a very busy
/// machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls until `condition` holds, and panics after [`PATIENCE`]. `what` names the condition in that
/// panic.
#[track_caller]
pub fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Sleeps. Use this only where time itself is under test, as with a slow peer or an event that must
/// not happen.
pub fn let_pass(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

/// Returns random bytes, so that any loss, repetition or reordering shows. Equal lengths give equal
/// bytes.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}
