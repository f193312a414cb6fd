//! System calls that no well-kept crate offers safely. This is the only place for unsafe code.

#![allow(unsafe_code)]

mod bind;
mod cmsg;
mod lease;
mod meminfo;
mod mmsg;
mod sockaddr;
mod watched;

pub use bind::defer_port;
#[allow(
    unused_imports,
    reason = "the test kit's load generator, which includes this module, names it"
)]
pub use cmsg::LocalIp;
pub use cmsg::report_local_ip;
pub use lease::is_open_for_writing;
pub use meminfo::dropped_datagrams;
pub use mmsg::{BATCH, Datagram, Inbox, Outgoing, ReturnPath, send_batch};
pub use watched::{Readiness, Watched};
