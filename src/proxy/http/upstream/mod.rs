//! Gets a response from a pool. `retry` picks the upstreams, `keep_alive` holds their idle
//! connections, `serial` speaks HTTP/1.1, FastCGI, uwsgi and SCGI, and `http2` speaks HTTP/2.

mod connection;
mod destination;
mod fastcgi;
mod http2;
mod keep_alive;
mod limits;
mod liveness;
mod login;
mod message;
mod response_body;
mod retry;
mod serial;
mod upload;

pub use keep_alive::ConnectionCache;
pub use message::{CgiRequest, UpstreamRequest};
pub use response_body::with_accounting;
pub use retry::{Connections, FinalResponse, Forward};
