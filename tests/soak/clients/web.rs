//! One HTTP/1.1 or HTTP/2 request, and the outcomes that are allowed for it.

use std::{fmt::Debug, net::Ipv4Addr};

use super::Client;
use crate::{farm::DeathSnapshot, transfer::Transfer};

pub struct Call<'a> {
    pub transfer: Transfer,
    pub method: &'static str,
    pub path: String,
    /// The client disconnects midway. If that left data on the upstream connection, its next
    /// request would fail.
    pub is_abandoned: bool,
    since: DeathSnapshot<'a>,
}

/// The part of a response that has arrived.
#[derive(Default)]
pub struct PartialResponse {
    pub status: Option<u16>,
    pub receipt: Option<String>,
    pub upstream: Option<usize>,
    pub body: Vec<u8>,
}

impl<'a> Call<'a> {
    pub fn random(client: &mut Client<'a>) -> Self {
        let random = &mut client.random;
        let (method, mut transfer) =
            (["GET", "PUT", "POST"][random.usize(..3)], Transfer::random(random));
        transfer.up = if method == "GET" { 0 } else { transfer.up };
        let path = format!("/http{}/{transfer}", random.u8(1..=2));
        Self {
            transfer,
            method,
            path,
            is_abandoned: random.u8(..25) == 0,
            since: client.death_snapshot(),
        }
    }

    /// Returns whether the request succeeded, and panics if it failed in a way that is not allowed.
    /// `from` is the client's address.
    #[track_caller]
    pub fn check_outcome(
        &self,
        client: &Client<'_>,
        from: Ipv4Addr,
        seen: &PartialResponse,
        end: &Result<(), impl Debug>,
    ) -> bool {
        let Self { transfer, method, path, since, .. } = self;
        let what = format!("{method} {path}: {:?}, {end:?}", seen.status);
        let is_repeatable = *method != "POST" && transfer.up <= 64 << 10;
        match seen.status {
            Some(200) => {
                assert_eq!(
                    seen.receipt,
                    Some(format!("{transfer} {from}")),
                    "the response belongs to another request"
                );
                let is_whole = transfer.is_answered_by(&seen.body);
                assert!(is_whole || end.is_err(), "a truncated response looks complete: {what}");
                if end.is_ok() {
                    client.count_success(transfer.up + transfer.down);
                    return true;
                }
            }
            Some(status) => assert!(status == 502 && !is_repeatable, "{what}"),
            // If the response broke off, the reset may have arrived before the client read the
            // head.
            None => assert!(!is_repeatable || transfer.down > 0, "{what}"),
        }
        client.count_loss(*since, seen.upstream, what);
        false
    }
}
