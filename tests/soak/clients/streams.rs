//! Clients whose connection is tied to one upstream, and may break only if that upstream dies.

use std::io::{self, BufRead, BufReader, ErrorKind::UnexpectedEof, Read, Write};

use super::{Client, Connection, Transport, assert_not_timeout};
use crate::{kit::*, transfer::Transfer};

type Stream = BufReader<Box<dyn Connection>>;

pub fn tcp(client: &mut Client<'_>, transport: Transport) {
    let (frontends, since, mut upstream) = (client.shared.frontends, client.death_snapshot(), None);
    let mut stream = client.connect(
        if transport == Transport::Tls { frontends.secure_tcp } else { frontends.tcp },
        transport,
    );
    if let Err(error) = run_transfers(client, &mut stream, &mut upstream) {
        client.count_loss(since, upstream, assert_not_timeout(error));
    }
}

/// Runs a WebSocket session. The balancer does not parse the tunnel, so after the handshake this is
/// the TCP session.
pub fn websocket(client: &mut Client<'_>, transport: Transport) {
    let (frontends, since, mut upstream) = (client.shared.frontends, client.death_snapshot(), None);
    let mut stream = client.connect(
        if transport == Transport::Tls { frontends.https } else { frontends.http },
        transport,
    );
    let head = "GET / HTTP/1.1\r\nhost: x\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
    stream.get_mut().write_all(head.as_bytes()).unwrap();
    let outcome = Message::read_head(&mut stream).and_then(|response| {
        assert_eq!(response.status(), 101);
        run_transfers(client, &mut stream, &mut upstream)
    });
    if let Err(error) = outcome {
        client.count_loss(since, upstream, assert_not_timeout(error));
    }
}

fn run_transfers(
    client: &mut Client<'_>,
    stream: &mut Stream,
    upstream: &mut Option<usize>,
) -> io::Result<()> {
    *upstream = Some(line(stream)?.parse().unwrap());
    for _ in 0..client.rounds() {
        let transfer = Transfer::random(&mut client.random);
        stream
            .get_mut()
            .write_all(&[format!("{transfer}\n").as_bytes(), transfer.request()].concat())?;
        assert_eq!(line(stream)?, transfer.to_string());
        let mut body = Vec::new();
        let read = stream.take(transfer.down as u64).read_to_end(&mut body);
        if !transfer.is_answered_by(&body) {
            return read.and(Err(UnexpectedEof.into()));
        }
        client.count_success(transfer.up + transfer.down);
        if !client.should_continue() {
            break;
        }
    }
    stream.get_mut().end_writing()?;
    let last = io::read_to_string(stream)?;
    assert!("goodbye".starts_with(&last), "{last:?} came after the end");
    if last == "goodbye" { Ok(()) } else { Err(UnexpectedEof.into()) }
}

fn line(stream: &mut Stream) -> io::Result<String> {
    let mut line = String::new();
    stream.read_line(&mut line)?;
    line.strip_suffix('\n').map(str::to_owned).ok_or(UnexpectedEof.into())
}

pub fn dns(client: &mut Client<'_>) {
    let since = client.death_snapshot();
    let mut stream = client.connect(client.shared.frontends.dns, Transport::Plain);
    let mut ask = |client: &mut Client<'_>| {
        let queries = [(); 3].map(|()| super::datagrams::query(client));
        stream.get_mut().write_all(&queries.each_ref().map(|query| dns::framed(query)).concat())?;
        // Each query is balanced by itself, so the answers come in any order.
        let mut expected = queries.map(|query| dns::answer(&query, "soak")).to_vec();
        while !expected.is_empty() {
            let answer = dns::read_frame(&mut stream)?;
            let index = expected.iter().position(|expected| *expected == answer);
            expected.remove(index.unwrap_or_else(|| panic!("{answer:?} answers no open query")));
            client.count_success(2 * answer.len());
        }
        Ok(client.should_continue())
    };
    for _ in 0..client.rounds() {
        match ask(client) {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) => return client.count_loss(since, None, assert_not_timeout(error)),
        }
    }
}
