//! `close_on_down`: tells the connections to an upstream that it has gone down or has left its
//! pool.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll},
};

use tokio::sync::{Notify, futures::OwnedNotified};

use super::{ActiveGuard, Pool, Upstream};

/// The sending side, of which each upstream has one.
#[derive(Default)]
pub(super) struct DownSignal {
    /// How often the signal has been sent. A count still shows a signal after the upstream has come
    /// up again.
    sent: AtomicU64,
    has_left_pool: AtomicBool,
    waiters: Arc<Notify>,
}

/// One connection's view of a [`DownSignal`].
pub struct DownWatch {
    upstream: Arc<Upstream>,
    /// The count of signals when the watch began, or `None` if the upstream was gone already.
    sent_before: Option<u64>,
    notified: Pin<Box<OwnedNotified>>,
    is_registered: bool,
}

impl DownSignal {
    pub fn send(&self) {
        self.sent.fetch_add(1, SeqCst);
        self.waiters.notify_waiters();
    }
}

impl DownWatch {
    /// Returns `Ready` once the connection has to be closed. It must be called from one task only.
    ///
    /// The waker is registered once, because that takes a lock which all workers share.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.is_registered {
            self.is_registered = true;
            if self.notified.as_mut().poll(cx).is_ready() {
                self.sent_before = None;
            }
        }
        if self.sent_before == Some(self.upstream.down_signal.sent.load(SeqCst)) {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    }
}

impl Pool {
    /// Returns a watch for the connection that holds `guard`, if the pool has `close_on_down`.
    pub fn down_watch(&self, guard: &ActiveGuard) -> Option<Box<DownWatch>> {
        if !self.config.close_on_down {
            return None;
        }
        let upstream = guard.shared_upstream();
        let signal = &upstream.down_signal;
        // The upstream may have gone during the connect. The state is read last, so that a change
        // shows either there or as a signal.
        let notified = Box::pin(signal.waiters.clone().notified_owned());
        let sent = signal.sent.load(SeqCst);
        let is_in_service = upstream.is_up() && !signal.has_left_pool.load(SeqCst);
        let sent_before = is_in_service.then_some(sent);
        Some(Box::new(DownWatch { upstream, sent_before, notified, is_registered: false }))
    }

    /// Signals the upstreams that only the `previous` generation has. They are no longer checked,
    /// so nothing else would ever end their connections.
    pub(super) fn signal_removed_upstreams(&self, previous: &Self) {
        for member in &previous.members {
            let upstream = &member.upstream;
            let mut successors = self.members_at(&upstream.address);
            if !successors.any(|successor| Arc::ptr_eq(&successor.upstream, upstream)) {
                upstream.down_signal.has_left_pool.store(true, SeqCst);
                upstream.down_signal.send();
            }
        }
    }
}
