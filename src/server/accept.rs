//! The accept loop. It spawns a task with the listener's proxy for each connection.

use std::{io, rc::Rc, sync::Arc, time::Duration};

use futures_util::FutureExt;

use super::{
    dispatch::Dispatch,
    fd_reserve::{FdReserve, Headroom},
};
use crate::{
    config::Protocol,
    net::{
        accept::{AcceptQueue, Accepted},
        descriptors,
    },
    observe::warn_throttled,
    proxy::{
        Listener, OpenConnection, WorkerDrain,
        dns::{self, stream::StreamForwarders},
        http, tcp,
    },
    runtime::{TaskGroup, spawn},
};

/// The state that all connections of one worker share.
#[derive(Clone)]
pub struct Acceptor {
    connections: Rc<TaskGroup>,
    http: Rc<http::WorkerState>,
    dns: Rc<StreamForwarders>,
    drain: Rc<WorkerDrain>,
}

impl Acceptor {
    pub fn new() -> Self {
        let drain = WorkerDrain::new(Duration::ZERO);
        let dns = Rc::<StreamForwarders>::default();
        let http = http::WorkerState::new(drain.clone(), dns.clone());
        Self { connections: Rc::default(), http, dns, drain }
    }

    /// Switches the state that connections share to a new generation of the config.
    pub fn reload(&self, listeners: &[Arc<Listener>]) {
        self.dns.reload(listeners);
    }

    /// Accepts connections until the future is dropped. Pauses while file descriptors are short.
    pub async fn run(&self, queue: &AcceptQueue, dispatch: &Dispatch) {
        let mut reserve = FdReserve::new();
        loop {
            let accepted = next(queue).await;
            let headroom = reserve.headroom_after(&accepted.socket);
            self.start(accepted, dispatch);
            if headroom == Headroom::Low {
                self.wait_for_headroom(queue, &mut reserve).await;
            }
        }
    }

    /// Serves HTTP/3 on an http listener's UDP socket.
    #[cfg(feature = "http3")]
    pub async fn run_quic(
        &self,
        sockets: Rc<crate::proxy::datagram::Sockets>,
        live: Rc<crate::proxy::LiveListener>,
    ) {
        http::serve_quic(sockets, live, self.http.clone(), self.connections.clone()).await;
    }

    /// Waits until a new client would not need a reserved descriptor. Meanwhile new clients wait in
    /// the listen backlog.
    async fn wait_for_headroom(&self, queue: &AcceptQueue, reserve: &mut FdReserve) {
        // Let the client that was just accepted connect to its upstream first.
        tokio::task::yield_now().await;
        while reserve.is_reached(queue) {
            descriptors::report_shortage();
            // If something other than clients holds all the descriptors, still serve one client at
            // a time.
            if self.connections.is_empty() {
                return;
            }
            warn_throttled!(
                "pausing new connections because the limit on open files is nearly reached; raise the hard limit"
            );
            tokio::time::sleep(ACCEPT_BACKOFF).await;
        }
    }

    /// Closes a listening socket. The connections in its backlog are accepted first and then
    /// served, because closing would reset them.
    pub fn close(&self, queue: Rc<AcceptQueue>, dispatch: &Dispatch) {
        let waiting: Vec<_> =
            std::iter::from_fn(|| queue.try_accept().ok()).take(MAX_ACCEPTS_AT_CLOSE).collect();
        drop(queue);
        for accepted in waiting {
            self.start(accepted, dispatch);
        }
    }

    /// Starts draining, and waits until every connection has ended. Tunnels that are idle for
    /// `idle` are closed.
    pub async fn until_idle(&self, idle: Duration) {
        self.drain.set(idle);
        self.drain.close();
        self.resume_closing();
        self.connections.until_empty().await;
    }

    /// Wakes the parked connections whose listener has begun to close.
    pub fn resume_closing(&self) {
        self.http.idle_clients.resume_closing();
    }

    fn start(&self, accepted: Accepted, dispatch: &Dispatch) {
        let Some(live) = dispatch.listener_for(&accepted) else { return };
        let listener = live.get();
        let open = OpenConnection::count(&listener, self.connections.join());
        // An `async` block in place of `map` would store the future twice.
        match listener.config.protocol {
            Protocol::Http => spawn(http::serve(accepted, open, live, self.http.clone())),
            Protocol::Dns => {
                spawn(dns::stream::serve(accepted, live, self.dns.clone()).map(|()| drop(open)))
            }
            Protocol::Tcp | Protocol::Udp | Protocol::Ntp => {
                spawn(tcp::serve(accepted, live, self.drain.clone()).map(|()| drop(open)))
            }
        }
    }
}

/// Waits for the next connection. Every error is retried, so clients wait in the backlog if
/// descriptors run out.
pub async fn next(queue: &AcceptQueue) -> Accepted {
    loop {
        match queue.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                descriptors::report_if_exhausted(&error);
                warn_throttled!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_BACKOFF).await;
            }
        }
    }
}

/// The pause after a failed `accept`, or while descriptors are short. The socket stays readable, so
/// the loop would spin without it. A longer pause would add to the wait of clients in the backlog.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

/// Limits the connections that are accepted from a socket that is being closed, so that a steady
/// stream of new clients cannot keep it open.
const MAX_ACCEPTS_AT_CLOSE: usize = 65_535;
