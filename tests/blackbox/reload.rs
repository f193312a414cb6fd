//! What survives a reload. Every balancer here has two workers.

use std::{
    io::Write,
    net::{SocketAddr, TcpListener, TcpStream},
};

use crate::{health::HTTP_CHECK, kit::*};

#[track_caller]
fn assert_echoes(mut stream: &TcpStream) {
    stream.write_all(b"ping\n").unwrap();
    assert_eq!(read_line(stream), "ping");
}

#[test]
fn long_connections_live_through_200_reloads_and_see_the_newest_config() {
    let (web, streams) = (["a", "b"].map(HttpUpstream::named), ["a", "b"].map(TcpUpstream::named));
    let (mirror, http, tcp) = (UdpUpstream::mirror(), free_address(), free_address());
    let config = |round: usize| {
        listener("http", http, &[web[round % 2].address])
            + &listener("tcp", tcp, &[streams[round % 2].address])
            + &listener("udp", tcp, &[mirror.address])
    };
    let balancer = Balancer::start(&config(0));
    let mut keep_alive = [(); 6].map(|()| HttpClient::connect(http));
    let (mut idle, held, flow) = (HttpClient::connect(http), connect(tcp), UdpClient::to(tcp));
    assert_eq!((idle.get("/").text(), read_line(&held)), ("a".into(), "a".into()));
    let source = flow.ask();

    let mut settled_memory = 0;
    for round in 1..=201 {
        balancer.reload(&config(round));
        let expected = ["a", "b"][round % 2];
        assert_eq!(keep_alive.each_mut().map(|client| client.get("/").text()), [expected; 6]);
        assert_eq!(greeting(tcp), expected);
        assert_eq!(flow.ask(), source);
        assert_echoes(&held);
        if round == 20 {
            settled_memory = balancer.process.resident_kib();
        }
        // A slow machine must not run into the idle timeout.
        if round % 100 == 0 {
            assert_eq!(idle.get("/").text(), expected);
        }
    }
    assert_eq!(idle.get("/").text(), "b");
    let grown = balancer.process.resident_kib().saturating_sub(settled_memory);
    assert!(grown < 1024, "{grown} KiB");
}

