//! A byte string that records where its parts came from, so that each part can be percent-encoded
//! correctly when the string is used in a URL.

use std::ops::Range;

use crate::config::QueryValues;

/// The value of a template or a variable.
#[derive(Clone, Debug, Default)]
pub struct MarkedBytes {
    pub bytes: Vec<u8>,
    /// The ranges of `bytes` that have a mark, in order. They do not overlap.
    marks: Vec<(Range<usize>, Mark)>,
}

/// Where a range of bytes came from. Unmarked bytes are taken to be URL syntax already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mark {
    /// The bytes were percent-decoded, so they have to be encoded again in a URL.
    Decoded,
    /// The client sent the bytes, for example in a header, and did not encode them as a query
    /// value.
    FromClient,
}

impl MarkedBytes {
    pub fn unmarked(bytes: impl Into<Vec<u8>>) -> Self {
        Self { bytes: bytes.into(), marks: Vec::new() }
    }

    /// Wraps bytes that were percent-decoded, such as a request's path.
    pub fn decoded(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), marks: vec![(0..bytes.len(), Mark::Decoded)] }
    }

    /// Marks the bytes from `start` to the end.
    pub(super) fn mark_from(&mut self, start: usize, mark: Mark) {
        self.marks.push((start..self.bytes.len(), mark));
    }

    pub fn append(&mut self, other: &Self) {
        let offset = self.bytes.len();
        self.bytes.extend_from_slice(&other.bytes);
        let marks = other.marks.iter().filter(|(range, _)| !range.is_empty());
        self.marks
            .extend(marks.map(|(range, mark)| (range.start + offset..range.end + offset, *mark)));
    }

    /// Returns a copy of a range, with its marks.
    pub(super) fn slice(&self, Range { start, end }: Range<usize>) -> Self {
        let inside = |at: usize| at.clamp(start, end) - start;
        let marks =
            self.marks.iter().map(|(range, mark)| (inside(range.start)..inside(range.end), *mark));
        Self {
            bytes: self.bytes[start..end].into(),
            marks: marks.filter(|(range, _)| !range.is_empty()).collect(),
        }
    }

    /// Percent-encodes the bytes for use as a URL.
    ///
    /// Decoded bytes are encoded as data, so a `%3F` in a path never turns into the start of a
    /// query. With `QueryValues::Encoded`, a client's bytes are also encoded as data if they follow
    /// a `?` that the config wrote. Everywhere else, only the bytes that no URL may contain are
    /// encoded.
    pub(super) fn into_url(self, values: QueryValues) -> Vec<u8> {
        let mut url = Vec::with_capacity(self.bytes.len());
        let mut is_in_query = false;
        let mut is_in_configured_query = false;
        let mut marks = self.marks.iter().peekable();
        for (at, &byte) in self.bytes.iter().enumerate() {
            while marks.next_if(|(range, _)| range.end <= at).is_some() {}
            let mark =
                marks.peek().filter(|(range, _)| range.contains(&at)).map(|&&(_, mark)| mark);
            let is_data = match mark {
                Some(Mark::Decoded) => true,
                Some(Mark::FromClient) => is_in_configured_query && values == QueryValues::Encoded,
                None => false,
            };
            is_in_query |= byte == b'?' && !is_data;
            is_in_configured_query |= byte == b'?' && mark.is_none();
            let needs_encoding = match byte {
                ..=b' ' | 0x7f.. | b'"' | b'<' | b'>' | b'\\' | b'`' => true,
                b'%' | b'?' | b'#' | b'^' | b'{' | b'|' | b'}' => is_data,
                b'&' | b'+' | b';' => is_data && is_in_query,
                _ => false,
            };
            if needs_encoding {
                url.extend(percent_encoding::percent_encode_byte(byte).bytes());
            } else {
                url.push(byte);
            }
        }
        url
    }
}

/// Percent-encodes a decoded path for use in a URL.
pub fn encode_path(path: &[u8]) -> Vec<u8> {
    if path
        .iter()
        .all(|&byte| byte.is_ascii_alphanumeric() || matches!(byte, b'/' | b'.' | b'-' | b'_'))
    {
        return path.to_vec();
    }
    MarkedBytes::decoded(path).into_url(QueryValues::Encoded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_of_a_decoded_path_is_encoded_again_in_both_path_and_query() {
        let mut whole = MarkedBytes::unmarked("x%20");
        whole.append(&MarkedBytes::decoded(b"/a?b#c%d&e \r\n"));
        let part = whole.slice(1..whole.bytes.len());
        let mut url = MarkedBytes::unmarked("/p");
        for text in [&part, &MarkedBytes::unmarked("?q="), &part, &MarkedBytes::unmarked("&r")] {
            url.append(text);
        }
        assert_eq!(
            String::from_utf8(url.into_url(QueryValues::Encoded)).unwrap(),
            "/p%20/a%3Fb%23c%25d&e%20%0D%0A?q=%20/a%3Fb%23c%25d%26e%20%0D%0A&r"
        );
    }
}
