//! Drives the real binary over loopback. These tests need no root, no network and no installed server.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "that is how tests fail"
)]

#[path = "../kit/mod.rs"]
mod kit;

mod admin;
mod cli;
mod datagram_guards;
mod dns;
mod health;
mod http;
mod http_failures;
mod manual;
mod ntp;
mod pools;
mod reload;
mod shutdown;
mod tcp;
mod udp;
mod udp_modes;
mod watch;
