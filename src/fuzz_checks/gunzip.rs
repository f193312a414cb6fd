//! Checks for `gunzip`. The filter pushes its input into a decoder of flate2, and the oracle is the
//! decoder that pulls its input. The two share the code that inflates, but not the code for the
//! trailers and the members of gzip.

use std::io::Read;

use flate2::bufread::{DeflateDecoder, MultiGzDecoder};

use super::bodies::{self, Output};
use crate::{
    proxy::http::apply_gunzip,
    wire::http::{Header, Headers},
};

/// Checks that a body is decoded as the oracle decodes it, however it is split, that no frame of
/// the output is large, and that a body which is cut short or has a wrong checksum fails.
pub fn gunzip(bytes: &[u8]) {
    let piece_size = 1 + bytes.len() / MAX_PIECES;
    let mut expected = Vec::new();
    let is_valid = MultiGzDecoder::new(bytes).read_to_end(&mut expected).is_ok();
    for piece_size in [piece_size, usize::MAX] {
        let Output { data, has_failed, .. } = decode(bytes, piece_size);
        assert_eq!(has_failed, !is_valid);
        if is_valid {
            assert!(data == expected);
        } else {
            // The decoders differ in how much they hold back when they find an error.
            assert!(data.starts_with(&expected) || expected.starts_with(&data));
        }
    }
    deflate_stream(bytes, piece_size);
}

/// The input is a deflate stream. A member is built around it, because no fuzzer could guess a
/// checksum.
fn deflate_stream(bytes: &[u8], piece_size: usize) {
    let mut inflater = DeflateDecoder::new(bytes);
    let mut content = Vec::new();
    if inflater.read_to_end(&mut content).is_err() {
        return;
    }
    let stream = &bytes[..usize::try_from(inflater.total_in()).unwrap()];
    let checksum = crc32fast::hash(&content);
    let length = u32::try_from(content.len()).unwrap().to_le_bytes();
    let member_with = |checksum: u32| [HEADER, stream, &checksum.to_le_bytes(), &length].concat();
    let member = member_with(checksum);

    // Inflating a large body again and again would only slow the fuzzer down.
    if content.len() > LARGE_BODY {
        let output = decode(&member, usize::MAX);
        return assert!(!output.has_failed && output.data == content);
    }
    let output = decode(&member.repeat(2), piece_size);
    assert!(!output.has_failed && output.data == content.repeat(2));
    assert!(decode(&member_with(!checksum), usize::MAX).has_failed);
    // The checksum is an arbitrary number, so it can choose the place of the cut.
    let cut = checksum as usize % member.len();
    assert!(decode(&member[..cut], usize::MAX).has_failed);
}

fn decode(body: &[u8], piece_size: usize) -> Output {
    let mut response = bodies::in_pieces(body, piece_size);
    response.head.headers.append(Header::ContentEncoding, "gzip");
    apply_gunzip(&Headers::default(), &mut response);
    let output = bodies::read(response.body);
    assert!(output.largest_frame <= MAX_FRAME);
    output
}

/// The header of a member that has no optional field (RFC 1952, section 2.3).
const HEADER: &[u8] = &[0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 3];

/// The filter inflates 512 bytes at a time, and deflate expands them at most 1032 times. A match
/// may also be left over from the step before.
const MAX_FRAME: usize = 520 << 10;

/// This is several times the window of deflate, and the buffer of the decoder.
const LARGE_BODY: usize = 128 << 10;

/// A short input arrives byte by byte, and a long one takes no more steps than this.
const MAX_PIECES: usize = 128;
