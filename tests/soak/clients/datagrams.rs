//! UDP clients. A duplicated or misdirected reply is read as the reply to the next request, and so
//! fails the soak.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::Client;
use crate::{kit::*, transfer::Transfer};

/// Sends DNS queries. None may be lost, whatever happens to an upstream, because the balancer
/// resends them.
pub fn dns(client: &mut Client<'_>) {
    let socket = UdpClient::between(client.ip.into(), client.shared.frontends.dns);
    for _ in 0..client.rounds() {
        let mut queries = Vec::from([(); 4].map(|()| query(client)));
        for query in &queries {
            socket.send(query);
        }
        while !queries.is_empty() {
            let reply = socket.receive();
            let index = queries.iter().position(|query| reply == dns::answer(query, "soak"));
            queries.swap_remove(index.expect("the answer matches none of this client's queries"));
            client.count_success(2 * reply.len());
        }
        if !client.should_continue() {
            return;
        }
    }
}

/// Returns a query for a random name. It has one of only four IDs, so that IDs often collide.
pub fn query(client: &mut Client<'_>) -> Vec<u8> {
    dns::query(client.random.u16(..4), &format!("{:x}.test", client.random.u64(..)), dns::A)
}

pub fn ntp(client: &mut Client<'_>) {
    // Half of the requests have the same timestamp, and differ only in the bytes after the header.
    let request = |client: &mut Client<'_>| {
        let transmit = if client.random.bool() { 0 } else { client.random.u64(..) };
        [ntp::request(transmit), client.random.u128(..).to_be_bytes().into()].concat()
    };
    session(client, client.shared.frontends.ntp, request, |request, reply| {
        reply[24..32] == request[40..48] && reply[48..] == request[48..]
    });
}

pub fn udp(client: &mut Client<'_>) {
    let request = |client: &mut Client<'_>| {
        let transfer = Transfer::random(&mut client.random);
        Transfer { up: 8 + transfer.up % 60_000, ..transfer }.request().to_vec()
    };
    session(client, client.shared.frontends.udp, request, |request, reply| request == reply);
}

/// Runs a UDP or NTP session. The balancer does not resend these datagrams, so one may be lost if
/// its upstream dies.
fn session(
    client: &mut Client<'_>,
    front: SocketAddr,
    request: fn(&mut Client<'_>) -> Vec<u8>,
    is_reply: fn(&[u8], &[u8]) -> bool,
) {
    let socket = UdpClient::between(client.ip.into(), front);
    for _ in 0..client.rounds() {
        let (request, since, sent) = (request(client), client.snapshot(), Instant::now());
        socket.send(&request);
        let reply = loop {
            match socket.receive_within(Duration::from_millis(500)) {
                Some((reply, _)) => break reply,
                None if !since.has_died(None) && sent.elapsed() < PATIENCE => {}
                None => {
                    client.count_loss(&since, None, "a datagram");
                    // The reply may just be late. Keep the socket open, so that no new socket gets
                    // its port.
                    client.abandoned_sockets.truncate(8);
                    return client.abandoned_sockets.push_front(socket);
                }
            }
        };
        assert!(is_reply(&request, &reply), "the reply does not match this client's datagram");
        client.count_success(request.len() + reply.len());
        if !client.should_continue() {
            return;
        }
    }
}
