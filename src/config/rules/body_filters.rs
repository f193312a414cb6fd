//! The settings that change the body of a response, or its pace: `sub_filter`, `ssi` and
//! `limit_rate`.

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    BodyEscape, MediaType,
    media::{as_list, matches_any_type},
};
use crate::config::{
    Template,
    forms::{FromShorthand, OneOrMany, OrderedMap, default_if_true, is_default},
};

/// `sub_filter`: replaces text in a response's body.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SubFilter {
    /// Maps each search string to its replacement. Both are templates, and letter case is ignored:
    /// `{ "http://app:8080/" = "/" }`.
    pub replace: OrderedMap<Template, Template>,
    /// The media types in which text is replaced.
    ///
    /// Default: `["text/html"]`.
    #[serde(default, serialize_with = "as_list")]
    pub types: Option<OneOrMany<MediaType>>,
    /// Whether only the first occurrence of each search string is replaced.
    ///
    /// Default: `false`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub once: bool,
    /// How the values of variables are escaped in a replacement: `"html"`, `"json"` or `"none"`.
    ///
    /// Default: chosen by the content type.
    pub escape: Option<BodyEscape>,
    /// Whether the response keeps its `Last-Modified`, and a weak form of its `ETag`.
    ///
    /// Default: `false`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keep_validators: bool,
}

impl SubFilter {
    pub fn applies_to(&self, content_type: &[u8]) -> bool {
        matches_any_type(content_type, self.types.as_deref(), &["text/html"])
    }
}

/// `ssi`: runs the server-side includes in a response's body.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ssi {
    /// The media types of the responses in which SSI commands are run.
    ///
    /// Default: `["text/html"]`.
    #[serde(serialize_with = "as_list")]
    pub types: Option<OneOrMany<MediaType>>,
    /// Whether the error message of a failed SSI command is left out of the page.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub silent_errors: bool,
    /// Whether the response keeps its `Last-Modified`, and a weak form of its `ETag`.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub keep_validators: bool,
}

impl Ssi {
    pub fn applies_to(&self, content_type: &[u8]) -> bool {
        matches_any_type(content_type, self.types.as_deref(), &["text/html"])
    }
}

impl FromShorthand for Ssi {
    fn from_shorthand(text: String) -> Result<Self, String> {
        default_if_true(&text)
    }
}

/// A limit on the bandwidth of one response, or of one direction of a connection.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LimitRate {
    /// The rate in bytes per second, such as `"512KiB"`. It may be a template. If the template's
    /// value is empty or `0`, there is no limit.
    pub rate: Template,
    /// How many bytes pass before the limit applies. It may be a template.
    ///
    /// Default: `"0B"`.
    pub after: Option<Template>,
}

impl LimitRate {
    /// Parses the value of `rate` or `after`. As in nginx, `k`, `m` and `g` are powers of 1024.
    pub fn parse_bytes(text: &str) -> Option<u64> {
        let text = text.trim();
        let is_nginx_unit = text.ends_with(['k', 'K', 'm', 'M', 'g', 'G']);
        let text = if is_nginx_unit { &format!("{text}iB") } else { text };
        text.parse().ok().map(|ByteSize(bytes)| bytes)
    }
}

impl FromShorthand for LimitRate {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self { rate: Template::parse(text.trim())?, after: None })
    }
}
