//! System calls that no well-kept crate offers safely. This is the only place for unsafe code.

#![allow(unsafe_code)]

mod cmsg;
mod mmsg;
mod readable;
mod sockaddr;

pub use cmsg::report_local_ip;
pub use mmsg::{BATCH, Inbox, Outgoing, ReturnPath, send_batch};
pub use readable::Readable;
