//! QPACK's dynamic table, and its never-indexed lines. The h3 crate uses neither, so these tests
//! write the bytes of RFC 9204 themselves.

use std::{
    io::{Read, Write},
    sync::{Arc, mpsc},
};

use futures_util::future::join_all;

use super::{
    Edge,
    client::{close_code, headers_frame, raw_exchange, raw_head},
    eventually,
};
use crate::kit::{
    http2::{Settings, Upstream, run},
    *,
};

/// A connection whose dynamic table has the one entry `x-key: first`, which has been acknowledged.
struct TableUser {
    quic: quinn::Connection,
    encoder: quinn::SendStream,
    /// The server's decoder stream.
    decoder: quinn::RecvStream,
    /// Dropping the server's control stream would close the connection.
    _control: quinn::RecvStream,
}

impl TableUser {
    async fn connect(edge: &Edge) -> Self {
        Self::over(edge.connector().raw(edge.front).await).await
    }

    async fn over(quic: quinn::Connection) -> Self {
        let control = quic.accept_uni().await.unwrap();
        let mut encoder = quic.open_uni().await.unwrap();
        // These are the stream's type, a capacity of 64, and the insertion.
        encoder.write_all(b"\x02\x3f\x21\x45x-key\x05first").await.unwrap();
        let decoder = quic.accept_uni().await.unwrap();
        let mut user = Self { quic, encoder, decoder, _control: control };
        user.expect(&[DECODER_STREAM, INSERT_COUNT_INCREMENT | 1]).await;
        user
    }

    /// Asserts what comes next on the server's decoder stream.
    async fn expect(&mut self, expected: &[u8]) {
        let mut received = vec![0; expected.len()];
        self.decoder.read_exact(&mut received).await.unwrap();
        assert_eq!(received, expected);
    }
}

/// Returns the HEADERS frame of a GET that has the table's entry number `insertion`, and `lines`.
/// The first entry has the number 1.
fn head_with_entry(insertion: u8, lines: &[u8]) -> Vec<u8> {
    let prefix = [insertion + 1, 0];
    headers_frame(&[&prefix[..], b"\xd1\xd7\xc1\x50\x09localhost\x80", lines].concat())
}

#[test]
fn the_settings_offer_a_table_without_blocked_streams_and_include_a_reserved_one() {
    let edge = Edge::start(free_address(), "http3 = true\nmax_header_size = '8KiB'");
    run(async {
        let quic = edge.connector().raw(edge.front).await;
        let mut preface = [0; 11];
        quic.accept_uni().await.unwrap().read_exact(&mut preface).await.unwrap();
        assert_eq!(&preface, b"\x00\x04\x08\x01\x50\x00\x06\x60\x00\x21\x00");
    });
}

#[test]
fn a_request_that_uses_the_table_is_served_and_acknowledged() {
    let upstream = HttpUpstream::mirror();
    let edge = Edge::start(upstream.address, "http3 = true");
    run(async {
        let mut user = TableUser::connect(&edge).await;
        let answer = raw_exchange(&user.quic, &head_with_entry(1, b"")).await.unwrap();
        assert!(answer.contains("x-key: first"), "{answer}");
        user.expect(&[SECTION_ACKNOWLEDGMENT]).await;

        // Stream 4 does not use the table, and gets no acknowledgment.
        raw_exchange(&user.quic, &raw_head(b"")).await.unwrap();
        // The second entry takes its name from the first, and evicts that.
        user.encoder.write_all(b"\x80\x06second").await.unwrap();
        user.expect(&[INSERT_COUNT_INCREMENT | 1]).await;
        let answer = raw_exchange(&user.quic, &head_with_entry(2, b"")).await.unwrap();
        assert!(answer.contains("x-key: second"), "{answer}");
        user.expect(&[SECTION_ACKNOWLEDGMENT | 8]).await;
    });
}

#[test]
fn a_reference_to_an_entry_that_has_not_arrived_or_is_evicted_closes_the_connection() {
    let upstream = HttpUpstream::named("a");
    let edge = Edge::start(upstream.address, "http3 = true");
    run(async {
        for insertion in [1, 3] {
            let mut user = TableUser::connect(&edge).await;
            user.encoder.write_all(b"\x80\x06second").await.unwrap();
            user.expect(&[INSERT_COUNT_INCREMENT | 1]).await;
            assert!(raw_exchange(&user.quic, &head_with_entry(insertion, b"")).await.is_err());
            assert_eq!(close_code(&user.quic).await, 0x200);
        }
    });
    assert_eq!(upstream.requests(), 0);
}

