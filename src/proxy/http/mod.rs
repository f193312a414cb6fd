//! `protocol = "http"`: each request is routed and balanced by itself.
//!
//! Start reading at `pipeline`, which takes a request from its head to its response. Around it:
//!
//! - `downstream/` speaks HTTP/1, 2 or 3 to the client, and runs the pipeline for each request.
//! - `phases/` find the route and decide whether the request is served.
//! - `handlers/` produce the response: from an upstream, a cache, a file, or the config.
//! - `filters/` change the response's head, and wrap its body.
//! - `upstream/` gets a response from a pool, with retries and keep-alive connections.
//! - `transport/` reads and writes messages on a connection, for clients and upstreams alike.
//! - `hook/` has the types with which an embedding program sees requests and responses.
//! - `disk/` finds and opens files.
//! - `body/` has the bodies that stream through all of these.

mod background;
mod body;
mod client;
mod codings;
mod context;
mod disk;
mod downstream;
mod error;
mod explain;
mod feedback;
mod filters;
mod handlers;
pub mod hook;
mod phases;
mod pipeline;
mod response;
mod subrequest;
mod trailers;
mod transaction;
mod transport;
mod upstream;
mod websocket;

pub use client::WorkerState;
#[cfg(feature = "http3")]
pub use downstream::http3::serve as serve_quic;
pub use downstream::serve;
pub use explain::explain;
#[cfg(feature = "unstable")]
pub use {
    body::{Body, BodyStream, Frame, PolledFrame, RequestBody},
    client::Client,
    codings::weight as coding_weight,
    context::RequestContext,
    filters::{gunzip::apply as apply_gunzip, ssi::apply as apply_ssi, sub_filter::Replacer},
    handlers::{
        proxy_rewrite::rewrite_cookie, ranges::parse as parse_ranges, slices::whole_length,
    },
    response::Response,
    subrequest::{Subrequest, SubrequestFuture},
    transaction::Transaction,
};
