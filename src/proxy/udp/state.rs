//! Counts a flow's requests and replies, and decides when it times out or is complete. No I/O.

use std::time::{Duration, Instant};

use crate::{
    config::{self, Bounded},
    proxy::datagram::SavedFlow,
};

/// The listener's settings of the same names. They are passed to each call, because a reload can
/// change them while a flow is open.
#[derive(Clone, Copy)]
pub struct Settings {
    pub requests: Option<u32>,
    pub replies: Option<u32>,
    pub response_timeout: Duration,
}

impl Settings {
    pub fn for_listener(listener: &config::Listener) -> Self {
        Self {
            requests: listener.requests.map(Bounded::get),
            replies: listener.replies.map(Bounded::get),
            response_timeout: listener.response_timeout(),
        }
    }
}

/// The datagrams that a flow has carried in each direction, and whether it is waiting for more.
#[derive(Default)]
pub struct FlowState {
    requests: u64,
    replies: u64,
    waiting: ReplyWait,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum ReplyWait {
    /// The upstream sent the last datagram, or is not expected to send any.
    #[default]
    No,
    /// A reply may come, but it is not a failure if none does.
    WithoutDeadline,
    /// The upstream fails if it has not replied by this time.
    Until(Instant),
    /// The deadline has passed. The client's next datagram goes to another upstream, but a late
    /// reply is still forwarded.
    TimedOut,
}

impl FlowState {
    /// Returns the state of a flow that was handed over. A reply that is outstanding has no
    /// deadline until the client sends again.
    pub fn resumed(saved: &SavedFlow) -> Self {
        let waiting = if saved.awaits_reply { ReplyWait::WithoutDeadline } else { ReplyWait::No };
        Self { requests: saved.requests, replies: saved.replies, waiting }
    }

    pub fn requests(&self) -> u64 {
        self.requests
    }

    pub fn replies(&self) -> u64 {
        self.replies
    }

    /// Returns how many more of the client's datagrams the flow may carry.
    pub fn capacity(&self, settings: Settings) -> usize {
        let Some(most) = settings.requests else { return usize::MAX };
        usize::try_from(u64::from(most).saturating_sub(self.requests)).unwrap_or(usize::MAX)
    }

    /// Records that `count` datagrams were sent to the upstream.
    pub fn handle_requests(&mut self, count: usize, settings: Settings, now: Instant) {
        self.requests += count as u64;
        self.waiting = match (settings.replies, self.waiting) {
            (None, _) => ReplyWait::WithoutDeadline,
            (Some(0), _) => ReplyWait::No,
            // Further datagrams do not extend the deadline.
            (Some(_), ReplyWait::Until(deadline)) => ReplyWait::Until(deadline),
            (Some(_), _) => ReplyWait::Until(now + settings.response_timeout),
        };
    }

    /// Records that `count` datagrams arrived from the upstream.
    pub fn handle_replies(&mut self, count: usize, settings: Settings) {
        self.replies += count as u64;
        let expects_more = self.replies < self.expected_replies(settings);
        self.waiting = if expects_more { ReplyWait::WithoutDeadline } else { ReplyWait::No };
    }

    /// Returns whether the upstream has just missed its deadline.
    pub fn handle_time(&mut self, now: Instant) -> bool {
        let is_late = self.deadline().is_some_and(|deadline| deadline <= now);
        if is_late {
            self.waiting = ReplyWait::TimedOut;
        }
        is_late
    }

    /// Returns the time at which a missing reply counts as a failure of the upstream.
    pub fn deadline(&self) -> Option<Instant> {
        if let ReplyWait::Until(deadline) = self.waiting { Some(deadline) } else { None }
    }

    pub fn has_timed_out(&self) -> bool {
        self.waiting == ReplyWait::TimedOut
    }

    pub fn awaits_reply(&self) -> bool {
        self.waiting != ReplyWait::No
    }

    /// Returns whether a reply may still be on its way. If `replies` is not set, each request is
    /// assumed to cause one reply.
    pub fn has_unanswered_requests(&self, settings: Settings) -> bool {
        self.awaits_reply() || (settings.replies.is_none() && self.replies < self.requests)
    }

    /// Returns whether the flow has carried all the requests and replies that the settings allow,
    /// and so can be closed.
    pub fn is_complete(&self, settings: Settings) -> bool {
        let has_all_requests = settings.requests.is_none() || self.capacity(settings) == 0;
        has_all_requests && (1..=self.replies).contains(&self.expected_replies(settings))
    }

    fn expected_replies(&self, settings: Settings) -> u64 {
        self.requests.saturating_mul(settings.replies.unwrap_or(0).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(5);

    fn settings(requests: Option<u32>, replies: Option<u32>) -> Settings {
        Settings { requests, replies, response_timeout: TIMEOUT }
    }

    #[test]
    fn a_flow_is_complete_after_all_its_requests_and_all_their_replies() {
        let settings = settings(Some(3), Some(2));
        let mut flow = FlowState::default();
        flow.handle_requests(1, settings, Instant::now());
        flow.handle_replies(2, settings);
        assert_eq!(flow.capacity(settings), 2);
        assert!(!flow.is_complete(settings) && !flow.has_unanswered_requests(settings));
        flow.handle_requests(2, settings, Instant::now());
        flow.handle_replies(3, settings);
        assert!(!flow.is_complete(settings) && flow.has_unanswered_requests(settings));
        flow.handle_replies(1, settings);
        assert!(flow.is_complete(settings) && !flow.has_unanswered_requests(settings));
    }

    #[test]
    fn a_flow_times_out_once_counting_from_the_first_unanswered_request() {
        let settings = settings(None, Some(1));
        let mut flow = FlowState::default();
        let start = Instant::now();
        flow.handle_requests(1, settings, start);
        flow.handle_requests(1, settings, start + TIMEOUT / 2);
        assert!(!flow.handle_time(start + TIMEOUT / 2));
        assert!(flow.handle_time(start + TIMEOUT));
        assert!(!flow.handle_time(start + 2 * TIMEOUT));
        assert!(flow.has_timed_out() && flow.has_unanswered_requests(settings));
        flow.handle_replies(1, settings);
        assert!(!flow.has_timed_out() && flow.deadline().is_none());
    }

    #[test]
    fn without_expected_replies_a_flow_neither_times_out_nor_completes() {
        let settings = settings(None, None);
        let mut flow = FlowState::default();
        flow.handle_requests(2, settings, Instant::now());
        assert!(flow.awaits_reply() && flow.deadline().is_none());
        flow.handle_replies(1, settings);
        assert!(!flow.awaits_reply() && flow.has_unanswered_requests(settings));
        flow.handle_replies(1, settings);
        assert!(!flow.has_unanswered_requests(settings) && !flow.is_complete(settings));
    }

    #[test]
    fn one_way_traffic_waits_for_nothing() {
        let settings = settings(None, Some(0));
        let mut flow = FlowState::default();
        flow.handle_requests(9, settings, Instant::now());
        assert!(!flow.has_unanswered_requests(settings) && !flow.is_complete(settings));
    }

    #[test]
    fn a_reload_that_lowers_requests_leaves_an_older_flow_no_capacity() {
        let mut flow = FlowState::default();
        flow.handle_requests(9, settings(None, None), Instant::now());
        assert_eq!(flow.capacity(settings(Some(3), None)), 0);
    }
}
