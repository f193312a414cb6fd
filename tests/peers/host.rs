//! Virtual IP addresses and transparent proxying, each test in network namespaces of its own.

use std::{
    fs,
    io::{Read, Write},
    net::{IpAddr, SocketAddr, UdpSocket},
    thread,
};

use crate::{kit::*, namespaces::is_inside};

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

#[test]
fn freebind_serves_an_address_from_the_moment_that_it_arrives() {
    if !is_inside("host::freebind_serves_an_address_from_the_moment_that_it_arrives", "true") {
        return;
    }
    let (tcp, udp) = (TcpUpstream::named("a"), UdpUpstream::named("b"));
    let fronts = ["192.0.2.53:53", "[2001:db8::53]:53"];
    let config = |keys: &str| {
        let tables = [("tcp", tcp.address), ("udp", udp.address)].map(|(protocol, upstream)| {
            format!(
                "[[listener]]\nprotocol = '{protocol}'\nlisten = {fronts:?}\n\
                 upstreams = ['{upstream}']\n{keys}\n"
            )
        });
        tables.concat()
    };
    let balancer = Balancer::start(&listener("tcp", free_address(), &[tcp.address]));
    let error =
        balancer.rejection_of(|| balancer.replace_file(balancer.preamble.clone() + &config("")));
    assert!(error.contains("no such address") && error.contains("`freebind = true`"), "{error}");
    balancer.reload(&config("freebind = true"));

    // The address comes, goes and comes again, as it does when a standby takes over twice.
    for _ in 0..2 {
        shell("ip address add 192.0.2.53/32 dev lo; ip address add 2001:db8::53/128 dev lo nodad");
        for front in fronts.map(address) {
            until("the address is routed", || std::net::TcpStream::connect(front).is_ok());
            assert_eq!(greeting(front), "a");
            assert_eq!(UdpClient::to(front).ask(), "b");
        }
        shell("ip address del 192.0.2.53/32 dev lo; ip address del 2001:db8::53/128 dev lo");
    }
}

/// A client host and an upstream host, with the balancer between them and the routing that the
/// manual gives. The upstreams tell each client the IP address that it came from.
struct Network {
    client: Host,
    _upstream: Host,
    _servers: [TcpUpstream; 2],
}

const CLIENTS: [&str; 2] = ["192.0.2.2", "2001:db8:2::2"];
const FRONTS: [&str; 2] = ["192.0.2.1:80", "[2001:db8:2::1]:80"];
const UPSTREAMS: [&str; 2] = ["10.0.0.2:81", "[2001:db8:1::2]:81"];

impl Network {
    fn new() -> Self {
        // Neighbour discovery would otherwise wait for the link-local addresses.
        fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0").unwrap();
        let client = Host::linked("clients", "192.0.2.", "2001:db8:2::");
        let upstream = Host::linked("upstreams", "10.0.0.", "2001:db8:1::");
        let manual = include_str!("../../docs/host.md");
        let scripts: Vec<_> =
            manual.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
        let [on_upstreams, on_balancer] = scripts[..] else { panic!("{scripts:?}") };
        upstream.run(|| shell(on_upstreams));
        shell(on_balancer);
        let servers = upstream.run(|| UPSTREAMS.map(address).map(tell_source));
        Self { client, _upstream: upstream, _servers: servers }
    }

    /// Asserts that the upstreams see the client's own address, over both transports and IP
    /// versions.
    fn assert_is_transparent(&self) {
        self.client.run(|| {
            for (client, front) in CLIENTS.into_iter().zip(FRONTS.map(address)) {
                assert_eq!(greeting(front), client);
                let flow = UdpClient::between(client.parse().unwrap(), front);
                assert_eq!([flow.ask(), flow.ask()], [client; 2]);
            }
        });
    }
}

/// Starts a TCP and a UDP server that answer with the source's IP address. The second one runs
/// until the test's process ends.
fn tell_source(at: SocketAddr) -> TcpUpstream {
    let socket = UdpSocket::bind(at).unwrap();
    thread::spawn(move || {
        while let Ok((_, source)) = socket.recv_from(&mut [0; 16]) {
            socket.send_to(source.ip().to_string().as_bytes(), source).unwrap();
        }
    });
    TcpUpstream::scripted_at(at, |mut stream| {
        stream.write_all(format!("{}\n", stream.peer_addr()?.ip()).as_bytes())
    })
}

/// Returns a TCP and a UDP listener for both IP versions, whose pool is transparent.
fn transparent(upstreams: &[&str], udp_keys: &str) -> String {
    pooled_listener("tcp", 80)
        + &pooled_listener("udp", 80)
        + udp_keys
        + &format!("\n[pool.main]\nupstreams = {upstreams:?}\ntransparent = true\n")
        + "health = { check = 'tcp', mandatory = true, timeout = '20s' }\n"
}

