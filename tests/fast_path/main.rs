//! Runs the same scenarios on sockets and on the fast path: `cargo test --test fast_path`, as root.
//!
//! Each scenario has three network namespaces of its own, for the client, the balancer and the
//! upstreams. The balancer has only `CAP_BPF` and `CAP_NET_ADMIN`.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "that is how tests fail"
)]

#[path = "../kit/mod.rs"]
mod kit;

mod dns;
mod guards;
mod ntp;
mod rig;
mod setup;
mod udp;
