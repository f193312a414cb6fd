//! `protocol = "udp"`: a client's datagrams leave on a socket of its own, which its replies come back on.

use std::{collections::BTreeSet, io, net::SocketAddr, os::fd::AsFd, sync::Arc, time::Instant};

use socket2::Socket;

use super::{
    Client, Forwarder, Request, Turn, admission::Admission, earliest, flow_table::FlowTable,
};
use crate::{
    config::{Bounded, Spread},
    net::{
        buffers::{Buffers, KernelDrops},
        datagram::{Token, is_refusal, send_all},
        dial::DialError,
    },
    observe::{DropReason, ListenerCounters, PerWorker},
    sys::{Inbox, Outgoing, ReturnPath},
    upstream::{Depth, Lease, Unreachable},
    visit::{Detail, Visit},
};

pub struct Flows {
    table: FlowTable<Key, Flow>,
    /// When each flow that waits for an expected reply counts as unanswered.
    timers: BTreeSet<(Instant, Token)>,
    kernel_drops: u64,
    /// For the datagrams in hand, until a flow takes it.
    admitted: Option<Box<Admission>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    /// All of a client's datagrams.
    Client(Client),
    /// Those that were spread to one upstream.
    Spread(Client, SocketAddr),
    /// Every client's: with no replies to sort out, one socket serves them all.
    OneWay(SocketAddr),
}

struct Flow {
    socket: Socket,
    /// Who gets the replies.
    client: Option<Client>,
    upstream: SocketAddr,
    lease: Option<Lease>,
    opened: Instant,
    visit: Option<Box<Visit>>,
    /// `None` on a listener without rules.
    admission: Option<Box<Admission>>,
    requests: u64,
    replies: u64,
    wait: Wait,
    /// Kept while it is the only datagram of the flow, to go elsewhere if the upstream refuses it.
    opener: Option<Box<Opener>>,
    kernel_drops: KernelDrops,
    counters: Arc<PerWorker<ListenerCounters>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    /// The upstream had the last word, or need not say any.
    No,
    /// The client had the last word, and nothing says that a reply must come.
    Maybe,
    Until(Instant),
    /// The client's next datagram goes elsewhere, but a late reply is still passed on.
    InVain,
}

struct Opener {
    client: Client,
    payload: Box<[u8]>,
    refused_by: Vec<SocketAddr>,
}

/// Datagrams that go the same way.
struct Parcel<'a> {
    client: Client,
    datagrams: &'a [Outgoing<'a>],
    /// The upstream, if it has been picked already.
    picked: Option<SocketAddr>,
    refused_by: Vec<SocketAddr>,
}

impl Flow {
    fn note_refusal(&mut self) {
        if let Some(visit) = &mut self.visit {
            visit.detail = Detail::Dropped(DropReason::Refused);
        }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.counters.local().open_flows.lower();
    }
}

