//! HTTP/1.1 clients.

use std::io::{self, BufRead, Read, Write};

use super::{
    Client, Wrap, unless_hung,
    web::{Call, Seen},
};
use crate::{kit::*, upstream::with_body};

pub fn session(client: &mut Client<'_>, wrap: Wrap) {
    let fronts = client.world.fronts;
    let mut stream =
        client.connect(if wrap == Wrap::Tls { fronts.https } else { fronts.http }, wrap);
    for _ in 0..client.rounds() {
        let call = Call::random(client);
        let head = format!("{} {} HTTP/1.1\r\nhost: x\r\n", call.method, call.path);
        let request = with_body(&head, call.order.request(), client.random.bool());
        if call.is_abandoned {
            let length = request.len().min(client.random.usize(..2 * request.len()));
            let _ = stream.get_mut().write_all(&request[..length]);
            return let_pass(client.random.u64(..3));
        }
        let mut seen = Seen::default();
        let end = stream.get_mut().write_all(&request).and_then(|()| read(&mut stream, &mut seen));
        if !call.judge(client, client.ip, &seen, end.map_err(unless_hung)) || !client.goes_on() {
            return;
        }
    }
}

fn read(stream: &mut impl BufRead, seen: &mut Seen) -> io::Result<()> {
    let head = Message::read_head(stream)?;
    seen.status = Some(head.status());
    seen.receipt = head.header("x-receipt").map(str::to_owned);
    seen.upstream = head.header("x-upstream").map(|name| name.parse().unwrap());
    if let Some(length) = head.header("content-length") {
        let mut body = stream.take(length.parse().unwrap());
        body.read_to_end(&mut seen.body)?;
        return if body.limit() == 0 { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) };
    }
    while let Some(chunk) = read_chunk(stream)? {
        seen.body.extend(chunk);
    }
    let mut end = [0; 2];
    stream.read_exact(&mut end).map(|()| assert_eq!(&end, b"\r\n"))
}
