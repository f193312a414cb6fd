//! The inner loops that `benches/parts.rs` times. Each function does the setup, and returns a
//! closure that runs one iteration.

#![allow(
    clippy::unwrap_used,
    clippy::missing_panics_doc,
    reason = "a benchmark with a broken setup should panic"
)]

use std::{
    hint::black_box,
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroUsize,
    time::Instant,
};

use crate::{
    config::{self, Config, ListenSet, UsedBy},
    net::datagram::SocketToken,
    proxy::datagram::{
        flow_table::FlowTable,
        pending::{PendingRequests, ReplyKey},
    },
    router::{RouteKey, RouteTable, RouteTarget},
    tls::Credentials,
    upstream::{Fallback, Pool, PoolContext, Resolver, SessionTables},
};

/// Picks one of `size` upstreams for a new client.
pub fn pick(balance: &str, size: u32) -> impl FnMut() + use<> {
    let upstreams: Vec<_> = (0..size).map(|number| address(number).to_string()).collect();
    let config =
        http(&format!("pool = 'p'\n[pool.p]\nbalance = '{balance}'\nupstreams = {upstreams:?}"));
    let (name, (pool, protocol)) = config.all_pools().pop_first().unwrap();
    let pool_context = PoolContext {
        resolver: &Resolver::default(),
        credentials: &Credentials::default(),
        session_tables: &SessionTables::default(),
        workers: NonZeroUsize::MIN,
    };
    let pool = Pool::new(&name, (&pool, protocol), &ListenSet::default(), None, pool_context);
    let mut clients = (0..65_536).cycle().map(address);
    move || {
        let hash_key = pool.hash_key(clients.next().unwrap(), |_| None);
        black_box(pool.pick_address(hash_key, Fallback::AllowDown, &[]).unwrap());
    }
}

/// Finds a route by host and path, among `size` routes spread over ten hosts.
pub fn route(size: u32) -> impl FnMut() + use<> {
    struct Leaf;

    impl RouteTarget for Leaf {
        fn nested_routes(&self) -> Option<&RouteTable<Self>> {
            None
        }
    }

    let hosts_and_paths: Vec<_> =
        (0..size).map(|n| (format!("h{}.test", n % 10), format!("/api/{n}"))).collect();
    let table = |(host, path): &(String, String)| {
        format!("[[listener.route]]\nhost = '{host}'\npath = '{path}'\nrespond = 204\n")
    };
    let config = http(&hosts_and_paths.iter().map(table).collect::<String>());
    let routes = RouteTable::new(config.listeners[0].routes.iter().map(|route| (route, Leaf)));
    let requests: Vec<_> =
        hosts_and_paths.into_iter().map(|(host, path)| (host, path + "/item/7")).collect();
    let mut indices = (0..requests.len()).cycle();
    move || {
        let (host, path) = &requests[indices.next().unwrap()];
        let route_key =
            RouteKey { host: host.as_bytes(), path: path.as_bytes(), ..RouteKey::default() };
        black_box(routes.find(route_key).unwrap());
    }
}

/// Finds a client's UDP flow among `size` flows, and marks it as recently used.
pub fn known_flow(size: u32) -> impl FnMut() + use<> {
    let (mut table, now) = flows(size);
    let mut clients = (0..size).cycle().map(address);
    move || {
        let (token, ()) = table.find(&clients.next().unwrap()).unwrap();
        black_box(table.touch(token, now));
    }
}

/// Evicts the oldest of `size` UDP flows, and inserts one for a new client.
pub fn new_flow(size: u32) -> impl FnMut() + use<> {
    let (mut table, now) = flows(size);
    let mut clients = (0..2 * size).cycle().skip(table.len()).map(address);
    move || {
        table.remove_oldest().unwrap();
        black_box(table.insert(clients.next().unwrap(), (), now));
    }
}

/// Records a new DNS query, and matches a reply to the oldest of `size` pending queries.
pub fn query(size: u32) -> impl FnMut() + use<> {
    let mut table = PendingRequests::<()>::new();
    let now = Instant::now();
    let reply_key = |key: u64| ReplyKey { socket: SocketToken(0), id: key };
    let add_query = move |table: &mut PendingRequests<()>, key| {
        let id = table.insert((), 40, now);
        table.add_key(id, reply_key(key));
    };
    let size = u64::from(size);
    let mut oldest = 0;
    (0..size).for_each(|key| add_query(&mut table, key));
    move || {
        add_query(&mut table, oldest + size);
        table.remove(table.find(reply_key(oldest)).unwrap()).unwrap();
        oldest += 1;
    }
}

/// Returns a table of `size` flows, and the time at which they were inserted.
fn flows(size: u32) -> (FlowTable<SocketAddr, ()>, Instant) {
    let mut table = FlowTable::new();
    let now = Instant::now();
    for number in 0..size {
        table.insert(address(number), (), now);
    }
    (table, now)
}

/// Parses a config with one HTTP listener, followed by `keys`.
fn http(keys: &str) -> Config {
    let text = format!("[[listener]]\nprotocol = 'http'\nlisten = '127.0.0.1:1'\n{keys}");
    config::toml::parse("measure", &text, UsedBy::Binary, &|_| None).unwrap()
}

/// Returns a distinct loopback address for each number. No traffic is sent to it.
fn address(number: u32) -> SocketAddr {
    (Ipv4Addr::from_bits(0x7f01_0000 + number), 9).into()
}
