//! Runs a workload with the clients, the proxies and the upstreams in three network namespaces.
//!
//! On a veth pair, the sender's core would also do the receiver's work. Receive packet steering
//! (RPS) moves that to the receiver's core, as a network card's interrupt would.

use std::{
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    path::Path,
    time::Duration,
};

use crate::{
    configs::Setup,
    contenders::Contender,
    kit::{
        Clients, Crowd, Host, Script, Server, answer_ntp, answer_quickly, dns, free_port, let_pass,
        shell,
    },
    results::Measurement,
    rig::{Rig, take_turns},
    spinner::Spinner,
    workloads::Workload,
};

/// The interfaces of the proxies' host.
pub const INTERFACES: [&str; 2] = ["clients", "upstreams"];

pub fn measure(rig: &Rig, workload: Workload, rounds: usize) -> Measurement {
    Host::new().run(|| {
        let [clients, upstreams] = connect_hosts(rig);
        let is_ntp = workload.on_loopback() == Workload::Ntp;
        for address in UPSTREAMS {
            let answer = if is_ntp { answer_ntp } else { answer_dns };
            upstreams.run(|| answer_quickly(UdpSocket::bind(address).unwrap(), answer));
        }
        let contenders = rig.contenders(workload);
        let start = |&contender: &Contender| start(rig, workload, contender);
        let proxies: Vec<_> = rig.on_proxy_cores(1, || contenders.iter().map(start).collect());
        let spinner = rig.on_proxy_cores(1, Spinner::start);
        let targets: Vec<_> = proxies
            .iter()
            .map(|proxy| proxy.as_ref().map_or(UPSTREAMS[0], |proxy| proxy.address))
            .collect();
        let mut measurement = Measurement::new(workload, contenders);
        clients.run(|| run_rounds(&mut measurement, &targets, &spinner, rounds));
        measurement
    })
}

/// Loads the target of each contender in turn, from the calling thread's host.
fn run_rounds(
    measurement: &mut Measurement,
    targets: &[SocketAddr],
    spinner: &Spinner,
    rounds: usize,
) {
    let workload = measurement.workload;
    let (script, count) = match workload.on_loopback() {
        Workload::Ntp => (Script::NTP, 1 << 22),
        _ => (MIXED_NAMES, 32),
    };
    let mut crowd = Crowd::of(Clients { first: FIRST_CLIENT, count });
    crowd.pace = workload.is_paced().then_some(PACE);
    // Round 0 is a warm-up.
    for round in 0..=rounds {
        eprint!("\r{}: round {round} of {rounds}", workload.name());
        let costs = take_turns(&measurement.contenders, round, |index| {
            let before = spinner.busy_time();
            let requests = crowd.run(targets[index], script, u32::MAX, Duration::from_secs(1))?;
            // The proxy may still be reading the fast path's events, or closing sockets.
            let_pass(20);
            let busy = spinner.busy_time().saturating_sub(before);
            Ok(busy.as_secs_f64() * 1e6 / f64::from(requests))
        });
        if round > 0 {
            measurement.add(costs);
        }
    }
    eprintln!();
}

/// Joins a host for the clients and one for the upstreams to the calling thread's host.
fn connect_hosts(rig: &Rig) -> [Host; 2] {
    let hosts = [
        Host::linked("clients", "10.1.0.", "fd00:1::"),
        Host::linked("upstreams", "10.2.0.", "fd00:2::"),
    ];
    shell(&format!(
        "ip route add {CLIENT_NETWORK} via 10.1.0.2; echo 1 > /proc/sys/net/ipv4/ip_forward"
    ));
    hosts[0].run(|| {
        shell(&format!(
            "ip route add local {CLIENT_NETWORK} dev lo; ip route add 10.2.0.0/24 via 10.1.0.1"
        ))
    });
    hosts[1].run(|| shell(&format!("ip route add {CLIENT_NETWORK} via 10.2.0.1")));
    for interface in INTERFACES {
        receive_on(rig.cores[rig.cores.len() - 1], interface);
    }
    for host in &hosts {
        host.run(|| receive_on(rig.cores[0], "eth0"));
    }
    hosts
}

/// Steers all that `interface` receives to `core`.
fn receive_on(core: usize, interface: &str) {
    // The mask is written in groups of 32 bits.
    let mask = format!("{:x}{}", 1_u32 << (core % 32), ",00000000".repeat(core / 32));
    // A sysfs shows the interfaces of the namespace in which it was mounted.
    shell(&format!(
        "unshare --mount sh -ec 'mount -t sysfs sysfs /sys; \
         for queue in /sys/class/net/{interface}/queues/rx-*; do echo {mask} > $queue/rps_cpus; done'"
    ));
}

/// Starts a proxy. Returns `None` for plain routing.
fn start(rig: &Rig, workload: Workload, contender: Contender) -> Option<Server> {
    let setup = Setup {
        workload: workload.on_loopback(),
        front: ([10, 1, 0, 1], free_port()).into(),
        upstream: UPSTREAMS[0],
        second_upstream: Some(UPSTREAMS[1]),
        pem: Path::new(""),
        root: Path::new(""),
    };
    (contender != Contender::Routing).then(|| contender.start(&rig.program_of(contender), setup))
}

/// Turns a query into a response without records.
fn answer_dns(message: &mut [u8]) {
    message[2] |= 0x80;
}

/// Each of the 32 clients asks for a name of another length, and its number is the query's ID.
const MIXED_NAMES: Script = Script {
    request: |client| {
        let name = format!("{}.example.test", "x".repeat(1 + client as usize));
        dns::query(client.try_into().unwrap(), &name, dns::A)
    },
    is_reply_to: |reply, client| {
        u32::from(reply[1]) == client && u32::from(reply[12]) == client + 1
    },
};

const UPSTREAMS: [SocketAddr; 2] = [upstream(5301), upstream(5302)];

const fn upstream(port: u16) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::new(10, 2, 0, 2)), port)
}

const CLIENT_NETWORK: &str = "10.64.0.0/10";
const FIRST_CLIENT: Ipv4Addr = Ipv4Addr::new(10, 64, 0, 0);

/// The requests per second of a paced workload. The slowest peer can carry this many.
const PACE: u32 = 20_000;
