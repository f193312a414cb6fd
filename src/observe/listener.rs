//! What is counted for each listener.

use super::{Counter, Gauge};
use crate::config::Protocol;

#[derive(Default)]
pub struct ListenerCounters {
    pub connections: Counter,
    pub open_connections: Gauge,
    pub flows: Counter,
    pub open_flows: Gauge,
    /// Flows ended early to make room for new ones.
    pub evicted_flows: Counter,
    /// HTTP responses, from 1xx to 5xx.
    pub responses: [Counter; 5],
    drops: [Counter; DropReason::ALL.len()],
}

impl ListenerCounters {
    pub fn drops(&self, reason: DropReason) -> &Counter {
        &self.drops[reason as usize]
    }
}

/// Why a connection or a datagram was not passed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropReason {
    NoUpstream,
    /// The process ran out of descriptors, ports or memory.
    LocalLimit,
    /// The kernel did not take a datagram: a full buffer, say, or no route.
    SendFailed,
}

impl DropReason {
    pub const ALL: [Self; 3] = [Self::NoUpstream, Self::LocalLimit, Self::SendFailed];

    /// Whether a listener of `protocol` can drop anything for this reason. HTTP answers instead.
    pub fn applies_to(self, protocol: Protocol) -> bool {
        match self {
            Self::NoUpstream | Self::LocalLimit => protocol != Protocol::Http,
            Self::SendFailed => protocol == Protocol::Udp,
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::NoUpstream => "no_upstream",
            Self::LocalLimit => "local_limit",
            Self::SendFailed => "send_failed",
        }
    }
}
