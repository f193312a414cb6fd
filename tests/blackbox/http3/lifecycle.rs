//! Connections across reloads, changes of the client's address, shutdowns and upgrades.

use std::{
    fs,
    net::{SocketAddr, UdpSocket},
    sync::atomic::Ordering::SeqCst,
};

use bytes::Bytes;
use rustix::process::Signal;

use super::{
    Edge,
    client::{Client, Connector, NO_ERROR, Stream, close_code, reply, request},
    config, eventually,
    requests::mirrored,
};
use crate::kit::{http2::run, *};

/// A request to an [`HttpUpstream::mirror`] that is in flight until [`Self::finish`].
pub struct Upload {
    pub client: Client,
    stream: Stream,
}

impl Upload {
    pub async fn begin(connector: &Connector, front: SocketAddr) -> Self {
        let client = connector.connect(front).await.unwrap();
        let asked = request("POST", "/").header("expect", "100-continue");
        let mut stream = client.open(asked).await.unwrap();
        assert_eq!(stream.recv_response().await.unwrap().status(), 100);
        Self { client, stream }
    }

    pub async fn finish(mut self) -> Client {
        self.stream.send_data(Bytes::from(noise(300_000))).await.unwrap();
        self.stream.finish().await.unwrap();
        assert!(mirrored(reply(self.stream).await.unwrap()).body == noise(300_000));
        self.client
    }
}

#[test]
fn a_connection_survives_a_reload_and_its_next_request_uses_the_new_config() {
    let old = HttpUpstream::mirror();
    let new = HttpUpstream::named("new");
    let edge = Edge::start(old.address, "http3 = true");
    run(async {
        let upload = Upload::begin(&edge.connector(), edge.front).await;
        edge.balancer.reload(&config(edge.front, new.address, "http3 = true"));
        assert_eq!(upload.client.get("/").await.text(), "new");
        upload.finish().await;
    });
}

#[test]
fn a_connection_follows_its_client_to_other_addresses_whichever_worker_receives_them() {
    let upstream = HttpUpstream::mirror();
    let edge = Edge::with_workers(4, upstream.address, "http3 = true");
    run(async {
        let upload = Upload::begin(&edge.connector(), edge.front).await;
        for host in 2..14 {
            upload.client.move_to([127, 0, 0, host]);
            let seen = mirrored(upload.client.get("/").await);
            assert_eq!(seen.header("x-forwarded-for"), Some("127.0.0.1"));
        }
        upload.finish().await;
    });
    assert_eq!(edge.balancer.metric("evenkeel_listener_http3_connections_total"), 1);
}

#[test]
fn a_wildcard_socket_answers_from_the_address_that_the_client_has_used() {
    let authority = tls::Authority::new();
    let port = free_port();
    let config = format!(
        "[[listener]]\nprotocol = 'http'\nlisten = ':{port}'\nrespond.body = '$listener_ip $client_ip'\nhttp3 = true\n{}",
        tls::KEYS
    );
    let _balancer = Launch { workers: 4, ..authority.launch() }.start(&config);
    run(async {
        // The client ignores packets from any other address than its server's.
        let connector = Connector::new(authority.client());
        let client = connector.connect(([127, 0, 0, 5], port).into()).await.unwrap();
        for _ in 0..4 {
            assert_eq!(client.get("/").await.text(), "127.0.0.5 127.0.0.1");
            client.move_to([127, 0, 0, 1]);
        }
    });
}

#[test]
fn turning_http3_off_lets_requests_finish_and_then_frees_the_port() {
    let upstream = HttpUpstream::mirror();
    let edge = Edge::with_workers(4, upstream.address, "http3 = true");
    run(async {
        let upload = Upload::begin(&edge.connector(), edge.front).await;
        edge.balancer.reload(&config(edge.front, upstream.address, ""));
        assert!(edge.connector().connect(edge.front).await.is_err());
        upload.client.move_to([127, 0, 0, 2]);
        assert_eq!(close_code(&upload.finish().await.quic).await, NO_ERROR);
    });
    until("the port is free", || UdpSocket::bind(edge.front).is_ok());
}

#[test]
fn a_request_finishes_when_a_reload_narrows_its_listeners_address_or_widens_it() {
    let upstream = HttpUpstream::mirror();
    let edge = Edge::start(upstream.address, "http3 = true");
    let wildcard = SocketAddr::from(([0, 0, 0, 0], free_port()));
    let narrow = SocketAddr::from(([127, 0, 0, 1], wildcard.port()));
    edge.balancer.reload(&config(wildcard, upstream.address, "http3 = true"));
    run(async {
        for address in [narrow, wildcard] {
            let upload = Upload::begin(&edge.connector(), narrow).await;
            edge.balancer.reload(&config(address, upstream.address, "http3 = true"));
            upload.finish().await;
        }
    });
}