impl Forwarder for Flows {
    fn handle_requests(&mut self, turn: Turn<'_>, requests: &[Request<'_>]) {
        if turn.listener.plan.is_plain {
            self.pass_on(turn, requests);
            return self.admitted = None;
        }
        // Spread datagrams have no one flow, so limits count each of them, and none holds a place.
        let is_each_alone = is_spread(turn) && turn.listener.plan.has_limits;
        for run in requests.chunk_by(|a, b| a.client == b.client && !is_each_alone) {
            let flow = self.table.find(&Key::Client(run[0].client)).map(|(_, flow)| flow);
            let known = flow.and_then(|flow| turn.under(Some(flow.admission.as_ref()?)));
            if known.is_none() {
                self.admitted = turn.admit(&run[0].client, run.len());
                if let Some(admitted) = self.admitted.as_mut().filter(|_| is_each_alone) {
                    admitted.pass.permits.clear();
                }
            }
            if let Some(turn) = known.or_else(|| turn.under(Some(self.admitted.as_ref()?))) {
                self.pass_on(turn, run);
            }
            // A flow that is there already has its own line in the log.
            if let Some(mut visit) = self.admitted.take().and_then(|admitted| admitted.visit) {
                visit.logs = Arc::default();
            }
        }
    }

    fn receive(
        &mut self,
        turn: Turn<'_>,
        token: Token,
        inbox: &mut Inbox,
        clients: &mut Vec<Option<ReturnPath>>,
    ) {
        let Some(flow) = self.table.get(token) else { return };
        let turn = turn.under(flow.admission.as_deref()).unwrap_or(turn);
        // An upstream that streams must not keep a flow alive that a reload has done away with.
        if flow.client.is_some_and(|client| !turn.listener.admits(client.address().ip())) {
            return drop(self.table.remove(token));
        }
        let is_member = turn.pool.find(flow.upstream).is_some();
        let flow =
            if is_member { self.table.touch(token, turn.now) } else { self.table.get_mut(token) };
        let Some(flow) = flow else { return };
        if let Err(error) = inbox.receive_connected(flow.socket.as_fd()) {
            return self.handle_error(turn, token, error);
        }
        let count = inbox.len() - clients.len();
        clients.resize(inbox.len(), flow.client.map(|client| client.path));
        // Asking costs a call, and fewer datagrams cannot have filled a buffer of the default size.
        if count > 2 || inbox.is_full() || turn.listener.config.receive_buffer.is_some() {
            self.kernel_drops += flow.kernel_drops.take(&flow.socket);
        }
        let bytes = turn.report_replies(flow.upstream, inbox, inbox.len() - count);
        if let Some(visit) = &mut flow.visit {
            visit.sent += bytes;
        }
        if let (Some(lease), 0) = (&flow.lease, flow.replies) {
            lease.upstream().report_latency(turn.now - flow.opened);
        }
        flow.replies += count as u64;
        flow.opener = None;
        if let Wait::Until(due) = std::mem::replace(&mut flow.wait, Wait::No) {
            self.timers.remove(&(due, token));
        }
        let config = &turn.listener.config;
        let expected = config.replies.map_or(0, |each| flow.requests * u64::from(each.get()));
        let has_more_to_send = config.requests.is_some_and(|all| flow.requests < all.get().into());
        if (1..=flow.replies).contains(&expected) && !has_more_to_send {
            self.table.remove(token);
        } else if flow.replies < expected {
            flow.wait = Wait::Maybe;
        }
    }

    fn handle_time(&mut self, turn: Turn<'_>) -> Option<Instant> {
        // The timer of a flow that has ended stays until it is due, so evictions could pile them up.
        if self.timers.len() > 2 * turn.listener.sockets_per_worker {
            self.timers.retain(|&(_, token)| self.table.get(token).is_some());
        }
        while let Some(&(due, token)) = self.timers.first().filter(|&&(due, _)| due <= turn.now) {
            self.timers.remove(&(due, token));
            if let Some(flow) =
                self.table.get_mut(token).filter(|flow| flow.wait == Wait::Until(due))
            {
                flow.wait = Wait::InVain;
                turn.under(flow.admission.as_deref())
                    .unwrap_or(turn)
                    .report_failure(flow.upstream, &"no reply in time");
            }
        }
        let next_expiry = self.table.expire(turn.now, turn.listener.config.idle_timeout());
        earliest([next_expiry, self.timers.first().map(|&(due, _)| due)])
    }

    fn awaits_reply(&self, since: Instant) -> bool {
        self.table
            .newest_first()
            .take_while(|&(_, used)| used >= since)
            .any(|(flow, _)| flow.wait != Wait::No)
    }

    fn take_kernel_drops(&mut self) -> u64 {
        std::mem::take(&mut self.kernel_drops)
    }
}

impl Flows {
    pub fn new() -> Self {
        Self { table: FlowTable::new(), timers: BTreeSet::new(), kernel_drops: 0, admitted: None }
    }

