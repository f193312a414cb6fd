//! evenkeel balances TCP, UDP, HTTP, DNS and NTP over health-checked pools, and reloads without
//! dropping traffic.
//!
//! The crate has no public Rust API: use the `evenkeel` binary.

#[cfg(not(target_os = "linux"))]
compile_error!("evenkeel runs on Linux only: it is built on epoll, splice and recvmmsg");

mod cli;
mod config;
mod net;
mod observe;
mod probe;
mod proxy;
mod rules;
mod runtime;
mod server;
mod source;
mod sys;
mod upstream;
mod wire;

/// The binary's entry point. It is no part of the API, and may change in any release.
#[doc(hidden)]
pub use cli::main as __main;
