//! Tests [`Queries`] against simulated servers, on a clock that advances one millisecond at a time.
//!
//! Every run checks that each answer reaches the client that asked, once, with the client's own ID.
//! Picks ignore health here, so only resends can rescue a query.

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::queries::{self, Event, Finished, Queries, QueryIo, Settings};
use crate::{
    config::Endpoint,
    net::datagram::SocketToken,
    upstream::ActiveGuard,
    wire::dns::{self, Message},
};

/// A server, which has one socket.
#[derive(Clone, Copy)]
struct Target(u16);

impl queries::Target for Target {
    type Upstream = u16;

    fn upstream(&self) -> u16 {
        self.0
    }

    fn address(&self) -> Endpoint {
        Endpoint::Ip((Ipv4Addr::LOCALHOST, 53).into())
    }

    fn socket(&self) -> SocketToken {
        SocketToken(self.0.into())
    }
}

/// What a server does with one query.
enum Behaviour {
    AnswerAfter(u64),
    Ignore,
    Refuse,
}

/// One query as a server sees it.
struct ReceivedQuery {
    server: u16,
    client: u64,
    millisecond: u64,
}

struct Simulation<F> {
    behaviour: F,
    servers: u16,
    /// The server that its health checks have marked down. It is still picked.
    down: Option<u16>,
    random: Rng,
    start: Instant,
    millisecond: u64,
    round_robin: usize,
    /// The responses on their way to the proxy, ordered by time of arrival.
    in_flight: BTreeMap<(u64, usize), Response>,
    outcome: Outcome,
}

/// A reply, or `None` for an ICMP error.
type Response = (Target, Option<Vec<u8>>);

#[derive(Default)]
struct Outcome {
    sent: usize,
    /// How long each answered client waited.
    waits: BTreeMap<u64, u64>,
    expired: usize,
    blamed: Vec<u16>,
}

impl Outcome {
    fn longest_wait(&self) -> u64 {
        self.waits.values().copied().max().unwrap()
    }
}

impl<F: FnMut(ReceivedQuery, &mut Rng) -> Behaviour> QueryIo<u64, Target> for Simulation<F> {
    fn now(&self) -> Instant {
        self.start + Duration::from_millis(self.millisecond)
    }

    fn settings(&self) -> Settings {
        Settings { resend_after: Duration::from_millis(500), budget: 10, timeout: TIMEOUT }
    }

    fn draw_id(&mut self, _: &Target) -> Option<u16> {
        // The range is small, so that IDs often collide and are reused.
        Some(self.random.u16(0..8192))
    }

    fn pick_target(&mut self, _: &u64, _: &[u8], tried: &[u16], _: &Target) -> Option<Target> {
        let left: Vec<_> = (0..self.servers).filter(|server| !tried.contains(server)).collect();
        self.round_robin += usize::from(tried.is_empty());
        left.get(self.round_robin % left.len().max(1)).copied().map(Target)
    }

    fn send(&mut self, &target: &Target, &client: &u64, query: &[u8]) -> Option<ActiveGuard> {
        self.outcome.sent += 1;
        let asked = ReceivedQuery { server: target.0, client, millisecond: self.millisecond };
        let (delay, reply) = match (self.behaviour)(asked, &mut self.random) {
            Behaviour::AnswerAfter(delay) => (delay, Some(answer(query.to_vec()))),
            Behaviour::Refuse => (1, None),
            Behaviour::Ignore => return None,
        };
        // Each answer is preceded by a forgery with the right ID and the wrong name, and followed
        // by a duplicate.
        let forgery =
            answer(dns::query(Message::parse(query).unwrap().id(), ["forged"].into_iter(), 1));
        let arrivals =
            if reply.is_some() { vec![Some(forgery), reply.clone(), reply] } else { vec![None] };
        for (order, reply) in arrivals.into_iter().enumerate() {
            self.in_flight
                .insert((self.millisecond + delay, 3 * self.outcome.sent + order), (target, reply));
        }
        None
    }

    fn is_unavailable(&self, target: &Target) -> bool {
        self.down == Some(target.0)
    }

