//! The data path: one proxy for each kind of traffic. They run on workers, and never import each other.

pub mod http;
mod screen;
pub mod tcp;
pub mod udp;

use std::sync::Arc;

use crate::{
    config::{self, Name},
    net::dial::DialError,
    observe::{DropReason, ListenerCounters, PerWorker},
    rules::RateTable,
    upstream::{Pool, Unreachable},
};

/// One generation of a listener: all that a proxy needs to serve it.
pub struct Listener {
    pub name: Name,
    pub config: config::Listener,
    pub pool: Arc<Pool>,
    /// Shared by every generation.
    pub counters: Arc<PerWorker<ListenerCounters>>,
    /// Also shared, for as long as the listener has a `rate_limit`.
    pub rates: Option<Arc<RateTable>>,
    /// The most UDP sockets to upstreams that one worker keeps.
    pub sockets_per_worker: usize,
}

/// A worker's view of a listener, which follows reloads.
pub type LiveListener = crate::runtime::Live<Arc<Listener>>;

/// One generation of that view. The `Rc` keeps workers from counting references on one cache line.
pub type LocalListener = std::rc::Rc<Arc<Listener>>;

impl Listener {
    fn count_drops(&self, reason: DropReason, count: u64) {
        if count > 0 {
            self.counters.local().drops(reason).add(count);
        }
    }

    /// Counts and logs a connection or a datagram that no upstream could be found for.
    fn drop_unreachable(&self, why: &Unreachable) {
        let reason = match why {
            Unreachable::Dial(DialError::Local(_)) => DropReason::LocalLimit,
            _ => DropReason::NoUpstream,
        };
        self.count_drops(reason, 1);
        crate::observe::warn_rarely!(listener = %self.name, pool = %self.pool.name(), "{why}");
    }
}
