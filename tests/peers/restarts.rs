//! Kills and restarts upstreams one after another, under load.

use std::net::SocketAddr;

use rustix::process::Signal;

use crate::kit::*;

const HEALTH: &str = "health = { interval = '100ms', timeout = '20s' }";

/// Restarts each of three servers twice. Each stays down until the load has made progress, and is
/// up again before the next is killed.
fn restart_in_turn(
    protocol: &str,
    start: fn(SocketAddr) -> Server,
    load: impl FnOnce(SocketAddr) -> Vec<Load>,
) {
    let (addresses, front) = ([(); 3].map(|()| free_address()), free_address());
    let mut servers = Vec::from(addresses.map(start));
    let balancer =
        Balancer::start(&(pool(&addresses) + HEALTH + &pooled_listener(protocol, front)));
    let loads = load(front);
    for _ in 0..6 {
        let mut server = servers.remove(0);
        server.process.signal_family(Signal::KILL);
        server.process.finish();
        balancer.await_state(server.address, "down");
        for load in &loads {
            load.await_more(20);
        }
        servers.push(start(server.address));
        balancer.await_state(server.address, "up");
        for load in &loads {
            load.await_more(20);
        }
    }
    loads.into_iter().for_each(Load::finish);
    assert!(balancer.metric("evenkeel_upstream_failures_total") > 0);
}

fn web(address: SocketAddr) -> Server {
    Server::nginx_http(address, &format!("server {{ listen {address}; return 200 'served'; }}"))
}

#[test]
fn no_idempotent_request_is_lost() {
    restart_in_turn("http", web, |front| {
        let load = |request: &'static str| {
            let mut client = HttpClient::connect(front);
            Load::start(move || assert_eq!(client.request(request).text(), "served"))
        };
        [
            "GET / HTTP/1.1\r\nHost: x\r\n\r\n",
            "PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nhi",
        ]
        .repeat(4)
        .into_iter()
        .map(load)
        .collect()
    });
}

#[test]
fn no_query_is_lost() {
    restart_in_turn(
        "dns",
        |address| Server::nsd_at(address, "a"),
        |front| {
            let load = |id| {
                let (client, query) = (UdpClient::to(front), dns::query(id, "x.test", dns::A));
                Load::start(move || {
                    assert!(client.exchange(&query).windows(4).any(|bytes| bytes == [192, 0, 2, 1]))
                })
            };
            (0..8).map(load).collect()
        },
    );
}

#[test]
fn no_new_connection_is_lost() {
    // A connection dies with the server that accepted it, so the test has none open during a kill.
    let (addresses, front) = ([(); 3].map(|()| free_address()), free_address());
    let mut servers = Vec::from(addresses.map(web));
    let balancer = Balancer::start(&(pool(&addresses) + HEALTH + &pooled_listener("tcp", front)));
    let between_kills = std::sync::Arc::new(std::sync::RwLock::new(()));
    let loads = [(); 8].map(|()| {
        let between_kills = between_kills.clone();
        Load::start(move || {
            between_kills.read().map(|_held| assert_eq!(get(front, "/").text(), "served")).unwrap()
        })
    });
    for _ in 0..6 {
        let address = servers[0].address;
        between_kills.write().map(|_held| drop(servers.remove(0))).unwrap();
        balancer.await_state(address, "down");
        servers.push(web(address));
        balancer.await_state(address, "up");
    }
    loads.into_iter().for_each(Load::finish);
    assert!(balancer.metric("evenkeel_upstream_failures_total") > 0);
}
