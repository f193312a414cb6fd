//! The values of settings that apply only to HTTP.

use std::ops::RangeInclusive;

use http::{StatusCode, uri::Authority};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::forms::OneOrMany;

/// How a request path with `.` or `..` segments is handled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DotSegments {
    #[default]
    Refuse,
    Resolve,
}

/// Whether request headers are dropped if their names have anything but letters, digits and `-`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum DropOddHeaders {
    #[default]
    #[serde(rename = "false")]
    None,
    #[serde(rename = "true")]
    All,
    #[serde(rename = "except-underscores")]
    ExceptUnderscores,
}

impl DropOddHeaders {
    /// Returns whether the header `name` is dropped.
    pub fn drops(self, name: &[u8]) -> bool {
        let allowed: &[u8] = match self {
            Self::None => return false,
            Self::All => b"-",
            Self::ExceptUnderscores => b"-_",
        };
        !name.iter().all(|byte| byte.is_ascii_alphanumeric() || allowed.contains(byte))
    }
}

/// How `X-Forwarded-For` and the other forwarding headers are handled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForwardingHeaders {
    #[default]
    Set,
    /// The client's headers are passed on unchanged, and none are added.
    Pass,
}

/// A protocol that a client may request in `Upgrade`, or `*` for any that does not carry HTTP.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct UpgradeName(String);

impl UpgradeName {
    /// Returns `*`.
    pub fn any() -> Self {
        Self("*".to_owned())
    }

    pub fn matches(&self, token: &[u8]) -> bool {
        token.eq_ignore_ascii_case(self.0.as_bytes()) || (self.0 == "*" && !carries_http(token))
    }
}

impl TryFrom<String> for UpgradeName {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let name = text.trim().to_ascii_lowercase();
        if !name.split('/').all(is_token) {
            return Err(r#"expected the name of a protocol, such as "SPDY/3.1""#);
        }
        if carries_http(name.as_bytes()) {
            return Err(
                "an upgrade to HTTP or TLS would let requests bypass the routes; remove it, since clients can use HTTP/2 without an upgrade",
            );
        }
        Ok(Self(name))
    }
}

/// Returns whether an upgrade to `protocol` would tunnel more HTTP requests, which would bypass the
/// routes and their access control.
fn carries_http(protocol: &[u8]) -> bool {
    let name = protocol.split(|&byte| byte == b'/').next().unwrap_or_default();
    ["h2c", "h2", "http", "tls"].iter().any(|other| name.eq_ignore_ascii_case(other.as_bytes()))
}

/// The status code of a final response, from 200 to 999.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Status(pub StatusCode);

impl TryFrom<String> for Status {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let status =
            text.trim().parse().ok().filter(|status: &StatusCode| !status.is_informational());
        status.map(Self).ok_or("expected a status from 200 to 999")
    }
}

/// A set of status codes, written like `[200, "3xx", "401-403"]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(transparent)]
pub struct Statuses(pub OneOrMany<StatusRange>);

impl Statuses {
    pub fn contains(&self, status: StatusCode) -> bool {
        self.0.0.iter().any(|range| range.0.contains(&status.as_u16()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.0.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct StatusRange(pub(super) RangeInclusive<u16>);

impl StatusRange {
    pub fn contains(&self, status: u16) -> bool {
        self.0.contains(&status)
    }
}

impl TryFrom<String> for StatusRange {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().to_ascii_lowercase();
        let (low, high) = text.split_once('-').unwrap_or((&text, &text));
        let status =
            |text: String| text.trim().parse().ok().filter(|status| (200..600).contains(status));
        match (status(low.replace("xx", "00")), status(high.replace("xx", "99"))) {
            (Some(low), Some(high)) if low <= high => Ok(Self(low..=high)),
            _ => Err(
                r#"expected a status from 200 to 599, a class such as "5xx", or a range such as "502-504""#,
            ),
        }
    }
}

/// The value of a `Host` header.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub struct HostHeader(pub Authority);

impl TryFrom<String> for HostHeader {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.trim().parse() {
            // An authority may begin with `user@`, but a `Host` header may not.
            Ok(host) if !text.contains('@') => Ok(Self(host)),
            _ => Err(r#"expected a host with or without a port, such as "app.example.com""#),
        }
    }
}

/// Returns whether `text` is a token, as RFC 9110 defines it in section 5.6.2.
pub(super) fn is_token(text: &str) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte))
}

/// Whether a header, a cookie or `$target` is percent-encoded when a template puts it into a query
/// string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum QueryValues {
    #[default]
    Encoded,
    Raw,
}
