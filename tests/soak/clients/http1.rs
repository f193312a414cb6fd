//! HTTP/1.1 clients.

use std::io::{self, BufRead, Read, Write};

use super::{
    Client, Transport, assert_not_timeout,
    web::{Call, PartialResponse},
};
use crate::{kit::*, upstream::with_body};

pub fn session(client: &mut Client<'_>, transport: Transport) {
    let frontends = client.shared.frontends;
    let mut stream = client.connect(
        if transport == Transport::Tls { frontends.https } else { frontends.http },
        transport,
    );
    for _ in 0..client.rounds() {
        let call = Call::random(client);
        let head = format!("{} {} HTTP/1.1\r\nhost: x\r\n", call.method, call.path);
        let request = with_body(&head, call.transfer.request(), client.random.bool());
        if call.is_abandoned {
            let length = request.len().min(client.random.usize(..2 * request.len()));
            let _ = stream.get_mut().write_all(&request[..length]);
            return let_pass(client.random.u64(..3));
        }
        let mut seen = PartialResponse::default();
        let end = stream.get_mut().write_all(&request).and_then(|()| read(&mut stream, &mut seen));
        if !call.check_outcome(client, client.ip, &seen, &end.map_err(assert_not_timeout))
            || !client.should_continue()
        {
            return;
        }
    }
}

fn read(stream: &mut impl BufRead, seen: &mut PartialResponse) -> io::Result<()> {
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
