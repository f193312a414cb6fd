//! Clients of DNS over TCP, TLS and HTTPS. No query may be lost to an upstream's fault, because the
//! balancer resends it.

use std::{
    io::{self, Write},
    time::Duration,
};

use super::{Client, Stream, Transport, assert_not_timeout, datagrams::query, http1::Connection};
use crate::{kit::*, upstream::with_body};

pub fn pipelined(client: &mut Client<'_>, transport: Transport) {
    let frontends = client.shared.frontends;
    let address = if transport == Transport::Tls { frontends.secure_dns } else { frontends.dns };
    let opened = client.snapshot();
    let mut stream = client.connect(address, transport);
    for _ in 0..client.rounds() {
        if let Err(error) = ask_three(client, &mut stream) {
            return client.count_close(&opened, assert_not_timeout(error));
        }
        if !client.should_continue() {
            return;
        }
    }
}

fn ask_three(client: &mut Client<'_>, stream: &mut Stream) -> io::Result<()> {
    let queries = [(); 3].map(|()| query(client));
    stream.get_mut().write_all(&queries.each_ref().map(|query| dns::framed(query)).concat())?;
    // Each query is balanced by itself, so the answers come in any order.
    let mut expected = queries.map(|query| dns::answer(&query, "soak")).to_vec();
    while !expected.is_empty() {
        let answer = dns::read_frame(&mut *stream)?;
        let index = expected.iter().position(|expected| *expected == answer);
        expected.remove(index.unwrap_or_else(|| panic!("{answer:?} answers no open query")));
        client.count_success(2 * answer.len());
    }
    Ok(())
}

pub fn https(client: &mut Client<'_>) {
    let head = "POST /dns-query HTTP/1.1\r\nhost: x\r\ncontent-type: application/dns-message\r\n";
    let mut connection = Connection::open(client, Transport::Tls);
    for _ in 0..client.rounds() {
        let query = query(client);
        connection.send(&with_body(head, &query, false));
        let Some((seen, end)) = connection.receive(client, Duration::ZERO) else { return };
        end.unwrap();
        assert_eq!(seen.status, Some(200));
        assert_eq!(seen.message.body, dns::answer(&query, "soak"));
        client.count_success(2 * query.len());
        if !connection.is_open || !client.should_continue() {
            return;
        }
    }
}