fn await_readiness(balancer: &Balancer) {
    until("it is ready", || get(balancer.admin, "/readyz").status() == 200);
}

#[test]
fn upstreams_see_the_clients_address_with_the_documented_routing() {
    if !is_inside("host::upstreams_see_the_clients_address_with_the_documented_routing", "true") {
        return;
    }
    let network = Network::new();
    let balancer = Balancer::start(&transparent(&UPSTREAMS, ""));
    await_readiness(&balancer);
    network.assert_is_transparent();
    for udp_keys in ["spread = 'packet'", "requests = 1"] {
        balancer.reload(&transparent(&UPSTREAMS, udp_keys));
        network.assert_is_transparent();
    }
    assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);

    balancer.reload(&transparent(&UPSTREAMS[..1], "").replace("transparent = true", ""));
    assert_eq!(network.client.run(|| greeting(address(FRONTS[0]))), "10.0.0.1");
    drop(balancer);

    // With `user`, the workers drop every capability that they do not need.
    let _balancer = Launch::new().start_nginx_conf(&format!(
        "user root;\nstream {{ proxy_bind $remote_addr transparent; \
         upstream both {{ server {}; server {}; }} \
         server {{ listen 80; listen [::]:80; proxy_pass both; }} \
         server {{ listen 80 udp; proxy_pass {0}; }} server {{ listen [::]:80 udp; proxy_pass {1}; }} }}",
        UPSTREAMS[0], UPSTREAMS[1]
    ));
    network.assert_is_transparent();
}

#[test]
fn a_flow_on_a_reused_source_port_has_the_clients_address_too() {
    if !is_inside("host::a_flow_on_a_reused_source_port_has_the_clients_address_too", "true") {
        return;
    }
    let network = Network::new();
    let balancer = Balancer::start(&transparent(&UPSTREAMS, "replies = 1"));
    await_readiness(&balancer);
    // Each closed flow leaves its port in quarantine, so later flows have to bind those ports.
    fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40007").unwrap();
    network.client.run(|| {
        for (client, front) in CLIENTS.into_iter().zip(FRONTS.map(address)) {
            for _ in 0..30 {
                assert_eq!(UdpClient::between(client.parse().unwrap(), front).ask(), client);
            }
        }
    });
}

#[test]
fn a_client_whose_address_cannot_be_used_is_dropped_and_no_upstream_is_blamed() {
    let test = "host::a_client_whose_address_cannot_be_used_is_dropped_and_no_upstream_is_blamed";
    if !is_inside(test, "true") {
        return;
    }
    let network = Network::new();
    let behind_a_proxy = pooled_listener("tcp", 82) + "proxy_protocol_from = ['127.0.0.1']";
    let balancer = Balancer::start(&(transparent(&UPSTREAMS[..1], "") + &behind_a_proxy));
    await_readiness(&balancer);

    assert_eq!(network.client.run(|| greeting(address(FRONTS[1]))), "");
    balancer.await_log("2001:db8:2::2: the upstream has the other IP version");
    let loopback = address("127.0.0.1:80");
    assert_eq!(greeting(loopback), "");
    UdpClient::to(loopback).send(b"?");

    let claiming = |client: [u8; 4]| {
        let mut stream = connect(address("127.0.0.1:82"));
        let header = format!("PROXY TCP4 {} 192.0.2.1 1000 82\r\n", IpAddr::from(client));
        stream.write_all(header.as_bytes()).unwrap();
        let mut seen = String::new();
        stream.read_to_string(&mut seen).unwrap();
        seen
    };
    assert_eq!(claiming([192, 0, 2, 7]), "192.0.2.7\n");
    assert_eq!([[0; 4], [224, 0, 0, 1], [255; 4]].map(claiming), [""; 3]);

    until("each is counted", || balancer.drops("local_limit") == 6);
    assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
}

#[test]
fn transparent_without_the_capability_is_refused_at_a_reload() {
    if !is_inside("host::transparent_without_the_capability_is_refused_at_a_reload", "true") {
        return;
    }
    let mut unprivileged = tool("setpriv");
    unprivileged.args(["--bounding-set=-net_raw,-net_admin", env!("CARGO_BIN_EXE_evenkeel")]);
    for (launch, user, cure) in [
        (Launch::by(unprivileged), "", "start the process with it"),
        (Launch::new(), "user = 'root'\n", "only if the process starts with"),
    ] {
        let plain = user.to_owned() + &pooled_listener("tcp", 80) + &pool(&[free_address()]);
        let balancer = launch.start(&plain);
        let changed = balancer.preamble.clone() + &plain + "transparent = true";
        let error = balancer.rejection_of(|| balancer.replace_file(changed));
        assert!(error.contains("CAP_NET_RAW") && error.contains(cure), "{error}");
    }
}