#[test]
fn reloads_keep_health_counters_and_pooled_connections() {
    let ([a, b, c], front) = (["a", "b", "c"].map(HttpUpstream::named), free_address());
    let config = |round: usize| {
        let added = if round >= 10 { format!("'{}'", c.address) } else { String::new() };
        let upstreams = format!(
            "['{}', {{ address = '{}', weight = {} }}, {added}]",
            a.address,
            b.address,
            round + 1
        );
        pooled_listener("http", front)
            + &format!("[pool.main]\nupstreams = {upstreams}\n{HTTP_CHECK}")
    };
    b.fail_checks();
    let balancer = Balancer::start(&config(0));
    balancer.await_state(b.address, "down");

    let load = Load::start(move || assert_eq!(get(front, "/").status(), 200));
    for round in 1..=20 {
        balancer.reload(&config(round));
        load.await_more(4);
        assert_eq!(balancer.upstream(b.address)["weight"], round + 1);
        assert_eq!(c.requests() > 0, round >= 10);
    }
    load.finish();

    assert_eq!(b.requests(), 0);
    assert!(a.connections() <= 2, "{} connections for two workers", a.connections());
    assert_eq!(
        balancer.metric("evenkeel_listener_requests_total"),
        (a.requests() + c.requests()) as u64
    );
    assert_eq!(
        balancer.metric(&format!(r#"evenkeel_upstream_picks_total{{upstream="{}"}}"#, a.address)),
        a.requests() as u64
    );
}

#[test]
fn no_connection_is_refused_or_reset_during_reloads_and_config_checks() {
    let (upstreams, front) = (["a", "b"].map(TcpUpstream::named), free_address());
    let balancer = Balancer::start(&listener("tcp", front, &[upstreams[0].address]));
    let load = Load::start(move || assert_eq!(greeting(front).len(), 1));
    for round in 1..=100 {
        balancer.reload(&listener("tcp", front, &[upstreams[round % 2].address]));
        assert_eq!(greeting(front), ["a", "b"][round % 2]);
        Process::run(evenkeel().args(["check", "-c"]).arg(&balancer.path)).output();
    }
    load.finish();
}

#[test]
fn a_second_instance_fails_instead_of_sharing_the_port() {
    let (tcp, udp, port) = (TcpUpstream::named("a"), UdpUpstream::named("a"), free_port());
    let _first = Balancer::start(
        &(listener("tcp", port, &[tcp.address]) + &listener("udp", port, &[udp.address])),
    );
    for protocol in ["tcp", "udp"] {
        for host in ["", "0.0.0.0", "127.0.0.1"] {
            let listen = format!("{protocol}://{host}:{port}");
            let second = Process::run(evenkeel().args([
                "run",
                "--listen",
                &listen,
                "--upstream",
                &tcp.address.to_string(),
            ]));
            assert_eq!(second.status.code(), Some(1));
            let expected = format!(
                "cannot listen on {} {host}:{port}: the address is already in use",
                protocol.to_uppercase()
            );
            assert!(second.stderr.contains(&expected), "{}", second.stderr);
        }
    }
}

#[test]
fn tcp_and_udp_on_one_port_come_and_go_without_disturbing_each_other() {
    let (streams, datagrams, front) =
        (TcpUpstream::named("a"), UdpUpstream::mirror(), free_address());
    let (tcp, udp) =
        (listener("tcp", front, &[streams.address]), listener("udp", front, &[datagrams.address]));
    let balancer = Balancer::start(&(tcp.clone() + &udp));

    let (held, flow) = (connect(front), UdpClient::to(front));
    read_line(&held);
    let source = flow.ask();
    let load = Load::start(move || assert_eq!(flow.ask(), source));
    balancer.reload(&udp);
    assert!(is_refused(front));
    assert_echoes(&held);
    balancer.reload(&(tcp.clone() + &udp));
    load.finish();

    let load = Load::start(move || assert_eq!(greeting(front), "a"));
    balancer.reload(&tcp);
    let probe = UdpClient::to(front).socket;
    probe
        .connect(front)
        .and_then(|()| probe.send(b"?"))
        .and_then(|_| probe.set_read_timeout(Some(PATIENCE)))
        .unwrap();
    assert_eq!(probe.recv(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
    balancer.reload(&(tcp + &udp));
    assert!(UdpClient::to(front).ask().starts_with("127.0.0.1:"));
    load.finish();
}

#[test]
fn a_port_in_use_rejects_the_whole_reload_until_it_is_free() {
    let ([a, b], [front, added, taken]) =
        (["a", "b"].map(TcpUpstream::named), [(); 3].map(|()| free_address()));
    let holder = TcpListener::bind(taken).unwrap();
    let balancer = Balancer::start(&listener("tcp", front, &[a.address]));
    let config =
        [front, added, taken].map(|address| listener("tcp", address, &[b.address])).concat();

    let error =
        balancer.rejection_of(|| balancer.replace_file(balancer.preamble.clone() + &config));
    assert!(
        error.contains(&format!(
            "evenkeel.toml:16: cannot listen on TCP {taken}: the address is already in use"
        )),
        "{error}"
    );
    assert_eq!(greeting(front), "a");
    assert!(is_refused(added));

    socket2::SockRef::from(&holder).shutdown(std::net::Shutdown::Both).unwrap();
    balancer.hang_up();
    balancer.await_generation(2);
    assert_eq!([front, added, taken].map(greeting), ["b"; 3]);
}

#[test]
fn a_listener_moves_between_all_addresses_and_one_without_loss() {
    let (web, echo, port) = (["a", "b"].map(HttpUpstream::named), UdpUpstream::echo(), free_port());
    let [front, other] = [1, 2].map(|host| SocketAddr::from(([127, 0, 0, host], port)));
    let config = |round: usize| {
        let listen = format!("{}:{port}", ["", "127.0.0.1"][round % 2]);
        listener("http", &listen, &[web[round % 2].address])
            + &listener("udp", &listen, &[echo.address])
    };
    let balancer = Balancer::start(&config(0));
    let (mut held, flow) = (HttpClient::connect(front), UdpClient::to(front));
    let load = Load::start(move || assert_eq!(get(front, "/").status(), 200));
    for round in 1..=6 {
        balancer.reload(&config(round));
        let expected = ["a", "b"][round % 2];
        assert_eq!([get(front, "/").text(), held.get("/").text()], [expected; 2]);
        assert_eq!(flow.ask(), "?");
        if round % 2 == 0 {
            assert_eq!(
                (get(other, "/").text(), UdpClient::to(other).ask()),
                (expected.into(), "?".into())
            );
        } else {
            assert!(is_refused(other));
        }
    }
    load.finish();
}

#[test]
fn a_listener_changes_protocol_on_its_socket_and_winds_its_connections_down() {
    let (web, stream, front) =
        (HttpUpstream::named("web"), TcpUpstream::named("stream"), free_address());
    let balancer = Balancer::start(&listener("http", front, &[web.address]));
    let mut idle = HttpClient::connect(front);
    assert_eq!(idle.get("/").text(), "web");
    balancer.reload(&listener("tcp", front, &[stream.address]));
    assert_eq!(greeting(front), "stream");
    assert_eq!(idle.rest().unwrap(), "");
}

#[test]
fn a_setting_that_needs_a_restart_says_so_and_the_rest_applies() {
    let ([a, b], front) = (["a", "b"].map(TcpUpstream::named), free_address());
    let balancer = Balancer::start(&listener("tcp", front, &[a.address]));
    balancer.replace_file("workers = 3\n".to_owned() + &listener("tcp", front, &[b.address]));
    balancer.await_generation(2);
    assert_eq!(greeting(front), "b");
    assert_eq!(
        balancer.status()["config"]["needs_restart"],
        serde_json::json!(["workers", "admin"])
    );
    balancer.await_log("the change to `workers` needs a restart");

    balancer.reload(&listener("tcp", front, &[a.address]));
    assert_eq!(balancer.status()["config"]["needs_restart"], serde_json::json!([]));
}

#[test]
fn widening_onto_an_address_that_another_instance_holds_is_rejected() {
    let (upstream, port) = (free_address(), free_port());
    for protocol in ["tcp", "udp"] {
        let config = |host: &str| listener(protocol, format!("{host}:{port}"), &[upstream]);
        let (first, second) =
            (Balancer::start(&config("127.0.0.1")), Balancer::start(&config("127.0.0.2")));
        for wildcard in ["0.0.0.0", ""] {
            let error = first
                .rejection_of(|| first.replace_file(first.preamble.clone() + &config(wildcard)));
            assert!(error.contains("already in use"), "{error}");
        }
        drop(second);
        first.reload(&config("0.0.0.0"));
        first.reload(&config(""));
    }
}

#[test]
fn a_listener_that_is_renamed_by_a_new_neighbour_keeps_health_and_counters() {
    let (closed, b, port) = (free_address(), TcpUpstream::named("b"), free_port());
    let first = listener("udp", format!("127.0.0.1:{port}"), &[closed]);
    let balancer = Balancer::start(&first);
    until("it is ejected", || {
        UdpClient::to(([127, 0, 0, 1], port).into()).send(b"?");
        balancer.upstream(closed)["state"] == "down"
    });
    balancer.reload(&(first + &listener("udp", format!("127.0.0.2:{port}"), &[b.address])));
    assert_eq!(balancer.status()["listeners"][0]["name"], format!("udp-127.0.0.1:{port}"));
    assert_eq!(balancer.upstream(closed)["state"], "down");
    assert!(balancer.metric("evenkeel_listener_flows_total") >= 3);
}
