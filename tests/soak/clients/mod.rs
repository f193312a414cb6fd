//! Runs the clients, each on its own thread. A wrong byte fails the soak, and so does any failure
//! that the manual does not allow. The manual allows these:
//!
//! - Some work is lost if it was in flight when its upstream died.
//! - The old process of an upgrade closes HTTP and DNS connections between requests.
//! - A request gets 500 if its body needs a temporary file while the disk is full.

mod application;
mod datagrams;
mod dns_streams;
mod http1;
mod http2;
mod http3;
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

pub use self::web::Route;
use crate::{
    config::Frontends,
    disruptions::{Disruptions, Snapshot},
    kit::*,
    network::Network,
};

/// What all clients share.
pub struct Shared {
    frontends: Frontends,
    tls: tls::Client,
    /// The routes among which a random HTTP request chooses.
    routes: &'static [Route],
    pub disruptions: Arc<Disruptions>,
    /// The uploads that have got 500 because the disk was full.
    pub refused_uploads: AtomicU64,
    /// The hits on a new response in the cache that has no directory.
    pub memory_hits: AtomicU64,
    /// The hits on a new response that is too large for memory, with no full disk since it was
    /// first requested.
    pub disk_hits: AtomicU64,
}

pub struct Clients {
    all: Vec<(&'static str, Arc<Counters>, JoinHandle<()>)>,
    is_over: Arc<AtomicBool>,
}

/// Opens one connection or socket, and uses it for a while.
type Session = fn(&mut Client<'_>);

/// A kind of client: its name, how many of them run, and its session.
type Kind = (&'static str, usize, Session);

pub const OF_EVERY_KIND: &[Kind] = &[
    ("TCP", 2, |client| streams::tcp(client, Transport::Plain)),
    ("TCP in TLS", 1, |client| streams::tcp(client, Transport::Tls)),
    ("WebSocket", 1, |client| streams::websocket(client, Transport::Plain)),
    ("WebSocket in TLS", 1, |client| streams::websocket(client, Transport::Tls)),
    ("HTTP/1.1", 4, |client| http1::session(client, Transport::Plain)),
    ("HTTP/1.1 in TLS", 2, |client| http1::session(client, Transport::Tls)),
    ("HTTP/2", 1, |client| http2::session(client, Transport::Plain)),
    ("HTTP/2 in TLS", 1, |client| http2::session(client, Transport::Tls)),
    ("HTTP/3", 1, http3::session),
    ("Slow upload", 1, application::slow_upload),
    ("Slow download", 1, application::slow_download),
    ("Cache", 1, application::cache),
    ("Sticky session", 1, application::sticky),
    ("DNS", 2, datagrams::dns),
    ("DNS over TCP", 1, |client| dns_streams::pipelined(client, Transport::Plain)),
    ("DNS over TLS", 1, |client| dns_streams::pipelined(client, Transport::Tls)),
    ("DNS over HTTPS", 1, dns_streams::https),
    ("NTP", 2, datagrams::ntp),
    ("UDP", 2, datagrams::udp),
];

pub const OF_A_SIDECAR: &[Kind] = &[
    ("WebSocket", 4, |client| streams::websocket(client, Transport::Plain)),
    ("HTTP/1.1", 16, |client| http1::session(client, Transport::Plain)),
    ("HTTP/1.1 in TLS", 4, |client| http1::session(client, Transport::Tls)),
    ("HTTP/2", 2, |client| http2::session(client, Transport::Plain)),
    ("HTTP/2 in TLS", 2, |client| http2::session(client, Transport::Tls)),
    ("Slow upload", 4, application::slow_upload),
    ("Slow download", 2, application::slow_download),
    ("gzip", 4, application::gzip),
    ("Burst", 1, application::burst),
];

#[derive(Default)]
struct Counters {
    whole: AtomicU64,
    lost: AtomicU64,
    closed: AtomicU64,
    bytes: AtomicU64,
}

pub struct Client<'a> {
    shared: &'a Shared,
    ip: Ipv4Addr,
    random: Rng,
    counters: &'a Counters,
    is_over: &'a AtomicBool,
    abandoned_sockets: VecDeque<UdpClient>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
    Plain,
    Tls,
}

impl Shared {
    pub fn new(
        frontends: &Frontends,
        tls: tls::Client,
        disruptions: Arc<Disruptions>,
        routes: &'static [Route],
    ) -> Arc<Self> {
        let [refused_uploads, memory_hits, disk_hits] = Default::default();
        Arc::new(Self {
            frontends: *frontends,
            tls,
            routes,
            disruptions,
            refused_uploads,
            memory_hits,
            disk_hits,
        })
    }
}

impl Clients {
    pub fn start(
        kinds: &[Kind],
        shared: &Arc<Shared>,
        network: &Network,
        random: &mut Rng,
    ) -> Self {
        let is_over = Arc::new(AtomicBool::new(false));
        let each = kinds.iter().flat_map(|&(name, count, session)| vec![(name, session); count]);
        let all = each.zip(1..).map(|((name, session), number)| {
            let (shared, is_over, random) = (shared.clone(), is_over.clone(), random.fork());
            let (ip, counters) = (network.client_ip(number), Arc::new(Counters::default()));
            let own = counters.clone();
            let work = move || {
                let mut client = Client {
                    shared: &shared,
                    ip,
                    random,
                    counters: &own,
                    is_over: &is_over,
                    abandoned_sockets: VecDeque::new(),
                };
                while client.should_continue() {
                    session(&mut client);
                }
            };
            (name, counters, std::thread::Builder::new().name(name.to_owned()).spawn(work).unwrap())
        });
        Self { all: network.on_client_host(|| all.collect()), is_over }
    }

    /// Waits until each client has completed one more exchange.
    pub fn await_progress(&self) {
        let before: Vec<_> =
            self.all.iter().map(|(_, counters, _)| counters.whole.load(SeqCst)).collect();
        for ((name, counters, thread), before) in self.all.iter().zip(before) {
            until(&format!("a client of {name} is served"), || {
                assert!(!thread.is_finished(), "a client of {name} has failed");
                counters.whole.load(SeqCst) > before
            });
        }
    }

    pub fn finish(self) {
        self.is_over.store(true, SeqCst);
        let mut totals = BTreeMap::<_, [u64; 4]>::new();
        for (name, counters, thread) in self.all {
            assert!(thread.join().is_ok(), "a client of {name} has failed");
            let counts = [&counters.whole, &counters.lost, &counters.closed, &counters.bytes];
            for (total, count) in totals.entry(name).or_default().iter_mut().zip(counts) {
                *total += count.load(SeqCst);
            }
        }
        println!("{:17} completed  lost to a kill  closed by an upgrade      MiB", "");
        for (name, [whole, lost, closed, bytes]) in totals {
            println!("{name:17} {whole:9} {lost:15} {closed:21} {:8}", bytes >> 20);
        }
    }
}

impl<'a> Client<'a> {
    /// Pauses briefly, and returns whether the soak is still running. The pause keeps the clients
    /// from using up the machine's ports and CPU.
    fn should_continue(&mut self) -> bool {
        let_pass(self.random.u64(..20));
        !self.is_over.load(SeqCst)
    }

    /// Returns how many exchanges to make on one connection. Some connections last through many
    /// faults and reloads.
    fn rounds(&mut self) -> usize {
        if self.random.u8(..20) == 0 { 500 } else { self.random.usize(1..10) }
    }

    fn snapshot(&self) -> Snapshot<'a> {
        self.shared.disruptions.snapshot()
    }

    fn count_success(&self, bytes: usize) {
        self.counters.whole.fetch_add(1, SeqCst);
        self.counters.bytes.fetch_add(bytes as u64, SeqCst);
    }

    /// Counts a loss. Panics unless `upstream` has died since the snapshot `since`.
    #[track_caller]
    fn count_loss(&self, since: &Snapshot<'_>, upstream: Option<usize>, what: impl Debug) {
        assert!(
            since.has_died(upstream),
            "lost, although its upstream ({upstream:?}) did not die: {what:?}"
        );
        self.counters.lost.fetch_add(1, SeqCst);
    }

    /// Counts work that the balancer has turned away by closing its connection. Panics unless there
    /// has been an upgrade since the connection was `opened`.
    #[track_caller]
    fn count_close(&self, opened: &Snapshot<'_>, what: impl Debug) {
        assert!(opened.has_upgraded(), "the connection was closed without an upgrade: {what:?}");
        self.counters.closed.fetch_add(1, SeqCst);
    }

    fn connect(&self, address: SocketAddr, transport: Transport) -> Stream {
        let socket = connect_from(self.ip.octets(), address);
        socket.set_nodelay(true).and(socket.set_write_timeout(Some(PATIENCE))).unwrap();
        BufReader::new(match transport {
            Transport::Plain => Box::new(socket),
            Transport::Tls => Box::new(self.shared.tls.over(socket, "localhost").unwrap()),
        })
    }
}

type Stream = BufReader<Box<dyn Connection>>;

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

/// Panics if `error` is a timeout: a client must not be left hanging, even if its upstream has
/// died.
#[track_caller]
fn assert_not_timeout(error: std::io::Error) -> std::io::Error {
    assert_ne!(
        error.kind(),
        std::io::ErrorKind::WouldBlock,
        "timed out: no response, and the connection is still open"
    );
    error
}
