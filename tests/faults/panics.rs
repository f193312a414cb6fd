//! Real panics inside a running server. No input can cause one, so the tests install a logger that
//! panics at a chosen log line, in whichever thread and task writes that line.

use std::{
    fmt::{Debug, Write as _},
    io::{Read, Write},
    net::SocketAddr,
    sync::{Mutex, MutexGuard, Once, PoisonError},
};

use evenkeel::{Config, ErrorKind, Server, UpstreamState};
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{
    Layer,
    layer::{Context, SubscriberExt},
    util::SubscriberInitExt,
};

use crate::kit::{http2::*, *};

struct PanickingLogger;

/// The next log line that contains this text causes a panic.
static PANIC_TEXT: Mutex<Option<&str>> = Mutex::new(None);

impl<S: Subscriber> Layer<S> for PanickingLogger {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if !event.metadata().target().starts_with("evenkeel") {
            return;
        }
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| write!(line, "{value:?} ").unwrap());
        let is_tripped = PANIC_TEXT.lock().unwrap().take_if(|text| line.contains(*text)).is_some();
        assert!(!is_tripped, "a panic for a test, at: {line}");
    }
}

/// An embedded server. The logger and the panic counter are global, so these tests run one at a
/// time.
struct Rig {
    server: Server,
    panics_before: u64,
    _turn: MutexGuard<'static, ()>,
}

impl Rig {
    fn start(config: &str) -> Self {
        static TEST_LOCK: Mutex<()> = Mutex::new(());
        static LOGGER: Once = Once::new();
        let turn = TEST_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        LOGGER.call_once(|| tracing_subscriber::registry().with(PanickingLogger).init());
        let server = Server::start(with_one_worker(config)).unwrap();
        Self { panics_before: metric(&server, PANICS), server, _turn: turn }
    }

    /// Calls `cause`, which has to make the server log `text`, and makes that log line panic.
    #[track_caller]
    fn panic_at<R>(&self, text: &'static str, cause: impl FnOnce() -> R) -> R {
        *PANIC_TEXT.lock().unwrap() = Some(text);
        let outcome = cause();
        until("the panic is counted", || metric(&self.server, PANICS) > self.panics_before);
        assert_eq!(metric(&self.server, PANICS), self.panics_before + 1);
        assert!(self.server.is_running());
        outcome
    }

    fn await_state(&self, state: UpstreamState) {
        until("the check has noticed", || {
            self.server.status().pools[0].upstreams[0].state == state
        });
    }
}

fn with_one_worker(config: &str) -> Config {
    Config::from_toml(&format!("workers = 1\n{config}")).unwrap()
}

fn metric(server: &Server, name: &str) -> u64 {
    let page = server.metrics();
    let series = page.lines().filter(|line| line.starts_with(name));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

/// Returns a config in which `/dead` is routed to an upstream that is not listening.
fn half_dead(front: SocketAddr, upstream: SocketAddr) -> String {
    listener("http", front, &[upstream])
        + "route = [{ path = '/dead', pool = 'main' }]"
        + &pool(&[free_address()])
}

#[test]
fn a_panic_in_a_tcp_connection_ends_only_that_one_and_frees_its_place() {
    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let rig = Rig::start(
        &(listener("tcp", front, &[upstream.address])
            + "deny = ['127.0.0.2']\nmax_connections = 2"),
    );
    let mut other = connect(front);
    assert_eq!(read_line(&other), "a");

    let mut victim = rig.panic_at("refused a client", || connect_from([127, 0, 0, 2], front));
    assert_eq!(victim.read(&mut [0]).unwrap(), 0);
    other.write_all(b"still here\n").unwrap();
    assert_eq!([read_line(&other), greeting(front)], ["still here", "a"]);
}

#[test]
fn a_panic_in_an_http1_request_ends_only_its_connection() {
    let (upstream, front) = (HttpUpstream::named("a"), free_address());
    let rig = Rig::start(&half_dead(front, upstream.address));
    let [mut other, mut victim] = [(); 2].map(|()| HttpClient::connect(front));
    assert_eq!(other.get("/").text(), "a");

    rig.panic_at("answered 502", || victim.write("GET /dead HTTP/1.1\r\nHost: x\r\n\r\n"));
    assert_eq!(victim.rest().unwrap_or_default(), "");
    assert_eq!(other.get("/").text(), "a");
    assert_eq!(metric(&rig.server, "evenkeel_listener_open_connections"), 1);
    until("no upstream is busy", || metric(&rig.server, "evenkeel_upstream_active") == 0);
}

#[test]
fn a_panic_in_an_http2_request_ends_only_its_stream() {
    let (upstream, front) = (HttpUpstream::named("a"), free_address());
    let rig = Rig::start(&half_dead(front, upstream.address));
    rig.panic_at("answered 502", || {
        run(async {
            let client = Client::connect(front).await;
            assert!(client.ask(request("GET", "/dead")).await.unwrap_err().is_reset());
            assert_eq!(client.get("/").await.text(), "a");
        })
    });
}

#[test]
fn after_a_panic_over_a_datagram_the_listener_serves_on() {
    let (upstream, front) = (dns::DnsUpstream::named("a"), free_address());
    let rig = Rig::start(&(listener("dns", front, &[upstream.address]) + "deny = ['127.0.0.2']"));
    rig.panic_at("refused a client", || {
        UdpClient::between([127, 0, 0, 2].into(), front).send(b"?")
    });
    assert_eq!(dns::ask(&UdpClient::to(front), "x.test"), "a");
}

#[test]
fn after_a_panic_in_a_health_check_the_checks_go_on() {
    let upstream = HttpUpstream::named("a");
    let rig = Rig::start(
        &(pool(&[upstream.address])
            + "health = { check = 'http', path = '/healthz', interval = '20ms', timeout = '20s' }"
            + &pooled_listener("http", free_address())),
    );
    rig.panic_at("upstream is down", || upstream.fail_checks());
    rig.await_state(UpstreamState::Down);
    upstream.pass_checks();
    rig.await_state(UpstreamState::Up);
}

#[test]
fn after_a_panic_in_a_lookup_the_name_is_still_followed() {
    let names = NameServer::new();
    names.point("app.test", &[[127, 0, 0, 1].into()]);
    let rig = Rig::start(&format!(
        "{}[pool.main]\nupstreams = ['app.test:{}']\nhealth.check = 'none'{}",
        names.config(),
        free_port(),
        pooled_listener("tcp", free_address())
    ));
    let leads_to = |ip: &str| rig.server.status().pools[0].upstreams[0].address.starts_with(ip);
    until("the name is known", || leads_to("127.0.0.1:"));
    rig.panic_at("addresses have changed", || names.point("app.test", &[[127, 0, 0, 2].into()]));
    until("the name has moved", || leads_to("127.0.0.2:"));
}

#[test]
fn a_dead_control_thread_stops_an_embedded_server_and_all_its_workers() {
    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let config = listener("tcp", front, &[upstream.address]);
    let rig = Rig::start(&config);
    *PANIC_TEXT.lock().unwrap() = Some("config applied");
    assert_eq!(rig.server.apply(with_one_worker(&config)).unwrap_err().kind(), ErrorKind::Stopped);
    until("it has stopped", || !rig.server.is_running() && is_refused(front));
    assert_eq!(pollster::block_on(rig.server.failed()).kind(), ErrorKind::Stopped);
}

const PANICS: &str = "evenkeel_process_panics_total";
