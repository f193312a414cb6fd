//! What the requests of one client connection share, in any version of HTTP.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
    time::{Duration, Instant},
};

use super::{background::BackgroundTasks, disk::OpenFiles, upstream::ConnectionCache};
use crate::{
    config::{self, Bounded},
    proxy::{
        LiveListener, WorkerDrain, accept::Rejection, dns::stream::StreamForwarders,
        idle::IdleConnections,
    },
    session::Connection,
    wire::proxy_protocol::AddressPair,
};

/// What all HTTP connections of one worker share.
pub struct WorkerState {
    pub upstream_connections: Rc<ConnectionCache>,
    pub idle_clients: IdleConnections,
    pub open_files: Rc<OpenFiles>,
    pub mirrored_requests: BackgroundTasks,
    /// The responses that are fetched for a cache, and for no client.
    pub cache_fetches: BackgroundTasks,
    /// For DNS over HTTPS.
    pub dns_forwarders: Rc<StreamForwarders>,
    pub drain: Rc<WorkerDrain>,
}

pub struct Client {
    pub connection: Connection,
    pub listener: Rc<LiveListener>,
    pub worker: Rc<WorkerState>,
    /// Set if every request is to be answered with an error.
    pub rejection: Option<Rejection>,
    /// How many requests the client has begun.
    pub requests: Cell<u32>,
    /// The upstream connections that serve this client alone. They are closed when it leaves.
    pub private_upstream_connections: OnceCell<Rc<ConnectionCache>>,
    /// Whether a trusted PROXY header has given another local address than the socket's.
    has_proxied_local_address: bool,
    pub began: Instant,
}

impl WorkerState {
    pub fn new(drain: Rc<WorkerDrain>, dns_forwarders: Rc<StreamForwarders>) -> Rc<Self> {
        Rc::new(Self {
            upstream_connections: Rc::default(),
            idle_clients: IdleConnections::default(),
            open_files: Rc::default(),
            mirrored_requests: BackgroundTasks::default(),
            cache_fetches: BackgroundTasks::default(),
            dns_forwarders,
            drain,
        })
    }
}

impl Client {
    pub fn new(
        connection: Connection,
        addresses: AddressPair,
        rejection: Option<Rejection>,
        listener: Rc<LiveListener>,
        worker: Rc<WorkerState>,
    ) -> Self {
        Self {
            began: Instant::now(),
            has_proxied_local_address: addresses.listener != connection.local,
            connection,
            listener,
            worker,
            rejection,
            requests: Cell::new(0),
            private_upstream_connections: OnceCell::new(),
        }
    }

    /// Returns the addresses for a PROXY header to an upstream.
    pub fn addresses(&self) -> AddressPair {
        let listener = match &self.connection.proxy_header {
            Some(header) if self.has_proxied_local_address => header.addresses.listener,
            _ => self.connection.local,
        };
        AddressPair { client: self.connection.client, listener }
    }

    /// Returns whether the connection is to take no request after those that it has begun.
    pub fn should_close(&self, config: &config::Listener) -> bool {
        let max_requests = if config.keep_alive_timeout.is_some_and(|timeout| timeout.0.is_zero()) {
            Some(1)
        } else {
            config.max_requests.map(Bounded::get)
        };
        max_requests.is_some_and(|max| self.requests.get() >= max)
            || config.max_connection_age.is_some_and(|age| self.began.elapsed() >= age.get())
            || self.listener.closing_since().is_some()
    }

    /// Returns how long the connection may be without a request.
    pub fn idle_timeout(&self, config: &config::Listener) -> Duration {
        if self.requests.get() == 0 { config.idle_timeout() } else { config.keep_alive_timeout() }
    }
}

/// How long input is read and discarded before a connection or a stream is closed. A client needs
/// about one round trip to see the response and stop sending.
pub const LINGER: Duration = Duration::from_secs(2);
