//! Checks for what an application sends: FastCGI records, the head of a CGI response, a gRPC
//! health status, and a body that is searched for server-side includes or by `sub_filter`.

use http::{HeaderMap, HeaderValue};
use prost::Message;

use crate::{
    health_check::check_grpc_response,
    proxy::http::Replacer,
    wire::{
        fastcgi::{Decoder, Event},
        http::{
            Header, ResponseHead,
            encode::{Case, HeadWriter},
            parse,
        },
        ssi::{self, Token},
    },
};

/// Checks that records, includes and replacements are the same however the input is split, and
/// that a CGI head is forwarded with the lines that were read and no others.
pub fn responses(bytes: &[u8]) {
    let piece_size = 1 + bytes.len() / MAX_PIECES;
    fastcgi(bytes, piece_size);
    cgi_head(bytes);
    grpc_health(bytes);
    assert_eq!(ssi_tokens(bytes, piece_size), ssi_tokens(bytes, usize::MAX));
    sub_filter(bytes, piece_size);
}

/// What a FastCGI application has sent, up to the end of the request or the first invalid record.
#[derive(Debug, Default, PartialEq)]
struct Output {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    /// The length of `stdout` at each record that ends it.
    stdout_ends: Vec<usize>,
    has_ended: bool,
    is_invalid: bool,
}

fn fastcgi(bytes: &[u8], piece_size: usize) {
    assert_eq!(read_records(bytes, piece_size), read_records(bytes, usize::MAX));

    // Any bytes survive as the content of records, with any padding.
    let record = |content: &[u8]| {
        let [high, low] = u16::try_from(content.len()).unwrap().to_be_bytes();
        let padding = content[0];
        [&[1, 6, 0, 1, high, low, padding, 0], content, &vec![0; padding.into()]].concat()
    };
    let records: Vec<_> = bytes.chunks(RECORD_SIZE).flat_map(record).collect();
    let expected = Output { stdout: bytes.to_vec(), ..Output::default() };
    assert_eq!(read_records(&records, piece_size), expected);
}

fn read_records(bytes: &[u8], piece_size: usize) -> Output {
    let mut decoder = Decoder::default();
    let mut output = Output::default();
    for mut piece in bytes.chunks(piece_size) {
        while let Some(event) = decoder.next(&mut piece).transpose() {
            match event {
                Ok(Event::Stdout(data)) => output.stdout.extend(data),
                Ok(Event::Stderr(data)) => output.stderr.extend(data),
                Ok(Event::StdoutEnd) => output.stdout_ends.push(output.stdout.len()),
                Ok(Event::RequestEnd | Event::Refusal) => {
                    return Output { has_ended: true, ..output };
                }
                Err(_) => return Output { is_invalid: true, ..output },
            }
        }
        assert!(piece.is_empty());
    }
    output
}

fn cgi_head(bytes: &[u8]) {
    let Ok(Some(head)) = parse::cgi_response(bytes) else { return };
    let size = head.size;
    assert!(!matches!(parse::cgi_response(&bytes[..size - 1]), Ok(Some(_))));
    assert!(parse::may_be_complete(&bytes[..size], size - 1));
    assert!(!head.headers.contains(Header::TransferEncoding));

    let mut forwarded = Vec::new();
    let mut writer = HeadWriter::response(&mut forwarded, Case::Preserved, &head);
    writer.fields(head.headers.iter(), None);
    writer.finish();
    let read = parse::response(&forwarded).unwrap().unwrap();
    assert_eq!((read.status, fields(&read)), (head.status, fields(&head)));
    // Besides the fields, there are only the status line and the empty line.
    for line_end in *b"\r\n" {
        assert_eq!(memchr::memchr_iter(line_end, &forwarded).count(), fields(&head).len() + 2);
    }
}

/// The message of `grpc.health.v1`, with a field that a later version might add.
#[derive(Message)]
struct HealthCheckResponse {
    #[prost(int32, tag = "1")]
    status: i32,
    #[prost(bytes = "vec", tag = "2")]
    unknown: Vec<u8>,
}

