//! The unidirectional streams of an HTTP/3 connection: each side's control stream, and the
//! QPACK streams (RFC 9114, section 6.2).

use std::{
    rc::Rc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;

use crate::{
    net::quic::{self, RecvStream, SendStream},
    proxy::http::transport::http3::{FrameReader, SharedTable},
    wire::http3::{self, ErrorCode, StreamKind, StreamType},
};

pub struct ControlStreams {
    pub table: SharedTable,
    quic: Rc<quic::Connection>,
    own: SendStream,
    /// Our QPACK decoder stream. It is opened when the client first inserts an entry.
    own_decoder: Option<SendStream>,
    /// The client's streams whose type is not known yet, with what has arrived of it. QUIC's limit
    /// on streams bounds them.
    untyped: Vec<(RecvStream, Vec<u8>)>,
    control: Option<FrameReader>,
    encoder: Option<RecvStream>,
    decoder: Option<RecvStream>,
    decoder_instructions: DecoderInstructions,
}

/// The position in the client's QPACK decoder stream.
#[derive(Default)]
struct DecoderInstructions {
    /// Whether the next byte continues a stream ID.
    is_in_integer: bool,
}

impl ControlStreams {
    /// Opens the server's control stream. Returns `None` if the client does not allow it.
    pub fn open(quic: &Rc<quic::Connection>, max_header_size: usize) -> Option<Self> {
        let mut own = quic.open_unidirectional()?;
        own.queue(http3::control_preface(max_header_size));
        Some(Self {
            table: SharedTable::default(),
            quic: quic.clone(),
            own,
            own_decoder: None,
            untyped: Vec::new(),
            control: None,
            encoder: None,
            decoder: None,
            decoder_instructions: DecoderInstructions::default(),
        })
    }

    /// Returns how many streams we have opened. They are never finished.
    pub fn own_stream_count(&self) -> usize {
        1 + usize::from(self.own_decoder.is_some())
    }

    pub fn add(&mut self, stream: RecvStream) {
        self.untyped.push((stream, Vec::new()));
    }

    /// The next poll sends the frame.
    pub fn send_go_away(&mut self, stream: u64) {
        self.own.queue(http3::go_away(stream));
    }

    /// Reads and writes the streams. Returns `Ready` with an error of the connection.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<ErrorCode> {
        match self.poll_all(cx) {
            Ok(()) => Poll::Pending,
            Err(code) => Poll::Ready(code),
        }
    }

    fn poll_all(&mut self, cx: &mut Context<'_>) -> Result<(), ErrorCode> {
        // `poll_stopped` reports an error of this write below.
        let _ = self.own.try_flush();
        for (mut stream, mut start) in std::mem::take(&mut self.untyped) {
            match poll_type(&mut stream, &mut start, cx) {
                Poll::Pending => self.untyped.push((stream, start)),
                Poll::Ready(Some((kind, rest))) => self.assign(stream, kind, rest)?,
                Poll::Ready(None) => {}
            }
        }
        // The decoder returns no frame for a control stream, so this is the stream's end.
        let has_ended = self.control.as_mut().is_some_and(|frames| frames.poll_next(cx).is_ready());
        if has_ended || self.own.poll_stopped(cx).is_ready() {
            return Err(ErrorCode::ClosedCriticalStream);
        }
        while let Some(instructions) = read_critical(self.encoder.as_mut(), cx)? {
            self.table.borrow_mut().receive(&instructions)?;
        }
        while let Some(instructions) = read_critical(self.decoder.as_mut(), cx)? {
            self.decoder_instructions.check(&instructions)?;
        }
        self.send_acknowledgments(cx)
    }

    /// Writes the table's instructions to our decoder stream.
    fn send_acknowledgments(&mut self, cx: &mut Context<'_>) -> Result<(), ErrorCode> {
        let mut table = self.table.borrow_mut();
        if let Some(stream) = &mut self.own_decoder {
            if stream.poll_stopped(cx).is_ready() {
                return Err(ErrorCode::ClosedCriticalStream);
            }
            if stream.poll_flush(cx).is_pending() {
                let is_stalled = table.unsent_size() > MAX_UNSENT_INSTRUCTIONS;
                return if is_stalled { Err(ErrorCode::ExcessiveLoad) } else { Ok(()) };
            }
        }
        let instructions = table.take_instructions();
        if instructions.is_empty() {
            return Ok(());
        }
        let stream = match &mut self.own_decoder {
            Some(stream) => stream,
            unopened => {
                let mut stream =
                    self.quic.open_unidirectional().ok_or(ErrorCode::GeneralProtocolError)?;
                stream.queue(http3::decoder_preface());
                unopened.insert(stream)
            }
        };
        stream.queue(instructions.into());
        // The next call reports an error of this write.
        let _ = stream.poll_flush(cx);
        Ok(())
    }

    /// `rest` is what has been read after the stream's type.
    fn assign(
        &mut self,
        mut stream: RecvStream,
        kind: StreamType,
        rest: Bytes,
    ) -> Result<(), ErrorCode> {
        match kind {
            StreamType::Control if self.control.is_none() => {
                // A control stream has no field sections, so it must not be cancelled in our table.
                let no_table = SharedTable::default();
                self.control =
                    Some(FrameReader::new(stream, StreamKind::Control, rest, 0, no_table));
            }
            StreamType::QpackEncoder if self.encoder.is_none() => {
                self.table.borrow_mut().receive(&rest)?;
                self.encoder = Some(stream);
            }
            StreamType::QpackDecoder if self.decoder.is_none() => {
                self.decoder_instructions.check(&rest)?;
                self.decoder = Some(stream);
            }
            StreamType::Unknown => stream.stop(ErrorCode::StreamCreationError),
            _ => return Err(ErrorCode::StreamCreationError),
        }
        Ok(())
    }
}

