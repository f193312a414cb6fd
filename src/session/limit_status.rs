//! What a session's limits have decided, for `$limit_req_status` and `$limit_conn_status`.

use super::Session;

#[derive(Clone, Copy)]
pub enum LimitKind {
    Rate,
    Concurrency,
}

/// If several limits of one kind apply, the variable has the greatest of their results.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LimitStatus {
    Passed,
    DelayedDryRun,
    Delayed,
    RejectedDryRun,
    Rejected,
}

impl Session {
    /// Records the result of one limit, if a template reads it.
    #[inline]
    pub fn record_limit_status(&self, kind: LimitKind, status: LimitStatus) {
        if self.needs().limit_status {
            self.details().limit_statuses[kind as usize].update(|old| old.max(Some(status)));
        }
    }

    pub(super) fn limit_status(&self, kind: LimitKind) -> Option<LimitStatus> {
        self.details.get()?.limit_statuses[kind as usize].get()
    }
}

impl LimitStatus {
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Passed => "PASSED",
            Self::DelayedDryRun => "DELAYED_DRY_RUN",
            Self::Delayed => "DELAYED",
            Self::RejectedDryRun => "REJECTED_DRY_RUN",
            Self::Rejected => "REJECTED",
        }
    }
}
