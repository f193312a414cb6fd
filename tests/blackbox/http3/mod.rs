//! HTTP/3 from clients. The client is the h3 crate, which shares no HTTP/3 code with evenkeel.

pub mod client;
mod handshakes;
mod lifecycle;
mod limits;
mod nginx;
mod qpack;
mod requests;

use std::{net::SocketAddr, time::Duration};

use self::client::{Client, Connector};
use crate::kit::*;

/// A balancer with one listener that has HTTP/3.
struct Edge {
    balancer: Balancer,
    front: SocketAddr,
    authority: tls::Authority,
}

impl Edge {
    /// `keys` are those of the listener, besides its address, its pool and its certificate.
    fn start(upstream: SocketAddr, keys: &str) -> Self {
        Self::with_workers(2, upstream, keys)
    }

    fn with_workers(workers: usize, upstream: SocketAddr, keys: &str) -> Self {
        let authority = tls::Authority::new();
        let front = free_address();
        let launch = Launch { workers, ..authority.launch() };
        Self { balancer: launch.start(&config(front, upstream, keys)), front, authority }
    }

    /// Like [`Self::start`], for an upstream that speaks HTTP/2.
    fn before_http2(upstream: SocketAddr, keys: &str) -> Self {
        let authority = tls::Authority::new();
        let front = free_address();
        let pool = pool(&[upstream]) + "protocol = 'http2'\nhealth.check = 'none'";
        let config = pool + &pooled_listener("http", front) + tls::KEYS + keys;
        Self { balancer: authority.launch().start(&config), front, authority }
    }

    fn connector(&self) -> Connector {
        Connector::new(self.authority.client())
    }

    async fn connect(&self) -> Client {
        self.connector().connect(self.front).await.unwrap()
    }

    fn open_connections(&self) -> u64 {
        self.balancer.metric("evenkeel_listener_open_connections")
    }
}

fn config(front: SocketAddr, upstream: SocketAddr, keys: &str) -> String {
    pool(&[upstream]) + &pooled_listener("http", front) + tls::KEYS + keys
}

/// Like [`until`], but the clients on this thread keep running.
async fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    let waited = tokio::time::timeout(PATIENCE, wait).await;
    assert!(waited.is_ok(), "gave up waiting until {what}");
}