    fn pass_on(&mut self, turn: Turn<'_>, requests: &[Request<'_>]) {
        let framed = turn.pool.dialler.proxy_protocol.map(|_| {
            let frame = |request: &Request<'_>| {
                let mut framed = Vec::new();
                turn.frame(&mut framed, &request.client, request.payload);
                framed
            };
            requests.iter().map(frame).collect::<Vec<_>>()
        });
        let pick = |client| turn.pick(client, Depth::Any, &[]).ok();
        let mut sorted: Vec<_> = (0..requests.len())
            .map(|index| (index, is_spread(turn).then(|| pick(&requests[index].client)).flatten()))
            .collect();
        // The sort is stable, so each upstream still gets its datagrams in order.
        sorted.sort_by_key(|&(_, picked)| picked);

        let one_way = turn.listener.config.is_one_way();
        for run in sorted.chunk_by(|a, b| {
            a.1 == b.1 && (one_way || requests[a.0].client == requests[b.0].client)
        }) {
            let payload = |index: usize| {
                framed.as_ref().map_or(requests[index].payload, |framed| &framed[index])
            };
            let datagrams: Vec<_> = run
                .iter()
                .map(|&(index, _)| Outgoing { path: None, payload: payload(index) })
                .collect();
            self.forward(
                turn,
                Parcel {
                    client: requests[run[0].0].client,
                    datagrams: &datagrams,
                    picked: run[0].1,
                    refused_by: Vec::new(),
                },
            );
        }
    }

    fn forward(&mut self, turn: Turn<'_>, mut parcel: Parcel<'_>) {
        let mut why = Unreachable::Dial(DialError::Refused);
        let flow = || self.table.find(&Key::Client(parcel.client))?.1.admission.as_ref();
        let tries = self
            .admitted
            .as_ref()
            .or_else(flow)
            .map_or(turn.listener.plan.root.retry(turn.pool).tries(), |admission| admission.tries);
        while !parcel.datagrams.is_empty() && parcel.refused_by.len() < tries.min(MAX_ATTEMPTS) {
            let (key, upstream, known) = match self.choose(turn, &mut parcel) {
                Ok(chosen) => chosen,
                Err(none) => {
                    why = if parcel.refused_by.is_empty() { none } else { why };
                    break;
                }
            };
            let token = known.map_or_else(|| self.open(turn, key, upstream), Ok);
            if let Err(error) = token.and_then(|token| self.send(turn, token, &mut parcel)) {
                parcel.refused_by.push(upstream);
                why = Unreachable::Dial(error);
            }
        }
        for _ in parcel.datagrams {
            turn.drop_unreachable(&why);
        }
    }

    /// The parcel's key and upstream, and its flow if it has one that may go on.
    fn choose(
        &self,
        turn: Turn<'_>,
        parcel: &mut Parcel<'_>,
    ) -> Result<(Key, SocketAddr, Option<Token>), Unreachable> {
        let (config, pool, client) = (&turn.listener.config, turn.pool, parcel.client);
        let has_room =
            |flow: &Flow| config.requests.is_none_or(|most| flow.requests < most.get().into());
        let pick = |tried: &[SocketAddr]| turn.pick(&client, Depth::Any, tried);
        if is_spread(turn) {
            let upstream = parcel.picked.take().map_or_else(|| pick(&parcel.refused_by), Ok)?;
            let key = if config.is_one_way() {
                Key::OneWay(upstream)
            } else {
                Key::Spread(parcel.client, upstream)
            };
            return Ok((
                key,
                upstream,
                self.table.find(&key).filter(|(_, flow)| has_room(flow)).map(|(token, _)| token),
            ));
        }
        let key = Key::Client(parcel.client);
        let upstream = match self.table.find(&key) {
            Some((_, flow)) if flow.wait == Wait::InVain && parcel.refused_by.is_empty() => {
                turn.pick(&client, Depth::NoWorse, &[flow.upstream]).or_else(|_| pick(&[]))
            }
            Some((token, flow))
                if has_room(flow)
                    && pool.keeps(flow.upstream)
                    && !parcel.refused_by.contains(&flow.upstream) =>
            {
                return Ok((key, flow.upstream, Some(token)));
            }
            _ => pick(&parcel.refused_by),
        };
        Ok((key, upstream?, None))
    }

    fn open(&mut self, turn: Turn<'_>, key: Key, upstream: SocketAddr) -> Result<Token, DialError> {
        while self.table.len() >= turn.listener.sockets_per_worker {
            turn.count_eviction(self.table.remove_oldest().is_some());
        }
        let socket = turn.dial(upstream, &mut self.table, Buffers::of(&turn.listener.config))?;
        let client = match key {
            Key::Client(client) | Key::Spread(client, _) => Some(client),
            Key::OneWay(_) => None,
        };
        let counters = turn.listener.counters.clone();
        counters.local().flows.add(1);
        counters.local().open_flows.raise();
        let kernel_drops = KernelDrops::default();
        let before = self
            .table
            .find(&key)
            .map(|(token, _)| token)
            .and_then(|token| self.table.get_mut(token));
        let mut admission = self.admitted.take().or(before.and_then(|flow| flow.admission.take()));
        let visit = match admission.as_mut().and_then(|admission| admission.visit.take()) {
            Some(mut visit) => {
                turn.note_upstream(&mut visit, upstream);
                if client.is_none() {
                    visit.logs = Arc::default();
                }
                Some(visit)
            }
            None => {
                client.and_then(|client| turn.visit(&client, upstream, turn.now, || Detail::Passed))
            }
        };
        let flow = Flow {
            socket,
            client,
            upstream,
            // Spread datagrams are balanced one by one, so no upstream is busy with their flow as such.
            lease: matches!(key, Key::Client(_)).then(|| turn.pool.lease(upstream)).flatten(),
            opened: turn.now,
            visit,
            admission,
            requests: 0,
            replies: 0,
            wait: Wait::No,
            opener: None,
            kernel_drops,
            counters,
        };
        Ok(self.table.insert(key, flow, turn.now))
    }

    /// Sends as much of the parcel as the flow may take. A refusal ends the flow.
    fn send(
        &mut self,
        turn: Turn<'_>,
        token: Token,
        parcel: &mut Parcel<'_>,
    ) -> Result<(), DialError> {
        let config = &turn.listener.config;
        let flow = self.table.touch(token, turn.now).ok_or(DialError::Refused)?;
        let room = config
            .requests
            .and_then(|most| usize::try_from(u64::from(most.get()) - flow.requests).ok());
        let datagrams = &parcel.datagrams[..parcel.datagrams.len().min(room.unwrap_or(usize::MAX))];
        let delivery = send_all(&flow.socket, datagrams);
        turn.listener.count_drops(DropReason::SendFailed, delivery.dropped);
        if let Some((sent, error)) = delivery.refused {
            parcel.datagrams = &parcel.datagrams[sent..];
            let error = error.into();
            turn.listener.count_drops(DropReason::Refused, 1);
            turn.blame(flow.upstream, &error);
            flow.note_refusal();
            self.admitted = flow.admission.take().or(self.admitted.take());
            self.table.remove(token);
            return Err(error);
        }
        parcel.datagrams = &parcel.datagrams[datagrams.len()..];

        let bytes = turn.report_sent(flow.upstream, datagrams);
        if let Some(visit) = &mut flow.visit {
            visit.received += bytes;
        }
        flow.requests += datagrams.len() as u64;
        flow.opener = (flow.requests == 1 && datagrams[0].payload.len() <= MAX_OPENER).then(|| {
            Box::new(Opener {
                client: parcel.client,
                payload: datagrams[0].payload.into(),
                refused_by: parcel.refused_by.clone(),
            })
        });
        flow.wait = match (config.replies.map(Bounded::get), flow.wait) {
            (None, _) => Wait::Maybe,
            (Some(0), _) => Wait::No,
            // More datagrams do not put off the time at which silence counts.
            (Some(_), wait @ Wait::Until(_)) => wait,
            (Some(_), _) => {
                let due = turn.now + config.response_timeout();
                self.timers.insert((due, token));
                Wait::Until(due)
            }
        };
        Ok(())
    }

    fn handle_error(&mut self, turn: Turn<'_>, token: Token, error: io::Error) {
        let Some(mut flow) = is_refusal(&error).then(|| self.table.remove(token)).flatten() else {
            return;
        };
        turn.blame(flow.upstream, &error.into());
        flow.note_refusal();
        if let Some(Opener { client, payload, mut refused_by }) =
            flow.opener.take().map(|opener| *opener)
        {
            refused_by.push(flow.upstream);
            let datagrams = &[Outgoing { path: None, payload: &payload }];
            self.admitted = flow.admission.take();
            self.forward(turn, Parcel { client, datagrams, picked: None, refused_by });
            self.admitted = None;
        } else {
            turn.listener.count_drops(DropReason::Refused, 1);
        }
    }
}

/// Whether each datagram gets an upstream of its own.
fn is_spread(turn: Turn<'_>) -> bool {
    turn.listener.config.is_one_way() || turn.listener.config.spread == Some(Spread::Packet)
}

/// Upstreams tried for one datagram.
const MAX_ATTEMPTS: usize = 8;

/// What fits in one Ethernet frame, which nearly all requests do.
const MAX_OPENER: usize = 1472;
