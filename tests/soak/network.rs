//! The hosts of the clients and the upstreams. The balancer runs on the calling thread's host.

use std::{
    ffi::OsStr,
    fs::File,
    net::Ipv4Addr,
    os::fd::AsRawFd,
    process::{self, Command},
};

use crate::kit::*;

pub enum Network {
    Loopback,
    /// A network namespace on each side of the balancer's, joined to it by a veth pair.
    Veth(Box<Hosts>),
}

pub struct Hosts {
    clients: Host,
    upstream_namespace: File,
    _upstreams: Host,
}

impl Network {
    /// The balancer's ends of the veth pairs.
    pub const INTERFACES: [&str; 2] = ["clients", "upstreams"];

    /// Links two new hosts to that of the calling thread, which must be a [`Host`] too.
    pub fn veth() -> Self {
        let clients = Host::linked(Self::INTERFACES[0], "10.1.0.", "fd00:1::");
        let upstreams = Host::linked(Self::INTERFACES[1], "10.2.0.", "fd00:2::");
        let script = "for n in $(seq 101 150); do echo address add 10.1.0.$n/24 dev eth0; done | ip -batch -";
        clients.run(|| shell(script));
        // A veth pair would otherwise neither compute checksums nor verify them.
        for host in [&clients, &upstreams] {
            host.run(|| shell("ethtool --offload eth0 rx off tx off"));
        }
        for interface in Self::INTERFACES {
            shell(&format!("ethtool --offload {interface} tx off"));
        }
        let upstream_namespace = upstreams.run(|| File::open("/proc/thread-self/ns/net").unwrap());
        Self::Veth(Box::new(Hosts { clients, upstream_namespace, _upstreams: upstreams }))
    }

    pub fn has_fast_path(&self) -> bool {
        matches!(self, Self::Veth(_))
    }

    pub fn listen_ip(&self) -> Ipv4Addr {
        match self {
            Self::Loopback => Ipv4Addr::LOCALHOST,
            Self::Veth(_) => Ipv4Addr::new(10, 1, 0, 1),
        }
    }

    pub fn upstream_ip(&self) -> Ipv4Addr {
        match self {
            Self::Loopback => Ipv4Addr::LOCALHOST,
            Self::Veth(_) => Ipv4Addr::new(10, 2, 0, 2),
        }
    }

    /// Returns the address of the client with this number, from 1 to 50.
    pub fn client_ip(&self, number: u8) -> Ipv4Addr {
        match self {
            Self::Loopback => Ipv4Addr::new(127, 0, 1, number),
            Self::Veth(_) => Ipv4Addr::new(10, 1, 0, 100 + number),
        }
    }

    pub fn on_client_host<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        match self {
            Self::Loopback => work(),
            Self::Veth(hosts) => hosts.clients.run(work),
        }
    }

    /// Returns a command that runs `program` on the upstreams' host. [`Host::run`] would not do,
    /// because an upstream ends with the thread that has started it.
    pub fn upstream_command(&self, program: impl AsRef<OsStr>) -> Command {
        let Self::Veth(hosts) = self else { return Command::new(program) };
        let descriptor = hosts.upstream_namespace.as_raw_fd();
        let mut command = tool("nsenter");
        command.arg(format!("--net=/proc/{}/fd/{descriptor}", process::id())).arg(program);
        command
    }
}
