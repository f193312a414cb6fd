//! Translates the `http` block. Each port becomes a listener, each server a site, and each location
//! a route.
//!
//! `server` and `location` walk the blocks and build a tree of them. For each block, `block` works
//! out the action and every setting that is in effect, with the help of the modules for single
//! features. `inherit` then turns the tree into a listener, and leaves out what a site or a route
//! inherits anyway.

mod auth;
mod block;
mod body_filters;
mod buffering;
mod cache;
mod cgi;
mod defaults;
mod error_page;
mod files;
mod gzip;
mod header_buffers;
mod headers;
mod http3;
mod inherit;
mod listener;
mod location;
mod otel;
mod proxy_pass;
mod proxy_rewrites;
mod proxy_settings;
mod responses;
mod retry;
mod rewrite;
mod server;
mod url;
