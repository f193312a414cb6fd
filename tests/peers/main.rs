//! Runs real clients and servers through the real binary: `cargo test --test peers`.
//!
//! A test fails if a tool that it needs is missing. `.ci/run` installs them all.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "that is how tests fail"
)]

#[path = "../kit/mod.rs"]
mod kit;

mod acme;
mod applications;
mod binary_upgrade;
mod browser;
mod certificates;
mod crowds;
mod databases;
mod dns;
mod fail2ban;
mod host;
mod http2;
mod http3;
mod monitoring;
mod namespaces;
mod nginx;
mod ntp;
mod packaging;
mod proxy_protocol;
mod recipes;
mod restarts;
mod systemd;
mod threads;
mod tls;
mod traffic;
