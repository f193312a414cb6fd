//! The data path: one proxy for each protocol. All of it runs on worker threads.
//!
//! The proxies are `tcp`, `udp`, `dns`, `ntp` and `http`, and none of them imports another,
//! except that `http` hands DNS over HTTPS to `dns`. They share these modules:
//!
//! - `accept`: connection limits, the PROXY header and the TLS handshake of a new connection.
//! - `ingress`: a listener's `allow`, `deny` and `rate_limit`.
//! - `connect`: routes a stream and dials its upstream, for `tcp`.
//! - `tunnel`: relays bytes with an idle timeout, for `tcp` and for HTTP upgrades.
//! - `explain`: takes made-up traffic through the rules, for `evenkeel explain`.
//! - `idle`: parks idle keep-alive connections, for `http`.
//! - `datagram`: the receive loop and socket tables, for `udp`, `dns` and `ntp`.

mod accept;
mod connect;
pub mod datagram;
pub mod dns;
mod explain;
pub mod http;
mod idle;
mod ingress;
mod ntp;
pub mod tcp;
mod tunnel;
mod udp;

use std::{
    net::IpAddr,
    ops::Deref,
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

pub use accept::OpenConnection;

use crate::{
    acme::HttpChallenges,
    cache::Caches,
    config::{self, Name, Protocol},
    fast_path::{FastListener, Obstacle},
    limits::{BufferQuotas, ConnectionCounter, RateTable},
    observe::{Busiest, DropReason, ListenerCounters, PerWorker, Traffic},
    router::Router,
    session::{Connection, ListenerContext, Session, SessionOutcome},
    tls::Terminator,
    upstream::{Pool, Unreachable},
};

/// A listener as one config generation defines it, with everything that a proxy needs to serve it.
#[derive(Clone)]
pub struct Listener {
    pub name: Name,
    pub config: Arc<config::Listener>,
    /// The pool for traffic that matches no route. A listener that has only routes has an empty
    /// pool here, which is never used.
    pub pool: Arc<Pool>,
    pub router: Router,
    pub context: ListenerContext,
    /// The directory that relative paths are resolved against.
    pub directory: PathBuf,
    pub tls: Option<Terminator>,
    /// The hook of an embedding program.
    pub hook: Option<Arc<dyn http::hook::AnyHook>>,
    pub acme_challenges: Option<Arc<HttpChallenges>>,
    /// Whether anything needs the local address of a connection, which costs a system call to get.
    pub needs_local_address: bool,
    /// The counters survive reloads, and so do `traffic` and `connection_counter`.
    pub counters: Arc<PerWorker<ListenerCounters>>,
    pub traffic: Arc<PerWorker<Traffic>>,
    pub connection_counter: Arc<ConnectionCounter>,
    /// The state of `rate_limit`. It survives reloads for as long as the listener has that setting.
    pub rates: Option<Arc<RateTable>>,
    /// The most UDP sockets to upstreams that all workers together keep for one listening port.
    pub max_flows: usize,
    pub buffer_quotas: BufferQuotas,
    pub caches: Caches,
    /// The DNS answers. They survive reloads for as long as `answer_cache` stays the same.
    pub answer_cache: Option<Arc<dns::cache::AnswerCache>>,
    /// The state of `track_busiest`.
    pub busiest: Option<Arc<Busiest>>,
    /// How the listener uses the fast path, or why it cannot. `None` if the config has no
    /// `fast_path`, or the listener has no UDP socket.
    pub fast_path: Option<Result<Arc<FastListener>, Obstacle>>,
}

/// One worker's view of a [`Listener`]. Traffic refers to this, and so touches no reference count
/// that workers share.
pub struct WorkerListener {
    listener: Arc<Listener>,
    context: Rc<ListenerContext>,
    /// When the worker switched to this generation.
    since: Instant,
}

/// A worker's handle to the current generation of a listener.
pub type LiveListener = crate::runtime::Reloadable<WorkerListener>;

/// Closes when the worker starts a graceful shutdown. Its value is how long a tunnel may stay idle
/// after that.
pub type WorkerDrain = crate::runtime::Reloadable<Duration>;

/// Serves one worker's UDP socket with the proxy for the listener's protocol.
pub async fn serve_datagrams(sockets: Rc<datagram::Sockets>, live: Rc<LiveListener>) {
    let protocol = live.get().config.protocol;
    match protocol {
        Protocol::Dns => {
            let listening = Rc::downgrade(&sockets);
            let new_forwarder = |limit| dns::udp::Dns::new(limit, live.clone(), listening);
            datagram::serve(sockets, live.clone(), new_forwarder).await
        }
        Protocol::Ntp => datagram::serve(sockets, live, ntp::Ntp::new).await,
        Protocol::Udp | Protocol::Tcp | Protocol::Http => {
            datagram::serve(sockets, live, udp::Flows::new).await
        }
    }
}

impl WorkerListener {
    pub fn new(listener: &Arc<Listener>) -> Self {
        let context = Rc::new(listener.context.clone());
        Self { listener: listener.clone(), context, since: Instant::now() }
    }

    /// Starts a session that writes to the listener's own access logs.
    fn session(&self, connection: Connection, began: Instant, outcome: SessionOutcome) -> Session {
        Session::new(&self.context, self.router.root.id, connection, began, outcome)
    }
}

impl Deref for WorkerListener {
    type Target = Listener;

    fn deref(&self) -> &Listener {
        &self.listener
    }
}

impl Listener {
    /// Returns `None` if the listener's traffic stays on sockets.
    pub fn fast_listener(&self) -> Option<&Arc<FastListener>> {
        self.fast_path.as_ref()?.as_ref().ok()
    }

    fn count_drops(&self, reason: DropReason, count: u64) {
        if count > 0 {
            self.counters.local().drops(reason).add(count);
        }
    }

    /// Counts and logs a datagram or a query that was dropped because no upstream could be reached.
    fn drop_unreachable(&self, client: Option<IpAddr>, pool: &Pool, why: &Unreachable) {
        self.count_unreachable(why);
        self.context.log_error(client, why.log_entry(pool, why));
    }

    /// Counts traffic that no upstream could take, and returns the reason that it was counted under.
    fn count_unreachable(&self, why: &Unreachable) -> DropReason {
        let reason = match why {
            Unreachable::Dial(error) if error.is_local() => DropReason::LocalLimit,
            Unreachable::MaxConns => DropReason::UpstreamsFull,
            _ => DropReason::NoUpstream,
        };
        self.count_drops(reason, 1);
        reason
    }
}
