//! Three hosts, and a balancer on the middle one.

use std::net::{IpAddr, SocketAddr};

use crate::kit::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Sockets,
    Kernel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V4,
    V6,
}

/// The hosts around the balancer's, on which a scenario runs.
pub struct Rig {
    pub path: Path,
    pub version: Version,
    pub clients: Host,
    pub upstreams: Host,
}

/// The port of every listener. The balancer may not bind a lower one.
pub const PORT: u16 = 5300;

/// Runs `scenario` on each path, over IPv4 and over IPv6.
pub fn on_both_paths(scenario: fn(&Rig)) {
    on_path(Path::Sockets, scenario);
    on_path(Path::Kernel, scenario);
}

pub fn on_path(path: Path, scenario: fn(&Rig)) {
    for version in [Version::V4, Version::V6] {
        Rig::run(path, version, scenario);
    }
}

impl Rig {
    pub fn run(path: Path, version: Version, scenario: fn(&Self)) {
        eprintln!("path {path:?}, {version:?}");
        Host::new().run(|| {
            let clients = Host::linked("clients", "10.1.0.", "fd00:1::");
            let upstreams = Host::linked("upstreams", "10.2.0.", "fd00:2::");
            let script = "for n in $(seq 3 40); do echo address add 10.1.0.$n/24 dev eth0; \
                          echo address add fd00:1::$n/64 dev eth0 nodad; done | ip -batch -";
            clients.run(|| shell(script));
            // A veth pair would otherwise neither compute checksums nor verify them.
            for host in [&clients, &upstreams] {
                host.run(|| shell("ethtool --offload eth0 rx off tx off"));
            }
            shell("ethtool --offload clients tx off; ethtool --offload upstreams tx off");
            scenario(&Self { path, version, clients, upstreams });
        });
    }

    /// Returns an address on the clients' network. The first is the balancer's, and 2 to 40 are the
    /// client host's.
    pub fn client_ip(&self, number: u8) -> IpAddr {
        self.ip(1, number)
    }

    pub fn listen_address(&self) -> SocketAddr {
        (self.client_ip(1), PORT).into()
    }

    /// Returns the address of the upstream with this index.
    pub fn upstream(&self, index: u16) -> SocketAddr {
        (self.ip(2, 2), 6000 + index).into()
    }

    /// Returns a new client at [`Self::client_ip`].
    pub fn client(&self, number: u8) -> UdpClient {
        self.client_to(number, self.listen_address())
    }

    /// Like [`Self::client`], for a client that sends to `destination`.
    pub fn client_to(&self, number: u8, destination: SocketAddr) -> UdpClient {
        self.clients.run(|| UdpClient::between(self.client_ip(number), destination))
    }

    /// Returns a config with one listener on all addresses, and a pool of the first `upstreams`.
    pub fn config(&self, protocol: &str, keys: &str, upstreams: u16, pool_keys: &str) -> String {
        let fast_path = match self.path {
            Path::Sockets => "",
            Path::Kernel => "fast_path.interfaces = ['clients', 'upstreams']\n",
        };
        let upstreams: Vec<_> = (0..upstreams).map(|index| self.upstream(index)).collect();
        let listener = pooled_listener(protocol, format!(":{PORT}"));
        format!("{fast_path}{listener}{keys}\n{}{pool_keys}\n", pool(&upstreams))
    }

    /// Starts a balancer on [`Self::config`], and checks that it uses the rig's path.
    pub fn start(&self, protocol: &str, keys: &str, upstreams: u16, pool_keys: &str) -> Balancer {
        let config = self.config(protocol, keys, upstreams, pool_keys);
        let balancer = with_capabilities("+bpf,+net_admin").start(&config);
        let status = &balancer.status()["listeners"][0]["fast_path"];
        assert_eq!(status["active"] == true, self.path == Path::Kernel, "{status}");
        balancer
    }

    /// Calls `exchange`, which sends one request and receives its reply, until both take the rig's
    /// path. Returns the number of calls.
    #[track_caller]
    pub fn warm_up(&self, balancer: &Balancer, mut exchange: impl FnMut()) -> u64 {
        let mut calls = 0;
        until("the traffic takes its path", || {
            let before = fast_path_datagrams(balancer);
            exchange();
            calls += 1;
            self.path == Path::Sockets || fast_path_datagrams(balancer) == before + 2
        });
        calls
    }

    /// Waits until a load that is running takes the rig's path.
    #[track_caller]
    pub fn await_path(&self, balancer: &Balancer) {
        let before = fast_path_datagrams(balancer);
        until("the load takes its path", || {
            self.path == Path::Sockets || fast_path_datagrams(balancer) > before
        });
    }

    /// Calls `traffic`, and asserts that the kernel forwarded some of it only if that is the path.
    #[track_caller]
    pub fn assert_uses_path<T>(&self, balancer: &Balancer, traffic: impl FnOnce() -> T) -> T {
        let before = fast_path_datagrams(balancer);
        let result = traffic();
        assert_eq!(fast_path_datagrams(balancer) > before, self.path == Path::Kernel);
        result
    }

    fn ip(&self, network: u8, number: u8) -> IpAddr {
        let text = match self.version {
            Version::V4 => format!("10.{network}.0.{number}"),
            Version::V6 => format!("fd00:{network}::{number}"),
        };
        text.parse().unwrap()
    }
}

/// Returns a launch with no capabilities but these.
pub fn with_capabilities(list: &str) -> Launch {
    Launch::by_shell(&format!("exec setpriv --inh-caps=-all --bounding-set=-all,{list}"), "")
}

/// Returns how many datagrams the fast path has forwarded.
pub fn fast_path_datagrams(balancer: &Balancer) -> u64 {
    balancer.status()["listeners"][0]["fast_path"]["datagrams"].as_u64().unwrap_or(0)
}

/// The keys of a pool whose upstreams get no health checks.
pub const NO_CHECKS: &str = "health.check = 'none'";
