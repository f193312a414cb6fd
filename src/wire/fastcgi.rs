//! The records of FastCGI 1.0, for a web server that has one request at a time on a connection.

/// Reads the records of one response.
#[derive(Default)]
pub struct Decoder {
    header: [u8; HEADER_SIZE],
    /// How much of `header` has arrived.
    header_length: usize,
    content_left: usize,
    padding_left: usize,
    /// Whether the record that ends the request has a `protocolStatus` of refusal.
    is_refused: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    Stdout(&'a [u8]),
    StdoutEnd,
    Stderr(&'a [u8]),
    /// The application has finished with the request, and sends nothing more.
    RequestEnd,
    /// Like `RequestEnd`, but the application has not run the request, as when it is overloaded.
    Refusal,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the upstream sent something other than a FastCGI response; does it speak that protocol?")]
pub struct InvalidRecord;

impl Decoder {
    /// Takes the next event from the start of `input`. Returns `None` once all of it is consumed.
    pub fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<Event<'a>>, InvalidRecord> {
        loop {
            if self.header_length < HEADER_SIZE {
                let part = take(input, HEADER_SIZE - self.header_length);
                self.header[self.header_length..][..part.len()].copy_from_slice(part);
                self.header_length += part.len();
                if self.header_length < HEADER_SIZE {
                    return Ok(None);
                }
                self.read_header()?;
                if self.kind() == STDOUT && self.content_left == 0 {
                    return Ok(Some(Event::StdoutEnd));
                }
            }
            let content = take(input, self.content_left);
            self.content_left -= content.len();
            match self.kind() {
                STDOUT if !content.is_empty() => return Ok(Some(Event::Stdout(content))),
                STDERR if !content.is_empty() => return Ok(Some(Event::Stderr(content))),
                END_REQUEST => self.read_protocol_status(content),
                _ => {}
            }
            self.padding_left -= take(input, self.padding_left).len();
            if self.content_left + self.padding_left > 0 {
                return Ok(None);
            }
            self.header_length = 0;
            if self.kind() == END_REQUEST {
                return Ok(Some(if self.is_refused { Event::Refusal } else { Event::RequestEnd }));
            }
        }
    }

    fn read_header(&mut self) -> Result<(), InvalidRecord> {
        let [VERSION, STDOUT | STDERR | END_REQUEST, 0, REQUEST_ID, high, low, padding, _] =
            self.header
        else {
            return Err(InvalidRecord);
        };
        self.content_left = u16::from_be_bytes([high, low]).into();
        self.padding_left = padding.into();
        Ok(())
    }

    /// Reads `protocolStatus` if it is in `part`, which is the latest piece of the record's content.
    fn read_protocol_status(&mut self, part: &[u8]) {
        let content_length = usize::from(u16::from_be_bytes([self.header[4], self.header[5]]));
        let part_offset = content_length - self.content_left - part.len();
        let index = PROTOCOL_STATUS_OFFSET.checked_sub(part_offset);
        if let Some(status) = index.and_then(|index| part.get(index)) {
            self.is_refused = matches!(*status, CANT_MPX_CONN | OVERLOADED | UNKNOWN_ROLE);
        }
    }

    fn kind(&self) -> u8 {
        self.header[1]
    }
}

/// Takes up to `length` bytes from the start of `input`.
fn take<'a>(input: &mut &'a [u8], length: usize) -> &'a [u8] {
    let (taken, rest) = input.split_at(length.min(input.len()));
    *input = rest;
    taken
}

/// Appends the record that starts a request.
pub(super) fn begin_request(keeps_connection: bool, output: &mut Vec<u8>) {
    output.extend(header(BEGIN_REQUEST, 8));
    output.extend([0, RESPONDER, keeps_connection.into(), 0, 0, 0, 0, 0]);
}

/// Appends a parameter. A length below 128 takes one byte, and any other four.
pub(super) fn pair(name: &[u8], value: &[u8], output: &mut Vec<u8>) {
    for length in [name.len(), value.len()] {
        match u8::try_from(length) {
            Ok(short @ ..128) => output.push(short),
            _ => output.extend((u32::try_from(length).unwrap_or(u32::MAX) | 1 << 31).to_be_bytes()),
        }
    }
    output.extend_from_slice(name);
    output.extend_from_slice(value);
}

