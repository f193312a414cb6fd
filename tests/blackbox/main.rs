//! Drives the real binary over loopback. These tests need no root, no network and no installed
//! server.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "that is how tests fail"
)]

#[path = "../kit/mod.rs"]
mod kit;

mod access_logs;
mod acme;
mod admin;
mod allowed_sources;
mod balancing;
mod binary_upgrade;
mod body_filters;
mod buffering;
mod cache;
mod cgi;
mod checks;
mod cli;
mod compression;
mod connections;
mod databases;
mod datagram_guards;
mod discovery;
mod dns;
mod dns_cache;
mod dns_routes;
mod dns_streams;
mod drain;
mod early_hints;
mod embedding;
mod error_log;
mod explain;
mod fairness;
mod files;
mod generations;
mod grpc;
mod guards;
mod health;
mod history;
mod host;
mod http;
mod http2;
mod http2_upstreams;
mod http2_websockets;
#[cfg(feature = "http3")]
mod http3;
mod http_failures;
mod http_limits;
mod http_syntax;
mod idle_clients;
mod json_log;
mod keep_alive;
mod late_uploads;
mod library;
mod limits;
mod links;
mod logins;
mod manifests;
mod manual;
mod memory;
mod metrics;
mod mirrors;
mod nginx_command;
mod nginx_conf;
mod nginx_guards;
mod nginx_stream_guards;
mod nginx_tls;
mod nginx_upstreams;
mod nginx_variables;
mod nginx_warnings;
mod ntp;
mod olm;
mod pools;
mod proxy_protocol;
mod reload;
mod resource_entries;
mod resource_fragments;
mod resource_objects;
mod resources;
mod retries;
mod routes;
mod rules;
mod shutdown;
mod sockets;
mod static_files;
mod status;
mod sticky;
mod stream_rules;
mod tcp;
mod tls;
mod tls_clients;
mod tls_sessions;
mod tls_sites;
mod tls_trust;
mod tls_upstreams;
mod traces;
mod troubleshooting;
mod udp;
mod udp_modes;
mod udp_ports;
mod upgrades;
mod upstream_lists;
mod variables;
mod watch;
