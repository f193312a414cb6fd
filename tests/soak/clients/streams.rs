//! Connections that keep one upstream, and so may end only with it.

use std::io::{self, BufRead, BufReader, ErrorKind::UnexpectedEof, Read, Write};

use super::{Client, Connection, Wrap, unless_hung};
use crate::{kit::*, order::Order};

type Stream = BufReader<Box<dyn Connection>>;

pub fn tcp(client: &mut Client<'_>, wrap: Wrap) {
    let (fronts, since, mut upstream) = (client.world.fronts, client.since_now(), None);
    let mut stream =
        client.connect(if wrap == Wrap::Tls { fronts.secure_tcp } else { fronts.tcp }, wrap);
    if let Err(error) = converse(client, &mut stream, &mut upstream) {
        client.count_loss(since, upstream, unless_hung(error));
    }
}

/// The balancer does not look into the tunnel, so what follows the handshake is the same as over TCP.
pub fn websocket(client: &mut Client<'_>, wrap: Wrap) {
    let (fronts, since, mut upstream) = (client.world.fronts, client.since_now(), None);
    let mut stream =
        client.connect(if wrap == Wrap::Tls { fronts.https } else { fronts.http }, wrap);
    let head = "GET / HTTP/1.1\r\nhost: x\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
    stream.get_mut().write_all(head.as_bytes()).unwrap();
    let outcome = Message::read_head(&mut stream).and_then(|response| {
        assert_eq!(response.status(), 101);
        converse(client, &mut stream, &mut upstream)
    });
    if let Err(error) = outcome {
        client.count_loss(since, upstream, unless_hung(error));
    }
}

fn converse(
    client: &mut Client<'_>,
    stream: &mut Stream,
    upstream: &mut Option<usize>,
) -> io::Result<()> {
    *upstream = Some(line(stream)?.parse().unwrap());
    for _ in 0..client.rounds() {
        let order = Order::random(&mut client.random);
        stream.get_mut().write_all(&[format!("{order}\n").as_bytes(), order.request()].concat())?;
        assert_eq!(line(stream)?, order.to_string());
        let mut body = Vec::new();
        let read = stream.take(order.down as u64).read_to_end(&mut body);
        if !order.is_answered_by(&body) {
            return read.and(Err(UnexpectedEof.into()));
        }
        client.count_whole(order.up + order.down);
        if !client.goes_on() {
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
    let since = client.since_now();
    let mut stream = client.connect(client.world.fronts.dns, Wrap::Plain);
    let mut ask = |client: &mut Client<'_>| {
        let queries = [(); 3].map(|()| super::datagrams::query(client));
        stream.get_mut().write_all(&queries.each_ref().map(|query| dns::framed(query)).concat())?;
        for query in queries {
            assert_eq!(dns::read_frame(&mut stream)?, dns::answer(&query, "soak"));
            client.count_whole(2 * query.len());
        }
        Ok(client.goes_on())
    };
    for _ in 0..client.rounds() {
        match ask(client) {
            Ok(true) => {}
            Ok(false) => return,
            Err(error) => return client.count_loss(since, None, unless_hung(error)),
        }
    }
}