/// Appends a part of the request's body.
pub fn stdin(data: &[u8], output: &mut Vec<u8>) {
    for part in data.chunks(STDIN_RECORD) {
        output.extend(header(STDIN, part.len().try_into().unwrap_or(u16::MAX)));
        output.extend_from_slice(part);
    }
}

pub(super) const fn header(kind: u8, length: u16) -> [u8; HEADER_SIZE] {
    let [high, low] = length.to_be_bytes();
    [VERSION, kind, 0, REQUEST_ID, high, low, 0, 0]
}

/// The record that ends the request's body.
pub const STDIN_END: [u8; HEADER_SIZE] = header(STDIN, 0);

const HEADER_SIZE: usize = 8;
const VERSION: u8 = 1;
const REQUEST_ID: u8 = 1;
const RESPONDER: u8 = 1;

// The types of records.
const BEGIN_REQUEST: u8 = 1;
const END_REQUEST: u8 = 3;
pub(super) const PARAMS: u8 = 4;
const STDIN: u8 = 5;
const STDOUT: u8 = 6;
const STDERR: u8 = 7;

/// `protocolStatus` follows the four bytes of `appStatus`.
const PROTOCOL_STATUS_OFFSET: usize = 4;

// The values of `protocolStatus` that refuse a request.
const CANT_MPX_CONN: u8 = 1;
const OVERLOADED: u8 = 2;
const UNKNOWN_ROLE: u8 = 3;

/// The size that nginx gives these records, which every application is known to take.
const STDIN_RECORD: usize = 32 << 10;

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Returns the stdout, the stderr, and whether the request has ended.
    fn decode<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> Option<(Vec<u8>, Vec<u8>, bool)> {
        let mut decoder = Decoder::default();
        let (mut stdout, mut stderr, mut has_ended) = (Vec::new(), Vec::new(), false);
        for mut piece in pieces {
            while let Some(event) = decoder.next(&mut piece).ok()? {
                match event {
                    Event::Stdout(data) => stdout.extend(data),
                    Event::Stderr(data) => stderr.extend(data),
                    Event::StdoutEnd | Event::Refusal => {}
                    Event::RequestEnd => has_ended = true,
                }
            }
            assert!(piece.is_empty());
        }
        Some((stdout, stderr, has_ended))
    }

    proptest! {
        #![proptest_config(crate::wire::seeded())]

        #[test]
        fn a_response_decodes_the_same_however_it_is_split(
            records in prop::collection::vec((any::<bool>(), prop::collection::vec(any::<u8>(), 0..20), 0..8_u8), 0..6),
            piece_size in 1..40_usize,
        ) {
            let (mut stream, mut expected) = (Vec::new(), (Vec::new(), Vec::new(), true));
            for (is_stdout, content, padding) in records {
                let mut header = header(if is_stdout { STDOUT } else { STDERR }, content.len().try_into().unwrap());
                header[6] = padding;
                stream.extend([&header[..], &content, &vec![0; padding.into()]].concat());
                if is_stdout { expected.0.extend(content) } else { expected.1.extend(content) }
            }
            stream.extend([header(END_REQUEST, 8), [0; 8]].concat());
            prop_assert_eq!(decode(stream.chunks(piece_size)), Some(expected));
        }
    }

    #[test]
    fn a_refusal_is_recognised_however_the_record_is_split() {
        for (content, expected) in [
            ([0, 0, 0, 0, OVERLOADED, 0, 0, 0], Event::Refusal),
            ([2, 2, 2, 2, 0, 2, 2, 2], Event::RequestEnd),
        ] {
            let record = [header(END_REQUEST, 8), content].concat();
            for piece_size in 1..=record.len() {
                let mut decoder = Decoder::default();
                let mut pieces = record.chunks(piece_size);
                let event = pieces.find_map(|mut piece| decoder.next(&mut piece).unwrap());
                assert_eq!(event.as_ref(), Some(&expected), "{piece_size}");
            }
        }
    }

    #[test]
    fn an_http_response_is_no_record() {
        assert_eq!(decode([&b"HTTP/1.1 400 Bad Request\r\n"[..]].into_iter()), None);
    }
}
