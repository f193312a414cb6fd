//! One worker's connections to the upstreams of a dns listener, and the choice among them.

use std::{rc::Rc, sync::Arc, time::Instant};

use foldhash::HashMap;

use super::{client::StreamClient, connection::UpstreamConnection};
use crate::{
    net::datagram::SocketToken,
    upstream::{Member, Pool},
};

#[derive(Default)]
pub struct ConnectionPool {
    /// The connections that take queries, oldest first.
    connections: HashMap<ConnectionKey, Vec<Rc<UpstreamConnection>>>,
    opened: u64,
}

/// Queries with the same key can share a connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ConnectionKey {
    fingerprint: u128,
    port: Option<u16>,
    /// The address of the client's state, if the upstream is told who the client is.
    client: Option<usize>,
}

pub enum Choice {
    Existing(Rc<UpstreamConnection>),
    /// The caller has to start this connection's task, which must end with [`ConnectionPool::remove`].
    New(Rc<UpstreamConnection>, ConnectionKey),
}

impl ConnectionPool {
    /// Chooses the connection to `member` for a query to `local_port`. `client` is `None` for a UDP
    /// client. Returns `None` if every connection is full.
    pub fn choose(
        &mut self,
        (pool, member): (&Arc<Pool>, &Member),
        client: Option<&Rc<StreamClient>>,
        local_port: u16,
        now: Instant,
    ) -> Option<Choice> {
        let owner = client.filter(|_| pool.dialler.proxy_protocol.is_some());
        let port = pool.port_for(local_port);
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
            return Some(Choice::Existing(connection.clone()));
        }

        self.opened += 1;
        let addresses = owner.map(|owner| owner.addresses);
        let connection =
            UpstreamConnection::new(SocketToken(self.opened), (pool, member), port, addresses, now);
        if let Some(owner) = owner {
            owner.add_private_connection(&connection);
        }
        connections.push(connection.clone());
        Some(Choice::New(connection, key))
    }

    pub fn remove(&mut self, key: ConnectionKey, connection: &Rc<UpstreamConnection>) {
        let Some(connections) = self.connections.get_mut(&key) else { return };
        connections.retain(|other| !Rc::ptr_eq(other, connection));
        if connections.is_empty() {
            self.connections.remove(&key);
        }
    }
}

/// The most connections that one worker uses for one upstream. By default, Unbound accepts ten
/// for each of its threads.
const MAX_SHARED: usize = 8;
