//! `protocol = "dns"` over UDP: each query is balanced by itself, and only its ID changes.
//!
//! `queries` decides, with `patience` to say when a resend is allowed. This file gives them sockets.

mod patience;
mod queries;
#[cfg(test)]
mod simulation;

use std::{net::SocketAddr, time::Instant};

use self::queries::{Event, Network, Queries, Route, Settings};
use super::{
    Forwarder, Turn, earliest,
    lanes::{Heard, Lanes},
};
use crate::{
    net::datagram::Token,
    proxy::screen::Screened,
    sys::{Datagram, Inbox, Outgoing, ReturnPath},
    upstream::Unreachable,
};

pub struct Dns {
    queries: Queries<ReturnPath>,
    lanes: Lanes,
}

impl Dns {
    pub fn new() -> Self {
        Self { queries: Queries::new(), lanes: Lanes::new() }
    }

    /// Sending can bring a refusal to light, and that more to send. Each query has few attempts.
    fn flush(&mut self, turn: Turn<'_>) {
        let mut refusers = self.lanes.flush(turn);
        while let Some(upstream) = refusers.pop() {
            self.queries.handle_refusal(&mut Wired { turn, lanes: &mut self.lanes }, upstream);
            refusers.extend(self.lanes.flush(turn));
        }
    }
}

impl Forwarder for Dns {
    fn handle_requests(&mut self, turn: Turn<'_>, requests: &[Datagram<'_>]) {
        let mut network = Wired { turn, lanes: &mut self.lanes };
        for Datagram { path: client, payload } in requests {
            match turn.listener.screen_query(client.peer.ip(), payload) {
                Screened::Pass => self.queries.handle_query(&mut network, *client, payload),
                Screened::Refuse(refusal) => {
                    turn.reply(&[Outgoing { path: Some(*client), payload: &refusal }])
                }
                Screened::Drop => {}
            }
        }
        self.flush(turn);
    }

    fn receive(
        &mut self,
        turn: Turn<'_>,
        lane: Token,
        inbox: &mut Inbox,
        clients: &mut Vec<Option<ReturnPath>>,
    ) {
        let heard = self.lanes.receive(turn, lane, inbox);
        let mut network = Wired { turn, lanes: &mut self.lanes };
        match heard {
            Heard::Replies(upstream) => {
                for reply in inbox.datagrams().skip(clients.len()) {
                    clients.push(self.queries.handle_reply(
                        &mut network,
                        Route { upstream, lane },
                        reply.payload,
                    ));
                }
            }
            Heard::Refusal(upstream) => self.queries.handle_refusal(&mut network, upstream),
            Heard::Nothing => {}
        }
    }

    fn handle_time(&mut self, turn: Turn<'_>) -> Option<Instant> {
        self.queries.handle_time(&mut Wired { turn, lanes: &mut self.lanes });
        self.flush(turn);
        earliest([
            self.queries.deadline(turn.listener.config.response_timeout()),
            self.lanes.handle_time(turn),
        ])
    }

    fn awaits_reply(&self, since: Instant) -> bool {
        self.queries.any_since(since)
    }

    fn take_kernel_drops(&mut self) -> u64 {
        self.lanes.take_kernel_drops()
    }
}

/// The real network.
struct Wired<'a> {
    turn: Turn<'a>,
    lanes: &'a mut Lanes,
}

impl Network<ReturnPath> for Wired<'_> {
    fn now(&self) -> Instant {
        self.turn.now
    }

    fn settings(&self) -> Settings {
        let config = &self.turn.listener.config;
        Settings {
            resend_after: config.resend_after(),
            budget: config.resend_budget(),
            timeout: config.response_timeout(),
        }
    }

    fn random_id(&mut self) -> u16 {
        // The thread's generator is a cryptographic one.
        rand::random()
    }

    fn route(&mut self, client: ReturnPath, tried: &[SocketAddr]) -> Result<Route, Unreachable> {
        let (pool, mut tried) = (&self.turn.listener.pool, tried.to_vec());
        let mut why = Unreachable::Empty;
        for _ in 0..queries::MAX_ATTEMPTS {
            // An upstream that is down may answer SERVFAIL at once, and beat a slow but good answer.
            let Some(upstream) =
                pool.pick_no_worse(client.peer.ip(), &tried).map(|upstream| upstream.address)
            else {
                break;
            };
            match self.lanes.shared(self.turn, upstream, 0) {
                Ok(lane) => return Ok(Route { upstream, lane }),
                Err(error) => why = Unreachable::Dial(error),
            }
            tried.push(upstream);
        }
        Err(why)
    }

    fn send(&mut self, route: Route, client: ReturnPath, query: &[u8]) {
        self.lanes.stage(self.turn, route.lane, client, query);
    }

    fn is_written_off(&self, upstream: SocketAddr) -> bool {
        !self.turn.listener.pool.keeps(upstream)
    }

    fn note(&mut self, event: Event) {
        let listener = self.turn.listener;
        match event {
            Event::Unroutable(why) => listener.drop_unreachable(&why),
            Event::Lapsed(lapse) => listener.count_drops(lapse.into(), 1),
            Event::Resent => listener.counters.local().resends.add(1),
            Event::Silent(upstream) => self
                .turn
                .report_failure(upstream, &"no answer to a query that another upstream answered"),
        }
    }
}
