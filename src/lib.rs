//! A load balancer for TCP, UDP, HTTP, DNS and NTP that you can embed in a Rust program.
//!
//! Build a [`Config`] in code, or read one from TOML or an nginx.conf, and start a [`Server`] with
//! it. The server runs on its own threads, so it works with or without an async runtime. It needs
//! Linux.
//!
//! # Example
//!
//! Forward TCP connections from a free port to one upstream (a backend server):
//!
//! ```
//! use std::{io::{Read, Write}, net::{TcpListener, TcpStream}};
//!
//! use evenkeel::{Config, Listener, Pool, Server};
//!
//! let app = TcpListener::bind("127.0.0.1:0")?;
//! let config = Config::builder()
//!     .listener(Listener::tcp("127.0.0.1:0").name("front").pool("app"))
//!     .pool("app", Pool::new().upstream(app.local_addr()?).set("health.check", "none"))
//!     .build()?;
//! let server = Server::start(config)?;
//!
//! let mut client = TcpStream::connect(server.address("front").expect("the listener exists"))?;
//! app.accept()?.0.write_all(b"hello")?;
//! let mut greeting = String::new();
//! client.read_to_string(&mut greeting)?;
//! assert_eq!(greeting, "hello");
//! assert_eq!(server.status().pools[0].upstreams[0].total, 1);
//!
//! drop(client);
//! server.shutdown();
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Where to start
//!
//! | To | Use |
//! | --- | --- |
//! | Build a config in code | [`Config::builder`], with [`Listener`], [`Route`] and [`Pool`] |
//! | Read a config | [`Config::from_toml`] or [`Config::from_file`] |
//! | Start a server | [`Server::start`], or [`Server::builder`] to give it bound sockets |
//! | Reload without dropping traffic | [`Server::apply`] |
//! | Change a pool without a new config | [`Server::set_upstreams`], [`Server::drain`] and [`Server::restore`] |
//! | Run your own code for each request | [`ServerBuilder::hook`] |
//! | Supply certificates from memory | [`ServerBuilder::certificates`] |
//! | Monitor it | [`Server::status`], [`Server::metrics`] and [`Server::failed`] |
//! | Shut down gracefully | [`Server::shutdown`] |
//!
//! The library leaves the process to your program: it installs no signal handler, allocator or
//! logger, and watches no file. It logs through [`tracing`], if your program has a subscriber.
//!
//! # Features
//!
//! - `cli` (default) builds the `evenkeel` binary. A program that embeds the balancer can turn
//!   it off.
//! - `controller` (default) adds `NginxLB` resources and their Kubernetes controller to the binary.
//! - `unstable` exposes internals to this project's benchmarks and fuzzers. They may change in any
//!   release.

#![cfg_attr(
    not(feature = "cli"),
    allow(dead_code, unused_imports, reason = "the binary uses more than the library does")
)]

#[cfg(not(target_os = "linux"))]
compile_error!("evenkeel runs on Linux only: it is built on epoll, splice and recvmmsg");

mod acme;
mod api;
#[cfg(feature = "unstable")]
mod bench_hooks;
mod cache;
#[cfg(feature = "cli")]
mod cli;
mod config;
#[cfg(feature = "controller")]
mod controller;
mod fast_path;
#[cfg(feature = "unstable")]
mod fuzz_checks;
mod health_check;
mod limits;
mod loader;
mod net;
mod nginx;
#[cfg(feature = "controller")]
mod nginxlb;
mod observe;
mod proxy;
mod router;
mod runtime;
mod server;
mod session;
mod sys;
mod tls;
mod upstream;
mod wire;

pub use api::{
    Certificate, Config, ConfigBuilder, Error, ErrorKind, Listener, Pool, Route, Server,
    ServerBuilder, Value,
};
/// The binary's entry point. It is not part of the API, and may change in any release.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use cli::main as __main;
pub use server::status::{
    CertificateState, CertificateStatus, ConfigStatus, FastPathStatus, ListenerStatus, PoolStatus,
    Reload, StateChange, Status, UpstreamError, UpstreamState, UpstreamStatus,
};

/// Lets your program read, change or answer each HTTP request, and change each response. Start at
/// [`Hook`](hook::Hook).
pub mod hook {
    /// The crates whose types a hook uses.
    pub use {bytes, http};

    pub use crate::proxy::http::hook::{Action, Error, Hook, Request, Response};
}

/// Internals for benchmarks and fuzzers. They are not part of the API, and may change in any
/// release.
#[cfg(feature = "unstable")]
#[doc(hidden)]
pub mod unstable {
    pub mod bench_hooks {
        pub use crate::bench_hooks::*;
    }

    pub mod fuzz_checks {
        pub use crate::fuzz_checks::*;
    }

    pub use crate::sys::{
        BATCH_SIZE, LocalIp, Outgoing, RecvBatch, ReturnPath, report_local_ip, send_batch,
    };
}
