//! Checks that descriptors and memory stay bounded with a million UDP clients.

use std::{net::UdpSocket, time::Duration};

use crate::kit::*;

fn a_million_clients_leave_descriptors_and_memory_flat(
    protocol: &str,
    script: Script,
    answer: fn(&mut [u8]),
) {
    let (upstreams, front) = ([(); 2].map(|()| free_address()), free_address());
    for address in upstreams {
        answer_quickly(UdpSocket::bind(address).unwrap(), answer);
    }
    let balancer =
        Balancer::start(&(listener(protocol, front, &upstreams) + "rate_limit.rate = '100/s'"));
    let mut crowd = Crowd::new();
    let mut after = |clients| {
        assert_eq!(crowd.run(front, script, clients, Duration::from_secs(600)), Ok(clients));
        (balancer.process.descriptors().len(), balancer.process.resident_kib())
    };
    // The sockets have been replaced once by then, so their tables of IDs have reached full size.
    let (early, late) = (after(200_000), after(800_000));
    println!(
        "{protocol}: (descriptors, KiB) {early:?} after 200,000 clients and {late:?} after a million"
    );
    // Those tables fill and empty in turn, which moves up to 2.4 MiB. The limit is 5 bytes a client.
    assert!(late.0 < early.0 + 100 && late.1 < early.1 + 4096, "{early:?} grew to {late:?}");
}

#[test]
fn a_million_dns_clients_leave_descriptors_and_memory_flat() {
    a_million_clients_leave_descriptors_and_memory_flat("dns", Script::DNS, |query| {
        query[2] |= 0x80
    });
}

#[test]
fn a_million_ntp_clients_leave_descriptors_and_memory_flat() {
    a_million_clients_leave_descriptors_and_memory_flat("ntp", Script::NTP, answer_ntp);
}
