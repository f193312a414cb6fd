//! Tests the controller and the images on a real cluster. `tests/cluster/run` starts one, and runs
//! these tests.
//!
//! To use another cluster, set `KUBECONFIG`, `EVENKEEL_IMAGE`, `EVENKEEL_NGINX_IMAGE` and
//! `NODE_IP`, and run `cargo test --test cluster`. `NODE_IP` is an address of both this host and a
//! node, which pods can reach. The cluster must have no `NginxLB` CRD, no Route API and no OLM,
//! because the tests install and remove those CRDs. `EVENKEEL_CRDS` names a directory with the CRDs
//! of Routes and of OLM. The test of an upgrade needs `EVENKEEL_RELEASED`, the directory that
//! `tests/cluster/released` prints, and `EVENKEEL_RELEASED_IMAGE`, an image of its binary. The tests
//! of the host's network attach a BPF program to the interface `node0`.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "that is how tests fail"
)]

#[path = "../kit/mod.rs"]
mod kit;

mod bare_metal;
mod chart;
mod control;
mod failures;
mod installs;
mod objects;
mod rig;
mod takeover;
mod traffic;
mod upgrade;
mod upstream_services;
