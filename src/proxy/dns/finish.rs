//! Ends a forwarded query. It stores the answer, or falls back to a stale answer or SERVFAIL, and
//! counts and logs the result.

use std::time::{Duration, Instant};

use super::{cache::CacheLookup, context::QueryContext, decide::strip_edns};
use crate::{
    config::{Endpoint, ResponseCode},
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
}

/// What the client was sent.
#[derive(Clone, Copy)]
pub struct AnswerSummary {
    pub code: u8,
    pub length: usize,
}

impl QueryContext<'_> {
    /// Stores, counts and logs an upstream's `answer`. Returns what the client gets in its place,
    /// if it does not get that unchanged. `sent_at` is when the query was sent to `upstream`.
    pub fn handle_answer(
        self,
        forwarded: ForwardedQuery<'_>,
        upstream: Option<&Upstream>,
        sent_at: Instant,
        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let parsed = Message::parse(answer)?;
        let code = parsed.response_code();
        if let Some(upstream) = upstream {
            upstream.counters.local().answers.count(code);
            upstream.report_latency(self.now - sent_at);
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
        let began = self.now;
        let not_forwarded =
            ForwardedQuery { query, removal: None, began, pool: None, address: None };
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
        if let Some(address) = forwarded.address {
            let pool = forwarded.pool.unwrap_or(&self.listener.pool);
            session.begin_attempt(pool.name(), Some(address));
            session.update_attempt(|attempt, _| {
                attempt.began = forwarded.began;
                attempt.connect_time = Some(Duration::ZERO);
            });
        }
    }
}

impl AnswerSummary {
    fn of(answer: &[u8]) -> Option<Self> {
        Some(Self { code: Message::parse(answer)?.response_code(), length: answer.len() })
    }
}
