//! Limits on connections, and who is served.

use std::{io::BufReader, net::TcpStream};

use crate::kit::*;

const LIMITS: &str = "max_connections = 6\nmax_connections_per_client = 4\n";

#[test]
fn tcp_connections_over_either_limit_are_closed_on_any_worker_and_through_a_reload() {
    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let config = listener("tcp", front, &[upstream.address]) + LIMITS;
    let balancer = Balancer::start(&config);
    let served = |source| -> Vec<TcpStream> {
        let streams = (0..10).map(|_| connect_from([127, 0, 0, source], front));
        streams.filter(|stream| read_line(stream) == "a").collect()
    };
    let first = served(2);
    balancer.reload(&(config + "idle_timeout = '2h'"));
    let (again, second) = (served(2), served(3));
    assert_eq!(
        (first.len(), again.len(), second.len(), balancer.drops("connection_limit")),
        (4, 0, 2, 24)
    );
    drop(first);
    until("their places are free", || balancer.metric("evenkeel_listener_open_connections") == 2);
    assert_eq!(served(2).len(), 4);
}

#[test]
fn an_http_client_over_a_limit_is_told_which_and_takes_no_ones_place() {
    let (upstream, front) = (HttpUpstream::named("a"), free_address());
    let balancer = Balancer::start(&(listener("http", front, &[upstream.address]) + LIMITS));
    let mut clients = [2, 2, 2, 2, 2, 3, 3, 3].map(|source| {
        let mut client = HttpClient(BufReader::new(connect_from([127, 0, 0, source], front)));
        (client.get("/").status(), client)
    });
    assert_eq!(clients.each_ref().map(|client| client.0), [200, 200, 200, 200, 429, 200, 200, 503]);
    assert_eq!(clients[7].1.rest().unwrap(), "");
    http2::run(async {
        assert_eq!(http2::Client::connect(front).await.get("/").await.head.status, 503)
    });
    assert_eq!((upstream.requests(), balancer.drops("connection_limit")), (6, 3));
}

#[test]
fn an_http_client_that_is_barred_gets_403_from_its_next_request_on() {
    let (upstream, front) = (HttpUpstream::named("a"), free_address());
    let config = listener("http", front, &[upstream.address]) + "allow = ['127.0.0.0/30']\n";
    let balancer = Balancer::start(&config);
    let mut clients = [1, 2, 9]
        .map(|source| HttpClient(BufReader::new(connect_from([127, 0, 0, source], front))));
    assert_eq!(clients.each_mut().map(|client| client.get("/").status()), [200, 200, 403]);
    balancer.reload(&(config + "deny = ['127.0.0.2']"));
    assert_eq!([0, 1].map(|index| clients[index].get("/").status()), [200, 403]);
}

#[test]
fn http_clients_that_are_barred_take_no_ones_place() {
    let (upstream, front) = (HttpUpstream::named("a"), free_address());
    let keys = "deny = ['127.0.0.9']\nmax_connections = 1";
    let balancer = Launch { workers: 1, ..Launch::new() }
        .start(&(listener("http", front, &[upstream.address]) + keys));
    let mut barred =
        [(); 3].map(|()| HttpClient(BufReader::new(connect_from([127, 0, 0, 9], front))));
    until("all have been judged", || balancer.drops("denied") == 3);
    assert_eq!(get(front, "/").status(), 200);
    assert_eq!((barred[0].get("/").status(), barred[0].rest().unwrap()), (403, String::new()));
}
