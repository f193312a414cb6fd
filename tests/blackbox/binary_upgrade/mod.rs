//! Upgrading the binary in place with USR2.

mod changed_config;
mod failures;
mod nginx;
mod state;
mod traffic;

use std::net::SocketAddr;

use crate::kit::*;

/// An HTTP listener and a UDP listener, each with an upstream.
struct Services {
    web: SocketAddr,
    udp: SocketAddr,
    web_upstream: HttpUpstream,
    udp_upstream: UdpUpstream,
}

impl Services {
    fn new() -> Self {
        Self {
            web: free_address(),
            udp: free_address(),
            web_upstream: HttpUpstream::named("a"),
            udp_upstream: UdpUpstream::mirror(),
        }
    }

    fn config(&self) -> String {
        listener("http", self.web, &[self.web_upstream.address])
            + &listener("udp", self.udp, &[self.udp_upstream.address])
    }

    /// Starts a load that fails if a request is lost, or if a flow changes its source port.
    fn load(&self) -> Load {
        let web = self.web;
        let flows = Flows::open(self.udp, 8);
        Load::start(move || {
            assert_eq!(get(web, "/").text(), "a");
            flows.assert_unchanged();
        })
    }
}

/// Clients of a [`UdpUpstream::mirror`], each with the answer that it got first.
struct Flows(Vec<(UdpClient, String)>);

impl Flows {
    fn open(front: SocketAddr, count: usize) -> Self {
        let open = |_| {
            let client = UdpClient::to(front);
            let source = client.ask();
            (client, source)
        };
        Self((0..count).map(open).collect())
    }

    #[track_caller]
    fn assert_unchanged(&self) {
        for (client, source) in &self.0 {
            assert_eq!(client.ask(), *source);
        }
    }
}
