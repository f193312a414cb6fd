//! Escapes the values of variables for the place that they are written to.

use std::io::Write;

use crate::{
    config::{BodyEscape, LogEscape},
    wire::scan::any_byte,
};

/// How the values of variables are escaped. A template's literal text is never escaped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Escape {
    None,
    /// nginx's default for logs: `\xHH` for quotes, backslashes and unprintable bytes, and `-` for
    /// a missing value.
    Hex,
    /// For the inside of a JSON string.
    Json,
    /// For HTML text and quoted attributes.
    Html,
    /// Like `Html`, with the named entities that nginx writes in listings and includes.
    NamedHtml,
    /// For the value of a header: control bytes other than a tab are percent-encoded.
    Header,
    /// For a cookie attribute, where a semicolon would start another attribute.
    Attribute,
}

impl Escape {
    /// Returns the escaping for a body of this type, unless the config has `chosen` one.
    pub fn for_body(chosen: Option<BodyEscape>, content_type: &[u8]) -> Self {
        let has = |word: &[u8]| {
            content_type.windows(word.len()).any(|part| part.eq_ignore_ascii_case(word))
        };
        match chosen {
            Some(escape) => escape.into(),
            None if has(b"html") || has(b"xml") => Self::Html,
            None if has(b"json") => Self::Json,
            None => Self::None,
        }
    }

    /// Appends `bytes`, escaped.
    pub fn write(self, bytes: &[u8], into: &mut Vec<u8>) {
        for &byte in bytes {
            if !self.is_needed_for(byte) {
                into.push(byte);
                continue;
            }
            // Writing to memory does not fail.
            let _ = match (self, byte) {
                (Self::None, _) => into.write_all(&[byte]),
                (Self::Hex, _) => write!(into, "\\x{byte:02X}"),
                (Self::Json, b'"' | b'\\') => into.write_all(&[b'\\', byte]),
                (Self::Json, b'\x08') => into.write_all(b"\\b"),
                (Self::Json, b'\t') => into.write_all(b"\\t"),
                (Self::Json, b'\n') => into.write_all(b"\\n"),
                (Self::Json, b'\x0c') => into.write_all(b"\\f"),
                (Self::Json, b'\r') => into.write_all(b"\\r"),
                (Self::Json, _) => write!(into, "\\u{byte:04X}"),
                (Self::NamedHtml, b'<') => into.write_all(b"&lt;"),
                (Self::NamedHtml, b'>') => into.write_all(b"&gt;"),
                (Self::NamedHtml, b'&') => into.write_all(b"&amp;"),
                (Self::NamedHtml, b'"') => into.write_all(b"&quot;"),
                (Self::Html | Self::NamedHtml, _) => write!(into, "&#{byte};"),
                (Self::Header | Self::Attribute, _) => write!(into, "%{byte:02X}"),
            };
        }
    }

    /// Escapes `buffer[start..]` in place. Most values need no escaping, and are only scanned.
    #[inline]
    pub(super) fn apply_from(self, start: usize, buffer: &mut Vec<u8>) {
        let value = &buffer[start..];
        // With the variant known, each scan compiles to a few vector instructions.
        let is_needed = match self {
            Self::None => false,
            Self::Hex => any_byte(value, |byte| Self::Hex.is_needed_for(byte)),
            Self::Header => any_byte(value, |byte| Self::Header.is_needed_for(byte)),
            Self::Json => any_byte(value, |byte| Self::Json.is_needed_for(byte)),
            Self::Html | Self::NamedHtml | Self::Attribute => {
                value.iter().any(|&byte| self.is_needed_for(byte))
            }
        };
        if is_needed {
            let value = buffer.split_off(start);
            self.write(&value, buffer);
        }
    }

    #[inline]
    #[allow(clippy::needless_bitwise_bool, reason = "without branches, the scan is vectorised")]
    fn is_needed_for(self, byte: u8) -> bool {
        let is_control = byte < b' ';
        let needs_backslash = (byte == b'"') | (byte == b'\\');
        match self {
            Self::None => false,
            Self::Hex => needs_backslash | is_control | (byte >= 0x7f),
            Self::Json => needs_backslash | is_control,
            Self::Html | Self::NamedHtml => matches!(byte, b'"' | b'\'' | b'&' | b'<' | b'>'),
            Self::Header => (is_control & (byte != b'\t')) | (byte == 0x7f),
            Self::Attribute => matches!(byte, b';' | ..=b' ' | 0x7f..),
        }
    }
}

impl From<BodyEscape> for Escape {
    fn from(escape: BodyEscape) -> Self {
        match escape {
            BodyEscape::Html => Self::Html,
            BodyEscape::Json => Self::Json,
            BodyEscape::None => Self::None,
        }
    }
}

impl From<LogEscape> for Escape {
    fn from(escape: LogEscape) -> Self {
        match escape {
            LogEscape::Hex => Self::Hex,
            LogEscape::Json => Self::Json,
            LogEscape::None => Self::None,
        }
    }
}
