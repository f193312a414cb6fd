//! Unix sockets, port ranges, and how our own ends of connections are set up.

use std::{
    fs,
    io::{self, BufReader, Read, Write},
    net::{Shutdown, SocketAddr},
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
};

use rustix::process::Signal;

use crate::kit::*;

fn connect_to(path: &Path) -> UnixStream {
    let stream = UnixStream::connect(path).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).map(|()| stream).unwrap()
}

#[test]
fn requests_and_bulk_pass_from_one_unix_socket_to_another() {
    let (upstream, directory, front) =
        (HttpUpstream::mirror(), tempfile::tempdir().unwrap(), free_address());
    let [inner, outer] =
        ["inner", "outer"].map(|name| directory.path().join(name).display().to_string());
    let hop = |protocol, from: &str, to: &str| {
        format!("[[listener]]\nprotocol = '{protocol}'\nlisten = '{from}'\nupstreams = ['{to}']\n")
    };
    let config = [
        hop("http", &front.to_string(), &format!("unix:{outer}")),
        hop("tcp", &format!("unix:{outer}"), &format!("unix:{inner}")),
        hop("http", &format!("unix:{inner}"), &upstream.address.to_string()),
    ];
    let balancer = Balancer::start(&config.concat());
    let upload =
        [&b"PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 8000000\r\n\r\n"[..], &noise(8_000_000)]
            .concat();
    assert!(HttpClient::connect(front).request(upload).mirrored().body == noise(8_000_000));

    let mut stream = connect_to(outer.as_ref());
    stream
        .write_all(b"GET / HTTP/1.0\r\n\r\n")
        .and_then(|()| stream.shutdown(Shutdown::Write))
        .unwrap();
    assert_eq!(
        Message::read(&mut BufReader::new(stream)).unwrap().mirrored().header("x-forwarded-for"),
        Some("127.0.0.1")
    );
    assert_eq!(balancer.upstream(format!("unix:{inner}"))["state"], "up");
}

#[test]
fn a_socket_file_replaces_only_a_dead_one_and_goes_with_its_listener() {
    let (upstream, directory) = (TcpUpstream::named("a"), tempfile::tempdir().unwrap());
    let [stale, live, plain, next] =
        ["stale", "live", "plain", "next"].map(|name| directory.path().join(name));
    let on = |path: &Path| listener("tcp", format!("unix:{}", path.display()), &[upstream.address]);
    drop(UnixListener::bind(&stale).unwrap());
    until("no forked child holds it", || UnixStream::connect(&stale).is_err());
    let (_held, ()) = (UnixListener::bind(&live).unwrap(), fs::write(&plain, "precious").unwrap());

    let mut balancer = Balancer::start(&on(&stale));
    for path in [&live, &plain] {
        let error = balancer.rejection_of(|| {
            balancer.replace_file(balancer.preamble.clone() + &on(&next) + &on(path))
        });
        assert!(
            error.contains("a process listens there, or the path is some other file"),
            "{error}"
        );
    }
    assert_eq!(
        (fs::read_to_string(&plain).unwrap().as_str(), live.exists(), next.exists()),
        ("precious", true, false)
    );
    let mut greeting = [0];
    connect_to(&stale).read_exact(&mut greeting).unwrap();
    assert_eq!(&greeting, b"a");

    balancer.reload(&on(&next));
    assert_eq!((stale.exists(), next.exists()), (false, true));
    balancer.process.signal(Signal::TERM);
    assert!(balancer.process.finish().status.success() && !next.exists());
}