/// Reads a stream's type into `start`, and returns it with the bytes that follow. Returns `None` if
/// the stream ends first.
fn poll_type(
    stream: &mut RecvStream,
    start: &mut Vec<u8>,
    cx: &mut Context<'_>,
) -> Poll<Option<(StreamType, Bytes)>> {
    loop {
        let Ok(Some(bytes)) = ready!(stream.poll_read(cx)) else { return Poll::Ready(None) };
        start.extend_from_slice(&bytes);
        let mut rest = &start[..];
        if let Some(number) = http3::read_varint(&mut rest) {
            return Poll::Ready(Some((number.into(), Bytes::copy_from_slice(rest))));
        }
    }
}

/// Returns what has arrived on a stream that must never end.
fn read_critical(
    stream: Option<&mut RecvStream>,
    cx: &mut Context<'_>,
) -> Result<Option<Bytes>, ErrorCode> {
    match stream.map_or(Poll::Pending, |stream| stream.poll_read(cx)) {
        Poll::Pending => Ok(None),
        Poll::Ready(Ok(Some(bytes))) => Ok(Some(bytes)),
        Poll::Ready(_) => Err(ErrorCode::ClosedCriticalStream),
    }
}

impl DecoderInstructions {
    /// Our responses use no dynamic table, so the only valid instruction is a Stream Cancellation.
    fn check(&mut self, bytes: &[u8]) -> Result<(), ErrorCode> {
        for &byte in bytes {
            self.is_in_integer = match byte {
                _ if self.is_in_integer => byte & 0x80 != 0,
                0x40..0x7f => false,
                0x7f => true,
                _ => return Err(ErrorCode::QpackDecoderStreamError),
            };
        }
        Ok(())
    }
}

/// An instruction takes a few bytes, so a client that leaves this much unread has stopped reading.
const MAX_UNSENT_INSTRUCTIONS: usize = 16 << 10;
