//! A client of DNS over TCP, TLS or HTTPS: its open queries, and the answers that it has yet to
//! get.

use std::{
    cell::{Cell, RefCell},
    rc::{Rc, Weak},
    sync::Arc,
    task::Waker,
    time::Instant,
};

use super::connection::UpstreamConnection;
use crate::{
    proxy::{
        WorkerListener,
        dns::context::{QueryContext, QuerySource},
    },
    session::{Connection, SessionOutcome},
    upstream::Pool,
    wire::{dns::frame, proxy_protocol::AddressPair},
};

pub struct StreamClient {
    connection: Connection,
    /// The addresses for a PROXY header to an upstream.
    pub addresses: AddressPair,
    /// The port of the dns listener, for `same_port`.
    pub local_port: u16,
    /// What the listener's pool resolves to for this client, if it has an `address`.
    dynamic_pool: Option<Arc<Pool>>,
    /// The answers, each with its length prefix.
    pub outgoing: RefCell<Vec<u8>>,
    open_queries: Cell<usize>,
    /// Wakes the task that sends the answers.
    waker: Waker,
    /// The upstream connections that serve this client alone. They are closed when it leaves.
    private_connections: RefCell<Vec<Weak<UpstreamConnection>>>,
}

impl StreamClient {
    /// The client's answers wake the task that calls this.
    pub async fn new(
        listener: &WorkerListener,
        connection: Connection,
        addresses: AddressPair,
        local_port: u16,
    ) -> Rc<Self> {
        Rc::new(Self {
            dynamic_pool: Box::pin(resolve_dynamic_pool(listener, &connection)).await,
            waker: std::future::poll_fn(|cx| cx.waker().clone().into()).await,
            connection,
            addresses,
            local_port,
            outgoing: RefCell::default(),
            open_queries: Cell::new(0),
            private_connections: RefCell::default(),
        })
    }

    pub fn context<'a>(&'a self, listener: &'a WorkerListener, now: Instant) -> QueryContext<'a> {
        QueryContext { listener, source: QuerySource::Stream(&self.connection), now }
    }

    /// Returns the upstreams that `pool` has for this client.
    pub fn resolved<'a>(&'a self, pool: &'a Arc<Pool>) -> &'a Arc<Pool> {
        match &self.dynamic_pool {
            Some(resolved) if pool.config.address.is_some() => resolved,
            _ => pool,
        }
    }

    pub fn open_queries(&self) -> usize {
        self.open_queries.get()
    }

    /// Counts a query as open until [`Self::finish_query`] is called for it.
    pub fn begin_query(&self) {
        self.open_queries.update(|open| open + 1);
    }

    pub fn finish_query(&self, answer: &[u8]) {
        self.open_queries.update(|open| open - 1);
        self.send(answer);
        self.waker.wake_by_ref();
    }

    /// Queues a message. Only the client's own task may call this, since it wakes nothing.
    pub fn send(&self, message: &[u8]) {
        frame::write(message, &mut self.outgoing.borrow_mut());
    }

    /// Returns whether the client keeps up with its answers.
    pub fn has_room_for_answers(&self) -> bool {
        self.outgoing.borrow().len() < MAX_UNSENT
    }

    pub fn add_private_connection(&self, connection: &Rc<UpstreamConnection>) {
        let mut connections = self.private_connections.borrow_mut();
        connections.retain(|connection| connection.strong_count() > 0);
        connections.push(Rc::downgrade(connection));
    }
}

impl Drop for StreamClient {
    fn drop(&mut self) {
        for connection in self.private_connections.take().iter().filter_map(Weak::upgrade) {
            connection.close();
        }
    }
}

async fn resolve_dynamic_pool(
    listener: &WorkerListener,
    connection: &Connection,
) -> Option<Arc<Pool>> {
    let pool = &listener.pool;
    let template = pool.config.address.as_ref()?;
    let mut session = listener.session(connection.clone(), Instant::now(), SessionOutcome::Proxied);
    session.disable_reporting();
    let address = session.evaluate(template).bytes;
    let timeout = listener.config.connect_timeout(&listener.config.rules);
    let resolved = pool.resolve_dynamic(&address, connection.local, timeout).await;
    resolved
        .map_err(|error| {
            listener.drop_unreachable(Some(connection.client.ip()), pool, &error.into())
        })
        .ok()
}

/// While more bytes of answers than this are waiting, no further query is read from the client.
const MAX_UNSENT: usize = 16 << 10;
