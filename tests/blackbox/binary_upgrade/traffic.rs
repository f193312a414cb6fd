//! An upgrade loses no traffic.

use std::{io::Write, net::SocketAddr};

use rustix::process::Signal;

use super::Flows;
use crate::kit::*;

/// Starts an upstream that answers DNS queries over TCP.
fn dns_over_tcp(address: SocketAddr) -> TcpUpstream {
    TcpUpstream::scripted_at(address, |mut stream| {
        loop {
            let query = dns::read_frame(&stream)?;
            stream.write_all(&dns::framed(&dns::answer(&query, "a")))?;
        }
    })
}

/// Returns a load that keeps its connection until a response says that it closes.
fn keep_alive_load(front: SocketAddr) -> Load {
    let mut client = HttpClient::connect(front);
    Load::start(move || {
        let response = client.get("/");
        assert_eq!(response.text(), "a");
        if response.header("connection") == Some("close") {
            client = HttpClient::connect(front);
        }
    })
}

#[test]
fn twenty_upgrades_in_a_row_lose_nothing_of_any_protocol() {
    let [tcp, http, https, names, time, udp] = [(); 6].map(|()| free_address());
    let echo = TcpUpstream::named("a");
    let web = HttpUpstream::named("a");
    let name_server = dns::DnsUpstream::named("a");
    let _name_server_on_tcp = dns_over_tcp(name_server.address);
    let clock = ntp::NtpUpstream::new(ntp::Clock::good("a"));
    let mirrors = [(); 2].map(|()| UdpUpstream::mirror());
    let config = [
        listener("tcp", tcp, &[echo.address]),
        listener("http", http, &[web.address]),
        listener("http", https, &[web.address]) + tls::KEYS,
        listener("dns", names, &[name_server.address]),
        listener("ntp", time, &[clock.address]),
        listener("udp", udp, &mirrors.each_ref().map(|mirror| mirror.address)),
    ];
    let authority = tls::Authority::new();
    let mut running = Upgradable::start_with(&config.concat(), |launch| {
        authority.issue("localhost").write(launch.directory.path(), "tls");
    });

    let admin = running.balancer.admin;
    let tls_client = authority.client();
    let dns_clients = [(); 4].map(|()| UdpClient::to(names));
    let ntp_clients = [(); 4].map(|()| UdpClient::to(time));
    let flows = Flows::open(udp, 8);
    let loads = [
        Load::start(move || {
            let mut stream = connect(tcp);
            let line = fastrand::u64(..).to_string();
            assert_eq!(read_line(&stream), "a");
            writeln!(stream, "{line}").unwrap();
            assert_eq!(read_line(&stream), line);
        }),
        Load::start(move || assert_eq!(get(http, "/").text(), "a")),
        keep_alive_load(http),
        Load::start(move || {
            let mut stream = tls_client.connect(https, "localhost").unwrap();
            assert_eq!(tls::get(&mut stream, "/").unwrap().text(), "a");
        }),
        Load::start(move || {
            for client in &dns_clients {
                assert_eq!(dns::ask(client, "a.test"), "a");
            }
        }),
        Load::start(move || {
            let mut stream = connect(names);
            let query = dns::query(fastrand::u16(..), "a.test", dns::A);
            stream.write_all(&dns::framed(&query)).unwrap();
            assert_eq!(dns::read_frame(&stream).unwrap(), dns::answer(&query, "a"));
        }),
        Load::start(move || {
            for client in &ntp_clients {
                assert_eq!(ntp::poll(client), "a");
            }
        }),
        Load::start(move || flows.assert_unchanged()),
        Load::start(move || assert_eq!(get(admin, "/readyz").status(), 200)),
    ];
    for _ in 0..20 {
        running.upgrade();
        for load in &loads {
            load.await_more(3);
        }
    }
    running.await_old_processes();
    loads.into_iter().for_each(Load::finish);
    assert_eq!(running.balancer.times_logged("ERROR"), 0);
}

#[test]
fn the_old_process_finishes_its_requests_and_connections_and_then_exits_without_the_delay() {
    let [http, tcp] = [(); 2].map(|()| free_address());
    let (web, release) = HttpUpstream::gated(response(200, "late"));
    let echo = TcpUpstream::named("a");
    let config = listener("http", http, &[web.address])
        + &listener("tcp", tcp, &[echo.address])
        + "[shutdown]\ndelay = '1h'\nidle = '1h'\ntimeout = '1h'";
    let mut running = Upgradable::start(&config);
    let mut client = HttpClient::connect(http);
    client.write("GET / HTTP/1.1\r\nHost: a\r\n\r\n");
    until("the request is under way", || web.requests() == 1);
    let mut stream = connect(tcp);
    assert_eq!(read_line(&stream), "a");

    running.upgrade();
    running.balancer.await_log("shutting down gracefully");
    running.balancer.process.signal(Signal::TERM);
    running.balancer.process.signal(Signal::USR2);
    running.balancer.await_log("USR2 is refused, because this process is shutting down");
    assert_eq!(running.balancer.status()["draining"], false);
    drop(release);
    assert_eq!(client.response().text(), "late");
    stream.write_all(b"alive\n").unwrap();
    assert_eq!(read_line(&stream), "alive");
    drop((client, stream));
    running.await_old_processes();
}

