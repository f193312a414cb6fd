//! The client and the listener of a query, on any transport.

use std::{
    borrow::Cow,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Instant,
};

use crate::{
    config::{HashOn, RecordType, ResponseCode},
    proxy::{WorkerListener, datagram},
    router::{DnsAction, DnsRoute},
    session::{Connection, ErrorEntry, Session, SessionOutcome},
    upstream::{HashKey, Pool},
    wire::dns::Message,
};

#[derive(Clone, Copy)]
pub struct QueryContext<'a> {
    pub listener: &'a WorkerListener,
    pub source: QuerySource<'a>,
    pub now: Instant,
}

/// Where a query has come from.
#[derive(Clone, Copy)]
pub enum QuerySource<'a> {
    /// A UDP client, with the address of the listening socket.
    Datagram(&'a datagram::Client, SocketAddr),
    /// A connection over TCP, TLS or HTTPS.
    Stream(&'a Connection),
}

impl<'a> QueryContext<'a> {
    pub fn client(self) -> SocketAddr {
        match self.source {
            QuerySource::Datagram(client, _) => client.address(),
            QuerySource::Stream(connection) => connection.client,
        }
    }

    pub fn client_ip(self) -> IpAddr {
        self.client().ip()
    }

    pub fn is_stream(self) -> bool {
        matches!(self.source, QuerySource::Stream(_))
    }

    /// Returns the size of the largest answer to `query` that can reach the client.
    pub fn max_answer(self, query: Message<'_>) -> usize {
        if self.is_stream() { u16::MAX.into() } else { query.max_udp_answer() }
    }

    /// Returns the pool that the current config has for `query`.
    pub fn pool_for(self, query: &[u8]) -> Option<&'a Arc<Pool>> {
        match &self.route(Message::parse(query)?).action {
            DnsAction::Forward(index) => Some(&self.listener.router.pools[*index]),
            DnsAction::Answer(_) | DnsAction::None => None,
        }
    }

    /// Returns the key by which `pool` balances `query`.
    pub fn hash_key(self, pool: &Pool, query: &[u8]) -> HashKey {
        pool.hash_key(self.client(), |hash_on| {
            let query = Message::parse(query)?;
            let key = match hash_on {
                HashOn::Template(key) => self.session(query, self.now, None).evaluate(key).bytes,
                _ => query.name()?.to_ascii_lowercase(),
            };
            Some(Cow::Owned(key))
        })
    }

    /// Returns a session for `query` that is not reported.
    pub fn session(self, query: Message<'_>, began: Instant, code: Option<u8>) -> Session {
        let connection = match self.source {
            QuerySource::Datagram(client, bound) => client.connection(bound),
            QuerySource::Stream(connection) => connection.clone(),
        };
        let question = query.name_as_text().zip(query.record_type().map(RecordType));
        let outcome = SessionOutcome::Dns(question, code.map(ResponseCode));
        let mut session = self.listener.session(connection, began, outcome);
        session.route = self.route(query).id.unreported();
        session
    }

    pub fn route(self, query: Message<'_>) -> &'a DnsRoute {
        self.listener.router.dns.find(query, self.client_ip())
    }

    #[cold]
    pub fn log_error(self, query: &[u8], entry: ErrorEntry<'_>) {
        if let Some(query) = Message::parse(query) {
            self.session(query, self.now, None).log_error(entry);
        }
    }
}
