//! Passes one exchange on with hyper, and again without, to see that the peers get the same.

#![allow(
    clippy::unwrap_used,
    clippy::missing_panics_doc,
    reason = "a panic is how a difference is told"
)]

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    pin::{Pin, pin},
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client, server, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{
    Case, LONGEST_REQUEST, LONGEST_RESPONSE_HEAD, Then,
    read::{self, Reply},
    write::{self, Asked, Framing, Size},
};

/// `bytes` are a request, a zero, and its response. Panics where the two ways differ, and says whether both were plain.
#[must_use]
pub fn compare_http_paths(bytes: &[u8]) -> bool {
    let mut parts = bytes.splitn(2, |&byte| byte == 0);
    let (request, response) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    [Case::Lower, Case::Kept].map(|case| compare(request, response, case)) == [true; 2]
}

fn compare(request: &[u8], response: &[u8], case: Case) -> bool {
    let Some((plain, client_then)) =
        read::request(&Bytes::copy_from_slice(request), LONGEST_REQUEST, case)
    else {
        return false;
    };
    let theirs = through_hyper(request, response, case);
    let (head, body) = plain.into_parts();
    // A whole URL is cut down to its path before it gets this far.
    let Some((text, link_then)) = write::request(&head, body.len() as u64, case) else {
        return false;
    };
    assert_eq!(shown(&[&text[..], &body].concat()), shown(&theirs.upstream.written.borrow()));

    let mut rest = Bytes::copy_from_slice(response);
    let (plain, upstream_then) = loop {
        match read::response(&rest, &head.method, case) {
            Reply::Plain(response, then) => break (response, then),
            Reply::Interim(length) => rest = rest.slice(length..),
            Reply::Partial | Reply::Other(_) => return false,
        }
    };
    let (mut reply, body) = plain.into_parts();
    pass_on(&mut reply);
    let size = if body.is_empty() { Size::Nothing } else { Size::Exact(body.len() as u64) };
    let (text, framing, then) =
        write::response(&reply, size, Asked { method: &head.method, then: client_then, case });
    assert_eq!(framing, Framing::Length(body.len() as u64));
    assert_eq!(shown(&[&text[..], &body].concat()), shown(&theirs.client.written.borrow()));
    assert_eq!((then, link_then.and(upstream_then)), (theirs.client_then, theirs.upstream_then));
    true
}

/// Leaves out what is about one hop.
fn pass_on(head: &mut http::response::Parts) {
    head.headers.remove(http::header::CONNECTION);
}

/// Without the time of day, which moves on.
fn shown(bytes: &[u8]) -> String {
    let lines = bytes.split_inclusive(|&byte| byte == b'\n');
    let undated = lines
        .map(|line| if line.ends_with(b" GMT\r\n") { line.get(..5).unwrap_or(line) } else { line });
    undated.map(|line| line.escape_ascii().to_string()).collect()
}

struct Outcome {
    client: Peer,
    upstream: Peer,
    client_then: Then,
    upstream_then: Then,
}

fn through_hyper(request: &[u8], response: &[u8], case: Case) -> Outcome {
    let (client, upstream) = (Peer::saying(request), Peer::saying(b""));
    let upstream_then = RefCell::new(Then::Close);
    let forward = async |request: Request<Incoming>| -> hyper::Result<Response<Full<Bytes>>> {
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, Full::new(body.collect().await?.to_bytes()));
        let (mut sender, mut link) = client::conn::http1::Builder::new()
            .max_header_size(LONGEST_RESPONSE_HEAD)
            .preserve_header_case(case == Case::Kept)
            .title_case_headers(case == Case::Kept)
            .handshake(TokioIo::new(&upstream))
            .await?;
        let mut asking = pin!(sender.send_request(request));
        let mut is_open = settle(&mut link).is_pending();
        upstream.unread.replace(response.to_vec());
        is_open = is_open && settle(&mut link).is_pending();
        let (mut head, body) = asking.as_mut().await?.into_parts();
        let mut body = pin!(body.collect());
        let body = poll_fn(|cx| {
            is_open = is_open && settle(&mut link).is_pending();
            body.as_mut().poll(cx)
        });
        let body = body.await?.to_bytes();
        if is_open && settle(&mut link).is_pending() {
            upstream_then.replace(Then::GoOn);
        }
        pass_on(&mut head);
        Ok(Response::from_parts(head, Full::new(body)))
    };
    let mut served = server::conn::http1::Builder::new()
        .header_read_timeout(None)
        .preserve_header_case(case == Case::Kept)
        .title_case_headers(case == Case::Kept)
        .serve_connection(TokioIo::new(&client), service_fn(&forward));
    let client_then = if settle(&mut served).is_pending() { Then::GoOn } else { Then::Close };
    drop(served);
    Outcome { client_then, upstream_then: upstream_then.into_inner(), client, upstream }
}

