//! Clients whose connection is tied to one upstream, and may break only if that upstream dies.

use std::io::{self, BufRead, ErrorKind::UnexpectedEof, Read, Write};

use super::{Client, Stream, Transport, assert_not_timeout};
use crate::{kit::*, transfer::Transfer};

pub fn tcp(client: &mut Client<'_>, transport: Transport) {
    let (frontends, since, mut upstream) = (client.shared.frontends, client.snapshot(), None);
    let mut stream = client.connect(
        if transport == Transport::Tls { frontends.secure_tcp } else { frontends.tcp },
        transport,
    );
    if let Err(error) = run_transfers(client, &mut stream, &mut upstream) {
        client.count_loss(&since, upstream, assert_not_timeout(error));
    }
}

/// Runs a WebSocket session. The balancer does not parse the tunnel, so after the handshake this is
/// the TCP session.
pub fn websocket(client: &mut Client<'_>, transport: Transport) {
    let (frontends, since, mut upstream) = (client.shared.frontends, client.snapshot(), None);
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
        client.count_loss(&since, upstream, assert_not_timeout(error));
    }
}

fn run_transfers(
    client: &mut Client<'_>,
    stream: &mut Stream,
    upstream: &mut Option<usize>,
) -> io::Result<()> {
    *upstream = Some(line(stream)?.parse().unwrap());
    let opened = client.snapshot();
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
        // The old process of an upgrade cannot exit before this connection has ended.
        let makes_way = opened.has_upgraded() && client.random.u8(..10) == 0;
        if !client.should_continue() || makes_way {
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
