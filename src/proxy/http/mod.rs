//! `protocol = "http"`: each request is balanced by itself.
//!
//! A request's way: `client` serves the connection; `headers` rewrites the head; `exchange` finds an
//! upstream and waits for its answer on a `link`, taken from `keep_alive` if one is there; `body`
//! streams both ways.

mod body;
mod client;
mod exchange;
mod failure;
mod headers;
mod keep_alive;
mod link;

pub use client::serve;
pub use keep_alive::KeepAlive;