/// Polls until nothing more can come of it.
fn settle<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    let cx = &mut Context::from_waker(Waker::noop());
    (0..16).map(|_| Pin::new(&mut *future).poll(cx)).find(Poll::is_ready).unwrap_or(Poll::Pending)
}

/// One that never hangs up.
struct Peer {
    unread: RefCell<Vec<u8>>,
    written: RefCell<Vec<u8>>,
}

impl Peer {
    fn saying(bytes: &[u8]) -> Self {
        Self { unread: bytes.to_vec().into(), written: RefCell::default() }
    }
}

impl AsyncRead for &Peer {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut unread = self.unread.borrow_mut();
        let length = unread.len().min(buffer.remaining());
        buffer.put_slice(unread.drain(..length).as_slice());
        if length == 0 { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

impl AsyncWrite for &Peer {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.written.borrow_mut().extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        sample::{Index, select},
        test_runner::TestRunner,
    };

    use super::*;

    fn message(starts: &'static str) -> impl Strategy<Value = Vec<u8>> {
        const LINES: &str = "Host: a|host:b |X-a: 1|x-A:\t2|X-Empty:|ETag: \"é\"|Date: Sat, 01 Jan 2000 00:00:00 GMT|Cookie: a=b|Cookie: c=d|\
            Connection: close|connection: Keep-Alive|Trailer: x|trailer: y|Keep-Alive: timeout=5|Accept: */*|X_b.c: d";
        const ODD_LINES: &str = "Connection: close, x-a|Content-Length: 3|Content-Length: +3|Content-Length: 3, 3|Content-Length: 03|\
            Content-Length: 99999999999999999999|Transfer-Encoding: chunked|Expect: 100-continue|Upgrade: h2c|TE: trailers| folded|X-a : 1";
        let any_of = |texts: &'static str| select(texts.split('|').collect::<Vec<_>>());
        let lines = vec(prop_oneof![12 => any_of(LINES), 1 => any_of(ODD_LINES)], 0..7);
        let damage = proptest::option::weighted(
            0.2,
            (any::<Index>(), select(&b"\r\n \t:,\x7f\xff0a#?"[..])),
        );
        (any_of(starts), lines, any_of("|||abc"), any_of("\r\n|\r\n|\r\n|\n"), damage).prop_map(
            |(start, lines, body, end, damage)| {
                let length = format!("content-length: {}", body.len());
                let mut bytes =
                    [&[start][..], &lines, &[&length, "", body]].concat().join(end).into_bytes();
                if let Some((place, byte)) = damage {
                    *place.get_mut(&mut bytes) = byte;
                }
                bytes
            },
        )
    }

    #[test]
    fn whatever_is_taken_for_plain_is_passed_on_just_as_hyper_would() {
        let requests = message(
            "GET / HTTP/1.1|HEAD /a?b HTTP/1.1|POST /é#c HTTP/1.1|OPTIONS * HTTP/1.1|PURGE //a/../%zz? HTTP/1.1|GET / HTTP/1.0",
        );
        let responses = message(
            "HTTP/1.1 200 OK|HTTP/1.1 200|HTTP/1.1 404 Gone|HTTP/1.1 204 No Content|HTTP/1.1 304 é|HTTP/1.1 799 |HTTP/1.0 200 OK|\
             HTTP/1.1 103 Hint\r\nlink: a\r\n\r\nHTTP/1.1 200 OK|HTTP/1.1 101 Switching Protocols",
        );
        let plain = RefCell::new(0);
        let check = |(request, response): (Vec<u8>, Vec<u8>)| {
            *plain.borrow_mut() += u32::from(compare_http_paths(&[request, response].join(&0)));
            Ok(())
        };
        TestRunner::new(crate::wire::seeded()).run(&(requests, responses), check).unwrap();
        assert!(plain.take() > 300, "too few exchanges were plain to prove anything");
    }
}
