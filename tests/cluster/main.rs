//! The controller and the images on a real cluster. `tests/cluster/run` starts one, and runs these.
//!
//! For another cluster, set `KUBECONFIG`; `NODE_IP`, an address of this host and of a node, which pods can reach;
//! and `EVENKEEL_IMAGE` and `EVENKEEL_NGINX_IMAGE`. Then run `cargo test --test cluster`. It must have no `NginxLB`
//! CRD, no Route API and no OLM, since the tests install and remove their CRDs. `EVENKEEL_CRDS` is a directory with those.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "that is how tests fail"
)]

#[path = "../kit/mod.rs"]
mod kit;

mod control;
mod failures;
mod installs;
mod objects;
mod rig;
mod takeover;
mod traffic;