#[test]
fn a_range_of_ports_leads_to_one_port_or_each_to_its_own() {
    let first = free_ports(4);
    let [front, back] =
        [1, 2].map(|host| move |offset: u16| SocketAddr::from(([127, 0, 0, host], first + offset)));
    let _upstreams = [(0, "0"), (1, "1"), (2, "2")].map(|(offset, name)| {
        (
            TcpUpstream::named_at(back(offset), name),
            UdpUpstream::scripted_at(back(offset), |request| request.reply(name.as_bytes())),
        )
    });
    let config = |keys: &str, last: u16| {
        let range = format!("{}-{}", front(0), first + last);
        pool(&[back(0)])
            + "health.check = 'tcp'\n"
            + keys
            + &pooled_listener("tcp", &range)
            + &pooled_listener("udp", &range)
    };
    let reached = |offset| [greeting(front(offset)), UdpClient::to(front(offset)).ask()].concat();
    let balancer = Balancer::start(&config("", 1));
    assert_eq!(([0, 1].map(reached).concat().as_str(), is_refused(front(2))), ("0000", true));
    balancer.reload(&config("same_port = true", 3));
    assert_eq!([0, 1, 2].map(reached), ["00", "11", "22"]);
    // A client must not be able to eject an upstream by asking for a port that it does not serve.
    assert_eq!([(); 5].map(|()| greeting(front(3))), [""; 5]);
    assert_eq!(balancer.metric("evenkeel_upstream_failures_total"), 0);
    assert_eq!(balancer.status()["listeners"][0]["listen"], format!("{}-{}", front(0), first + 3));
}

#[test]
fn connections_flows_and_checks_leave_from_the_source_address() {
    let (report, peers) = std::sync::mpsc::channel();
    let upstream = TcpUpstream::scripted(move |stream| {
        report.send(stream.peer_addr()?.ip().to_string()).map_err(io::Error::other)
    });
    let _datagrams = UdpUpstream::scripted_at(upstream.address, |request| {
        request.reply(request.from.ip().to_string().as_bytes())
    });
    let front = free_address();
    let config = |source: &str| {
        pool(&[upstream.address])
            + &format!("health = {{ check = 'tcp', interval = '1h' }}\nsource_address = '{source}'")
            + &pooled_listener("tcp", front)
            + &pooled_listener("udp", front)
    };
    let balancer = Balancer::start(&config("127.0.0.7"));
    assert_eq!([greeting(front), UdpClient::to(front).ask()], ["", "127.0.0.7"]);
    assert_eq!([(); 2].map(|()| peers.recv_timeout(PATIENCE).unwrap()), ["127.0.0.7"; 2]);

    // No host has this address, so nothing is sent.
    balancer.reload(&config("192.0.2.77"));
    assert_eq!([(); 4].map(|()| greeting(front)), [""; 4]);
    balancer.await_log("cannot dial from the pool's `source_address`");
    assert_eq!((balancer.drops("local_limit"), balancer.metric("evenkeel_upstream_up")), (4, 1));
}

#[test]
fn keep_alive_timers_run_on_the_sides_that_ask_for_them() {
    /// The kind of timer on our end of the connection to `peer`, and its seconds left.
    fn timer(peer: SocketAddr) -> Option<(u8, u64)> {
        let table = fs::read_to_string("/proc/net/tcp").unwrap();
        let remote = format!("0100007F:{:04X}", peer.port());
        let row = table
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>())
            .find(|row| row[2] == remote && row[3] == "01")?;
        let (kind, ticks) = row[5].split_once(':')?;
        Some((kind.parse().ok()?, u64::from_str_radix(ticks, 16).ok()? / 100))
    }

    let (upstream, front) = (TcpUpstream::named("a"), free_address());
    let keys =
        "health.check = 'none'\ntcp_keepalive = { idle = '500s', interval = '5s', probes = 3 }";
    let _balancer = Balancer::start(
        &(pool(&[upstream.address])
            + keys
            + &pooled_listener("tcp", front)
            + "tcp_keepalive = '100s'"),
    );
    let stream = connect(front);
    assert_eq!(read_line(&stream), "a");
    until("both timers run", || {
        matches!(
            [stream.local_addr().unwrap(), upstream.address].map(timer),
            [Some((2, 60..=100)), Some((2, 460..=500))]
        )
    });
}
