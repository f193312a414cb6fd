//! Simulates hosts as network namespaces, joined by veth pairs. Nothing reaches the real network.

use std::{fs::File, os::fd::AsFd, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Process, tool, until};

/// Runs a shell script, and asserts that each of its commands succeeds.
#[track_caller]
pub fn shell(script: &str) -> String {
    let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
    Process::run(tool("sh").env("PATH", path).args(["-ec", script])).output()
}

/// A network namespace.
pub struct Host {
    /// Keeps the namespace alive.
    holder: Process,
}

impl Host {
    /// Returns a host that has only its loopback interface.
    pub fn new() -> Self {
        let script = "echo ready; exec sleep 3600";
        let holder = Process::spawn(tool("unshare").args(["--net", "sh", "-c", script]));
        until("the namespace exists", || holder.stdout().contains("ready"));
        let host = Self { holder };
        // Neighbour discovery would otherwise wait for the link-local addresses.
        host.run(|| {
            shell("ip link set lo up; echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad")
        });
        host
    }

    /// Returns a host whose `eth0` is joined to the new interface `link` of the calling thread's
    /// host. That one gets the first address of the networks `v4` and `v6`, and this one the second.
    pub fn linked(link: &str, v4: &str, v6: &str) -> Self {
        let host = Self::new();
        let configure = |link: &str, number: u8| {
            format!(
                "ip address add {v4}{number}/24 dev {link}; \
                 ip address add {v6}{number}/64 dev {link} nodad; ip link set {link} up"
            )
        };
        shell(&format!("ip link add {link} type veth peer name eth0 netns {}", host.holder.id()));
        shell(&configure(link, 1));
        host.run(|| shell(&configure("eth0", 2)));
        host
    }

    /// Runs `work` on this host. The sockets, threads and processes that it makes stay there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.holder.id())).unwrap();
        let inside = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        let outcome = thread::scope(|scope| scope.spawn(inside).join());
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
