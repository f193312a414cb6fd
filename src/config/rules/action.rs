//! The actions other than proxying to one pool, and the settings for error pages.

use http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de::Error as _};

use super::MediaType;
use crate::config::{
    Name, Status, Statuses, Template,
    forms::{FromShorthand, OrderedMap, is_default, templated},
};

/// `pool_by`: picks a pool by the value of a template.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PoolBy {
    /// A template for the key to look up, such as `"$host"`.
    pub key: Template,
    /// Maps each key to the name of a pool. Keys are compared case-insensitively.
    pub pools: OrderedMap<String, Name>,
}

/// `respond`: a fixed response.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Respond {
    /// The status code. A status of 400 or more without a `body` is treated like any other error,
    /// so `error_pages` applies to it.
    ///
    /// Default: `200`.
    pub status: Option<Status>,
    /// A template for the body.
    ///
    /// Default: none.
    pub body: Option<Template>,
    /// The `Content-Type` of the response. `"by-extension"` derives it from the request's path, as
    /// for a file.
    ///
    /// Default: `"text/plain; charset=utf-8"`.
    pub content_type: Option<BodyType>,
    /// How the values of variables are escaped in the body: `"html"`, `"json"` or `"none"`.
    ///
    /// Default: chosen by the content type.
    pub escape: Option<BodyEscape>,
    /// Whether the response is a transparent GIF of one pixel, in place of `body`.
    ///
    /// Default: `false`.
    #[serde(skip_serializing_if = "is_default")]
    pub empty_gif: bool,
    /// Whether it was written as `"close"`, which closes the connection without a response.
    #[serde(skip)]
    pub closes: bool,
}

impl FromShorthand for Respond {
    fn from_shorthand(text: String) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("close") {
            return Ok(Self { closes: true, ..Self::default() });
        }
        let status = text
            .try_into()
            .map_err(|_| r#"expected a status from 200 to 999, "close", or a table such as `{ body = "ok" }`"#)?;
        Ok(Self { status: Some(status), ..Self::default() })
    }
}

/// The `content_type` of a fixed response.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", inline)]
pub enum BodyType {
    /// The type is derived from the extension of the request path, as for a static file.
    ByExtension,
    Fixed(MediaType),
}

impl TryFrom<String> for BodyType {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.trim().eq_ignore_ascii_case("by-extension") {
            Ok(Self::ByExtension)
        } else {
            text.try_into().map(Self::Fixed)
        }
    }
}

/// How the values of variables are escaped in a response body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum BodyEscape {
    Html,
    Json,
    None,
}

/// `redirect`: a redirect that is sent to the client.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Redirect {
    /// A template for the URL or the path to redirect to.
    pub to: Template,
    /// The status code: 301, 302, 303, 307 or 308.
    ///
    /// Default: `302`.
    pub status: Option<Status>,
    /// Whether the request's query string is appended.
    ///
    /// Default: `false`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub keep_query: bool,
}

impl Redirect {
    pub fn status(&self) -> StatusCode {
        self.status.map_or(StatusCode::FOUND, |status| status.0)
    }
}

impl FromShorthand for Redirect {
    fn from_shorthand(text: String) -> Result<Self, String> {
        Ok(Self { to: Template::parse(text.trim())?, status: None, keep_query: false })
    }
}

/// The destination of an internal redirect or a subrequest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum InternalTarget {
    /// A named route, written `@name`.
    Route(Name),
    /// A path with an optional query. For an error page, it may also be a URL.
    Target(Template),
    /// No redirect: the request is answered with this status.
    Status(Status),
}

impl InternalTarget {
    /// Returns whether this is a named route, or a template that begins with a variable or with one
    /// of `starts`.
    pub(in crate::config) fn starts_with(&self, starts: &[&str]) -> bool {
        match self {
            Self::Route(_) => true,
            Self::Target(target) => {
                target.literal_prefix().is_empty()
                    || starts.iter().any(|start| target.literal_prefix().starts_with(start))
            }
            Self::Status(_) => false,
        }
    }
}

impl TryFrom<String> for InternalTarget {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        match text.strip_prefix('@') {
            Some(name) => name.replace("$$", "$").try_into().map(Self::Route),
            None if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) => {
                text.to_owned().try_into().map(Self::Status)
            }
            None if text.is_empty() => {
                Err(r#"expected a path such as "/index.html", or "@" and the name of a route"#)
            }
            None => Template::parse(text).map(Self::Target),
        }
    }
}

impl<'de> Deserialize<'de> for InternalTarget {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        templated::<_, String>(deserializer)?.try_into().map_err(D::Error::custom)
    }
}

/// One entry of `error_pages`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ErrorPage {
    /// The statuses that the page is served for. As in nginx, 497 stands for an unencrypted HTTP
    /// request on a TLS port.
    pub statuses: Statuses,
    /// Where the page comes from. A path is fetched with GET, an `"@name"` gets the request
    /// unchanged, and a URL is sent to the client as a redirect.
    pub to: InternalTarget,
    /// The status to send: `"error"` keeps the status of the original error, `"page"` uses the
    /// status of the error page, and a number sets that status.
    ///
    /// Default: `"error"`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub status: PageStatus,
    /// Whether an error that occurs while serving the page may get an error page too.
    ///
    /// Default: `false`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub recursive: bool,
}

/// The status that an error page is sent with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum PageStatus {
    #[default]
    FromError,
    FromPage,
    Fixed(Status),
}

impl TryFrom<String> for PageStatus {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "error" => Ok(Self::FromError),
            "page" => Ok(Self::FromPage),
            _ => text
                .try_into()
                .map(Self::Fixed)
                .map_err(|_| r#"expected "error", "page" or a status"#),
        }
    }
}

/// The format of the body of an error that has no error page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ErrorFormat {
    #[default]
    Text,
    Html,
}
