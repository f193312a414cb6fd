//! The clients, each on a thread of its own. A wrong byte fails the soak, and so does any loss that
//! the manual does not allow for. It allows only for some of what is under way at an upstream's death.

mod datagrams;
mod http1;
mod http2;
mod streams;
mod web;

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::Debug,
    io::{BufReader, Read, Write},
    net::{Ipv4Addr, SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::JoinHandle,
};

use fastrand::Rng;

use crate::{
    config::Fronts,
    farm::{Deaths, Since},
    kit::*,
};

pub struct World {
    pub fronts: Fronts,
    pub tls: tls::Client,
    pub deaths: Arc<Deaths>,
}

pub struct Clients {
    all: Vec<(&'static str, Arc<Score>, JoinHandle<()>)>,
    is_over: Arc<AtomicBool>,
}

/// Opens one connection or socket, and uses it for a while.
type Session = fn(&mut Client<'_>);

const KINDS: [(&str, usize, Session); 12] = [
    ("TCP", 2, |client| streams::tcp(client, Wrap::Plain)),
    ("TCP in TLS", 1, |client| streams::tcp(client, Wrap::Tls)),
    ("WebSocket", 1, |client| streams::websocket(client, Wrap::Plain)),
    ("WebSocket in TLS", 1, |client| streams::websocket(client, Wrap::Tls)),
    ("HTTP/1.1", 4, |client| http1::session(client, Wrap::Plain)),
    ("HTTP/1.1 in TLS", 2, |client| http1::session(client, Wrap::Tls)),
    ("HTTP/2", 1, |client| http2::session(client, Wrap::Plain)),
    ("HTTP/2 in TLS", 1, |client| http2::session(client, Wrap::Tls)),
    ("DNS", 2, datagrams::dns),
    ("DNS over TCP", 1, streams::dns),
    ("NTP", 2, datagrams::ntp),
    ("UDP", 2, datagrams::udp),
];

#[derive(Default)]
struct Score {
    whole: AtomicU64,
    lost: AtomicU64,
    bytes: AtomicU64,
}

struct Client<'a> {
    world: &'a World,
    ip: Ipv4Addr,
    random: Rng,
    score: &'a Score,
    is_over: &'a AtomicBool,
    given_up: VecDeque<UdpClient>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wrap {
    Plain,
    Tls,
}

impl Clients {
    pub fn start(world: World, random: &mut Rng) -> Self {
        let (world, is_over) = (Arc::new(world), Arc::new(AtomicBool::new(false)));
        let each = KINDS.iter().flat_map(|&(name, count, session)| vec![(name, session); count]);
        let all = each.zip(1..).map(|((name, session), number)| {
            let (world, is_over, random) = (world.clone(), is_over.clone(), random.fork());
            let (ip, score) = (Ipv4Addr::new(127, 0, 1, number), Arc::new(Score::default()));
            let own = score.clone();
            let work = move || {
                let mut client = Client {
                    world: &world,
                    ip,
                    random,
                    score: &own,
                    is_over: &is_over,
                    given_up: VecDeque::new(),
                };
                while client.goes_on() {
                    session(&mut client);
                }
            };
            (name, score, std::thread::Builder::new().name(name.to_owned()).spawn(work).unwrap())
        });
        Self { all: all.collect(), is_over }
    }

    /// Until each has had one more exchange go well.
    pub fn await_progress(&self) {
        let before: Vec<_> =
            self.all.iter().map(|(_, score, _)| score.whole.load(SeqCst)).collect();
        for ((name, score, thread), before) in self.all.iter().zip(before) {
            until(&format!("a client of {name} is served"), || {
                assert!(!thread.is_finished(), "a client of {name} has failed");
                score.whole.load(SeqCst) > before
            });
        }
    }

    pub fn finish(self) {
        self.is_over.store(true, SeqCst);
        let mut totals = BTreeMap::<_, [u64; 3]>::new();
        for (name, score, thread) in self.all {
            assert!(thread.join().is_ok(), "a client of {name} has failed");
            let counts = [&score.whole, &score.lost, &score.bytes];
            for (total, count) in totals.entry(name).or_default().iter_mut().zip(counts) {
                *total += count.load(SeqCst);
            }
        }
        println!("{:17} {:>9} {:>20} {:>7}", "", "whole", "lost with a killed one", "MiB");
        for (name, [whole, lost, bytes]) in totals {
            println!("{name:17} {whole:9} {lost:22} {:7}", bytes >> 20);
        }
    }
}

impl<'a> Client<'a> {
    /// Also paces it, which leaves the machine its ports and some of its time.
    fn goes_on(&mut self) -> bool {
        let_pass(self.random.u64(..20));
        !self.is_over.load(SeqCst)
    }

    /// How often one connection is used. Some last through many faults and reloads.
    fn rounds(&mut self) -> usize {
        if self.random.u8(..20) == 0 { 500 } else { self.random.usize(1..10) }
    }

    fn since_now(&self) -> Since<'a> {
        self.world.deaths.since_now()
    }

    fn count_whole(&self, bytes: usize) {
        self.score.whole.fetch_add(1, SeqCst);
        self.score.bytes.fetch_add(bytes as u64, SeqCst);
    }

    /// Fails the soak unless `upstream` has died meanwhile.
    #[track_caller]
    fn count_loss(&self, since: Since<'_>, upstream: Option<usize>, what: impl Debug) {
        assert!(
            since.has_died(upstream),
            "lost, though its upstream ({upstream:?}) lives: {what:?}"
        );
        self.score.lost.fetch_add(1, SeqCst);
    }

    fn connect(&self, address: SocketAddr, wrap: Wrap) -> BufReader<Box<dyn Connection>> {
        let socket = connect_from(self.ip.octets(), address);
        socket.set_nodelay(true).and(socket.set_write_timeout(Some(PATIENCE))).unwrap();
        BufReader::new(match wrap {
            Wrap::Plain => Box::new(socket),
            Wrap::Tls => Box::new(self.world.tls.over(socket, "localhost").unwrap()),
        })
    }
}

trait Connection: Read + Write {
    fn end_writing(&mut self) -> std::io::Result<()>;
}

impl Connection for TcpStream {
    fn end_writing(&mut self) -> std::io::Result<()> {
        self.shutdown(std::net::Shutdown::Write)
    }
}

impl Connection for tls::ClientStream {
    fn end_writing(&mut self) -> std::io::Result<()> {
        self.conn.send_close_notify();
        self.flush()
    }
}

/// No death excuses a client that is left hanging.
#[track_caller]
fn unless_hung(error: std::io::Error) -> std::io::Error {
    assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "neither an answer nor an end");
    error
}
