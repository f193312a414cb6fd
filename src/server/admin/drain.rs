//! `POST /drain` and `POST /restore`. The mark is on the upstream's lasting state, so a reload keeps it.

use http::StatusCode;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::{
    server::{snapshot::Snapshot, status::UpstreamStatus},
    upstream::{Drainer, Member},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Drain,
    Restore,
}

/// One upstream that an order was for, as it is afterwards.
#[derive(Serialize, Deserialize)]
pub struct Drained {
    pub pool: String,
    #[serde(flatten)]
    pub upstream: UpstreamStatus,
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "expected a query such as ?upstream=192.0.2.7:8080&pool=web, in which `pool` may be left out"
    )]
    BadQuery,
    #[error("there is no such pool")]
    NoPool,
    #[error("no upstream has that address or host; `evenkeel status` lists them")]
    NoUpstream,
}

impl Refusal {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::BadQuery => StatusCode::BAD_REQUEST,
            Self::NoPool | Self::NoUpstream => StatusCode::NOT_FOUND,
        }
    }
}

pub fn carry_out(snapshot: &Snapshot, order: Order, query: &str) -> Result<Vec<Drained>, Refusal> {
    let (mut pool, mut upstream) = (None, None);
    for pair in query.split('&') {
        // A mistyped `pool` must not widen the order to every pool.
        let (slot, value) = match pair.split_once('=') {
            Some(("pool", value)) => (&mut pool, value),
            Some(("upstream", value)) => (&mut upstream, value),
            _ => return Err(Refusal::BadQuery),
        };
        if slot
            .replace(percent_decode_str(&value.replace('+', " ")).decode_utf8_lossy().into_owned())
            .is_some()
        {
            return Err(Refusal::BadQuery);
        }
    }
    let upstream = upstream.ok_or(Refusal::BadQuery)?;
    let mut pools = snapshot
        .pools
        .values()
        .filter(|candidate| pool.as_deref().is_none_or(|name| candidate.name().as_str() == name))
        .peekable();
    pools.peek().ok_or(Refusal::NoPool)?;

    let members = pools.flat_map(|pool| pool.members.iter().map(move |member| (pool, member)));
    let changed =
        members.filter(|(_, member)| is_meant(member, upstream.trim())).map(|(pool, member)| {
            member.upstream.set_draining(Drainer::Operator, order == Order::Drain);
            Drained { pool: pool.name().to_string(), upstream: UpstreamStatus::of(member) }
        });
    Some(changed.collect::<Vec<_>>())
        .filter(|changed| !changed.is_empty())
        .ok_or(Refusal::NoUpstream)
}

/// By its address or its host name, with or without the port.
fn is_meant(member: &Member, text: &str) -> bool {
    let address = &member.upstream.address;
    let names = [
        Some(member.authority()).filter(|_| member.host.is_some()),
        member.host.as_ref().map(|host| host.as_str().to_owned()),
    ];
    address.to_string() == text
        || address
            .ip()
            .is_some_and(|address| text.trim_matches(['[', ']']).parse() == Ok(address.ip()))
        || names.into_iter().flatten().any(|name| name.eq_ignore_ascii_case(text))
}