    fn give_up(&mut self, _: Finished<u64, Target>) {
        self.outcome.expired += 1;
    }

    fn report(&mut self, event: Event<'_, Target>) {
        if let Event::Silent(server) = event {
            self.outcome.blamed.push(server.0);
        }
    }
}

/// Returns a client's query. All clients use the same ID, but each asks for a different name.
fn question(client: u64, opcode: u8) -> Vec<u8> {
    let mut query = dns::query(7, [client.to_string().as_str()].into_iter(), 1);
    query[2] |= opcode << 3;
    query
}

fn answer(mut query: Vec<u8>) -> Vec<u8> {
    query[2] |= 0x80;
    query
}

/// Runs one simulation, in which client `n` sends its query at millisecond `n`.
fn simulate(
    seed: u64,
    servers: u16,
    opcode: u8,
    behaviour: impl FnMut(ReceivedQuery, &mut Rng) -> Behaviour,
) -> Outcome {
    simulate_with_checks(seed, servers, None, opcode, behaviour)
}

fn simulate_with_checks(
    seed: u64,
    servers: u16,
    down: Option<u16>,
    opcode: u8,
    behaviour: impl FnMut(ReceivedQuery, &mut Rng) -> Behaviour,
) -> Outcome {
    let mut simulation = Simulation {
        behaviour,
        servers,
        down,
        random: Rng::with_seed(seed),
        start: Instant::now(),
        millisecond: 0,
        round_robin: 0,
        in_flight: BTreeMap::new(),
        outcome: Outcome::default(),
    };
    let mut queries = Queries::new();
    for now in 0..CLIENTS as u64 + 6000 {
        simulation.millisecond = now;
        if now < CLIENTS as u64 {
            let target = simulation.pick_target(&now, &[], &[], &Target(0)).unwrap();
            queries.handle_query(&mut simulation, now, &question(now, opcode), target);
        }
        while let Some(arrival) =
            simulation.in_flight.first_entry().filter(|entry| entry.key().0 <= now)
        {
            let (target, reply) = arrival.remove();
            let Some(mut reply) = reply else {
                queries.handle_refusal(&mut simulation, target.0);
                continue;
            };
            let socket = queries::Target::socket(&target);
            let finished = queries.handle_reply(&mut simulation, target.0, socket, &mut reply);
            if let Some(Finished { client, .. }) = finished {
                assert_eq!(reply, answer(question(client, opcode)), "seed {seed}");
                assert_eq!(
                    simulation.outcome.waits.insert(client, now - client),
                    None,
                    "seed {seed}"
                );
            }
        }
        if queries.deadline(TIMEOUT).is_some_and(|deadline| deadline <= simulation.now()) {
            queries.handle_time(&mut simulation);
        }
    }
    assert_eq!(
        (simulation.outcome.waits.len() + simulation.outcome.expired, queries.deadline(TIMEOUT)),
        (CLIENTS, None),
        "seed {seed}"
    );
    simulation.outcome
}

fn for_each_seed(test: impl Fn(u64)) {
    (0..5).for_each(test);
}

const CLIENTS: usize = 4000;
const TIMEOUT: Duration = Duration::from_secs(5);

#[test]
fn a_server_that_freezes_loses_no_query_and_is_reported_as_failed() {
    for_each_seed(|seed| {
        let outcome = simulate(seed, 2, 0, |asked, random| match asked {
            ReceivedQuery { server: 0, millisecond: 1000.., .. } => Behaviour::Ignore,
            _ => Behaviour::AnswerAfter(random.u64(1..50)),
        });
        assert_eq!(outcome.expired, 0);
        assert!(outcome.longest_wait() < 800, "{}", outcome.longest_wait());
        assert!(outcome.blamed.len() > 400 && outcome.blamed.iter().all(|&server| server == 0));
    });
}

#[test]
fn no_query_is_lost_when_two_of_three_servers_freeze() {
    for_each_seed(|seed| {
        let outcome = simulate(seed, 3, 0, |asked, random| {
            if asked.server < 2 {
                Behaviour::Ignore
            } else {
                Behaviour::AnswerAfter(random.u64(1..50))
            }
        });
        assert_eq!(outcome.expired, 0);
    });
}

