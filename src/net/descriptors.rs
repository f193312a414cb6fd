//! Signals when file descriptors run short. Code that fails to get one reports it here, and code
//! that holds spare ones, such as idle upstream connections, subscribes. The limit applies to the
//! whole process, so a report reaches every thread.

use std::{
    io,
    os::fd::{AsFd, AsRawFd},
    sync::LazyLock,
};

use rustix::process::{Resource, getrlimit};
use tokio::sync::watch;

static SHORTAGES: LazyLock<watch::Sender<()>> = LazyLock::new(|| watch::Sender::new(()));

/// Returns a receiver that is notified whenever descriptors run short.
pub fn shortages() -> watch::Receiver<()> {
    SHORTAGES.subscribe()
}

pub fn report_shortage() {
    SHORTAGES.send_replace(());
}

/// Reports a shortage if `error` means that no descriptor is left.
pub fn report_if_exhausted(error: &io::Error) {
    if is_exhausted(error) {
        report_shortage();
    }
}

/// Returns whether `error` means that the process or the system has no descriptor left.
pub fn is_exhausted(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Returns the number of a descriptor. The kernel assigns the lowest free number, so at least that
/// many others were in use when it was opened.
pub fn number(descriptor: impl AsFd) -> u64 {
    descriptor.as_fd().as_raw_fd().cast_unsigned().into()
}

/// Grows the process's table of descriptors, so that `count` more fit after `newest`. The kernel
/// would otherwise double it step by step, and each step stalls for an RCU grace period.
pub fn make_room(newest: impl AsFd, count: u64) {
    let highest = number(&newest).saturating_add(count).min(reserve_start());
    // Without the room, opening descriptors is only slower.
    let _ = rustix::io::fcntl_dupfd_cloexec(newest, highest.try_into().unwrap_or(0));
}

/// Returns the lowest descriptor number in the reserve, which is kept for health checks and the
/// admin listener. New clients and idle connections may not use the reserve.
pub fn reserve_start() -> u64 {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    limit - (limit / RESERVE_DIVISOR).min(MAX_RESERVE)
}

/// The largest reserve. Health checks and metrics scrapes are short, so a few dozen descriptors are
/// enough.
const MAX_RESERVE: u64 = 64;

/// The reserve is at most an eighth of the limit, so that a low limit still leaves room for
/// clients.
const RESERVE_DIVISOR: u64 = 8;
