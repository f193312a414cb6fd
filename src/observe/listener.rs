//! The counters of a listener, and the reasons for which traffic is dropped.

use super::{Counter, Gauge, Histogram, RcodeCounters, StatusCounters};
use crate::config::Protocol;

/// One worker's counters for one listener. They survive reloads.
#[derive(Default)]
pub struct ListenerCounters {
    pub connections: Counter,
    pub open_connections: Gauge,
    /// The connections that have completed a handshake for HTTP/3.
    pub http3_connections: Counter,
    pub quic_retries: Counter,
    /// HTTP requests in progress.
    pub open_requests: Gauge,
    pub flows: Counter,
    pub open_flows: Gauge,
    /// UDP sockets to upstreams that were closed early to make room for new ones.
    pub evicted_flows: Counter,
    /// Requests and replies that were forwarded in the kernel.
    pub fast_path_datagrams: Counter,
    /// Well-formed DNS queries and NTP requests from clients that are allowed in.
    pub queries: Counter,
    /// DNS queries that were sent again, to another upstream.
    pub resends: Counter,
    /// HTTP requests that were sent to another upstream after one may already have received them.
    pub retries: Counter,
    pub responses: StatusCounters,
    /// HTTP requests that ended before they had a response.
    pub abandoned: Counter,
    pub answers: RcodeCounters,
    /// The time from the start of a request or a query to the end of its response.
    pub durations: Histogram,
    drops: [Counter; DropReason::ALL.len()],
}

impl ListenerCounters {
    pub fn drops(&self, reason: DropReason) -> &Counter {
        &self.drops[reason as usize]
    }
}

/// Why a connection or a datagram was not forwarded. `docs/monitoring.md` explains each reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropReason {
    NoUpstream,
    LocalLimit,
    Denied,
    RateLimited,
    SendFailed,
    Refused,
    Kernel,
    UnmatchedReply,
    Malformed,
    NotARequest,
    TimedOut,
    TableFull,
    ZoneOperation,
    UpstreamsFull,
    ConnectionLimit,
    ProxyHeader,
    Handshake,
    NoRoute,
}

impl DropReason {
    /// Returns the `reason` label of the metric, which is also the outcome in an access log.
    pub fn label(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    /// Every reason in the order of the variants, with its label and the protocols that it can
    /// occur in. HTTP has few, because it sends an error response where it can.
    pub const ALL: [(Self, &str, &[Protocol]); 18] = {
        use Protocol::{Dns, Http, Ntp, Tcp, Udp};
        [
            (Self::NoUpstream, "no_upstream", &[Tcp, Udp, Dns, Ntp]),
            (Self::LocalLimit, "local_limit", &[Tcp, Udp, Dns, Ntp]),
            (Self::Denied, "denied", &[Tcp, Udp, Http, Dns, Ntp]),
            (Self::RateLimited, "rate_limited", &[Tcp, Udp, Http, Dns, Ntp]),
            (Self::SendFailed, "send_failed", &[Udp, Dns, Ntp]),
            (Self::Refused, "refused", &[Udp]),
            (Self::Kernel, "kernel", &[Udp, Dns, Ntp]),
            (Self::UnmatchedReply, "unmatched_reply", &[Udp, Dns, Ntp]),
            (Self::Malformed, "malformed", &[Dns, Ntp]),
            (Self::NotARequest, "not_a_request", &[Dns, Ntp]),
            (Self::TimedOut, "timed_out", &[Dns, Ntp]),
            (Self::TableFull, "table_full", &[Dns, Ntp]),
            (Self::ZoneOperation, "zone_operation", &[Dns]),
            (Self::UpstreamsFull, "upstreams_full", &[Tcp, Udp, Dns, Ntp]),
            (Self::ConnectionLimit, "connection_limit", &[Tcp, Udp, Http, Dns]),
            (Self::ProxyHeader, "proxy_header", &[Tcp, Http, Udp, Dns, Ntp]),
            (Self::Handshake, "handshake", &[Tcp, Http, Dns]),
            (Self::NoRoute, "no_route", &[Tcp, Udp, Dns]),
        ]
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_of_reasons_is_in_the_order_of_the_variants() {
        assert!(
            DropReason::ALL
                .iter()
                .enumerate()
                .all(|(index, &(reason, ..))| reason as usize == index)
        );
    }
}