#[test]
fn a_port_that_is_still_draining_can_be_used_again() {
    let upstream = HttpUpstream::mirror();
    let echo = UdpUpstream::echo();
    let edge = Edge::start(upstream.address, "http3 = true");
    let with = |keys: &str| config(edge.front, upstream.address, keys);
    run(async {
        let upload = Upload::begin(&edge.connector(), edge.front).await;
        edge.balancer.reload(&with(""));
        edge.balancer.reload(&with("http3 = true"));
        assert_eq!(close_code(&upload.client.quic).await, NO_ERROR);
        for _ in 0..8 {
            assert_eq!(edge.connect().await.get("/").await.head.status, 200);
        }
        edge.balancer.reload(&(with("") + &listener("udp", edge.front, &[echo.address])));
        assert_eq!(UdpClient::to(edge.front).exchange(b"plain"), b"plain");
        edge.balancer.reload(&with("http3 = true"));
        assert_eq!(edge.connect().await.get("/").await.head.status, 200);
    });
}

#[test]
fn a_shutdown_refuses_new_connections_and_finishes_the_requests_in_flight() {
    let upstream = HttpUpstream::mirror();
    let mut edge = Edge::with_workers(4, upstream.address, "http3 = true");
    run(async {
        let upload = Upload::begin(&edge.connector(), edge.front).await;
        let idle = edge.connect().await;
        edge.balancer.process.signal(Signal::TERM);
        assert_eq!(close_code(&idle.quic).await, NO_ERROR);
        let refusal = edge.connector().connect(edge.front).await.err().unwrap();
        assert!(refusal.to_string().contains("refused"), "{refusal}");
        assert!(upload.client.open(request("GET", "/")).await.is_err());
        upload.client.move_to([127, 0, 0, 2]);
        assert_eq!(close_code(&upload.finish().await.quic).await, NO_ERROR);
    });
    assert!(edge.balancer.process.await_exit().success());
}

#[test]
fn a_client_is_told_when_the_shutdown_timeout_ends_its_connection() {
    let upstream = HttpUpstream::mirror();
    let mut edge = Edge::start(upstream.address, "http3 = true\n[shutdown]\ntimeout = '100ms'");
    run(async {
        let upload = Upload::begin(&edge.connector(), edge.front).await;
        edge.balancer.process.signal(Signal::TERM);
        assert_eq!(close_code(&upload.client.quic).await, NO_ERROR);
    });
    assert!(edge.balancer.process.await_exit().success());
}

#[test]
fn a_client_is_told_of_the_close_while_the_congestion_window_is_full() {
    let upstream = HttpUpstream::scripted(|_| response(200, vec![0; 20 << 20]));
    let mut edge = Edge::start(upstream.address, "http3 = true\n[shutdown]\ntimeout = '500ms'");
    let (relay, is_mute) = Relay::switched(edge.front, Direction::ToServer);
    run(async {
        let client = edge.connector().connect(relay.address).await.unwrap();
        let mut stream = client.ask(request("GET", "/"), b"").await;
        assert_eq!(stream.recv_response().await.unwrap().status(), 200);
        is_mute.store(true, SeqCst);
        edge.balancer.process.signal(Signal::TERM);
        assert_eq!(close_code(&client.quic).await, NO_ERROR);
    });
    assert!(edge.balancer.process.await_exit().success());
}

#[test]
fn a_client_that_has_vanished_does_not_hold_up_a_shutdown() {
    let upstream = HttpUpstream::named("a");
    let keys =
        "http3 = true\nwrite_timeout = '1h'\nidle_timeout = '1h'\n[shutdown]\ntimeout = '1h'";
    let mut edge = Edge::start(upstream.address, keys);
    let (relay, is_deaf) = Relay::switched(edge.front, Direction::ToClient);
    run(async {
        let client = edge.connector().connect(relay.address).await.unwrap();
        client.get("/").await;
        is_deaf.store(true, SeqCst);
        let _unanswered = client.ask(request("GET", "/"), b"").await;
        eventually("the request is served", || upstream.requests() == 2).await;
        edge.balancer.process.signal(Signal::TERM);
        assert!(edge.balancer.process.await_exit().success());
    });
}

#[test]
fn after_two_upgrades_each_old_process_finishes_its_requests_and_the_newest_gets_new_clients() {
    let upstream = HttpUpstream::mirror();
    let authority = tls::Authority::new();
    let front = free_address();
    let keys = "http3 = true\nresponse_headers.set.x-pid = '$pid'";
    let mut upgradable = Upgradable::start_with(&config(front, upstream.address, keys), |launch| {
        authority.issue("localhost").write(launch.directory.path(), "tls");
    });
    run(async {
        let connector = Connector::new(authority.client());
        let mut uploads = Vec::new();
        for workers in [3, 1] {
            for _ in 0..3 {
                uploads.push(Upload::begin(&connector, front).await);
            }
            let path = &upgradable.balancer.path;
            let text = fs::read_to_string(path).unwrap();
            fs::write(path, format!("workers = {workers}\n{}", text.split_once('\n').unwrap().1))
                .unwrap();
            upgradable.upgrade();
            let pid = upgradable.successors.last().unwrap().pid.to_string();
            for _ in 0..6 {
                let client = connector.connect(front).await.unwrap();
                assert_eq!(client.get("/").await.head.headers["x-pid"], pid);
            }
        }
        let mut clients = Vec::new();
        for upload in uploads {
            clients.push(upload.finish().await);
        }
        for client in clients {
            assert_eq!(close_code(&client.quic).await, NO_ERROR);
        }
    });
    upgradable.await_old_processes();
}
