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

#[cfg(test)]
mod tests {
    use std::{num::NonZeroUsize, time::Duration};

    use super::*;
    use crate::{
        config::{self, ListenSet},
        tls::Credentials,
        upstream::{Fallback, HashKey, PoolContext, Resolver, SessionTables},
    };

    /// The connections to one upstream. None has a socket, and only the test moves the clock.
    struct Connections {
        all: ConnectionPool,
        pool: Arc<Pool>,
        now: Instant,
    }

    impl Connections {
        fn new() -> Self {
            let text = "[[listener]]\nprotocol = 'dns'\nlisten = '127.0.0.1:1'\npool = 'p'\n\
                        [pool.p]\nupstreams = ['127.0.0.1:2']";
            let config = config::toml::parse("test", text, config::UsedBy::Binary, &|_| None);
            let config = config.unwrap();
            let (name, (pool, protocol)) = config.all_pools().pop_first().unwrap();
            let context = PoolContext {
                resolver: &Resolver::default(),
                credentials: &Credentials::default(),
                session_tables: &SessionTables::default(),
                workers: NonZeroUsize::MIN,
            };
            let pool = Pool::new(&name, (&pool, protocol), &ListenSet::default(), None, context);
            Self { all: ConnectionPool::default(), pool: Arc::new(pool), now: Instant::now() }
        }

        fn pick(&mut self, sharing: Sharing) -> Option<PickedConnection> {
            let member = self.pool.pick_member(HashKey::default(), Fallback::AvoidDown, |_| false);
            self.all.pick((&self.pool, member.ok().unwrap()), None, 53, sharing, self.now)
        }

        /// Sends a query of `length` bytes, and returns its connection and its ID.
        fn send(&mut self, length: usize) -> Option<(Rc<UpstreamConnection>, u16)> {
            let (PickedConnection::Existing(connection) | PickedConnection::New(connection, _)) =
                self.pick(Sharing::Shared)?;
            let id = connection.draw_id().unwrap();
            connection.send(id, &vec![0; length], self.now);
            Some((connection, id))
        }

        /// Sends queries of `length` bytes until one is refused, and returns how many were sent.
        fn fill(&mut self, length: usize) -> usize {
            (0..100_000).map_while(|_| self.send(length)).count()
        }

        fn loads(&self) -> Vec<usize> {
            let connections = self.all.connections.values().flatten();
            connections.map(|connection| connection.queries_in_flight()).collect()
        }
    }

    #[test]
    fn another_connection_opens_at_256_queries_until_8_share_the_load() {
        let mut connections = Connections::new();
        let mut loads_after = |count| {
            for _ in 0..count {
                connections.send(12).unwrap();
            }
            connections.loads()
        };
        assert_eq!(loads_after(256), [256]);
        assert_eq!(loads_after(1), [256, 1]);
        assert_eq!(loads_after(8 * 300 - 257), [300; 8]);
    }

    #[test]
    fn another_connection_opens_after_50_ms_without_a_reply() {
        let mut connections = Connections::new();
        for pause in [0, 49, 1] {
            connections.now += Duration::from_millis(pause);
            connections.send(12).unwrap();
        }
        assert_eq!(connections.loads(), [2, 1]);
    }

    #[test]
    fn a_shared_connection_takes_no_more_than_4096_queries_or_256_kib_of_unsent_ones() {
        assert_eq!(Connections::new().fill(12), 8 * 4096);
        // With its length prefix, each of these takes 4 KiB.
        assert_eq!(Connections::new().fill(4094), 8 * 64);
    }

    #[test]
    fn after_10_s_without_a_reply_a_connection_takes_no_query_and_closes_once_its_queries_time_out()
    {
        let mut connections = Connections::new();
        let timeout = Duration::from_secs(30);
        let began = connections.now;
        let (silent, _) = connections.send(12).unwrap();
        assert!(!silent.is_retired(began + Duration::from_millis(9999)));

        connections.now += Duration::from_secs(10);
        connections.send(12).unwrap();
        assert_eq!(connections.loads(), [1]);
        assert_eq!(silent.handle_time(connections.now, timeout), Some(began + timeout));
        assert_eq!(silent.handle_time(began + timeout, timeout), None);
    }

    #[test]
    fn a_connection_closes_10_s_after_its_last_reply() {
        let mut connections = Connections::new();
        let timeout = Duration::from_secs(30);
        let (connection, id) = connections.send(12).unwrap();
        let replied = connections.now + Duration::from_secs(1);
        assert!(connection.handle_reply(id, replied));
        let closing = replied + Duration::from_secs(10);
        assert_eq!(connection.handle_time(replied, timeout), Some(closing));
        assert_eq!(connection.handle_time(closing, timeout), None);
    }

    #[test]
    fn a_query_uses_a_shared_connection_while_64_others_have_one_of_their_own() {
        let mut connections = Connections::new();
        let alone: Vec<_> = (0..64)
            .map(|_| match connections.pick(Sharing::SingleQuery) {
                Some(PickedConnection::New(connection, None)) => connection,
                _ => panic!("the connection is shared"),
            })
            .collect();
        let next = connections.pick(Sharing::SingleQuery);
        assert!(matches!(next, Some(PickedConnection::New(_, Some(_)))));
        assert!(connections.all.open_like(&alone[0], connections.now).is_none());

        connections.all.remove(None, &alone[0]);
        let next = connections.pick(Sharing::SingleQuery);
        assert!(matches!(next, Some(PickedConnection::New(_, None))));
    }
}
