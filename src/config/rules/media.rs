//! Media types, and the settings that depend on them: compression and `charset`.

use http::HeaderValue;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use super::Condition;
use crate::config::{
    Bounded, Size,
    forms::{FromShorthand, OneOrMany, default_if_true, is_default},
    http::is_token,
};

/// The value of a `Content-Type` header. In a list of types to match, it may end in `*`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct MediaType(pub HeaderValue);

impl TryFrom<String> for MediaType {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.trim().parse().map(Self).map_err(|_| r#"expected a media type, such as "text/html""#)
    }
}

/// A content coding. They are in the order in which evenkeel prefers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Coding {
    Zstd,
    Brotli,
    Gzip,
}

impl Coding {
    /// Returns the name of the setting.
    pub fn key(self) -> &'static str {
        match self {
            Self::Zstd => "zstd",
            Self::Brotli => "brotli",
            Self::Gzip => "gzip",
        }
    }

    /// Returns the name in `Accept-Encoding` and `Content-Encoding`.
    pub fn token(self) -> &'static str {
        if self == Self::Brotli { "br" } else { self.key() }
    }

    /// Returns what a precompressed file has after the name of the original.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Zstd => ".zst",
            Self::Brotli => ".br",
            Self::Gzip => ".gz",
        }
    }

    pub fn max_level(self) -> u32 {
        match self {
            Self::Zstd => 19,
            Self::Brotli => 11,
            Self::Gzip => 9,
        }
    }
}

/// `gzip`, `brotli` or `zstd`: the compression of responses.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Compression {
    /// The media types to compress. A type that ends in `*` matches every type with that prefix.
    ///
    /// Default: `text/*`, JSON, JavaScript, XML, SVG and WebAssembly.
    #[serde(serialize_with = "as_list")]
    pub types: Option<OneOrMany<MediaType>>,
    /// A response that is known to be shorter than this is not compressed.
    ///
    /// Default: `"256B"`.
    pub min_size: Option<Size<1, { 1 << 40 }>>,
    /// The compression level, from 1 (fastest) to 9 for gzip, to 11 for brotli and to 19 for zstd.
    ///
    /// Default: `4`, or `3` for zstd.
    pub level: Option<Bounded<1, 19>>,
    /// Whether responses that could be compressed get `Vary: Accept-Encoding`.
    ///
    /// Default: `true`.
    pub vary: Option<bool>,
    /// Responses are compressed only if this [condition](#conditions) is true.
    ///
    /// Default: always.
    pub r#if: Option<Condition>,
}

impl Compression {
    /// Returns whether responses of this type are compressed.
    pub fn applies_to(&self, content_type: &[u8]) -> bool {
        const TYPES: [&str; 8] = [
            "text/*",
            "application/json",
            "application/javascript",
            "application/xml",
            "application/wasm",
            "application/manifest+json",
            "application/x-ndjson",
            "image/svg+xml",
        ];
        matches_any_type(content_type, self.types.as_deref(), &TYPES)
    }

    pub fn min_size(&self) -> u64 {
        self.min_size.map_or(256, |size| size.0)
    }

    pub fn level(&self, coding: Coding) -> u32 {
        self.level.map_or(if coding == Coding::Zstd { 3 } else { 4 }, Bounded::get)
    }
}

impl FromShorthand for Compression {
    fn from_shorthand(text: String) -> Result<Self, String> {
        default_if_true(&text)
    }
}

/// `charset`: the charset that is added to `Content-Type`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Charset {
    /// The name of the charset, such as `"utf-8"`.
    pub name: CharsetName,
    /// The media types that get the charset.
    ///
    /// Default: `["text/*", "application/javascript"]`.
    #[serde(serialize_with = "as_list")]
    pub types: Option<OneOrMany<MediaType>>,
    /// Whether this charset also replaces a charset that the `Content-Type` already has.
    ///
    /// Default: `false`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replace: bool,
}

impl Charset {
    /// Returns whether this type gets the charset.
    pub fn applies_to(&self, content_type: &[u8]) -> bool {
        matches_any_type(content_type, self.types.as_deref(), &["text/*", "application/javascript"])
    }
}

impl FromShorthand for Charset {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self { name: text.try_into()?, types: None, replace: false })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct CharsetName(pub String);

impl TryFrom<String> for CharsetName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let name = text.trim();
        (is_token(name) && name != "true")
            .then(|| Self(name.to_owned()))
            .ok_or(r#"expected a charset, such as "utf-8""#)
    }
}

/// Serializes `types` as a list, even if it has only one item.
#[expect(clippy::ref_option, reason = "serde passes a reference to the field")]
pub(super) fn as_list<S: Serializer>(
    types: &Option<OneOrMany<MediaType>>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    types.as_deref().serialize(serializer)
}

/// Returns whether `content_type`, without its parameters, matches one of the `given` types. If
/// none are given, `default` is used.
pub(super) fn matches_any_type(
    content_type: &[u8],
    given: Option<&[MediaType]>,
    default: &[&str],
) -> bool {
    let essence = content_type.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii();
    let matches = |pattern: &[u8]| match pattern.strip_suffix(b"*") {
        Some(start) => {
            essence.get(..start.len()).is_some_and(|prefix| prefix.eq_ignore_ascii_case(start))
        }
        None => essence.eq_ignore_ascii_case(pattern),
    };
    match given {
        Some(types) => types.iter().any(|kind| matches(kind.0.as_bytes())),
        None => default.iter().any(|kind| matches(kind.as_bytes())),
    }
}
