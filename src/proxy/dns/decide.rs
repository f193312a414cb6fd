//! Decides what becomes of a client's message: whether it is dropped, answered here, or forwarded.

use std::{borrow::Cow, sync::Arc};

use super::{cache::CacheLookup, context::QueryContext};
use crate::{
    config::{FixedAnswer, ResponseCode, enabled},
    observe::DropReason,
    router::DnsAction,
    session::{ErrorEntry, ErrorKind},
    upstream::Pool,
    wire::dns::{
        BadQuery, Message,
        edns::{self, Removal},
    },
};

pub enum Decision<'a> {
    /// The message is malformed, or is a response.
    Drop,
    /// This answer has been counted and logged, and has only to be sent.
    Answer(Vec<u8>),
    Forward(OutgoingQuery<'a>),
}

/// A query for a pool.
pub struct OutgoingQuery<'a> {
    pub pool: &'a Arc<Pool>,
    /// The query as the upstream gets it.
    pub query: Cow<'a, [u8]>,
    /// What was added to the query, and so has to be removed from its answer.
    pub removal: Option<Removal>,
}

impl<'a> QueryContext<'a> {
    /// The client must have passed `allow` and `deny`, and over UDP also `rate_limit`.
    pub fn decide(self, message: &'a [u8]) -> Decision<'a> {
        let listener = self.listener;
        let query = match Message::query(message) {
            Ok(query) => query,
            Err(fault) => {
                let reason = match fault {
                    BadQuery::Malformed => DropReason::Malformed,
                    BadQuery::IsResponse => DropReason::NotARequest,
                };
                listener.count_drops(reason, 1);
                return Decision::Drop;
            }
        };
        // Over TCP the source cannot be spoofed, so the query gets REFUSED and is not dropped.
        if self.is_stream() && !listener.is_within_rate_limit(self.client_ip(), self.now) {
            return self.refuse(query);
        }
        if let Some(busiest) = &listener.busiest {
            busiest.count(self.client_ip(), query.name(), self.now);
        }
        if query.is_zone_operation() && !listener.config.allows_zone_operations(self.client_ip()) {
            listener.count_drops(DropReason::ZoneOperation, 1);
            let message = "refused a zone transfer, UPDATE or NOTIFY; to permit it, add the client to the listener's `allow_zone_operations`";
            self.log_error(query.bytes(), ErrorEntry::denied(&message));
            return self.refuse(query);
        }
        listener.counters.local().queries.add(1);
        match &self.route(query).action {
            DnsAction::Forward(index) => {
                self.forward_or_find_in_cache(query, &listener.router.pools[*index])
            }
            DnsAction::Answer(answers) => self.answer(query, fixed_response(query, answers)),
            DnsAction::None => {
                listener.count_drops(DropReason::NoRoute, 1);
                let message = "refused a query: no route matches, and the listener has no pool";
                self.log_error(query.bytes(), ErrorEntry::new(ErrorKind::NoRoute, &message));
                self.refuse(query)
            }
        }
    }

    fn forward_or_find_in_cache(self, query: Message<'a>, pool: &'a Arc<Pool>) -> Decision<'a> {
        let forward = match self.with_subnet(query, pool) {
            Some((extended, removal)) => {
                OutgoingQuery { pool, query: extended.into(), removal: Some(removal) }
            }
            None => OutgoingQuery { pool, query: query.bytes().into(), removal: None },
        };
        let Some(cache) = &self.listener.answer_cache else { return Decision::Forward(forward) };
        let lookup = if pool.is_all_down() { CacheLookup::AllowStale } else { CacheLookup::Fresh };
        match cache.find(self, pool, &forward.query, lookup) {
            Some(cached) => self.answer(query, strip_edns(cached, forward.removal)),
            None => Decision::Forward(forward),
        }
    }

    /// Returns the query with the client's subnet, if `pool` wants that and it can be added.
    fn with_subnet(self, query: Message<'_>, pool: &Pool) -> Option<(Vec<u8>, Removal)> {
        let settings = enabled(pool.config.client_subnet.as_ref())?;
        if query.needs_own_connection() {
            return None;
        }
        edns::add_subnet(query, settings.subnet_for(self.client_ip())?)
    }

    fn refuse(self, query: Message<'_>) -> Decision<'a> {
        self.answer(query, query.empty_response(ResponseCode::REFUSED.0))
    }

    fn answer(self, query: Message<'_>, answer: Vec<u8>) -> Decision<'a> {
        self.record_local_answer(query.bytes(), &answer);
        Decision::Answer(answer)
    }
}

/// Returns `answer` without what was added to its query.
pub fn strip_edns(mut answer: Vec<u8>, removal: Option<Removal>) -> Vec<u8> {
    if let Some(removal) = removal {
        let length = edns::remove(&mut answer, removal);
        answer.truncate(length);
    }
    answer
}

fn fixed_response(query: Message<'_>, answers: &[FixedAnswer]) -> Vec<u8> {
    match answers {
        // An empty NOERROR would tell the sender of an UPDATE that its change was made.
        _ if !query.is_standard_query() => query.empty_response(ResponseCode::REFUSED.0),
        [FixedAnswer::Code(code)] => query.empty_response(code.0),
        _ => query.address_response(answers.iter().filter_map(FixedAnswer::address), FIXED_TTL),
    }
}

/// The TTL of a fixed address. It is short, so that clients soon notice a change of the config.
const FIXED_TTL: u32 = 60;
