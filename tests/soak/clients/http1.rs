//! HTTP/1.1 clients.

use std::{
    io::{self, BufRead, Read, Write},
    thread::sleep,
    time::Duration,
};

use super::{
    Client, Stream, Transport, assert_not_timeout,
    web::{Call, IdleTimer, PartialResponse},
};
use crate::{kit::*, upstream::with_body};

pub struct Connection<'a> {
    stream: Stream,
    idle: IdleTimer<'a>,
    /// Whether the connection can take another request.
    pub is_open: bool,
}

pub fn session(client: &mut Client<'_>, transport: Transport) {
    let mut connection = Connection::open(client, transport);
    for _ in 0..client.rounds() {
        let call = Call::random(client);
        let request = encode(&call, "", client.random.bool());
        if call.is_abandoned {
            let length = request.len().min(client.random.usize(..2 * request.len()));
            connection.send(&request[..length]);
            return let_pass(client.random.u64(..3));
        }
        connection.send(&request);
        connection.finish(client, &call);
        if !connection.is_open || !client.should_continue() {
            return;
        }
    }
}

/// Returns the bytes of a request. `headers` has lines such as `"x: y\r\n"`.
pub fn encode(call: &Call<'_>, headers: &str, in_chunks: bool) -> Vec<u8> {
    let head = format!("{} {} HTTP/1.1\r\nhost: x\r\n{headers}", call.method, call.path());
    with_body(&head, call.transfer.request(), in_chunks)
}

impl<'a> Connection<'a> {
    pub fn open(client: &Client<'a>, transport: Transport) -> Self {
        let frontends = client.shared.frontends;
        let address = if transport == Transport::Tls { frontends.https } else { frontends.http };
        let idle = IdleTimer::start(client);
        Self { stream: client.connect(address, transport), idle, is_open: true }
    }

    /// Sends a request, or its start.
    pub fn send(&mut self, bytes: &[u8]) {
        self.idle.begin_request();
        self.send_more(bytes);
    }

    /// A failed write is left for the read to report, because an early response may have arrived.
    pub fn send_more(&mut self, bytes: &[u8]) {
        let _ = self.stream.get_mut().write_all(bytes).map_err(assert_not_timeout);
    }

    /// Reads and checks the response to `call`. Returns it if the call has succeeded.
    pub fn finish(&mut self, client: &Client<'_>, call: &Call<'_>) -> Option<PartialResponse> {
        let (seen, end) = self.receive(client, call.stall)?;
        call.check_outcome(client, &seen, &end).then_some(seen)
    }

    /// Reads a response. Returns `None` if an upgrade has closed the connection while it was idle.
    pub fn receive(
        &mut self,
        client: &Client<'_>,
        stall: Duration,
    ) -> Option<(PartialResponse, io::Result<()>)> {
        let mut seen = PartialResponse::default();
        let end = read(&mut self.stream, stall, &mut seen).map_err(assert_not_timeout);
        self.is_open = end.is_ok()
            && seen.status == Some(200)
            && seen.message.header("connection") != Some("close");
        if seen.status.is_none() && self.idle.may_have_expired() {
            client.count_close(&self.idle.opened, end);
            return None;
        }
        Some((seen, end))
    }
}

fn read(stream: &mut impl BufRead, stall: Duration, seen: &mut PartialResponse) -> io::Result<()> {
    seen.message = Message::read_head(stream)?;
    seen.status = Some(seen.message.status());
    sleep(stall);
    if let Some(length) = seen.message.header("content-length") {
        let mut body = stream.take(length.parse().unwrap());
        body.read_to_end(&mut seen.message.body)?;
        return if body.limit() == 0 { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) };
    }
    while let Some(chunk) = read_chunk(stream)? {
        seen.message.body.extend(chunk);
    }
    let mut end = [0; 2];
    stream.read_exact(&mut end).map(|()| assert_eq!(&end, b"\r\n"))
}