#[test]
fn trailers_that_use_the_table_are_acknowledged_once() {
    let (upstream, seen) = Upstream::recording(Settings::default());
    let edge = Edge::before_http2(upstream.address, "http3 = true");
    run(async {
        let mut user = TableUser::connect(&edge).await;
        // Trailers are decoded ahead of the last data only if there is a `content-length`.
        for (stream, length) in [(0, &b"\x54\x012"[..]), (4, b""), (8, b"\x54\x012")] {
            let trailers = headers_frame(b"\x02\x00\x80");
            let request = [&raw_head(length)[..], b"\x00\x02ab", &trailers].concat();
            assert!(raw_exchange(&user.quic, &request).await.unwrap().ends_with("ab"));
            user.expect(&[SECTION_ACKNOWLEDGMENT | stream]).await;
        }
    });
    let seen = seen.lock().unwrap();
    let values: Vec<_> =
        seen.iter().map(|seen| &seen.trailers.as_ref().unwrap()["x-key"]).collect();
    assert_eq!(values, ["first"; 3]);
}

#[test]
fn a_stream_whose_section_is_not_decoded_is_cancelled() {
    let upstream = HttpUpstream::named("a");
    let edge = Edge::start(upstream.address, "http3 = true\nmax_header_size = '8KiB'");
    run(async {
        let mut user = TableUser::connect(&edge).await;
        let (mut sending, _receiving) = user.quic.open_bi().await.unwrap();
        sending.write_all(&head_with_entry(1, b"")[..5]).await.unwrap();
        sending.reset(0x10c_u32.into()).unwrap();
        user.expect(&[STREAM_CANCELLATION]).await;

        // The first has a name in upper case. The second is small until it has been decoded.
        for (stream, lines, status) in [(4, &b"\x21X\x011"[..], "400"), (8, &[0x80; 300], "431")] {
            let answer = raw_exchange(&user.quic, &head_with_entry(1, lines)).await.unwrap();
            assert!(answer.contains(status), "{answer}");
            user.expect(&[STREAM_CANCELLATION | stream]).await;
        }
    });
    assert_eq!(upstream.requests(), 0);
}

#[test]
fn a_client_that_stops_the_decoder_stream_loses_its_connection() {
    let edge = Edge::start(free_address(), "http3 = true");
    run(async {
        let mut user = TableUser::connect(&edge).await;
        user.decoder.stop(0x100_u32.into()).unwrap();
        assert_eq!(close_code(&user.quic).await, 0x104);
    });
}

#[test]
fn a_client_that_leaves_16_kib_of_the_decoder_stream_unread_loses_its_connection() {
    let edge = Edge::start(free_address(), "http3 = true\nroute = [{ path = '/', respond = 204 }]");
    run(async {
        let mut connector = edge.connector();
        let mut transport = quinn::TransportConfig::default();
        transport.stream_receive_window(256_u32.into());
        connector.config.transport_config(Arc::new(transport));
        let user = TableUser::over(connector.raw(edge.front).await).await;
        let head = head_with_entry(1, b"");
        let mut served = 0;
        while served < 6000 && user.quic.close_reason().is_none() {
            let answers = join_all((0..50).map(|_| raw_exchange(&user.quic, &head))).await;
            served += answers.iter().flatten().count();
        }
        // The acknowledgments of about 5,200 requests fill the window and the 16 KiB.
        assert!((5000..6000).contains(&served), "{served}");
        assert_eq!(close_code(&user.quic).await, 0x107);
    });
}

#[test]
fn a_never_indexed_line_stays_so_for_an_http2_upstream() {
    let (sender, blocks) = mpsc::channel();
    let upstream = TcpUpstream::scripted(move |mut stream| {
        const EMPTY_SETTINGS: &[u8] = b"\0\0\0\x04\0\0\0\0\0";
        const HEADERS: u8 = 1;
        stream.write_all(EMPTY_SETTINGS)?;
        stream.read_exact(&mut [0; 24])?;
        loop {
            let mut header = [0; 9];
            stream.read_exact(&mut header)?;
            let mut payload = vec![0; u16::from_be_bytes([header[1], header[2]]).into()];
            stream.read_exact(&mut payload)?;
            if header[3] == HEADERS {
                let _ = sender.send(payload);
            }
        }
    });
    let edge = Edge::before_http2(upstream.address, "http3 = true");
    let mut block = Vec::new();
    run(async {
        let quic = edge.connector().raw(edge.front).await;
        let (mut sending, _receiving) = quic.open_bi().await.unwrap();
        // These are `referer` and one of two cookies with the bit, and `link` without it.
        sending.write_all(&raw_head(b"\x7d\x01a\x75\x01b\x55\x01c\x5b\x01d")).await.unwrap();
        sending.finish().unwrap();
        eventually("the upstream has the request", || {
            block = blocks.try_recv().unwrap_or_default();
            !block.is_empty()
        })
        .await;
    });
    // HPACK starts a never-indexed line with 0x1f, and then has its static index less 15.
    let is_never_indexed = |index: u8| block.windows(2).any(|pair| pair == [0x1f, index - 15]);
    let [referer, cookie, link] = [51, 32, 45].map(is_never_indexed);
    assert!(referer && cookie && !link, "{block:x?}");
}

const DECODER_STREAM: u8 = 3;

// The first bits of each instruction on the decoder stream.
const SECTION_ACKNOWLEDGMENT: u8 = 0x80;
const STREAM_CANCELLATION: u8 = 0x40;
const INSERT_COUNT_INCREMENT: u8 = 0x00;
