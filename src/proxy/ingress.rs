//! The ingress filter: a listener's `allow`, `deny` and `rate_limit`. Every drop is counted.

use std::{net::IpAddr, time::Instant};

use super::Listener;
use crate::{
    observe::DropReason,
    session::{ErrorEntry, ErrorKind, Session},
};

impl Listener {
    /// Returns whether `allow` and `deny` permit `client`, and counts a drop if they do not.
    pub fn admits(&self, client: IpAddr) -> bool {
        let Some(reason) = self.config.deny_reason(client) else { return true };
        self.count_drops(DropReason::Denied, 1);
        self.context.log_error(
            Some(client),
            ErrorEntry::denied(&format_args!("refused a client: {reason}")),
        );
        false
    }

    /// Like [`Self::admits`], for an HTTP request, which the error log then names.
    #[inline]
    pub(super) fn admits_request(&self, session: &Session) -> bool {
        let Some(reason) = self.config.deny_reason(session.connection.client.ip()) else {
            return true;
        };
        self.count_drops(DropReason::Denied, 1);
        session.log_error(ErrorEntry::denied(&format_args!("refused a client: {reason}")));
        false
    }

    /// Returns whether `allow`, `deny` and `rate_limit` permit a datagram from `client`. A dropped
    /// datagram gets no reply, because its source address may be forged.
    pub(super) fn admits_datagram(&self, client: IpAddr, now: Instant) -> bool {
        self.admits(client) && self.is_within_rate_limit(client, now)
    }

    /// Applies `rate_limit` to a datagram or a DNS query, and counts a drop if it is over the
    /// limit.
    pub(super) fn is_within_rate_limit(&self, client: IpAddr, now: Instant) -> bool {
        let Some((limit, table)) = self.config.rate_limit.zip(self.rates.as_ref()) else {
            return true;
        };
        let admitted = table.admit(client, limit, now);
        if !admitted {
            self.count_drops(DropReason::RateLimited, 1);
            let message =
                "dropped a datagram or a query: the client is over the listener's `rate_limit`";
            self.context.log_error(Some(client), ErrorEntry::new(ErrorKind::OverLimit, &message));
            if let Some(busiest) = &self.busiest {
                busiest.count(client, None, now);
            }
        }
        admitted
    }
}
