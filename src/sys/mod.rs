//! System calls that no well-kept crate offers safely. This is the only place for unsafe code.

#![allow(unsafe_code)]

mod cmsg;
mod mmsg;
mod sockaddr;
mod watched;

pub use cmsg::report_local_ip;
pub use mmsg::{BATCH, Inbox, Outgoing, ReturnPath, send_batch};
pub use watched::{Readiness, Watched};
