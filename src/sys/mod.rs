//! Safe wrappers for the system calls and C functions that no well-maintained crate offers safely.
//! This is the only module that may contain unsafe code.

#![allow(unsafe_code)]
#![cfg_attr(
    feature = "unstable",
    allow(
        missing_docs,
        clippy::len_without_is_empty,
        clippy::missing_errors_doc,
        clippy::must_use_candidate,
        clippy::new_without_default,
        reason = "the feature exports part of this module for tests, but not as an API"
    )
)]

pub mod aws_lc;
mod bind;
mod bpf;
mod cmsg;
mod file_lease;
mod interface;
mod meminfo;
mod mmsg;
mod registered_fd;
mod sockaddr;

pub use bind::defer_port;
pub use bpf::{BpfMap, SharedMemory};
pub use cmsg::{LocalIp, report_local_ip, supports_segments};
pub use file_lease::is_open_for_writing;
pub use interface::is_ethernet;
pub use meminfo::dropped_datagrams;
pub use mmsg::{
    BATCH_SIZE, Datagram, Outgoing, RecvBatch, ReturnPath, send_batch, send_in_segments,
};
pub use registered_fd::{Readiness, RegisteredFd};
