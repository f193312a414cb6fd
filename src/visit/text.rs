//! Bytes that remember which of them were percent-decoded, so that they can go back into a URL as text.

use std::ops::Range;

#[derive(Clone, Debug, Default)]
pub struct Text {
    pub bytes: Vec<u8>,
    decoded: Vec<Range<usize>>,
}

impl Text {
    pub fn plain(bytes: impl Into<Vec<u8>>) -> Self {
        Self { bytes: bytes.into(), decoded: Vec::new() }
    }

    pub fn decoded(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), decoded: std::iter::once(0..bytes.len()).collect() }
    }

    pub(super) fn append(&mut self, other: &Self) {
        let offset = self.bytes.len();
        self.bytes.extend_from_slice(&other.bytes);
        self.decoded
            .extend(other.decoded.iter().map(|range| range.start + offset..range.end + offset));
    }

    pub(super) fn slice(&self, Range { start, end }: Range<usize>) -> Self {
        let inside = |at: usize| at.clamp(start, end) - start;
        let decoded = self.decoded.iter().map(|range| inside(range.start)..inside(range.end));
        Self {
            bytes: self.bytes[start..end].into(),
            decoded: decoded.filter(|range| !range.is_empty()).collect(),
        }
    }

    /// What was decoded is encoded again, so a `?` in a path never begins a query. Of the rest, only what no URL can hold.
    pub(super) fn into_url(self) -> Vec<u8> {
        let (mut url, mut is_in_query) = (Vec::with_capacity(self.bytes.len()), false);
        let mut ranges = self.decoded.iter().peekable();
        for (at, &byte) in self.bytes.iter().enumerate() {
            while ranges.next_if(|range| range.end <= at).is_some() {}
            let is_decoded = ranges.peek().is_some_and(|range| range.contains(&at));
            is_in_query |= byte == b'?' && !is_decoded;
            let is_special = match byte {
                ..=b' ' | 0x7f.. | b'"' | b'<' | b'>' | b'\\' | b'`' => true,
                b'%' | b'?' | b'#' | b'^' | b'{' | b'|' | b'}' => is_decoded,
                b'&' | b'+' | b';' => is_decoded && is_in_query,
                _ => false,
            };
            if is_special {
                url.extend(percent_encoding::percent_encode_byte(byte).bytes())
            } else {
                url.push(byte)
            }
        }
        url
    }
}

/// A decoded path, as it is written in a URL.
pub fn encode_path(path: &[u8]) -> Vec<u8> {
    Text::decoded(path).into_url()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_of_a_decoded_path_stays_text_wherever_it_lands_in_a_url() {
        let mut whole = Text::plain("x%20");
        whole.append(&Text::decoded(b"/a?b#c%d&e \r\n"));
        let (part, mut url) = (whole.slice(1..whole.bytes.len()), Text::plain("/p"));
        for text in [&part, &Text::plain("?q="), &part, &Text::plain("&r")] {
            url.append(text);
        }
        assert_eq!(
            String::from_utf8(url.into_url()).unwrap(),
            "/p%20/a%3Fb%23c%25d&e%20%0D%0A?q=%20/a%3Fb%23c%25d%26e%20%0D%0A&r"
        );
    }
}
