//! One worker's connections to the upstreams of a dns listener, and the choice among them.

use std::{rc::Rc, sync::Arc, time::Instant};

use foldhash::HashMap;

use super::{
    client::StreamClient,
    connection::{DialTarget, Sharing, UpstreamConnection},
};
use crate::{
    net::datagram::SocketToken,
    upstream::{Member, Pool, Upstream},
};

#[derive(Default)]
pub struct ConnectionPool {
    /// The connections that take queries, oldest first.
    connections: HashMap<ConnectionKey, Vec<Rc<UpstreamConnection>>>,
    /// The number of connections that carry a single query.
    single_queries: usize,
    opened: u64,
}

/// Queries with the same key can share a connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionKey {
    fingerprint: u128,
    port: Option<u16>,
    /// The client's `Rc` pointer, if the upstream is told who the client is.
    client: Option<usize>,
}

pub enum PickedConnection {
    Existing(Rc<UpstreamConnection>),
    /// The caller has to start this connection's task, which must end with
    /// [`ConnectionPool::remove`]. A connection for a single query has no key.
    New(Rc<UpstreamConnection>, Option<ConnectionKey>),
}

impl ConnectionPool {
    /// Picks the connection to `member` for a query to `local_port`. `client` is `None` for a UDP
    /// client. Returns `None` if every connection is full.
    pub fn pick(
        &mut self,
        (pool, member): (&Arc<Pool>, &Member),
        client: Option<&Rc<StreamClient>>,
        local_port: u16,
        sharing: Sharing,
        now: Instant,
    ) -> Option<PickedConnection> {
        let owner = client.filter(|_| pool.dialler.proxy_protocol.is_some());
        let port = pool.port_for(local_port);
        let dial_target = || DialTarget {
            address: member.upstream.address.at_port(port),
            host: member.host.clone(),
            client: owner.map(|owner| owner.addresses),
        };
        if sharing == Sharing::SingleQuery
            && let Some(alone) =
                self.open_for_single_query(pool, &member.upstream, dial_target(), now)
        {
            return Some(alone);
        }
        let client = owner.map(|owner| Rc::as_ptr(owner).addr());
        let key = ConnectionKey { fingerprint: member.fingerprint, port, client };
        let connections = self.connections.entry(key).or_default();
        connections.retain(|connection| !connection.is_retired(now));

        // The oldest connections are preferred, so that the others fall idle after a burst.
        let usable = connections.iter().filter(|connection| connection.has_room());
        let mut chosen = usable.clone().find(|connection| !connection.is_busy(now));
        let max_connections = if owner.is_some() { 1 } else { MAX_SHARED };
        if chosen.is_none() && connections.len() >= max_connections {
            chosen = Some(usable.min_by_key(|connection| connection.queries_in_flight())?);
        }
        if let Some(connection) = chosen {
            if !Arc::ptr_eq(&connection.pool.borrow(), pool) {
                connection.pool.replace(pool.clone());
            }
            return Some(PickedConnection::Existing(connection.clone()));
        }

        let connection = self.open(pool, &member.upstream, dial_target(), Sharing::Shared, now);
        if let Some(owner) = owner {
            owner.add_private_connection(&connection);
        }
        self.connections.entry(key).or_default().push(connection.clone());
        Some(PickedConnection::New(connection, Some(key)))
    }

    /// Returns a new connection for a single query to the same upstream as `like`, unless there are
    /// too many of those.
    pub fn open_like(
        &mut self,
        like: &UpstreamConnection,
        now: Instant,
    ) -> Option<PickedConnection> {
        self.open_for_single_query(
            &like.pool.borrow(),
            &like.upstream,
            like.dial_target.clone(),
            now,
        )
    }

    pub fn remove(&mut self, key: Option<ConnectionKey>, connection: &Rc<UpstreamConnection>) {
        let Some(key) = key else {
            self.single_queries -= 1;
            return;
        };
        let Some(connections) = self.connections.get_mut(&key) else { return };
        connections.retain(|other| !Rc::ptr_eq(other, connection));
        if connections.is_empty() {
            self.connections.remove(&key);
        }
    }

    fn open_for_single_query(
        &mut self,
        pool: &Arc<Pool>,
        upstream: &Arc<Upstream>,
        dial_target: DialTarget,
        now: Instant,
    ) -> Option<PickedConnection> {
        if self.single_queries >= MAX_SINGLE_QUERIES {
            return None;
        }
        self.single_queries += 1;
        let connection = self.open(pool, upstream, dial_target, Sharing::SingleQuery, now);
        Some(PickedConnection::New(connection, None))
    }

    fn open(
        &mut self,
        pool: &Arc<Pool>,
        upstream: &Arc<Upstream>,
        dial_target: DialTarget,
        sharing: Sharing,
        now: Instant,
    ) -> Rc<UpstreamConnection> {
        self.opened += 1;
        let token = SocketToken(self.opened);
        UpstreamConnection::new(token, pool.clone(), upstream.clone(), dial_target, sharing, now)
    }
}

/// The most connections that carry a single query, to all upstreams together. It is as many as one
/// client can have queries open.
const MAX_SINGLE_QUERIES: usize = 64;

/// The most connections that one worker uses for one upstream. By default, Unbound accepts ten
/// for each of its threads.
const MAX_SHARED: usize = 8;