/// Checks that a message which prost has encoded passes if, and only if, its status is SERVING and
/// the call has succeeded.
fn grpc_health(bytes: &[u8]) {
    const SERVING: i32 = 1;
    let passes = |code: &'static str, framed: &[u8]| {
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", HeaderValue::from_static(code));
        check_grpc_response(&trailers, framed).is_ok()
    };
    assert!(!passes("14", bytes));
    let Ok(response) = HealthCheckResponse::decode(bytes) else { return };
    let message = response.encode_to_vec();
    let length = u32::try_from(message.len()).unwrap().to_be_bytes();
    let framed = [&[0], &length[..], &message].concat();
    assert_eq!(passes("0", &framed), response.status == SERVING);
    assert!(!passes("14", &framed));
}

/// Returns the names and values besides those that frame the body, which are never copied.
pub(super) fn fields(head: &ResponseHead) -> Vec<(&[u8], &[u8])> {
    let copied = head
        .headers
        .iter()
        .filter(|field| !field.is(Header::ContentLength) && !field.is(Header::TransferEncoding));
    copied.map(|field| (field.name(), field.value())).collect()
}

/// Returns the tokens that are not text, each with where it starts and ends in `page`.
fn ssi_tokens(page: &[u8], piece_size: usize) -> Vec<(usize, usize, Option<ssi::Command>)> {
    // No command is waited for beyond the limit, so these spaces bring every one to an end.
    let spaces = [b' '; ssi::MAX_COMMAND];
    let mut tokens = Vec::new();
    let mut received = Vec::new();
    let mut start = 0;
    for piece in page.chunks(piece_size).chain([&spaces[..]]) {
        received.extend_from_slice(piece);
        while let Some((token, length)) = ssi::next_token(&received[start..]) {
            let end = start + length;
            let source = &received[start..end];
            assert!(length > 0);
            assert_eq!(source.starts_with(b"<!--#"), !matches!(token, Token::Text(_)));
            match token {
                Token::Text(text) => assert_eq!(text, source),
                Token::Command(command) => {
                    assert!(source.ends_with(b"-->"));
                    tokens.push((start, end, Some(command)));
                }
                Token::Invalid => tokens.push((start, end, None)),
            }
            start = end;
        }
    }
    assert_eq!(start, received.len());
    tokens
}

/// A pattern in lower case, and its replacement.
type Rule = (Vec<u8>, Vec<u8>);

/// The words of the first line are the patterns, and the other lines are the body.
fn sub_filter(bytes: &[u8], piece_size: usize) {
    let Some(line_end) = memchr::memchr(b'\n', bytes) else { return };
    let (line, body) = bytes.split_at(line_end);
    let patterns = line.split(|&byte| byte == b' ').filter(|word| !word.is_empty());
    let rules: Vec<Rule> = patterns
        .zip(b'0'..=b'7')
        .map(|(pattern, digit)| (pattern.to_ascii_lowercase(), vec![b'<', digit, b'>']))
        .collect();
    for once in [false, true] {
        let mut replacer = Replacer::new(rules.clone(), once);
        let pieces = body.chunks(piece_size).map(Some).chain([None]);
        let output: Vec<_> = pieces.flat_map(|piece| replacer.replace(piece)).collect();
        assert_eq!(output, replace_in_whole(body, rules.clone(), once));
    }
}

/// Does what `sub_filter` does, in the plainest way and to a body that has arrived whole.
fn replace_in_whole(body: &[u8], mut rules: Vec<Rule>, once: bool) -> Vec<u8> {
    let lower_case = body.to_ascii_lowercase();
    let mut output = Vec::new();
    let mut at = 0;
    while at < body.len() {
        let found = rules.iter().position(|(pattern, _)| lower_case[at..].starts_with(pattern));
        let Some(index) = found else {
            output.push(body[at]);
            at += 1;
            continue;
        };
        let (pattern, replacement) = &rules[index];
        output.extend(replacement);
        at += pattern.len();
        if once {
            rules.remove(index);
        }
    }
    output
}

/// An incomplete command is parsed again after each piece, so more pieces would take quadratic time.
const MAX_PIECES: usize = 256;

/// The length of such a record takes both of its bytes.
const RECORD_SIZE: usize = 300;