#[test]
fn refusals_are_resent_at_once_and_need_no_budget() {
    for_each_seed(|seed| {
        let outcome = simulate(seed, 3, 0, |asked, _| {
            if asked.server < 2 { Behaviour::Refuse } else { Behaviour::AnswerAfter(1) }
        });
        assert_eq!((outcome.expired, outcome.longest_wait()), (0, 3));
    });
}

#[test]
fn a_query_is_sent_8_times_however_many_servers_are_left_to_try() {
    let outcome = simulate(0, 12, 0, |_, _| Behaviour::Refuse);
    assert_eq!((outcome.sent, outcome.expired), (8 * CLIENTS, CLIENTS));
}

#[test]
fn slow_answers_all_arrive_and_add_only_the_budget_to_the_load() {
    for_each_seed(|seed| {
        let outcome =
            simulate(seed, 2, 0, |_, random| Behaviour::AnswerAfter(random.u64(600..2000)));
        assert_eq!((outcome.expired, outcome.blamed.len()), (0, 0));
        assert!(outcome.sent < CLIENTS * 112 / 100, "{}", outcome.sent);
    });
}

#[test]
fn a_server_that_is_only_slower_than_another_is_not_blamed() {
    let outcome = simulate(0, 2, 0, |asked, _| {
        Behaviour::AnswerAfter(if asked.server == 0 { 2000 } else { 1 })
    });
    assert_eq!((outcome.expired, outcome.blamed.len()), (0, 0));
}

#[test]
fn a_dead_zone_neither_doubles_the_load_nor_gets_anyone_blamed() {
    // If every second query is for the dead zone, one of the two servers gets only those queries,
    // and so never answers.
    for every in [1, 2, 3] {
        let outcome = simulate(0, 2, 0, |asked, _| {
            if asked.client % every == 0 { Behaviour::Ignore } else { Behaviour::AnswerAfter(1) }
        });
        assert_eq!(
            (outcome.expired as u64, outcome.blamed.len()),
            ((CLIENTS as u64).div_ceil(every), 0)
        );
        assert!(outcome.sent < CLIENTS * 112 / 100, "{}", outcome.sent);
    }
}

#[test]
fn a_budget_used_up_by_a_dead_zone_does_not_hide_a_frozen_server() {
    for_each_seed(|seed| {
        let in_dead_zone = |client: u64| client.is_multiple_of(3);
        let outcome = simulate(seed, 2, 0, |asked, _| match asked {
            ReceivedQuery { server: 0, millisecond: 2000.., .. } => Behaviour::Ignore,
            _ if in_dead_zone(asked.client) => Behaviour::Ignore,
            _ => Behaviour::AnswerAfter(1),
        });
        assert!(
            (0..CLIENTS as u64)
                .all(|client| in_dead_zone(client) || outcome.waits.contains_key(&client))
        );
    });
}

#[test]
fn random_loss_is_repaired_by_resends_and_no_server_is_blamed() {
    for_each_seed(|seed| {
        let outcome = simulate(seed, 4, 0, |_, random| {
            if random.u8(0..50) == 0 { Behaviour::Ignore } else { Behaviour::AnswerAfter(5) }
        });
        assert_eq!(outcome.expired, 0);
        assert_eq!(outcome.blamed, [0; 0]);
    });
}

#[test]
fn an_update_is_sent_only_once_whatever_happens() {
    let outcome = simulate(0, 3, 5, |asked, _| match asked.server {
        0 => Behaviour::Ignore,
        1 => Behaviour::Refuse,
        _ => Behaviour::AnswerAfter(800),
    });
    assert_eq!((outcome.sent, outcome.waits.len()), (CLIENTS, CLIENTS / 3));
}

#[test]
fn an_overloaded_server_that_is_marked_down_gets_no_free_resends() {
    let outcome = simulate_with_checks(0, 2, Some(0), 0, |asked, _| {
        Behaviour::AnswerAfter(asked.millisecond.clamp(1, 2000))
    });
    assert_eq!(outcome.expired, 0);
    assert!(outcome.sent < CLIENTS * 112 / 100, "{}", outcome.sent);
}
