//! One HTTP request in either version, and which of its endings are allowed.

use std::{fmt::Debug, net::Ipv4Addr};

use super::Client;
use crate::{farm::Since, order::Order};

pub struct Call<'a> {
    pub order: Order,
    pub method: &'static str,
    pub path: String,
    /// The client will leave in the middle, so that the next user of the upstream's connection would notice.
    pub is_abandoned: bool,
    since: Since<'a>,
}

/// As much of a response as has come.
#[derive(Default)]
pub struct Seen {
    pub status: Option<u16>,
    pub receipt: Option<String>,
    pub upstream: Option<usize>,
    pub body: Vec<u8>,
}

impl<'a> Call<'a> {
    pub fn random(client: &mut Client<'a>) -> Self {
        let random = &mut client.random;
        let (method, mut order) =
            (["GET", "PUT", "POST"][random.usize(..3)], Order::random(random));
        order.up = if method == "GET" { 0 } else { order.up };
        let path = format!("/http{}/{order}", random.u8(1..=2));
        Self { order, method, path, is_abandoned: random.u8(..25) == 0, since: client.since_now() }
    }

    /// Says whether it went well. `from` is the client's address.
    #[track_caller]
    pub fn judge(
        &self,
        client: &Client<'_>,
        from: Ipv4Addr,
        seen: &Seen,
        end: Result<(), impl Debug>,
    ) -> bool {
        let Self { order, method, path, since, .. } = self;
        let what = format!("{method} {path}: {:?}, {end:?}", seen.status);
        let is_repeatable = *method != "POST" && order.up <= 64 << 10;
        match seen.status {
            Some(200) => {
                assert_eq!(seen.receipt, Some(format!("{order} {from}")), "another's response");
                let is_whole = order.is_answered_by(&seen.body);
                assert!(is_whole || end.is_err(), "a cut response passes for whole: {what}");
                if end.is_ok() {
                    client.count_whole(order.up + order.down);
                    return true;
                }
            }
            Some(status) => assert!(status == 502 && !is_repeatable, "{what}"),
            // The reset for a response that broke off may have overtaken its head.
            None => assert!(!is_repeatable || order.down > 0, "{what}"),
        }
        client.count_loss(*since, seen.upstream, what);
        false
    }
}