#[test]
fn slow_replies_to_dns_ntp_and_udp_reach_their_clients_after_the_upgrade() {
    let protocols = ["dns", "ntp", "udp"];
    let fronts = protocols.map(|_| free_address());
    let upstreams = protocols.map(|_| UdpUpstream::holding());
    let table = |index: usize| {
        let (protocol, front, upstream) =
            (protocols[index], fronts[index], upstreams[index].0.address);
        let timeout = if protocol == "udp" { "" } else { "response_timeout = '1m'" };
        format!(
            "[[listener]]\nprotocol = '{protocol}'\nlisten = '{front}'\npool = '{protocol}'\nidle_timeout = '1m'\n{timeout}\n\
             [pool.{protocol}]\nupstreams = ['{upstream}']\nhealth.check = 'none'\n"
        )
    };
    let mut running = Upgradable::start(&[0, 1, 2].map(table).concat());
    let clients = fronts.map(UdpClient::to);
    let query = dns::query(7, "a.test", dns::A);
    clients[0].send(&query);
    clients[1].send(&ntp::request(7));
    clients[2].send(b"?");
    let held = upstreams.each_ref().map(|(_, held)| held.recv_timeout(PATIENCE).unwrap());

    running.upgrade();
    // An ordinary shutdown waits for two seconds.
    let_pass(2500);
    held[0].reply(&dns::answer(&held[0].payload, "a"));
    held[1].reply(&ntp::Clock::good("a").reply(&held[1].payload));
    assert_eq!(clients[0].receive(), dns::answer(&query, "a"));
    assert_eq!(clients[1].receive()[24..32], 7_u64.to_be_bytes());
    running.await_old_processes();
    held[2].reply(b"late");
    assert_eq!(clients[2].receive(), b"late");
}

#[test]
fn more_sockets_and_flows_are_handed_over_than_one_message_carries() {
    let mirror = UdpUpstream::mirror();
    let first = free_ports(130);
    let range = format!("127.0.0.1:{first}-{}", first + 129);
    let config = listener("udp", range, &[mirror.address]) + "idle_timeout = '1h'\n";
    let mut running = Upgradable::start(&config);
    // The limit on open files is shared among the ports, and may leave each only a few flows.
    let on_each_port: Vec<_> =
        (first..first + 130).map(|port| Flows::open(([127, 0, 0, 1], port).into(), 1)).collect();
    running.upgrade();
    on_each_port.iter().for_each(Flows::assert_unchanged);

    let busy = free_address();
    let config = listener("udp", busy, &[mirror.address]) + "idle_timeout = '1h'\n";
    running.balancer.replace_file(running.balancer.preamble.clone() + &config);
    running.upgrade();
    let flows = Flows::open(busy, 700);
    running.upgrade();
    running.await_old_processes();
    flows.assert_unchanged();
    assert_eq!(running.balancer.metric("evenkeel_listener_open_flows"), 700);
}

#[test]
fn a_flow_keeps_its_local_address_its_proxy_header_and_its_count_of_requests() {
    let (mirror, port) = (UdpUpstream::mirror(), free_port());
    let config = listener("udp", format!("0.0.0.0:{port}"), &[mirror.address])
        + "proxy_protocol_from = ['127.0.0.0/8']\nrequests = 3\n";
    let mut running = Upgradable::start(&config);
    let client = UdpClient::to(([127, 0, 0, 2], port).into());
    let ask_as = |source: u8| {
        let header = b"\r\n\r\n\0\r\nQUIT\n\x21\x12\0\x0c";
        client
            .exchange(&[&header[..], &[192, 0, 2, source, 192, 0, 2, 9, 0, 1, 0, 2], b"?"].concat())
    };
    let sources = [1, 2].map(ask_as);
    assert_ne!(sources[0], sources[1]);
    running.upgrade();
    running.await_old_processes();
    assert_eq!([1, 2].map(ask_as), sources);
    assert_eq!(ask_as(1), sources[0]);
    assert_ne!(ask_as(1), sources[0]);
}
