//! What udp, dns and ntp listeners have in common.

use std::{
    io::{Read, Write},
    net::{Ipv4Addr, SocketAddr},
    sync::mpsc,
};

use crate::kit::*;

/// Each protocol, with a request that it passes on.
fn protocols() -> [(&'static str, Vec<u8>); 3] {
    [("udp", b"hello".to_vec()), ("dns", dns::query(7, "x.test", dns::A)), ("ntp", ntp::request(7))]
}

fn from(host: u8, front: SocketAddr) -> UdpClient {
    UdpClient::between(Ipv4Addr::new(127, 0, 0, host).into(), front)
}

fn config(
    protocol: &str,
    listen: impl std::fmt::Display,
    listener_keys: &str,
    upstream: SocketAddr,
) -> String {
    pooled_listener(protocol, listen)
        + listener_keys
        + &pool(&[upstream])
        + "health.check = 'none'\n"
}

const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";

fn proxy_header(carrier: u8, client: SocketAddr, asked: SocketAddr) -> Vec<u8> {
    let (SocketAddr::V4(client), SocketAddr::V4(asked)) = (client, asked) else { unreachable!() };
    let ports = [client.port(), asked.port()].map(u16::to_be_bytes);
    [
        SIGNATURE,
        &[0x21, 0x10 | carrier, 0, 12],
        &client.ip().octets(),
        &asked.ip().octets(),
        ports.as_flattened(),
    ]
    .concat()
}

#[test]
fn every_datagram_carries_a_proxy_header() {
    for (protocol, request) in protocols() {
        let ((upstream, received), port) = (UdpUpstream::holding(), free_port());
        let _balancer = Balancer::start(
            &(config(protocol, port, "", upstream.address) + "proxy_protocol = 'v2'"),
        );
        let client = from(2, ([127, 0, 0, 3], port).into());
        (0..10).for_each(|_| client.send(&request));
        for _ in 0..10 {
            let datagram = received.recv_timeout(PATIENCE).unwrap().payload;
            assert_eq!(
                datagram[..28],
                proxy_header(2, client.socket.local_addr().unwrap(), client.target),
                "{protocol}"
            );
            // A DNS query has a new ID.
            assert_eq!(datagram[30..], request[2..], "{protocol}");
        }
    }
}

#[test]
fn a_stream_carries_one_proxy_header() {
    for protocol in ["tcp", "dns"] {
        let front = free_address();
        let (report, received) = mpsc::channel();
        let recorder = TcpUpstream::scripted(move |mut stream| {
            let mut bytes = Vec::new();
            stream.read_to_end(&mut bytes).map(|_| drop(report.send(bytes)))
        });
        let _balancer = Balancer::start(
            &(config(protocol, front, "", recorder.address) + "proxy_protocol = 'v2'"),
        );
        let query = dns::framed(&dns::query(7, "x.test", dns::A));
        let mut client = connect(front);
        client.write_all(&query.repeat(2)).unwrap();
        client.shutdown(std::net::Shutdown::Write).unwrap();

        let header = proxy_header(1, client.local_addr().unwrap(), front);
        let bytes = received.recv_timeout(PATIENCE).unwrap();
        let queries = bytes.strip_prefix(&header[..]).unwrap().chunks(query.len());
        // A DNS query has a new ID, which follows its length.
        let after_ids: Vec<_> = queries.map(|query| &query[4..]).collect();
        assert_eq!(after_ids, [&query[4..]; 2], "{protocol}");
    }
}

#[test]
fn checks_carry_a_proxy_header_too() {
    let (upstream, received) = UdpUpstream::holding();
    let _balancer = Balancer::start(
        &(pooled_listener("dns", free_address())
            + &pool(&[upstream.address])
            + "proxy_protocol = 'v2'"),
    );
    let check = received.recv_timeout(PATIENCE).unwrap().payload;
    assert_eq!(check[..16], [SIGNATURE, &[0x20, 0, 0, 0]].concat());
    assert_eq!(check[18..], dns::query(0, "", 2)[2..]);
}

#[test]
fn deny_outranks_allow_and_a_refusal_is_logged_with_its_cause() {
    for (protocol, request) in protocols() {
        let ((upstream, received), port) = (UdpUpstream::holding(), free_port());
        let balancer = Balancer::start(&config(
            protocol,
            port,
            "allow = ['127.0.0.2/31']\ndeny = ['127.0.0.3']",
            upstream.address,
        ));
        let front = ([127, 0, 0, 1], port).into();
        from(1, front).send(&request);
        balancer.await_log("refused a client: it is not in the listener's `allow`");
        from(3, front).send(&request);
        until("both are counted", || balancer.drops("denied") == 2);
        from(2, front).send(&request);
        received.recv_timeout(PATIENCE).unwrap();
        assert_eq!(balancer.metric("evenkeel_upstream_picks_total"), 1);
        if protocol == "dns" {
            assert_eq!(connect(front).read(&mut [0]).unwrap(), 0);
            assert_eq!(balancer.drops("denied"), 3);
        }
    }
}

#[test]
fn a_clients_rate_limit_holds_across_ports_workers_and_reloads_and_spares_others() {
    for (protocol, request) in protocols() {
        let ((upstream, received), front) = (UdpUpstream::holding(), free_address());
        let config =
            config(protocol, front, "rate_limit = { rate = '1/m', burst = 5 }", upstream.address);
        let balancer = Balancer::start(&config);
        (0..20).for_each(|_| from(2, front).send(&request));
        until("the excess is dropped", || balancer.drops("rate_limited") == 15);
        balancer.reload(&(config.clone() + "passive.failures = 9"));
        from(2, front).send(&request);
        from(3, front).send(&request);
        (0..6).for_each(|_| drop(received.recv_timeout(PATIENCE).unwrap()));
        until("only the same client is still limited", || balancer.drops("rate_limited") == 16);

        balancer.reload(&config.replace("1/m", "1000/s"));
        from(2, front).send(&request);
        received.recv_timeout(PATIENCE).unwrap();
    }
}

#[test]
fn what_overflows_a_small_receive_buffer_is_counted() {
    for (protocol, request) in protocols() {
        let ((upstream, _received), front) = (UdpUpstream::holding(), free_address());
        let balancer =
            Balancer::start(&config(protocol, front, "receive_buffer = '4KiB'", upstream.address));
        let client = from(1, front);
        balancer.process.while_frozen(|| {
            (0..200).for_each(|_| client.send(&request));
        });
        until("the drops are counted", || balancer.drops("kernel") > 0);
        if protocol != "udp" {
            until("each is either dropped or served", || {
                balancer.drops("kernel") + balancer.metric("evenkeel_listener_queries_total") == 200
            });
        }
    }
}

#[test]
fn a_buffer_larger_than_the_kernel_allows_names_the_sysctl() {
    let balancer =
        Balancer::start(&config("udp", free_address(), "send_buffer = '1GiB'", free_address()));
    balancer.await_log("raise the sysctl net.core.wmem_max");
}
