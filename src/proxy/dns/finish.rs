//! Ends a forwarded query. It stores the answer, or falls back to a stale answer or SERVFAIL, and
//! counts and logs the result.

use std::time::{Duration, Instant};

use super::{
    cache::CacheLookup, context::QueryContext, decide::strip_edns, queries::EarlierAttempt,
};
use crate::{
    config::{Endpoint, ResponseCode},
    observe::FailureReason,
    session::{ErrorEntry, ErrorKind},
    upstream::{Pool, Upstream},
    wire::dns::{Message, edns::Removal},
};

/// A query that was meant for a pool.
#[derive(Clone, Copy)]
pub struct ForwardedQuery<'a> {
    /// The query as the upstream got it, but with the client's ID.
    pub query: &'a [u8],
    pub removal: Option<Removal>,
    pub began: Instant,
    /// `None` if a reload has removed the pool.
    pub pool: Option<&'a Pool>,
    /// The upstream that answered, or else the last one tried. `None` if none could be picked.
    pub address: Option<&'a Endpoint>,
    /// When the query was sent to `address`.
    pub sent: Instant,
    /// How the attempt at `address` has failed, if it has.
    pub failure: Option<FailureReason>,
    pub earlier: &'a [EarlierAttempt],
}

/// What the client was sent.
#[derive(Clone, Copy)]
pub struct AnswerSummary {
    pub code: u8,
    pub length: usize,
}

impl<'a> ForwardedQuery<'a> {
    /// Returns a query that has not been sent to any upstream.
    pub fn unsent(
        query: &'a [u8],
        removal: Option<Removal>,
        began: Instant,
        pool: Option<&'a Pool>,
    ) -> Self {
        Self {
            query,
            removal,
            began,
            pool,
            address: None,
            sent: began,
            failure: None,
            earlier: &[],
        }
    }
}

impl QueryContext<'_> {
    /// Stores, counts and logs an upstream's `answer`. Returns what the client gets in its place,
    /// if it does not get that unchanged.
    pub fn handle_answer(
        self,
        forwarded: ForwardedQuery<'_>,
        upstream: Option<&Upstream>,

        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let parsed = Message::parse(answer)?;
        let code = parsed.response_code();
        if let Some(upstream) = upstream {
            upstream.counters.local().answers.count(code);
            upstream.report_latency(self.now - forwarded.sent);
        }
        if !forwarded.earlier.is_empty() {
            self.log_earlier_attempts(forwarded);
        }
        let mut replacement = None;
        if let Some((cache, pool)) = self.listener.answer_cache.as_ref().zip(forwarded.pool) {
            cache.store(self, pool, forwarded.query, parsed);
            // This is what a resolver says when it cannot reach the servers of a zone.
            if code == ResponseCode::SERVFAIL.0 {
                replacement = cache.find(self, pool, forwarded.query, CacheLookup::AfterFailure);
            }
        }
        if forwarded.removal.is_some() {
            let whole = replacement.unwrap_or_else(|| answer.to_vec());
            replacement = Some(strip_edns(whole, forwarded.removal));
        }
        let summary = match &replacement {
            Some(replacement) => AnswerSummary::of(replacement),
            None => Some(AnswerSummary { code, length: answer.len() }),
        };
        self.record(forwarded, summary);
        replacement
    }

    /// Returns what the client gets for a query that no upstream has answered. That is a stale
    /// answer if there is one. Otherwise a UDP client gets nothing, since it will ask again by
    /// itself, and any other client gets SERVFAIL.
    pub fn handle_failure(self, forwarded: ForwardedQuery<'_>) -> Option<Vec<u8>> {
        self.log_earlier_attempts(forwarded);
        if let Some(upstream) = forwarded.address {
            let pool = forwarded.pool.unwrap_or(&self.listener.pool).name();
            let entry =
                ErrorEntry::new(ErrorKind::NoUpstream, &"no upstream has answered the query");
            self.log_error(forwarded.query, entry.pool(pool).upstream(upstream));
        }
        let cache = self.listener.answer_cache.as_ref().zip(forwarded.pool);
        let mut answer = cache.and_then(|(cache, pool)| {
            cache.find(self, pool, forwarded.query, CacheLookup::AfterFailure)
        });
        if answer.is_none() && self.is_stream() {
            let query = Message::parse(forwarded.query);
            answer = query.map(|query| query.empty_response(ResponseCode::SERVFAIL.0));
        }
        let answer = answer.map(|answer| strip_edns(answer, forwarded.removal));
        if answer.is_some() || forwarded.address.is_some() {
            self.record(forwarded, answer.as_deref().and_then(AnswerSummary::of));
        }
        answer
    }

    /// Counts and logs an answer that no upstream was asked for.
    pub fn record_local_answer(self, query: &[u8], answer: &[u8]) {
        let not_forwarded = ForwardedQuery::unsent(query, None, self.now, None);
        self.record(not_forwarded, AnswerSummary::of(answer));
    }

    /// Counts the end of a query, and writes its access log lines.
    pub fn record(self, forwarded: ForwardedQuery<'_>, summary: Option<AnswerSummary>) {
        if let Some(summary) = summary {
            let counters = self.listener.counters.local();
            counters.answers.count(summary.code);
            counters.durations.observe(self.now - forwarded.began);
        }
        if self.listener.router.has_reported_routes {
            self.write_logs(forwarded, summary);
        }
    }

    fn write_logs(self, forwarded: ForwardedQuery<'_>, summary: Option<AnswerSummary>) {
        let Some(query) = Message::parse(forwarded.query) else { return };
        let route = self.route(query).id;
        if !route.is_reported {
            return;
        }
        let mut session = self.session(query, forwarded.began, summary.map(|summary| summary.code));
        session.route = route;
        session.received = forwarded.query.len() as u64;
        session.sent = summary.map_or(0, |summary| summary.length) as u64;
        let Some(address) = forwarded.address else { return };
        let pool = forwarded.pool.unwrap_or(&self.listener.pool).name();
        for earlier in forwarded.earlier {
            session.begin_attempt(pool, Some(&earlier.upstream));
            session.update_attempt(|attempt, _| {
                attempt.failure = Some(earlier.failure);
                attempt.response_time = Some(earlier.waited);
            });
        }
        session.begin_attempt(pool, Some(address));
        session.update_attempt(|attempt, _| {
            attempt.began = forwarded.sent;
            attempt.connect_time = Some(Duration::ZERO);
            attempt.failure = forwarded.failure;
        });
    }

    #[cold]
    fn log_earlier_attempts(self, forwarded: ForwardedQuery<'_>) {
        let pool = forwarded.pool.unwrap_or(&self.listener.pool).name();
        for EarlierAttempt { upstream, failure, .. } in forwarded.earlier {
            let cause = match failure {
                FailureReason::ConnectionRefused => "connection refused",
                FailureReason::NoReply => "no answer within `resend_after`",
                _ => "the connection has failed",
            };
            let message = format_args!("{cause}, so the query was resent");
            let entry = ErrorEntry::new(ErrorKind::FailedAttempt(*failure), &message);
            self.log_error(forwarded.query, entry.pool(pool).upstream(upstream));
        }
    }
}

impl AnswerSummary {
    fn of(answer: &[u8]) -> Option<Self> {
        Some(Self { code: Message::parse(answer)?.response_code(), length: answer.len() })
    }
}
